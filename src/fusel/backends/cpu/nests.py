"""Writes the loop nest of a stage, as its schedule lays it out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.prefetching import Lines, next_panel, next_rows
from fusel.backends.cpu.scatters import plan_chunks
from fusel.backends.cpu.schedule import Schedule, choose_schedule, in_memory_order
from fusel.index.expr import ZERO, Variable, linearize
from fusel.loops import ir
from fusel.loops.points import Block, Memory, Point, Ranges, vector_pieces
from fusel.loops.reducers import Reducer
from fusel.loops.short_rows import LONGEST_INTERLEAVED, with_whole_rows
from fusel.loops.sizes import ceiling
from fusel.loops.transform import cut_at_edges, merge_axes, restrict, substitute
from fusel.loops.words import in_words
from fusel.native import function
from fusel.native.value import Value

Accumulators = dict[tuple[int, ...], list[list[function.Variable]]]  # By result point, then by way.


def emit_stage(memory: Memory, stage: ir.Stage, cpu: Cpu, repeats: float, panel: Callable[[], Value]) -> None:
    """`panel` gives the memory for a packed operand."""
    for region in _regions(stage, cpu, repeats):
        nest = _Nest(memory, in_words(merge_axes(region), cpu), cpu, repeats, panel)
        if region.reduction:
            nest.emit_reduction()
        elif chunked := plan_chunks(nest.stage, cpu, repeats):
            chunk_repeats = repeats * nest.stage.point_count / math.prod(chunked.steps.values())
            for chunk in nest.loops(nest.stage.axes, nest.whole, chunked.steps):
                for part in chunked.parts(memory, chunk, panel()):
                    _Nest(memory, merge_axes(part), cpu, chunk_repeats, panel).emit_stores()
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
        self, memory: Memory, stage: ir.Stage, cpu: Cpu, repeats: float, panel: Callable[[], Value]
    ) -> None:
        self.memory = memory
        self.f = memory.f
        self.stage = stage
        self.cpu = cpu
        self.repeats = repeats
        self.panel = panel
        self.schedule: Schedule = choose_schedule(stage, cpu, repeats)
        self.whole: Ranges = {axis: (ZERO, axis.extent) for axis in stage.axes + stage.reduced}

    def loops(
        self, axes: Sequence[Variable], ranges: Ranges, steps: Mapping[Variable, int]
    ) -> Iterator[Ranges]:
        """Open a loop over each axis, and yield the ranges inside. What is left over gets code of its own."""
        if not axes:
            yield ranges
            return
        axis, step = axes[0], steps.get(axes[0], 1)
        start, length = ranges[axis]
        count, left_over = divmod(length, step)
        if count:
            with self.f.loop(0, count) as counter:
                position = start + self.memory.indices.variable(counter, count) * step
                yield from self.loops(axes[1:], {**ranges, axis: (position, step)}, steps)
        if left_over:
            yield from self.loops(axes[1:], {**ranges, axis: (start + count * step, left_over)}, steps)

    def block(self, ranges: Ranges, axes: Sequence[Variable]) -> Block:
        schedule, own = self.schedule, {axis: ranges[axis] for axis in axes}
        return Block(self.memory, own, schedule.vector, schedule.lanes, schedule.width)

    def emit_stores(self) -> None:
        stage, steps = self.stage, self.schedule.block
        tested = ir.operands_first(stage.guards)
        depth = max(
            (n + 1 for n, axis in enumerate(stage.axes) if any(axis in g.variables for g in tested)),
            default=0,
        )
        nodes = _inputs(stage.stores)
        for ranges in self.loops(stage.axes[:depth], self.whole, steps):
            with ExitStack() as guarded:
                if stage.guards:
                    block = self.block(ranges, stage.axes[:depth])
                    block.evaluate(tested, point := next(block.points()))
                    for guard in stage.guards:
                        guarded.enter_context(self.f.when(point.values[guard]))
                for inner in self.loops(stage.axes[depth:], ranges, steps):
                    block = self.block(inner, stage.axes)
                    for point in block.points():
                        _run_point(block, point, nodes, stage.stores)

    def emit_reduction(self) -> None:
        stage, schedule = self.stage, self.schedule
        stage = replace(stage, stores=(*stage.stores, *next_rows(stage, schedule, self.cpu)))
        for sweep in self.loops(stage.reduced, self.whole, schedule.sweep):
            for outer in self.loops(schedule.outer, sweep, schedule.block):
                packed = self._pack(schedule.packed, outer) if schedule.packed else stage
                ahead = partial(
                    self._fetch_panel, next_panel(self.memory, stage, schedule, outer, self.cpu), outer
                )
                for ranges in self.loops(schedule.inner, outer, schedule.block):
                    self._reduce_block(packed, ranges, ahead)

    def _fetch_panel(self, sources: Sequence[Lines], panel: Ranges, step: Ranges) -> None:
        for lines in sources:
            sizes = {
                axis: self.schedule.block.get(axis, 1) for axis in self.schedule.inner + self.stage.reduced
            }
            trips = [((step[a][0] - panel[a][0]) // n, ceiling(panel[a][1], n)) for a, n in sizes.items()]
            lines.fetch_share(self.memory.indices, trips)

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
        repeats = self.repeats * math.prod(axis.extent for axis in axes) / panel.element_count
        emit_stage(
            self.memory, restrict(copy, {axis: ranges[axis] for axis in axes}), self.cpu, repeats, self.panel
        )
        self.memory.unchanged[panel] = self.f.snapshot()
        return substitute(self.stage, {}, {}, stand_ins={node: ir.Load(panel, address)})

    def _reduce_block(self, stage: ir.Stage, ranges: Ranges, ahead: Callable[[Ranges], None]) -> None:
        """One sweep for one block of results, which are summed in registers and then added to memory."""
        f, reduction, schedule = self.f, stage.reduction, self.schedule
        assert reduction
        reducer = Reducer(stage)
        is_only_sweep = all(ranges[axis][1] == axis.extent for axis in stage.reduced)
        results = self.block(ranges, stage.axes)
        places = list(results.points())
        prepared = ir.operands_first([*reduction.initial, *reduction.results[0].operands])

        def so_far(place: Point) -> list[Value]:
            initial = [place.values[node] for node in reduction.initial]
            if is_only_sweep:
                return initial
            is_first = self.memory.indices.value(sum((ranges[axis][0] for axis in stage.reduced), ZERO)).eq(0)
            stored = [results.load(result, place) for result in reduction.results]
            return [f.select(is_first, *pair) for pair in zip(initial, stored, strict=True)]

        # Another core may hold the lines, and giving them up takes as long as the block does.
        is_far = schedule.shared is not None and reduction.results[0].buffer in self.memory.shared
        accumulators: Accumulators = {}
        for place in places:
            results.evaluate(prepared, place)
            if is_far:
                results.prefetch(reduction.results[0], place, is_written=True)
            if reducer.is_initial_neutral:
                seeds = [place.values[node] for node in reduction.initial]
            else:
                seeds = reducer.identities(f) if reducer.has_identity else so_far(place)
            lanes = place.lanes
            if schedule.vector and schedule.vector in stage.reduced:
                lanes = vector_pieces(ranges[schedule.vector][1], schedule.lanes, schedule.width)[0]
            ways = [[f.variable(f.splat(seed, lanes)) for seed in seeds] for _ in range(schedule.ways)]
            accumulators[_result_key(stage, place)] = ways
        self._accumulate(stage, reducer, ranges, accumulators, ahead)
        finished = []
        for place in places:
            ways = accumulators[_result_key(stage, place)]
            totals = reducer.merge_all(f, [[variable.get() for variable in way] for way in ways])
            if schedule.vector in stage.reduced:
                totals = reducer.merge_lanes(f, totals)
            if reducer.has_identity and not (reducer.is_initial_neutral and is_only_sweep):
                totals = reducer.merge(f, so_far(place), totals)
            finished.append(totals)
        for result, values in zip(reduction.results, zip(*finished, strict=True), strict=True):
            results.store_all(result, values, places)

    def _accumulate(
        self,
        stage: ir.Stage,
        reducer: Reducer,
        ranges: Ranges,
        accumulators: Accumulators,
        ahead: Callable[[Ranges], None],
    ) -> None:
        f, reduction = self.f, stage.reduction
        assert reduction
        nodes = _inputs(stage.stores, reduction.terms)
        for inner in self.loops(stage.reduced, ranges, self.schedule.block):
            ahead(inner)
            block = self.block(inner, stage.reduced + stage.axes)
            turns = dict.fromkeys(accumulators, 0)
            for point in block.points():
                _run_point(block, point, nodes, stage.stores)
                key = _result_key(stage, point)
                way = accumulators[key][turns[key] % self.schedule.ways]
                turns[key] += 1
                totals = [variable.get() for variable in way]
                terms = [point.values[term] for term in reduction.terms]
                lanes = totals[0].type.lanes
                if point.lanes < lanes:  # The end of a reduced axis, which adds to the first lanes only.
                    repeated = [min(lane, point.lanes - 1) for lane in range(lanes)]
                    terms = [
                        term if term.type.lanes == 1 else f.shuffle(term, None, repeated) for term in terms
                    ]
                for variable, old, new in zip(way, totals, reducer.step(f, totals, terms), strict=True):
                    if point.lanes < lanes:
                        picks = [lane + lanes * (lane >= point.lanes) for lane in range(lanes)]
                        new = f.shuffle(f.splat(new, lanes), old, picks)
                    variable.set(new)


def _inputs(stores: Sequence[ir.Store], others: Sequence[ir.Node] = ()) -> list[ir.Node]:
    return ir.operands_first([*others, *(operand for store in stores for operand in store.operands)])


def _run_point(block: Block, point: Point, nodes: Sequence[ir.Node], stores: Sequence[ir.Store]) -> None:
    """Every load comes before every store, so that a result may take the place of an operand."""
    block.evaluate(nodes, point)
    for store in stores:
        if isinstance(store, ir.Prefetch):
            block.prefetch(store, point)
        elif isinstance(store, ir.RowStore):
            block.store_rows(store, point)
        else:
            block.store(store, point.values[store.operands[0]], point)


def _result_key(stage: ir.Stage, point: Point) -> tuple[int, ...]:
    return tuple(point.offsets.get(axis, 0) for axis in stage.axes)
