"""The exponential function and those built on it.

All write their argument as n ln 2 + r, and build 2^n from the bits that rounding n left behind. Arguments are
clamped first, so infinities need no case of their own, and NaN passes through the arithmetic.
"""

from fractions import Fraction

from fusel.loops.math.floats import (
    LN2,
    Coefficients,
    absolute,
    at_least,
    at_most,
    choose,
    copy_sign,
    exact_sum,
    fma,
    format_of,
    from_bits,
    odd_series,
    polynomial,
    select,
    split,
    to_bits,
)
from fusel.native.value import Value

_LN2 = float(LN2)

# e^r = 1 + r P(r) for |r| <= ln 2 / 2
_EXP: Coefficients = {
    32: (0.9999997, 0.49999148, 0.16667648, 0.041898247, 0.008289817),
    64: (1.0, 0.5000000000000011, 0.16666666666666452, 0.041666666666528046, 0.008333333333476557,
         0.0013888888944000829, 0.0001984126953613255, 2.480149279194877e-05, 2.7557565114989505e-06,
         2.763034755984719e-07, 2.5005722258741166e-08),
}  # fmt: skip
# 2^r = 1 + r P(r) for |r| <= 1 / 2
_EXP2: Coefficients = {
    32: (0.693147, 0.24022247, 0.05550711, 0.009671294, 0.0013269581),
    64: (0.6931471805599453, 0.24022650695910108, 0.05550410866482173, 0.009618129107601606,
         0.0013333558146544685, 0.00015403530449033053, 1.5252733635376748e-05, 1.3215438838180418e-06,
         1.0178159529316082e-07, 7.073232539228715e-09, 4.438931666942022e-10),
}  # fmt: skip
# e^r = 1 + r + r^2 P(r) for |r| <= ln 2 / 2
_EXPM1: Coefficients = {
    32: (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870704),
    64: (0.5000000000000006, 0.1666666666666664, 0.041666666666575584, 0.008333333333363621,
         0.0013888888931663512, 0.00019841269765123807, 2.480150526130727e-05, 2.7557372614615644e-06,
         2.7626031436664974e-07, 2.5063386108172736e-08),
}  # fmt: skip
# tanh r = r + r^3 P(r^2) for |r| <= ln 2 / 4
_TANH: Coefficients = {
    32: (-0.3333127, 0.13110352),
    64: (-0.33333333333332477, 0.13333333332778693, -0.05396825277275897, 0.021869369998804337,
         -0.008857284158103393, 0.00344452776323694),
}  # fmt: skip
# -log(1 - erf x) = x + x P(x), from 0 to where erf rounds to 1
_ERF: Coefficients = {
    32: (0.12837921, 0.63661623, 0.10281735, -0.019333178, 0.00022587516, 0.0012344706, -0.0003740239,
         3.9656676e-05),
    64: (0.1283791670955125, 0.6366197723676058, 0.10277260330055113, -0.019128446978173015,
         -0.0002091950007621498, 0.0016962085021300802, -0.0005901353112605906, 2.5910492576994998e-05,
         6.441469439948435e-05, -2.9581189400353294e-05, 3.1999455336932176e-06, 3.075278361419064e-06,
         -1.9663593168457325e-06, 5.077981599762499e-07, 3.032388758952351e-08, -8.733827629332909e-08,
         4.317572049940385e-08, -1.3411487611614268e-08, 2.980113254770865e-09, -4.852352436665408e-10,
         5.697126841219172e-11, -4.585065853495866e-12, 2.268148534704449e-13, -5.203839925987683e-15),
}  # fmt: skip
_ERF_SATURATES = {32: 3.92, 64: 5.93}


