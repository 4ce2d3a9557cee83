"""Values that an order of work, a reciprocal or an intermediate overflow would get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiled import Compiled

import fusel

F32 = np.float32


@pytest.mark.parametrize("shape", [(256,), (140_000,), (3, 512), (2, 70, 64)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_product_overflows_only_where_a_prefix_does(shape, dtype):
    x = np.resize(np.array([2.0**-120, *[2.0**15] * 15, 2.0**-105, *[1] * 15], dtype), shape)
    axes = tuple(range(len(shape) > 1, len(shape)))
    total, running = Compiled(lambda x: (x.prod(axes), jax.lax.cumprod(x, x.ndim - 1)), x).run()
    assert (total == 1).all()
    np.testing.assert_array_equal(running, np.cumprod(x.astype(complex), -1))


@pytest.mark.parametrize("size", [300, 400_000])
def test_an_iota_does_not_make_a_reduction_an_argmax(size):
    """A running maximum, whose place counts too, beside a sum that starts from 5."""

    def reducer(p, q):
        return p[0] + q[0], jnp.where(q[1] > p[1], q[1], p[1])

    x = np.ones(size, np.int32)
    compiled = Compiled(lambda x: jax.lax.reduce((x, jnp.arange(size)), (5, 0), reducer, (0,)), x)
    assert compiled.run() == (size + 5, size - 1)


@pytest.mark.parametrize(
    "positions",
    [lambda: 299 - jnp.arange(300), lambda: jax.lax.iota(jnp.int8, 300), lambda: jnp.arange(300) % 7],
)
def test_positions_that_do_not_rise_do_not_break_ties(positions):
    def first_largest(p, q):
        return tuple(jnp.where(p[0] >= q[0], *pair) for pair in zip(p, q, strict=True))

    def where_largest(x):
        return jax.lax.reduce((x, y := positions()), (F32(-np.inf), y.dtype.type(0)), first_largest, (0,))

    x = np.zeros(300, F32)
    x[[20, 141, 170]] = 1
    Compiled(where_largest, x).check()


@pytest.mark.parametrize("order", [2, 12])
def test_a_subnormal_pivot_divides(order):
    a, b = np.eye(order, dtype=F32), np.ones(order, F32)
    a[-1, -1], b[-1] = 2.0**-130, 2.0**-129
    assert fusel.jit(jnp.linalg.solve)(a, b).tolist() == [1] * (order - 1) + [2]


def test_complex_functions_from_jax_are_finite_where_the_result_is():
    z = np.array([89j, 0.5 - 89.3j], np.complex64)
    *waves, sigmoid = fusel.jit(lambda z: (jnp.sin(z), jnp.cos(z), jax.lax.logistic(z * 2j + 1j)))(z)
    np.testing.assert_allclose(waves, [f(z.astype(complex)) for f in (np.sin, np.cos)], rtol=1e-5)
    np.testing.assert_allclose(sigmoid, [0, 1], atol=1e-30)


@pytest.mark.parametrize(
    ("call", "x", "y", "expected"),
    [
        ("exponential(x)", 1440 + 2.0**-1074 * 1j, 0, complex(np.inf, np.exp(1440 - 1074 * np.log(2)))),
        ("cosh(x)", 1440 + 2.0**-1074 * 1j, 0, complex(np.inf, np.exp(1440 - 1075 * np.log(2)))),
        ("atan2(x, y)", 1e300, 1e300, np.pi / 4),
        ("atan2(x, y)", 1e-300, 1e-300, np.pi / 4),
        ("atan2(x, y)", 1e-20j, 1, 1e-20j),
        ("power(x, y)", 1, np.inf, 1),
        ("power(x, y)", np.inf, 1, np.inf),
    ],
)
def test_each_part_of_a_complex_result_that_fits_is_right(call, x, y, expected):
    result = fusel.compile(f"x = c128[] parameter(0)\ny = c128[] parameter(1)\nROOT r = c128[] {call}")(x, y)
    np.testing.assert_allclose([result.real, result.imag], [np.real(expected), np.imag(expected)], 1e-12)


def test_a_complex_dot_sums_from_positive_zero():
    text = """x = c64[92,271] parameter(0)
      y = c64[271,32] parameter(1)
      ROOT r = c64[92,32] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    x, y = np.full((92, 271), -1, np.complex64), np.ones((271, 32), np.complex64)
    assert not np.signbit(fusel.evaluate(text, x, y).imag).any()
    Compiled(text, x, y).check()


@pytest.mark.parametrize("shape", ["f32[4]", "u64[]"])
def test_rng_draws_anew_in_every_call_and_every_program(shape):
    dtype = shape.partition("[")[0]
    text = f"""a = {dtype}[] constant(0)
      b = {dtype}[] constant(1000000000000)
      ROOT r = {shape} rng(a, b), distribution=rng_uniform"""
    draws = [program() for program in (fusel.compile(text), fusel.compile(text)) for _ in range(2)]
    assert len({draw.tobytes() for draw in draws}) == 4
    assert np.max(draws) < 1e12


def test_a_reduction_whose_whole_term_is_packed_compiles():
    Compiled("""any { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] or(a, b) }
      ENTRY main {
        i = s32[3,20,40,11] iota(), iota_dimension=1
        j = s32[3,20,40,11] iota(), iota_dimension=2
        k = s32[3,20,40,11] multiply(j, j)
        which = pred[3,20,40,11] compare(i, k), direction=GT
        one = s32[] constant(1)
        three = s32[] constant(3)
        ones = s32[3,20,40,11] broadcast(one), dimensions={}
        threes = s32[3,20,40,11] broadcast(three), dimensions={}
        x = s32[3,20,40,11] select(which, threes, ones)
        zeros = s32[3,20,40,11] remainder(x, x)
        ROOT r = s32[3,40,11] reduce(zeros, one), dimensions={1}, to_apply=any
      }""").check()
