import ctypes
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from support.exports import STRICT_C, global_symbols, needs_gcc, needs_qemu, run_c, run_export
from support.images import run_python

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import CPUS, choose_cpu
from fusel.cli import main
from fusel.compiler.compilation import Compilation
from fusel.errors import ArgumentError, UnsupportedError
from fusel.hlo.arguments import flatten
from fusel.hlo.tolerance import mismatch
from fusel.native.emission import emit_assembly
from fusel.native.target import host_target

RANDOM = np.random.default_rng(0)
WEIGHTS = [RANDOM.standard_normal(dims, np.float32) / 16 for dims in [(784, 128), (128, 64), (64, 10)]]
BATCH = RANDOM.standard_normal((32, 784), np.float32)
SERIES = RANDOM.standard_normal((50, 19), np.float32)
DOUBLE = "ENTRY e {\n x = f32[3] parameter(0)\n ROOT r = f32[3] add(x, x)\n}"

LIBC = {"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_"}
# What a CPU without FMA or SSE4.1 has no instruction for.
LIBM = {
    name + f
    for name in ("fma", "floor", "ceil", "trunc", "rint", "nearbyint", "roundeven")
    for f in ("", "f")
}
THREADS = {"clock_gettime", "sched_yield", "sched_getcpu"} | {
    f"pthread_{name}"
    for name in (
        "atfork",
        "self",
        "getaffinity_np",
        "setaffinity_np",
        "create",
        "detach",
        "mutex_init",
        "mutex_lock",
        "mutex_unlock",
        "cond_init",
        "cond_wait",
        "cond_broadcast",
    )
}


def mlp(x):
    for weights in WEIGHTS[:-1]:
        x = jnp.tanh(x @ weights)
    return jax.nn.softmax(x @ WEIGHTS[-1])


def scan(series):
    def step(state, x):
        state = 0.9 * state + jnp.sin(x)
        return state, state.sum()

    return jax.lax.scan(step, jnp.zeros(19), series)