def _round(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to x * factor, and the bits of 2^(n + offset), which may have wrapped."""
    format = format_of(x)
    rounder = format.rounder + format.bias + offset
    total = fma(x, factor, rounder)
    return total - rounder, to_bits(total) << format.mantissa_bits


def _reduce(x: Value, offset: int = 0) -> tuple[Value, Value]:
    """r and the bits of 2^(n + offset), where x = n ln 2 + r."""
    n, power = _round(x, 1 / _LN2, offset)
    high, low = split(LN2, format_of(x))
    return fma(n, -low, fma(n, -high, x)), power


def _reduce_roughly(x: Value, step: Fraction) -> tuple[Value, Value]:
    """r and the bits of 2^n, where x = n step + r, for a function that flattens as n grows.

    In f32, ln 2 happens to round so well that its low part does not show there.
    """
    n, power = _round(x, float(1 / step))
    for part in split(step, format_of(x), x.type.bits // 32):
        x = fma(n, -part, x)
    return x, power


def _clamp(x: Value, unit: float) -> Value:
    """Limit x to where 2^(x / unit) has just underflowed or overflowed."""
    format = format_of(x)
    return at_most(at_least(x, -(format.bias + format.mantissa_bits + 1) * unit), (format.bias + 1.25) * unit)


def _factor_power(power: Value, x: Value) -> tuple[Value, Value]:
    """Two floats whose product is 2^n, for a clamped x; no single one spans subnormals to infinity.

    `power` holds the bias twice, once for each. At the lower limit the second is exactly 0, so a very
    negative x never meets slow subnormal arithmetic.
    """
    format = format_of(x)
    first = choose(
        to_bits(x) < 0, power.type, format.encode(2.0 ** -(format.mantissa_bits + 1)), format.encode(2)
    )
    return from_bits(first), from_bits(power - first)


def _scale_series(r: Value, coefficients: Coefficients, power: Value, x: Value) -> Value:
    """(1 + r P(r)) 2^n"""
    first, second = _factor_power(power, x)
    return fma(polynomial(r, coefficients[r.type.bits]), r * first, first) * second


def exp(x: Value) -> Value:
    r, power = _reduce(_clamp(x, _LN2), format_of(x).bias)
    return _scale_series(r, _EXP, power, x)


def exp2(x: Value) -> Value:
    clamped = _clamp(x, 1)
    n, power = _round(clamped, 1, format_of(x).bias)
    return _scale_series(clamped - n, _EXP2, power, x)


def exp_of_sum(x: Value, tail: Value) -> Value:
    """e^(x + tail) for a small tail, so nearly rounded once that a result which the format holds is exact."""
    clamped = _clamp(x, _LN2)
    n, power = _round(clamped, 1 / _LN2, format_of(x).bias)
    high, low = split(LN2, format_of(x))
    head, tail = fma(n, -high, clamped), fma(n, -low, select(clamped.eq(x), tail, 0))
    r, r_error = exact_sum(head, tail)
    linear, linear_error = exact_sum(x.function.constant(x.type, 1), r)
    rest = fma(r_error, linear, linear_error)
    first, second = _factor_power(power, x)
    return (linear + fma(r * r, polynomial(r, _EXPM1[r.type.bits]), rest)) * first * second


def _expm1_near_zero(r: Value) -> Value:
    return fma(r * r, polynomial(r, _EXPM1[r.type.bits]), r)


def expm1(x: Value) -> Value:
    format = format_of(x)
    r, power = _reduce(at_most(at_least(x, -40), (format.bias + 1.25) * _LN2), -1)
    half = from_bits(power)  # 2^n itself may overflow where the result does not.
    result = fma(_expm1_near_zero(r), half, half - 0.5) * 2
    return select(absolute(x) < 2.0**-60, x, result)


def logistic(x: Value) -> Value:
    """e^x / (e^x + 1), with both scaled up so that only the quotient can be subnormal."""
    format = format_of(x)
    offset = format.mantissa_bits + 1
    r, power = _reduce(at_most(at_least(x, -(format.bias + offset) * _LN2), 40), offset)
    scale = from_bits(power)
    scaled = fma(_expm1_near_zero(r), scale, scale)
    return scaled / (scaled + 2.0**offset)


def tanh(x: Value) -> Value:
    """By the addition formula, with tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1)."""
    x = at_most(at_least(x, -20), 20)
    r, power = _reduce_roughly(x, LN2 / 2)
    t = odd_series(r, _TANH)
    # Negated last, so that it is -0 for n = 0 and leaves the sign of a zero x alone.
    below, above = -(1 - from_bits(power)), from_bits(power) + 1
    return fma(above, t, below) / fma(below, t, above)


def _hyperbolic(x: Value, is_odd: bool) -> Value:
    """sinh |x| or cosh x, by the addition formula."""
    format = format_of(x)
    size = at_most(absolute(x), (format.bias + 2.25) * _LN2)
    r, power = _reduce(size, -1)
    is_large = size > 32  # Then e^-x does not count, and a factor of 2 waits to the end lest 2^n overflow.
    rising = from_bits(select(is_large, power - (1 << format.mantissa_bits), power))
    falling = from_bits(select(is_large, 0, format.encode(0.25) + format.encode(1) - power))
    own, other = (rising - falling, rising + falling) if is_odd else (rising + falling, rising - falling)
    square, coefficients = r * r, _EXPM1[x.type.bits]
    cosh_minus_one = square * polynomial(square, coefficients[::2])
    sinh = fma(r * square, polynomial(square, coefficients[1::2]), r)
    result = own + fma(other, sinh, own * cosh_minus_one)
    return select(is_large, result + result, result)


def sinh(x: Value) -> Value:
    return copy_sign(_hyperbolic(x, is_odd=True), x)


def cosh(x: Value) -> Value:
    return _hyperbolic(x, is_odd=False)


def erf(x: Value) -> Value:
    """1 - e^-y, where y is smooth enough for one polynomial to serve every x."""
    size = at_most(absolute(x), _ERF_SATURATES[x.type.bits])
    first, second, *rest = _ERF[x.type.bits]
    y = fma(size, fma(size, fma(size, polynomial(size, rest), second), first), size)
    r, power = _reduce_roughly(-y, LN2)
    scale = from_bits(power)
    return copy_sign(fma(_expm1_near_zero(r), scale, scale - 1), x)
