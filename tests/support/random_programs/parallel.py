"""Moves whose work threads can share, and near misses: ensembles, maps, branches and long scatters."""

from support.random_programs import control, elementwise, movement, products, reductions
from support.random_programs.scope import INDEX

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape

_DEEPEST = 2
_TRUTH = Shape(DType.PRED)


def _scope(s, state, counter=None):
    inner = s.inner("body")
    given = inner.unpack(inner.parameter(0, state.shape))
    inner.counter = None if counter is None else given[counter]
    return inner, given


def _counted(s, trips, state, advance):
    """`advance(scope, position, *state)` gives the next state, where `position` counts from 0."""
    first = s.rng.choice([0, 0, 0, 3])
    initial = s.pack([s.full(INDEX, first), *state])
    body, (counter, *olds) = _scope(s, initial, counter=0)
    news = advance(body, body.emit(ops.SUBTRACT, counter, body.full(INDEX, first)), *olds)
    body.finish(body.pack([body.emit(ops.ADD, counter, body.full(INDEX, 1)), *news]))
    test, (counter, *_) = _scope(s, initial)
    test.finish(test.compare(counter, at.Direction.LT, test.full(INDEX, first + trips)))
    return s.unpack(s.emit(ops.WHILE, initial, called=[test.computation, body.computation]))


def _corner(s, x, position):
    return [position, *[s.full(INDEX, 0)] * (x.array.rank - 1)]


def _row(s, x, position):
    sizes = at.DynamicSlice((1, *x.array.dims[1:]))
    return s.reshape(s.emit(ops.DYNAMIC_SLICE, x, *_corner(s, x, position), attrs=sizes), x.array.dims[1:])


def _with_row(s, x, position, row):
    return s.emit(ops.DYNAMIC_UPDATE_SLICE, x, s.reshape(row, (1, *row.array.dims)), *_corner(s, x, position))


def _rows(s, count, x):
    return s.like(x.array.with_dims((count, *x.array.dims)))


