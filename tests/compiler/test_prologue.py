import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support.compiled import normal, whole

import fusel
from fusel.analysis.fixed import fixed_values, keep
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.generator import CpuGenerator
from fusel.compiler.compilation import Compilation
from fusel.compiler.driver import compile_module
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.hlo.tolerance import mismatch
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.warming import warming

W, X = whole(40, 50), whole(40, 50, seed=1)


def held(function, *arguments):
    """The types of the arrays that the loaded program holds, once its result has been checked."""
    module = fusel.jit(function).lower(*arguments)
    program = fusel.compile(module)
    assert mismatch(program(*arguments), fusel.evaluate(module, *arguments)) is None
    constants = program.executable.image.interface.constants
    return sorted((each.dtype.name, each.shape) for each in constants if each.ndim)


@pytest.fixture
def padding_pass(monkeypatch):
    """A backend that wants the fixed operand of each subtraction stored with 3 more columns."""

    def pad(module):
        fixed = fixed_values(module)
        for computation in module.computations():
            for x in [x for x in computation.instructions if x.op is ops.SUBTRACT and x.operands[1] in fixed]:
                b, (left, right) = Builder(computation), x.operands
                wide = keep(b, b.pad(right, b.constant(np.float32(0)[...]), (0, 0), (0, 3)))
                x.set_operands([left, b.slice(wide, (0, 0), right.array.dims)])
        return True

    monkeypatch.setattr(CpuGenerator, "passes", (pad,))


def test_work_on_weights_alone_is_done_once_and_the_originals_are_let_go():
    gain, variance = normal(2000), normal(2000, seed=1) ** 2
    assert held(lambda x: x * (gain * jax.lax.rsqrt(jnp.add(variance, 1))), normal(2000)) == [
        ("float32", (2000,))
    ]
    assert held(lambda x: x + jnp.transpose(W), X.T) == [("float32", (50, 40))]


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.bfloat16])
def test_narrow_weights_stay_narrow(dtype):
    narrow, name = W.astype(dtype), np.dtype(dtype).name
    assert held(lambda x: x + jnp.asarray(narrow).astype(np.float32) * 0.5, X) == [(name, (40, 50))]
    assert held(lambda x: x + (jnp.asarray(narrow).astype(np.float32) * 0.5)[:4], X[:4])[0][0] == name


def test_nothing_is_expanded_and_views_are_not_stored():
    column = normal(1100, 1)
    assert held(lambda x: x + jnp.exp(jnp.multiply(column, x.shape[1] * jnp.arange(8.0))), normal(1100, 8))[
        -1
    ] == (
        "float32",
        (1100, 1),
    )
    assert held(lambda x: x + jnp.asarray(W)[:20] + x * jnp.asarray(W)[20:], X[:20]) == [
        ("float32", (40, 50))
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - W,
        lambda x: jax.lax.fori_loop(0, 50, lambda _, y: jax.lax.fori_loop(0, 50, lambda _, z: z - W, y), x),
        lambda x: jax.lax.cond(x[0, 0] > -9, lambda y: y - W, jnp.sin, x),
    ],
)
def test_what_a_backend_marks_is_stored_whatever_its_size(padding_pass, function):
    assert held(function, X) == [("float32", (40, 53))]


def test_state_that_a_loop_changes_is_not_fixed(padding_pass):
    def swap(x):
        return jax.lax.fori_loop(0, 51, lambda _, s: (s[1], s[0] - s[1] / 3 * 0 - s[1]), (x, jnp.asarray(W)))

    assert held(swap, X) == [("float32", (40, 50))]


def test_a_scans_inputs_are_multiplied_by_a_weight_before_the_loop():
    matrix, rows = whole(64, 64), whole(20, 64)
    module = fusel.jit(lambda xs: jax.lax.scan(lambda h, x: (h / 2 + x @ matrix, None), xs[0], xs)[0]).lower(
        rows
    )
    assert re.findall(r"(\S+) dot\(", str(Compilation(module, CpuBackend()).optimized)) == ["f32[20,64]"]


def test_fixed_parameters_are_prepared_again_for_other_arrays(padding_pass):
    module = fusel.jit(lambda x, w: x - w).lower(X, W)
    module.fixed_parameters = frozenset([1])
    program, weights = compile_module(module), W.copy()
    assert np.array_equal(program(X, weights), X - W)
    weights[:] = 0  # Which breaks the promise, and so shows that the prologue does not run again.
    assert np.array_equal(program(2 * X, weights), 2 * X - W)
    assert np.array_equal(program(X, 3 * W), X - 3 * W)


def test_a_jitted_closure_gets_a_prologue(padding_pass):
    assert np.array_equal(fusel.jit(lambda x: x - W)(X), X - W)


def test_the_memory_for_a_prologue_is_fetched_ahead_within_the_heaps_limit(monkeypatch):
    runtime, shape = native_runtime(), Shape(DType.F32, (5 << 20,))
    monkeypatch.setattr(runtime, "idle_limit", runtime.idle_bytes + 3 * shape.byte_size)
    touch, spans = runtime.touch, []
    monkeypatch.setattr(runtime, "touch", lambda *given: (spans.append(given[1]), touch(*given)))
    with warming(runtime, [shape] * 5):
        pass
    idle = runtime.idle_bytes
    results = [runtime.empty(shape) for _ in range(2)]
    assert spans == [2] and idle - runtime.idle_bytes == sum(each.nbytes for each in results)


def test_a_compilation_compiles_its_prologue_once():
    compilation = Compilation(fusel.jit(lambda x: x + jnp.transpose(W)).lower(X.T), CpuBackend())
    assert compilation.unbound().prologue is compilation.timed()[0].prologue is not None
