"""The members of a batch. A lone one has the number 0 at compile time, which keeps its offsets constant."""

from collections.abc import Callable, Sequence

from fusel.hlo.ops.lapack import LapackCall
from fusel.hlo.shape import Shape
from fusel.loops.kernel import Frame, Phase
from fusel.loops.linalg.rows import Index
from fusel.loops.steps import phase_over
from fusel.native.value import Value


def phase_over_members(emit: Callable[[Frame, Index], None], count: int, member_cycles: float) -> Phase:
    if count == 1:
        return Phase(lambda frame: emit(frame, 0), 1, member_cycles)
    return phase_over(emit, count, member_cycles)


def member_buffers(call: LapackCall, frame: Frame, member: Index) -> tuple[list[Value], list[Value]]:
    """The addresses of one member's operands and results."""

    def addresses(buffers: Sequence[Value], shapes: Sequence[Shape]) -> list[Value]:
        return [
            frame.f.address(x, member * shape.byte_size) for x, shape in zip(buffers, shapes, strict=True)
        ]

    return addresses(frame.operands, call.operands), addresses(frame.results, call.results)
