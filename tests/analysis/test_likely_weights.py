import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusel
from fusel.analysis.likely_weights import likely_weights
from fusel.passes.simplify import PREPARE, SIMPLIFY

MATRIX, BATCH = (jax.ShapeDtypeStruct(dims, np.float32) for dims in ((1024, 1024), (8, 1024)))


def guess(function, *arguments):
    module = fusel.jit(function).lower(*arguments)
    module.immutable_parameters = frozenset(range(len(module.entry.parameters)))
    PREPARE(module)
    SIMPLIFY(module)
    return sorted(likely_weights(module))


def network(x, weights):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def test_factors_of_computed_values_are_weights_and_the_input_never_is():
    assert guess(network, BATCH, [MATRIX] * 5) == [2, 3, 4, 5]


def test_a_loop_is_seen_through_and_scales_go_with_their_weights():
    def decode(x, weights, scale):
        def step(_, x):
            return network(x, [w.astype(np.float32) * scale for w in weights])

        return jax.lax.fori_loop(0, 100, step, x)

    narrow = jax.ShapeDtypeStruct(MATRIX.shape, np.int8)
    assert guess(decode, BATCH, [narrow] * 4, np.ones(1024, np.float32)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weights: network(x, weights[:4]),
        jax.grad(lambda x, weights: network(x, weights).sum(), 1),
        lambda x, weights: sum(x @ w for w in weights),
    ],
)
def test_formulas_and_training_steps_have_none(function):
    assert guess(function, BATCH, [MATRIX] * 5) == []
