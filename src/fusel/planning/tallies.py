"""Makes a linked program time itself, at a cost of a percent or two.

The clock is read only after enough work to hide it. What runs between two readings is a group, whose time is
later shared among its kernels by their modelled costs. Trips and branches are counted in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusel.planning.thunks import ThunkProgram
from fusel.runtime.tallies import FIRST_SLOT, Tallies
from fusel.runtime.thunks import (
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    ParallelThunk,
    SequentialThunk,
    Tally,
    TallyThunk,
    Thunk,
    WhileThunk,
)

_TIMED_CYCLES = 8_000  # A reading takes about a hundred.
_COPIED_BYTES_PER_CYCLE = 16
_USUAL_TRIPS = 4


def add_tallies(program: ThunkProgram, kernel_cycles: Callable[[int], float]) -> tuple[ThunkProgram, Tallies]:
    """The new program takes its tallies' table as its last constant."""
    interface = program.interface
    inserter = _Inserter(program.argument_count + len(interface.constants), kernel_cycles)
    root = inserter.function(program.thunks, is_timed=True)
    tallies = Tallies(program.thunks, inserter.groups, inserter.counters, inserter.cycles)
    interface = replace(interface, constants=(*interface.constants, tallies.new_table()))
    return replace(program, thunks=root, interface=interface), tallies


class _Inserter:
    def __init__(self, table: int, kernel_cycles: Callable[[int], float]) -> None:
        self.groups: dict[int, Sequence[Thunk]] = {}
        self.counters: dict[Thunk, int] = {}
        self.cycles: dict[Thunk, float] = {}
        self._table, self._kernel_cycles = table, kernel_cycles
        self._own: list[int] = []  # The counters of the present function.

    def _tally(self, action: Tally, slot: int = 0, counters: Sequence[int] = ()) -> TallyThunk:
        return TallyThunk(action, self._table, slot, tuple(counters))

    def _new_slot(self) -> int:
        return FIRST_SLOT + len(self.groups) + len(self.counters)

    def function(self, sequence: SequentialThunk, is_timed: bool) -> SequentialThunk:
        outer, self._own = self._own, []
        body = self._sequence(sequence, is_timed, is_counted=is_timed)
        start = self._tally(Tally.START if is_timed else Tally.RESET, counters=self._own)
        thunks = (start, *body.thunks, self._tally(Tally.SAVE, counters=self._own))
        self._own = outer
        return replace(body, thunks=thunks)

    def _cost(self, thunk: Thunk) -> float:
        """Of one run of a kernel or a sequence, and of one trip of a loop."""
        if thunk not in self.cycles:
            if isinstance(thunk, KernelThunk):
                self.cycles[thunk] = 1 + self._kernel_cycles(thunk.kernel)
            elif isinstance(thunk, CopyThunk):
                self.cycles[thunk] = 0.1 + thunk.source.byte_size / _COPIED_BYTES_PER_CYCLE
            elif isinstance(thunk, HostCallThunk):
                self.cycles[thunk] = _TIMED_CYCLES
            else:
                self.cycles[thunk] = sum(map(self._whole_cost, thunk.children()))
        return self.cycles[thunk]

    def _whole_cost(self, thunk: Thunk) -> float:
        if isinstance(thunk, WhileThunk):
            return self._cost(thunk) * (_USUAL_TRIPS if thunk.trip_count is None else thunk.trip_count)
        return self._cost(thunk) * (thunk.trips if isinstance(thunk, ParallelThunk) else 1)

    def _sequence(self, sequence: SequentialThunk, is_timed: bool, is_counted: bool) -> SequentialThunk:
        thunks: list[Thunk] = []
        group: list[Thunk] = []
        cycles = 0.0
        if is_counted:
            self.counters[sequence] = slot = self._new_slot()
            self._own.append(slot)
            thunks.append(self._tally(Tally.COUNT, slot))

        def read_clock() -> None:
            nonlocal cycles
            if group and is_timed:
                self.groups[slot := self._new_slot()] = tuple(group)
                thunks.append(self._tally(Tally.CLOCK, slot))
                group.clear()
            cycles = 0.0

        for thunk in sequence.thunks:
            is_control = isinstance(thunk, WhileThunk | ConditionalThunk)
            is_open_ended = isinstance(thunk, WhileThunk) and thunk.trip_count is None
            is_alone = is_open_ended or self._whole_cost(thunk) >= _TIMED_CYCLES
            is_timed_inside = is_timed and is_control and self._cost(thunk) >= _TIMED_CYCLES
            if is_alone:
                read_clock()
            thunks.append(self._inside(thunk, is_timed_inside))
            group += [] if is_timed_inside else [thunk]
            cycles += self._whole_cost(thunk)
            if is_alone or cycles >= _TIMED_CYCLES:
                read_clock()
        read_clock()
        return replace(sequence, thunks=tuple(thunks))

    def _inside(self, thunk: Thunk, is_timed: bool) -> Thunk:
        if isinstance(thunk, WhileThunk):
            condition = self._sequence(thunk.condition, is_timed, is_counted=False)
            body = self._sequence(thunk.body, is_timed, is_counted=thunk.trip_count is None)
            return replace(thunk, condition=condition, body=body)
        if isinstance(thunk, ConditionalThunk):
            return replace(
                thunk, branches=tuple(self._sequence(each, is_timed, True) for each in thunk.branches)
            )
        if isinstance(thunk, ParallelThunk):  # Its tasks only count, and it is timed as a whole.
            return replace(thunk, branches=tuple(self.function(each, False) for each in thunk.branches))
        return thunk
