"""Moves work that is the same on every trip out of a loop's body.

It then runs even if the loop does not, which is safe for pure operations. What is free to compute in
place, or larger than what it is made from, moves only as a part of something else.
"""

from fusel.analysis.purity import is_pure
from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.shape import Shape
from fusel.passes.control.loop_state import restate
from fusel.passes.control.passing import is_token
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.rewrite import rule

_FREE = (ops.CONSTANT, ops.WEIGHT, ops.IOTA, ops.BROADCAST, ops.RESHAPE, ops.BITCAST, ops.SLICE)
_ALWAYS_WORTH_IT = (ops.DOT, ops.CONVOLUTION, ops.FFT, ops.GET_TUPLE_ELEMENT)
_NEGLIGIBLE_BYTES = 64


@rule(ops.WHILE)
def hoist_invariants(b: Builder, loop: Instruction) -> Instruction | None:
    hoisted = _worth_hoisting(find_invariants(loop))
    if not hoisted:
        return None
    initial = loop.operands[0].operands
    outside: dict[Instruction, Instruction] = {}
    for x in post_order(hoisted, lambda x: x.operands if state_index(x) is None else ()):
        index = state_index(x)
        outside[x] = (
            b.computation.add(x.clone([outside[o] for o in x.operands])) if index is None else initial[index]
        )
    count = len(initial)
    sources = [*range(count), *[None] * len(hoisted)]
    first = [*initial, *(outside[x] for x in hoisted)]
    return b.pack(restate(b, loop, first, sources, lambda _, state: state[:count], hoisted)[:count])


def find_invariants(loop: Instruction) -> dict[Instruction, int]:
    """The body's invariant values, each with the bytes that it takes to make it in place."""
    found: dict[Instruction, int] = {}
    for x in loop.called[1].post_order():
        if (index := state_index(x)) is not None:
            if is_invariant(loop, index) and not is_token(x):
                found[x] = x.shape.byte_size
        elif all(operand in found for operand in x.operands) and _may_move(x):
            size = x.shape.byte_size
            is_stored = x.op in (ops.CONSTANT, ops.WEIGHT) or x.op in _ALWAYS_WORTH_IT
            found[x] = size if is_stored else min(size, sum(found[operand] for operand in x.operands))
    return found


def _may_move(x: Instruction) -> bool:
    if x.op in (ops.PARAMETER, ops.TUPLE, ops.AFTER_ALL, ops.OPT_BARRIER, *CONTROL_FLOW):
        return False
    return not (x.control_predecessors or x.control_successors) and is_pure(x)


def _worth_hoisting(invariants: dict[Instruction, int]) -> list[Instruction]:
    def pays(x: Instruction) -> bool:
        if x.op in _FREE or state_index(x) is not None or not isinstance(x.shape, Shape):
            return False
        return x.shape.byte_size <= max(invariants[x], _NEGLIGIBLE_BYTES)

    read_by_the_rest = [x for x in invariants if any(user not in invariants for user in x.users)]
    reached = post_order(
        read_by_the_rest, lambda x: () if pays(x) or state_index(x) is not None else x.operands
    )
    return [x for x in reached if pays(x)]
