"""Which elements of its operands an instruction asks for.

Equal instructions get the same loops, and so ask the same questions, which are worked out once.
"""

from collections.abc import Callable, Hashable
from typing import Any

from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.index.expr import Index
from fusel.loops import ir
from fusel.loops.lower import result_buffers
from fusel.loops.roots import build_stage
from fusel.loops.semantics import Asking, Request, Semantics, answer, broadcast_index

_OPAQUE = ir.Node(DType.S32)  # The answer to every question, since only the questions matter.


class Questions:
    def __init__(self) -> None:
        self._semantics = Semantics()
        self._known: dict[Hashable, tuple[Any, list[tuple[int, Index]]]] = {}

    def of_element(self, x: Instruction, index: Index) -> list[Request]:
        if x.op is ops.BROADCAST:  # By far the most common, and quicker to work out than to look up.
            return [(x.operands[0], broadcast_index(x, index))]
        return self._listen(x, index, lambda: self._semantics.element(x, index))[1]

    def of_stage(self, x: Instruction) -> tuple[ir.Stage, list[Request]]:
        """The stage that `x` ends, of which only the loops mean anything."""
        return self._listen(x, None, lambda: build_stage(self._semantics, x, result_buffers(x)))

    def _listen(
        self, x: Instruction, index: Index | None, ask: Callable[[], Asking[Any]]
    ) -> tuple[Any, list[Request]]:
        operands = x.operands
        firsts = {operand: number for number, operand in reversed(list(enumerate(operands)))}
        key = x.op, x.attrs, x.shape.leaves[0].dims, index, *[(firsts[o], o.array.dims) for o in operands]
        if (known := self._known.get(key)) is None:
            asked: list[tuple[int, Index]] = []

            def note(request: Request) -> ir.Node:
                asked.append((firsts[request[0]], request[1]))
                return _OPAQUE

            known = self._known[key] = answer(ask(), note), asked
        return known[0], [(operands[number], at) for number, at in known[1]]
