"""Loops that add mostly zero arrays to their state keep every bit, and stop passing over all of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, walk

from fusel.runtime.thunks import ConditionalThunk, CopyThunk, KernelThunk, WhileThunk

ROWS, WIDTH, TRIPS = 64, 16, 12
PLACES = np.int32([[3, 3, 70], [5, -80, 5], [63, 0, 3]] * 4)  # Some repeat, and some are out of range.


def row(u, i):
    return lax.dynamic_update_slice(jnp.zeros((ROWS, WIDTH), u.dtype), u[:1], (i[0], 0))


def rows(u, i):
    return jnp.zeros((ROWS, WIDTH), u.dtype).at[i].add(u)


def cells(u, i):
    def add(j, s):
        return s + lax.dynamic_update_slice(jnp.zeros_like(s), u[:1, :2], (i[0], j))

    return lax.fori_loop(0, 10, add, jnp.zeros((ROWS, WIDTH)))


STEPS = {
    "a row": lambda s, u, i: s + row(u, i),
    "on the left": lambda s, u, i: row(u, i) + s,
    "two rows": lambda s, u, i: s + row(u, i) + row(u[1:], i[1:]),
    "a sum of patches": lambda s, u, i: s + (row(u, i) + (rows(u, i) + row(u[1:], i[1:]))),
    "an embedding": lambda s, u, i: s + rows(u, i),
    "a fixed row": lambda s, u, i: s + jnp.pad(u, ((2, ROWS - 5), (0, 0))),
    "a branch": lambda s, u, i: s + lax.cond(i[0] > 3, row, lambda u, i: jnp.zeros_like(s), u, i),
    "an inner loop": lambda s, u, i: s + cells(u, i),
    "a state that is read and set": lambda s, u, i: s.at[i[2]].set(-s[i[1]]) + row(u * s[i[2]], i),
}
NEAR_MISSES = {
    "not zeros": lambda s, u, i: s + lax.dynamic_update_slice(jnp.ones_like(s), u, (i[0], 0)),
    "negative zeros": lambda s, u, i: s + lax.dynamic_update_slice(jnp.full_like(s, -0.0), u, (i[0], 0)),
    "a decaying state": lambda s, u, i: s * -0.5 + row(u, i),
    "many single elements": lambda s, u, i: s + jnp.zeros_like(s).at[i[:, None], jnp.arange(WIDTH)].add(u),
}


def scanned(step, first=None, dtype=np.float32):
    """With terms of very different sizes, which show a reordered sum, and with zeros of both signs."""
    updates = (normal(TRIPS, 3, WIDTH) * 30.0 ** normal(TRIPS, 3, 1) * (normal(TRIPS, 1, WIDTH) > 0)).astype(
        dtype
    )

    def run(first, updates, places):
        first = jnp.zeros((ROWS, WIDTH), dtype) if first is None else first
        return lax.scan(lambda s, x: (step(s, *x), None), first, (updates, places))[0]

    text = jax.jit(run, keep_unused=True).lower(first, updates, PLACES).as_text()
    return Compiled(text, first, updates, PLACES).check()


def passes_over_the_state(compiled):
    """Outside a conditional, which only a state that may hold -0 takes."""
    program, kernels = compiled.compilation.thunks.thunks, compiled.compilation.catalog.entries
    inside = [
        {id(x): x for outer in walk(program) if isinstance(outer, kind) for x in walk(outer)}
        for kind in (WhileThunk, ConditionalThunk)
    ]
    each_trip = [x for key, x in inside[0].items() if key not in inside[1]]
    moved = [x.source.byte_size for x in each_trip if isinstance(x, CopyThunk)]
    moved += [kernels[x.kernel].kernel.bytes_moved for x in each_trip if isinstance(x, KernelThunk)]
    return max(moved) >= 2 * ROWS * WIDTH


@pytest.mark.parametrize("name", STEPS)
def test_only_the_patches_are_touched(name):
    assert not passes_over_the_state(scanned(STEPS[name]))


@pytest.mark.parametrize("name", ["two rows", "an embedding", "a state that is read and set"])
def test_a_state_that_holds_negative_zeros_keeps_its_bits(name):
    first = normal(ROWS, WIDTH) * (normal(ROWS, WIDTH, seed=1) > 0)
    assert not passes_over_the_state(scanned(STEPS[name], first))


def test_a_narrow_state_is_rounded_at_each_trip():
    assert not passes_over_the_state(scanned(STEPS["two rows"], dtype=jnp.bfloat16))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_dense_step_stays_dense(name):
    assert passes_over_the_state(scanned(NEAR_MISSES[name]))


def test_the_gradient_of_an_indexed_read_is_linear():
    def loss(xs):
        return lax.fori_loop(0, ROWS, lambda i, h: h * 0.5 + xs[i] ** 2, xs[0]).sum()

    assert not passes_over_the_state(Compiled(jax.grad(loss), normal(ROWS, WIDTH)).check())
