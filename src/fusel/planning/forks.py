"""Finds the steps of a plan that threads can run side by side: independent trips, and branches.

It comes after buffer assignment, so two steps are independent if neither writes storage that the other uses.
No step is moved past a call to the host.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusel.analysis.packing import Interval, peak_bytes
from fusel.analysis.purity import is_pure
from fusel.analysis.trip_count import has_independent_trips, noted_trip_count
from fusel.hlo import ops
from fusel.hlo.nesting import one_level_deeper
from fusel.loops.kernel import Phase
from fusel.loops.machine import Multicore
from fusel.planning.branches import Node, find_branches
from fusel.planning.buffers import Assignment, Copy, Fork, Plan, Run, Step, Storage
from fusel.planning.lifetimes import Lifetimes

_MANY_TRIPS = 12  # From here on, any number of threads gets about equal shares.
_STEP_CYCLES = 10
# Of a loop that depends on its data. A fork that does not pay costs more if it is repeated.
_USUAL_TRIPS, _USUAL_INNER_TRIPS = 100, 8


class _Work(NamedTuple):
    """What a step does, with all that it runs."""

    alone: float  # Cycles on one thread.
    spread: float  # Cycles that threads share.
    reads: frozenset[Storage]
    writes: frozenset[Storage]
    copied: frozenset[Storage] = frozenset()  # From or to.
    has_effect: bool = False


def plan_forks(assignment: Assignment, machine: Multicore) -> Assignment:
    """Branches keep more arrays alive at once, and are given up if that doubles a large arena."""
    most_bytes = None
    for has_branches in (True, False):
        forker = _Forker(assignment, machine)
        plan, _ = forker.plan(assignment.plan, False, has_branches)
        if not forker.has_forked:
            break
        most_bytes = most_bytes or 2 * _peak_bytes(assignment.temporaries) + machine.cache_bytes[-1]
        lifetimes = Lifetimes(plan, assignment.temporaries, machine.cache_bytes[1] // 4)
        if not has_branches or peak_bytes(lifetimes.intervals()) <= most_bytes:
            lifetimes.apply()
            return replace(assignment, plan=plan)
    return assignment


def _peak_bytes(storages: Sequence[Storage]) -> int:
    return peak_bytes([Interval(each.first, each.last, each.byte_size) for each in storages])


def _together(works: Sequence[_Work]) -> _Work:
    return _Work(
        sum(work.alone for work in works),
        sum(work.spread for work in works),
        frozenset().union(*(work.reads for work in works)),
        frozenset().union(*(work.writes for work in works)),
        frozenset().union(*(work.copied for work in works)),
        any(work.has_effect for work in works),
    )


class _Forker:
    def __init__(self, assignment: Assignment, machine: Multicore) -> None:
        # A result may have the address of a donated argument.
        self.same = {assignment.inputs[donor]: assignment.outputs[n] for donor, n in assignment.aliases}
        self.machine = machine
        self.has_forked = False

    @one_level_deeper
    def plan(self, plan: Plan, is_in_loop: bool, has_branches: bool) -> tuple[Plan, _Work]:
        planned = [self._step(step, is_in_loop, has_branches) for step in plan.steps]
        # Each trip gets its own counter, so nothing has to start the loop's.
        counters = {step.counter for step, _ in planned if isinstance(step, Fork)}
        steps: list[tuple[Step, _Work]] = []
        pure: list[tuple[Step, _Work]] = []
        for step, work in planned:
            if work.has_effect or not has_branches:
                steps += self._branch(pure)
                pure = []
            if not (isinstance(step, Copy) and step.destination.resolved() in counters):
                (steps if work.has_effect or not has_branches else pure).append((step, work))
        steps += self._branch(pure)
        return replace(plan, steps=[step for step, _ in steps]), _together([work for _, work in steps])

    def _step(self, step: Step, is_in_loop: bool, has_branches: bool) -> tuple[Step, _Work]:
        if isinstance(step, Copy):
            reads, writes = self._used([step.source]), self._used([step.destination])
            cycles = _STEP_CYCLES + step.source.byte_size * self.machine.byte_cycles[1]
            return step, _Work(cycles, 0, reads, writes, reads | writes)
        assert isinstance(step, Run)
        x = step.instruction
        if not step.callees:
            phases = step.kernel.kernel.phases if step.kernel else ()
            alone = _STEP_CYCLES + sum(phase.cycles for phase in phases if not self._is_spread(phase))
            spread = sum(phase.cycles for phase in phases if self._is_spread(phase))
            reads, writes = self._used(step.operands), self._used([*step.results, step.workspace])
            return step, _Work(
                alone, spread, reads, writes, has_effect=x.op is ops.CUSTOM_CALL and not is_pure(x)
            )
        if (
            x.op is ops.WHILE
            and has_independent_trips(x)
            and (forked := self._fork_trips(step, has_branches))
        ):
            return forked
        is_loop = x.op is ops.WHILE
        callees, works = zip(
            *(self.plan(callee, is_in_loop or is_loop, has_branches) for callee in step.callees), strict=True
        )
        work = _together(works)
        if is_loop:
            trips = step.trip_count or (_USUAL_INNER_TRIPS if is_in_loop else _USUAL_TRIPS)
            alone, spread = work.alone * trips, work.spread * trips
        else:
            alone, spread = min((each.alone, each.spread) for each in works)
        work = work._replace(alone=alone, spread=spread, reads=work.reads | self._used(step.operands))
        return replace(step, callees=list(callees)), work

    def _used(self, storages: Sequence[Storage | None]) -> frozenset[Storage]:
        return frozenset(self.same.get(each, each.resolved()) for each in storages if each and each.byte_size)

    def _is_spread(self, phase: Phase) -> bool:
        return phase.tasks > 1 and phase.cycles >= self.machine.parallel_cycles

    def _fork_trips(self, loop: Run, has_branches: bool) -> tuple[Step, _Work] | None:
        """The loop's first element counts its trips, each of which updates its own part of the others."""
        trips, counter = loop.trip_count, loop.operands[0].resolved()
        if not trips or trips != noted_trip_count(loop.instruction):
            return None
        had_forked = self.has_forked
        body, work = self.plan(loop.callees[1], True, has_branches and trips < _MANY_TRIPS)
        state = self._used(loop.operands) - {counter}
        cycles, is_even = trips * (work.alone + work.spread), trips >= _MANY_TRIPS or trips.bit_count() == 1
        if (
            cycles < self.machine.parallel_cycles
            or (work.spread > work.alone and not is_even)
            or not work.copied.isdisjoint(state & work.writes)  # It would take along the other trips' parts.
            or _peak_bytes(list(work.writes - state)) > self.machine.private_bytes
        ):
            self.has_forked = had_forked
            return None
        self.has_forked = True
        fork = Fork([body], trips, counter, loop.instruction)
        return fork, work._replace(alone=0, spread=cycles, reads=work.reads | state)

    def _branch(self, steps: list[tuple[Step, _Work]]) -> list[tuple[Step, _Work]]:
        if len(steps) < 2 or not (
            sections := find_branches(_nodes([work for _, work in steps]), self.machine)
        ):
            return steps
        arranged = []
        for first, branches in sections:
            arranged += [steps[n] for n in first]
            if branches:
                self.has_forked = True
                plans = [Plan("branch", [steps[n][0] for n in branch], [], []) for branch in branches]
                work = _together([steps[n][1] for branch in branches for n in branch])
                arranged.append((Fork(plans), work._replace(alone=0, spread=work.alone + work.spread)))
        return arranged


def _nodes(works: Sequence[_Work]) -> list[Node]:
    writer: dict[Storage, int] = {}
    readers: dict[Storage, list[int]] = {}
    nodes = []
    for n, work in enumerate(works):
        earlier = {writer[storage] for storage in work.reads | work.writes if storage in writer}
        for storage in work.writes:
            earlier.update(readers.pop(storage, ()))
            writer[storage] = n
        for storage in work.reads - work.writes:
            readers.setdefault(storage, []).append(n)
        nodes.append(Node(sorted(earlier), work.alone + work.spread, work.spread > work.alone / 4))
    return nodes
