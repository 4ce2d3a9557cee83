"""Last steps of a program, whose results are rounded in a way that HLO leaves open.

Each is well conditioned, so the shared tolerance is fair to it, and nothing is computed from its result.
"""

import math

import numpy as np
from support.random_programs import movement, products
from support.random_programs.effects import custom_call

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Shape

_FUNCTIONS = (
    *(
        ops.EXPONENTIAL,
        ops.EXPONENTIAL_MINUS_ONE,
        ops.EXP2,
        ops.LOG,
        ops.LOG_PLUS_ONE,
        ops.LOG2,
        ops.LOGISTIC,
    ),
    *(ops.RSQRT, ops.CBRT, ops.ERF, ops.SINE, ops.COSINE, ops.TAN, ops.ASIN, ops.ACOS, ops.ATAN2, ops.POWER),
    *(ops.SINH, ops.COSH, ops.TANH, ops.ASINH, ops.ACOSH, ops.ATANH),
)


def _small(s, x):
    return s.whole(s.convert(x, DType.F64 if x.array.dtype is DType.F64 else DType.F32), 7)


def _sum(s, x, axes):
    return s.reduce(x, s.full(Shape(x.array.dtype), 0), axes, ops.ADD)


def elementary(s, x):
    x = x if x.array.dtype.is_float and x.array.dtype.bits >= 16 else s.convert(x, DType.F32)
    op = s.rng.choice(_FUNCTIONS)
    y = s.emit(op, x, *(s.like(x.shape) for _ in range(op.arity - 1)))
    return s.rng.choice(list(movement.REARRANGEMENTS))(s, y)


def complex_function(s, x):
    """Away from the poles and the cuts, which lie on the axes."""
    x = _small(s, x)
    parts = [s.emit(ops.ADD, y, s.full(x.array, 0.375)) for y in (x, s.whole(s.like(x.shape), 7))]
    op = s.rng.choice([ops.EXPONENTIAL, ops.LOG, ops.SQRT, ops.RSQRT, ops.TANH, ops.SINE, ops.ABS, ops.SIGN])
    return s.emit(op, s.emit(ops.COMPLEX, *parts))


