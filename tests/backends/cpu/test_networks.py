"""What whole networks need: weights packed once, images with their channels last, and Winograd's tiles."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole

import fusel
from fusel.backends.cpu import winograd
from fusel.backends.cpu.machine import choose_cpu
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Module
from fusel.hlo.tolerance import mismatch
from fusel.native.dot_instructions import VDPBF16PS, VPDPBUSD, VPMADDWD

ZEN = {"vector_bytes": 64, "vector_registers": 32, "cache_bytes": (48 << 10, 1 << 20, 32 << 20)}


def with_constants(function, weights, *arguments, **machine):
    """The weights are constants of the program, on every version of JAX."""
    text = jax.jit(function).lower(weights, *arguments).as_text()
    module = fusel.parse(text)
    leaves = jax.tree.leaves(weights)
    b = Builder(Computation("main"))
    given = [
        *map(b.constant, leaves),
        *(b.parameter(n, x.shape) for n, x in enumerate(module.entry.parameters[len(leaves) :])),
    ]
    b.computation.root = b.emit(ops.CALL, *given, called=[module.entry])
    return Compiled(Module("frozen", b.computation), *arguments, **machine)


def operations(compiled, op):
    computations = compiled.compilation.optimized.computations()
    return [x for computation in computations for x in computation.instructions if x.op is op]


@pytest.mark.parametrize(
    ("formula", "x", "weights"),
    [
        ("mk,kn->mn", (20, 96), (96, 200)),
        ("mk,kn->mn", (1, 96), (96, 300)),
        ("mk,nk->mn", (30, 96), (288, 96)),
        ("btd,dhk->bthk", (2, 9, 40), (40, 3, 80)),
        ("emk,ekn->emn", (3, 18, 33), (3, 33, 150)),
    ],
)
def test_fixed_weights_are_packed_by_the_prologue_and_never_again(formula, x, weights):
    compiled = with_constants(lambda w, x: jnp.einsum(formula, x, w), whole(*weights), whole(*x)).check()
    assert compiled.compilation.prologue is not None
    assert compiled.image.interface.local_bytes == compiled.arena_bytes == 0
    assert len(compiled.kernels) == 1


@pytest.mark.parametrize(
    ("dtype", "total", "instruction"),
    [
        (ml_dtypes.bfloat16, np.float32, VDPBF16PS),
        (np.int8, np.int32, VPDPBUSD),
        (np.int8, np.int32, VPMADDWD),
    ],
)
def test_narrow_weights_stay_narrow_when_packed(dtype, total, instruction):
    weights = whole(94, 192).astype(dtype)
    compiled = with_constants(
        lambda w, x: lax.dot(x, w, preferred_element_type=total),
        weights,
        whole(20, 94).astype(dtype),
        dot_instructions=(instruction,),
    ).check()
    assert compiled.compilation.prologue is not None
    assert sum(x.nbytes for x in compiled.image.interface.constants) < 1.1 * weights.nbytes


def test_scaled_weights_are_packed_as_they_are_stored():
    weights = whole(4, 32, 384).astype(ml_dtypes.int4), whole(4, 1, 384)

    def dense(w, x):
        return x @ (w[0].astype(np.float32) * w[1]).reshape(128, 384)

    compiled = with_constants(dense, weights, whole(1, 128)).check()
    assert compiled.compilation.prologue is not None
    assert sum(x.nbytes for x in compiled.image.interface.constants) < 1.5 * weights[0].size


def block(kernels, x):
    """Channels first, through every kind of operation that a layout is carried through."""

    def convolve(x, kernel, stride=1):
        return lax.conv(x, kernel, (stride, stride), "SAME", precision="highest")

    y = jnp.maximum(convolve(x, kernels[0]) + kernels[1][0, :, 0, 0][:, None, None], 0)
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 3), (1, 1, 2, 1), "SAME")
    z = jnp.concatenate(
        [convolve(y, kernels[1])[:, 2:, ::-1], jnp.pad(y[..., 1:], ((0, 0),) * 3 + ((1, 0),))], 1
    )
    return convolve(z % 5, kernels[2], 2), z.sum((0, 2)), z.transpose(3, 1, 0, 2), z.reshape(2, -1)


def test_channels_go_last_from_one_convolution_to_the_next():
    kernels = whole(16, 3, 3, 3), whole(20, 16, 1, 2), whole(17, 34, 3, 3)
    for compiled in (
        Compiled(block, kernels, whole(2, 3, 12, 9)),
        with_constants(block, kernels, whole(2, 3, 12, 9)),
    ):
        convolutions = operations(compiled.check(), ops.CONVOLUTION)
        assert sorted((x.attrs.lhs[1], x.attrs.out[1]) for x in convolutions) == [(1, 3), (3, 3), (3, 3)]


def convolution(kernel, x, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), [(1, 0), (2, 1)], dimension_numbers=numbers, **options)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_is_accurate_and_leaves_infinities_where_they_belong(side, monkeypatch):
    monkeypatch.setattr(winograd, "_best_side", lambda *_: side)
    kernel, x = normal(3, 3, 24, 20), normal(2, 10, 7, 24)
    compiled = with_constants(convolution, kernel, x).check(exact=False)
    assert operations(compiled, ops.DOT)
    expected = fusel.evaluate(compiled.module, x)
    assert np.abs(compiled.run() - expected).max() < 1e-5 * np.abs(expected).max()
    x[0, 4, 4, 0], x[1, 2, 2, 3] = np.inf, np.nan
    assert mismatch(compiled.run(), fusel.evaluate(compiled.module, x)) is None


def test_winograd_is_only_for_large_convolutions_at_default_precision():
    def uses_winograd(size, channels, **options):
        shapes = (
            jax.ShapeDtypeStruct(dims, np.float32)
            for dims in ((3, 3, channels, 64), (1, size, size, channels))
        )
        module = fusel.parse(jax.jit(partial(convolution, **options)).lower(*shapes).as_text())
        return winograd.use_winograd(module, choose_cpu("x86_64", "znver5"))

    assert uses_winograd(56, 64)
    assert not uses_winograd(56, 64, precision="highest")
    assert not uses_winograd(56, 3)
    assert not uses_winograd(6, 64)


def test_rows_that_share_a_panel_are_tasks_of_their_own():
    compiled = with_constants(lambda w, x: x @ w, whole(512, 384), whole(128, 512), **ZEN).check()
    (entry,) = compiled.compilation.catalog.entries
    assert entry.kernel.phases[0].tasks >= 24


def test_a_product_of_one_row_has_a_task_for_each_narrow_panel():
    compiled = with_constants(lambda w, x: x @ w, whole(512, 768), whole(1, 512), **ZEN).check()
    (entry,) = compiled.compilation.catalog.entries
    assert entry.kernel.phases[0].tasks >= 24


@pytest.mark.parametrize(("rows", "last_cache", "is_packed"), [(1, 1, False), (1, 32, True), (16, 1, True)])
def test_a_huge_embedding_is_not_packed_for_one_row(rows, last_cache, is_packed):
    machine = ZEN | {"cache_bytes": (48 << 10, 1 << 20, last_cache << 20)}
    logits = with_constants(lambda w, x: x @ w.T, whole(1024, 512), whole(rows, 512), **machine).check()
    assert (logits.compilation.prologue is not None) == is_packed


@pytest.mark.parametrize(("rows", "run", "rank"), [(64, 17, 3), (7, 17, 4), (64, 16, 4)])
def test_short_runs_of_columns_are_joined_for_many_rows(rows, run, rank):
    compiled = Compiled(
        partial(jnp.einsum, "bik,bjkl->bijl"), whole(2, rows, 9), whole(2, 3, 9, run), **ZEN
    ).check()
    assert [dot.array.rank for dot in operations(compiled, ops.DOT)] == [rank]


@pytest.mark.parametrize(
    ("formula", "state", "trips", "is_turned"),
    [
        ("bk,nk->bn", (3, 24), 9, True),
        ("nk,k->n", (24,), 9, True),
        ("nk,kb->nb", (24, 3), 9, False),
        ("bk,nk->bn", (3, 24), 3, False),
    ],
)
def test_a_loop_sums_down_the_columns_of_its_matrix(formula, state, trips, is_turned):
    def run(w, h):
        def step(_, h):
            return jnp.einsum(formula, *((w, h) if formula[0] == "n" else (h, w))) % 5

        return lax.fori_loop(0, trips, step, h)

    (dot,) = operations(Compiled(run, whole(24, 24), whole(*state)).check(), ops.DOT)
    (side,) = (n for n, x in enumerate(dot.operands) if x.array.dims == (24, 24))
    summed = (dot.attrs.lhs_contracting_dims, dot.attrs.rhs_contracting_dims)[side]
    assert summed == ((0,) if is_turned else (1,))
