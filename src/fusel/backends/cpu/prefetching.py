"""Has a stage that is busy computing fetch the memory that would otherwise be waited for."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import Schedule
from fusel.backends.cpu.tiling import profile_stage
from fusel.index.expr import Binding, Expr, delinearize, linearize, recombine
from fusel.loops import ir
from fusel.loops.elements import storage_type
from fusel.loops.members import Member
from fusel.loops.points import CACHE_LINE, Memory, Ranges
from fusel.loops.sizes import ceiling
from fusel.loops.transform import stride_between_edges
from fusel.native.types import S64, U64
from fusel.native.value import Value

_LEAST_BYTES = 1 << 20
_FEWEST_LINES = 32
_MOST_IN_A_STEP = 2
_FOLLOWED_BYTES = 2048  # From this stride on, the hardware fetches nothing ahead.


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
    """Cache lines, of which each step fetches an even share, since memory cannot deliver a burst."""

    shape: tuple[int, ...]  # The fetches in a step. Then the lines along each side but the outermost.
    # The first line; the bytes of a fetch, were all lines one run; the strides of all sides but the last.
    values: tuple[Value, ...]

    def fetcher(self, first_step: Value) -> Callable[[], None]:
        """What each step calls."""
        (each, *counts), (start, rate, *strides), f = self.shape, self.values, first_step.function
        lengths = [count * (1 if n else CACHE_LINE) for n, count in enumerate(reversed(counts))]
        steps = [f.constant(S64, 1), *reversed(strides)]
        progress = f.variable(first_step * rate * each)

        def fetch() -> None:
            for _ in range(each):
                progress.set((done := progress.get()) + rate)
                rest, address = done.bitcast(U64), start
                for length, stride in zip(lengths, steps, strict=False):
                    address, rest = f.address(address, (rest % length).bitcast(S64) * stride), rest / length
                f.prefetch(f.address(address, rest.bitcast(S64) * steps[-1]), is_near=False)

        return fetch


def next_panel(memory: Memory, stage: ir.Stage, schedule: Schedule, panel: Ranges, cpu: Cpu) -> list[Lines]:
    """What the panel after the one of these ranges is made from, if rows reuse each for long enough.

    Where the loops are too short for it all, memory is the limit anyway.
    """
    if not schedule.shared or not stage.is_product or _shared_by_one_block(schedule):
        return []
    by_buffer: dict[ir.Buffer, list[ir.Load]] = {}
    for load in ir.operands_first([schedule.shared]):
        if isinstance(load, ir.Load) and load.buffer.byte_size > cpu.cache_bytes[0] and not load.operands:
            by_buffer.setdefault(load.buffer, []).append(load)
    found = []
    for load, *neighbours in by_buffer.values():
        spans = [(stride_between_edges(load, axis) or 0, length) for axis, (_, length) in panel.items()]
        # The other parts of a word lie at equal distances.
        spans += [(each.expr.constant - load.expr.constant, 1 + len(neighbours)) for each in neighbours[:1]]
        counts, strides = _lines(spans, load.dtype.byte_size)
        each = ceiling(math.prod(counts), steps := schedule.count_steps(panel))
        if math.prod(counts) >= _FEWEST_LINES and each <= _MOST_IN_A_STEP:
            first = recombine(load.expr.substitute(_next_origin(stage, schedule, panel)))
            first %= load.buffer.byte_size // load.dtype.byte_size  # After the last comes the first.
            start = memory.indices.address(memory.pointers[load.buffer], first, storage_type(load.dtype))
            # An unaligned run begins in a line that its neighbour brought, and ends in one more.
            start = memory.f.address(start, CACHE_LINE - 1)
            numbers = ceiling(math.prod(counts) * CACHE_LINE, steps * each), *strides[:-1]
            found.append(Lines((each, *counts[1:]), (start, *(memory.f.constant(S64, n) for n in numbers))))
    return found


def _lines(spans: Sequence[tuple[int, int]], size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The counts and strides of the lines that hold a box, given the stride and length of each side."""
    runs = [(1, size)]
    for stride, length in sorted(
        (stride * size, length) for stride, length in spans if stride > 0 and length > 1
    ):
        count, step = runs[-1]
        if len(runs) == 1 and stride <= max(step, CACHE_LINE):
            runs[0] = 1, step + stride * (length - 1)
        elif stride == count * step:
            runs[-1] = count * length, step
        else:
            runs.append((length, stride))
    runs[0] = ceiling(runs[0][1], CACHE_LINE), CACHE_LINE
    counts, strides = zip(*reversed(runs), strict=True)
    return counts, strides


def next_rows(stage: ir.Stage, schedule: Schedule, cpu: Cpu) -> Iterator[ir.Prefetch]:
    """For weights that a product reads only once. The hardware takes too long to follow each new row."""
    for load in stage.accesses if stage.is_product and not schedule.shared else ():
        if not isinstance(load, ir.Load) or load.operands or load.buffer.byte_size <= cpu.trusted_bytes[1]:
            continue
        is_read_once = all(
            schedule.block.get(a, 1) == a.extent for a in stage.axes if a not in load.variables
        )
        axes, steps = (
            (stage.axes, schedule.block)
            if schedule.vector in stage.reduced
            else (stage.reduced, schedule.sweep)
        )
        axis = next((axis for axis in reversed(axes) if steps.get(axis, 1) < axis.extent), None)
        if is_read_once and axis and (stride := load.stride(axis)) and schedule.lanes > 1:
            yield ir.Prefetch(load.buffer, load.expr + stride * steps.get(axis, 1), dtype=load.dtype)


def next_columns(stage: ir.Stage, schedule: Schedule, cpu: Cpu) -> Iterator[ir.Prefetch]:
    """For a large factor whose blocks take part of a line from each of its rows, as in `x.T @ y`.

    The hardware does not follow that. So each step fetches the line that the next block will begin.
    """
    if not (stage.reduction and stage.reduced and stage.is_product and schedule.shared):
        return
    for load in stage.reduction.terms:
        if not isinstance(load, ir.Load) or load.operands or load.buffer.byte_size <= cpu.trusted_bytes[2]:
            continue
        rows = [axis for axis in schedule.inner if load.stride(axis) == 1 and axis in schedule.block]
        step = (load.stride(stage.reduced[-1]) or 0) * load.dtype.byte_size
        if rows and schedule.vector not in load.variables and step >= _FOLLOWED_BYTES:
            ahead = schedule.block[rows[0]] + CACHE_LINE // load.dtype.byte_size
            yield ir.Prefetch(load.buffer, load.expr + ahead, dtype=load.dtype)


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
