"""Which part of its state each trip of a counted loop touches, as a function of the trip's number."""

from typing import NamedTuple

from fusel.analysis.constants import number_of, splat_of
from fusel.analysis.purity import is_pure
from fusel.analysis.trip_count import counter_step, is_invariant, is_transparent, state_index, trip_count
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.index.expr import Expr, Variable
from fusel.loops import ir
from fusel.loops.integers import FOLDED_OPS, as_expr, fold_integers
from fusel.passes.inline import CONTROL_FLOW

_DEEPEST = 8  # Each loop is analysed with all that is inside it.
_FOLDED = (*FOLDED_OPS, ops.COMPARE, ops.SELECT, ops.RESHAPE)


class Slot(NamedTuple):
    """Trip t has `size` elements of an axis to itself, from `first + t * step` on."""

    axis: int
    first: int
    step: int
    size: int
    updates: list[Instruction]  # The last comes first.
    is_read: bool


def only_computes(computation: Computation, levels: int = _DEEPEST) -> bool:
    """Whether nothing in it has an effect, or an order beyond that of its data, or nests too deeply."""
    for x in computation.instructions:
        if x.control_predecessors or x.op is ops.AFTER_ALL:
            return False
        if x.op in CONTROL_FLOW:
            if not levels or not all(only_computes(callee, levels - 1) for callee in x.called):
                return False
        elif not x.op.is_elementwise and not is_pure(x):
            return False
    return True


def changing_elements(loop: Instruction) -> list[int]:
    return [k for k in range(len(loop.shape.leaves)) if not is_invariant(loop, k)]


class Trips:
    """Of a loop that has no `count` if constants do not decide it."""

    def __init__(self, loop: Instruction) -> None:
        self.loop, self.body = loop, loop.called[1]
        self.count = (trip_count(loop) or 0) if is_transparent(loop) else 0
        self.changing = changing_elements(loop) if self.count else []
        self.steps = {k: step for k in self.changing if (step := counter_step(loop, k)) is not None}
        self._trip = Variable(max(self.count, 2))
        self._nodes: dict[Instruction, ir.Node | None] = {}

    def independent_slots(self) -> dict[int, Slot] | None:
        """The slot of every element that changes and is no counter, if no trip needs another."""
        slots = {}
        for k in self.changing:
            if k not in self.steps:
                if not (slot := self.slot(k)):
                    return None
                slots[k] = slot
        return slots if slots and all(map(only_computes, self.loop.called)) else None

    def is_overwritten(self, k: int) -> bool:
        """Whether the trips together write all of an element, and read none of it."""
        if not (slot := self.slot(k)) or slot.is_read:
            return False
        dims, written = slot.updates[0].array.dims, slot.updates[0].operands[1].array.dims
        return dims == tuple(size * self.count if n == slot.axis else size for n, size in enumerate(written))

    def slot(self, k: int) -> Slot | None:
        """Of an element that is only updated, and perhaps sliced, in a place that moves with the trip."""
        if not self.count:
            return None
        chain = [self.body.root.operands[k]]
        while chain[-1].op is ops.DYNAMIC_UPDATE_SLICE:
            chain.append(chain[-1].operands[0])
        if len(chain) < 2 or state_index(chain[-1]) != k or self.body.root.operands.count(chain[0]) > 1:
            return None
        if sum(state_index(x) == k for each in self.loop.called for x in each.parameters[0].users) > 1:
            return None
        windows = [(x.operands[2:], x.operands[1].array.dims) for x in chain[:-1]]
        for x, successor in zip(chain, [self.body.root, *chain], strict=False):
            readers = [user for user in x.users if user is not successor]
            if successor.operands.count(x) > 1 or any(user.op is not ops.DYNAMIC_SLICE for user in readers):
                return None
            windows += [(reader.operands[1:], reader.array.dims) for reader in readers]
        for axis, dim in enumerate(chain[0].array.dims):
            places = {(self.position(starts[axis]), sizes[axis]) for starts, sizes in windows}
            start, size = places.pop()
            if places or start is None or start.low < 0 or start.high + size > dim:
                continue
            if abs(step := self.stride(start)) >= size > 0:
                return Slot(axis, start.constant, step, size, chain[:-1], len(windows) >= len(chain))
        return None

    def position(self, start: Instruction) -> Expr | None:
        """An integer of the body, if it follows from the trip's number."""

        def operands(x: Instruction) -> tuple[Instruction, ...]:
            return x.operands if x.op in _FOLDED and x not in self._nodes else ()

        for x in post_order([start], operands):
            if x not in self._nodes:
                self._nodes[x] = self._fold(x)
        node = self._nodes[start]
        return as_expr(node) if node else None

    def stride(self, position: Expr) -> int:
        """What each trip adds to a position, or 0 if that is not always the same."""
        return position.stride(self._trip) or 0

    def _fold(self, x: Instruction) -> ir.Node | None:
        if (k := state_index(x)) is not None:
            first = number_of(self.loop.operands[0].operands[k]) if k in self.steps else None
            return (
                None
                if first is None
                else ir.Position(x.array.dtype, (), self._trip.expr * self.steps[k] + first)
            )
        if (splat := splat_of(x)) is not None:
            return ir.Constant(splat)
        nodes = [node for operand in x.operands if (node := self._nodes.get(operand))]
        if x.op not in _FOLDED or len(nodes) < len(x.operands):
            return None
        return nodes[0] if x.op is ops.RESHAPE else fold_integers(x, nodes)
