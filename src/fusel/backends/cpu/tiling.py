"""What a group of stages costs when it runs tile by tile, and the tile size that makes it cheapest.

A tile is a task for one thread. Small tiles balance the load and keep intermediate values in cache; large
ones read shared operands less often and in longer runs. Fusion asks the same question to see whether two
groups should become one kernel.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import choose_schedule
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.lower import Lowered
from fusel.loops.members import Member
from fusel.loops.points import CACHE_LINE
from fusel.loops.sizes import even_size
from fusel.loops.transform import digit_stride, edges, panel_of, stride_between_edges
from fusel.loops.words import in_words

_VERSION_SHARE = 0.015  # What compiling the code again, for a smaller last tile, has to save.
_LOCAL_SHARE = 0.03  # What a tile has to save for each `private_bytes` that it takes beyond the first.


def traffic_cycles(byte_count: float, footprint: float, cpu: Cpu) -> float:
    return byte_count * cpu.byte_cycles[bisect_left(cpu.trusted_bytes, footprint)]


@dataclass(frozen=True)
class AxisProfile:
    extent: int
    step: int  # Of the register block that the stage would like.
    unit: int  # Of any register block: the lanes along a vector axis, and 1 along the others.


@dataclass(frozen=True)
class StageProfile:
    cycles: float
    axes: dict[int, AxisProfile]  # By position, for the axes that can be tiled.
    touched_bytes: dict[ir.Buffer, int]
    digits: dict[tuple[ir.Buffer, int], int]  # The stride of each axis that partitions a buffer.
    cut_cycles: dict[tuple[ir.Buffer, int], float]  # What each further part of an axis costs, for a buffer.


@lru_cache(maxsize=4096)
def profile_stage(lowered: Lowered, cpu: Cpu) -> StageProfile:
    stage = lowered.stage
    by_buffer: dict[ir.Buffer, list[ir.Access]] = {}
    for access in stage.accesses:
        by_buffer.setdefault(access.buffer, []).append(access)
    touched = {
        buffer: min(buffer.element_count, sum(map(_distinct_count, accesses))) * buffer.dtype.byte_size
        for buffer, accesses in by_buffer.items()
    }
    schedule = choose_schedule(in_words(stage, cpu), cpu, repeats=1)
    packed = {
        n.buffer
        for n in ir.operands_first([schedule.packed] if schedule.packed else [])
        if isinstance(n, ir.Load)
    }
    digits, axes, cuts = {}, {}, defaultdict[tuple[ir.Buffer, int], float](float)
    for number, axis in enumerate(stage.axes):
        for buffer, accesses in by_buffer.items():
            if stride := digit_stride(accesses, axis):
                digits[buffer, number] = stride
            kinds = {access.variables: access for access in reversed(accesses)}.values()
            # A product reads its factors panel by panel, in one tile or in many.
            is_by_panel = schedule.shared and stage.is_product and axis is schedule.vector
            cuts[buffer, number] = sum(
                _cut_cycles(
                    access, stage.axes[: number + 1], touched[buffer] // len(kinds), buffer in packed, cpu
                )
                for access in kinds
                if not (is_by_panel and isinstance(access, ir.Load))
            )
        if stage.is_scatter:  # Each part goes through all the indices again.
            cuts[lowered.results[0], number] += (
                0 if any(axis in g.variables for g in stage.guards) else 4 * stage.point_count / axis.extent
            )
        if not stage.is_scatter or (lowered.results[0], number) in digits:
            step = schedule.block.get(axis, 1)
            if axis is schedule.vector and not stage.reduction:  # Two threads never write one cache line.
                step = CACHE_LINE // stage.stores[0].dtype.byte_size
            unit = schedule.lanes if axis is schedule.vector else 1
            if panel := next(filter(None, (panel_of(access.expr, axis) for access in stage.accesses)), None):
                step = unit = panel.width
            axes[number] = AxisProfile(axis.extent, step, unit)
    # The schedule was priced for computing every piece of a concatenation at every point.
    pieces = max(map(len, edges(stage).values()), default=0) + 1
    return StageProfile(schedule.cycles / (pieces if pieces > 4 else 1), axes, touched, digits, cuts)


def _distinct_count(access: ir.Access) -> int:
    return math.prod(axis.extent for axis in access.variables)


def _cut_cycles(
    access: ir.Access, axes: Sequence[Variable], byte_count: int, is_packed: bool, cpu: Cpu
) -> float:
    """For the last of `axes`. Neighbouring tiles differ in that, and share the others."""
    *outer, axis = axes
    if axis not in access.variables:
        footprint = byte_count / math.prod(each.extent for each in outer if each in access.variables)
        return traffic_cycles(byte_count, footprint, cpu) + byte_count / 12 * is_packed
    if panel_of(access.expr, axis):
        return 0
    stride = abs(stride_between_edges(access, axis) or 0) * access.dtype.byte_size
    runs = byte_count / (axis.extent * max(stride, CACHE_LINE // 16)) if stride else 0
    return runs * (cpu.run_cycles if byte_count > cpu.trusted_bytes[1] else 4)


@dataclass(frozen=True)
class Tiling:
    extents: tuple[int, ...]
    sizes: tuple[int, ...]
    cycles: float  # Of all tiles together.
    time: float  # What is minimised: the cycles, with a charge for uneven or absent threading.


def choose_tiling(members: Sequence[Member], private: set[Hashable], cpu: Cpu) -> Tiling:
    """`private` names the arrays that nothing outside the group reads, which exist only a tile at a time."""
    numbers: dict[Hashable, int] = {}

    def renamed(keys: Sequence[Hashable]) -> tuple[int, ...]:
        return tuple([numbers.setdefault(key, len(numbers)) for key in keys])

    plain = tuple(Member(m.lowered, renamed(m.operands), renamed(m.results), m.axes) for m in members)
    return _best_tiling(plain, frozenset(numbers[key] for key in private), cpu)


@lru_cache(maxsize=1024)  # The layers of a model ask the same questions again and again.
def _best_tiling(members: tuple[Member, ...], private: frozenset[Hashable], cpu: Cpu) -> Tiling:
    profiles = [profile_stage(member.lowered, cpu) for member in members]
    outside: dict[Hashable, int] = {}
    revisited = local_bytes = (
        0  # Bytes that a later stage of the same tile touches again; bytes of `private`.
    )
    kept: dict[Hashable, int] = {}
    seen: set[Hashable] = set()
    for member, profile in zip(members, profiles, strict=True):
        for key, buffer in member.arrays():
            byte_count = profile.touched_bytes.get(buffer, 0)
            if key not in private:
                outside[key] = max(outside.get(key, 0), byte_count)
            elif key not in seen:
                local_bytes += byte_count
            if key in private or key in seen:
                revisited += byte_count
                kept[key] = byte_count if all((buffer, axis) in profile.digits for axis in member.axes) else 0
            seen.add(key)
    fixed = sum(profile.cycles for profile in profiles) + sum(
        traffic_cycles(n, n, cpu) for n in outside.values()
    )
    axes = [
        _shared_axis(
            [(p.cycles, p.axes[member.axes[n]]) for member, p in zip(members, profiles, strict=True)]
        )
        for n in range(len(members[0].axes))
    ]
    cuts = [  # A private array is one run of memory in any tile.
        sum(
            profile.cut_cycles.get((buffer, member.axes[n]), 0)
            for member, profile in zip(members, profiles, strict=True)
            for key, buffer in member.arrays()
            if key not in private
        )
        for n in range(len(axes))
    ]
    extents, footprint = tuple(axis.extent for axis in axes), sum(kept.values())

    def estimate(sizes: tuple[int, ...]) -> Tiling:
        parts = [-(-extent // size) for extent, size in zip(extents, sizes, strict=True)]
        tasks, share = math.prod(parts), math.prod(sizes) / math.prod(extents)
        cycles = (
            fixed
            + traffic_cycles(revisited, footprint * share, cpu)
            + (tasks - 1) * cpu.task_cycles * len(members)
        )
        cycles += sum(cut * (count - 1) for cut, count in zip(cuts, parts, strict=True))
        cycles *= 1 + _LOCAL_SHARE * max(0, local_bytes * share / cpu.private_bytes - 1)
        versions = math.prod(1 + (extent % size > 0) for extent, size in zip(extents, sizes, strict=True))
        time = cycles * (1 + _VERSION_SHARE * (versions - 1))
        is_parallel = tasks > 1 and fixed >= cpu.parallel_cycles
        return Tiling(
            extents, sizes, cycles, time * (0.5 + share / 2) + cpu.launch_cycles if is_parallel else time
        )

    best = current = estimate(extents)
    while fixed >= cpu.parallel_cycles and current.time < 2 * best.time:
        # Rather than too much memory, a tile has less than a whole register block.
        is_large = local_bytes * math.prod(current.sizes) > cpu.private_bytes * math.prod(extents)
        finer = [replace(axis, step=axis.unit) for axis in axes] if is_large else axes
        halved = [
            _halve(current.sizes, n, axis if current.sizes[n] > axis.step else finer[n])
            for n, axis in enumerate(axes)
            if current.sizes[n] > finer[n].step
        ]
        if not halved:
            break
        current = min(map(estimate, halved), key=lambda tiling: tiling.time)
        best = current if current.time < best.time else best
    return best


def _shared_axis(views: Sequence[tuple[float, AxisProfile]]) -> AxisProfile:
    """One axis as all stages see it; those that take little of the time have no say in the step."""
    total = sum(cycles for cycles, _ in views)
    steps = [axis.step for cycles, axis in views if cycles >= total / (4 * len(views))]
    step = math.lcm(*steps) if math.lcm(*steps) <= 4 * max(steps) else max(steps)
    unit = max(axis.unit for cycles, axis in views if axis.step in steps)
    return AxisProfile(views[0][1].extent, step, unit)


def _halve(sizes: tuple[int, ...], number: int, axis: AxisProfile) -> tuple[int, ...]:
    """Tiles of one size need their code only once, which is worth an uneven register block in each."""
    half = -(-sizes[number] // (2 * axis.step)) * axis.step
    size = even_size(axis.extent, half, axis.step)
    if axis.extent % size:
        divisor = even_size(axis.extent, min(half * 9 // 8, sizes[number] - 1), axis.unit)
        size = divisor if axis.extent % divisor == 0 and 2 * axis.step <= divisor < sizes[number] else size
    return (*sizes[:number], size, *sizes[number + 1 :])