def assorted(x):
    narrow = [x.astype(dtype) * 3 for dtype in (jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn)]
    rounded = [jnp.floor(x), jnp.ceil(x), jnp.round(x), x % 0.3, abs(x) ** x, x.astype(jnp.int32) // 3]
    return *narrow, *rounded, jnp.sort(x), jnp.cumsum(x), jnp.fft.rfft(x), jax.lax.top_k(x, 3)


def ensemble(series):
    return jax.vmap(lambda scale: scan(series * scale)[1])(jnp.arange(24.0)), scan(series)


CASES = {"ensemble": (ensemble, SERIES)} | {
    "mlp": (mlp, BATCH),
    "scan": (scan, SERIES),
    "assorted": (assorted, SERIES[0, :16] * 3),
}


def lowered(name):
    function, argument = CASES[name]
    return fusel.jit(function).lower(argument), argument


def bits(arrays):
    return [array.tobytes() for array in arrays]


@needs_gcc
@pytest.mark.parametrize(("name", "threads"), [("mlp", 1), ("mlp", 3), ("scan", 1), ("ensemble", 3)])
def test_a_c_program_gets_the_bits_that_python_gets(tmp_path, name, threads):
    module, x = lowered(name)
    expected = fusel.compile(module)(x)
    export = fusel.export(module, tmp_path, name, cpu="native", threads=threads)
    assert bits(run_export(export, [x], expected)) == bits(flatten(expected))


@needs_gcc
@pytest.mark.skipif(not host_target().has("avx2"), reason="needs an x86-64-v3 machine")
@pytest.mark.parametrize("cpu", [None, "x86-64"])
def test_code_for_a_lesser_cpu_agrees_with_the_interpreter(tmp_path, cpu):
    module, x = lowered("assorted")
    expected = tuple(flatten(fusel.evaluate(module, x)))
    export = fusel.export(module, tmp_path, "assorted", cpu=cpu)
    assert mismatch(tuple(run_export(export, [x], expected)), expected) is None
    assert f"CPU {cpu or 'x86-64-v3'}." in export.header.read_text()


@needs_qemu
@pytest.mark.parametrize(("name", "threads"), [("mlp", 2), ("scan", 1), ("assorted", 1)])
def test_an_aarch64_export_agrees_under_qemu(tmp_path, name, threads):
    module, x = lowered(name)
    expected = tuple(flatten(fusel.evaluate(module, x)))
    export = fusel.export(module, tmp_path, name, target="aarch64-linux-gnu", threads=threads)
    assert mismatch(tuple(run_export(export, [x], expected, is_aarch64=True)), expected) is None
    assert export.shared_library.read_bytes()[18] == 183  # ELF's number for AArch64.


def test_the_code_of_an_mlp_is_small(tmp_path):
    export = fusel.export(lowered("mlp")[0], tmp_path, "mlp")
    assert 0 < export.object.stat().st_size - sum(weights.nbytes for weights in WEIGHTS) < 100_000


@pytest.mark.parametrize(
    ("target", "cpu", "threads", "allowed"),
    [
        ("x86_64", "x86-64", 1, LIBC | LIBM),
        ("x86_64", "x86-64-v3", 2, LIBC | THREADS),
        ("x86_64", "x86-64-v4", 1, LIBC),
        ("aarch64", "generic", 2, LIBC | THREADS),
    ],
)
def test_an_object_defines_one_symbol_and_needs_only_allowed_ones(tmp_path, target, cpu, threads, allowed):
    module = fusel.jit(lambda x, y: (assorted(x), y @ y.T)).lower(SERIES[0], BATCH)
    export = fusel.export(module, tmp_path, "f", target=target, cpu=cpu, threads=threads)
    defined, undefined = global_symbols(export.object.read_bytes())
    assert defined == {"f_run"}
    assert undefined - allowed == set()
    assert ("pthread_create" in undefined) == (threads > 1)


def test_an_object_for_this_process_needs_only_allowed_symbols():
    image = fusel.compile(lowered("assorted")[0]).executable.image
    defined, undefined = (
        set().union(*each) for each in zip(*map(global_symbols, image.objects), strict=True)
    )
    assert "run" in defined
    assert undefined - defined - LIBC - LIBM == set()


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction"),
    [
        ("x86_64-linux-gnu", None, r"vfmadd\w+ps\s.*%ymm"),
        ("x86_64-linux-gnu", "x86-64-v4", r"vfmadd\w+ps\s.*%zmm"),
        ("aarch64-linux-gnu", None, r"fmla\s+v\d+\.4s"),
    ],
)
def test_a_product_uses_the_widest_vectors_of_its_target(triple, cpu, instruction):
    target = choose_cpu(triple, cpu)
    code = Compilation(fusel.jit(lambda x: x.T @ x).lower(BATCH), CpuBackend(), target).code()
    assert re.search(instruction, emit_assembly(code.unit.text(), target))


def test_llvm_knows_every_cpu_that_is_offered(capfd):
    for architecture, names in CPUS.items():
        for name in names:
            assert (
                Compilation(fusel.parse(DOUBLE), CpuBackend(), choose_cpu(architecture, name)).image().objects
            )
    assert capfd.readouterr().err == ""


@needs_gcc
def test_two_threaded_exports_link_into_one_program_and_survive_a_fork(tmp_path):
    x = np.zeros(1 << 18, np.float32)
    for name, addend in ("first", 1), ("second", 10):
        module = fusel.jit(lambda x, addend=addend: jnp.exp(x) + addend).lower(x)
        fusel.export(module, tmp_path, name, cpu="native", threads=2)
    source = """
        #define _POSIX_C_SOURCE 200809L
        #include <stdio.h>
        #include <sys/wait.h>
        #include <time.h>
        #include <unistd.h>
        #include "first.h"
        #include "second.h"
        static float x[1 << 18], y[1 << 18], z[1 << 18];
        static _Alignas(64) char scratch[FIRST_SCRATCH_BYTES + SECOND_SCRATCH_BYTES];
        static void both(void) {
            for (int round = 0; round < 3; round++) {
                first_run((const void *[]){x}, (void *[]){y}, scratch);
                second_run((const void *[]){x}, (void *[]){z}, scratch);
                nanosleep(&(struct timespec){0, 5000000}, NULL); /* The workers fall asleep. */
            }
            printf("%g %g,", y[(1 << 18) - 1], z[0]);
            fflush(stdout);
        }
        int main(void) { both(); if (fork()) wait(NULL); both(); }
    """
    assert run_c(tmp_path, source, "first.o", "second.o", "-pthread") == b"2 11," * 3


