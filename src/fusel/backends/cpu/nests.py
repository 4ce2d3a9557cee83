"""Writes a stage as its schedule lays it out: its regions, sweeps and panels, down to nests of blocks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusel.backends.cpu.blocks import Blocks, Trips
from fusel.backends.cpu.general_products import is_matrix_block, with_one_outer_loop
from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.prefetching import Lines, next_columns, next_panel, next_rows
from fusel.backends.cpu.scatters import plan_chunks
from fusel.backends.cpu.schedule import Example, Schedule, choose_schedule, in_memory_order, plainest_schedule
from fusel.backends.cpu.shared_nests import call_nest
from fusel.index.expr import ZERO, Variable, linearize
from fusel.loops import ir
from fusel.loops.kernel import UNPOLLED_CYCLES
from fusel.loops.points import Memory, Ranges
from fusel.loops.short_rows import LONGEST_INTERLEAVED, with_whole_rows
from fusel.loops.transform import cut_at_edges, merge_axes, restrict, substitute
from fusel.loops.words import in_words
from fusel.native.builder import Builder
from fusel.native.types import BOOL, S64
from fusel.native.value import Value

_WORTH_ANY_CALL = 20  # Times `called_cycles`. A task that long has time to call its smallest nests too.
_MANY_TERMS, _LONG_CHAIN = 64, 12
# Cold code keeps nothing in registers. These are its cycles for an operation in a chain, and beside others.
_COLD_LATENCY, _COLD_CYCLES = 16, 3


@dataclass(frozen=True)
class Heat:
    """How much a stage's time matters, and so how much code it deserves."""

    repeats: float  # How often it is expected to run.
    task_cycles: float = 0  # Of all that runs as often as it does.
    spare_cycles: float = 0  # So many more in one run of it would not be noticed in its kernel.
    # By region, of the first tile that was written. A rare kind of tile follows them.
    examples: dict[int, Example] = field(default_factory=dict)
    is_rare: bool = False
    has_many_products: bool = False


def emit_stage(memory: Memory, stage: ir.Stage, cpu: Cpu, heat: Heat, panel: Callable[[], Value]) -> None:
    """`panel` gives the memory for a packed operand."""
    repeats = heat.repeats
    for number, region in enumerate(_regions(stage, cpu, repeats)):
        example = heat.examples.get(number) if heat.is_rare else None
        nest = _Nest(memory, in_words(merge_axes(region), cpu), cpu, heat, panel, example)
        heat.examples.setdefault(number, Example(nest.stage, nest.schedule))
        if region.reduction:
            nest.emit_reduction()
        elif chunked := plan_chunks(nest.stage, cpu, repeats):
            chunk_repeats = repeats * nest.stage.point_count / math.prod(chunked.steps.values())
            for chunk in nest.blocks.loops(nest.stage.axes, nest.blocks.whole, chunked.steps):
                for part in chunked.parts(memory, chunk, panel()):
                    _Nest(memory, merge_axes(part), cpu, Heat(chunk_repeats), panel).blocks.emit_stores()
        else:
            nest.emit_stores()


def _regions(stage: ir.Stage, cpu: Cpu, repeats: float) -> Iterable[ir.Stage]:
    """Short rows are stored whole, if the search finds that quicker than a loop for each piece."""
    if (rows := with_whole_rows(stage)) is None:
        return cut_at_edges(stage)
    apart, whole = list(cut_at_edges(stage)), list(cut_at_edges(rows))
    lengths = (store.length for store in rows.stores if isinstance(store, ir.RowStore))
    shuffles = sum(n * min(n, LONGEST_INTERLEAVED) / 2 for n in lengths) * rows.point_count / cpu.lanes
    before, after = (
        sum(choose_schedule(merge_axes(region), cpu, repeats).cycles for region in regions)
        for regions in (apart, whole)
    )
    return whole if after + shuffles / cpu.issue_width < before else apart


