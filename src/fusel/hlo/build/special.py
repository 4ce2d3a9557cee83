"""The special functions of CHLO that HLO has no opcode for, as formulas on f32 or f64 terms."""

import math
from collections.abc import Sequence

import numpy as np

from fusel.errors import UnsupportedError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build import series
from fusel.hlo.build.formula import UNSIGNED_BY_BITS, AnyTerm, where
from fusel.hlo.build.gamma import BERNOULLI
from fusel.hlo.dtype import DType

_EULER_MACLAURIN = [float(number / math.factorial(2 * k)) for k, number in enumerate(BERNOULLI, start=1)]
_MILLS_LEVELS = 14  # Of the continued fraction for the normal tail, beyond 8 deviations.
_ZETA_DIRECT_TERMS = 10


def lgamma(x: AnyTerm) -> AnyTerm:
    return _library("cpu_lgamma_ffi", x)


def digamma(x: AnyTerm) -> AnyTerm:
    return _library("cpu_digamma_ffi", x)


def erfc(x: AnyTerm) -> AnyTerm:
    a = abs(x).apply(ops.MINIMUM, 28.0)  # From here on the result is zero, even in f64.
    u = a / (a + 4.0)
    scaled = u.apply(ops.FMA, _horner(series.ERFC, u), 1.0) / (1.0 + (a + a))
    # The exponential would magnify the rounding error of a * a, so that error is taken out.
    square = a * a
    scaled = scaled.apply(ops.FMA, (-a).apply(ops.FMA, a, square), scaled)
    tail = scaled * (-square).apply(ops.EXPONENTIAL)
    return where(x < 0.0, 2.0 - tail, tail)


def erf_inv(x: AnyTerm) -> AnyTerm:
    s = (4.0 - ((1.0 - x) * (1.0 + x)).apply(ops.LOG)).apply(ops.SQRT)
    result = x * (s * _chebyshev(series.ERF_INV, (s - 2.0) / 4.5))
    return where(x.apply(ops.ABS).equals(1.0), x * math.inf, result)


def normal_quantile(p: AnyTerm) -> AnyTerm:
    """The inverse of the normal distribution. Far out, Newton's method works on the tail's logarithm."""
    wide = p.to(DType.F64)
    tail = wide.apply(ops.MINIMUM, 1.0 - wide)
    s = (4.0 - (4.0 * wide * (1.0 - wide)).apply(ops.LOG)).apply(ops.SQRT)
    near = (2.0 * wide - 1.0) * math.sqrt(2) * s * _chebyshev(series.ERF_INV, (s - 2.0) / 4.5)
    twice = -2.0 * tail.apply(ops.LOG) - math.log(math.tau)
    x = (twice - twice.apply(ops.LOG)).apply(ops.SQRT)
    for _ in range(2):
        hazard = x
        for level in range(_MILLS_LEVELS, 0, -1):
            hazard = x + level / hazard
        x = x + ((twice - x * x) * 0.5 - hazard.apply(ops.LOG)) / hazard
    pole = where(wide > 0.5, math.inf, wide.like(-math.inf))
    return where(tail.equals(0.0), pole, where(s > 6.5, -x, near)).to(p.dtype)


def bessel_i0e(x: AnyTerm) -> AnyTerm:
    a = x.apply(ops.ABS)
    result = _chebyshev(series.BESSEL_I0E, a / (a + 6.0)) / (1.0 + a).apply(ops.SQRT)
    return where(a.equals(math.inf), 0.0, result)


def bessel_i1e(x: AnyTerm) -> AnyTerm:
    a = x.apply(ops.ABS)
    shifted = 1.0 + a
    result = x / shifted * _chebyshev(series.BESSEL_I1E, a / (a + 6.0)) / shifted.apply(ops.SQRT)
    return where(a.equals(math.inf), x.apply(ops.SIGN) * 0.0, result)


def zeta(s: AnyTerm, q: AnyTerm) -> AnyTerm:
    """Hurwitz's function: the sum of (q + k)^-s over k >= 0."""
    dtype, s, q = s.dtype, s.to(DType.F64), q.to(DType.F64)
    is_left, fraction = q <= 0.0, q - q.apply(ops.FLOOR)
    right = _zeta_series(s, where(is_left, fraction, q))
    # The terms with q + k < 0 mirror those from 1 - fraction up to -q.
    left = _zeta_series(s, 1.0 - fraction) - _zeta_series(s, 1.0 - q)
    is_odd = (s % 2.0).equals(1.0)
    result = where(is_left, right + where(is_odd, -left, left), right)
    # Only for an even s has a pole the same sign on both sides.
    result = where(is_left & fraction.equals(0.0), where(is_odd, math.nan, s.like(math.inf)), result)
    is_undefined = (s < 1.0) | (is_left & s.differs(s.apply(ops.FLOOR)))
    return where(s.equals(1.0), math.inf, where(is_undefined, math.nan, result)).to(dtype)


