"""The kernel of a fusion: a loop over tiles, in which each stage computes its part in turn.

A value that only those stages use lives in a buffer of one tile.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fusel.analysis.packing import Interval, pack_intervals
from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.nests import Heat, emit_stage
from fusel.backends.cpu.prefetching import plan_prefetches
from fusel.backends.cpu.schedule import Example, deserved_repeats
from fusel.backends.cpu.tiling import final_tiling, profile_stage
from fusel.hlo.attributes import Fusion
from fusel.hlo.module import Instruction
from fusel.index.expr import ZERO, Expr, Variable, recombine
from fusel.loops import ir
from fusel.loops.indices import Indices
from fusel.loops.kernel import Frame, Kernel, Phase
from fusel.loops.members import FusedStages, Member
from fusel.loops.points import Memory
from fusel.loops.transform import edges, restrict
from fusel.native.abi import ALIGNMENT
from fusel.native.value import Value

Tile = tuple[tuple[Expr, int], ...]  # A start and a length along each tile axis.
_RARE_SHARE = 1 / 8


class TiledStages(FusedStages):
    def __init__(self, fusion: Instruction[Fusion], cpu: Cpu) -> None:
        super().__init__(fusion)
        self._cpu = cpu
        if len(self._members) == 1:  # Alone, a stage may be tiled along any of its axes.
            (member,) = self._members
            self._members = [member._replace(axes=tuple(profile_stage(member.lowered, cpu).axes))]
        self._tiling = final_tiling(self._members, self._private, cpu)
        self._cut = [n for n, size in enumerate(self._tiling.sizes) if size < self._tiling.extents[n]]

    def kernel(self, repeats: float) -> Kernel:
        segments = [self._segments(number) for number in range(len(self._tiling.sizes))]
        tasks = math.prod(sum(count for _, _, count in parts) for parts in segments)
        phase = Phase(partial(self._emit, segments, repeats), tasks, self._tiling.cycles)
        stages = [member.lowered for member in self._members]
        profiles = [profile_stage(lowered, self._cpu) for lowered in stages]
        touched = {
            key: profile.touched_bytes.get(buffer, 0)
            for member, profile in zip(self._members, profiles, strict=True)
            for key, buffer in member.arrays()
            if key not in self._private
        }
        return Kernel(
            (phase,),
            flops=sum(_flops(lowered.stage) for lowered in stages),
            bytes_moved=sum(touched.values()),
        )

    def _segments(self, number: int) -> list[tuple[int, int, int]]:
        """The start, tile size and tile count of each run of equal tiles. No tile straddles an edge."""
        extent, size = self._tiling.extents[number], self._tiling.sizes[number]
        cuts = {0, extent}
        for member in self._members if size < extent else ():
            stage = member.lowered.stage
            cuts.update(edges(stage).get(stage.axes[member.axes[number]], ()))
        segments = []
        for start, stop in zip(sorted(cuts), sorted(cuts)[1:], strict=False):
            count, left_over = divmod(stop - start, size)
            segments += [(start, size, count)] * (count > 0) + [(stop - left_over, left_over, 1)] * (
                left_over > 0
            )
        return segments

    def _emit(self, segments: Sequence[Sequence[tuple[int, int, int]]], repeats: float, frame: Frame) -> None:
        indices = Indices(frame.f)
        pointers = self._pointers(frame) | self._allocate_private(frame)
        panel_offset = frame.local_bytes

        def panel() -> Value:
            frame.local_bytes = panel_offset  # Stages run one after another, so all use the same panel.
            return frame.local(self._cpu.panel_bytes)

        busiest = max(self._members, key=lambda member: profile_stage(member.lowered, self._cpu).cycles)
        task_cycles = self._tiling.cycles * math.prod(self._tiling.sizes) / math.prod(self._tiling.extents)
        order = sorted(range(len(segments)), key=lambda n: n != self._tiling.slowest)
        examples: list[dict[int, Example]] = [{} for _ in self._members]
        for ordered, count in _tiles(frame, indices, [segments[n] for n in order], frame.task):
            tile = tuple(ordered[order.index(n)] for n in range(len(order)))
            spare = self._cpu.cold_share * self._tiling.cycles / (count * len(self._members))
            deserved = deserved_repeats(repeats * count, self._tiling.cycles)
            is_rare = count * math.prod(length for _, length in tile) < _RARE_SHARE * math.prod(
                self._tiling.extents
            )
            for member, known in zip(self._members, examples, strict=True):
                heat = Heat(deserved, task_cycles, spare, known, is_rare, frame.has_many_products)
                memory, stage = self._memory(indices, member, pointers), self._restrict(member, tile)
                if member is busiest and len(self._cut) == 1 and not stage.is_product:
                    (axis,) = self._cut
                    for key, ahead in plan_prefetches(
                        self._members, member, stage, axis, tile[axis][0], self._cpu
                    ):
                        if key not in self._private:
                            memory.pointers[ahead.buffer] = pointers[key]
                            stage = replace(stage, stores=(*stage.stores, ahead))
                emit_stage(memory, stage, self._cpu, heat, panel)

    def _memory(self, indices: Indices, member: Member, pointers: Mapping[Hashable, Value]) -> Memory:
        f, is_cut = next(iter(pointers.values())).function, bool(self._cut)
        return Memory(
            f,
            indices,
            {buffer: pointers[key] for key, buffer in member.arrays()},
            dict.fromkeys(member.lowered.operands, f.snapshot()),
            [buffer for key, buffer in member.arrays() if is_cut and key not in self._private],
        )

    def _restrict(self, member: Member, tile: Tile) -> ir.Stage:
        stage, digits = member.lowered.stage, profile_stage(member.lowered, self._cpu).digits
        cut = self._cut
        relocations = {}
        for key, buffer in member.arrays():
            if key in self._private:
                parts = [
                    (
                        digits[buffer, member.axes[n]],
                        stage.axes[member.axes[n]],
                        tile[n][0],
                        self._tiling.sizes[n],
                    )
                    for n in cut
                ]
                relocations[buffer] = partial(_address_in_tile, sorted(parts, key=lambda part: -part[0]))
        return (
            restrict(stage, {stage.axes[member.axes[n]]: tile[n] for n in cut}, relocations) if cut else stage
        )

    def _allocate_private(self, frame: Frame) -> dict[Hashable, Value]:
        """Tile buffers whose stages do not overlap share memory, to stay in the nearest cache."""
        share, whole = math.prod(self._tiling.sizes), math.prod(self._tiling.extents)
        lives: dict[Hashable, Interval] = {}
        for time, member in enumerate(self._members):
            for key, buffer in member.arrays():
                if key in self._private:
                    first = lives[key].first if key in lives else time
                    lives[key] = Interval(first, time, buffer.byte_size // whole * share)
        if not lives:
            return {}
        offsets, byte_size = pack_intervals(list(lives.values()), ALIGNMENT)
        base = frame.local(byte_size)
        return {key: frame.f.address(base, offset) for key, offset in zip(lives, offsets, strict=True)}


def _tiles(
    frame: Frame, indices: Indices, segments: Sequence[Sequence[tuple[int, int, int]]], task: Value
) -> Iterator[tuple[Tile, int]]:
    """Branch to each kind of tile that `task` may be, and yield it with how many there are."""
    if not segments:
        yield (), 1
        return
    f, total = frame.f, sum(count for _, _, count in segments[-1])
    number, rest = (task % total, task / total) if total > 1 else (f.constant(task.type, 0), task)
    firsts = [0]
    for _, _, count in segments[-1]:
        firsts.append(firsts[-1] + count)
    kind = sum(((number >= first).to(task.type) for first in firsts[1:-1]), f.constant(task.type, 0))
    for case in f.cases(kind, len(segments[-1])):
        start, size, count = segments[-1][case]
        origin = indices.variable(number - firsts[case], count) * size + start
        for outer, outer_count in _tiles(frame, indices, segments[:-1], rest):
            yield (*outer, (origin, size)), outer_count * count


def _address_in_tile(parts: Sequence[tuple[int, Variable, Expr, int]], address: Expr) -> Expr:
    """Shrink each tiled digit of an address, outermost first, from the axis's extent to the tile's size."""
    local, span = ZERO, 0
    for stride, axis, origin, size in parts:
        between = address // (stride * axis.extent)
        local = (local * (span // (stride * axis.extent)) + between) * size + axis.expr - origin
        address, span = address % stride, stride
    return recombine(local * span + address)


def _flops(stage: ir.Stage) -> int:
    operations = (
        node for node in stage.nodes if isinstance(node, ir.Apply | ir.Combine) and node.dtype.is_float
    )
    count = sum(math.prod(axis.extent for axis in node.variables) for node in operations)
    is_float_reduction = stage.reduction is not None and stage.reduction.results[0].dtype.is_float
    return count + is_float_reduction * (1 + stage.is_product) * stage.point_count
