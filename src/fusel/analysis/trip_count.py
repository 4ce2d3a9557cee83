"""What is known about a loop: its invariants, its counters and how often it runs.

The answers are exact. They are found where the loop's operand and its body's root are tuple instructions.
"""

import json
from dataclasses import dataclass

from fusel.analysis.constants import number_of
from fusel.hlo import ops
from fusel.hlo.attributes import Direction, Loop
from fusel.hlo.dtype import integer_limits
from fusel.hlo.module import Instruction

MIRRORED = {
    Direction.EQ: Direction.EQ,
    Direction.NE: Direction.NE,
    Direction.LT: Direction.GT,
    Direction.LE: Direction.GE,
    Direction.GT: Direction.LT,
    Direction.GE: Direction.LE,
}


@dataclass(frozen=True)
class LoopTest:
    """The loop goes on while `state[index] direction bound`, and each trip adds `step` to that counter."""

    index: int
    step: int
    direction: Direction
    bound: Instruction  # Has the same value on every trip: a constant, or an operand of the loop.


def elements_at(whole: Instruction, index: int) -> list[Instruction]:
    """The users that take this element out of a tuple."""
    return [user for user in whole.users if user.op is ops.GET_TUPLE_ELEMENT and user.attrs.index == index]


def state_index(x: Instruction) -> int | None:
    """The k of get-tuple-element(parameter, k)."""
    return x.attrs.index if x.op is ops.GET_TUPLE_ELEMENT and x.operands[0].op is ops.PARAMETER else None


def is_transparent(loop: Instruction) -> bool:
    """Whether each element of the state has its own first and next value."""
    return loop.operands[0].op is ops.TUPLE and loop.called[1].root.op is ops.TUPLE


def is_invariant(loop: Instruction, index: int) -> bool:
    return state_index(loop.called[1].root.operands[index]) == index


def counter_step(loop: Instruction, index: int) -> int | None:
    """The constant that every trip adds to an integer scalar of the state."""
    following = loop.called[1].root.operands[index]
    if following.op not in (ops.ADD, ops.SUBTRACT):
        return None
    if following.array.dims or not following.array.dtype.is_integer:
        return None
    counter, amount = following.operands
    if following.op is ops.ADD and state_index(amount) == index:
        counter, amount = amount, counter
    if state_index(counter) != index or (step := number_of(amount)) is None:
        return None
    return int(step if following.op is ops.ADD else -step)


def loop_test(loop: Instruction) -> LoopTest | None:
    test = loop.called[0].root
    if test.op is not ops.COMPARE or not is_transparent(loop):
        return None
    x, y = test.operands
    for counter, bound, direction in (x, y, test.attrs.direction), (y, x, MIRRORED[test.attrs.direction]):
        index, bound_index = state_index(counter), state_index(bound)
        if index is None or not (step := counter_step(loop, index)):
            continue
        if bound.op is ops.CONSTANT:
            return LoopTest(index, step, direction, bound)
        if bound_index is not None and is_invariant(loop, bound_index):
            return LoopTest(index, step, direction, loop.operands[0].operands[bound_index])
    return None


def trip_count(loop: Instruction) -> int | None:
    """How often the body runs, if constants decide that and the counter does not wrap around."""
    if number_of(loop.called[0].root) is False:
        return 0
    if (test := loop_test(loop)) is None:
        return None
    start, bound = number_of(loop.operands[0].operands[test.index]), number_of(test.bound)
    if start is None or bound is None:
        return None
    trips = _count(start, test.step, test.direction, bound)
    least, greatest = integer_limits(test.bound.array.dtype)
    return trips if trips is not None and least <= start + trips * test.step <= greatest else None


def _count(start: int, step: int, direction: Direction, bound: int) -> int | None:
    match direction:
        case Direction.GT | Direction.GE:
            return _count(-start, -step, MIRRORED[direction], -bound)
        case Direction.LE:
            return _count(start, step, Direction.LT, bound + 1)
        case Direction.LT if start >= bound:
            return 0
        case Direction.LT:
            return -((start - bound) // step) if step > 0 else None
        case Direction.EQ:
            return int(start == bound)
        case Direction.NE:
            trips, rest = divmod(bound - start, step)
            return trips if trips >= 0 and not rest else None


def note_loop(loop: Instruction, trips: int, are_independent: bool = False) -> None:
    notes = {"known_trip_count": {"n": str(trips)}} | ({"independent_trips": True} if are_independent else {})
    loop.attrs = Loop(json.dumps(notes))


def has_independent_trips(loop: Instruction) -> bool:
    """Whether the first element counts the trips from 0, and no trip touches what another one changes."""
    return loop.attrs is not None and "independent_trips" in json.loads(loop.attrs.backend_config)


def noted_trip_count(loop: Instruction) -> int | None:
    """How often the body runs, where the condition need not run to tell."""
    return int(json.loads(loop.attrs.backend_config)["known_trip_count"]["n"]) if loop.attrs else None
