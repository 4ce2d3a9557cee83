"""Moves that reduce, slide windows and sort, with results that no order of work can change."""

import math

from support.random_programs.elementwise import combine
from support.random_programs.scope import INDEX, whole_limit

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.ops.checks import other_axes, pick
from fusel.hlo.ops.numerics import convert
from fusel.hlo.ops.windows import window_counts
from fusel.hlo.shape import Shape


def _is_rounded(dtype):
    return dtype.is_float or dtype.is_complex


def combiner(s, arrays, terms, may_replace=False):
    """A computation that combines `terms` elements of each array, and its operation for each.

    The operation None keeps the later element.
    """

    def some_operation(dtype):
        choices = [] if dtype.is_complex else [ops.MAXIMUM, ops.MINIMUM]
        if not _is_rounded(dtype):
            choices += [ops.ADD] * 3 + [ops.MULTIPLY, ops.AND, ops.OR, ops.XOR]
        elif terms <= whole_limit(dtype):
            choices += [ops.ADD] * 4
        return s.rng.choice(choices + [None] * 2 * may_replace)

    operations = [some_operation(x.array.dtype) for x in arrays]

    def body(inner, *scalars):
        pairs = zip(operations, scalars, scalars[len(arrays) :], strict=False)
        results = [inner.emit(op, *s.shuffled([p, q])) if op else q for op, p, q in pairs]
        return results[0] if len(results) == 1 else inner.pack(results)

    return s.function([Shape(x.array.dtype) for x in arrays] * 2, body), operations


