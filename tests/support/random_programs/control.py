"""Moves that nest programs: loops, conditionals, calls and scans. Results often alias operands."""

import math

import numpy as np
from support.random_programs import effects, elementwise, movement, products, reductions
from support.random_programs.scope import INDEX

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.passes.flatten import leaves

_DEEPEST = 3


def _state(s, x):
    """Values to hand over: some have one shape, and some are the same value."""
    others = (
        s.rng.choice([x, s.rng.choice(s.values), None, None]) for _ in range(s.rng.choice([0, 1, 1, 2, 3]))
    )
    return s.shuffled([x, *(y or s.like(x.shape) for y in others)])


def _packed(s, values, is_nested):
    return s.pack([*values[:-2], s.pack(values[-2:])] if is_nested else values)


def _enter(s, shape, bounds):
    inner = s.inner("body")
    given = leaves(inner, inner.parameter(0, shape))
    inner.values = [inner.note(y, bound) for y, bound in zip(given, bounds, strict=True)]
    return inner, given


def column(s, x):
    """`x` with one column made from another, and at times from a product of all, as in a Krylov solver."""
    if x.array.rank < 2 or not x.array.element_count:
        return x
    *rows, count = dims = x.array.dims
    corner = [s.full(INDEX, 0)] * len(rows)
    read, written = (s.indices((), count, DType.S32) for _ in range(2))
    new = s.emit(ops.DYNAMIC_SLICE, x, *corner, read, attrs=at.DynamicSlice((*rows, 1)))
    new = elementwise.combine(s, new, s.like(new.shape))
    if x.array.dtype in (DType.S32, DType.S64) and s.chance(0.6):
        axis = s.rng.randrange(len(dims))
        vector, attrs = s.like(x.array.with_dims((dims[axis],))), at.Dot((axis,), (0,))
        new = s.fit(s.emit(ops.DOT, x, vector, attrs=attrs, shape=x.shape), new.array)
    return s.emit(ops.DYNAMIC_UPDATE_SLICE, x, new, *corner, written)


def _successor(s, old):
    """What takes the place of `old`: itself, another value of its shape, or it changed in place."""
    choice = s.rng.random()
    if column in s.draft.moves and s.chance(0.7):
        return column(s, old)
    if choice < 0.12:
        return old
    if choice < 0.35:
        return s.rng.choice([y for y in s.values if y.shape == old.shape] or [old])
    if choice < 0.5:
        return elementwise.combine(s, old, s.fit(s.values[-1], old.array))
    changes = [movement.update] * 3 + [
        movement.scatter,
        movement.stencil,
        movement.displaced,
        elementwise.binary,
    ]
    new = s.rng.choice(changes)(s, old)
    s.values.insert(s.rng.randrange(len(s.values) + 1), new)
    return new


def _successors(s, olds):
    s.values = s.shuffled(s.values)
    s.grow(s.rng.choice([0, 0, 1, 2, 3]))
    return [_successor(s, old) for old in olds]


def _counting(s):
    """The first value of a counter, its limit, its step, and how it is compared with the limit."""
    is_cheap = not s.depth and s.draft.most_elements <= 4000
    trips = s.rng.choice([0, 1, 2, 3, 4, *([9, 12, 17] if is_cheap else [9] * (not s.depth))])
    start, step = s.rng.choice([0, 0, 0, 1, -2, 5]), s.rng.choice([1, 1, 1, 2, -1])
    direction = s.rng.choice(["NE", *(["LT", "LT", "LT", "LE"] if step > 0 else ["GT", "GE"])])
    return start, start + step * trips, step, at.Direction[direction]


def loop(s, x):
    if s.depth >= _DEEPEST:
        return None
    start, end, step, direction = _counting(s)
    limit = s.given(np.array(end, np.int32)) if s.chance(0.3) else s.full(INDEX, end)
    counters = [s.full(INDEX, start), s.full(INDEX, s.rng.randint(-2, 3))]
    state, is_nested = [limit, *counters, *_state(s, x)], s.chance(0.15)
    initial = _packed(s, state, is_nested)
    # A bound that holds at the start is either kept by every trip, or forgotten.
    bounds = [max(s.bound(y), 3) if y.array.dtype.is_float and s.chance(0.4) else math.inf for y in state]

    body, (last, first, second, *olds) = _enter(s, initial.shape, bounds)
    body.counter, body.values = s.rng.choice([first, first, second]), list(olds)
    news = [body.whole(y, bound) for y, bound in zip(_successors(body, olds), bounds[3:], strict=True)]
    steps = zip((first, second), (step, s.rng.choice([step, 1, -3])), strict=True)
    counters = [body.emit(ops.ADD, *s.shuffled([y, body.full(INDEX, amount)])) for y, amount in steps]
    body.finish(_packed(body, [last, *counters, *news], is_nested))

    test, (last, first, _, *olds) = _enter(s, initial.shape, bounds)
    goes_on = test.compare(first, direction, last)
    if s.chance(0.15):
        flags = elementwise.compare(test, olds[0])
        anywhere = test.reduce(flags, test.full(Shape(DType.PRED), False), range(flags.array.rank), ops.OR)
        goes_on = test.emit(ops.AND, goes_on, anywhere)
    finals = leaves(s, s.emit(ops.WHILE, initial, called=[test.finish(goes_on), body.computation]))
    finals = [s.note(y, bound) for y, bound in zip(finals, bounds, strict=True)]
    return s.rng.sample(finals[:3], s.chance(0.2)) + s.rng.sample(
        finals[3:], s.rng.randint(1, len(finals) - 3)
    )


