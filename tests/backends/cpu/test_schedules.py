"""Every schedule, at sizes that leave something over in every loop, for each width of vector."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole

import fusel
from fusel.backends.cpu import nests
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import choose_cpu
from fusel.compiler.compilation import Compilation


def convolve(x, kernel, layout=("NHWC", "HWIO", "NHWC"), stride=1, **options):
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **options)


def gradients(function):
    return jax.grad(lambda x, kernel: (function(x, kernel) ** 2).sum(), (0, 1))


CASES = {
    "product": (jnp.matmul, (67, 1100), (1100, 83)),
    "transposed product": (lambda a, b: (a.T @ b.T).T, (301, 45), (70, 301)),
    "matrix by vector": (jnp.matmul, (131, 777), (777,)),
    "vector by matrix": (jnp.matmul, (401,), (401, 333)),
    "tiny batched product": (jnp.matmul, (500, 5, 3), (500, 3, 6)),
    "long thin product": (lambda a: a.T @ a, (20_011, 5)),
    "convolution": (convolve, (2, 13, 11, 20), (3, 3, 20, 27)),
    "depthwise convolution": (
        lambda x, k: convolve(x, k, feature_group_count=19),
        (2, 9, 9, 19),
        (3, 3, 1, 19),
    ),
    "strided convolution gradients": (
        gradients(lambda x, k: convolve(x, k, stride=2)),
        (2, 9, 8, 3),
        (3, 2, 3, 5),
    ),
    "channels-first gradients": (
        gradients(lambda x, k: convolve(x, k, ("NCWH", "OIHW", "NCWH"), stride=3)),
        (2, 3, 10, 11),
        (4, 3, 2, 4),
    ),
    "row sums": (lambda x: x.sum(1), (37, 5003)),
    "column sums": (lambda x: x.sum(0), (2003, 139)),
    "total": (jnp.sum, (300_007,)),
    "transpose": (lambda x: x.T + 1, (301, 203)),
    "interleaving": (lambda x: jnp.stack([x[:, ::2], -x[:, 1::2]], -1)[:, ::-1], (41, 70)),
    "short rows": (lambda x: (jnp.stack([x, -x, x * x], -1), jnp.stack([x.T > 0] * 5, -1)), (7, 37)),
    "rows in pieces": (lambda x: jnp.stack([x + n for n in range(11)], -1), (45,)),
    "many pieces": (lambda x: jnp.concatenate([x[:, :n] * n for n in range(1, 20)], 1), (9, 20)),
    "pooling": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (5, 3), (2, 2), "SAME"), (33, 47)),
    "frames": (lambda x: x[jnp.arange(90)[:, None] * 7 + jnp.arange(75)], (700,)),
}


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("name", CASES)
def test_schedule_gives_the_exact_result(name, vector_bytes):
    function, *shapes = CASES[name]
    arguments = [whole(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    Compiled(function, *arguments, vector_bytes=vector_bytes).check()


@pytest.mark.parametrize("length", [5, 37, 200_003])
def test_argmax_gives_the_first_nan_and_the_first_of_equals(length):
    x = np.zeros((3, length), np.float32)
    x[0, [2, -1]], x[1, [length // 2, -1]], x[1, 0] = 1, np.nan, 9
    assert Compiled(lambda x: x.argmax(1), x).run().tolist() == [2, length // 2, 0]


@pytest.mark.parametrize("shape", [(2**21,), (2**20, 2), (40_000, 50)])
def test_a_long_sum_stays_accurate(shape):
    total = Compiled(lambda x: x.sum(0), np.full(shape, 0.1, np.float32)).run()
    np.testing.assert_allclose(total, shape[0] * float(np.float32(0.1)), rtol=3e-6)


def test_an_initial_value_is_added_once():
    Compiled(lambda x, z: lax.reduce(x, z, lax.add, [1]), whole(3, 9001), np.float32(5)).check()


def test_a_scatter_of_rows_adds_repeats_in_order_on_any_number_of_threads():
    rows = np.random.default_rng(0).integers(-5, 55, 4000, dtype=np.int32)
    Compiled(lambda x, rows: jax.ops.segment_sum(x, rows, 50), normal(4000, 40), rows).check()


@pytest.mark.parametrize("columns", [2, 3, 4])
def test_a_product_with_short_rows_stores_them_whole(columns):
    Compiled(lambda x, y: jnp.einsum("km,kn->mn", x, y), whole(5, 203), whole(5, columns)).check()


def test_a_convolution_does_not_store_its_lanes_in_one_set_of_the_cache(monkeypatch):
    strides, choose = [], nests.choose_schedule

    def note(stage, *arguments):
        schedule = choose(stage, *arguments)
        if stage.is_product:
            strides.extend(result.stride(schedule.vector) for result in stage.reduction.results)
        return schedule

    def layers(x, kernels):
        return lax.scan(lambda x, k: (lax.conv(x, k, (1, 1), "SAME"), None), x, kernels)[0]

    monkeypatch.setattr(nests, "choose_schedule", note)
    Compiled(layers, whole(4, 32, 32, 32), whole(9, 32, 32, 3, 3), vector_bytes=64)
    assert strides and all(stride % 512 for stride in strides)


@pytest.mark.parametrize(("columns", "is_fetched"), [(515, True), (500, False)])
def test_a_factor_with_long_rows_is_fetched_ahead_down_its_columns(columns, is_fetched, monkeypatch):
    fetches, plan = [], nests.next_columns
    monkeypatch.setattr(
        nests, "next_columns", lambda *given: fetches.extend(found := [*plan(*given)]) or found
    )
    caches = (32 << 10, 64 << 10, 128 << 10)
    Compiled(lambda x, y: x.T @ y, whole(40, columns), whole(40, 64), cache_bytes=caches).check()
    assert bool(fetches) == is_fetched


def test_rows_along_several_axes_share_a_packed_factor_as_those_along_one_do():
    def tasks(*dims):
        lowered = jax.jit(jnp.matmul).lower(jax.ShapeDtypeStruct(dims, "f4"), jnp.zeros((128, 512)))
        compilation = Compilation(
            fusel.parse(lowered.as_text()), CpuBackend(), choose_cpu("x86_64", "znver5")
        )
        return compilation.catalog.find(compilation.optimized.entry.root, 1).kernel.phases[0].tasks

    assert tasks(4, 30, 30, 128) <= tasks(3600, 128)


@pytest.mark.parametrize(("count", "copied"), [(65, 2), (100, 72)])
def test_a_concatenation_just_past_the_limit_copies_few_pieces_twice(count, copied):
    compiled = Compiled(lambda x: jnp.concatenate([x + k for k in range(count)]), whole(256)).check()
    assert compiled.arena_bytes <= copied * 1024


def test_a_product_of_one_term_may_have_a_factor_that_no_cache_holds():
    caches = (2 << 10, 16 << 10, 16 << 10)
    formula = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    Compiled(formula, whole(1, 77, 81, 1), whole(1, 1, 1, 64), cache_bytes=caches).check()


def test_a_scatter_has_room_for_its_chunks_whatever_the_caches():
    def scatter(x, places, y):
        return x.at[places * 2].add(jnp.floor(y / 2))

    places = np.arange(7, dtype=np.int32)[:, None] * 9 + np.arange(95, dtype=np.int32)
    Compiled(scatter, whole(400), places, whole(7, 95), cache_bytes=(1 << 10,) * 3).check()
