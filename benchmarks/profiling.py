"""What a profile adds to each workload's run time: the ratio of the best calls with it and without."""

import argparse
import time
from statistics import geometric_mean

import jax
from suites.kernels import SUITE
from suites.registry import Workload

import fusel
from fusel.report.session import Session

CALLS = 7


def ratio(workload: Workload, threads: int | None) -> float:
    function, arguments, *_ = workload.build()
    with jax.enable_x64(workload.x64):
        module, leaves = fusel.jit(function).lower(*arguments), jax.tree.leaves(arguments)
    plain = fusel.compile(module, threads=threads).executable
    clock = time.process_time if threads == 1 else time.perf_counter
    best = [float("inf")] * 2
    with Session(is_printed=False):
        profiled = fusel.compile(module, threads=threads)
        for number, program in [*enumerate((plain, profiled))] * CALLS:
            start = clock()
            program(*leaves)
            best[number] = min(best[number], clock() - start)
    return best[1] / best[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the workloads that match")
    parser.add_argument("--threads", type=int, help="with 1, CPU time is counted, which suits a busy machine")
    options = parser.parse_args()
    ratios = []
    for workload in SUITE.matching(options.pattern):
        ratios.append(ratio(workload, options.threads))
        print(f"{workload.label:36} {ratios[-1]:.3f}", flush=True)
    print(f"{'geometric mean':36} {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
