"""Logarithms, and the functions built on them: powers, roots and inverse hyperbolic functions.

All write their argument as 2^n (1 + r), with 1 + r between sqrt(1/2) and sqrt(2). Whatever the argument's
bits, r is such a number, so a special result is made by replacing n alone, beside the polynomial and not
after it.
"""

import math
from collections.abc import Callable
from fractions import Fraction

from fusel.loops.math.exponential import exp_of_sum
from fusel.loops.math.floats import (
    LN2,
    Coefficients,
    absolute,
    copy_sign,
    exact_sum,
    fma,
    format_of,
    from_bits,
    nan_where,
    out_of_line,
    polynomial,
    select,
    split,
    sqrt,
    to_bits,
)
from fusel.native.types import F32, U64
from fusel.native.value import Value

# log(1 + r) = r + r^2 P(r)
_LOG_F32 = (-0.4999999, 0.33333945, -0.25001776, 0.19962242, -0.1657032, 0.14916317, -0.1430762, 0.08738775)
# log(1 + r) = 2 s + s^3 P(s^2), where s = r / (2 + r)
_LOG_F64 = (0.6666666666666734, 0.39999999999416647, 0.2857142874204288, 0.222221986010807,
            0.18183563202439507, 0.15314072009704957, 0.14795800603157833)  # fmt: skip
# log(1 + r) = 2 s + 2/3 s^3 + s^5 P(s^2), to a dozen bits more than the format has
_LOG_EXTENDED: Coefficients = {
    32: (0.40000153, 0.2854709, 0.23419563),
    64: (0.3999999999999998, 0.2857142857144384, 0.2222222221778973, 0.18181818843995382,
         0.1538455842823585, 0.1333626451648756, 0.11675780228507028, 0.11981758596013758),
}  # fmt: skip
# cbrt(1 + r) = P(r), to 16 bits
_CBRT = (1.0000043, 0.3332177, -0.11154792, 0.0657801, -0.03778023)


def _exponent(bits: Value) -> tuple[Value, Value]:
    """n as a float, and as it stands in the exponent field, for the float with these bits."""
    format = format_of(bits)
    distance = bits - format.encode(math.sqrt(0.5))
    field = distance & (-1 << format.mantissa_bits)
    if format.type is F32:
        return (distance >> format.mantissa_bits).to(F32), field
    # Few targets have a vector conversion from 64-bit integers, or even a signed shift.
    rounder = format.rounder + 2048
    return from_bits((distance.to(U64) >> format.mantissa_bits) ^ format.encode(rounder)) - rounder, field


def _reduce(x: Value) -> tuple[Value, Value]:
    """n and r for a positive x, subnormal or not."""
    format = format_of(x)
    shift = format.mantissa_bits
    bits = to_bits(x)
    bits = select(bits < (1 << shift), to_bits(x * 2.0**shift) - (shift << shift), bits)
    n, field = _exponent(bits)
    return n, from_bits(bits - field) - 1


def _with_special_values(n: Value, x: Value) -> Value:
    """n, or the logarithm of x where that is not finite."""
    # The difference is far below any n, but for the largest x, where it is 0, and for infinity.
    n = n.function.maximum(x - format_of(x).largest, n)
    return nan_where(~(x >= 0), select(x.eq(0), -math.inf, n))


def _beyond_linear(r: Value) -> tuple[Value, Value]:
    """Two factors of log(1 + r) - r."""
    if r.type.scalar is F32:
        return polynomial(r, _LOG_F32), r * r
    s = r / (2 + r)
    square = s * s
    return fma(square, polynomial(square, _LOG_F64), -r), s  # As 2 s = r - r s.


def _assemble(n: Value, r: Value) -> Value:
    return fma(*_beyond_linear(r), fma(n, float(LN2), r))


def log(x: Value) -> Value:
    n, r = _reduce(x)
    return _assemble(_with_special_values(n, x), r)


def log2(x: Value) -> Value:
    n, r = _reduce(x)
    first, second = _beyond_linear(r)
    return fma(fma(first, second, r), float(1 / LN2), _with_special_values(n, x))


def _reduce_successor(x: Value) -> tuple[Value, Value]:
    """n and r for 1 + x, without the error of that sum: r = x 2^-n - (1 - 2^-n)."""
    n, field = _exponent(to_bits(1 + x))
    fourfold = from_bits(format_of(x).encode(4) - field)  # 2^-n itself may be subnormal.
    return n, from_bits(to_bits(x) - field) - fma(fourfold, -0.25, 1)


def _is_zero_or_infinite(x: Value) -> Value:
    return (x + x).eq(x)


def log1p(x: Value) -> Value:
    n, r = _reduce_successor(x)
    result = _assemble(select(x.eq(-1), -math.inf, n), r)
    return nan_where(~(x >= -1), select(_is_zero_or_infinite(x), x, result))


