"""Writes the loops over a stage's register blocks, and what each block does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from fusel.backends.cpu.schedule import Schedule
from fusel.index.expr import ZERO, Variable
from fusel.loops import ir
from fusel.loops.points import Block, Memory, Point, Ranges, vector_pieces
from fusel.loops.reducers import Reducer
from fusel.native import function
from fusel.native.value import Value

Trips = Mapping[Variable, Value]  # The whole blocks along an axis, where only the running code knows them.
Fetchers = Sequence[Callable[[], None]]
Accumulators = dict[tuple[int, ...], list[list[function.Variable]]]  # By result point, then by way.


class Blocks:
    def __init__(
        self, memory: Memory, stage: ir.Stage, schedule: Schedule, trips: Trips | None = None
    ) -> None:
        self.memory = memory
        self.f = memory.f
        self.stage = stage
        self.schedule = schedule
        self.trips = trips or {}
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
        trips, variable = self.trips.get(axis), self.memory.indices.variable
        if count:
            with self.f.repeat(count if trips is None else trips) as counter:
                # Another caller may make more trips, and a counter with one value would fold away.
                position = start + variable(counter, count if trips is None else count + 1) * step
                yield from self.loops(axes[1:], {**ranges, axis: (position, step)}, steps)
        if left_over:
            position = start + (count if trips is None else variable(trips, count + 1)) * step
            yield from self.loops(axes[1:], {**ranges, axis: (position, left_over)}, steps)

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
                for inner in self._store_blocks(stage.axes[depth:], ranges):
                    block = self.block(inner, stage.axes)
                    for point in block.points():
                        _run_point(block, point, nodes, stage.stores)

    def _store_blocks(self, axes: Sequence[Variable], ranges: Ranges) -> Iterator[Ranges]:
        """What is left over of a square is loaded lane by lane, and so is not worth unrolling."""
        schedule = self.schedule
        for block in self.loops(axes, ranges, schedule.block):
            if schedule.is_square and any(block[axis][1] < size for axis, size in schedule.block.items()):
                rows = [axis for axis in schedule.block if axis is not schedule.vector]
                yield from Blocks(self.memory, self.stage, schedule).loops(rows, block, {})
            else:
                yield block

    def emit_sweep(self, ranges: Ranges, is_first: Value | None, ahead: Fetchers, is_far: bool) -> None:
        """Add these ranges' terms to their results. `is_first` is None if there is no other sweep."""
        for block in self.loops(self.stage.axes, ranges, self.schedule.block):
            self._reduce_block(block, is_first, ahead, is_far)

    def _reduce_block(self, ranges: Ranges, is_first: Value | None, ahead: Fetchers, is_far: bool) -> None:
        """One sweep for one block of results, which are summed in registers and then added to memory."""
        f, stage, reduction, schedule = self.f, self.stage, self.stage.reduction, self.schedule
        assert reduction
        reducer = Reducer(stage)
        results = self.block(ranges, stage.axes)
        places = list(results.points())
        prepared = ir.operands_first([*reduction.initial, *reduction.results[0].operands])

        def so_far(place: Point) -> list[Value]:
            initial = [place.values[node] for node in reduction.initial]
            if is_first is None:
                return initial
            stored = [results.load(result, place) for result in reduction.results]
            return [f.select(is_first, *pair) for pair in zip(initial, stored, strict=True)]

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
        self._accumulate(reducer, ranges, accumulators, ahead)
        finished = []
        for place in places:
            ways = accumulators[_result_key(stage, place)]
            totals = reducer.merge_all(f, [[variable.get() for variable in way] for way in ways])
            if schedule.vector in stage.reduced:
                totals = reducer.merge_lanes(f, totals)
            if reducer.has_identity and not (reducer.is_initial_neutral and is_first is None):
                totals = reducer.merge(f, so_far(place), totals)
            finished.append(totals)
        for result, values in zip(reduction.results, zip(*finished, strict=True), strict=True):
            results.store_all(result, values, places)

    def _accumulate(
        self, reducer: Reducer, ranges: Ranges, accumulators: Accumulators, ahead: Fetchers
    ) -> None:
        f, stage, reduction = self.f, self.stage, self.stage.reduction
        assert reduction
        nodes = _inputs(stage.stores, reduction.terms)
        for inner in self.loops(stage.reduced, ranges, self.schedule.block):
            for fetch in ahead:
                fetch()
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
