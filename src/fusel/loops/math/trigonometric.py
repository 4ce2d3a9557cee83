"""The circular functions and their inverses.

An angle is written as n pi / 2 + r. From an ordinary one, n pi / 2 is subtracted in three parts. A huge one
is multiplied, in integers, by just those bits of 1 / (2 pi) that matter to it (Payne and Hanek). The sine and
cosine of one angle share nearly all their instructions.
"""

import math
from functools import cache

from fusel.loops.math.floats import (
    PI,
    Coefficients,
    absolute,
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
    sqrt,
    to_bits,
    unless_rare,
)
from fusel.native.types import F64, S64, Kind, machine_type
from fusel.native.value import Value

# cos r = 1 + r^2 P(r^2) for |r| <= pi / 4
_COS: Coefficients = {
    32: (-0.5, 0.04166664, -0.001388713, 2.4412086e-05),
    64: (-0.5, 0.041666666666666595, -0.001388888888887334, 2.4801587288999643e-05,
         -2.7557314216077044e-07, 2.0875705235605397e-09, -1.135873960580775e-11),
}  # fmt: skip
# Each of the others is r + r^3 P(r^2).
_SIN: Coefficients = {  # |r| <= pi / 4
    32: (-0.16666654, 0.008332093, -0.00019505146),
    64: (-0.1666666666666663, 0.008333333333321842, -0.00019841269829361452, 2.7557313540096182e-06,
         -2.505073473374392e-08, 1.5895459496761353e-10),
}  # fmt: skip
_TAN: Coefficients = {  # |r| <= pi / 4
    32: (0.33333355, 0.13332462, 0.0540837, 0.021155654, 0.011171145, -0.0003428965, 0.004592482),
    64: (0.33333333333332776, 0.13333333333414824, 0.05396825392657383, 0.02186948961124451,
         0.008863219132355918, 0.0035922893724354816, 0.0014547561339955794, 0.0005950726930996576,
         0.00022235567694419534, 0.0001365765695642711, -2.6459804648962317e-05, 8.952149737152275e-05,
         -4.4914659752493106e-05, 2.0872599119534948e-05),
}  # fmt: skip
_ATAN: Coefficients = {  # |r| <= 1
    32: (-0.33333153, 0.19993767, -0.14211008, 0.10665821, -0.07551833, 0.043207463, -0.016365264,
         0.00292003),
    64: (-0.3333333333333307, 0.19999999999951745, -0.14285714282587922, 0.11111111007339128,
         -0.09090907007770445, 0.07692279888746481, -0.06666404422779496, 0.05880529807931514,
         -0.05253526791660207, 0.04722348433633468, -0.042192438636642494, 0.03664316792564301,
         -0.02990576340496165, 0.021987101216736086, -0.013902602250306274, 0.007197902979960519,
         -0.0028856182658590144, 0.0008315625374602095, -0.0001522117614698024, 1.3230062175757248e-05),
}  # fmt: skip
_ASIN: Coefficients = {  # |r| <= 1 / 2
    32: (0.16666754, 0.07495254, 0.045475677, 0.024154022, 0.04220848),
    64: (0.16666666666665383, 0.07500000000342925, 0.044642856823578214, 0.03038195932707799,
         0.02237175363218547, 0.017359769318815024, 0.013884617536538846, 0.012173145624900784,
         0.006511464865026963, 0.019572150211759006, -0.016291201596226712, 0.03195692509982165),
}  # fmt: skip

_HUGE_ANGLE = {32: 2.0**18, 64: 2.0**30}
_TURN_BITS = 192  # Of a fraction of a turn. An f64 is never nearer than 2^-64 turns to a multiple of pi / 2.
_TURNS = machine_type(Kind.SIGNED, _TURN_BITS, 1)
_TABLE_BITS = 1168  # After the binary point: the largest exponent of an integer mantissa, and a window more.


