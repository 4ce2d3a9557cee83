"""What the elementary functions share: float formats, polynomials, and paths for rare arguments.

Every multiply-add is a true `fma`, and no estimate instruction is used, so that a function gives the same
bits for every vector length and on every target.

Coefficients minimise the largest relative error of their function over the stated interval. They were found
by linear programming on Chebyshev points against 40-digit values, rounding the low-order ones one at a time
and refitting the rest.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from fusel.native.builder import Builder
from fusel.native.types import F32, F64, Type
from fusel.native.value import Operand, Value

LN2 = Fraction("0.6931471805599453094172321214581765680755001343602552541")
PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749")

# The coefficients of one polynomial for each float width, lowest power first.
Coefficients = Mapping[int, Sequence[float]]


@dataclass(frozen=True)
class Format:
    """An IEEE 754 binary format that the machine computes in."""

    type: Type
    mantissa_bits: int
    bias: int

    @property
    def sign_bit(self) -> int:
        return 1 << (self.type.bits - 1)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.mantissa_bits, self.bias)

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, which then fills the sum's low bits."""
        return math.ldexp(1.5, self.mantissa_bits)

    def encode(self, number: float) -> int:
        return int.from_bytes(struct.pack(">f" if self.type is F32 else ">d", number), "big", signed=True)

    def round(self, number: float) -> float:
        return float(struct.unpack("f", struct.pack("f", number))[0]) if self.type is F32 else number


FORMATS = {32: Format(F32, 23, 127), 64: Format(F64, 52, 1023)}


def format_of(x: Value) -> Format:
    return FORMATS[x.type.bits]


@cache
def split(constant: Fraction, format: Format, count: int = 2) -> tuple[float, ...]:
    """Numbers of the format, largest first, whose sum is as near to `constant` as it can be."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(format.round(float(constant)))
        constant -= Fraction(parts[-1])
    return tuple(parts)


def to_bits(x: Value) -> Value:
    return x.bitcast(x.type.signed.scalar)


def from_bits(bits: Value) -> Value:
    return bits.bitcast(format_of(bits).type)


def fma(x: Value, y: Operand, z: Operand) -> Value:
    return x.function.intrinsic("fma", x, y, z)


def absolute(x: Value) -> Value:
    return x.function.intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return x.function.intrinsic("sqrt", x)


def copy_sign(size: Operand, sign: Value) -> Value:
    return sign.function.intrinsic("copysign", size, sign)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return condition.function.select(condition, if_true, if_false)


def choose(condition: Value, type: Type, if_true: float, if_false: float) -> Value:
    """One of two numbers."""
    return select(condition, condition.function.constant(type.scalar, if_true), if_false)


def at_most(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.function.minimum(limit, x)


def at_least(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.function.maximum(limit, x)


def nan_where(condition: Value, x: Value) -> Value:
    """Setting every bit is cheaper than a select."""
    return from_bits(to_bits(x) | -condition.to(x.type.signed.scalar))


def exact_sum(coarser: Value, finer: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. The first must be a multiple of the second's last place."""
    total = coarser + finer
    return total, (coarser - total) + finer


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate with a short chain of dependent instructions.

    Terms are paired as in Estrin's scheme. Once three or fewer remain, Horner's rule is as quick and saves
    a squaring.
    """
    terms = [x.function.constant(x.type, coefficient) for coefficient in coefficients]
    while len(terms) > 3:
        pairs = [fma(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    result = terms.pop()
    for term in reversed(terms):
        result = fma(x, result, term)
    return result


def odd_series(x: Value, coefficients: Coefficients) -> Value:
    """x + x^3 P(x^2), for a P whose first coefficient is negative. -0 stays -0."""
    square = x * x
    # The cube of either zero is +0 here, so that what is added to x is -0, which changes nothing.
    return fma(fma(x, square, 0), polynomial(square, coefficients[x.type.bits]), x)


def out_of_line(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a long function by a call, so that it is compiled once for each type."""
    f, type = operands[0].function, operands[0].type

    def write(g: Builder) -> None:
        g.ret(function(*g.parameters))

    name = f.unit.shared_function((function, type), [type] * len(operands), type, write)
    return f.pure_call(name, type, *operands)


def unless_rare(common: Value, is_rare: Value, general: Callable[..., Value], *operands: Value) -> Value:
    """`common`, but in the rare lanes `general` of the operands, which takes and gives f64 scalars."""
    f, type = common.function, common.type

    def write_lanes(g: Builder) -> None:
        results = g.stack(type.lanes * type.element_bytes)
        with g.loop(0, type.lanes) as lane:
            scalars = [g.lane(parameter, lane).to(F64) for parameter in g.parameters]
            g.store(out_of_line(general, *scalars).to(type.scalar), results, lane)
        g.ret(g.load(type, results))

    def write() -> Value:
        result = f.variable(common)
        with f.when(f.any(is_rare), is_rare=True):
            name = f.unit.shared_function((general, type, "lanes"), [type] * len(operands), type, write_lanes)
            result.set(select(is_rare, f.pure_call(name, type, *operands), common))
        return result.get()

    return f.pure_block(f"{common.ref} unless {is_rare.ref}", write, common, is_rare, *operands)