class _Nest:
    def __init__(
        self,
        memory: Memory,
        stage: ir.Stage,
        cpu: Cpu,
        heat: Heat,
        panel: Callable[[], Value],
        example: Example | None = None,
    ) -> None:
        self.memory = memory
        self.f = memory.f
        self.stage = stage
        self.cpu = cpu
        self.heat = heat
        self.panel = panel
        self.schedule: Schedule = choose_schedule(stage, cpu, heat.repeats, example)
        self.blocks = Blocks(memory, stage, self.schedule)

    def _is_called(self, share: float) -> bool:
        """A function cannot be interrupted. So this notes its time, and the loops around the call poll."""
        cpu, cycles = self.cpu, self.schedule.cycles * share
        is_negligible = share == 1 and self.heat.task_cycles >= _WORTH_ANY_CALL * cpu.called_cycles
        if is_called := (is_negligible or cycles >= cpu.called_cycles) and cycles < UNPOLLED_CYCLES:
            self.f.note_long_call(int(cycles * 2 * cpu.issue_width))
        return is_called

    def _may_be_cold(self, schedule: Schedule, sizes: Mapping[Variable, int]) -> bool:
        """For a box of these sizes."""
        side_by_side = schedule.count_points({a: min(n, sizes[a]) for a, n in schedule.block.items()})
        cycles = max(_COLD_CYCLES, _COLD_LATENCY / side_by_side) * self.schedule.body_size
        return not self.stage.is_scatter and schedule.count_points(sizes) * cycles <= self.heat.spare_cycles

    def _cold_schedule(self, stage: ir.Stage, usual: Schedule) -> Schedule | None:
        """The one with the least code that would not be noticed."""
        sizes = {axis: axis.extent for axis in stage.axes}
        options = plainest_schedule(), usual.with_one_vector(), usual
        return next((each for each in options if self._may_be_cold(each, sizes)), None)

    def emit_stores(self) -> None:
        stage, schedule = self.stage, self.schedule
        if cold := self._cold_schedule(stage, schedule):
            self._call_stores(stage, cold, may_be_cold=True)
        elif stage.point_count == 1 or not self._is_called(1):
            self.blocks.emit_stores()
        elif not self._call_with_cold_tail():
            self._call_stores(stage, schedule, may_be_cold=False)

    def _call_with_cold_tail(self) -> bool:
        """Whole blocks then have the same function whatever is left over."""
        stage, schedule = self.stage, self.schedule
        if len(stage.axes) > 1 or not (tail := stage.point_count % math.prod(schedule.block.values())):
            return False
        (axis,) = stage.axes
        rest = restrict(stage, {axis: (ZERO + axis.extent - tail, tail)})
        cold = self._cold_schedule(rest, schedule.over({axis: rest.axes[0]}))
        if tail == axis.extent or not cold:
            return False
        whole = restrict(stage, {axis: (ZERO, axis.extent - tail)})
        self._call_stores(whole, schedule.over({axis: whole.axes[0]}), may_be_cold=False)
        self._call_stores(rest, cold, may_be_cold=True)
        return True

    def _call_stores(self, stage: ir.Stage, schedule: Schedule, may_be_cold: bool) -> None:
        def write(memory: Memory, stage: ir.Stage, trips: Trips, _: Sequence[Value]) -> None:
            self._tune(memory.f)
            Blocks(memory, stage, schedule, trips).emit_stores()

        call_nest(self.memory, stage, schedule, "stores", (), write, may_be_cold=may_be_cold)

    def _tune(self, f: Builder) -> None:
        """LLVM's model of Zen takes it up to a quarter longer, and only long chains gain from it."""
        is_short = self.stage.is_product or self.schedule.body_size < _LONG_CHAIN
        if is_short and self.cpu.cpu.startswith("znver") and not f.is_cold:
            f.attributes = ' "tune-cpu"="generic"'

    def emit_reduction(self) -> None:
        stage, schedule = self.stage, self.schedule
        fetches = (*next_rows(stage, schedule, self.cpu), *next_columns(stage, schedule, self.cpu))
        stage = replace(stage, stores=(*stage.stores, *fetches)) if fetches else stage
        for sweep in self.blocks.loops(stage.reduced, self.blocks.whole, schedule.sweep):
            is_first = None
            if any(sweep[axis][1] < axis.extent for axis in stage.reduced):
                is_first = self.memory.indices.value(sum((sweep[a][0] for a in stage.reduced), ZERO)).eq(0)
            for outer in self.blocks.loops(schedule.outer, sweep, schedule.block):
                packed = self._pack(schedule.packed, outer) if schedule.packed else stage
                ahead = next_panel(self.memory, stage, schedule, outer, self.cpu)
                share = math.prod(length for _, length in outer.values()) / stage.point_count
                is_called = self._is_called(share)
                steps = 0
                # What is left over of the rows is a nest of its own, so that any number of them share one.
                for part in (
                    _whole_and_left_over(outer, schedule) if is_called and schedule.shared else [outer]
                ):
                    told = _Sweep(is_first, ahead, self.f.constant(S64, steps))
                    if is_called:
                        self._call_sweep(packed, part, told)
                    else:
                        blocks = Blocks(self.memory, packed, schedule)
                        blocks.emit_sweep(part, is_first, told.fetchers(), self._are_results_far())
                    steps += schedule.count_steps(part)

    def _are_results_far(self) -> bool:
        """Another core may hold their lines, and giving them up takes as long as a block does."""
        assert self.stage.reduction
        is_shared = self.stage.reduction.results[0].buffer in self.memory.shared
        return is_shared and self.schedule.shared is not None

    def _call_sweep(self, stage: ir.Stage, ranges: Ranges, sweep: "_Sweep") -> None:
        # Where it costs nothing, a nest fetches its results needlessly rather than be written twice.
        is_long = math.prod(ranges[axis][1] for axis in stage.reduced) >= _MANY_TERMS
        is_far = self._are_results_far() or (is_long and self.schedule.shared is not None)
        part = restrict(stage, ranges)
        axes = dict(zip(stage.axes + stage.reduced, part.axes + part.reduced, strict=True))
        schedule = self.schedule.over(axes)
        part = _without_single_trips(part, schedule)
        if is_general := self.heat.has_many_products and is_matrix_block(part, schedule):
            part, schedule = with_one_outer_loop(part, schedule)
        if is_general and is_long:
            sweep, is_far = sweep.in_full(self.memory.pointers[part.accesses[0].buffer]), True

        def write(memory: Memory, stage: ir.Stage, trips: Trips, given: Sequence[Value]) -> None:
            self._tune(memory.f)
            blocks, inside = Blocks(memory, stage, schedule, trips), sweep.with_values(given)
            blocks.emit_sweep(blocks.whole, inside.is_first, inside.fetchers(), is_far)

        kind = "sweep", is_far, sweep.is_first is None, *(lines.shape for lines in sweep.ahead)
        covered = {axis: start.high - start.low + length for axis, (start, length) in ranges.items()}
        may_be_cold = self._may_be_cold(self.schedule, covered)
        call_nest(
            self.memory,
            part,
            schedule,
            kind,
            sweep.values(),
            write,
            is_general=is_general,
            may_be_cold=may_be_cold,
        )

    def _pack(self, node: ir.Node, ranges: Ranges) -> ir.Stage:
        """Copy what these ranges need of `node` to the panel, and return the stage that reads it there."""
        reduced = in_memory_order(self.stage.reduced, node)
        axes = [axis for axis in (*reduced, *self.schedule.outer) if axis in node.variables]
        axes.sort(key=lambda axis: axis is self.schedule.vector)
        lengths = [ranges[axis][1] for axis in axes]
        panel = ir.Buffer(node.dtype, math.prod(lengths))
        address = linearize([axis.expr - ranges[axis][0] for axis in axes], lengths)
        self.memory.pointers[panel] = self.panel()
        copy = ir.Stage(tuple(axes), (ir.Store(panel, address, [node]),))
        repeats = self.heat.repeats * math.prod(axis.extent for axis in axes) / panel.element_count
        emit_stage(
            self.memory,
            restrict(copy, {axis: ranges[axis] for axis in axes}),
            self.cpu,
            Heat(repeats),
            self.panel,
        )
        self.memory.unchanged[panel] = self.f.snapshot()
        return substitute(self.stage, {}, {}, stand_ins={node: ir.Load(panel, address)})


