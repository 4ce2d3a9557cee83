"""What a group of stages costs when it runs tile by tile, and the tile size that makes it cheapest.

A tile is a task for one thread. Small tiles balance the load and keep intermediate values in cache; large
ones read shared operands less often and in longer runs. Fusion asks the same question to see whether two
groups should become one kernel.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from operator import attrgetter, mul
from typing import NamedTuple

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import choose_schedule
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.lower import Lowered
from fusel.loops.members import Member
from fusel.loops.points import CACHE_LINE
from fusel.loops.sizes import ceiling, even_size
from fusel.loops.transform import digit_stride, edges, panel_of, stride_between_edges
from fusel.loops.words import in_words

_VERSION_SHARE = 0.015  # What compiling the code again, for a smaller last tile, has to save.
_LOCAL_SHARE = 0.03  # What a tile has to save for each `private_bytes` that it takes beyond the first.
_LONG_AXIS, _WIDEST_BLOCK = 1 << 15, 4  # Such an axis is cut between blocks of any width, in vectors.
_ENOUGH_TASKS = 64  # A kernel with fewer is cut further, for machines with many cores,
_MOST_SPENT = 0.04  # if that adds no more than this share to its cycles,
_IDLE_WEIGHT = 2  # and each percent added takes half a percent of the whole off a tile.
_TIME = attrgetter("time")


def traffic_cycles(byte_count: float, footprint: float, cpu: Cpu) -> float:
    return byte_count * cpu.byte_cycles[bisect_left(cpu.trusted_bytes, footprint)]


class AxisProfile(NamedTuple):
    extent: int
    step: int  # Of the register block that the stage would like.
    unit: int  # Of any register block: the lanes along a vector axis, and 1 along the others.


@dataclass(frozen=True)
class Panels:
    """Of a product's shared factor, which is read a panel at a time."""

    axis: int
    buffers: frozenset[ir.Buffer]
    rereading: dict[int, float]  # The part of each axis's `cut_cycles` that goes to fetching them again.


@dataclass(frozen=True)
class StageProfile:
    cycles: float
    axes: dict[int, AxisProfile]  # By position, for the axes that can be tiled.
    touched_bytes: dict[ir.Buffer, int]
    digits: dict[tuple[ir.Buffer, int], int]  # The stride of each axis that partitions a buffer.
    cut_cycles: dict[tuple[ir.Buffer, int], float]  # What each further part of an axis costs, for a buffer.
    panels: Panels | None
    packing: dict[int, float]  # The cycles to pack a factor, for each axis along which tiles do that again.


def profile_stage(lowered: Lowered, cpu: Cpu) -> StageProfile:
    profile: StageProfile | None = lowered.notes.get(cpu)
    return profile or lowered.notes.setdefault(cpu, _profile(lowered, cpu))


