"""Inlines calls and fusions, and leaves every loop and conditional the only caller of its computations."""

from collections.abc import Mapping, Sequence

from fusel.hlo import limits, ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.places import called_from
from fusel.hlo.shape import Shape
from fusel.passes.rewrite import newest, replace

CONTROL_FLOW = (ops.WHILE, ops.CONDITIONAL)
_CALLS = (ops.CALL, ops.FUSION)


def inline_calls(module: Module) -> bool:
    """Works from the entry down, so that each instruction of the result is copied once."""
    limits.check_module(module)
    changed = False
    is_private = {module.entry: True}
    pending = [module.entry]
    while pending:
        computation = pending.pop()
        changed |= _inline_into(computation)
        for caller in [each for each in computation.instructions if each.called]:
            callees, owns = [], caller.op in CONTROL_FLOW
            for callee in caller.called:
                if callee in is_private and (owns or is_private[callee]):
                    callee, changed = callee.clone(), True
                if callee not in is_private:
                    is_private[callee] = owns
                    pending.append(callee)
                callees.append(callee)
            caller.called = tuple(callees)
    return changed


def _inline_into(computation: Computation) -> bool:
    present = computation.instructions
    calls = [each for each in present if each.op in _CALLS]
    for call in calls:  # Grows, since `inline` leaves the calls that have control edges.
        if call in present:
            count = len(present)
            result = inline(Builder(computation, call.metadata), call.called[0], call.operands)
            built = newest(computation, len(present) - count)
            replace(computation, call, result, built)
            calls += [each for each in built if each.op in _CALLS]
    return bool(calls)


@one_level_deeper
def inline(
    b: Builder,
    computation: Computation,
    arguments: Sequence[Instruction],
    given: Mapping[Instruction, Instruction] | None = None,
) -> Instruction:
    """Copy a computation to `b`, with the calls in it, and return what stands for its root.

    `given` has the instructions that need no copy, each with what stands for it.
    """
    add = b.computation.add
    copies: dict[Instruction, Instruction] = {}
    for instruction in computation.post_order():
        op = instruction.op
        operands = [copies[operand] for operand in instruction.operands]
        if op is ops.BITCAST and operands[0].array.layout != instruction.operands[0].array.layout:
            operands = [add(Instruction(ops.COPY, instruction.operands[0].shape, operands))]
        if op is ops.PARAMETER:
            copy = arguments[instruction.attrs.number]
        elif given and instruction in given:
            copy = given[instruction]
        elif instruction.control_predecessors or instruction.control_successors:
            copy = add(instruction.clone(operands))
            for predecessor in instruction.control_predecessors:
                copy.run_after(copies[predecessor])
        elif op in _CALLS:
            inner = Builder(b.computation, called_from(instruction.metadata, b.metadata))
            copy = inline(inner, instruction.called[0], operands)
        elif op is ops.GET_TUPLE_ELEMENT and operands[0].op is ops.TUPLE:
            copy = operands[0].operands[instruction.attrs.index]
        else:
            copy = add(instruction.clone(operands))
            copy.metadata = called_from(copy.metadata, b.metadata)
        copies[instruction] = copy
    return copies[computation.root]


def is_elementwise(computation: Computation) -> bool:
    """Whether this computation holds nothing but elementwise operations on scalars."""
    root = computation.root
    return all(
        (each is root and each.op is ops.TUPLE)
        or (
            (each.op.is_elementwise or each.op is ops.PARAMETER or each.op is ops.CONSTANT)
            and not each.called
            and isinstance(each.shape, Shape)
            and not each.shape.dims
        )
        for each in computation.instructions
    )
