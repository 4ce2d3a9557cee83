"""Floating-point operations whose result is exact, where one machine instruction does not give it."""

import math

from fusel.loops.math.floats import (
    absolute,
    copy_sign,
    fma,
    format_of,
    from_bits,
    nan_where,
    select,
    to_bits,
    unless_rare,
)
from fusel.native.types import F64, S64, U64
from fusel.native.value import Value


def _is_number(x: Value) -> bool:
    return x.constant is not None and not math.isnan(x.constant)


def _is_zero(x: Value, sign: int) -> bool:
    return x.constant == 0 and math.copysign(1, x.constant) == sign


def maximum(x: Value, y: Value) -> Value:
    """NaN wins, and +0 is above -0."""
    f = x.function
    if not f.unit.target.is_x86:
        return f.intrinsic("maximum", x, y)
    x, y = (y, x) if _is_number(x) else (x, y)
    if _is_number(y):
        return select(x <= y, y, x) if _is_zero(y, +1) else f.maximum(y, x)
    # The two orders disagree only about zeros and NaN.
    return nan_where(x.ne(x) | y.ne(y), from_bits(to_bits(f.maximum(x, y)) & to_bits(f.maximum(y, x))))


def minimum(x: Value, y: Value) -> Value:
    f = x.function
    if not f.unit.target.is_x86:
        return f.intrinsic("minimum", x, y)
    x, y = (y, x) if _is_number(x) else (x, y)
    if _is_number(y):
        return select(x >= y, y, x) if _is_zero(y, -1) else f.minimum(y, x)
    return from_bits(to_bits(f.minimum(x, y)) | to_bits(f.minimum(y, x)))  # More bits set leave a NaN a NaN.


def sign(x: Value) -> Value:
    """Zeros and NaN are their own sign."""
    return select(absolute(x) > 0, copy_sign(1, x), x)


def is_finite(x: Value) -> Value:
    return absolute(x) < math.inf


def round_half_away(x: Value) -> Value:
    just_below_half = 0.5 - 2.0 ** -(format_of(x).mantissa_bits + 2)
    return x.function.intrinsic("trunc", x + copy_sign(just_below_half, x))


def total_order_key(x: Value) -> Value:
    """Signed integers in the order -NaN < -inf < -0 < +0 < inf < NaN."""
    bits = to_bits(x)
    return bits ^ ((bits >> (x.type.bits - 1)) & (format_of(x).sign_bit - 1))


def round_off(bits: Value, count: int) -> Value:
    """Add what makes dropping the lowest `count` bits round to nearest even."""
    return bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Round the mantissa to nearest even; then overflow to infinity, and flush subnormals to zero."""
    format, result = format_of(x), x
    if (dropped := format.mantissa_bits - mantissa_bits) > 0:
        result = from_bits(round_off(to_bits(x), dropped) & (-1 << dropped))
    if exponent_bits <= format.bias.bit_length():
        bias, size = (1 << (exponent_bits - 1)) - 1, absolute(result)
        size = select(size >= 2.0 ** (bias + 1), math.inf, select(size < 2.0 ** (1 - bias), 0, size))
        result = copy_sign(size, x)
    return select(x.ne(x), x, result)


def _integer_and_exponent(x: Value) -> tuple[Value, Value]:
    """m and e such that a positive f64 is m 2^(e - 1075)."""
    bits = x.bitcast(U64)
    exponent = x.function.maximum(bits >> 52, 1)
    return bits - ((exponent - 1) << 52), exponent


def _long_remainder(x: Value, y: Value) -> Value:
    """Long division of scalar f64 sizes, 11 bits at a step. It ends, if meaninglessly, for any others."""
    f = x.function
    (dividend, high), (divisor, low) = _integer_and_exponent(x), _integer_and_exponent(y)
    divisor = f.maximum(divisor, 1)
    rest = f.variable(dividend % divisor)
    with f.loop((high - low).to(S64), 0, -11) as bits_left:
        rest.set((rest.get() << f.minimum(bits_left, 11).to(U64)) % divisor)
    return rest.get().to(S64).to(F64) * 2.0**-52 * from_bits(low << 52)


def remainder(x: Value, y: Value) -> Value:
    """C's fmod. While the quotient fits the mantissa, it is at most 1 too large and the rest is exact."""
    dividend, divisor = x.function.unify(absolute(x), absolute(y))
    quotient = x.function.intrinsic("trunc", dividend / divisor)
    rest = fma(-quotient, divisor, dividend)
    rest = select(dividend < divisor, dividend, select(rest < 0, rest + divisor, rest))
    is_long = (quotient > 2.0 ** format_of(x).mantissa_bits) & (dividend < math.inf) & (divisor > 0)
    return copy_sign(unless_rare(rest, is_long, _long_remainder, dividend, divisor), x)
