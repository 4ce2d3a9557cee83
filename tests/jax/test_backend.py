"""JAX chooses its backends once, so every test here starts a process."""

import os
import socket
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from support.mpi import launch, needs_mpi
from support.systems import needs_linux

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, signal, sys, threading, time
import jax, jax.numpy as jnp, numpy as np
"""


def python(*arguments, platforms="fusel", **variables):
    environment = os.environ | {"JAX_PLATFORMS": platforms, **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600
    )


def output_of(script, **options):
    process = python("-c", PRELUDE + textwrap.dedent(script), **options)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()


def test_the_features_work():
    files = "tests/jax/on_backend/features.py", "tests/jax/on_backend/weights.py"
    process = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    assert process.returncode == 0, process.stdout + process.stderr


def test_it_stands_in_for_the_cpu():
    tests = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/jax/on_backend/as_cpu.py"
    process = python(*tests, platforms="cpu", FUSEL_JAX="1", JAX_NUM_CPU_DEVICES="4")
    assert process.returncode == 0, process.stdout + process.stderr


@needs_mpi
def test_the_ranks_of_an_mpi_job_form_one_mesh():
    script = """
        import runpy
        example = runpy.run_path("examples/two_processes.py")
        shares = example["shares"]
        everywhere = jax.NamedSharding(example["mesh"], jax.P())
        print(np.asarray(jax.jit(lambda x: x, out_shardings=everywhere)(shares)))
        try:
            shares.sum()
        except jax.errors.JaxRuntimeError as error:
            print(error)

        def check(x):
            assert x != 2, "a bad shard"
            return x

        mesh = jax.sharding.Mesh(np.array(jax.devices())[[2, 0, 3, 1]], "i")
        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        def rotate(step):
            x = jax.lax.ppermute(jax.lax.axis_index("i") * step, "i", [(n, (n + 1) % 4) for n in range(4)])
            return jax.lax.all_gather(jax.pure_callback(check, x, x), "i")
        try:
            rotate(1)
        except jax.errors.JaxRuntimeError as error:
            is_named = "device 3 failed: AssertionError: a bad shard" in str(error)
            print(f"{is_named} {np.asarray(rotate(10))}")  # One write, which the other rank's cannot split.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"FUSEL_JAX": "1", "JAX_PLATFORMS": "cpu", "COORDINATOR": coordinator}
    process = launch(2, "-c", PRELUDE + textwrap.dedent(script), cwd=ROOT, **variables)
    assert "rank 0 has [0.1 0.2] of the sum; the largest is 4.0" in process.stdout, process.stderr
    assert "rank 1 has [0.3 0.4] of the sum; the largest is 4.0" in process.stdout
    assert process.stdout.count("[0.1 0.2 0.3 0.4]") == process.stdout.count("automatic partitioner") == 2
    assert process.stdout.count("True [30  0 10 20]") == 2


def test_enabling_comes_before_the_first_operation():
    script = """
        import fusel
        jnp.ones(1)
        try:
            fusel.jax.enable()
        except fusel.FuselError as error:
            print("before the first operation" in str(error))
        jax.extend.backend.clear_backends()
        fusel.jax.enable()
        print(jnp.ones(1).device.client.platform_version.split()[-2])
    """
    assert output_of("import jax.extend.backend\n" + textwrap.dedent(script), platforms="cpu").split() == [
        "True",
        "fusel",
    ]


def test_a_sample_of_jaxs_harnesses_agrees():
    process = python("tools/run_harnesses.py", "--count", "40", "--seed", "1", "--x64")
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_plugin_does_nothing_unless_it_is_named():
    script = """
        assert jax.default_backend() != "fusel"
        print(*sorted(name for name in sys.modules if name.startswith(("fusel.", "llvmlite"))))
    """
    assert output_of(script, platforms="cpu").split() == [
        "fusel.errors",
        "fusel.jax",
        "fusel.jax.platform",
        "fusel.jax.plugin",
        "fusel.jax.plugin.discovery",
        "fusel.release",
    ]


def test_starting_it_does_not_make_jax_trace_again():
    script = """
        traced = jax.jit(lambda x: print("traced") or x)
        traced(1), traced(1)
    """
    assert output_of(script) == "traced"


def test_an_unsupported_jax_is_named():
    process = python("-c", "import jax; jax.__version__ = '0.13.0.dev1'; jax.devices()")
    assert "does not support jax 0.13.0.dev1; run: pip install 'jax>=0.10.2,<0.13'" in process.stderr