def conditional(s, x):
    if s.depth >= _DEEPEST:
        return None
    count, state, is_nested = s.rng.choice([1, 2, 2, 2, 2, 3]), _state(s, x), s.chance(0.15)
    index = s.like(Shape(DType.PRED)) if count == 2 and s.chance(0.7) else s.indices((), count - 1, DType.S32)
    is_bare = len(state) == 1 and s.chance(0.5)
    operands, branches = [], []
    for _ in range(count):
        given = [s.like(y.shape) if s.chance(0.15) else y for y in state]
        operands.append(given[0] if is_bare else _packed(s, given, is_nested))
        branch, olds = _enter(s, operands[-1].shape, map(s.bound, given))
        branch.values = list(olds)
        news = olds if s.chance(0.25) else _successors(branch, olds)
        branches.append(branch.finish(news[0] if is_bare else _packed(branch, news, is_nested)))
    results = leaves(s, s.emit(ops.CONDITIONAL, index, *operands, called=branches))
    return s.rng.sample(results, s.rng.randint(1, len(results)))


def call(s, x):
    """Twice at times, so that a computation has two callers."""
    if s.depth >= _DEEPEST:
        return None
    operand = s.pack(_state(s, x))
    callee, olds = _enter(s, operand.shape, [math.inf] * len(operand.operands))
    callee.finish(callee.pack(_successors(callee, olds)))
    for _ in range(s.rng.randint(1, 2)):
        operand = s.emit(ops.CALL, operand, called=[callee.computation])
    return s.unpack(operand)


def map_elements(s, x):
    def body(inner, p, q):
        inner.values = [p, q]
        return elementwise.select(inner, elementwise.combine(inner, p, q))

    function = s.function([Shape(x.array.dtype)] * 2, body)
    attrs = at.Dimensions(tuple(range(x.array.rank)))
    return s.emit(ops.MAP, x, s.like(x.shape), attrs=attrs, called=[function])


def scan(s, x):
    dims = x.array.dims
    axes = [axis for axis, size in enumerate(dims) if size <= 24]
    if not axes or s.depth:
        return None
    axis = s.rng.choice(axes)
    row = x.array.with_dims(dims[:axis] + dims[axis + 1 :])

    def body(inner, element, carry):
        inner.values = [element, carry]
        inner.grow(s.rng.randint(0, 3))
        following = elementwise.combine(inner, inner.fit(inner.values[-1], row), _successor(inner, carry))
        return inner.pack([s.rng.choice([following, carry, inner.like(row)]), following])

    attrs = at.Scan((axis,), 1, s.chance(0.3))
    return s.unpack(s.emit(ops.SCAN, x, s.like(row), attrs=attrs, called=[s.function([row, row], body)]))


def twins(s, x):
    """The same moves on values that differ in one size, which the compiler may give the same code."""
    dims = list(x.array.dims)
    if not dims:
        return None
    axis, first = s.rng.randrange(len(dims)), len(s.values)
    others = [{**dict(enumerate(dims)), axis: s.size(dims[axis])} for _ in range(s.rng.randint(1, 2))]
    values = s.shuffled([x, *(s.fit(x, x.array.with_dims(tuple(each.values()))) for each in others)])
    moves = s.rng.choices(list(_TWINNED), list(_TWINNED.values()), k=s.rng.randint(1, 3))
    seeds = [s.rng.getrandbits(32) for _ in moves]
    for value in values:
        for move, seed in zip(moves, seeds, strict=True):
            s.rng.seed(seed)
            made = move(s, value)
            value = made if made and not isinstance(made, list) and s.has_room(made.array) else value
        s.values.append(value)
    made, s.values[first:] = s.values[first:], []
    return made


_TWINNED = {
    products.dense: 8,
    products.dot: 2,
    products.convolution: 2,
    products.narrow: 1,
    elementwise.binary: 3,
}
_TWINNED |= {reductions.reduce: 3, reductions.normalize: 2, reductions.argmax: 1, movement.transpose: 2}
_TWINNED |= {movement.gather: 1, movement.stencil: 1, movement.scatter: 1}

MOVES = (
    elementwise.MOVES
    | movement.MOVES
    | reductions.MOVES
    | products.MOVES
    | effects.MOVES
    | {loop: 5, conditional: 3, call: 0.5, map_elements: 0.3, scan: 1.5, twins: 3}
)