@needs_gcc
def test_the_shared_library_loads_and_runs(tmp_path):
    export = fusel.export(DOUBLE, tmp_path / "new" / "folder", "twice", cpu="native")
    x, y = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    inputs, outputs = ((ctypes.c_void_p * 1)(array.ctypes.data) for array in (x, y))
    assert ctypes.CDLL(str(export.shared_library)).twice_run(inputs, outputs, None) == 0
    assert y.tolist() == [2, 4, 6]


def test_without_a_linker_there_is_no_shared_library_not_even_an_old_one(tmp_path, monkeypatch):
    (tmp_path / "libtwice.so").write_text("of another program")
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert fusel.export(DOUBLE, tmp_path, "twice").shared_library is None
    assert sorted(os.listdir(tmp_path)) == ["twice.h", "twice.o"]


@needs_gcc
def test_the_header_says_which_argument_each_input_is(tmp_path):
    row = SERIES[0]
    module = fusel.jit(lambda p, x: x * p["w"] + p["b"] + BATCH[0, :19]).lower({"w": row, "b": row}, row)
    header = fusel.export(module, tmp_path, "f").header.read_text()
    assert re.findall(r"inputs\[.* (\S+)", header) == ["p['b']", "p['w']", "x"]


def test_what_is_not_a_program_gets_the_way_to_make_it_one(tmp_path):
    with pytest.raises(ArgumentError, match=r"not Lowered; pass its as_text\(\)"):
        fusel.export(jax.jit(jnp.sin).lower(1.0), tmp_path, "f")
    with pytest.raises(fusel.FuselError, match=r"looks like a path; fusel\.load"):
        fusel.export("models/f.hlo", tmp_path, "f")


def test_tuples_are_flattened_and_tokens_left_out(tmp_path):
    text = """ENTRY e {
      p = (token[], s8[2], (f64[0], f64[])) parameter(0)
      t = token[] get-tuple-element(p), index=0
      a = s8[2] get-tuple-element(p), index=1
      q = (f64[0], f64[]) get-tuple-element(p), index=2
      c = pred[2] constant({true, false})
      ROOT r = ((f64[0], f64[]), token[], s8[2], pred[2]) tuple(q, t, a, c)
    }"""
    a, empty, b = np.int8([1, -2]), np.zeros(0), np.array(2.5)
    expected = (empty, b, a, np.array([True, False]))
    export = fusel.export(text, tmp_path, "f", cpu="native")
    assert bits(run_export(export, [a, empty, b], expected)) == bits(expected)
    assert re.search(r"inputs\[2\] +f64\[\] +double +8 bytes", export.header.read_text())


@pytest.mark.parametrize(("compiler", "options"), [("gcc", STRICT_C), ("g++", ["-Werror", "-Wall"])])
def test_names_from_the_program_stay_inside_the_headers_comments(tmp_path, compiler, options):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    module = fusel.parse(DOUBLE)
    module.name = module.entry.parameters[0].name = "*/ /* ??/\n#error x \\"
    header = fusel.export(module, tmp_path, "f").header
    language = "c" if compiler == "gcc" else "c++"
    assert subprocess.run([compiler, *options, "-fsyntax-only", "-x", language, header]).returncode == 0


def test_a_callback_is_refused_with_its_line_and_the_way_out(tmp_path):
    def noisy(x):
        jax.debug.print("{}", x)
        return x + 1

    with pytest.raises(UnsupportedError, match="EQX_ON_ERROR=nan") as refusal:
        fusel.export(fusel.jit(noisy).lower(1.0), tmp_path / "out", "noisy")
    assert f"test_export.py:{noisy.__code__.co_firstlineno + 1}: error: an export" in str(refusal.value)
    assert os.listdir(tmp_path) == []