# Whatever reads, holds or rewrites a graph, and whatever writes LLVM text or compiles it.
ONLY_FOR_COMPILING = """
    analysis passes planning index distributed report loops.math stablehlo.reader stablehlo.syntax.scanner
    hlo.module hlo.attributes hlo.ops hlo.text hlo.meshes compiler.weights compiler.compilation
    native.builder native.unit native.emission native.system_calls runtime.thunks runtime.lowlevel.whole
    jax.plugin.functions jax.ffi backends.cuda.machine
"""


def test_a_second_run_imports_no_compiler_even_if_its_lines_moved(tmp_path):
    script = """
        x = jnp.arange(2.0) + 1
        print(*sys.modules)
        print(jax.pure_callback(np.{}, jnp.zeros(2), x), "fusel.passes" in sys.modules)
    """
    cache = {"FUSEL_CACHE": "1", "FUSEL_CACHE_DIR": str(tmp_path)}
    assert output_of(script.format("negative"), **cache).endswith("\n[-1. -2.] True")
    imported, result = output_of("\n\n" + script.format("square"), **cache).split("\n")
    assert result == "[1. 4.] False"
    unwanted = {f"fusel.{name}" for name in ONLY_FOR_COMPILING.split()}
    assert all(map(find_spec, unwanted)) and not unwanted.intersection(imported.split())


def test_arrays_and_programs_may_be_freed_while_an_exception_unwinds():
    script = """
        for _ in range(3):
            try:
                [jnp.ones(3), jax.jit(lambda x: x + 1).lower(1).compile(), 1 / 0]
            except ZeroDivisionError:
                print("caught")
    """
    assert output_of(script).split() == ["caught"] * 3


def test_ctrl_c_arrives_as_itself_in_calls_loops_callbacks_and_compiles():
    script = """
        import gc, logging
        from tests.support.systems import press_ctrl_c
        from fusel.jax import programs

        gc.disable()  # JAX has a hook in the collector, where Python would ignore the exception.
        logging.disable()  # JAX logs a callback's exception.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.ones(3, np.float32)
        tiny = jax.jit(lambda x: x * 2)
        endless = jax.jit(lambda x, on: jax.lax.while_loop(lambda x: on & (x[0] < 2), jnp.sin, x))
        calling = jax.jit(lambda x: jax.pure_callback(lambda x: time.sleep(0.001) or x, x, x))
        tiny(x), endless(x, False), calling(x)
        works = [lambda: np.asarray(tiny(x)), lambda: endless(x, True), lambda: calling(x)]
        for attempt in range(30):
            timer = threading.Timer(0.002 + attempt / 10000, press_ctrl_c)
            try:
                timer.start()
                while True:
                    works[attempt % 3]()
            except KeyboardInterrupt:
                timer.join()
        compile_text = programs.compile_text
        programs.compile_text = lambda *_, **__: (press_ctrl_c(), time.sleep(0.1))
        try:
            jnp.cos(x)
        except KeyboardInterrupt:
            programs.compile_text = compile_text
        print(tiny(x), calling(x), jnp.cos(x - 1))
    """
    assert output_of(script) == "[2. 2. 2.] [1. 1. 1.] [1. 1. 1.]"


def test_threads_may_read_one_array_at_once():
    script = """
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-6)
        add = jax.jit(lambda x: (x + 1, x.astype(jnp.int4)))  # One is viewed, and the other copied.
        arrays = [array for _ in range(300) for array in add(np.int32([1, 2]))]

        def read(_):
            return sum(int(np.asarray(array)[0]) + int(add(arrays[0])[0].shape[0]) for array in arrays)

        print(*ThreadPoolExecutor(4).map(read, range(4)))
    """
    assert output_of(script).split() == ["2100"] * 4


def test_the_interpreter_may_exit_with_arrays_programs_and_threads_alive():
    script = """
        import atexit

        atexit.register(lambda: print(f(x)))
        f = jax.jit(lambda x: jax.pure_callback(np.negative, x, x) * 2)
        x = f(jnp.ones(2))
        sys.kept = cycle = [x, np.asarray(x), f, f.lower(x).compile()]
        cycle.append(cycle)
        threading.Thread(target=lambda x: threading.Event().wait(), args=[f(x)], daemon=True).start()
    """
    assert output_of(script) == "[4. 4.]"


@needs_linux
def test_a_million_calls_leak_no_memory():
    script = """
        import resource

        step = jax.jit(lambda x: x + 1, donate_argnums=0)

        def peak_after(calls, x=np.int32(0)):
            for count in range(calls):
                x = step(x if count % 10 else np.asarray(x).copy())
            assert x == calls
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        print(-peak_after(10_000) + peak_after(1_000_000))
    """
    assert int(output_of(script)) < 1024  # In KiB on Linux: about a byte for each call.
