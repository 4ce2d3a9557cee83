"""Times the thunks of a stepped run. Scopes nest as the program does, and each one ends by blocking."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusel.errors import ExecutionError
from fusel.runtime.events import Timer
from fusel.runtime.profile import KINDS, MAX_SPANS, Entry, Profile, Span, work_of
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import (
    Thunk,
)

# What a thunk without children does. A stream's timer also sees microseconds of stepping, which would hide a
# small kernel, so the work may return the nanoseconds that it measured for itself.
Work = Callable[[], int | None]


class Profiler:
    """Serves one run."""

    def __init__(self) -> None:
        self.open_scopes: dict[Thunk, Entry] = {}  # The innermost is last.
        self._entries: dict[tuple[Entry | None, Thunk], Entry] = {}
        self._streams: dict[Stream, int] = {}
        self._spans: list[Span] = []
        self._omitted_spans = 0
        self._is_finished = False

    def time_work(self, thunk: Thunk, stream: Stream, work: Work) -> None:
        with self.scope(thunk, stream) as timer:
            entries, pending = list(self.open_scopes.values()), stream.compute(work)
        measured = pending.result()
        flops, bytes_moved = work_of(thunk)
        for entry in entries:
            entry.busy_nanoseconds += timer.nanoseconds if measured is None else measured
            entry.flops += flops
            entry.bytes_moved += bytes_moved

    @contextmanager
    def scope(self, thunk: Thunk, stream: Stream) -> Iterator[Timer]:
        """Time what is queued on `stream` inside the block."""
        if thunk in self.open_scopes:
            raise ExecutionError(f"{thunk.name} is already being timed")
        entry = self.open_scopes[thunk] = self._entry(thunk)
        number = self._streams.setdefault(stream, len(self._streams))
        timer = stream.executor.create_timer()
        try:
            stream.start_timer(timer)
            yield timer
            stream.stop_timer(timer).synchronize()
            self._account(Span(entry, number, timer.started_ns, timer.nanoseconds))
        finally:
            del self.open_scopes[thunk]

    def _entry(self, thunk: Thunk) -> Entry:
        parent = next(reversed(self.open_scopes.values()), None)
        if (parent, thunk) not in self._entries:
            self._entries[parent, thunk] = Entry(thunk.name, KINDS[type(thunk)], thunk.metadata)
            if parent is not None:
                parent.children.append(self._entries[parent, thunk])
        return self._entries[parent, thunk]

    def _account(self, span: Span) -> None:
        span.entry.calls += 1
        span.entry.nanoseconds += span.nanoseconds
        # The scopes that enclose what was kept are kept too.
        if len(self._spans) < MAX_SPANS or span.start_ns < self._spans[MAX_SPANS - 1].start_ns:
            self._spans.append(span)
        else:
            self._omitted_spans += 1

    def finish(self, result: Any) -> Profile:
        if self._is_finished:
            raise ExecutionError("the profile of a run is finished twice")
        self._is_finished = True
        return Profile(next(iter(self._entries.values())), self._spans, self._omitted_spans, result)
