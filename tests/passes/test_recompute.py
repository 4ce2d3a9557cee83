"""Attention needs memory linear in its length, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiled import Compiled, normal, whole

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import choose_cpu
from fusel.compiler.compilation import Compilation
from fusel.hlo import ops


def plain(q, k, v):
    return jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0]


def causal(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def two_layers(q, k, v):
    x = causal(q, k, v)
    return causal(x - x.mean(1, keepdims=True), k, v)


def cached(q, k, v):
    """A prompt that continues what a cache holds."""
    start = jnp.argmax(k[0, :9, 0, 0])
    k, v = (jax.lax.dynamic_update_slice_in_dim(jnp.concatenate([x, x], 1), x, start, 1) for x in (k, v))
    mask = jnp.arange(k.shape[1]) <= start + jnp.arange(q.shape[1])[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask[None, None])


def gradient(function):
    return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


@pytest.mark.parametrize(
    ("function", "length", "cpu"),
    [
        (plain, 16_384, "znver5"),
        (causal, 40_000, "znver3"),
        (cached, 5_000, "znver5"),
        (gradient(plain), 16_384, "haswell"),
        (gradient(causal), 8_192, "znver5"),
        (gradient(two_layers), 40_000, "znver5"),
    ],
)
def test_long_attention_stores_no_table_of_all_pairs(function, length, cpu):
    q, k = (jax.ShapeDtypeStruct((1, length, heads, 64), np.float32) for heads in (8, 2))
    module = fusel.parse(jax.jit(function).lower(q, k, k).as_text())
    compilation = Compilation(module, CpuBackend(), choose_cpu("x86_64", cpu))
    assert compilation.thunks.interface.arena_bytes <= 8 * 4 * q.size
    tilings = [entry.stages._tiling for entry in compilation.catalog.entries if entry.stages.has_product]
    assert all(np.prod(tiling.sizes) <= np.prod(tiling.extents) / 32 for tiling in tilings)


def test_scores_that_are_computed_again_are_summed_in_order():
    arrays = normal(1, 70, 4, 8), normal(1, 70, 2, 8), normal(1, 70, 2, 8, seed=1)
    compiled = Compiled(gradient(two_layers), *arrays, cache_bytes=(1 << 10, 4 << 10, 16 << 10)).check(
        exact=False
    )
    computations = compiled.compilation.optimized.computations()
    dots = [x for each in computations for x in each.instructions if x.op is ops.DOT]
    scores = [x for x in dots if x.array.element_count == 4 * 70 * 70]
    assert scores
    assert all(x.attrs.in_order for x in scores)


@pytest.mark.parametrize(
    "rest",
    [
        abs,
        lambda x: x > 0,
        lambda x: jnp.sort(x + 1)[:, :3],
        lambda x: (-x.T, x.sum(0), x.max(1)),
        lambda x: (x.reshape(-1), (2 * x).sum(0)),
    ],
)
def test_a_huge_product_may_be_needed_whole_through_what_is_made_from_it(rest):
    caches = (32 << 10, 256 << 10, 256 << 10)
    Compiled(lambda x, y: rest(x @ y.T), whole(300, 8), whole(260, 8), cache_bytes=caches).check()
