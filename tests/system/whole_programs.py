"""Each front end once, in one process, since an emulated one may be unable to start another.

JAX chooses its backends once, so this file is run by itself: tools/foreign.py does, and the workflow.
"""

import ctypes
import os
import platform
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.systems import IS_WINDOWS

import fusel
from fusel.cli import main
from fusel.native.backend import Library
from fusel.native.target import host_target

os.environ |= {"FUSEL_JAX": "1", "FUSEL_THREADS": "3"}
EXAMPLES = Path(__file__).parents[2] / "examples"
IS_ARM_LINUX = (sys.platform, platform.machine()) == ("linux", "aarch64")
ROWS = np.arange(40 * 32).reshape(40, 32) % 7
LAYER = f"""x = f32[2,40] parameter(0)
  w = f32[40,32] constant({str(ROWS.tolist()).replace("[", "{").replace("]", "}")})
  ROOT y = f32[2,32] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
X = np.arange(80, dtype=np.float32).reshape(2, 40)


def test_an_unchanged_jax_script_runs(capsys):
    runpy.run_path(str(EXAMPLES / "plain_jax.py"), run_name="__main__")
    first, second = capsys.readouterr().out.splitlines()
    assert (first, "by fusel" in second) == ("y = 3.00 x + 1.00", True)


def test_threads_lapack_and_a_callback_work_in_one_jax_program():
    import jax
    import jax.numpy as jnp

    def spectrum(x):
        values = jnp.linalg.eigvalsh(jnp.tanh(x) @ jnp.tanh(x).T)
        return jax.pure_callback(np.negative, values, values)

    x = np.random.default_rng(0).standard_normal((96, 1024), np.float32)
    assert "lapack_ssyevd" in jax.jit(spectrum).lower(x).as_text()
    np.testing.assert_allclose(
        jax.jit(spectrum)(x), -np.linalg.eigvalsh(np.tanh(x) @ np.tanh(x).T), rtol=1e-4
    )


def test_the_command_checks_a_run():
    done = CliRunner().invoke(main, ["run", str(EXAMPLES / "softmax.hlo"), "--check", "--profile"])
    assert (done.exit_code, "agree with the interpreter" in done.output) == (0, True)


@pytest.mark.filterwarnings("error")  # A cluster that fails to compile warns.
def test_a_tensorflow_graph_runs_in_clusters():
    session, x = (
        fusel.tf.Session(fusel.tf.load(EXAMPLES / "diamond.pbtxt"), 2),
        np.float32([0.1, 0.2, 0.3, 0.4]),
    )
    expected = np.sqrt(np.log1p(np.exp(-2 * np.tanh(x * x + x))))
    np.testing.assert_allclose(session.run("y:0", {"x": x}), expected, rtol=1e-5)
    assert len(session.summary().clusters) == 2


def test_a_second_compile_comes_from_the_cache(tmp_path, monkeypatch):
    from fusel.compiler.compilation import Compilation

    monkeypatch.setenv("FUSEL_CACHE", "1")
    monkeypatch.setenv("FUSEL_CACHE_DIR", str(tmp_path))
    fusel.compile(LAYER)
    monkeypatch.setattr(Compilation, "unbound", lambda *_, **__: pytest.fail("it was compiled again"))
    assert np.array_equal(fusel.compile(LAYER)(X), X @ ROWS)


def test_a_program_that_any_system_saved_opens(tmp_path):
    folder = Path(os.environ.get("FUSEL_TEST_EXCHANGE", tmp_path))
    fusel.compile(LAYER).save(folder / f"{host_target().triple}.fusel")
    assert {np.array_equal(fusel.load_executable(path)(X), X @ ROWS) for path in folder.glob("*.fusel")} == {
        True
    }


def call(address):
    y, scratch = np.zeros((2, 32), np.float32), np.zeros(1 << 20, np.uint8)
    inputs, outputs = ((ctypes.c_void_p * 1)(array.ctypes.data) for array in (X, y))
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)
    assert function(inputs, outputs, scratch.ctypes.data + -scratch.ctypes.data % 64) == 0
    return y


def test_an_export_for_this_machine_runs(tmp_path):
    export = fusel.export(LAYER, tmp_path, "layer", cpu="native")
    if export.shared_library:
        address = ctypes.cast(ctypes.CDLL(str(export.shared_library)).layer_run, ctypes.c_void_p).value
    else:
        address = (library := Library([export.object.read_bytes()], ["layer_run"])).address("layer_run")  # noqa: F841
    assert np.array_equal(call(address), X @ ROWS)


@pytest.mark.skipif(not IS_ARM_LINUX, reason="needs Linux on Arm")
def test_an_export_for_macos_computes_the_same_where_it_needs_nothing_of_macos(tmp_path):
    """LLVM's linker takes Mach-O on any system, and the two conventions agree on these arguments."""
    export, c = (
        fusel.export(LAYER, tmp_path, "layer", target="aarch64-macos", cpu="generic"),
        ctypes.CDLL(None),
    )
    imports = {
        f"_{name}": ctypes.cast(c[name], ctypes.c_void_p).value for name in ("memcpy", "memset", "bzero")
    }
    library = Library([export.object.read_bytes()], ["_layer_run"], imports)
    assert np.array_equal(call(library.address("_layer_run")), X @ ROWS)


@pytest.mark.parametrize("seed", range(60 if IS_WINDOWS else 8))
def test_a_random_program_gives_one_result(seed):
    from support.random_programs.check import find_fault
    from support.random_programs.generate import generate

    assert find_fault(generate(seed)) is None
