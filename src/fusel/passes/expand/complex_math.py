"""Elementwise functions of a complex number, as formulas in its real and imaginary parts.

No intermediate overflows or underflows unless the result does. Branch cuts follow the sign of zero, and
infinite arguments follow C99's annex G, except in products and quotients, which are the plain ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.formula import Term, copy_sign, where
from fusel.hlo.dtype import DType
from fusel.hlo.ops.definition import OpDef


class Complex(NamedTuple):
    re: Term
    im: Term

    def to(self, dtype: DType) -> "Complex":
        return Complex(self.re.to(dtype), self.im.to(dtype))

    def like(self, value: float) -> "Complex":
        return Complex(self.re.like(value), self.re.like(0))

    def equals(self, other: "Complex") -> Term:
        return self.re.equals(other.re) & self.im.equals(other.im)

    def is_nan(self) -> Term:
        return self.re.is_nan() | self.im.is_nan()


def select(condition: Term, z: Complex, w: Complex) -> Complex:
    return Complex(where(condition, z.re, w.re), where(condition, z.im, w.im))


def _max_exponent(x: Term) -> int:
    return int(np.finfo(x.dtype.numpy).maxexp)


def _larger_part(z: Complex) -> Term:
    return abs(z.re).apply(ops.MAXIMUM, abs(z.im))


def _scale(z: Complex, factor: Term | float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


def _shift(z: Complex, amount: float) -> Complex:
    return Complex(z.re + amount, z.im)


# Arithmetic.


def negate(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.re + w.re, z.im + w.im)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.re - w.re, z.im - w.im)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, after halving what could overflow in a sum."""
    huge = 2.0 ** (_max_exponent(z.re) - 1)
    above, below = (where(_larger_part(each) >= huge, z.re.like(0.5), 1) for each in (z, w))
    (a, b), (c, d) = _scale(z, above), _scale(w, below)
    flat = abs(c) >= abs(d)
    major, minor = where(flat, c, d), where(flat, d, c)
    zero = major.equals(0) & minor.equals(0)
    ratio = where(zero, 0, minor / major)
    denominator = where(zero, 0, major + minor * ratio)
    numerator = select(flat, Complex(a + b * ratio, b - a * ratio), Complex(a * ratio + b, b * ratio - a))
    numerator = select(zero, z, numerator)
    return _scale(Complex(numerator.re / denominator, numerator.im / denominator), below / above)


def _quotient(z: Complex, w: Complex) -> Complex:
    """The squares of c64's parts are far inside the range of f64, so it needs no scaling and one division."""
    if z.re.dtype is DType.F64:
        return divide(z, w)
    is_zero, most = w.equals(w.like(0)), float(np.finfo(np.float32).max)
    # An infinite divisor gives a factor of 0, which an infinite numerator would turn into NaN.
    finite = Complex(*(part.apply(ops.MINIMUM, most).apply(ops.MAXIMUM, -most) for part in w))
    (a, b), (c, d), (x, y) = (each.to(DType.F64) for each in (z, finite, w))
    numerator = select(is_zero, Complex(a, b), Complex(a * c + b * d, b * c - a * d))
    return _scale(numerator, 1 / (x * x + y * y)).to(z.re.dtype)


def precedes(z: Complex, w: Complex, *, or_equal: bool = False) -> Term:
    """Complex numbers are ordered by their real parts, then by their imaginary parts. A NaN has no place."""
    by_real = (z.re < w.re) & ~z.im.is_nan() & ~w.im.is_nan()
    return by_real | (z.re.equals(w.re) & (z.im <= w.im if or_equal else z.im < w.im))


def maximum(z: Complex, w: Complex) -> Complex:
    return select(z.is_nan() | precedes(w, z, or_equal=True), z, w)


def minimum(z: Complex, w: Complex) -> Complex:
    return select(z.is_nan() | precedes(z, w, or_equal=True), z, w)


