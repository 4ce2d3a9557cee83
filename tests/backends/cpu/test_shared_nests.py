"""Loop nests that differ only in sizes, starts or scales are one function."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, whole


def hot_instructions(compiled):
    return sum(each.size for each in compiled.compilation.code().unit.functions if not each.is_cold)


def products(compiled):
    return [each for each in compiled.compilation.code().unit.functions if "fmuladd" in each.body_text()]


def test_products_share_their_block_whatever_their_rows_and_epilogues():
    def function(w, *xs):
        return [after(x @ w) for after, x in zip((abs, jnp.sign, jnp.floor), xs, strict=False)]

    xs = [whole(rows, 64) for rows in (2016, 4032, 6048)]
    one, three = (
        Compiled(function, whole(64, 192), *xs[:count], parallel_cycles=1e12).check() for count in (1, 3)
    )
    assert len({x.kernel for x in three.kernels if x.is_matrix_product}) == 3
    assert 0 < len(products(three)) == len(products(one))


def test_layers_that_differ_in_a_slice_and_a_scale_cost_what_one_does():
    def layers(count):
        def run(x, stacked):
            for n in range(count):
                x = jnp.sort(jnp.floor(x * (n + 2.5) + stacked[n]) % 7, axis=1)
            return x

        return Compiled(run, whole(64, 512), whole(12, 64, 512)).check()

    assert hot_instructions(layers(12)) < 1.2 * hot_instructions(layers(1))


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 29, 57])
@pytest.mark.parametrize("columns", [5, 48, 70])
def test_a_shared_block_is_right_for_any_trips_and_strides(rows, columns):
    def function(x, w, y, v):
        return x @ w, (y @ v).T

    arrays = whole(rows, 40), whole(40, columns), whole(2 * rows, 1100), whole(1100, 2 * columns)
    Compiled(function, *arrays, called_cycles=1).check()


def test_nests_that_differ_in_what_the_code_depends_on_stay_apart():
    def function(x):
        place = lax.broadcasted_iota(jnp.float32, x.shape, 1)
        shifted = [jnp.pad(x[:, n:], ((0, 0), (0, n))) for n in (1, 2)]
        stages = (
            *shifted,
            x / 4,
            x / 8,
            jnp.maximum(x, 1),
            jnp.maximum(x, 2),
            x + place,
            x[:, 3:] + place[:, 3:],
        )
        return [jnp.sort(each, axis=0) for each in stages]

    Compiled(function, whole(5, 300), called_cycles=1).check()


@pytest.mark.parametrize("length", [2_000_000, 2_000_001, 2_000_031])
def test_the_tail_of_a_long_loop_is_cold_and_has_the_same_bits(length):
    x = np.resize(np.linspace(-3, 3, 1000, dtype=np.float32), length)
    compiled = Compiled(jnp.tanh, x)
    result = compiled.run()
    assert result.tobytes() == np.resize(result[:1000], length).tobytes()
    dividing = [each for each in compiled.compilation.code().unit.functions if "fdiv" in each.body_text()]
    assert sum(not each.is_cold for each in dividing) == 1


@pytest.mark.parametrize("rows", [4, 6, 8])
def test_a_block_that_was_written_for_one_trip_serves_several(rows):
    def function(w, x, y, z):
        return (x @ w, y @ w, z @ w)

    for counts in ((1, 3, 5), (5, 3, 1)):
        Compiled(function, whole(40, 48), *(whole(rows * n, 40) for n in counts), called_cycles=1).check()


def test_a_long_vector_times_few_columns_counts_every_row():
    text = """x = f32[36630] parameter(0)
      y = f32[36630,5] parameter(1)
      ROOT d = f64[5] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}"""
    Compiled(text, whole(36630), whole(36630, 5)).check()


@pytest.mark.parametrize("step", [8, 64])
def test_the_products_of_a_network_share_a_block_whatever_their_depths(step):
    def count_blocks(layers):
        factors = (
            whole(*dims) for n in range(layers) for dims in ((168, (n + 2) * step), ((n + 2) * step, 96))
        )
        pairs = Compiled(lambda *xs: list(map(jnp.dot, xs[::2], xs[1::2])), *factors, parallel_cycles=1e12)
        return len(products(pairs.check()))

    assert count_blocks(5) < count_blocks(3)  # Which are too few, and get a block each.


def test_general_blocks_are_right_with_batches_strides_and_reversed_rows():
    def function(x, w, image, kernel):
        strided = lax.conv(image, kernel, (2, 2), "SAME")
        return x @ w, x[0, ::-1] @ w[0], x[1, ::3] @ w[1], x[:, :14] @ w[2], strided

    Compiled(function, whole(3, 45, 80), whole(3, 80, 96), whole(2, 16, 30, 30), whole(64, 16, 3, 3)).check()
