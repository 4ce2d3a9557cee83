"""Replaces a loop of few trips by copies of its body, so that they fuse and their indices are constants."""

from fusel.analysis.purity import is_pure
from fusel.analysis.trip_count import trip_count
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.passes.inline import CONTROL_FLOW, inline
from fusel.passes.rewrite import rule

_MOST_TRIPS = 8
_MOST_INSTRUCTIONS = 640  # In all the copies together.
# On large arrays these are kernels of their own, and copies of them only cost time to compile.
_KERNELS = (ops.DOT, ops.CONVOLUTION, ops.SORT, ops.FFT, ops.SCATTER, ops.CUSTOM_CALL)
_MOST_KERNEL_BYTES = 1024


@rule(ops.WHILE)
def unroll_loop(b: Builder, loop: Instruction) -> Instruction | None:
    condition, body = loop.called
    trips = trip_count(loop)
    if trips is None or trips > _MOST_TRIPS or condition.has_effect:
        return None
    if trips > 1 and not (
        trips * len(body.instructions) <= _MOST_INSTRUCTIONS
        and all(map(_is_worth_copying, body.instructions))
    ):
        return None
    state = loop.operands[0]
    for _ in range(trips):
        state = inline(b, body, [state])
    return state


def _is_worth_copying(x: Instruction) -> bool:
    if x.op in _KERNELS and any(each.shape.byte_size > _MOST_KERNEL_BYTES for each in (x, *x.operands)):
        return False
    # Only the loop orders the effects of its trips, and control flow has to stay its callees' one caller.
    return x.op not in CONTROL_FLOW and is_pure(x)