def summable(s, x, op, terms):
    is_rounded_sum = op is ops.ADD and _is_rounded(x.array.dtype)
    return s.whole(x, whole_limit(x.array.dtype) // terms) if is_rounded_sum else x


def _extreme(dtype, is_low):
    if dtype is DType.PRED:
        return not is_low
    return integer_limits(dtype)[not is_low] if dtype.is_integer else -math.inf if is_low else math.inf


def _identity(s, op, dtype):
    values = {
        ops.MULTIPLY: 1,
        ops.AND: -1,
        ops.MAXIMUM: _extreme(dtype, is_low=True),
        ops.MINIMUM: _extreme(dtype, is_low=False),
    }
    return s.constant(convert(values.get(op, 0), dtype))


def _reduction(s, op, x, attrs, terms, is_plain=False):
    oddity = 0 if is_plain else 0.14
    terms = 2 * terms + 1  # Each window's padding and the initial value count too.
    arrays = [x] + [s.like(x.array.with_dtype(s.some_dtype())) for _ in range(s.chance(oddity))]
    function, operations = combiner(s, arrays, terms)
    initial = [
        s.like(Shape(y.array.dtype)) if s.chance(oddity) else _identity(s, each, y.array.dtype)
        for y, each in zip(arrays, operations, strict=True)
    ]
    operands = [summable(s, y, each, terms) for y, each in zip(arrays + initial, operations * 2, strict=True)]
    results = s.unpack(s.emit(op, *operands, attrs=attrs, called=[function]))
    if operations[0] is ops.ADD and _is_rounded(x.array.dtype):
        s.note(results[0], terms * max(s.bound(operands[0]), s.bound(operands[len(arrays)])))
    return results


def _reduced_axes(s, x):
    rank = x.array.rank
    return tuple(s.shuffled(s.some_axes(rank)) if s.chance(0.6) else [rank - 1] * bool(rank))


def reduce(s, x, axes=None):
    axes = _reduced_axes(s, x) if axes is None else axes
    return _reduction(s, ops.REDUCE, x, at.Dimensions(axes), math.prod(pick(x.array.dims, axes)))


def total(s, x):
    """A sum of everything from any initial value, which a long reduction's blocks must count once."""
    x, start = s.convert(x, DType.S32), s.like(INDEX)
    return s.reduce(x, start, range(x.array.rank), s.rng.choice([ops.ADD, ops.ADD, ops.XOR]))


def first_best(s, x):
    """Like argmax, but only the order of the terms breaks ties, and their labels need not rise."""
    if not x.array.dims:
        return None
    x, axis = s.whole(s.convert(x, DType.S32), 3), s.rng.randrange(x.array.rank)
    labels = s.iota(x.array, axis) if s.chance(0.7) else s.progression(x.array)

    def body(b, p, i, q, j):
        keeps = b.compare(p, at.Direction.GE, q)
        return b.pack([b.select(keeps, p, q), b.select(keeps, i, j)])

    function, initial = s.function([INDEX] * 4, body), [s.full(INDEX, start) for start in (-100, 0)]
    return s.unpack(s.emit(ops.REDUCE, x, labels, *initial, attrs=at.Dimensions((axis,)), called=[function]))


def normalize(s, x):
    """Combines each element with a reduction of its row, as softmax does."""
    axes = _reduced_axes(s, x)
    for _ in range(s.rng.choice([1, 1, 2])):
        summary = reduce(s, x, axes)[0]
        x = combine(s, x, s.broadcast(summary, x.array.dims, other_axes(x.array.rank, axes)))
    return [summary, x] if s.chance(0.3) else x


def argmax(s, x):
    """With JAX's reducer: the first NaN wins, and the first of equals."""
    dtype = x.array.dtype
    if dtype.is_complex or not x.array.dims or (dtype.is_float and dtype.bits < 16):
        return None
    axis, is_max = s.rng.randrange(x.array.rank), s.chance(0.5)
    if dtype.is_float and s.chance(0.4):
        x = s.select(s.like(x.array.with_dtype(DType.PRED)), s.full(x.array, math.nan), x)
    index = s.rng.choice([INDEX, INDEX, Shape(DType.S64)])

    def body(b, p, i, q, j):
        is_better = b.compare(p, at.Direction.GT if is_max else at.Direction.LT, q)
        keeps_value = b.emit(ops.OR, is_better, b.compare(p, at.Direction.NE, p))
        is_first = b.emit(ops.AND, b.compare(p, at.Direction.EQ, q), b.compare(i, at.Direction.LT, j))
        return b.pack([b.select(keeps_value, p, q), b.select(b.emit(ops.OR, keeps_value, is_first), i, j)])

    initial = s.constant(convert(_extreme(dtype, is_max), dtype)), s.full(index, 0)
    positions = s.iota(index.with_dims(x.array.dims), axis)
    function = s.function([Shape(dtype), index] * 2, body)
    best, where = s.unpack(
        s.emit(ops.REDUCE, x, positions, *initial, attrs=at.Dimensions((axis,)), called=[function])
    )
    if s.chance(0.7):
        return where
    return [s.emit(ops.ADD, best, s.full(best.array, 0)), where]  # Either zero may be the best.


def window_axis(s, length, most):
    size = min(s.rng.choice([1, 2, 2, 3, 3, 5, s.size(most)]), most, length + 2)
    low, high = (max(s.rng.choice([0, 0, size // 2, size // 2, 1, 3, -1]), -(length // 2)) for _ in range(2))
    stride, *dilations = s.rng.choice([1, 1, 1, 2, 2, 3]), *(s.rng.choice([1] * 7 + [2, 3]) for _ in range(2))
    return at.WindowAxis(size, stride, low, high, *dilations)


def _some_window(s, dims):
    axes = s.rng.sample(range(len(dims)), min(len(dims), s.rng.choice([1, 2, 2, 3])))
    most = 40 if len(axes) == 1 else 4
    return tuple(window_axis(s, n, most) if axis in axes else at.WindowAxis(1) for axis, n in enumerate(dims))


def reduce_window(s, x):
    window = _some_window(s, x.array.dims)
    return _reduction(s, ops.REDUCE_WINDOW, x, at.Window(window), math.prod(axis.size for axis in window))


def cumulate(s, x):
    if not (dims := x.array.dims) or 0 in dims:
        return None
    axis, window = s.rng.randrange(len(dims)), [at.WindowAxis(1)] * len(dims)
    window[axis] = at.WindowAxis(dims[axis], 1, *s.shuffled([dims[axis] - 1, 0]))
    is_long = dims[axis] * math.prod(dims) > 3e7  # Unless it is a plain scan, the work is that product.
    return _reduction(s, ops.REDUCE_WINDOW, x, at.Window(tuple(window)), dims[axis], is_plain=is_long)


def select_and_scatter(s, x):
    dtype, scalar = x.array.dtype, Shape(x.array.dtype)
    if dtype not in (DType.F32, DType.F64, DType.S32, DType.F16):
        return None
    window = tuple(
        at.WindowAxis(axis.size, axis.stride, max(axis.pad_low, 0), max(axis.pad_high, 0))
        for axis in _some_window(s, x.array.dims)
    )
    source = s.like(x.array.with_dims(window_counts(x.array.dims, window)))
    terms = math.prod(axis.size for axis in window) + 1
    function, [op] = combiner(s, [x], terms)
    direction = s.rng.choice([at.Direction.GE, at.Direction.GE, at.Direction.LE, at.Direction.GT])
    chooser = s.function([scalar] * 2, lambda b, p, q: b.compare(p, direction, q))
    operands = x, summable(s, source, op, terms), _identity(s, op, dtype)
    return s.emit(ops.SELECT_AND_SCATTER, *operands, attrs=at.Window(window), called=[chooser, function])


def sort(s, x):
    """By one key or several. NaN has a place in the order, by its bits or by being replaced as JAX does."""
    if not x.array.dims or x.array.dtype.is_complex or x.array.element_count > 70_000:
        return None
    axis = s.rng.randrange(x.array.rank)
    others = [s.like(x.array.with_dtype(s.some_dtype())) for _ in range(s.rng.choice([0, 0, 0, 1, 2]))]
    positions = [s.iota(x.array.with_dtype(DType.S32), axis) for _ in range(s.chance(0.4))]
    arrays = [x, *others, *positions]
    key_count = 2 if others and not others[0].array.dtype.is_complex and s.chance(0.5) else 1
    is_like_jax, direction = s.chance(0.5), s.rng.choice([at.Direction.LT, at.Direction.LT, at.Direction.GT])
    arrays[:key_count] = map(s.with_known_bits, arrays[:key_count])

    is_scrambled = s.chance(0.3)

    def test(b, p, direction, q):
        is_float = p.array.dtype.is_float
        if is_scrambled and p.array.dtype.is_integer:
            p, q = (b.emit(ops.MULTIPLY, y, y) for y in (p, q))
        if is_float and is_like_jax and p.array.dtype.bits >= 16:
            zero, nan = b.full(p.array, 0), b.full(p.array, math.nan)
            p, q = (
                b.select(
                    b.compare(y, at.Direction.NE, y),
                    nan,
                    b.select(b.compare(y, at.Direction.EQ, zero), zero, y),
                )
                for y in (p, q)
            )
        return b.emit(ops.COMPARE, p, q, attrs=at.Comparison(direction, total_order=is_float))

    def precedes(b, *scalars):
        first = test(b, scalars[0], direction, scalars[1])
        if key_count == 1:
            return first
        is_tie = test(b, scalars[0], at.Direction.EQ, scalars[1])
        return b.emit(
            ops.OR, first, b.emit(ops.AND, is_tie, test(b, scalars[2], at.Direction.LT, scalars[3]))
        )

    comparator = s.function([Shape(y.array.dtype) for y in arrays for _ in range(2)], precedes)
    results = s.unpack(s.emit(ops.SORT, *arrays, attrs=at.Sort((axis,), is_stable=True), called=[comparator]))
    return s.rng.sample(results, s.rng.randint(1, len(results)))


def top_k(s, x):
    if not x.array.dims or x.array.dtype.is_complex:
        return None
    attrs = at.TopK(min(x.array.dims[-1], s.size(x.array.dims[-1])), s.chance(0.7))
    return s.rng.sample(s.unpack(s.emit(ops.TOPK, s.with_known_bits(x), attrs=attrs)), s.rng.randint(1, 2))


MOVES = {
    reduce: 6,
    normalize: 4,
    argmax: 2,
    first_best: 1,
    total: 0.5,
    reduce_window: 2,
    cumulate: 1,
    select_and_scatter: 0.6,
    sort: 1,
    top_k: 0.5,
}