def _into_range(z: Complex) -> tuple[Complex, Term]:
    """z / s^2 and s, for a power of two s such that the parts can be squared."""
    larger, root = _larger_part(z), 2.0 ** (_max_exponent(z.re) * 3 // 8)
    huge, tiny = larger > root, larger < 1 / root

    def choose(if_huge: float) -> Term:
        return where(huge, if_huge, where(tiny, 1 / if_huge, larger.like(1)))

    return _scale(z, choose(root**-2)), choose(root)


def _norm(z: Complex) -> Term:
    norm = (z.re * z.re + z.im * z.im).apply(ops.SQRT)
    return where(z.re.is_infinite() | z.im.is_infinite(), math.inf, norm)


def magnitude(z: Complex) -> Term:
    scaled, root = _into_range(z)
    return _norm(scaled) * (root * root)


def sign(z: Complex) -> Complex:
    scaled, _ = _into_range(z)
    norm = _norm(scaled)
    return select(norm.equals(0), z, Complex(scaled.re / norm, scaled.im / norm))


# Roots, exponentials and logarithms.


def sqrt(z: Complex) -> Complex:
    scaled, root = _into_range(z)
    major = ((abs(scaled.re) + _norm(scaled)) * 0.5).apply(ops.SQRT) * root
    minor = where(major.equals(0), 0, abs(z.im) / (major + major))
    right = z.re >= 0
    result = Complex(where(right, major, minor), copy_sign(where(right, minor, major), z.im))
    return select(z.im.is_infinite(), Complex(z.re.like(math.inf), z.im), result)


def rsqrt(z: Complex) -> Complex:
    return divide(z.like(1), sqrt(z))


def cbrt(z: Complex) -> Complex:
    scaled, root = _into_range(z)
    return _polar(
        _norm(scaled).apply(ops.CBRT) * (root * root).apply(ops.CBRT), z.im.apply(ops.ATAN2, z.re) / 3
    )


def _polar(radius: Term, angle: Term) -> Complex:
    return Complex(
        radius * angle.apply(ops.COSINE), where(angle.equals(0), angle, radius * angle.apply(ops.SINE))
    )


class _Growth:
    """e^size may overflow where its product with a sine does not, so it is applied in 1, 2 or 4 parts."""

    def __init__(self, size: Term) -> None:
        limit = (_max_exponent(size) - 1) * math.log(2)
        self._is_large, self._is_huge = size > limit, size > 2 * limit
        self.share = where(self._is_huge, 0.25, where(self._is_large, size.like(0.5), 1))

    def finish(self, z: Complex, part: Term) -> Complex:
        """`z` has the first part in it."""
        further = where(self._is_huge, part, 1)
        return _scale(_scale(_scale(z, where(self._is_large, part, 1)), further), further)


def exp(z: Complex) -> Complex:
    growth = _Growth(z.re)
    radius = (z.re * growth.share).apply(ops.EXPONENTIAL)
    re, im = growth.finish(_polar(radius, z.im), radius)
    no_angle = z.re.is_infinite() & ~z.im.is_finite()
    return Complex(
        where(no_angle, radius, re), where(z.im.equals(0), z.im, where(no_angle & (z.re < 0), 0, im))
    )


def expm1(z: Complex) -> Complex:
    whole = exp(z)
    sine = (z.im * 0.5).apply(ops.SINE)
    near_zero = z.re.apply(ops.EXPONENTIAL_MINUS_ONE) * z.im.apply(ops.COSINE) - sine * sine * 2
    return Complex(where(abs(z.re) < 1, near_zero, whole.re - 1), whole.im)


def log(z: Complex) -> Complex:
    larger, smaller = _larger_part(z), abs(z.re).apply(ops.MINIMUM, abs(z.im))
    near_one = (larger > 0.5) & (larger < 2)
    ratio = where(larger.equals(0), 0, smaller / larger)
    excess = where(near_one, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio)
    re = where(near_one, 1, larger).apply(ops.LOG) + excess.apply(ops.LOG_PLUS_ONE) * 0.5
    return Complex(where(z.re.is_infinite() | z.im.is_infinite(), math.inf, re), z.im.apply(ops.ATAN2, z.re))


def log1p(z: Complex) -> Complex:
    whole = log(_shift(z, 1))
    near_zero = (z.re * (z.re + 2) + z.im * z.im).apply(ops.LOG_PLUS_ONE) * 0.5
    return Complex(where(_larger_part(z) < 0.5, near_zero, whole.re), whole.im)


def power(z: Complex, w: Complex) -> Complex:
    def times(x: Term, y: Term) -> Term:
        """A zero here is exact, as the imaginary part of a real exponent is, and so outweighs an infinity."""
        return where((x * y).is_nan() & (x.equals(0) | y.equals(0)), 0, x * y)

    zero, (c, d) = z.like(0), log(z)
    exponent = Complex(times(w.re, c) - times(w.im, d), times(w.re, d) + times(w.im, c))
    of_zero = select(w.re > 0, zero, Complex(z.re.like(math.nan), z.re.like(math.nan)))
    return select(w.equals(zero), z.like(1), select(z.equals(zero), of_zero, exp(exponent)))


def logistic(z: Complex) -> Complex:
    left = z.re < 0
    decayed = exp(select(left, z, negate(z)))
    return divide(select(left, decayed, z.like(1)), _shift(decayed, 1))


# Hyperbolic functions; the circular ones are their rotations.


def _hyperbolic(z: Complex, with_cosine: OpDef, with_sine: OpDef) -> Complex:
    """f(re) cos(im) + i g(re) sin(im), where f and g are sinh and cosh in either order."""
    growth = _Growth(abs(z.re))
    x = z.re * growth.share
    first = Complex(x.apply(with_cosine) * z.im.apply(ops.COSINE), x.apply(with_sine) * z.im.apply(ops.SINE))
    re, im = growth.finish(first, x.apply(ops.COSH) * 2)  # For large x, that is e^|x|.
    no_angle, on_axis = ~z.im.is_finite(), z.re.equals(0)
    re = where(no_angle & z.re.is_infinite(), math.inf, re)
    if with_cosine is ops.SINH:
        return Complex(where(no_angle & on_axis, z.re, re), where(z.im.equals(0), z.im, im))
    exact_zero = copy_sign(z.re.like(1), z.re) * z.im
    return Complex(re, where(z.im.equals(0), exact_zero, where(no_angle & on_axis, z.re, im)))


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, ops.SINH, ops.COSH)


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, ops.COSH, ops.SINH)