@cache
def _turns_per_radian() -> bytes:
    """1 / (2 pi) in fixed point, lowest byte first, by Machin's formula. Zeros pad it above."""
    one = 1 << (_TABLE_BITS + 64)

    def arccot(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(_TABLE_BITS // 4))

    return ((one << _TABLE_BITS) // (32 * arccot(5) - 8 * arccot(239))).to_bytes(192, "little")


def _turns(x: Value) -> Value:
    """The fractional part of x / (2 pi) in fixed point, for a scalar f64 of at least 1 in size."""
    f, bits = x.function, to_bits(x)
    exponent = f.maximum((bits >> 52) & 0x7FF, 1023) - 1075
    mantissa = ((bits & ((1 << 52) - 1)) | (1 << 52)) << (exponent & 7)
    table = f.symbol(f.unit.data(_turns_per_radian()))
    window = f.address(table, (_TABLE_BITS - _TURN_BITS) // 8 - (exponent >> 3))
    turns = f.effect(_TURNS, f"load {_TURNS.text}, {window}, align 1") * mantissa.to(_TURNS)
    return select(bits < 0, -turns, turns)


def _reduce_huge(x: Value) -> tuple[Value, Value, Value]:
    """r as a head and a tail, and the low bits of n, for a scalar f64. An infinity gives NaN."""
    turns = _turns(x)
    n = ((turns + (1 << (_TURN_BITS - 3))) >> (_TURN_BITS - 2)).to(S64)
    pieces = [((turns << 2) >> (_TURN_BITS - 48 * k)).to(S64) for k in (1, 2, 3)]
    pieces[1:] = [piece & ((1 << 48) - 1) for piece in pieces[1:]]
    first, second, third = (piece.to(F64) * 2.0 ** (-48 * k) for k, piece in enumerate(pieces, 1))
    head, error = exact_sum(first, second)
    tail = error + third + (x - x)
    high, low = split(PI / 2, format_of(x))
    r = fma(head, high, tail * high)
    return r, fma(head, low, fma(tail, high, fma(head, high, -r))), n


def _reduce(x: Value) -> tuple[Value, Value]:
    """r, and the low bits of n."""
    format = format_of(x)
    total = fma(x, 2 / math.pi, format.rounder)
    n, minus_n = total - format.rounder, format.rounder - total
    for part in split(PI / 2, format, 3):
        x = fma(n if part > 0 else minus_n, -abs(part), x)  # For n = 0 this adds -0, which keeps -0.
    return x, to_bits(total)


def _is_huge(x: Value) -> Value:
    return absolute(x) > _HUGE_ANGLE[x.type.bits]


def _sine(r: Value, n: Value) -> Value:
    top, square = r.type.bits - 1, r * r
    cosine = fma(square, polynomial(square, _COS[r.type.bits]), 1)
    result = select((n << top) < 0, cosine, odd_series(r, _SIN))
    return from_bits(to_bits(result) ^ ((n >> 1) << top))


def _huge_sin(x: Value) -> Value:
    r, tail, n = _reduce_huge(x)
    return _sine(r + tail, n)


def sin(x: Value) -> Value:
    return unless_rare(_sine(*_reduce(x)), _is_huge(x), _huge_sin, x)


def _huge_cos(x: Value) -> Value:
    r, tail, n = _reduce_huge(x)
    return _sine(r + tail, n + 1)


def cos(x: Value) -> Value:
    r, n = _reduce(x)
    return unless_rare(_sine(r, n + 1), _is_huge(x), _huge_cos, x)


def _tangent(r: Value, tail: Value, n: Value) -> Value:
    square = r * r
    tangent = r + fma(r * square, polynomial(square, _TAN[r.type.bits]), fma(tail, square, tail))
    return select((n & 1).ne(0), -1 / tangent, tangent)


def _huge_tan(x: Value) -> Value:
    return _tangent(*_reduce_huge(x))


def tan(x: Value) -> Value:
    """The tangent magnifies the rounding error of r, so that is kept as a tail."""
    format = format_of(x)
    total = fma(x, 2 / math.pi, format.rounder)
    n = total - format.rounder
    high, middle, low = split(PI / 2, format, 3)
    head, correction = fma(n, -high, x), n * -middle
    r, error = exact_sum(head, correction)
    result = _tangent(r, fma(n, -low, error + fma(n, -middle, -correction)), to_bits(total))
    return unless_rare(select(x.eq(0), x, result), _is_huge(x), _huge_tan, x)


def _plus_quarter_turns(angle: Value, count: Value) -> Value:
    high, low = split(PI / 2, format_of(angle))
    return fma(count, high, fma(count, low, angle))


def atan2(y: Value, x: Value) -> Value:
    y, x = y.function.unify(y, x)
    rise, run = absolute(y), absolute(x)
    is_steep, is_left = rise > run, to_bits(x) < 0
    ratio = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros, or two infinities, have no quotient.
    ratio = select(rise.eq(run), choose(rise.eq(0), x.type, 0, 1), ratio)
    square = ratio * ratio
    first, *rest = _ATAN[x.type.bits]
    angle = fma(ratio * square, fma(square, polynomial(square, rest), first), ratio)
    quarter_turns = select(is_steep, 1, choose(is_left, x.type, 2, 0))
    return copy_sign(_plus_quarter_turns(select(is_steep ^ is_left, -angle, angle), quarter_turns), y)


def _arcsine_near_zero(x: Value) -> tuple[Value, Value]:
    """asin |x|, or where the second result says that |x| is near 1, half of acos |x|."""
    size = absolute(x)
    is_near_one = size > 0.5
    square = select(is_near_one, fma(size, -0.5, 0.5), x * x)
    r = select(is_near_one, sqrt(square), size)
    return fma(r * square, polynomial(square, _ASIN[x.type.bits]), r), is_near_one


def asin(x: Value) -> Value:
    angle, is_near_one = _arcsine_near_zero(x)
    high, low = split(PI / 2, format_of(x))
    return copy_sign(select(is_near_one, fma(angle, -2, high) + low, angle), x)


def acos(x: Value) -> Value:
    angle, is_near_one = _arcsine_near_zero(x)
    quarter_turns = select(is_near_one, choose(x < 0, x.type, 2, 0), 1)
    return _plus_quarter_turns(copy_sign(angle, x) * choose(is_near_one, x.type, 2, -1), quarter_turns)
