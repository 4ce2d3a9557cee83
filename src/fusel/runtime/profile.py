"""Where a run's time went: a tree of instructions and computations, and a timeline."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusel.forks import cached_property
from fusel.hlo.module import Metadata
from fusel.hlo.places import FileNames
from fusel.runtime.thunks import (
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    ParallelThunk,
    SequentialThunk,
    Thunk,
    WhileThunk,
)

MAX_SPANS = 200_000
KINDS: dict[type[Thunk], str] = {
    SequentialThunk: "computation",
    KernelThunk: "kernel",
    CopyThunk: "copy",
    HostCallThunk: "callback",
    ParallelThunk: "parallel",
    WhileThunk: "while",
    ConditionalThunk: "conditional",
}


@dataclass(eq=False)
class Entry:
    """An instruction or a computation. Figures are sums over all calls, and include the children."""

    name: str
    kind: str  # "computation", "kernel", "copy", "callback", "while", "conditional" or "parallel".
    metadata: Metadata | None = None
    calls: int = 0
    nanoseconds: int = 0
    # The part spent in kernels, copies and callbacks. The rest is stepping, which linked code does not do.
    busy_nanoseconds: int = 0
    flops: int = 0
    bytes_moved: int = 0
    children: list["Entry"] = field(default_factory=list)
    thunk: Thunk | None = None


class Span(NamedTuple):
    entry: Entry
    stream: int
    start_ns: int
    nanoseconds: int


class Row(NamedTuple):
    """One line of the table, as text that is safe to show on a terminal."""

    instruction: str
    calls: str
    time: str
    share: str
    gflops: str
    gbytes: str
    source: str


HEADINGS = Row("instruction", "calls", "time", "share", "GFLOP/s", "GB/s", "source")
TEXT_COLUMNS = ("instruction", "source")


@dataclass(frozen=True, repr=False)
class Profile:
    root: Entry
    spans: list[Span]
    omitted_spans: int  # A long run keeps only the start of its timeline.
    result: Any

    def walk(self) -> Iterator[tuple[int, Entry]]:
        """Each entry with its depth, under its parent and the slowest first."""
        pending = [(0, self.root)]
        while pending:
            depth, entry = pending.pop()
            yield depth, entry
            slowest_first = sorted(entry.children, key=lambda child: -child.busy_nanoseconds)
            pending += [(depth + 1, child) for child in reversed(slowest_first)]

    @cached_property
    def _names(self) -> FileNames:
        return FileNames(entry.metadata.source_file for _, entry in self.walk() if entry.metadata)

    def source(self, entry: Entry) -> str:
        """The user's file and line, where the program has them."""
        return self._names.cite(entry.metadata.place if entry.metadata else None)

    def row(self, depth: int, entry: Entry) -> Row:
        busy = max(1, entry.busy_nanoseconds)
        label = (
            entry.name if entry.kind in ("kernel", entry.name) else f"{entry.name} ({entry.kind})".lstrip()
        )
        return Row(
            "  " * depth + _printable(label),
            f"{entry.calls:,}",
            _duration(entry.busy_nanoseconds),
            f"{entry.busy_nanoseconds / max(1, self.root.busy_nanoseconds):.1%}",
            f"{entry.flops / busy:.2f}" if entry.flops else "",
            f"{entry.bytes_moved / busy:.2f}" if entry.bytes_moved else "",
            _printable(self.source(entry)),
        )

    def __repr__(self) -> str:
        rows = [HEADINGS, *(self.row(depth, entry) for depth, entry in self.walk())]
        formats = [
            f"{'<' if column in TEXT_COLUMNS else '>'}{max(map(len, cells))}"
            for column, cells in zip(Row._fields, zip(*rows, strict=True), strict=True)
        ]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def chrome_trace(self) -> str:
        """The timeline in Chrome's trace format, which Perfetto opens."""
        origin = min((span.start_ns for span in self.spans), default=0)
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": stream, "args": {"name": f"stream {stream}"}}
            for stream in sorted({span.stream for span in self.spans})
        ]
        for entry, stream, start_ns, nanoseconds in sorted(self.spans, key=lambda span: span.start_ns):
            what = {"name": entry.name, "cat": entry.kind, "args": {"source": self.source(entry)}}
            when = {"ts": (start_ns - origin) / 1000, "dur": nanoseconds / 1000}
            events.append({"ph": "X", "pid": 0, "tid": stream} | what | when)
        return json.dumps({"traceEvents": events, "otherData": {"omitted_spans": self.omitted_spans}})


def work_of(thunk: Thunk) -> tuple[int, int]:
    """The operations and the bytes of one call."""
    if isinstance(thunk, KernelThunk):
        return thunk.flops, thunk.bytes_moved
    return 0, sum(buffer.byte_size for buffer in (*thunk.reads(), *thunk.writes()))


def _duration(nanoseconds: int) -> str:
    for unit, size in (("s ", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.2f} {unit}"
    return f"{nanoseconds / 1e3:.2f} us"


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]