def tanh(z: Complex) -> Complex:
    """(sinh re cosh re + i sin im cos im) / (sinh^2 re + cos^2 im), in which nothing cancels."""
    sine, cosine, s = z.im.apply(ops.SINE), z.im.apply(ops.COSINE), z.re.apply(ops.SINH)
    denominator = s * s + cosine * cosine
    saturated = abs(z.re) > 20
    re = where(saturated, copy_sign(s.like(1), z.re), s * z.re.apply(ops.COSH) / denominator)
    decay = (abs(z.re) * -2).apply(ops.EXPONENTIAL) * 4
    im = sine * cosine * where(saturated, decay, 1 / denominator)
    no_angle = ~z.im.is_finite()
    re = where(no_angle & ~z.re.is_infinite(), where(z.re.equals(0), z.re, math.nan), re)
    return Complex(re, where(z.im.equals(0), z.im, where(no_angle & z.re.is_infinite(), 0, im)))


# Inverse functions, from Kahan's factored square roots.


def _far_from_origin(z: Complex) -> Term:
    """Where z^2 - 1 is z^2 to working precision, and the factored forms could overflow."""
    return (_larger_part(z) > 2.0**32) | z.re.is_infinite() | z.im.is_infinite()


def _log_of_double(z: Complex) -> Complex:
    return _shift(log(z), math.log(2))


def acosh(z: Complex) -> Complex:
    p, q = sqrt(_shift(z, -1)), sqrt(_shift(z, 1))
    near = Complex((p.re * q.re + p.im * q.im).apply(ops.ASINH), p.im.apply(ops.ATAN2, q.re) * 2)
    re, im = select(_far_from_origin(z), _log_of_double(z), near)
    return Complex(re, where(z.re.equals(0), copy_sign(im.like(math.pi / 2), z.im), im))


def acos(z: Complex) -> Complex:
    re, im = acosh(z)
    return Complex(abs(im), -copy_sign(re, z.im))