def _inverse_hyperbolic(size: Value, excess: Value) -> Value:
    """log(1 + excess), or log(2 size) for a huge size, since the excess may then have overflowed."""
    is_huge = size > 2.0**60
    n, r = _reduce_successor(select(is_huge, size, excess))
    return select(size < math.inf, _assemble(select(is_huge, n + 1, n), r), size)


def asinh(x: Value) -> Value:
    size = absolute(x)
    excess = fma(size, size / (1 + sqrt(fma(size, size, 1))), size)
    return copy_sign(_inverse_hyperbolic(size, excess), x)


def acosh(x: Value) -> Value:
    above = x - 1
    return nan_where(x < 1, _inverse_hyperbolic(x, above + sqrt(fma(x, x, -1))))


def atanh(x: Value) -> Value:
    size = absolute(x)
    twice = size + size
    result = log1p(fma(twice, size / (1 - size), twice)) * 0.5
    return copy_sign(nan_where(size > 1, result), x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    """With n = 3 q + k, Newton's method on the root of 2^k (1 + r)."""
    format = format_of(x)
    n, r = _reduce(absolute(x))
    rounder = format.rounder + format.bias
    total = fma(n, 1 / 3, rounder)
    k = fma(total - rounder, -3, n)
    cube = (1 + r) * select(k < 0, 0.5, k + 1)
    root = polynomial(r, _CBRT) * select(k < 0, 2 ** (-1 / 3), fma(k, 2 ** (1 / 3) - 1, 1))
    for _ in range(x.type.bits // 32):
        square = root * root
        root = root - fma(square, root, -cube) / (3 * square)
    result = copy_sign(root * from_bits(to_bits(total) << format.mantissa_bits), x)
    return select(_is_zero_or_infinite(x) | x.ne(x), x, result)


def _product(x: Value, x_tail: Value, y: Value, y_tail: Value) -> tuple[Value, Value]:
    head = x * y
    return head, fma(x, y_tail, fma(x_tail, y, fma(x, y, -head)))


def _extended_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite x as a head and a tail."""
    format = format_of(x)
    n, r = _reduce(x)
    inverse = 1 / (2 + r)
    s = r * inverse
    s_tail = fma(-s, r, fma(s, -2, r)) * inverse
    square, square_tail = _product(s, s_tail, s, s_tail)
    cube, cube_tail = _product(square, square_tail, s, s_tail)
    series = polynomial(square, _LOG_EXTENDED[x.type.bits])
    high, low = split(Fraction(2, 3), format)
    factor = fma(square, series, high)
    factor_tail = fma(square_tail, series, fma(square, series, high - factor) + low)
    higher, higher_tail = _product(cube, cube_tail, factor, factor_tail)
    high, low = split(LN2, format)
    whole = n * high
    partial, first_error = exact_sum(whole, s + s)
    head, second_error = exact_sum(partial, higher)
    tails = fma(n, low, fma(n, high, -whole)) + fma(s_tail, 2, higher_tail)
    return head, tails + (first_error + second_error)


def _general_power(x: Value, y: Value) -> Value:
    f, size = x.function, absolute(x)
    head, tail = _extended_log(size)
    head = select(size.eq(0), -math.inf, select(size < math.inf, head, size))
    exponent = y * head
    result = exp_of_sum(exponent, fma(y, tail, fma(y, head, -exponent)))
    is_whole, half = f.intrinsic("trunc", y).eq(y), y * 0.5
    is_odd = is_whole & f.intrinsic("trunc", half).ne(half)
    result = select(is_odd, copy_sign(result, x), result)
    result = nan_where((x < 0) & (size < math.inf) & ~is_whole, result)
    return select(y.eq(0) | x.eq(1) | (size.eq(1) & absolute(y).eq(math.inf)), 1, result)


def _half_power(x: Value) -> Value:
    """Unlike a square root, this is +0 for -0 and infinite for -inf."""
    return sqrt(select(x.eq(-math.inf), math.inf, x + 0))


# Intermediate values overflow only where the result does.
_CONSTANT_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -2: lambda x: 1 / x / x,
    -1.5: lambda x: 1 / absolute(x) / _half_power(x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _half_power(x),
    0: lambda x: x.function.constant(x.type, 1),
    0.5: _half_power,
    1: lambda x: x,
    1.5: lambda x: absolute(x) * _half_power(x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def is_cheap_power(exponent: float | None) -> bool:
    return exponent in _CONSTANT_POWERS


def power(x: Value, y: Value) -> Value:
    if is_cheap_power(y.constant):
        return _CONSTANT_POWERS[y.constant](x)
    return out_of_line(_general_power, *x.function.unify(x, y))
