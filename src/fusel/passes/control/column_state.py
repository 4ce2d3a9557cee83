"""Stores a loop's array with its last axis first, if each trip reads or writes a column of it.

Krylov solvers build their bases that way. A column has one element in each cache line, and a row fills
vectors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fusel.analysis.trip_count import elements_at, is_transparent, trip_count
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.products import factors_of
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims, TupleShape
from fusel.passes.rewrite import rule

Item = TypeVar("Item")
_FEWEST_BYTES = 16 << 10  # A smaller array stays in the nearest cache, where strides cost little.
_SHORTEST_COLUMN = 64
_LONG_COLUMN = (
    512  # A product is quickest along a side that is clearly the longer, unless both are this long.
)
_TRANSPOSED_PER_STRIDED = 4  # Elements that can be moved, at both ends of the loop, for one that is spared.


@rule(ops.WHILE)
def store_columns_as_rows(b: Builder, loop: Instruction) -> Instruction | None:
    """while { x[..., i] } -> t = transpose(x); while { t[i] }, and likewise for updates"""
    if not is_transparent(loop):
        return None
    initial = list(loop.operands[0].operands)
    large = [k for k, x in enumerate(initial) if x.array.rank > 1 and x.array.byte_size >= _FEWEST_BYTES]
    chosen = {k: uses for k in large if (uses := _Uses()).follow(loop, k) and uses.pay(loop, initial[k])}
    if not chosen:
        return None
    for k, uses in chosen.items():
        uses.turn()
        initial[k] = _last_axis_first(b, initial[k])
    last = b.unpack(b.emit(ops.WHILE, b.pack(initial), called=loop.called))
    return b.pack([_first_axis_last(b, x) if k in chosen else x for k, x in enumerate(last)])


class _Uses:
    """All that happens to one element of a loop's state, also in the loops inside it."""

    def __init__(self) -> None:
        self.versions: list[Instruction] = []  # Of the whole array.
        self.slices: list[tuple[Computation, Instruction]] = []  # And updates.
        self.factors: list[tuple[Instruction, int]] = []  # Dots, and which of their operands it is.
        self.tuples: list[tuple[Instruction, int]] = []  # And where they hold it.

    def follow(self, loop: Instruction, k: int) -> bool:
        """Whether the array is only sliced, updated, multiplied and passed on."""
        condition, body = loop.called
        if not is_transparent(loop) or _elements(condition.parameters[0], k) != []:
            return False
        if (pending := _elements(body.parameters[0], k)) is None:
            return False
        self.tuples += [(x, k) for x in (*condition.parameters, *body.parameters, body.root)]
        while pending:
            self.versions.append(x := pending.pop())
            for user in x.users:
                places = [n for n, operand in enumerate(user.operands) if operand is x]
                if (made := self._note(body, user, places, k)) is None:
                    return False
                pending += made
        return body.root.operands[k] in self.versions

    def _note(
        self, body: Computation, user: Instruction, places: list[int], k: int
    ) -> list[Instruction] | None:
        """The further versions that a user makes, or None if it needs the array as it lies."""
        if user.control_predecessors or user.control_successors:
            return None
        if user is body.root:
            return [] if places == [k] else None
        if user.op in (ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE) and places == [0]:
            self.slices.append((body, user))
            return [user] if user.op is ops.DYNAMIC_UPDATE_SLICE else []
        if user.op is ops.DOT:
            self.factors += [(user, side) for side in places]
            factors = [factors_of(user)[side] for side in places]
            keeps_order = all(len(f.free) < 2 or f.value.array.rank - 1 not in f.free for f in factors)
            return [] if keeps_order else None
        if user.op is ops.TUPLE and len(places) == len(user.users) == 1:
            (inner,), (place,) = user.users, places
            if inner.op is ops.WHILE and self.follow(inner, place):
                self.tuples += [(user, place), (inner, place)]
                return _elements(inner, place)
        return None

    def pay(self, loop: Instruction, array: Instruction) -> bool:
        parts = [(x if x.op is ops.DYNAMIC_SLICE else x.operands[1]).array for _, x in self.slices]
        long = [part for part in parts if part.element_count >= _SHORTEST_COLUMN]
        if not long or array.array.dims[-1] == 1 or any(part.dims[-1] > 1 for part in long):
            return False
        if self.factors:  # Beside a product on every trip, two transposes in all are little.
            return max(part.element_count for part in long) >= min(2 * array.array.dims[-1], _LONG_COLUMN)
        spared = (trip_count(loop) or 0) * sum(part.element_count for part in long)
        return spared * _TRANSPOSED_PER_STRIDED >= array.array.element_count

    def turn(self) -> None:
        shape = self.versions[0].array
        turned = shape.with_dims(_rotated(shape.dims))
        for x in self.versions:
            x.shape = turned
        for x, k in self.tuples:
            assert isinstance(x.shape, TupleShape)
            x.shape = TupleShape((*x.shape.elements[:k], turned, *x.shape.elements[k + 1 :]))
        for dot, side in self.factors:
            fields = [f"{('lhs', 'rhs')[side]}_{kind}_dims" for kind in ("contracting", "batch")]
            moved = {name: _moved(getattr(dot.attrs, name), shape.rank) for name in fields}
            dot.attrs = replace(dot.attrs, **moved)
        for body, x in self.slices:
            b, array, starts = Builder(body, x.metadata), x.operands[0], _rotated(x.operands[-shape.rank :])
            if x.op is ops.DYNAMIC_UPDATE_SLICE:
                x.set_operands([array, _last_axis_first(b, x.operands[1]), *starts])
            else:
                row = b.emit(x.op, array, *starts, attrs=at.DynamicSlice(_rotated(x.array.dims)))
                body.replace_uses(x, _first_axis_last(b, row))
                body.remove(x)


def _elements(whole: Instruction, k: int) -> list[Instruction] | None:
    """None if the tuple is also used whole."""
    if any(user.op is not ops.GET_TUPLE_ELEMENT for user in whole.users):
        return None
    return elements_at(whole, k)


def _rotated(items: Sequence[Item]) -> tuple[Item, ...]:
    return (items[-1], *items[:-1])


def _moved(axes: Dims, rank: int) -> Dims:
    return tuple((axis + 1) % rank for axis in axes)


def _last_axis_first(b: Builder, x: Instruction) -> Instruction:
    dims = x.array.dims
    if x.op is ops.PAD:  # As a first column among zeros is written.
        padding = at.Padding(*map(_rotated, (x.attrs.low, x.attrs.high, x.attrs.interior)))
        return b.emit(ops.PAD, _last_axis_first(b, x.operands[0]), x.operands[1], attrs=padding)
    return b.reshape(x, _rotated(dims)) if dims[-1] == 1 else b.transpose(x, _rotated(range(len(dims))))


def _first_axis_last(b: Builder, x: Instruction) -> Instruction:
    dims = x.array.dims
    return (
        b.reshape(x, (*dims[1:], 1))
        if dims[0] == 1
        else b.transpose(x, _moved(tuple(range(len(dims))), len(dims)))
    )
