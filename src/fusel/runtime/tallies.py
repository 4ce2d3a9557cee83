"""The table in which a linked program adds up its own times and counts, and the profile that it gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusel.hlo.dtype import Array
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image
from fusel.runtime.imports import Callback
from fusel.runtime.profile import KINDS, MAX_SPANS, Entry, Profile, Span, work_of
from fusel.runtime.thunks import ParallelThunk, Thunk, WhileThunk

# The table's first words describe its log, which has a slot, a start and an end for each reading.
READINGS, LOG_CAPACITY, LOG_START, FIRST_SLOT = range(4)
LOG_WORDS = 3
_REPEATED_NANOSECONDS = 10**9


@dataclass(frozen=True)
class Tallies:
    root: Thunk
    groups: Mapping[int, Sequence[Thunk]]  # What each slot of nanoseconds covers.
    counters: Mapping[Thunk, int]  # The slot of each sequence whose runs do not follow from its parent's.
    cycles: Mapping[Thunk, float]  # The modelled cost of each kernel, copy and callback.

    def new_table(self, log_capacity: int = 0) -> Array:
        start = FIRST_SLOT + len(self.groups) + len(self.counters)
        table = np.zeros(start + LOG_WORDS * log_capacity, np.int64)
        table[LOG_CAPACITY], table[LOG_START] = log_capacity, start
        return table

    def read(self, table: Array, result: Any = None) -> Profile:
        entries: dict[Thunk, Entry] = {}
        root = self._count(self.root, 0, table, entries)
        for slot, group in self.groups.items():
            leaves = [leaf for thunk in group for leaf in _leaves(thunk) if leaf in entries]
            costs = [self.cycles[leaf] * entries[leaf].calls for leaf in leaves]
            rate = int(table[slot]) / (sum(costs) or 1)
            for leaf, cost in zip(leaves, costs, strict=True):
                entries[leaf].busy_nanoseconds = round(cost * rate)
        _add_up(root)
        readings, start = min(table[READINGS], table[LOG_CAPACITY]), table[LOG_START]
        log = table[start : start + LOG_WORDS * readings].reshape(-1, LOG_WORDS).tolist()
        spans = [Span(root, 0, log[0][1], root.nanoseconds)] if log else []
        for slot, first, last in log:
            spans += _side_by_side(
                [entries[each] for each in self.groups[slot] if each in entries], first, last
            )
        return Profile(root, spans, int(table[READINGS] - readings), result)

    def _count(self, thunk: Thunk, calls: int, table: Array, entries: dict[Thunk, Entry]) -> Entry:
        calls = int(table[self.counters[thunk]]) if thunk in self.counters else calls
        entry = Entry(thunk.name, KINDS[type(thunk)], thunk.metadata, calls, thunk=thunk)
        trips = thunk.trips if isinstance(thunk, ParallelThunk) else 1
        children = [(child, calls * trips) for child in thunk.children()]
        if isinstance(thunk, WhileThunk) and thunk.trip_count is None:
            children[0] = thunk.condition, calls + int(table[self.counters[thunk.body]])
        elif isinstance(thunk, WhileThunk) and thunk.trip_count is not None:
            children = [(thunk.body, calls * thunk.trip_count)]
        counted = (self._count(child, count, table, entries) for child, count in children)
        entry.children = [child for child in counted if child.calls]
        if calls:
            entries[thunk] = entry
        if not children:
            entry.flops, entry.bytes_moved = (calls * amount for amount in work_of(thunk))
        return entry

    def profile(self, image: Image, threads: int, callbacks: Sequence[Callback], *arrays: Any) -> Profile:
        """A first call finds everything cold. If it is brief and has no effects, a second one counts."""
        table = self.new_table(MAX_SPANS)
        interface = replace(image.interface, constants=(*image.interface.constants[:-1], table))
        run = Executable(replace(image, interface=interface), threads, callbacks)
        result = run(*arrays)
        if not interface.host_calls and table[list(self.groups)].sum() < _REPEATED_NANOSECONDS:
            del result
            table[READINGS] = table[FIRST_SLOT : table[LOG_START]] = 0
            result = run(*arrays)
        return self.read(table, result)


def _leaves(thunk: Thunk) -> Iterator[Thunk]:
    if KINDS[type(thunk)] in ("kernel", "copy", "callback"):
        yield thunk
    for child in thunk.children():
        yield from _leaves(child)


def _add_up(entry: Entry) -> None:
    for child in entry.children:
        _add_up(child)
        entry.busy_nanoseconds += child.busy_nanoseconds
        entry.flops += child.flops
        entry.bytes_moved += child.bytes_moved
    entry.nanoseconds = entry.busy_nanoseconds


def _side_by_side(entries: Sequence[Entry], first: int, last: int) -> Iterator[Span]:
    rate = (last - first) / (sum(entry.nanoseconds for entry in entries) or 1)
    for entry in entries:
        yield Span(entry, 0, first, length := int(entry.nanoseconds * rate))
        first += length
