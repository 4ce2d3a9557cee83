"""Finds the operation that made a NaN, by running a module in the interpreter and following each one.

Beside a value that holds NaNs goes an array that says where each element's came from. That is exact through
elementwise operations, selects, reductions and data movement. Any other passes on its operands' first.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fusel.hlo import ops
from fusel.hlo.arguments import nest
from fusel.hlo.dtype import Array, DType
from fusel.hlo.interpreter import Interpreter
from fusel.hlo.module import Computation, Instruction, Metadata, Module, post_order
from fusel.hlo.ops.custom_calls import is_host_callback, read_config
from fusel.hlo.ops.definition import flatten
from fusel.hlo.places import called_from, is_own
from fusel.hlo.shape import Shape
from fusel.native.float_mode import standard_mode

# A mark is the number of an event, and then the element's position in that event's result.
_POSITION_BITS = 32
_GIVEN, _WRITTEN, _CLEAN = (np.iinfo(np.int64).max - n for n in (2, 1, 0))  # An argument's NaN, a constant's.
_MOVED_OPERANDS = {
    **dict.fromkeys((ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE), range(1)),
    **dict.fromkeys((ops.DYNAMIC_SLICE, ops.GATHER), range(1)),
    **dict.fromkeys((ops.PAD, ops.DYNAMIC_UPDATE_SLICE), range(2)),
    ops.SELECT: range(1, 3),
    ops.CONCATENATE: range(1 << 30),
}
_PASSING = (ops.TUPLE, ops.COPY, ops.OPT_BARRIER)

Answers = Mapping[int, deque[Sequence[Array]]]  # What each host callback returned, in order.


class Trip(NamedTuple):
    loop: Metadata | None
    number: int  # From 0.


@dataclass(frozen=True)
class Origin:
    """One element that became NaN from operands that had none."""

    instruction: Instruction
    metadata: Metadata | None
    operands: Sequence[Array]
    trips: Sequence[Trip]  # The outermost loop first.
    dims: tuple[int, ...]
    index: tuple[int, ...] = ()


class _Marked(NamedTuple):
    value: Array
    marks: Array | None = None  # None if it has no NaN.
    events: Mapping[int, Origin] = {}  # Those that the marks refer to, so that a discarded one is freed.


class _NoAnswer(Exception):
    """The run ended in this callback."""


def has_nan(array: Array) -> bool:
    return count_nans(array) > 0


def count_nans(array: Array) -> int:
    kind = array.dtype.kind
    return int(np.count_nonzero(array != array)) if array.size and array.itemsize and kind in "fcV" else 0


@standard_mode()
def find_origin(module: Module, arguments: Sequence[Array], answers: Answers) -> Origin | None:
    """The first NaN made that reaches a result or the host. If the run failed, the first on a user's line."""
    tracer = _Tracer(module, answers)
    try:
        with np.errstate(all="ignore"):
            results = tracer.call(module.entry, [_unmade(array, _GIVEN) for array in arguments], None, ())
    except _NoAnswer:
        return _first(tracer.shown) or tracer.first_own
    return _first([*tracer.shown, *results])


def _first(values: Sequence[_Marked]) -> Origin | None:
    marked = [(int(each.marks.min()), each) for each in values if each.marks is not None and each.events]
    if not marked:
        return None
    mark, value = min(marked, key=lambda pair: pair[0])
    number, position = divmod(mark, 1 << _POSITION_BITS)
    return _at(value.events[number], position)


def _at(event: Origin, position: int) -> Origin:
    index = tuple(map(int, np.unravel_index(position, event.dims)))
    return Origin(event.instruction, event.metadata, event.operands, event.trips, event.dims, index)


def _unmade(value: Array, mark: int) -> _Marked:
    return _Marked(value, np.where(value != value, mark, _CLEAN) if has_nan(value) else None)