def polygamma(n: AnyTerm, x: AnyTerm) -> AnyTerm:
    """(-1)^(n + 1) n! zeta(n + 1, x), and digamma for n = 0."""
    order = n.to(DType.F64) + 1.0
    factorial = lgamma(order).apply(ops.EXPONENTIAL).apply(ops.ROUND_NEAREST_EVEN)
    result = where((order % 2.0).equals(1.0), -factorial, factorial) * zeta(order, x.to(DType.F64))
    is_undefined = (n < 0.0) | n.differs(n.apply(ops.FLOOR))
    return where(is_undefined, math.nan, where(n.equals(0.0), digamma(x), result.to(x.dtype)))


def next_after(x: AnyTerm, y: AnyTerm) -> AnyTerm:
    """Neighbouring floats of one sign have neighbouring bit patterns. This works in the type of `x`."""
    unsigned = UNSIGNED_BY_BITS.get(x.dtype.bits)
    if unsigned is None or x.dtype is DType.F8E8M0FNU:
        raise UnsupportedError(f"the type {x.dtype} is not supported")
    bits, sign = x.view(unsigned), 1 << unsigned.bits - 1
    shrinks = ((x > 0.0) & (y < x)) | ((x < 0.0) & (y > x))
    stepped = where(x.equals(0.0), (y.view(unsigned) & sign) | 1, where(shrinks, bits - 1, bits + 1))
    # Some types have no -0.0, and use its bits for NaN.
    result = where(stepped.equals(sign), x * 0.0, stepped.view(x.dtype))
    return where(x.is_nan() | y.is_nan(), x + y, where(x.equals(y), y, result))


def _library(target: str, x: AnyTerm) -> AnyTerm:
    call = x.b.emit(ops.CUSTOM_CALL, x.instruction, attrs=at.CustomCall(target), shape=x.instruction.shape)
    return x.beside(call)


def _degree(coefficients: Sequence[float], dtype: DType) -> int:
    """Without the last terms, that are too small for the type."""
    negligible = 2.0**-27 if dtype is DType.F32 else 0.0
    return max(k for k, coefficient in enumerate(coefficients) if abs(coefficient) > negligible)


def _horner(coefficients: Sequence[float], u: AnyTerm) -> AnyTerm:
    """A Chebyshev series in a third of Clenshaw's steps, if it falls too fast for its powers to cancel."""
    *lower, highest = map(
        float, np.polynomial.chebyshev.cheb2poly(coefficients[: _degree(coefficients, u.dtype) + 1])
    )
    z, total = u.apply(ops.FMA, 2.0, -1.0), u.like(highest)
    for coefficient in reversed(lower):
        total = total.apply(ops.FMA, z, coefficient)
    return total


def _chebyshev(coefficients: Sequence[float], u: AnyTerm) -> AnyTerm:
    """Clenshaw's recurrence at 2u - 1."""
    degree = _degree(coefficients, u.dtype)
    doubled = u * 4.0 - 2.0
    later = u.like(coefficients[degree])
    current = doubled * later + coefficients[degree - 1]
    for coefficient in reversed(coefficients[1 : degree - 1]):
        current, later = doubled * current + (coefficient - later), current
    return doubled * 0.5 * current + (coefficients[0] - later)


def _zeta_series(s: AnyTerm, q: AnyTerm) -> AnyTerm:
    """For q > 0: the first terms one by one, and the rest by the Euler-Maclaurin formula."""
    a, exponent = q + _ZETA_DIRECT_TERMS, -s
    inverse_square = 1.0 / (a * a)
    correction = s.like(_EULER_MACLAURIN[-1])
    for k in range(len(_EULER_MACLAURIN) - 1, 0, -1):
        correction = correction * ((s + (2 * k - 1)) * (s + 2 * k) * inverse_square) + _EULER_MACLAURIN[k - 1]
    scale = a ** (1.0 - s)
    total = scale * (1.0 / (s - 1.0) + (0.5 / a + correction * s * inverse_square))
    total = where(scale.equals(0.0), 0.0, total)
    for k in reversed(range(_ZETA_DIRECT_TERMS)):
        total = total + (q + k) ** exponent
    return total
