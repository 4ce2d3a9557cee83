"""One computation being grown at random, and the facts that keep its results the same in any order of work.

HLO leaves open the order of a sum and the bits of a computed NaN. So a scope knows which values are small
whole numbers, whose sums are exact, and which hold no computed NaN; `whole` and `with_known_bits` make any
value so.
"""

import math
import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Computation
from fusel.hlo.ops.numerics import convert, from_bits, native
from fusel.hlo.shape import Shape

INDEX = Shape(DType.S32)
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
WITHOUT_NAN = (DType.F4E2M1FN, DType.F6E2M3FN, DType.F6E3M2FN)
_COMMON = [DType.F32] * 9 + [DType.S32] * 3 + [DType.F64] * 2 + [DType.PRED, DType.BF16, DType.U8, DType.S64]
_ALL = [dtype for dtype in DType if dtype is not DType.TOKEN] + [DType.C64, DType.F16, DType.S8, DType.U32]
_ROUND_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096, 32768, 65536)
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-40, 1e-310, 3e38, 2.0**31, -(2.0**63))

# For each operation that only passes elements on, the operands that they come from.
_SOURCES = {
    **dict.fromkeys((ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE, ops.COPY), slice(1)),
    **dict.fromkeys((ops.DYNAMIC_SLICE, ops.GATHER, ops.OPT_BARRIER), slice(1)),
    **dict.fromkeys((ops.PAD, ops.DYNAMIC_UPDATE_SLICE), slice(2)),
    ops.CONCATENATE: slice(None),
    ops.SELECT: slice(1, None),
}
_BOUNDS = {
    **dict.fromkeys((ops.MAXIMUM, ops.MINIMUM, ops.CLAMP, ops.NEGATE, ops.CONVERT, ops.REAL, ops.IMAG), max),
    **dict.fromkeys((ops.ADD, ops.SUBTRACT, ops.COMPLEX), sum),
    ops.MULTIPLY: lambda bounds: math.prod(max(bound, 1) for bound in bounds),
}


def whole_limit(dtype):
    """Up to this size, the type holds every whole number of either sign."""
    if dtype.is_unsigned or dtype is DType.F8E8M0FNU:
        return -1
    if dtype is DType.PRED or dtype.is_signed:
        return 1 if dtype is DType.PRED else integer_limits(dtype)[1]
    info = ml_dtypes.finfo(dtype.numpy)
    return min(2 ** (info.nmant + 1), int(info.max))


@dataclass
class Draft:
    """What the scopes of one program share."""

    rng: random.Random
    most_elements: int
    moves: dict = field(default_factory=dict)  # Each with its weight.
    arguments: list = field(default_factory=list)
    bounds: dict = field(default_factory=dict)  # Of values that are whole numbers; for complex, |re| + |im|.
    known_bits: set = field(default_factory=set)
    returned: list = field(default_factory=list)  # Values of the entry that are results, used or not.
    chains: int = 0  # Of host callbacks.


