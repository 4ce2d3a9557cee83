import jax.numpy as jnp
import pytest
from jax import lax
from support.compiled import Compiled, walk, whole

from fusel.runtime.thunks import KernelThunk, WhileThunk

STEPS, ROWS, WIDTH = 12, 3, 32

# Each takes the state, all inputs, the step and a matrix of 2 * WIDTH by WIDTH.
BATCHED = {
    "a vector": lambda h, xs, i, w: xs[i, 0] @ w,
    "a batch of rows": lambda h, xs, i, w: xs[STEPS - 1 - i] @ w,
    "the matrix first": lambda h, xs, i, w: (w.T @ xs[i].T).T,
    "another axis": lambda h, xs, i, w: xs.reshape(ROWS, STEPS, -1)[:, i] @ w,
    "computed inputs": lambda h, xs, i, w: (
        (jnp.abs(xs[i])[:, ::-1] - xs[i].max(1, keepdims=True) * w[:, 0]) @ w
    ),
    "two layers": lambda h, xs, i, w: jnp.maximum(xs[i] @ w, 0) @ w[:WIDTH],
    "an embedding": lambda h, xs, i, w: w.T[xs[i, :, 0].astype(int)] @ w,
    "a matrix for each row": lambda h, xs, i, w: jnp.einsum("rk,rkn->rn", xs[i], jnp.stack([w, -w, w * w])),
}
NEAR_MISSES = {
    "the state takes part": lambda h, xs, i, w: (xs[i] + h[0, 0] % 2) @ w,
    "the matrix changes": lambda h, xs, i, w: xs[i] @ (w + i),
    "two steps": lambda h, xs, i, w: (xs[i] - xs[i - 1]) @ w,
    "a window": lambda h, xs, i, w: lax.dynamic_slice_in_dim(xs[:, 0], i, ROWS) @ w,
    "few of many inputs": lambda h, xs, i, w: xs.reshape(STEPS * ROWS, -1)[i] @ w,
}


def flops_in_the_loop(product):
    def run(xs, w):
        return lax.fori_loop(0, STEPS, lambda i, h: h // 2 + product(h, xs, i, w), jnp.zeros((ROWS, WIDTH)))

    compiled = Compiled(run, whole(STEPS, ROWS, 2 * WIDTH), whole(2 * WIDTH, WIDTH)).check()
    (loop,) = (x for x in walk(compiled.compilation.thunks.thunks) if isinstance(x, WhileThunk))
    return sum(x.flops for x in walk(loop) if isinstance(x, KernelThunk) and x.is_matrix_product)


@pytest.mark.parametrize("name", BATCHED | NEAR_MISSES)
def test_a_scan_multiplies_all_its_inputs_at_once(name):
    assert (flops_in_the_loop((BATCHED | NEAR_MISSES)[name]) == 0) == (name in BATCHED)


@pytest.mark.parametrize(("rows", "width", "is_batched"), [(31, 16, True), (32, 16, False), (32, 72, True)])
def test_many_rows_are_batched_only_for_a_large_matrix(rows, width, is_batched):
    def run(xs, w):
        return lax.scan(lambda h, x: (h // 2 + x @ w, None), xs[0], xs)[0]

    entry = Compiled(run, whole(STEPS, rows, width), whole(width, width)).check().compilation.thunks.thunks
    assert any(isinstance(x, KernelThunk) and x.is_matrix_product for x in entry.thunks) == is_batched


def test_an_input_that_is_joined_to_the_state_is_multiplied_apart():
    flops = flops_in_the_loop(lambda h, xs, i, w: jnp.concatenate([xs[i, :, :WIDTH], h % 3], 1) @ w)
    assert 0 < flops < 3 * ROWS * WIDTH * WIDTH