@dataclass(frozen=True)
class _Sweep:
    """What a pass over some results has to be told, beside its stage."""

    is_first: Value | None  # None for the only one.
    ahead: Sequence[Lines]
    first_step: Value  # Among all that fetch those lines.

    def fetchers(self) -> list[Callable[[], None]]:
        return [lines.fetcher(self.first_step) for lines in self.ahead]

    def in_full(self, harmless: Value) -> "_Sweep":
        """As one that may follow others, and that fetches something."""
        f = harmless.function
        is_first = f.constant(BOOL, True) if self.is_first is None else self.is_first
        return _Sweep(is_first, self.ahead or [Lines((1,), (harmless, f.constant(S64, 0)))], self.first_step)

    def values(self) -> list[Value]:
        flags = [] if self.is_first is None else [self.is_first]
        return [*flags, *(value for lines in self.ahead for value in (self.first_step, *lines.values))]

    def with_values(self, values: Sequence[Value]) -> "_Sweep":
        given, first_step, ahead = iter(values), self.first_step, []
        is_first = None if self.is_first is None else next(given)
        for lines in self.ahead:
            first_step = next(given)
            ahead.append(replace(lines, values=tuple(next(given) for _ in lines.values)))
        return _Sweep(is_first, ahead, first_step)


def _whole_and_left_over(ranges: Ranges, schedule: Schedule) -> list[Ranges]:
    parts = [ranges]
    for axis in schedule.inner:
        start, length = ranges[axis]
        if (left_over := length % schedule.block.get(axis, 1)) not in (0, length):
            spans = (start, length - left_over), (start + length - left_over, left_over)
            parts = [{**part, axis: span} for part in parts for span in spans]
    return parts


def _without_single_trips(stage: ir.Stage, schedule: Schedule) -> ir.Stage:
    axes, reduced = (
        tuple(axis for axis in each if axis.extent > 1 or axis is schedule.vector)
        for each in (stage.axes, stage.reduced)
    )
    is_same = len(axes) + len(reduced) == len(stage.axes) + len(stage.reduced)
    return stage if is_same else replace(stage, axes=axes, reduced=reduced)