def _changed(s, old, axis, others=()):
    """`old` combined with what some moves make of it. An axis of the right size goes back to `axis`."""
    s.values = [*others, old]
    s.grow(s.rng.choice([0, 1, 1, 2, 3]))
    y, dims = s.values[-1], old.array.dims
    if axis is None or y.array.dims == dims or dims[axis] not in y.array.dims or 0 in y.array.dims:
        return elementwise.combine(s, old, s.fit(y, old.array))
    found = y.array.dims.index(dims[axis])
    y = s.reshape(
        s.transpose(y, [found, *(n for n in range(y.array.rank) if n != found)]), _as_rows(y, found)
    )
    width = _as_rows(old, axis)[1]
    copies = -(-width // y.array.dims[1])
    y = s.broadcast(y, (dims[axis], copies, y.array.dims[1]), [0, 2])
    y = s.slice_axis(s.reshape(y, _as_rows(y, 0)), 1, 0, width)
    y = s.reshape(y, (dims[axis], *dims[:axis], *dims[axis + 1 :]))
    y = s.transpose(y, [*range(1, axis + 1), 0, *range(axis + 1, len(dims))])
    return elementwise.combine(s, old, s.cast(y, old.array.dtype))


def _as_rows(x, axis):
    return x.array.dims[axis], x.array.element_count // x.array.dims[axis]


def _batch_axis(s, x):
    axes = [axis for axis, size in enumerate(x.array.dims) if size > 1]
    return s.rng.choice(axes) if axes and s.depth < _DEEPEST and x.array.element_count else None


def ensemble(s, x):
    """A scan with a carry, inputs and outputs that hold a batch, and a number that all members share."""
    if (axis := _batch_axis(s, x)) is None:
        return None
    trips = s.rng.choice([9, 10])

    def advance(body, position, carry, shared, inputs, outputs):
        new = _changed(body, carry, axis, [_row(body, inputs, position)])
        if body.chance(0.5):
            new = elementwise.combine(body, new, _row(body, inputs, position))
        if body.chance(0.3):
            new = elementwise.combine(body, new, body.broadcast(shared, new.array.dims))
        row = body.rng.choice([new, carry])
        return [new, elementwise.binary(body, shared), inputs, _with_row(body, outputs, position, row)]

    state = [x, s.like(x.array.with_dims(())), _rows(s, trips, x), _rows(s, trips + s.chance(0.3), x)]
    _, carry, shared, _, outputs = _counted(s, trips, state, advance)
    return s.rng.sample([carry, shared, outputs, _row(s, outputs, s.indices((), trips, DType.S32))], 3)


def _limits(s, shape):
    return s.emit(ops.AND, s.like(shape), s.full(shape, 3))


def uneven(s, x):
    """A loop that goes on while any member has trips left. At times the others go on changing."""
    if (axis := _batch_axis(s, x)) is None:
        return None
    counts, is_negated = INDEX.with_dims((x.array.dims[axis],)), s.chance(0.3)
    initial = s.pack([s.full(INDEX, 0), s.full(counts, 0), _limits(s, counts), x])

    def flags(inner, made, limits):
        return inner.compare(made, at.Direction.GE if is_negated else at.Direction.LT, limits)

    body, (total, made, limits, old) = _scope(s, initial)

    def held(new, old, axis):
        mask = body.broadcast(flags(body, made, limits), old.array.dims, [axis])
        return body.select(mask, *[new, old][:: -1 if is_negated else 1]) if body.chance(0.9) else new

    news = held(body.emit(ops.ADD, made, body.full(counts, 1)), made, 0), limits
    news += (held(_changed(body, old, axis), old, axis),)
    body.finish(body.pack([body.emit(ops.ADD, total, body.full(INDEX, 1)), *news]))
    test, (total, made, limits, _) = _scope(s, initial)
    vote = test.reduce(
        flags(test, made, limits), test.full(_TRUTH, is_negated), [0], ops.AND if is_negated else ops.OR
    )
    goes_on = test.emit(ops.NOT, vote) if is_negated else vote
    if s.chance(0.3):
        goes_on = test.emit(ops.AND, goes_on, test.compare(total, at.Direction.LT, test.full(INDEX, 2)))
    total, made, _, last = s.unpack(
        s.emit(ops.WHILE, initial, called=[test.finish(goes_on), body.computation])
    )
    return [*[total] * s.chance(0.15), *[made] * s.chance(0.5), last]


def until(s, x):
    """A loop whose trips depend on the data."""
    if s.depth > _DEEPEST or not x.array.element_count:
        return None
    limit = s.emit(ops.AND, s.fit(s.whole(x, 7), INDEX), s.full(INDEX, 3))
    initial = s.pack([s.full(INDEX, 0), limit, x])
    body, (made, limit, old) = _scope(s, initial, counter=0)
    body.finish(body.pack([body.emit(ops.ADD, made, body.full(INDEX, 1)), limit, _changed(body, old, None)]))
    test, (made, limit, _) = _scope(s, initial)
    test.finish(test.compare(made, s.rng.choice([at.Direction.LT, at.Direction.NE]), limit))
    return s.unpack(s.emit(ops.WHILE, initial, called=[test.computation, body.computation]))[::2]


def mapped(s, x):
    """Each trip writes a row. At times two trips write the same one, or read each other's."""
    if s.depth or x.array.rank > 3:
        return None
    trips = s.rng.choice([9, 16, 17, 35])
    is_scalar = s.chance(0.5) or x.array.element_count > 300
    x = s.fit(x, x.array.with_dims(s.rng.choice([(), (), (2,), (2, 3)]))) if is_scalar else x

    def place(body, position):
        factor, offset = body.rng.choice([(1, 0)] * 8 + [(-1, trips - 1)] * 3 + [(1, 1), (2, 0), (-1, trips)])
        scaled = body.emit(ops.MULTIPLY, position, body.full(INDEX, factor))
        return body.emit(ops.ADD, scaled, body.full(INDEX, offset))

    def advance(body, position, shared, inputs, outputs):
        others = [shared, *[_row(body, outputs, place(body, position))] * body.chance(0.3)]
        row = _changed(body, _row(body, inputs, place(body, position)), None, others)
        return [shared, inputs, _with_row(body, outputs, place(body, position), row)]

    state = [x, _rows(s, trips, x), _rows(s, s.rng.choice([trips, trips, trips + 1, 2 * trips]), x)]
    counter, _, _, outputs = _counted(s, trips, state, advance)
    return [*[counter] * s.chance(0.2), _row(s, outputs, s.indices((), trips, DType.S32)), outputs]


def branches(s, x):
    """Several lines of work from one value, which may meet again."""
    ends, before = [], s.values
    for _ in range(s.rng.randint(2, 4) if s.depth < _DEEPEST else 0):
        s.values = [s.rng.choice([x, s.like(x.shape)])]
        made = s.rng.choice([control.loop, until, elementwise.binary, reductions.normalize])(s, s.values[0])
        ends += made if isinstance(made, list) else [made] * bool(made)
    s.values = before
    return ends + [elementwise.combine(s, x, s.fit(y, x.array)) for y in ends if s.chance(0.3)]


def long_scatter(s, x):
    if s.depth or x.array.dtype.is_complex or not x.array.element_count:
        return None
    rows, width, length = s.rng.randint(1, 5), s.rng.choice([(), (), (3,)]), s.rng.randint(100, 700)
    target = s.fit(x, x.array.with_dims((rows, *width)))
    function, [op] = reductions.combiner(s, [target], length + 2)
    updates = s.like(x.array.with_dims((length, *width)))
    target, updates = (reductions.summable(s, y, op, length + 2) for y in (target, updates))
    attrs = at.Scatter((1,) * len(width), (0,), (0,), 1)
    indices = s.indices(s.rng.choice([(length,), (length, 1)]), rows)
    return s.emit(ops.SCATTER, target, indices, updates, attrs=attrs, called=[function])


MOVES = (
    {
        move: weight / 2
        for move, weight in (elementwise.MOVES | movement.MOVES | reductions.MOVES | products.MOVES).items()
    }
    | {ensemble: 12, uneven: 8, mapped: 12, until: 4, branches: 5, long_scatter: 3}
    | {control.loop: 2, control.conditional: 3}
)