class Scope(Builder):
    def __init__(self, draft, name, depth=0):
        super().__init__(Computation(name))
        self.draft, self.rng, self.depth = draft, draft.rng, depth
        self.values = []
        self.counter = None  # Of the loop whose body this is.

    def inner(self, name):
        return Scope(self.draft, name, self.depth + 1)

    def finish(self, root):
        self.computation.root = root
        return self.computation

    def function(self, shapes, body):
        """The computation whose root is `body(scope, *parameters)`."""
        inner = self.inner("function")
        return inner.finish(body(inner, *(inner.parameter(n, shape) for n, shape in enumerate(shapes))))

    # Facts.

    def emit(self, op, *operands, **options):
        x = super().emit(op, *operands, **options)
        if op in _SOURCES and isinstance(x.shape, Shape):
            sources = operands[_SOURCES[op]]
            self.note(x, max(map(self.bound, sources)))
            if self.draft.known_bits.issuperset(sources):
                self.draft.known_bits.add(x)
        elif op in _BOUNDS:
            self.note(x, _BOUNDS[op](list(map(self.bound, operands))))
        elif op is ops.IOTA:
            self.note(x, x.array.dims[x.attrs.iota_dimension])
        elif op is ops.CONSTANT:
            self._note_value(x, x.attrs.value)
        return x

    def _note_value(self, x, value):
        self.draft.known_bits.add(x)
        numbers = native(value)
        parts = [part.astype(np.float64) for part in (numbers.real, numbers.imag)]
        if all((part == np.rint(part)).all() for part in parts):
            self.note(x, float(sum(map(np.abs, parts)).max(initial=0)))

    def note(self, x, bound):
        if bound <= whole_limit(x.array.dtype):
            self.draft.bounds[x] = bound
        return x

    def bound(self, x):
        return 1 if x.array.dtype is DType.PRED else self.draft.bounds.get(x, math.inf)

    def whole(self, x, bound):
        """`x` if it is whole numbers no larger than `bound`, and otherwise such numbers made from it."""
        if self.bound(x) <= bound:
            return x
        shape, reach = x.array, int(min(bound, 7, whole_limit(x.array.dtype)))
        integers = self.convert(x, DType.S32)
        folded = self.emit(ops.REMAINDER, integers, self.full(integers.array, reach + 1))
        return self.note(self.convert(folded, shape.dtype), reach)

    def with_known_bits(self, x):
        """`x`, with any computed NaN replaced."""
        if not x.array.dtype.is_float or x in self.draft.known_bits or self.bound(x) < math.inf:
            return x
        return self.select(self.compare(x, at.Direction.NE, x), self.splat(x.array), x)

    def cast(self, x, dtype):
        """A type without NaN gets a zero of the NaN's sign, which has to be known."""
        if dtype in WITHOUT_NAN and x.array.dtype is not dtype:
            x = self.with_known_bits(self.convert(x, x.array.dtype.real))
        return self.convert(x, dtype)

    # Choices.

    def chance(self, probability):
        return self.rng.random() < probability

    def some_axes(self, rank, probability=0.5):
        return [axis for axis in range(rank) if self.chance(probability)]

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def some_dtype(self):
        return self.rng.choice(_COMMON if self.chance(0.7) else _ALL)

    def size(self, most):
        """From 1 to `most`, on a logarithmic scale, and often at or next to a round number."""
        size = int(math.exp(self.rng.uniform(0, math.log(max(most, 1) + 1))))
        if self.chance(0.4):
            size = min(_ROUND_SIZES, key=lambda each: abs(each - size)) + self.rng.choice([-1, 0, 0, 1])
        return max(1, min(size, most))

    def some_dims(self, rank=None, count=None):
        rank = self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5]) if rank is None else rank
        room, dims = count or max(1, int(self.draft.most_elements * self.rng.uniform(0.15, 0.7))), []
        if rank > 1 and self.chance(0.25):  # Only axes of one size can be mistaken for each other.
            dims = [max(1, int(room ** (1 / self.rng.uniform(2, rank))))] * 2
            room //= dims[0] ** 2
        for remaining in range(rank - len(dims), 0, -1):
            dims.append(self.size(int(room ** min(1, 1.6 / remaining))) if remaining > 1 else room)
            room //= dims[-1]
        return tuple(0 if self.chance(0.01) else size for size in self.shuffled(dims))

    def array(self, shape, is_small):
        """Random elements: small whole numbers, or else any, the awkward ones among them."""
        dtype, dims, source = shape.dtype, shape.dims, np.random.default_rng(self.rng.getrandbits(32))
        if dtype.is_complex:
            value = np.empty(dims, dtype.numpy)
            value.real, value.imag = (self.array(shape.with_dtype(dtype.real), is_small) for _ in range(2))
            return value
        if dtype is DType.PRED:
            return np.asarray(source.random(dims) < self.rng.choice([0.5, 0.5, 0.02, 0.98]))
        if is_small:
            low = 0 if dtype.is_unsigned else 1 if dtype is DType.F8E8M0FNU else -3
            return convert(source.integers(low, 4, dims, np.int8), dtype)
        if dtype.is_integer:
            value = from_bits(source.integers(0, 2**64, dims, np.uint64), dtype)
            special = np.array([*integer_limits(dtype), 0, 1], native(value).dtype)
        else:
            value = convert(source.standard_normal(dims) * self.rng.choice([1, 1, 10, 1000]), dtype)
            special = np.array(_SPECIAL)
        is_special = source.random(dims) < self.rng.choice([0, 0.001, 0.05, 0.3])
        value = np.array(value)
        value[is_special] = convert(source.choice(special, np.count_nonzero(is_special)), dtype)
        return value

    # Operands.

    def given(self, value):
        """A new parameter of the entry, or a constant in any other computation."""
        if self.depth:
            return self.constant(value)
        x = self.parameter(len(self.draft.arguments), Shape(DType.of(value.dtype), value.shape))
        self.draft.arguments.append(value)
        self._note_value(x, value)
        return x

    def fresh(self, shape, is_small=False):
        return self.given(self.array(shape, is_small or self.chance(0.6)))

    def splat(self, shape):
        dtype = shape.dtype
        choices = [0, 1, 1, 2, -1, 3, 4, 7, 8, 31, 100]
        if dtype.is_float and self.chance(0.3):
            choices = _SPECIAL
        return self.broadcast(self.constant(convert(self.rng.choice(choices), dtype)), shape.dims)

    def like(self, shape):
        """Some value of this shape, if possible one that has other uses."""
        same = [x for x in self.values if x.array.dims == shape.dims]
        if same and self.chance(0.55):
            return self.cast(self.rng.choice([x for x in same if x.shape == shape] or same), shape.dtype)
        choice = self.rng.random()
        if choice < 0.2:
            return self.splat(shape)
        if choice < 0.27 and shape.dims:
            if shape.dtype is DType.PRED or self.chance(0.5):
                return self.convert(self.progression(shape.with_dtype(self.index_dtype())), shape.dtype)
            return self.iota(shape, self.rng.randrange(shape.rank))
        if choice < 0.45 and shape.dims:
            axes = sorted(self.rng.sample(range(shape.rank), self.rng.randrange(shape.rank)))
            part = self.like(shape.with_dims(tuple(shape.dims[axis] for axis in axes)))
            return self.broadcast(part, shape.dims, axes)
        if self.values and (choice < 0.52 or (self.depth and shape.element_count > 40)):
            return self.fit(self.rng.choice(self.values), shape)
        return self.fresh(shape)

    def fit(self, x, shape):
        """The elements of `x`, cut or repeated to fill `shape`."""
        have, need = x.array.element_count, shape.element_count
        if not have:
            return self.splat(shape)
        if x.array.rank == shape.rank and all(map(int.__ge__, x.array.dims, shape.dims)):
            starts = [self.rng.randint(0, n - size) for n, size in zip(x.array.dims, shape.dims, strict=True)]
            return self.cast(self.slice(x, starts, list(map(int.__add__, starts, shape.dims))), shape.dtype)
        copies = -(-need // have)
        flat = self.reshape(self.broadcast(self.reshape(x, [have]), [copies, have], [1]), [copies * have])
        return self.cast(self.reshape(self.slice_axis(flat, 0, 0, need), shape.dims), shape.dtype)

    def indices(self, dims, limit, dtype=None):
        """Positions up to about `limit`, of which some are out of range. Some wrap around, as JAX's do."""
        shape = Shape(dtype or self.index_dtype(), tuple(dims))
        x = self._positions(shape, limit)
        if self.chance(0.8):
            return x
        wrapped = self._with(ops.ADD, x, limit)
        return self.select(self.compare(x, at.Direction.LT, self.full(shape, 0)), wrapped, x)

    def _positions(self, shape, limit):
        choice = self.rng.random()
        if choice < (0.2 if shape.dims else 0.7 * (self.counter is not None)):
            return self.progression(shape)
        if choice < 0.4 or (self.depth and shape.element_count > 40):
            op = self.rng.choice([ops.REMAINDER, ops.AND, ops.MINIMUM, ops.ADD])
            return self._with(op, self.like(shape), limit)
        source = np.random.default_rng(self.rng.getrandbits(32))
        value = np.array(convert(source.integers(-1, limit + 2, shape.dims), shape.dtype))
        value[source.random(shape.dims) < 0.03] = self.rng.choice(integer_limits(shape.dtype))
        return self.constant(value) if choice < 0.52 and value.size < 40 else self.given(value)

    def progression(self, shape):
        """Integer arithmetic on iotas and the loop's counter, which the compiler can see through."""
        terms = [self.iota(shape, axis) for axis in range(shape.rank)]
        if self.counter is not None:
            terms.append(self.broadcast(self.convert(self.counter, shape.dtype), shape.dims))
        x = self.rng.choice(terms)
        for _ in range(self.rng.choice([0, 1, 1, 2, 3])):
            op = self.rng.choice([ops.ADD, ops.SUBTRACT, ops.MULTIPLY] * 3 + [ops.DIVIDE, ops.REMAINDER])
            number = self.full(
                shape, convert(self.rng.choice([1, 1, 2, 3, 7, -1, -4, 100, 2**30]), shape.dtype)
            )
            operands = [x, self.rng.choice([number, number, self.rng.choice(terms)])]
            x = self.emit(op, *operands[:: 1 if self.chance(0.8) else -1])
        return x

    def _with(self, op, x, number):
        return self.emit(op, x, self.full(x.array, convert(number, x.array.dtype)))

    def index_dtype(self):
        return DType.S32 if self.chance(0.75) else self.rng.choice(INTEGERS)

    # Growth.

    def grow(self, steps):
        """Apply `steps` moves, mostly to the latest value. A move may decline with None."""
        moves, move = self.draft.moves, None
        for _ in range(steps):
            for attempt in range(6):
                x = self.values[-1] if self.chance(0.7) else self.rng.choice(self.values)
                if move is None or attempt or self.chance(0.88):  # Many rewrites need two of a kind.
                    [move] = self.rng.choices(list(moves), list(moves.values()))
                made = move(self, x)
                made = [
                    y for y in (made if isinstance(made, list) else [made]) if y and self.has_room(y.array)
                ]
                if made:
                    self.values += made
                    break

    def has_room(self, shape):
        return math.prod(max(size, 1) for size in shape.dims) <= self.draft.most_elements and shape.rank <= 6
