"""Has a stage that is busy computing fetch the memory that would otherwise be waited for."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import Schedule
from fusel.backends.cpu.tiling import profile_stage
from fusel.index.expr import Binding, Expr, delinearize, linearize, recombine, weighted_sum
from fusel.loops import ir
from fusel.loops.elements import storage_type
from fusel.loops.members import Member
from fusel.loops.points import CACHE_LINE, Memory, Ranges
from fusel.loops.sizes import ceiling
from fusel.loops.transform import stride_between_edges
from fusel.native.types import U8
from fusel.native.value import Value

_LEAST_BYTES = 1 << 20
_FEWEST_LINES = 32
_MOST_IN_A_STEP = 2  # Where rows are so few that more would be needed, memory is the limit anyway.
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


class NextPanel:
    """While a product's rows reuse one panel of weights, fetches what the next is made from.

    The lines are spread evenly over the steps of all the rows, since memory cannot deliver them in a burst.
    """

    def __init__(self, memory: Memory, stage: ir.Stage, schedule: Schedule, panel: Ranges, cpu: Cpu) -> None:
        """`panel` has the ranges of the present one."""
        self._memory, self._schedule, self._panel = memory, schedule, panel
        self._steps = [*schedule.inner, *stage.reduced]
        self._sources: list[tuple[Value, list[tuple[int, int]]]] = []
        shared = schedule.shared
        if not shared or not stage.is_product or _shared_by_one_block(schedule):
            return
        for load in ir.operands_first([shared]):
            if isinstance(load, ir.Load) and load.buffer.byte_size > cpu.cache_bytes[0] and not load.operands:
                following = load.expr.substitute(_next_origin(stage, schedule, panel))
                if lines := _lines(load, panel):
                    count = load.buffer.byte_size // load.dtype.byte_size  # After the last comes the first.
                    start = memory.indices.address(
                        memory.pointers[load.buffer], recombine(following) % count, storage_type(load.dtype)
                    )
                    self._sources.append((start, lines))

    def fetch_share(self, step: Ranges) -> None:
        sizes = [self._schedule.block.get(axis, 1) for axis in self._steps]
        counts = [ceiling(self._panel[axis][1], size) for axis, size in zip(self._steps, sizes, strict=True)]
        taken = [(step[a][0] - self._panel[a][0]) // n for a, n in zip(self._steps, sizes, strict=True)]
        number, total = linearize(taken, counts), math.prod(counts)
        for start, lines in self._sources:
            extents, strides = zip(*lines, strict=True)
            each = ceiling(math.prod(extents), total)
            rate = ceiling(math.prod(extents) * _FRACTION, total * each)
            for turn in range(each if each <= _MOST_IN_A_STEP else 0):
                line = delinearize((number * each + turn) * rate // _FRACTION, extents)
                # An unaligned panel begins in a line that the last one brought, and ends in one more.
                offset = weighted_sum(zip(line, strides, strict=True), CACHE_LINE - 1)
                self._memory.f.prefetch(self._memory.indices.address(start, offset, U8), is_near=False)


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


def _lines(load: ir.Load, panel: Ranges) -> list[tuple[int, int]]:
    """The cache lines that a panel reads, as counts and byte strides, outermost first. None for a few."""
    spans = []
    for axis in sorted(load.variables & panel.keys(), key=lambda axis: axis.serial):
        stride = stride_between_edges(load, axis)
        if stride and stride > 0:
            spans.append((stride * load.dtype.byte_size, panel[axis][1]))
    run_bytes, runs = load.dtype.byte_size, []
    for stride, length in sorted(spans):
        if stride <= max(run_bytes, CACHE_LINE):
            run_bytes += stride * (length - 1)
        elif length > 1:
            runs.append((length, stride))
    lines = [*reversed(runs), (ceiling(run_bytes, CACHE_LINE), CACHE_LINE)]
    return lines if math.prod(count for count, _ in lines) >= _FEWEST_LINES else []