def test_a_callback_without_a_source_line_is_refused_at_its_line_of_hlo(tmp_path):
    text = """ENTRY e {
      ROOT c = (f32[]) custom-call(), custom_call_target="xla_ffi_python_cpu_callback",
        backend_config={index = 0 : ui64}
    }"""
    with pytest.raises(UnsupportedError, match="<text>:2: error: an export cannot call back into Python"):
        fusel.export(text, tmp_path, "f")


@needs_gcc
@pytest.mark.skipif(not find_spec("diffrax"), reason="needs Diffrax")
def test_a_diffrax_solve_exports_by_the_way_out_that_the_refusal_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("EQX_ON_ERROR", "nan")
    printed = run_python(f"""
        import diffrax, fusel, numpy as np
        from support.exports import run_export

        def solve(y0, t1):
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, _: -y), diffrax.Heun(), 0.0, t1, 0.1, y0,
                stepsize_controller=diffrax.PIDController(1e-4, 1e-6), throw=False,
            )
            return solution.ys[0], solution.result == diffrax.RESULTS.successful

        one = np.float32(1)
        export = fusel.export(fusel.jit(solve).lower(one, one), {str(tmp_path)!r}, "solve", cpu="native")
        y, is_solved = run_export(export, [one, one], (np.array(one), np.array(True)))
        print(f"{{y:.3f}}", is_solved)
    """)
    assert printed == "0.368 True\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model"}, "cannot be used in C"),
        ({"name": "../up"}, "cannot be used in C"),
        ({"name": "2x"}, "cannot be used in C"),
        ({"target": "riscv64-linux-gnu"}, "no target 'riscv64-linux-gnu'"),
        ({"target": "x86_64", "cpu": "pentium9"}, "no CPU 'pentium9' for x86_64; fusel has x86-64-v3, "),
        ({"target": "arm64", "cpu": "haswell"}, "no CPU 'haswell' for aarch64"),
        ({"cpu": ""}, "no CPU ''"),
        ({"threads": 0}, "threads must be"),
        ({"directory": __file__}, "cannot write in"),
        ({"directory": None}, "expected a path"),
        ({"module": fusel.jit(scan)}, r"\.lower\("),
    ],
)
def test_a_wrong_call_is_named(tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        fusel.export(**{"module": DOUBLE, "directory": tmp_path, "name": "f", **options})
    assert os.listdir(tmp_path) == []


def test_the_command_writes_the_files_and_says_how_to_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(main, ["export", "-", "-o", "out", "--name", "Twice"], DOUBLE)
    assert done.exit_code == 0
    assert "link with: out/Twice.o -lm\n" in done.output
    header = (tmp_path / "out" / "Twice.h").read_text()
    assert "#define TWICE_SCRATCH_BYTES 64\n" in header
    assert "int Twice_run(const void *const *inputs, void *const *outputs, void *scratch);" in header
    wrong = CliRunner().invoke(main, ["export", "-", "-o", "out", "--name", "f", "--cpu", "z80"], DOUBLE)
    assert wrong.exit_code == 2


def test_a_program_that_needs_lapack_says_so_and_runs_when_linked_with_it(tmp_path):
    root = RANDOM.standard_normal((200, 200), np.float32)
    x = root @ root.T + 200 * np.eye(200, dtype=np.float32)
    export = fusel.export(fusel.jit(lambda x: jnp.linalg.eigh(x)[0]).lower(x), tmp_path, "f", cpu="native")
    assert "-llapack" in export.libraries
    assert "f.o -llapack" in export.header.read_text()
    assert "ssyevd_" in global_symbols(export.object.read_bytes())[1]
    if shutil.which("gcc") and os.path.isabs(subprocess.getoutput("gcc -print-file-name=liblapack.so")):
        expected = np.linalg.eigvalsh(x)
        np.testing.assert_allclose(run_export(export, [x], expected)[0], expected, rtol=1e-4)
