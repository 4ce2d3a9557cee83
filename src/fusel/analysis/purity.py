"""Which instructions may run more often or less often than written, or at compile time."""

from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops.custom_calls import is_blank, is_lapack_call


def is_pure(instruction: Instruction) -> bool:
    """Whether this ends, and does nothing but compute its result from its operands.

    A loop may not end. A host callback is never pure, whatever it claims: libraries raise errors from one.
    """
    op = instruction.op
    if op is ops.CUSTOM_CALL:
        return (is_lapack_call(instruction) or is_blank(instruction)) and not instruction.has_effect
    if op.has_effect or op is ops.WHILE:
        return False
    return not instruction.called or all(
        is_pure(inner) for callee in instruction.called for inner in callee.instructions
    )
