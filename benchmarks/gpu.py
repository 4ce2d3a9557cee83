"""On an NVIDIA GPU: run the GPU tests there, then check and time the workloads beside XLA:GPU.

Arguments and results stay on the GPU for both. Products are in full f32 precision on both sides. A ratio is
XLA's time over fusel's, so above 1 is a win.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
from suites.kernels import SUITE
from timing import check, race, timed

import fusel

TESTS = Path(__file__).parents[1] / "tests" / "backends" / "cuda"
COLUMNS = ("Workload", "XLA (ms)", "fusel (ms)", "XLA compile (ms)", "fusel compile (ms)", "Run ratio")


def measure(function: Callable[..., Any], arguments: tuple[Any, ...], gpu: Any) -> list[float]:
    """The seconds of XLA and of fusel to run, and then to compile."""
    jitted, placed = jax.jit(function, keep_unused=True), jax.device_put(arguments, gpu)
    text = jitted.trace(*arguments).lower(lowering_platforms=("cpu",)).as_text("hlo")
    xla_seconds, theirs = timed(jitted.lower(*placed).compile)
    fusel_seconds, ours = timed(lambda: fusel.compile(text, device="cuda"))
    arrays = jax.tree.leaves(placed)
    check(ours(*arrays), theirs(*placed))
    running = race(lambda: jax.block_until_ready(theirs(*placed)), lambda: ours(*arrays))
    return [*running, xla_seconds, fusel_seconds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over family/name")
    pattern = parser.parse_args().pattern
    chosen = SUITE.matching(pattern)
    if not chosen:
        parser.error(f"no workload matches {pattern!r}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or XLA would take most of the memory.
    try:
        fusel.runtime.Executor("cuda")
        gpu = jax.devices("cuda")[0]
    except (fusel.FuselError, RuntimeError) as error:
        print(f"this needs an NVIDIA GPU, fusel[cuda] and jax[cuda13]: {error}", file=sys.stderr)
        return 1
    environment = os.environ | {"FUSEL_TEST_GPU": "1", "JAX_PLATFORMS": "cpu"}
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", TESTS], env=environment).returncode
    jax.config.update("jax_default_matmul_precision", "highest")

    print(f"jax {jax.__version__}, {gpu.device_kind}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|---|{'---:|' * (len(COLUMNS) - 1)}")
    ratios = []
    for workload in chosen:
        try:
            figures = measure(*workload.builder(), gpu)
        except (AssertionError, fusel.FuselError) as error:
            print(f"| {workload.label:28} | FAILS: {' '.join(str(error).split())[:200]} |", flush=True)
            continue
        ratios.append(figures[0] / figures[1])
        times = " | ".join(f"{seconds * 1e3:.3f}" for seconds in figures)
        print(f"| {workload.label:28} | {times} | **{ratios[-1]:.2f}** |", flush=True)
    if ratios:
        print(f"\nrun {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    return int(status != 0 or len(ratios) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
