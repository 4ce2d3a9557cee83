"""Shrinks a loop's state to what changes or comes from outside, and is needed."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fusel.analysis.constants import is_same_constant, number_of
from fusel.analysis.trip_count import counter_step, is_invariant
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Instruction
from fusel.passes.control.passing import Demand, is_token, placeholder, regrow, seed_of, used_elements
from fusel.passes.inline import inline
from fusel.passes.rewrite import rule

State = Sequence[Instruction]


def restate(
    b: Builder,
    loop: Instruction,
    initial: State,
    sources: Sequence[int | None],
    old_state: Callable[[Builder, State], State],
    hoisted: State = (),
) -> list[Instruction]:
    """Run `loop` on another state, and return the last one.

    Element k starts as `initial[k]` and follows element `sources[k]` of the old state; None stays as it is.
    The last elements hold the values of the body's instructions `hoisted`.
    """
    condition, body = loop.called

    def test(inner: Builder, parameter: Instruction) -> Instruction:
        return inline(inner, condition, [inner.pack(old_state(inner, inner.unpack(parameter)))])

    def advance(inner: Builder, parameter: Instruction) -> Instruction:
        state = inner.unpack(parameter)
        given = dict(zip(hoisted, state[len(state) - len(hoisted) :], strict=True))
        following = inline(inner, body, [inner.pack(old_state(inner, state))], given).operands
        return inner.pack([x if k is None else following[k] for x, k in zip(state, sources, strict=True)])

    operand = b.pack(initial)
    called = [
        build_computation(condition.name, [operand.shape], test),
        build_computation(body.name, [operand.shape], advance),
    ]
    return b.unpack(b.emit(ops.WHILE, operand, called=called))


@rule(ops.GET_TUPLE_ELEMENT)
def forward_invariant(b: Builder, element: Instruction) -> Instruction | None:
    """What a loop does not change is what it was given."""
    loop, index = element.operands[0], element.attrs.index
    if loop.op is ops.WHILE and is_invariant(loop, index) and not is_token(element):
        return b.element(loop.operands[0], index)
    return None


@rule(ops.WHILE)
def shrink_state(b: Builder, loop: Instruction) -> Instruction | None:
    """Drops elements that are dead, constant or derivable from another, and passes splats as scalars."""
    initial, following = loop.operands[0].operands, loop.called[1].root.operands
    fixed = {
        k
        for k, first in enumerate(initial)
        if (is_invariant(loop, k) or is_same_constant(first, following[k])) and not is_token(first)
    }
    leaders = _leaders(loop, fixed)
    live = _live_elements(loop, fixed, leaders)
    seeds = {k: seed_of(initial[k]) if k in fixed else initial[k] for k in sorted(live) if leaders[k] == k}
    passed = {k: seed for k, seed in seeds.items() if seed is not None}
    if tuple(passed.values()) == initial:
        return None

    def old_state(inner: Builder, state: State) -> list[Instruction]:
        by_index = dict(zip(passed, state, strict=True))
        values: list[Instruction] = []
        for k, first in enumerate(initial):
            if k in fixed and inner is b:
                values.append(first)
            elif k not in live:
                values.append(placeholder(inner, first))
            elif leaders[k] != k:
                values.append(_follow(inner, values[leaders[k]], initial[leaders[k]], first))
            else:
                values.append(regrow(inner, first, by_index.get(k)))
        return values

    last = restate(b, loop, list(passed.values()), [None if k in fixed else k for k in passed], old_state)
    return b.pack(old_state(b, last))


def _leaders(loop: Instruction, fixed: set[int]) -> list[int]:
    """For each element, the first that always equals it, or for counters differs by a constant."""
    initial, following = loop.operands[0].operands, loop.called[1].root.operands
    first_with: dict[Hashable, int] = {}
    leaders = []
    for k, first in enumerate(initial):
        key: Hashable = (first, None if k in fixed else following[k])
        if (step := counter_step(loop, k)) is not None:
            key = (first.shape if number_of(first) is not None else first, step)
        leaders.append(first_with.setdefault(key, k))
    return leaders


def _follow(b: Builder, leader: Instruction, leader_start: Instruction, start: Instruction) -> Instruction:
    if start is leader_start:
        return leader
    offset = np.array((number_of(start) - number_of(leader_start)) % 2**64, np.uint64)
    return b.emit(ops.ADD, leader, b.constant(offset.astype(start.array.dtype.numpy)))


def _live_elements(loop: Instruction, fixed: set[int], leaders: list[int]) -> set[int]:
    condition, body = loop.called
    in_condition, in_body = Demand(condition), Demand(body)
    pending = [k for k in used_elements(loop) if k not in fixed]
    pending += in_condition.for_effects + in_condition.add([condition.root]) + in_body.for_effects
    live: set[int] = set()
    while pending:
        k = pending.pop()
        if k not in live:
            live.add(k)
            if leaders[k] != k:
                pending.append(leaders[k])
            elif k not in fixed:
                pending += in_body.add([body.root.operands[k]])
    return live