def _profile(lowered: Lowered, cpu: Cpu) -> StageProfile:
    stage = lowered.stage
    by_buffer: dict[ir.Buffer, list[ir.Access]] = {}
    for access in stage.accesses:
        by_buffer.setdefault(access.buffer, []).append(access)
    touched = {
        buffer: min(buffer.element_count, sum(map(_distinct_count, accesses))) * buffer.dtype.byte_size
        for buffer, accesses in by_buffer.items()
    }
    schedule = choose_schedule(in_words(stage, cpu), cpu, repeats=1)
    factor = ir.operands_first([schedule.shared] if schedule.shared else [])
    shared = frozenset(node.buffer for node in factor if isinstance(node, ir.Load))
    panels, digits, axes = None, {}, {}
    rereading: dict[int, float] = defaultdict(float)
    packing: dict[int, float] = defaultdict(float)
    cuts: dict[tuple[ir.Buffer, int], float] = defaultdict(float)
    kinds_of = {
        buffer: {x.variables: x for x in reversed(each)}.values() for buffer, each in by_buffer.items()
    }
    for number, axis in enumerate(stage.axes):
        # A product reads its factors panel by panel, in one tile or in many.
        if is_by_panel := schedule.shared and stage.is_product and axis is schedule.vector:
            panels = Panels(number, shared, rereading)
        for buffer, accesses in by_buffer.items():
            if stride := digit_stride(accesses, axis):
                digits[buffer, number] = stride
            for access in (kinds := kinds_of[buffer]):
                if is_by_panel and isinstance(access, ir.Load):
                    continue
                byte_count = touched[buffer] // len(kinds)
                cuts[buffer, number] += (
                    cycles := _cut_cycles(access, stage.axes[: number + 1], byte_count, cpu)
                )
                if buffer in shared and axis not in access.variables:
                    rereading[number] += cycles
                    if schedule.packed:
                        packing[number] += byte_count / 12
        if stage.is_scatter:  # Each part goes through all the indices again.
            cuts[lowered.results[0], number] += (
                0 if any(axis in g.variables for g in stage.guards) else 4 * stage.point_count / axis.extent
            )
        if not stage.is_scatter or (lowered.results[0], number) in digits:
            step = schedule.block.get(axis, 1)
            if axis is schedule.vector and not stage.reduction:  # Two threads never write one cache line.
                line = CACHE_LINE // stage.stores[0].dtype.byte_size
                step = math.lcm(line, _WIDEST_BLOCK * schedule.lanes if axis.extent >= _LONG_AXIS else 1)
            unit = schedule.lanes if axis is schedule.vector else 1
            if panel := next(filter(None, (panel_of(access.expr, axis) for access in stage.accesses)), None):
                step = unit = panel.width
            axes[number] = AxisProfile(axis.extent, step, unit)
    # The schedule was priced for computing every piece of a concatenation at every point.
    pieces = max(map(len, edges(stage).values()), default=0) + 1
    cycles = schedule.cycles / (pieces if pieces > 4 else 1)
    return StageProfile(cycles, axes, touched, digits, cuts, panels, packing)


def _distinct_count(access: ir.Access) -> int:
    return math.prod(axis.extent for axis in access.variables)


