"""Gives every value of a schedule its storage, and inserts the copies that in-place updates need.

A value takes over the storage of another if it is that one's last reader. A computation's result is built
directly where its caller wants it whenever that storage is free in time. Only what is left is copied.

A donated argument is paired with a result that is first written once the argument is no longer needed. The
code is then right whether or not the two have one address, so a caller that keeps its argument pays nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusel.analysis.aliasing import Value, is_view
from fusel.analysis.trip_count import noted_trip_count
from fusel.hlo import ops
from fusel.hlo.dtype import Array
from fusel.hlo.module import Instruction
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.ops.custom_calls import overwritten_operands
from fusel.hlo.shape import Shape
from fusel.planning.catalog import CatalogEntry
from fusel.planning.order import SMALL_BYTES, Schedule


@dataclass(eq=False)
class Storage:
    """Bytes that are in use from one step of the whole program to another."""

    byte_size: int
    first: int = -1
    last: int = -1
    literal: Array | None = None
    is_loop_state: bool = False
    is_private: bool = False  # To one task of a fork, so that each thread has its own.
    merged_into: Storage | None = None

    def resolved(self) -> Storage:
        storage = self
        while storage.merged_into:
            storage = storage.merged_into
        if self.merged_into:
            self.merged_into = storage
        return storage

    def merge_into(self, other: Storage) -> None:
        self.merged_into = other
        other.first, other.last = min(self.first, other.first), max(self.last, other.last)


Places = Mapping[Storage, Storage]


def _moved(storages: Sequence[Storage], places: Places) -> list[Storage]:
    return [places.get(storage.resolved(), storage) for storage in storages]


@dataclass(eq=False)
class Copy:
    source: Storage
    destination: Storage

    def moved(self, places: Places) -> Copy:
        return Copy(*_moved([self.source, self.destination], places))


@dataclass(eq=False)
class Run:
    instruction: Instruction
    operands: list[Storage]
    results: list[Storage]
    kernel: CatalogEntry | None = None
    workspace: Storage | None = None
    callees: list[Plan] = field(default_factory=list)
    trip_count: int | None = None  # Of a loop whose condition need not run.
    step: int = 0  # When it starts.

    def moved(self, places: Places) -> Run:
        return replace(self, operands=_moved(self.operands, places), results=_moved(self.results, places))


@dataclass(eq=False)
class Fork:
    """Tasks for several threads: some branches once each, or one for each trip of `loop`."""

    branches: list[Plan]
    trips: int = 1
    counter: Storage | None = None  # Gets the number of the trip.
    loop: Instruction | None = None
    shared: list[Storage] = field(default_factory=list)  # The temporaries from outside that tasks use.


Step = Copy | Run | Fork


@dataclass(eq=False)
class Plan:
    name: str
    steps: Sequence[Step]
    results: list[Storage]
    handovers: list[Copy]  # The last steps, which copy temporaries of its own to the caller's storage.


@dataclass
class Assignment:
    plan: Plan
    inputs: list[Storage]
    outputs: list[Storage]
    temporaries: list[Storage]
    weights: dict[int, Storage]  # By number.
    aliases: list[tuple[int, int]]  # An input, and the output that may have its address.


def assign_buffers(entry: Schedule) -> Assignment:
    timeline = _Timeline()
    inputs = [Storage(value.shape.byte_size) for value in entry.parameters]
    outputs = [Storage(value.shape.byte_size) for value in entry.results]
    planner = _Planner(entry, timeline, inputs, writable=[], is_entry=True)
    plan = planner.plan(outputs)
    temporaries = [storage for storage in timeline.created if not storage.merged_into and storage.byte_size]
    aliases = planner.pair_donors(outputs, entry.computation.root.shape.leaves)
    return Assignment(plan, inputs, outputs, temporaries, timeline.weights, aliases)


class _Timeline:
    def __init__(self) -> None:
        self.now = 0
        self.created: list[Storage] = []
        self.weights: dict[int, Storage] = {}

    def step(self, touched: Sequence[Storage]) -> None:
        self.now += 1
        for storage in touched:
            storage.resolved().last = self.now

    def create(self, byte_size: int) -> Storage:
        """Storage that the next step writes."""
        self.created.append(Storage(byte_size, self.now + 1, self.now + 1))
        return self.created[-1]


class _Planner:
    """Plans one computation. It may change only the `writable` ones among its parameters' storage."""

    def __init__(
        self,
        schedule: Schedule,
        timeline: _Timeline,
        parameters: Sequence[Storage],
        writable: Sequence[Storage],
        is_entry: bool = False,
    ) -> None:
        self.schedule = schedule
        self.timeline = timeline
        self.is_entry = is_entry
        self.storage = dict(zip(schedule.parameters, parameters, strict=True))
        self.writable = set(writable)
        self.donors = {parameters[donation.parameter]: donation for donation in schedule.donations}
        self.own: set[Storage] = set()
        self.copies: set[Storage] = set()  # The lives that start as a copy of what they may share.
        self.delivered: dict[
            Storage, Storage
        ] = {}  # For each target, its life from when it is first written.
        self.steps: list[Copy | Run] = []
        self.shareable: dict[Storage, list[Storage]] = {}  # What each new result may be written over.
        self.last_reader: dict[Value, Instruction | None] = {
            value: x for x in schedule.order if not is_view(x) for value in schedule.aliases.read_by(x)
        }
        self.last_reader |= dict.fromkeys(schedule.results)

    @one_level_deeper
    def plan(self, targets: Sequence[Storage] | None) -> Plan:
        """With `targets`, the results end up there."""
        for x in self.schedule.order:
            if x.op is ops.CONSTANT:
                self.storage[self.schedule.aliases[x][0]] = Storage(x.shape.byte_size, literal=x.attrs.value)
            elif x.op is ops.WEIGHT:
                storage = self.timeline.weights.setdefault(x.attrs.weight, Storage(x.shape.byte_size))
                self.storage[self.schedule.aliases[x][0]] = storage
            elif not is_view(x) and x.op is not ops.PARAMETER:
                self._run(x)
        results = [self.storage[value] for value in self.schedule.results]
        self.timeline.step(results)
        handovers = [] if targets is None else self._deliver(results, targets)
        self._reuse_operands()
        return Plan(self.schedule.computation.name, self.steps, results, handovers)

    def _create(self, byte_size: int) -> Storage:
        storage = self.timeline.create(byte_size)
        self.own.add(storage)
        self.writable.add(storage)
        return storage

    def _copy(self, source: Storage) -> Storage:
        self._add_copy(copy := Copy(source, self._create(source.byte_size)))
        return copy.destination

    def _adopt(self, value: Value, operands: list[Storage]) -> None:
        """Go on with a copy of a donated argument, which is skipped if it ends up at the same address."""
        donor = self.storage[value]
        self.storage[value] = copy = self._copy(donor)
        self.shareable[copy] = [donor]
        self.copies.add(copy)
        operands[:] = [copy if storage is donor else storage for storage in operands]

    def _add_copy(self, copy: Copy) -> None:
        self.timeline.step([copy.source, copy.destination])
        self.steps.append(copy)

    def _run(self, x: Instruction) -> None:
        schedule = self.schedule
        reads, made, kernel = schedule.aliases.read_by(x), schedule.aliases[x], schedule.kernels.get(x)
        operands = [self.storage[value] for value in reads]
        slots = dict(enumerate(kernel.overwritten() if kernel else range(len(reads))))
        if x.op is ops.CUSTOM_CALL and not kernel:
            slots = overwritten_operands(x)
        for result in made:
            source = schedule.takes_over.get(result) if result.instruction is x else None
            if source is None:
                continue
            is_last_use = self.last_reader[source] is x
            if x.op is not ops.CONDITIONAL:
                slot = slots[result.number]
                others = (n for n, storage in enumerate(operands) if storage is operands[slot] and n != slot)
                is_last_use &= all(
                    kernel and n not in slots.values() and kernel.may_share(n, result.number) for n in others
                )
            if is_last_use and self.storage[source] in self.donors:
                self._adopt(source, operands)
            is_free = is_last_use and self.storage[source] in self.writable
            if x.op is ops.CONDITIONAL:
                self.storage |= {result: self.storage[source]} if is_free else {}
                continue
            if not is_free:
                operands[slot] = self._copy(operands[slot])
            self.storage[result] = operands[slot]
            operands[slot].is_loop_state |= x.op is ops.WHILE
        fresh = [result for result in made if result not in self.storage]
        self.storage |= {result: self._create(result.shape.byte_size) for result in fresh}
        start = self.timeline.now
        run = Run(x, operands, [self.storage[result] for result in made], kernel, step=start + 1)
        if kernel:
            run.workspace = self.timeline.create(kernel.kernel.workspace_bytes)
            for result in fresh:
                self.shareable[self.storage[result]] = self._shareable(run, result.number)
        elif x in schedule.callees:
            self._plan_callees(run, [self.storage[result] for result in made if result.instruction is x])
        self.timeline.step(run.operands + run.results)
        self.steps += self._alternate(run, start) if x.op is ops.WHILE else [run]

    def _shareable(self, run: Run, result: int) -> list[Storage]:
        kernel, size = run.kernel, run.results[result].byte_size
        assert kernel
        refused = {
            storage
            for n, storage in enumerate(run.operands)
            if storage.byte_size != size or storage in run.results or not kernel.may_share(n, result)
        }
        return [storage for storage in run.operands if storage not in refused]

    def _plan_callees(self, run: Run, changing: Sequence[Storage]) -> None:
        callees = self.schedule.callees[run.instruction]
        self.timeline.step([])
        if run.instruction.op is ops.WHILE:
            run.trip_count = noted_trip_count(run.instruction)
            run.callees.append(_Planner(callees[0], self.timeline, run.operands, []).plan(None))
            run.callees.append(_Planner(callees[1], self.timeline, run.operands, changing).plan(run.results))
            return
        start = 1
        for branch in callees:
            given = run.operands[start : start + len(branch.parameters)]
            run.callees.append(_Planner(branch, self.timeline, given, changing).plan(run.results))
            start += len(given)

    def _alternate(self, loop: Run, start: int) -> list[Copy | Run]:
        """Spare a counted loop the copy of a large new state over the old, by running its body twice a trip.

        The second time, the two storages have changed places.
        """
        condition, body = loop.callees
        spared = {copy.source: copy for copy in body.handovers if copy.source.byte_size > SMALL_BYTES}
        pairs, is_odd = divmod(loop.trip_count or 0, 2)
        if not spared or pairs < 2 or any(isinstance(step, Run) and step.callees for step in body.steps):
            return [loop]
        places: dict[Storage, Storage] = {}
        for copy in spared.values():
            new, old = copy.source.resolved(), copy.destination.resolved()
            new.first, new.last = start, self.timeline.now
            places |= {new: old, old: new}
        steps = [step for step in body.steps if not isinstance(step, Fork)]  # Forks are found later.
        first = [step for step in steps if step not in spared.values()]
        twice = replace(body, steps=[*first, *(step.moved(places) for step in first)])
        return [replace(loop, callees=[condition, twice], trip_count=pairs), *(steps if is_odd else ())]

    def _is_free_for(self, place: Storage, storage: Storage) -> bool:
        is_handed_over = place.last == storage.first and place in self.shareable.get(storage, ())
        return place.last < storage.first or is_handed_over

    def _deliver(self, results: Sequence[Storage], targets: Sequence[Storage]) -> list[Copy]:
        declared = {donation.result: donor for donor, donation in self.donors.items()}
        for number, (result, target) in enumerate(zip(results, targets, strict=True)):
            # A loop's small state stays out of the caller's memory, so that it can live in registers.
            # A small result that is early for its donor is cheap to copy there afterwards.
            is_early = number in declared and not self._is_free_for(declared[number], result)
            stays = self.is_entry and (result.is_loop_state or is_early) and result.byte_size <= SMALL_BYTES
            if (
                result in self.own
                and not result.merged_into
                and not stays
                and self._is_free_for(target, result)
            ):
                result.merge_into(target)
                self.delivered[target] = result
        moves = {
            target: result.resolved()
            for result, target in zip(results, targets, strict=True)
            if result.resolved() is not target and target.byte_size
        }
        # The moves happen as if at once, so what one overwrites and another reads is set aside first.
        aside = {source: self._copy(source) for source in dict.fromkeys(moves.values()) if source in moves}
        copies = [Copy(aside.get(source, source), target) for target, source in moves.items()]
        for copy in copies:
            self._add_copy(copy)
            life = self.delivered[copy.destination] = Storage(copy.source.byte_size, self.timeline.now)
            self.shareable[life] = [copy.source]
            self.copies.add(life)
        return [copy for copy in copies if copy.source in self.own]

    def pair_donors(self, outputs: Sequence[Storage], shapes: Sequence[Shape]) -> list[tuple[int, int]]:
        """Pairs that spare a copy come first, then those that the program declares, and then any."""
        schedule, aliases = self.schedule, []
        waiting: dict[Shape, dict[Storage, None]] = defaultdict(dict)
        for donor, donation in self.donors.items():
            waiting[schedule.parameters[donation.parameter].shape][donor] = None
        declared = {donation.result: [donor] for donor, donation in self.donors.items()}
        lives = {n: self.delivered[output] for n, output in enumerate(outputs) if output in self.delivered}
        for attempt in range(3 if self.donors else 0):
            for number, life in list(lives.items()):
                free = waiting[shapes[number]]
                copied = self.shareable[life] if life in self.copies else []
                candidates: Iterable[Storage] = (copied, declared.get(number, ()), free)[attempt]
                if found := next((c for c in candidates if c in free and self._is_free_for(c, life)), None):
                    aliases.append((self.donors[found].parameter, number))
                    del free[found], lives[number]
        return sorted(aliases)

    def _reuse_operands(self) -> None:
        """Write a large temporary over an operand that dies there, which is still in cache."""
        for storage, candidates in self.shareable.items():
            if storage.byte_size > SMALL_BYTES and not storage.merged_into:
                dying = (place.resolved() for place in candidates if place in self.own)
                if place := next((p for p in dying if p in self.own and p.last == storage.first), None):
                    storage.merge_into(place)
