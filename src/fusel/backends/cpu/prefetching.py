"""Has a stage that is busy computing fetch the memory that would otherwise be waited for."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import Schedule
from fusel.backends.cpu.tiling import profile_stage
from fusel.index.expr import Expr, linearize
from fusel.loops import ir
from fusel.loops.members import Member

_LEAST_BYTES = 1 << 20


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


def prefetch_next_panel(stage: ir.Stage, schedule: Schedule) -> Iterator[ir.Prefetch]:
    """While a product's rows reuse one panel of weights that come packed already, fetch the next."""
    vector = schedule.vector
    if not stage.is_product or vector not in stage.axes or not vector or not stage.reduced or schedule.packed:
        return
    for load in stage.accesses:
        rows = [axis for axis in stage.axes if axis not in load.variables]
        is_reused = any(axis.extent > schedule.block.get(axis, 1) for axis in rows)
        is_panel = (
            load.stride(vector) == 1
            and load.stride(stage.reduced[-1]) == vector.extent == schedule.block[vector]
        )
        if is_reused and is_panel and not load.operands and load.buffer.byte_size > _LEAST_BYTES // 4:
            yield ir.Prefetch(load.buffer, load.expr + vector.extent * math.prod(schedule.sweep.values()))
