"""Loops that read along one axis and write along another, through square tiles in shared memory."""

import math
from dataclasses import dataclass

from fusel.backends.cuda.kernels.grids import BLOCK
from fusel.backends.cuda.kernels.threads import Packet, Team, locate
from fusel.backends.cuda.machine import WARP
from fusel.backends.cuda.nvptx import barrier
from fusel.index.expr import Expr, Variable
from fusel.loops import ir
from fusel.loops.points import Memory
from fusel.loops.sizes import ceiling
from fusel.loops.transform import substitute

_PITCH = WARP + 1  # So that a column of a tile lies in every bank.
_SHORTEST_SIDE = 16
_MOST_TILES = 4
_ROWS_AT_ONCE = BLOCK // WARP


@dataclass(frozen=True)
class Transpose:
    stage: ir.Stage
    read: Variable  # The axis along which `loads` are contiguous.
    written: Variable
    loads: list[ir.Load]

    threads = BLOCK

    @property
    def rounds(self) -> int:
        return math.prod(self._tile_counts().values())

    def _tile_counts(self) -> dict[Variable, int]:
        sides = (self.read, self.written)
        return {
            axis: ceiling(axis.extent, WARP) if axis in sides else axis.extent for axis in self.stage.axes
        }

    def emit(self, team: Team, memory: Memory, number: Expr) -> None:
        place = locate(number, self._tile_counts())
        corner = {axis: place[axis] * WARP for axis in (self.read, self.written)}
        in_tile = (self.written.expr - corner[self.written]) * _PITCH + self.read.expr - corner[self.read]
        tiles = {load: ir.Buffer(load.dtype, WARP * _PITCH) for load in self.loads}
        memory.pointers |= {tile: team.frame.local(tile.byte_size) for tile in tiles.values()}

        def sweep(stores: tuple[ir.Store, ...], fast: Variable, slow: Variable) -> None:
            with (
                team.within(corner[fast] + team.thread % WARP, fast.extent) as column,
                team.loop(WARP // _ROWS_AT_ONCE) as step,
                team.within(corner[slow] + step * _ROWS_AT_ONCE + team.thread // WARP, slow.extent) as row,
            ):
                Packet(memory, place | {fast: column, slow: row}).run(stores)

        sweep(tuple(ir.Store(tile, in_tile, [load]) for load, tile in tiles.items()), self.read, self.written)
        barrier(team.f)
        stand_ins: dict[ir.Node, ir.Node] = {load: ir.Load(tile, in_tile) for load, tile in tiles.items()}
        sweep(substitute(self.stage, {}, {}, stand_ins=stand_ins).stores, self.written, self.read)


def find_transpose(stage: ir.Stage) -> Transpose | None:
    if stage.reduction:
        return None
    long = [axis for axis in stage.axes if axis.extent >= _SHORTEST_SIDE]
    written = next((axis for axis in long if stage.stores[0].stride(axis) == 1), None)
    if written is None:
        return None
    strided = [
        load
        for load in stage.accesses
        if isinstance(load, ir.Load) and not load.operands and abs(load.stride(written) or 0) > 1
    ]
    for read in long:
        if loads := [load for load in strided if load.stride(read) in (1, -1)]:
            return Transpose(stage, read, written, loads[:_MOST_TILES])
    return None
