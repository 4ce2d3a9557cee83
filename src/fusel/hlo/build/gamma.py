"""The logarithm of the gamma function and its derivative, as elementwise arithmetic.

Both work in f64 and round once; for a narrower argument the series are shorter. For positive arguments
the error is relative, at the functions' zeros too. The reflection to negative arguments subtracts two
terms, so near the zeros there the error is small only beside those terms.
"""

import math
from fractions import Fraction
from functools import cache

from fusel.hlo import ops
from fusel.hlo.build.formula import Term, polynomial, where
from fusel.hlo.dtype import DType

_EULER_GAMMA = 0.5772156649015329
# The Bernoulli numbers B2, B4, ...
BERNOULLI = [
    Fraction(x)
    for x in [
        "1/6",
        "-1/30",
        "1/42",
        "-1/30",
        "5/66",
        "-691/2730",
        "7/6",
        "-3617/510",
        "43867/798",
        "-174611/330",
    ]
]
_BERNOULLI = [float(number) for number in BERNOULLI[:8]]
# The positive zero of digamma, and what that f64 lacks.
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17


def _plan(dtype: DType) -> tuple[int, int, int]:
    """Where the asymptotic series take over, their number of terms, and that of the Taylor series."""
    return (10, 8, 27) if dtype is DType.F64 else (5, 4, 14)


@cache
def _zeta_minus_one(s: int) -> float:
    """The sum of n^-s over n >= 2, with the tail from the Euler-Maclaurin formula."""
    end = 20
    terms = [float(n) ** -s for n in range(2, end)] + [end ** (1 - s) / (s - 1), end**-s / 2]
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        rising = math.prod(range(s, s + 2 * k - 1))
        terms.append(bernoulli / math.factorial(2 * k) * rising * float(end) ** (1 - s - 2 * k))
    return math.fsum(terms)


def _distance_to_integer(x: Term) -> Term:
    return x - x.apply(ops.ROUND_NEAREST_EVEN)


def lgamma(argument: Term) -> Term:
    limit, asymptotic_terms, taylor_terms = _plan(argument.dtype)
    x = argument.to(DType.F64)
    reflect = x < -0.5
    y = where(reflect, -x, x)

    # With y = n + t, the recurrence leads to gamma(2 + t), where the series converges as 4^-k.
    n = y.apply(ops.ROUND_NEAREST_EVEN)
    t = y - n
    taylor = [1 - _EULER_GAMMA] + [(-1) ** k * _zeta_minus_one(k) / k for k in range(2, taylor_terms + 1)]
    factor = where(n < 1, abs(y) * (y + 1), where(n < 2, y, 1))
    for j in range(2, limit):
        factor = where(n > j, factor * (t + j), factor)
    large = y >= limit
    log = where(large, y, factor).apply(ops.LOG)
    recurred = polynomial(t, taylor) * t + where(n < 2, -log, log)

    inverse = 1 / y
    stirling = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:asymptotic_terms], 1)]
    correction = polynomial(inverse * inverse, stirling) * inverse + (math.log(2 * math.pi) - 1) / 2
    positive = where(large, (y - 0.5) * (log - 1) + correction, recurred)

    sine = abs((t * math.pi).apply(ops.SINE))
    reflected = where(t.equals(0), math.inf, (math.pi / (y * sine)).apply(ops.LOG) - positive)
    return where(x.is_infinite(), math.inf, where(reflect, reflected, positive)).to(argument.dtype)


def digamma(argument: Term) -> Term:
    """Computes digamma(y) - digamma(root) with y - root taken out of every term, so nothing cancels."""
    shift, asymptotic_terms, _ = _plan(argument.dtype)
    x = argument.to(DType.F64)
    reflect = x < 0
    y = where(reflect, 1 - x, x)
    distance = (y - _ROOT) - _ROOT_REST

    # For large y, digamma(y) = log(y) - P(1 / y), and P(u) - P(v) = (u - v) Q(u).
    p = [0.5]
    for k, bernoulli in enumerate(_BERNOULLI[:asymptotic_terms], 1):
        p += [bernoulli / (2 * k), 0.0]
    v = 1 / (_ROOT + shift)
    q = [math.fsum(c * v**power for power, c in enumerate(p[start:])) for start in range(len(p) - 1)]
    u = 1 / (y + shift)
    total = (distance * v).apply(ops.LOG_PLUS_ONE) + distance * u * v * polynomial(u, q)
    for k in reversed(range(shift)):
        total = total + distance * (1 / (_ROOT + k)) / (y + k if k else y)

    fraction = _distance_to_integer(x)
    reflected = where(fraction.equals(0), math.nan, total - math.pi / (fraction * math.pi).apply(ops.TAN))
    return where(x.equals(math.inf), x, where(reflect, reflected, total)).to(argument.dtype)
