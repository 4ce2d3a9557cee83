"""Writes one round of a loop or a reduction, as its schedule lays it out.

Threads with nothing to do skip the loads and stores, but take part in every shuffle and barrier.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fusel.backends.cuda.kernels.grids import Arrays
from fusel.backends.cuda.kernels.schedule import Schedule
from fusel.backends.cuda.kernels.threads import Packet, Team, locate
from fusel.backends.cuda.machine import WARP
from fusel.backends.cuda.nvptx import barrier, shuffle_across
from fusel.index.expr import ZERO, Expr, Variable
from fusel.loops import ir
from fusel.loops.points import Memory
from fusel.loops.reducers import Reducer
from fusel.loops.sizes import ceiling
from fusel.native.value import Value


def emit_round(team: Team, memory: Memory, stage: ir.Stage, schedule: Schedule, number: Expr) -> None:
    if stage.reduction:
        _Reduction(team, memory, stage, schedule).emit(number)
        return
    with team.within(number * team.size + team.thread, schedule.slots) as slot:
        Packet(memory, locate(slot, schedule.kept), schedule.vector, schedule.width).run(stage.stores)


class _Reduction:
    def __init__(self, team: Team, memory: Memory, stage: ir.Stage, schedule: Schedule) -> None:
        assert stage.reduction
        self.team, self.f = team, team.f
        self.memory = memory
        self.stores, self.reduction = stage.stores, stage.reduction
        self.reducer = Reducer(stage)
        self.schedule = schedule
        self.slots_in_block = team.size // schedule.sharers

    def emit(self, number: Expr) -> None:
        f, team, schedule, reducer = self.f, self.team, self.schedule, self.reducer
        (origin,) = Packet(self.memory, {}).compute(self.reduction.initial)
        initial = [origin.values[node] for node in self.reduction.initial]
        is_initial_apart = reducer.has_identity and not reducer.is_initial_neutral
        seeds = reducer.identities(f) if is_initial_apart else initial
        # The points of a packet are terms of one result in a row, and results of their own in a column.
        ways = [[f.variable(seed) for seed in seeds] for _ in range(schedule.width)]
        first = number * self.slots_in_block
        slot, part = self._by_rows() if schedule.is_by_rows else self._by_columns()
        with team.within(first + slot, schedule.slots) as own, self._terms(part) as place:
            packet = self._packet(locate(own, schedule.kept) | place)
            for way, point in zip(ways, packet.run(self.stores, self.reduction.terms), strict=True):
                terms = [point.values[term] for term in self.reduction.terms]
                for variable, new in zip(way, reducer.step(f, [v.get() for v in way], terms), strict=True):
                    variable.set(new)
        totals: list[Sequence[Value]] = [[variable.get() for variable in way] for way in ways]
        if schedule.is_by_rows:
            totals = [reducer.merge_all(f, totals)]
        if schedule.sharers > 1:
            totals = [self._merge_sharers(totals[0])]
        if is_initial_apart:
            totals = [reducer.merge(f, initial, total) for total in totals]
        slot, part = self._by_rows()
        with team.within(part, 1), team.within(first + slot, schedule.slots) as own:
            packet = self._packet(locate(own, schedule.kept))
            points = list(packet.points())
            for result, values in zip(self.reduction.results, zip(*totals, strict=True), strict=True):
                packet.write(result, values, points)

    def _packet(self, place: dict[Variable, Expr]) -> Packet:
        return Packet(self.memory, place, self.schedule.vector, self.schedule.width)

    def _by_rows(self) -> tuple[Expr, Expr]:
        """This thread's slot in the block, and its number among the sharers of that slot."""
        return self.team.thread // self.schedule.sharers, self.team.thread % self.schedule.sharers

    def _by_columns(self) -> tuple[Expr, Expr]:
        return self.team.thread % self.slots_in_block, self.team.thread // self.slots_in_block

    @contextmanager
    def _terms(self, part: Expr) -> Iterator[dict[Variable, Expr]]:
        """Loop over this thread's share of the terms, in order if it has them all."""
        team, extents, sharers = self.team, self.schedule.reduced, self.schedule.sharers
        if sharers == 1:
            with ExitStack() as loops:
                yield {axis: loops.enter_context(team.loop(extent)) for axis, extent in extents.items()}
            return
        count = math.prod(extents.values())
        with team.loop(ceiling(count, sharers)) as step, team.within(step * sharers + part, count) as term:
            yield locate(term, extents)

    def _merge_sharers(self, totals: Sequence[Value]) -> Sequence[Value]:
        """Afterwards, the first sharer by rows has the result."""
        sharers, (slot, part) = self.schedule.sharers, self._by_rows()
        if not self.schedule.is_by_rows:  # Turn columns into rows. An odd pitch spreads them over the banks.
            column, row = self._by_columns()
            totals = self._exchange(totals, column * (sharers + 1) + row, slot * (sharers + 1) + part)
        totals = self._merge_lanes(totals, min(sharers, WARP))
        if sharers > WARP:
            warps, thread = sharers // WARP, self.team.thread
            totals = self._exchange(totals, thread // WARP, slot * warps + part % warps, thread % WARP)
            totals = self._merge_lanes(totals, warps)
        return totals

    def _merge_lanes(self, totals: Sequence[Value], lanes: int) -> Sequence[Value]:
        while lanes := lanes // 2:
            totals = self.reducer.merge(self.f, totals, [shuffle_across(total, lanes) for total in totals])
        return totals

    def _exchange(self, totals: Sequence[Value], own: Expr, wanted: Expr, lane: Expr = ZERO) -> list[Value]:
        """Through shared memory, which is free again afterwards. Only threads whose `lane` is 0 write."""
        team, dtypes = self.team, [result.dtype for result in self.reduction.results]
        arrays = Arrays.shared(team.frame, dtypes, own.high + 1)
        with team.within(lane, 1):
            arrays.store(totals, team.indices.value(own))
        barrier(self.f)
        received = arrays.load(team.indices.value(wanted))
        barrier(self.f)
        return received
