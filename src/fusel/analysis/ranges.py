"""Intervals that hold every element of an integer or pred array. They are sound, not tight.

An interval belongs to a value, so it outlives any rewrite that keeps the value.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusel.analysis.constants import number_of
from fusel.analysis.trip_count import (
    counter_step,
    is_invariant,
    is_transparent,
    loop_test,
    trip_count,
)
from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Shape


class Interval(NamedTuple):
    """Both ends are included."""

    low: int
    high: int


def is_integral(x: Instruction) -> bool:
    shape = x.shape
    return isinstance(shape, Shape) and (shape.dtype.is_integer or shape.dtype is DType.PRED)


class Ranges:
    """Computes intervals on demand, each once."""

    def __init__(self) -> None:
        self._known: dict[Instruction, Interval] = {}

    def __getitem__(self, x: Instruction) -> Interval:
        """The interval of a value that `is_integral`."""
        known = self._known
        if x not in known:
            for each in post_order([x], lambda y: [z for z in _sources(y) if z not in known]):
                self._record(each, self._derive(each))
        return known[x]

    def enter(self, caller: Instruction) -> None:
        """Learn what a loop or conditional passes to its computations. Nothing else may call those."""
        if caller.op is ops.CONDITIONAL:
            for branch, operand in zip(caller.called, caller.operands[1:], strict=True):
                for element in _integral_elements(branch) if operand.op is ops.TUPLE else ():
                    self._record(element, self[operand.operands[element.attrs.index]])
        elif is_transparent(caller):
            for element in _integral_elements(caller.called[1]):
                self._record(element, self._in_loop(caller, element.attrs.index))

    def _in_loop(self, loop: Instruction, index: int) -> Interval | None:
        first = self[loop.operands[0].operands[index]]
        if is_invariant(loop, index):
            return first
        if (step := counter_step(loop, index)) is None:
            return None
        if trips := trip_count(loop):
            travel = step * (trips - 1)
            return Interval(first.low + min(travel, 0), first.high + max(travel, 0))
        test = loop_test(loop)
        if test and (test.index, test.step, test.direction) == (index, 1, Direction.LT):
            return Interval(first.low, max(first.low, self[test.bound].high - 1))
        return None

    def _record(self, x: Instruction, interval: Interval | None) -> None:
        least, greatest = integer_limits(x.array.dtype)
        wraps = interval is None or interval.low < least or interval.high > greatest
        self._known[x] = Interval(least, greatest) if wraps or interval is None else interval

    def _derive(self, x: Instruction) -> Interval | None:
        op = x.op
        if 0 in x.array.dims:
            return None
        if op is ops.CONSTANT:
            values = x.attrs.value if x.attrs.splat is None else x.attrs.splat
            return Interval(int(values.min()), int(values.max()))
        if op is ops.IOTA:
            return Interval(0, x.array.dims[x.attrs.iota_dimension] - 1)
        if not (sources := [self._known[source] for source in _sources(x)]):
            return None
        if op is ops.COMPARE:
            return _compare(x.attrs.direction, *sources)
        if op is ops.SELECT:
            return _wrapped_index(x, sources[1]) or _hull(*sources)
        if op in _SHIFTS and not 0 <= sources[1].low <= sources[1].high < x.array.dtype.bits:
            return None
        return _ARITHMETIC.get(op, _hull)(*sources)


def _integral_elements(computation: Computation) -> list[Instruction]:
    users = computation.parameters[0].users
    return [user for user in users if user.op is ops.GET_TUPLE_ELEMENT and is_integral(user)]


def _sources(x: Instruction) -> tuple[Instruction, ...]:
    """The operands whose intervals decide that of `x`."""
    if x.op in _ARITHMETIC:
        return x.operands
    if x.op is ops.COMPARE or x.op is ops.CONVERT:
        return x.operands if is_integral(x.operands[0]) else ()
    return x.operands[_MOVED.get(x.op, slice(0))]


def _hull(*parts: Interval) -> Interval:
    lows, highs = zip(*parts, strict=True)
    return Interval(min(lows), max(highs))


def _compare(direction: Direction, x: Interval, y: Interval) -> Interval:
    below, above = x.low < y.high, x.high > y.low
    equal = x.low <= y.high and y.low <= x.high
    can_hold, can_fail = {
        Direction.EQ: (equal, below or above),
        Direction.NE: (below or above, equal),
        Direction.LT: (below, equal or above),
        Direction.GE: (equal or above, below),
        Direction.GT: (above, equal or below),
        Direction.LE: (equal or below, above),
    }[direction]
    return Interval(int(not can_fail), int(can_hold))


def _wrapped_index(select: Instruction, span: Interval) -> Interval | None:
    """The interval of select(i < 0, i + n, i), where `span` is that of i."""
    test, wrapped, i = select.operands
    if test.op is not ops.COMPARE or test.attrs.direction is not Direction.LT or wrapped.op is not ops.ADD:
        return None
    if test.operands[0] is not i or wrapped.operands[0] is not i or number_of(test.operands[1]) != 0:
        return None
    n = number_of(wrapped.operands[1])
    if n is None or not span.low < 0 <= span.high:
        return None
    return _hull(Interval(span.low + n, n - 1), Interval(0, span.high))


def _corners(function: Callable[[int, int], int], x: Interval, y: Interval) -> Interval:
    values = [function(p, q) for p in x for q in y]
    return Interval(min(values), max(values))


def _divide(x: Interval, y: Interval) -> Interval | None:
    return _corners(lambda p, q: p // q if p >= 0 else -(-p // q), x, y) if y.low > 0 else None


def _remainder(x: Interval, y: Interval) -> Interval:
    around_zero = Interval(min(x.low, 0), max(x.high, 0))  # Also holds x % 0, which is x.
    if y.low <= 0:
        return around_zero
    return Interval(max(around_zero.low, 1 - y.high), min(around_zero.high, y.high - 1))


def _and(x: Interval, y: Interval) -> Interval | None:
    masks = [each.high for each in (x, y) if each.low >= 0]
    return Interval(0, min(masks)) if masks else None


def _or(x: Interval, y: Interval) -> Interval | None:
    return Interval(0, (1 << max(x.high, y.high).bit_length()) - 1) if min(x.low, y.low) >= 0 else None


def _maximum(x: Interval, y: Interval) -> Interval:
    return Interval(max(x.low, y.low), max(x.high, y.high))


def _minimum(x: Interval, y: Interval) -> Interval:
    return Interval(min(x.low, y.low), min(x.high, y.high))


def _shift_right(x: Interval, y: Interval) -> Interval | None:
    return _corners(lambda p, q: p >> q, x, y) if x.low >= 0 else None


_SHIFTS = (ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL)
_ARITHMETIC: dict[OpDef, Callable[..., Interval | None]] = {
    ops.ADD: lambda x, y: Interval(x.low + y.low, x.high + y.high),
    ops.SUBTRACT: lambda x, y: Interval(x.low - y.high, x.high - y.low),
    ops.MULTIPLY: lambda x, y: _corners(lambda p, q: p * q, x, y),
    ops.DIVIDE: _divide,
    ops.REMAINDER: _remainder,
    ops.NEGATE: lambda x: Interval(-x.high, -x.low),
    ops.ABS: lambda x: Interval(max(x.low, -x.high, 0), max(x.high, -x.low)),
    ops.SIGN: lambda x: Interval(*((end > 0) - (end < 0) for end in x)),
    ops.MAXIMUM: _maximum,
    ops.MINIMUM: _minimum,
    ops.CLAMP: lambda low, x, high: _minimum(_maximum(low, x), high),
    ops.AND: _and,
    ops.OR: _or,
    ops.XOR: _or,
    ops.SHIFT_LEFT: lambda x, y: _corners(lambda p, q: p << q, x, y),
    ops.SHIFT_RIGHT_LOGICAL: _shift_right,
}
# For operations that only move elements, the operands that those come from.
_MOVED = {
    **dict.fromkeys(
        (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER),
        slice(1),
    ),
    ops.PAD: slice(2),
    ops.DYNAMIC_UPDATE_SLICE: slice(2),
    ops.CONCATENATE: slice(None),
    ops.SELECT: slice(1, None),
}