def softmax(s, x):
    """Alone, summed again, or as the weights of a product, as in attention."""
    x = _small(s, x)
    dims, rank = x.array.dims, x.array.rank
    axes = tuple(s.some_axes(rank) if s.chance(0.4) else [rank - 1] * bool(rank))
    kept = other_axes(rank, axes)
    peak = s.reduce(x, s.full(Shape(x.array.dtype), -math.inf), axes, ops.MAXIMUM)
    weights = s.emit(ops.EXPONENTIAL, s.emit(ops.SUBTRACT, x, s.broadcast(peak, dims, kept)))
    weights = s.emit(ops.DIVIDE, weights, s.broadcast(_sum(s, weights, axes), dims, kept))
    if not dims or s.chance(0.4):
        return weights
    if s.chance(0.4):
        return _sum(s, weights, s.some_axes(rank))
    columns = s.size(min(64, s.draft.most_elements * max(1, dims[-1]) // max(1, math.prod(dims))))
    values = s.emit(ops.ABS, s.whole(s.like(x.array.with_dims((dims[-1], columns))), 7))
    return s.emit(ops.DOT, weights, values, attrs=at.Dot((rank - 1,), (0,)), shape=x.shape)


def rounded_sum(s, x):
    """Every order of these terms gives other bits, which shows whether threads change the order."""
    return _sum(s, s.emit(ops.SQRT, s.emit(ops.ABS, _small(s, x))), s.some_axes(x.array.rank, 0.7))


def batch_norm(s, x):
    if not x.array.dims or 0 in x.array.dims:
        return None
    x, attrs = _small(s, x), at.BatchNorm(0.5, s.rng.randrange(x.array.rank))
    features = x.array.with_dims((x.array.dims[attrs.feature_index],))
    scale, offset = s.whole(s.like(features), 7), s.full(features, 100.5)
    return s.element(s.emit(ops.BATCH_NORM_TRAINING, x, scale, offset, attrs=attrs), 0)


def fft(s, x):
    if not x.array.dims or 0 in x.array.dims or x.array.element_count > 50_000:
        x = s.fit(x, x.array.with_dims((s.size(6), s.size(70), s.size(70))))
    x, kind = _small(s, x), s.rng.choice(list(at.FftType))
    x = s.emit(
        ops.ADD, x, s.fresh(x.array, is_small=True)
    )  # One lone peak would drown the rest in its rounding.
    lengths = x.array.dims[-s.rng.choice([1, 1, 2, 2, 3]) :]
    if kind is at.FftType.IRFFT:
        lengths = (*lengths[:-1], max(1, 2 * lengths[-1] - s.rng.randint(1, 2)))
    if kind is not at.FftType.RFFT:
        x = s.emit(ops.COMPLEX, x, s.whole(s.like(x.shape), 7))
    return s.emit(ops.FFT, x, attrs=at.Fft(kind, lengths))


def solve(s, x):
    """With matrices whose diagonals dominate."""
    if x.array.rank < 2 or max(x.array.dims[-2:]) > 100 or x.array.element_count > 20_000:
        x = s.fit(
            x,
            x.array.with_dims((s.rng.choice([1, 1, 3]), *s.shuffled([s.rng.randint(40, 200), s.size(100)]))),
        )
    x, is_left = _small(s, x), s.chance(0.5)
    order = x.array.dims[-2 if is_left else -1]
    square = x.array.with_dims((*x.array.dims[:-2], order, order))
    diagonal = s.constant(np.eye(order, dtype=square.dtype.numpy) * 16 * order)
    diagonal = s.broadcast(diagonal, square.dims, [square.rank - 2, square.rank - 1])
    a = s.emit(ops.ADD, s.whole(s.fit(x, square), 7), diagonal)
    if s.chance(0.4):
        return s.emit(ops.CHOLESKY, a, attrs=at.Cholesky(s.chance(0.5)))
    attrs = at.TriangularSolve(is_left, s.chance(0.5), False, s.rng.choice(list(at.Transposition)))
    return s.emit(ops.TRIANGULAR_SOLVE, a, x, attrs=attrs)


def factorization(s, x):
    """By a custom call: the factors of LU or QR, or else the eigenvalues or singular values."""
    count, order = s.rng.choice([1, 1, 3, 20]), s.size(48)
    square = Shape(s.rng.choice([DType.F32, DType.F64]), (count, order, order))
    diagonal = s.broadcast(
        s.constant(np.eye(order, dtype=square.dtype.numpy) * 16 * order), square.dims, [1, 2]
    )
    a = s.emit(ops.ADD, s.whole(s.fit(_small(s, x), square), 7), diagonal)
    values, info = square.with_dims((count, order)), Shape(DType.S32, (count,))
    routine, results, config, wanted = s.rng.choice(
        [
            ("getrf", [square, values.with_dtype(DType.S32), info], "", 0),
            ("geqrf", [square, values], "", 0),
            ("syevd", [square, values, info], "{mode = 86 : ui8, uplo = 76 : ui8}", 1),
            ("gesdd", [square, values, square, square, info], "{mode = 83 : ui8}", 1),
        ]
    )
    target = f"lapack_{'s' if square.dtype is DType.F32 else 'd'}{routine}_ffi"
    return custom_call(s, target, [a], results, config)[wanted]


def image_layer(s, x):
    """At default precision, with constant weights and no terms that cancel."""
    image, kernel, attrs = products.as_image(s, s.emit(ops.ABS, _small(s, x)), 3)
    weights = s.constant(np.abs(s.array(kernel, is_small=True)) + 1)
    image = s.emit(ops.ADD, image, s.full(image.array, 1))
    return s.emit(ops.CONVOLUTION, image, weights, attrs=attrs, shape=image.shape)


ENDINGS = {
    factorization: 2,
    image_layer: 1,
    elementary: 6,
    softmax: 7,
    rounded_sum: 4,
    complex_function: 1,
    batch_norm: 1,
    fft: 3,
    solve: 4,
}