class _Tracer:
    """Every value is the list of its leaves."""

    def __init__(self, module: Module, answers: Answers) -> None:
        self.shown: list[_Marked] = []  # To the host.
        self.first_own: Origin | None = None
        self._module, self._answers = module, answers
        self._interpreter = Interpreter()
        self._orders: dict[Computation, tuple[list[Instruction], dict[Instruction, Instruction]]] = {}
        self._event_count = 0

    def call(
        self,
        computation: Computation,
        given: Sequence[_Marked],
        caller: Metadata | None,
        trips: Sequence[Trip],
    ) -> list[_Marked]:
        order, last_users = self._order(computation)
        pending = iter(given)
        values = {x: [next(pending) for _ in x.shape.leaves] for x in computation.parameters}
        for x in order:
            operands = [leaf for operand in x.operands for leaf in values[operand]]
            values[x] = self._run(x, operands, _within(x.metadata, caller), trips)
            for operand in x.operands:
                if last_users[operand] is x and operand is not computation.root:
                    values.pop(operand, None)
        return values[computation.root]

    def _order(self, computation: Computation) -> tuple[list[Instruction], dict[Instruction, Instruction]]:
        """As written if that is an order, since the first NaN is the first that the user would meet."""
        if computation not in self._orders:
            whole = post_order(list(computation.instructions), lambda x: x.predecessors)
            order = [x for x in whole if x.op is not ops.PARAMETER]
            self._orders[computation] = order, {operand: x for x in order for operand in x.operands}
        return self._orders[computation]

    def _run(
        self, x: Instruction, operands: list[_Marked], place: Metadata | None, trips: Sequence[Trip]
    ) -> list[_Marked]:
        if x.op in _PASSING:
            return operands
        if x.op is ops.GET_TUPLE_ELEMENT:
            elements = x.operands[0].shape.elements  # type: ignore[union-attr]
            start = sum(len(element.leaves) for element in elements[: x.attrs.index])
            return operands[start : start + len(x.shape.leaves)]
        if x.op in (ops.CONSTANT, ops.WEIGHT):
            value = x.attrs.value if x.op is ops.CONSTANT else self._module.weights[x.attrs.weight]
            return [_unmade(value, _WRITTEN)]
        if x.op in (ops.CALL, ops.FUSION):
            return self.call(x.called[0], operands, place, trips)
        if x.op is ops.WHILE:
            condition, body, number = *x.called, 0
            while self.call(condition, operands, place, inner := (*trips, Trip(place, number)))[0].value:
                operands, number = self.call(body, operands, place, inner), number + 1
            return operands
        if x.op is ops.CONDITIONAL:
            choice = operands[0].value
            number = int(not choice if choice.dtype == np.bool_ else choice)
            number = number if 0 <= number < len(x.called) else len(x.called) - 1
            start = sum(len(operand.shape.leaves) for operand in x.operands[: 1 + number])
            return self.call(x.called[number], operands[start:], place, trips)
        if is_host_callback(x):
            return self._answer(x, operands)
        arrays = iter(each.value for each in operands)
        result = x.op.evaluate(self._interpreter, x, *(nest(operand.shape, arrays) for operand in x.operands))
        return [self._mark(x, np.asarray(leaf), operands, place, trips) for leaf in flatten(result)]

    def _answer(self, x: Instruction, operands: Sequence[_Marked]) -> list[_Marked]:
        """A callback does not run a second time."""
        self.shown = self.shown or [each for each in operands if each.events]
        if not (waiting := self._answers.get(int(read_config(x.attrs)["index"]))):
            raise _NoAnswer
        return [_unmade(np.asarray(value), _GIVEN) for value in waiting.popleft()]

    def _mark(
        self,
        x: Instruction,
        value: Array,
        operands: Sequence[_Marked],
        place: Metadata | None,
        trips: Sequence[Trip],
    ) -> _Marked:
        if not has_nan(value):
            return _Marked(value)
        marks = np.where(value != value, self._inherited(x, value, operands), _CLEAN)
        is_new = (value != value) & (marks >= (_WRITTEN if _signals_failure(x) else _CLEAN))
        events = {number: event for each in operands for number, event in each.events.items()}
        if is_new.any():
            number, self._event_count = self._event_count, self._event_count + 1
            events[number] = Origin(x, place, [each.value for each in operands], trips, value.shape)
            positions = np.arange(value.size).reshape(value.shape) % (1 << _POSITION_BITS)
            marks = np.where(is_new, (number << _POSITION_BITS) + positions, marks)
            if self.first_own is None and place and is_own(place.source_file):
                self.first_own = _at(events[number], int(is_new.argmax()))
        alive = np.unique(marks[marks < _GIVEN] >> _POSITION_BITS).tolist()
        return _Marked(value, marks, {number: events[number] for number in alive})

    def _inherited(self, x: Instruction, value: Array, operands: Sequence[_Marked]) -> Any:
        """For each element of a result, the first mark among the operands' elements that it is made from."""
        marked = [each.marks for each in operands if each.marks is not None]
        if marked and x.op in _MOVED_OPERANDS:
            moved = [
                each.value if n not in _MOVED_OPERANDS[x.op] else _marks_of(each)
                for n, each in enumerate(operands)
            ]
            twin = Instruction(x.op, Shape(DType.S64, value.shape), x.operands, x.attrs)
            return x.op.evaluate(self._interpreter, twin, *moved)
        if x.op is ops.REDUCE:
            marked = [each.min(tuple(x.attrs.dimensions)) if each.ndim else each for each in marked]
        first: Any = _CLEAN
        for marks in marked:
            is_aligned = x.op is ops.REDUCE or (x.op.is_elementwise and marks.shape == value.shape)
            first = np.minimum(first, marks if is_aligned else marks.min())
        return first


def _within(own: Metadata | None, caller: Metadata | None) -> Metadata | None:
    """In a called function, JAX's names leave out the path to the call, which tells a gradient."""
    placed = called_from(own, caller)
    if (
        placed
        and caller
        and placed is not caller
        and caller.op_name
        and not placed.op_name.startswith("jit(")
    ):
        return replace(placed, op_name=f"{caller.op_name}/{placed.op_name}")
    return placed


def _marks_of(each: _Marked) -> Array:
    return np.broadcast_to(np.int64(_CLEAN), each.value.shape) if each.marks is None else each.marks


def _signals_failure(x: Instruction) -> bool:
    """Whether this select is part of another primitive, such as a Cholesky factorisation that may fail."""
    primitive = x.metadata.op_name.rpartition("/")[2] if x.metadata else ""
    return x.op is ops.SELECT and primitive in ("cholesky", "eigh", "eig", "svd", "lu", "schur", "gather")
