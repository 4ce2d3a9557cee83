"""Collectives of a device that runs alone, as device 0 of 1. One that needs a peer is left in place."""

from collections.abc import Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.passes.flatten import nest
from fusel.passes.rewrite import rule


def wrap_results(
    b: Builder, collective: Instruction, operands: Sequence[Instruction], results: Sequence[Instruction]
) -> Instruction:
    """The value of a collective. That of most -starts repeats the operands, and may end in context."""
    is_plain = ops.collective_result(collective) is collective.shape
    known = [*results] if is_plain else [*operands, *results]
    context = (b.full(word, 0) for word in collective.shape.leaves[len(known) :])
    return nest(b, collective.shape, iter([*known, *context]))


@rule(ops.REPLICA_ID, ops.PARTITION_ID)
def be_device_zero(b: Builder, instruction: Instruction) -> Instruction:
    return b.full(instruction.array, 0)


@rule(*(op for op in ops.OPS.values() if op.attrs is at.Collective))
def keep_own_share(b: Builder, instruction: Instruction[at.Collective]) -> Instruction | None:
    operands = instruction.operands
    is_whole = ops.collective_result(instruction).leaves == tuple(x.shape for x in operands)
    if instruction.attrs.replica_groups not in ((), ((),), ((0,),)) or not is_whole:
        return None
    return wrap_results(b, instruction, operands, operands)


@rule(ops.COLLECTIVE_PERMUTE, ops.COLLECTIVE_PERMUTE_START)
def permute_with_self(b: Builder, instruction: Instruction[at.CollectivePermute]) -> Instruction | None:
    """A device that is nobody's target gets zeros."""
    [x], pairs = instruction.operands, instruction.attrs.source_target_pairs
    if pairs not in ((), ((0, 0),)):
        return None
    received = x if pairs else b.full(x.array, 0)
    return wrap_results(b, instruction, [x], [received])


@rule(*ops.COLLECTIVE_DONES)
def finish_collective(b: Builder, instruction: Instruction) -> Instruction | None:
    """Once its -start has been rewritten."""
    [started] = instruction.operands
    if isinstance(started.attrs, at.Collective | at.CollectivePermute):
        return None
    return started if instruction.op is ops.ALL_REDUCE_DONE else b.element(started, 1)


RULES = (be_device_zero, keep_own_share, permute_with_self, finish_collective)
