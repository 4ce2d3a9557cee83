"""Takes the arithmetic of a scatter out of the loop that has to store its elements one by one.

The scatter runs in chunks. For each, ordinary stages first compute the places and the updates in vectors,
into the panel; what is left reads them there.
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
from fusel.index.expr import Expr, Variable, linearize
from fusel.loops import ir
from fusel.loops.points import Memory, Ranges
from fusel.loops.reducers import commutative_operations
from fusel.loops.transform import restrict, substitute
from fusel.native.value import Value

_CHUNK_BYTES = 4096  # Of one prepared value, so that several stay in the nearest cache.
_WIDEST_ELEMENT = 8
_STREAMS = 4
_FEWEST_REORDERED = 8192  # Shorter scatters have too little to gain, and keep their order.
_FEWEST_POINTS = 8  # Fewer do not fill a vector.


@dataclass(frozen=True)
class ChunkedScatter:
    """`stage` is the scatter, and `prepared` are those of its nodes that are computed ahead."""

    stage: ir.Stage
    prepared: Sequence[ir.Node]
    steps: Mapping[Variable, int]
    may_reorder: bool

    def parts(self, memory: Memory, chunk: Ranges, panel: Value) -> Iterator[ir.Stage]:
        """The stages of one chunk. Each has to be emitted before the next is asked for."""
        loads: dict[ir.Node, ir.Node] = {}
        for number, node in enumerate(self.prepared):
            copy, load = _through_buffer(self.stage, node, chunk)
            memory.pointers[load.buffer] = memory.f.address(panel, number * _CHUNK_BYTES)
            yield restrict(substitute(copy, {}, {}, stand_ins=loads), {a: chunk[a] for a in copy.axes})
            memory.unchanged[load.buffer], loads[node] = memory.f.snapshot(), load
        rest = substitute(self.stage, {}, {}, stand_ins=loads)
        *outer, last = rest.axes
        start, length = chunk[last]
        if not self.may_reorder or length < _FEWEST_POINTS * _STREAMS or any(chunk[a][1] > 1 for a in outer):
            yield restrict(rest, chunk)
            return
        # Sorted places repeat, and each update would wait for the one before. Distant ones overlap.
        steps, left_over = divmod(length, _STREAMS)
        with memory.f.loop(0, steps) as counter:
            first = start + memory.indices.variable(counter, steps)
            for stream in range(_STREAMS):
                yield restrict(rest, {**chunk, last: (first + stream * steps, 1)})
        if left_over:
            yield restrict(rest, {**chunk, last: (start + steps * _STREAMS, left_over)})


def plan_chunks(stage: ir.Stage, cpu: Cpu, repeats: float) -> ChunkedScatter | None:
    """For a scatter whose windows are too short for vectors."""
    if not stage.is_scatter or stage.point_count < _FEWEST_POINTS:
        return None
    if choose_schedule(stage, cpu, repeats).lanes * stage.stores[0].dtype.byte_size > cpu.vector_bytes // 2:
        return None
    written = {store.buffer for store in stage.stores}
    values = dict.fromkeys(store.operands[0] for store in stage.stores if store.operands)
    updates = [
        node
        for node in dict.fromkeys(operand for value in values for operand in value.operands)
        if node.operands
        and not node.variables.isdisjoint(stage.axes)
        and not any(isinstance(n, ir.Load) and n.buffer in written for n in ir.operands_first([node]))
    ][: cpu.panel_bytes // _CHUNK_BYTES - 1]
    scatter, *place = _with_one_place(stage) or (stage,)
    if not updates and not place:
        return None
    return ChunkedScatter(scatter, [*updates, *place], _chunk_sizes(stage.axes), _may_reorder(stage))


def _may_reorder(stage: ir.Stage) -> bool:
    """Whether a scatter is long, of single elements, and has a combiner that any order suits."""
    combine, last = stage.stores[0].operands[0], stage.axes[-1]
    if stage.point_count < _FEWEST_REORDERED or not any(last in guard.variables for guard in stage.guards):
        return False
    assert isinstance(combine, ir.Combine)
    operations = commutative_operations(combine.computation)
    return operations is not None and ops.MULTIPLY not in operations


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
