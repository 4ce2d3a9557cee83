"""The regularised incomplete gamma and beta functions, by series and continued fractions in f64."""

import math
from collections.abc import Callable, Sequence

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import where
from fusel.hlo.build.operand import Operand
from fusel.hlo.build.special import lgamma
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction

_MOST_TERMS = 20_000  # About the root of a parameter's size are needed.
_TINY = 1e-300  # Stands for a denominator of zero.
# From the number of a term and the state: how much the term changed the sum, relatively, and a new prefix.
Step = Callable[[Operand, list[Operand]], tuple[Operand, list[Operand]]]


def _converged(step: Step, state: Sequence[Operand], is_wanted: Operand, dtype: DType) -> Operand:
    """The first of the state, each element of which stops for good when its terms no longer matter."""
    b, enough = is_wanted.b, 2.0**-52 if dtype is DType.F64 else 2.0**-30

    def condition(inner: Builder, packed: Instruction) -> Instruction:
        number, goes_on, *_ = (Operand(inner, x) for x in inner.unpack(packed))
        return ((number < _MOST_TERMS) & goes_on.reduce(ops.OR, range(goes_on.rank))).instruction

    def body(inner: Builder, packed: Instruction) -> Instruction:
        number, goes_on, *old = (Operand(inner, x) for x in inner.unpack(packed))
        change, new = step(number, old)
        kept = [where(goes_on, x, y) for x, y in zip(new, old, strict=False)] + old[len(new) :]
        return inner.pack([x.instruction for x in (number + 1, goes_on & (abs(change) > enough), *kept)])

    initial = b.pack([x.instruction for x in (state[0].like(1), is_wanted, *state)])
    called = [build_computation(part.__name__, [initial.shape], part) for part in (condition, body)]
    return Operand(b, b.element(b.emit(ops.WHILE, initial, called=called), 2))


def _nonzero(x: Operand) -> Operand:
    return where(abs(x) < _TINY, _TINY, x)


def _extended(state: Sequence[Operand], numerator: Operand, denominator: Operand | float) -> list[Operand]:
    """A continued fraction's value and two ratios, one level deeper, by Lentz's method."""
    value, upper, lower = state[:3]
    upper, lower = _nonzero(numerator / upper + denominator), 1 / _nonzero(numerator * lower + denominator)
    return [value * upper * lower, upper, lower]


def _widened(*operands: Operand) -> list[Operand]:
    first, *others = operands
    return [first.beside(x).to(DType.F64) for x in first.aligned(others)]


def incomplete_gamma(shape: Operand, limit: Operand, is_upper: bool) -> Operand:
    a, x = _widened(shape, limit)

    def series(n: Operand, state: list[Operand]) -> tuple[Operand, list[Operand]]:
        total, term, a, x = state
        term = term * x / (a + n)
        return term / total, [total + term, term]

    def fraction(n: Operand, state: list[Operand]) -> tuple[Operand, list[Operand]]:
        a, x = state[3:]
        new = _extended(state, n * (a - n), x + 1 - a + 2 * n)
        return new[1] * new[2] - 1, new

    is_low, is_inside = x < a + 1, (a > 0) & (x > 0) & x.is_finite()
    start = 1 / _nonzero(x + 1 - a)
    low = _converged(series, [1 / a, 1 / a, a, x], is_inside & is_low, shape.dtype)
    high = _converged(fraction, [start, a.filled(1 / _TINY), start, a, x], is_inside & ~is_low, shape.dtype)
    part = (a * x.log() - x - lgamma(a)).exp() * where(is_low, low, high)
    part = where(x.equals(0) | x.is_infinite() | a.is_infinite(), 0, part)
    result = where(is_low, 1 - part, part) if is_upper else where(is_low, part, 1 - part)
    return where((a > 0) & (x >= 0), result, math.nan).to(shape.dtype)


def incomplete_beta(first: Operand, second: Operand, limit: Operand) -> Operand:
    p, q, given = _widened(first, second, limit)

    def fraction(n: Operand, state: list[Operand]) -> tuple[Operand, list[Operand]]:
        a, b, x = state[3:]
        middle = a + 2 * n
        even = _extended(state, n * (b - n) * x / ((middle - 1) * middle), 1)
        odd = _extended(even, -(a + n) * (a + b + n) * x / (middle * (middle + 1)), 1)
        return odd[0] / state[0] - 1, odd

    # The fraction converges quickly only below the mean, and beyond it serves for the complement.
    is_low = given < (p + 1) / (p + q + 2)
    a, b, x = where(is_low, p, q), where(is_low, q, p), where(is_low, given, 1 - given)
    is_defined, start = (a > 0) & (b > 0) & (x >= 0), 1 / _nonzero(1 - (a + b) * x / (a + 1))
    value = _converged(fraction, [start, a.filled(1), start, a, b, x], is_defined & (x > 0), first.dtype)
    scale = (a * x.log() + b * (-x).log1p() + lgamma(a + b) - lgamma(a) - lgamma(b)).exp() / a
    part = where(x.equals(0), 0, scale * value)
    return where(is_defined, where(is_low, part, 1 - part), math.nan).to(first.dtype)
