"""Moves that multiply matrices and convolve, on whole numbers small enough for every sum to be exact."""

import math
from dataclasses import replace

import numpy as np
from support.random_programs.reductions import window_axis
from support.random_programs.scope import whole_limit

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.ops.checks import pick
from fusel.hlo.shape import Shape

_WIDER = {DType.BF16: DType.F32, DType.F16: DType.F32, DType.F32: DType.F64}
_WIDER |= dict.fromkeys((DType.S8, DType.U8, DType.S16), DType.S32)
_OTHER_SIGN = {DType.S8: DType.U8, DType.U8: DType.S8}
_MOST_WEIGHTS = 20_000  # A constant has to be printed and read again.
_MOST_PRODUCTS = 20_000_000


def _product(s, op, operands, attrs, terms, *extra):
    dtype, terms = operands[0].array.dtype, max(terms, 1)
    result = Shape(_WIDER.get(dtype, dtype) if s.chance(0.25 if dtype.bits > 16 else 0.8) else dtype)
    if dtype in _OTHER_SIGN and result.dtype is not dtype and s.chance(0.3):
        operands = [operands[0], s.convert(operands[1], _OTHER_SIGN[dtype])]
    if dtype is DType.F8E8M0FNU:
        return None
    if dtype is DType.PRED and op is not ops.DOT:
        return None
    if not (dtype.is_float or dtype.is_complex):
        return s.emit(op, *operands, *extra, attrs=attrs, shape=result)
    # Narrow products are summed in f32, and rounded once.
    limit = whole_limit(DType.F32 if dtype.is_narrow else dtype) // terms
    x = s.whole(operands[0], max(1, limit // 8))
    y = s.whole(operands[1], max(1, limit // max(1, s.bound(x))))
    total = s.emit(op, x, y, *extra, attrs=attrs, shape=result)
    return s.note(total, s.bound(x) * s.bound(y) * terms)


def _factor(s, shape):
    """At times a constant, which is packed ahead of time if it is large."""
    if shape.element_count > _MOST_WEIGHTS or s.chance(0.7):
        return s.like(shape)
    return s.constant(s.array(shape, is_small=not shape.dtype.is_integer))


def narrow(s, x):
    """A product that the machine's dot instructions may compute."""
    x = s.cast(x, s.rng.choice([DType.BF16, DType.BF16, DType.S8, DType.S8, DType.U8, DType.S16]))
    return s.rng.choice([dot, dot, convolution, layer])(s, x)


def as_image(s, x, side):
    """An image with its channels last, a square kernel for it, and the convolution of a network."""
    features, results = (s.rng.choice([s.size(40), 16, 32, 64]) for _ in range(2))
    places = min(
        s.draft.most_elements // max(features, results), _MOST_PRODUCTS // (features * results * side**2)
    )
    batch = s.rng.choice([1, 1, 2, 3])
    height = max(1, math.isqrt(places // batch) - s.rng.randrange(3))
    image = s.fit(x, x.array.with_dims((batch, height, max(1, places // batch // height), features)))
    window = (at.WindowAxis(side, s.rng.choice([1, 1, 1, 2]), side // 2, side // 2),) * 2
    kernel = x.array.with_dims((side, side, features, results))
    return image, kernel, at.Convolution(window, (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def layer(s, x):
    image, kernel, attrs = as_image(s, x, s.rng.choice([1, 3, 3]))
    return _convolve(s, image, _factor(s, kernel), attrs, math.prod(kernel.dims[:3]))


def _convolve(s, x, kernel, attrs, terms):
    """Winograd's tiles, which are not exact, are left to the endings."""
    if not x.array.dtype.is_integer and [axis.size >= 3 and axis.stride == 1 for axis in attrs.window] == [
        1,
        1,
    ]:
        attrs = replace(attrs, operand_precision=at.Precision.HIGHEST)
    return _product(s, ops.CONVOLUTION, [x, kernel], attrs, terms)


def dot(s, x):
    dims, axes = x.array.dims, s.shuffled(range(x.array.rank))
    if s.chance(0.4):
        axes.sort(reverse=True)
    summed = axes[: s.rng.choice([1] * 8 + [2, 2, 3, 0])]
    batch = [axis for axis in axes[len(summed) :] if s.chance(0.25)]
    terms, count = math.prod(pick(dims, summed)), max(1, math.prod(dims))
    if s.chance(0.12) and count * count <= s.draft.most_elements * terms * terms:
        attrs = at.Dot(tuple(summed), tuple(summed), tuple(batch), tuple(batch))
        return _product(s, ops.DOT, [x, s.like(x.shape)], attrs, terms)
    widest = max(1, count // max(1, terms), terms * math.prod(pick(dims, batch)))
    room = max(1, min(s.draft.most_elements // widest, _MOST_PRODUCTS // count))
    free = s.some_dims(s.rng.choice([0, 1, 1, 1, 1, 2]), s.rng.choice([s.size(room), room]))
    if len(free) == 1 and terms <= 2 * room and s.chance(0.4):
        free = (terms,)
    roles = [*((axis, dims[axis]) for axis in batch + summed), *((None, size) for size in free)]
    roles = s.shuffled(roles) if s.chance(0.6) else roles
    y = _factor(s, x.array.with_dims(tuple(size for _, size in roles)))
    places = [role for role, _ in roles]
    sides = [
        (x, tuple(summed), tuple(batch)),
        (y, *(tuple(map(places.index, each)) for each in (summed, batch))),
    ]
    operands, contracting, batches = zip(*s.shuffled(sides), strict=True)
    return _product(s, ops.DOT, operands, at.Dot(*contracting, *batches), terms)


def dense(s, x):
    """A product whose other sizes do not depend on its rows."""
    dims, columns = x.array.dims, s.size(200)
    if not dims or not s.has_room(x.array.with_dims((max(math.prod(dims[:-1]), dims[-1]), columns))):
        return None
    y = _factor(s, x.array.with_dims((dims[-1], columns)))
    return _product(s, ops.DOT, [x, y], at.Dot((len(dims) - 1,), (0,)), dims[-1])


def all_pairs(s, x):
    """A product that is far larger than its factors, as the scores of attention are."""
    side = math.isqrt(s.draft.most_elements)
    rows, columns, terms = s.rng.randint(side // 2, side), s.rng.randint(side // 2, side), s.size(side // 16)
    factors = [s.fit(x, x.array.with_dims((rows, terms))), s.like(x.array.with_dims((columns, terms)))]
    return _product(s, ops.DOT, factors, at.Dot((1,), (1,)), terms)


def _divisor(s, count):
    return s.rng.choice([n for n in (2, 3, 4, count, count) if n and count % n == 0] or [1])


def convolution(s, x):
    rank = x.array.rank
    if not 2 <= rank <= 5:
        return None
    channels_last = (0, rank - 1, *range(1, rank - 1))
    usual = [channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last]
    lhs, rhs, out = (
        s.rng.choice([each, each, tuple(range(rank)), tuple(s.shuffled(each))]) for each in usual
    )
    batch, features, *spatial = pick(x.array.dims, lhs)
    most = {1: 40, 2: 6}.get(len(spatial), 3)
    window = tuple(replace(window_axis(s, n, most), rhs_reversal=s.chance(0.1)) for n in spatial)
    choice = s.rng.random()
    feature_groups = _divisor(s, features) if choice < 0.3 else 1
    batch_groups = _divisor(s, batch) if choice > 0.88 else 1
    groups = feature_groups * batch_groups
    terms = features // feature_groups * math.prod(axis.size for axis in window)
    places = max(1, batch * math.prod(n * axis.lhs_dilate for n, axis in zip(spatial, window, strict=True)))
    room = min(s.draft.most_elements // max(places, terms), _MOST_PRODUCTS // (places * max(terms, 1)))
    sizes = (groups * s.size(room // groups), features // feature_groups, *(axis.size for axis in window))
    kernel = _factor(s, x.array.with_dims(tuple(sizes[rhs.index(axis)] for axis in range(rank))))
    attrs = at.Convolution(window, lhs, rhs, out, feature_groups, batch_groups)
    return _convolve(s, x, kernel, attrs, terms)


def ragged_dot(s, x):
    if x.array.rank != 2 or x.array.element_count > 20_000:
        return None
    (rows, terms), groups, columns = x.array.dims, s.rng.randint(1, 4), s.size(20)
    is_summed = s.chance(0.3)
    ends = sorted(s.rng.randint(0, terms if is_summed else rows) for _ in range(groups))
    sizes = s.given(np.diff([0, *ends]).astype(np.int32))
    y = s.like(x.array.with_dims((terms, columns) if is_summed else (groups, terms, columns)))
    attrs = (
        at.RaggedDot((1,), (0,), (), (), (1,)) if is_summed else at.RaggedDot((1,), (1,), (), (), (0,), (0,))
    )
    return _product(s, ops.RAGGED_DOT, [x, y], attrs, terms, sizes)


MOVES = {dot: 8, convolution: 5, narrow: 3, layer: 0.7, ragged_dot: 0.4}
