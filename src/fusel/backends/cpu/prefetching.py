"""Has a stage that is busy computing fetch the memory that would otherwise be waited for."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import Schedule
from fusel.backends.cpu.tiling import profile_stage
from fusel.index.expr import ZERO, Binding, Expr, Variable, delinearize, linearize, recombine, weighted_sum
from fusel.loops import ir
from fusel.loops.elements import storage_type
from fusel.loops.indices import Indices
from fusel.loops.members import Member
from fusel.loops.points import CACHE_LINE, Memory, Ranges
from fusel.loops.sizes import ceiling
from fusel.loops.transform import stride_between_edges
from fusel.native.types import U8
from fusel.native.value import Value

_LEAST_BYTES = 1 << 20
_FEWEST_LINES = 32
_MOST_IN_A_STEP = 2
_FRACTION = 1 << 12


def plan_prefetches(
    members: Sequence[Member], busiest: Member, part: ir.Stage, axis: int, origin: Expr, cpu: Cpu
) -> Iterator[tuple[Hashable, ir.Prefetch]]:
    """For `part`, the busiest stage's share of a tile that starts at `origin` on the only axis that is cut.

    It fetches the next tile of what earlier stages read, and this tile of what later ones touch. Without this
    a row kernel takes turns: it waits for its row, computes with the bus idle, and waits to write.
    """
    loops, size = part.axes + part.reduced, part.axes[busiest.axes[axis]].extent
    point = linearize([loop.expr for loop in loops], [loop.extent for loop in loops])
    seen: set[Hashable] = set()
    is_earlier = True
    for member in members:
        is_earlier &= member is not busiest
        profile = profile_stage(member.lowered, cpu)
        for key, buffer in member.arrays():
            row = profile.digits.get((buffer, member.axes[axis]), 0)
            is_slab = row * profile.axes[member.axes[axis]].extent == buffer.element_count
            is_in_step = is_slab and row * size == part.point_count and buffer.byte_size > _LEAST_BYTES
            if is_in_step and key not in seen and member is not busiest:
                # A buffer of its own, since the stage may know the same one as another array.
                yield key, ir.Prefetch(replace(buffer), (origin + size * is_earlier) * row + point)
            seen.add(key)


@dataclass(frozen=True)
class Lines:
    """Cache lines from `start` on, as counts and strides in bytes, outermost first."""

    start: Value
    counts: tuple[int, ...]
    strides: tuple[int, ...]
    is_written: bool

    def share(self, total: int) -> int:
        return ceiling(math.prod(self.counts), total)

    def fetch(self, indices: Indices, number: Expr, total: int) -> None:
        """The share of one step among `total`."""
        f, each = self.start.function, self.share(total)
        rate = ceiling(math.prod(self.counts) * _FRACTION, total * each)
        with f.loop(0, each) if each > _MOST_IN_A_STEP else nullcontext() as counter:
            for turn in range(each) if counter is None else [indices.variable(counter, each)]:
                line = delinearize((number * each + turn) * rate // _FRACTION, self.counts)
                # An unaligned run begins in a line that its neighbour brought, and ends in one more.
                offset = weighted_sum(zip(line, self.strides, strict=True), CACHE_LINE - 1)
                f.prefetch(indices.address(self.start, offset, U8), is_near=False, is_written=self.is_written)


def lines_of(memory: Memory, access: ir.Access, first: Expr, lengths: Mapping[Variable, int]) -> list[Lines]:
    """What a box of these lengths touches from the element `first` on; nothing if that is little."""
    size = access.dtype.byte_size
    strides = {axis: stride_between_edges(access, axis) or 0 for axis in lengths if axis in access.variables}
    run_bytes, runs = size, []
    for stride, length in sorted(
        (stride * size, lengths[axis]) for axis, stride in strides.items() if stride > 0
    ):
        if stride <= max(run_bytes, CACHE_LINE):
            run_bytes += stride * (length - 1)
        elif length > 1:
            runs.append((length, stride))
    counts, steps = zip(*reversed(runs), (ceiling(run_bytes, CACHE_LINE), CACHE_LINE), strict=True)
    if math.prod(counts) < _FEWEST_LINES:
        return []
    start = memory.indices.address(memory.pointers[access.buffer], first, storage_type(access.dtype))
    return [Lines(start, counts, steps, not isinstance(access, ir.Load))]


def lines_of_stage(memory: Memory, stage: ir.Stage, buffers: Collection[ir.Buffer]) -> list[Lines]:
    """What one tile's part of a stage touches of these buffers."""
    axes = stage.axes + stage.reduced
    accesses = {access.buffer: access for access in stage.accesses if access.buffer in buffers}
    return [
        lines
        for access in accesses.values()
        if not any(isinstance(operand, ir.Start) for operand in access.operands)
        for lines in lines_of(
            memory,
            access,
            recombine(access.expr.substitute(dict.fromkeys(axes, ZERO))),
            {axis: axis.extent for axis in axes},
        )
    ]


def next_panel(memory: Memory, stage: ir.Stage, schedule: Schedule, panel: Ranges, cpu: Cpu) -> list[Lines]:
    """What the panel after the one of these ranges is made from, if rows reuse each for long enough."""
    if not schedule.shared or not stage.is_product or _shared_by_one_block(schedule):
        return []
    found, lengths = [], {axis: length for axis, (_, length) in panel.items()}
    for load in ir.operands_first([schedule.shared]):
        if isinstance(load, ir.Load) and load.buffer.byte_size > cpu.cache_bytes[0] and not load.operands:
            first = recombine(load.expr.substitute(_next_origin(stage, schedule, panel)))
            count = load.buffer.byte_size // load.dtype.byte_size  # After the last comes the first.
            found += lines_of(memory, load, first % count, lengths)
    return found


def spread(
    memory: Memory, sources: Sequence[Lines], loops: Sequence[tuple[Expr, int, int]], is_hot: bool
) -> None:
    """Fetch an even share in each trip of some loops, each given as its progress, length and step.

    Memory cannot deliver a burst. Where a hot loop is too short for all of it, memory is the limit anyway.
    """
    counts = [ceiling(length, step) for _, length, step in loops]
    for lines in sources:
        if not is_hot or lines.share(math.prod(counts)) <= _MOST_IN_A_STEP:
            number = linearize([done // step for done, _, step in loops], counts)
            lines.fetch(memory.indices, number, math.prod(counts))


def _shared_by_one_block(schedule: Schedule) -> bool:
    return all(axis.extent <= schedule.block.get(axis, 1) for axis in schedule.inner)


def _next_origin(stage: ir.Stage, schedule: Schedule, panel: Ranges) -> Binding:
    """The next step of the loops over sweeps and outer axes. After the last, the next tile's first."""
    axes = [*stage.reduced, *schedule.outer]
    sizes = [schedule.sweep.get(axis) or schedule.block.get(axis, 1) for axis in axes]
    counts = [ceiling(axis.extent, size) for axis, size in zip(axes, sizes, strict=True)]
    number = linearize([panel[axis][0] // size for axis, size in zip(axes, sizes, strict=True)], counts)
    tile, *following = delinearize(number + 1, [2, *counts])
    origin = {axis: position * size for axis, position, size in zip(axes, following, sizes, strict=True)}
    return origin | {axes[-1]: origin[axes[-1]] + tile * axes[-1].extent}
