import jax.numpy as jnp
import pytest
from jax import lax
from support.compiled import Compiled, whole


def layers(count):
    """Its kernels read arguments, small constants, small and large temporaries, and write results."""

    def run(x, w):
        kept = []
        for _ in range(count):
            x = jnp.sort(x @ w + jnp.float32([1, 0, 2] * 4), axis=0) % 5
            x = x - x.max()
            kept.append(x[0].cumsum())
        return x, *kept[::4]

    return run


def test_the_code_of_many_equal_layers_does_not_grow_with_their_number():
    few, many = (Compiled(layers(count), whole(20, 12), whole(12, 12)).check() for count in (9, 25))
    few_lines, many_lines = (each.compilation.code().listing("llvm").count("\n") for each in (few, many))
    assert many_lines < 1.2 * few_lines


@pytest.mark.parametrize("rows", [4, 20])
def test_listed_kernels_run_inside_parallel_trips(rows):
    def function(xs, w):
        return lax.map(lambda x: layers(9)(x, w), xs)

    Compiled(function, whole(3, rows, 12), whole(12, 12), parallel_cycles=3000).check()
