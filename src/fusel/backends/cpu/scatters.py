"""Takes the arithmetic of a scatter out of the loop that has to store its elements one by one.

The scatter runs in chunks. For each, ordinary stages first compute the places and the updates in vectors,
into the panel; what is left reads them there. The order of the updates does not change.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import choose_schedule
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.index.expr import ZERO, Expr, Variable, linearize
from fusel.loops import ir
from fusel.loops.points import Memory, Ranges
from fusel.loops.transform import restrict, substitute
from fusel.native.value import Value

_CHUNK_BYTES = 4096  # Of one prepared value, so that several stay in the nearest cache.
_WIDEST_ELEMENT = 8
_FEWEST_POINTS = 8  # Fewer do not fill a vector.


@dataclass(frozen=True)
class ChunkedScatter:
    """`stage` is the scatter, and `prepared` are those of its nodes that are computed ahead."""

    stage: ir.Stage
    prepared: Sequence[ir.Node]
    steps: Mapping[Variable, int]

    def parts(self, memory: Memory, chunk: Ranges, panel: Value) -> Iterator[ir.Stage]:
        """The stages of one chunk. Each has to be emitted before the next is asked for."""
        loads: dict[ir.Node, ir.Node] = {}
        for number, node in enumerate(self.prepared):
            copy, load = _through_buffer(self.stage, node, chunk)
            memory.pointers[load.buffer] = memory.f.address(panel, number * _CHUNK_BYTES)
            yield restrict(substitute(copy, {}, {}, stand_ins=loads), {a: chunk[a] for a in copy.axes})
            memory.unchanged[load.buffer], loads[node] = memory.f.snapshot(), load
        yield restrict(substitute(self.stage, {}, {}, stand_ins=loads), chunk)


def plan_chunks(stage: ir.Stage, cpu: Cpu, repeats: float) -> ChunkedScatter | None:
    """Prepares the updates, the places or both, if the schedule search finds that quicker."""
    if not stage.is_scatter or stage.point_count < _FEWEST_POINTS:
        return None
    whole = {axis: (ZERO, axis.extent) for axis in stage.axes}

    def cycles(scatter: ir.Stage, prepared: Sequence[ir.Node]) -> float:
        pairs = {node: _through_buffer(scatter, node, whole) for node in prepared}
        rest = substitute(scatter, {}, {}, stand_ins={node: load for node, (_, load) in pairs.items()})
        parts = [*(copy for copy, _ in pairs.values()), rest]
        return sum(choose_schedule(part, cpu, repeats).cycles for part in parts)

    written = {store.buffer for store in stage.stores}
    values = dict.fromkeys(store.operands[0] for store in stage.stores if store.operands)
    updates = [
        node
        for node in dict.fromkeys(operand for value in values for operand in value.operands)
        if node.operands
        and not node.variables.isdisjoint(stage.axes)
        and not any(isinstance(n, ir.Load) and n.buffer in written for n in ir.operands_first([node]))
    ][: cpu.panel_bytes // _CHUNK_BYTES - 1]
    options = [(stage, []), (stage, updates)] if updates else [(stage, [])]
    if found := _with_one_place(stage):
        options += [(found[0], [*prepared, found[1]]) for _, prepared in options]
    scatter, prepared = min(options, key=lambda option: cycles(*option))
    return ChunkedScatter(scatter, prepared, _chunk_sizes(stage.axes)) if prepared else None


def _chunk_sizes(axes: Sequence[Variable]) -> dict[Variable, int]:
    sizes, room = {}, _CHUNK_BYTES // _WIDEST_ELEMENT
    for axis in reversed(axes):
        sizes[axis] = axis.extent if axis.extent <= room else 1 << room.bit_length() - 1
        room = room // sizes[axis] if sizes[axis] == axis.extent else 1
    return sizes


def _through_buffer(stage: ir.Stage, node: ir.Node, chunk: Ranges) -> tuple[ir.Stage, ir.Load]:
    """The stage that stores what a chunk needs of `node`, and the node that reads it back."""
    axes = [axis for axis in stage.axes if axis in node.variables]
    lengths = [chunk[axis][1] for axis in axes]
    buffer = ir.Buffer(node.dtype, math.prod(lengths))
    address = linearize([axis.expr - chunk[axis][0] for axis in axes], lengths)
    return ir.Stage(tuple(axes), (ir.Store(buffer, address, [node]),)), ir.Load(buffer, address)


def _with_one_place(stage: ir.Stage) -> tuple[ir.Stage, ir.Node] | None:
    """The same scatter with one index, which is out of range where any guard fails, and that index."""
    address = stage.stores[0].expr
    starts = [node for node in stage.stores[0].operands if isinstance(node, ir.Start)]
    moved = {start.variable for start in starts}
    offset = Expr(tuple(term for term in address.terms if term[0] in moved), 0)
    rest = address - offset
    if not starts or offset.low or offset.high >= 2**31 or not moved.isdisjoint(rest.variables):
        return None
    place: ir.Node = ir.Position(DType.U32, starts, offset)
    nowhere = ir.Constant(np.array(offset.high + 1, np.uint32))
    for guard in stage.guards:
        place = ir.Apply(_select(), [guard, place, nowhere])
    if place.variables.isdisjoint(stage.axes):
        return None
    start = ir.Start(place, Variable(offset.high + 1))
    written, moved_address = [store.buffer for store in stage.stores], rest + start.variable.expr
    stand_ins: dict[ir.Node, ir.Node] = {
        load: ir.Load(load.buffer, moved_address, [start])
        for load in stage.accesses
        if isinstance(load, ir.Load) and load.buffer in written
    }
    stores = tuple(
        ir.Store(store.buffer, moved_address, [store.operands[0], start]) if store.operands else store
        for store in substitute(stage, {}, {}, stand_ins=stand_ins).stores
    )
    return replace(stage, stores=stores, guards=(ir.Fits(place, offset.high + 1),)), place


@cache
def _select() -> Instruction:
    choices = [Instruction(ops.PARAMETER, Shape(dtype)) for dtype in (DType.PRED, DType.U32, DType.U32)]
    return Instruction(ops.SELECT, Shape(DType.U32), choices)