def asinh(z: Complex) -> Complex:
    folded = Complex(abs(z.re), abs(z.im))
    p, q = sqrt(_shift(_times_i(folded), 1)), sqrt(_shift(_over_i(folded), 1))
    near = Complex(
        (q.re * p.im - q.im * p.re).apply(ops.ASINH), folded.im.apply(ops.ATAN2, p.re * q.re - p.im * q.im)
    )
    re, im = select(_far_from_origin(z), _log_of_double(folded), near)
    return Complex(copy_sign(re, z.re), copy_sign(where(z.im.equals(0), 0, im), z.im))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.re), z.im
    gap = magnitude(Complex(1 - x, y))
    # Close to the pole the quotient overflows, and the two logarithms do not cancel.
    by_logs = (magnitude(Complex(x + 1, y)).apply(ops.LOG) - gap.apply(ops.LOG)) * 0.5
    re = where(gap < 0.5, by_logs, (x / gap * 4 / gap).apply(ops.LOG_PLUS_ONE) * 0.25)
    im = (y * 2).apply(ops.ATAN2, (1 - x) * (x + 1) - y * y) * 0.5
    im = where((_larger_part(z) > 2.0**60) | y.is_infinite(), copy_sign(y.like(math.pi / 2), y), im)
    return Complex(copy_sign(where(x.equals(0) | x.is_infinite() | y.is_infinite(), 0, re), z.re), im)


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x^2 + y^2)), which a common scale does not change."""
    larger = _larger_part(x).apply(ops.MAXIMUM, _larger_part(y))
    _, root = _into_range(Complex(larger, larger))
    x, y = (_scale(each, 1 / (root * root)) for each in (x, y))
    p, q = add(x, _times_i(y)), subtract(x, _times_i(y))
    quotient = divide(p, sqrt(add(multiply(x, x), multiply(y, y))))
    # The logarithm's real part is log(|p| / |q|) / 2, and |p|^2 - |q|^2 need not be a difference of sums.
    excess, above, below = (x.im * y.re - x.re * y.im) * 4, magnitude(p), magnitude(q)
    smaller = above.apply(ops.MINIMUM, below)
    ratio = abs(excess) / smaller / smaller
    by_logs = (above.apply(ops.LOG) - below.apply(ops.LOG)) * 0.5
    size = where(ratio.is_infinite(), by_logs, ratio.apply(ops.LOG_PLUS_ONE) * 0.25)
    return Complex(quotient.im.apply(ops.ATAN2, quotient.re), -copy_sign(size, excess))


Function = Callable[..., Complex]


def _in_f64(function: Function) -> Function:
    """For formulas that lose a few bits, which c64 then does not see."""
    return lambda *zs: function(*(z.to(DType.F64) for z in zs)).to(zs[0].re.dtype)


FUNCTIONS: dict[OpDef, Function] = {
    ops.NEGATE: negate,
    ops.ADD: add,
    ops.SUBTRACT: subtract,
    ops.MULTIPLY: multiply,
    ops.MAXIMUM: maximum,
    ops.MINIMUM: minimum,
    ops.CLAMP: lambda low, z, high: minimum(maximum(z, low), high),
    ops.SIGN: sign,
    ops.SQRT: sqrt,
    ops.EXPONENTIAL: exp,
    ops.SINH: sinh,
    ops.COSH: cosh,
    ops.SINE: lambda z: _over_i(sinh(_times_i(z))),
    ops.COSINE: lambda z: cosh(_times_i(z)),
    ops.DIVIDE: _quotient,
    ops.RSQRT: _in_f64(rsqrt),
    ops.CBRT: _in_f64(cbrt),
    ops.EXPONENTIAL_MINUS_ONE: _in_f64(expm1),
    ops.EXP2: _in_f64(lambda z: exp(_scale(z, math.log(2)))),
    ops.LOG2: _in_f64(lambda z: _scale(log(z), 1 / math.log(2))),
    ops.LOG: _in_f64(log),
    ops.LOG_PLUS_ONE: _in_f64(log1p),
    ops.POWER: _in_f64(power),
    ops.LOGISTIC: _in_f64(logistic),
    ops.TANH: _in_f64(tanh),
    ops.TAN: _in_f64(lambda z: _over_i(tanh(_times_i(z)))),
    ops.ACOSH: _in_f64(acosh),
    ops.ACOS: _in_f64(acos),
    ops.ASINH: _in_f64(asinh),
    ops.ASIN: _in_f64(lambda z: _over_i(asinh(_times_i(z)))),
    ops.ATANH: _in_f64(atanh),
    ops.ATAN2: _in_f64(atan2),
}