def _cut_cycles(access: ir.Access, axes: Sequence[Variable], byte_count: int, cpu: Cpu) -> float:
    """For the last of `axes`. Neighbouring tiles differ in that, and share the others."""
    *outer, axis = axes
    if axis not in access.variables:
        footprint = byte_count / math.prod(each.extent for each in outer if each in access.variables)
        return traffic_cycles(byte_count, footprint, cpu)
    if panel_of(access.expr, axis):
        return 0
    stride = abs(stride_between_edges(access, axis) or 0) * access.dtype.byte_size
    runs = byte_count / (axis.extent * max(stride, CACHE_LINE // 16)) if stride else 0
    return runs * (cpu.run_cycles if byte_count > cpu.trusted_bytes[1] else 4)


class Tiling(NamedTuple):
    extents: tuple[int, ...]
    sizes: tuple[int, ...]
    cycles: float  # Of all tiles together.
    time: float  # What is minimised: the cycles, with a charge for uneven or absent threading.
    tasks: int
    slowest: int  # The axis that changes least often from task to task. The others keep their order.

    @property
    def time_on_many(self) -> float:
        return self.cycles * (1 + _IDLE_WEIGHT * math.prod(self.sizes) / math.prod(self.extents))


def choose_tiling(members: Sequence[Member], private: set[Hashable], cpu: Cpu) -> Tiling:
    """`private` names the arrays that nothing outside the group reads, which exist only a tile at a time."""
    return _Group(members, private, cpu).best


def final_tiling(members: Sequence[Member], private: set[Hashable], cpu: Cpu) -> Tiling:
    """The same, with more tasks where they cost little. Fusion need not ask this of all that it tries."""
    return _Group(members, private, cpu).finest()


class _Group:
    def __init__(self, members: Sequence[Member], private: set[Hashable], cpu: Cpu) -> None:
        self.cpu, self.private = cpu, private
        self.stages = stages = [(member, profile_stage(member.lowered, cpu)) for member in members]
        self.revisited = 0  # Bytes that a later stage of the same tile touches again.
        self.local_bytes = 0  # Of `private`.
        outside: dict[Hashable, int] = {}
        kept: dict[Hashable, int] = {}
        seen: set[Hashable] = set()
        self.cuts = cuts = [0.0] * len(members[0].axes)
        for member, profile in stages:
            for key, buffer in member.arrays():
                byte_count = profile.touched_bytes.get(buffer, 0)
                if key not in private:  # A private array is one run of memory in any tile.
                    outside[key] = max(outside.get(key, 0), byte_count)
                    for n, axis in enumerate(member.axes):
                        cuts[n] += profile.cut_cycles.get((buffer, axis), 0)
                elif key not in seen:
                    self.local_bytes += byte_count
                if key in private or key in seen:
                    self.revisited += byte_count
                    is_divided = all((buffer, axis) in profile.digits for axis in member.axes)
                    kept[key] = byte_count if is_divided else 0
                seen.add(key)
        cycles = [profile.cycles for _, profile in stages]
        self.fixed = sum(cycles) + sum([traffic_cycles(n, n, cpu) for n in outside.values()])
        # Stages that take little of the time have no say in the steps.
        have_say = [each >= sum(cycles) / (4 * len(cycles)) for each in cycles]
        views = [[profile.axes[axis] for axis in member.axes] for member, profile in stages]
        self.axes = [_shared_axis(each, have_say) for each in zip(*views, strict=True)]
        self.packings = [  # Every tile packs again, whichever of these axes it differs along.
            (
                max(profile.packing.values()),
                [n for n, axis in enumerate(member.axes) if axis in profile.packing],
            )
            for member, profile in stages
            if profile.packing
        ]
        self.extents, self.footprint = tuple(axis.extent for axis in self.axes), sum(kept.values())
        self.volume = math.prod(self.extents)
        self.best = self._search()

    def _estimate(self, sizes: tuple[int, ...], correction: float = 0, slowest: int = 0) -> Tiling:
        cpu, tasks, volume, versions, cutting = self.cpu, 1, 1, 1, 0.0
        for extent, size, cut in zip(self.extents, sizes, self.cuts, strict=True):
            count, left_over = divmod(extent, size)
            if left_over:
                count, versions = count + 1, versions * 2
            tasks, volume, cutting = tasks * count, volume * size, cutting + cut * (count - 1)
        share = volume / self.volume
        cycles = self.fixed + correction + traffic_cycles(self.revisited, self.footprint * share, cpu)
        cycles = cycles + (tasks - 1) * cpu.task_cycles * len(self.stages) + cutting
        for packing, rows in self.packings:
            cycles += packing * (math.prod([ceiling(self.extents[n], sizes[n]) for n in rows]) - 1)
        if self.local_bytes * share > cpu.private_bytes:
            cycles *= 1 + _LOCAL_SHARE * (self.local_bytes * share / cpu.private_bytes - 1)
        time = cycles * (1 + _VERSION_SHARE * (versions - 1))
        if tasks > 1 and self.fixed >= cpu.parallel_cycles:
            time = time * (0.5 + share / 2) + cpu.launch_cycles
        return Tiling(self.extents, sizes, cycles, time, tasks, slowest)

    def _halved(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        # Rather than too much memory, a tile has less than a whole register block.
        is_large = self.local_bytes * math.prod(sizes) > self.cpu.private_bytes * self.volume
        halved = []
        for n, (size, (extent, step, unit)) in enumerate(zip(sizes, self.axes, strict=True)):
            if size > (unit if is_large else step):
                half = _half(size, extent, step if size > step else unit, unit)
                halved.append((*sizes[:n], half, *sizes[n + 1 :]))
        return halved

    def _search(self) -> Tiling:
        best = current = self._estimate(self.extents)
        while self.fixed >= self.cpu.parallel_cycles and current.time < 2 * best.time:
            if not (halved := self._halved(current.sizes)):
                break
            current = min(map(self._estimate, halved), key=_TIME)
            best = current if current.time < best.time else best
            if self._least_time(current) >= best.time:
                break
        return best

    def _least_time(self, tiling: Tiling) -> float:
        """Of any that is finer, and finds all that it revisits in the nearest cache."""
        cpu, counts = self.cpu, map(ceiling, self.extents, tiling.sizes)
        cycles = self.fixed + traffic_cycles(self.revisited, 0, cpu) + sum(map(mul, self.cuts, counts))
        cycles += tiling.tasks * cpu.task_cycles * len(self.stages) - sum(self.cuts)
        return cycles / 2 + cpu.launch_cycles

    def finest(self) -> Tiling:
        """It needs no more code than the best, and has no task that is hardly longer than its launch."""
        best = finest = current = self.best
        if not 1 < best.tasks < _ENOUGH_TASKS:
            return best
        member, profile = max(self.stages, key=lambda stage: stage[1].cycles)
        estimate = self._by_panels(member, profile) or self._estimate
        rows = [
            n for n, axis in enumerate(member.axes) if profile.panels and axis in profile.panels.rereading
        ]

        def blocks(tiling: Tiling) -> int:
            return math.prod(ceiling(tiling.sizes[n], self.axes[n].step) for n in rows)

        while current.tasks < 2 * _ENOUGH_TASKS:
            finer = [
                tiling
                for tiling in map(estimate, self._divided(current.sizes))
                if 2 * tiling.tasks * self.cpu.launch_cycles
                <= tiling.cycles
                <= best.cycles * (1 + _MOST_SPENT)
                # A panel for one register block is neither fetched ahead nor used while it is near.
                if blocks(tiling) >= min(2, blocks(best))
            ]
            if not finer:
                break
            current = min(finer, key=lambda tiling: tiling.time_on_many)
            finest = min(finest, current, key=lambda tiling: tiling.time_on_many)
        return finest

    def _divided(self, sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """With the next size along each axis that leaves no more over, and no vector without its pair."""
        pair = 2 * self.cpu.lanes
        for n, (axis, size) in enumerate(zip(self.axes, sizes, strict=True)):
            step = math.lcm(axis.step, pair) if axis.unit > 1 and size % pair == 0 else axis.step
            counts = range(ceiling(axis.extent, size) + 1, min(axis.extent // step, 2 * _ENOUGH_TASKS) + 1)
            even = next((axis.extent // count for count in counts if axis.extent % (count * step) == 0), None)
            if self.extents[n] % self.best.sizes[n] and size >= 2 * step:
                even = size // (2 * step) * step
            if even:
                yield (*sizes[:n], even, *sizes[n + 1 :])

    def _by_panels(self, member: Member, profile: StageProfile) -> Callable[[tuple[int, ...]], Tiling] | None:
        """Prices the order in which all rows of a product use some panels, before any uses the next."""
        panels, cpu, near_bytes = profile.panels, self.cpu, self.cpu.trusted_bytes[1]
        if not panels or panels.axis not in member.axes:
            return None
        n, factor = (
            member.axes.index(panels.axis),
            sum(map(profile.touched_bytes.__getitem__, panels.buffers)),
        )
        rows = sum(profile.touched_bytes.get(x, 0) for x in member.lowered.operands) - factor
        is_private = any(key in self.private and x in panels.buffers for key, x in member.arrays())
        if is_private or (
            rows > near_bytes and self.best.tasks > ceiling(self.extents[n], self.best.sizes[n])
        ):
            return None  # Those tiles keep their rows in cache instead.

        def waiting(tiles: int) -> float:
            """The first of the tiles that use a panel has to hide its whole way from memory."""
            busy = profile.cycles / tiles
            return math.cbrt(busy**3 + (factor * cpu.byte_cycles[-1]) ** 3) - busy

        def estimate(sizes: tuple[int, ...]) -> Tiling:
            if factor * sizes[n] > near_bytes * self.extents[n]:
                return self._estimate(sizes)
            parts = dict(zip(member.axes, map(ceiling, self.extents, sizes), strict=True))
            cuts = [(parts[axis], cycles) for axis, cycles in panels.rereading.items() if axis in parts]
            saved = sum((count - 1) * cycles for count, cycles in cuts)
            waited = waiting(math.prod(count for count, _ in cuts)) - waiting(1)
            return self._estimate(sizes, min(0, waited - saved), n)

        return estimate


def _shared_axis(views: Sequence[AxisProfile], have_say: Sequence[bool]) -> AxisProfile:
    """One axis as all stages see it."""
    steps = [axis.step for axis in compress(views, have_say)]
    step = math.lcm(*steps) if math.lcm(*steps) <= 4 * max(steps) else max(steps)
    return AxisProfile(views[0].extent, step, max([axis.unit for axis in views if axis.step in steps]))


@lru_cache(maxsize=4096)
def _half(size: int, extent: int, step: int, unit: int) -> int:
    """Tiles of one size need their code only once, which is worth an uneven register block in each."""
    most = ceiling(size, 2 * step) * step
    half = even_size(extent, most, step)
    if extent % half:
        divisor = even_size(extent, min(most * 9 // 8, size - 1), unit)
        return divisor if extent % divisor == 0 and 2 * step <= divisor < size else half
    return half
