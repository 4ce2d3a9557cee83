"""The tab that puts a module's kernels on a roofline and in a table, the slowest first."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusel.report.measuring import Leaf, leaves, measure_roofs, profile_call, time_leaves
from fusel.report.page import (
    Address,
    Block,
    Cell,
    Fact,
    Listing,
    Page,
    Paragraph,
    Tab,
    Table,
    Text,
    counted,
    duration,
    rounded,
    size,
)
from fusel.report.recording import Recording
from fusel.runtime.profile import Profile
from fusel.runtime.resources import choose_threads, memory_bytes
from fusel.runtime.stepped_image import SteppedImage
from fusel.runtime.thunks import KernelThunk, Thunk

_MOST_CYCLES = 1e11  # For one run of every kernel: half a minute or so.
_LEAST_PLOTTED_SHARE = 1e-4
_BRIEF_SECONDS = 1e-6
_TIMES = "\N{MULTIPLICATION SIGN}"
_LEGEND = "A circle's area is its kernel's share of the time, and the roofs are the best rates seen here."
_COLUMNS = ("Kernel", "Operations", "Source", ">Calls", ">Each", "Share of the time", ">GFLOP/s", ">GB/s")


class Point(NamedTuple):
    address: Address
    intensity: float  # FLOPs for each byte.
    gflops: float
    share: float


@dataclass
class Roofline(Block):
    kind = "roofline"
    gflops: float
    cache_gbytes: float
    memory_gbytes: float
    points: Sequence[Point]


class KernelsTab:
    """Also gives each kernel's node its figures and its assembly. `addresses` has the nodes by name."""

    def __init__(
        self,
        page: Page,
        recording: Recording,
        addresses: Mapping[str, Address],
        timing: Profile | Callable[[], Sequence[Any]],
    ) -> None:
        self._page, self._addresses = page, addresses
        self._threads = choose_threads(None)
        self._leaves = list(leaves(recording.thunks.thunks))
        self._seconds: dict[Thunk, float] = {}
        self._refusal, self._method = "", "The times are those of the real calls."
        self.call_seconds: float | None = None
        if isinstance(timing, Profile):
            self._take(timing)
        elif refusal := self._reason_not_to_run(recording):
            self._refusal = refusal
        else:
            self._measure(recording, timing())
        self._leaves.sort(key=lambda leaf: -self.total_seconds(leaf))
        self._all_seconds = sum(map(self.total_seconds, self._leaves))
        self.kernels = [(leaf, leaf.thunk) for leaf in self._leaves if isinstance(leaf.thunk, KernelThunk)]
        first_listing = len(page.listings)
        page.listings += recording.assembly()
        for leaf, thunk in self.kernels:
            graph, number = addresses[thunk.name]
            node = page.graphs[graph].nodes[number]
            node.facts = [
                *self._facts(leaf, thunk),
                *node.facts,
                ("Assembly", [Listing(first_listing + thunk.kernel)]),
            ]

    def _take(self, profile: Profile) -> None:
        ran = {entry.thunk: entry for _, entry in profile.walk()}
        for number, leaf in enumerate(self._leaves):
            entry = ran.get(leaf.thunk)
            self._leaves[number] = leaf._replace(calls=entry.calls if entry else 0, is_certain=True)
            self._seconds[leaf.thunk] = (
                max(entry.busy_nanoseconds, 1) / entry.calls / 1e9 if entry else math.inf
            )

    def _measure(self, recording: Recording, arguments: Sequence[Any]) -> None:
        conditions = f"on random arguments with {counted(self._threads, 'thread')}"
        if profile := profile_call(recording, arguments, self._threads):
            self._take(profile)
            self.call_seconds = profile.root.busy_nanoseconds / 1e9
            self._method = f"The kernels were timed in a call {conditions}."
            return
        image = recording.image(is_stepped=True)
        assert isinstance(image, SteppedImage)
        self._seconds = time_leaves(image, arguments, self._threads)
        self._method = f"Each kernel was timed alone, {conditions}."

    def _reason_not_to_run(self, recording: Recording) -> str:
        interface = recording.thunks.interface
        needed = interface.arena_bytes + sum(s.byte_size for s in (*interface.parameters, interface.result))
        if needed > memory_bytes() // 4:
            return f"a call needs {size(needed)}, which is more than a quarter of this machine's memory"
        kernels = (leaf.thunk.kernel for leaf in self._leaves if isinstance(leaf.thunk, KernelThunk))
        if (cycles := sum(map(recording.estimated_cycles, kernels))) > _MOST_CYCLES:
            return f"running each once would take about {cycles:.1g} cycles"
        return ""

    def total_seconds(self, leaf: Leaf) -> float:
        return leaf.calls and self._seconds.get(leaf.thunk, 0) * leaf.calls

    def _share(self, leaf: Leaf) -> float:
        return self.total_seconds(leaf) / self._all_seconds if self._all_seconds else 0

    def _has_time(self, thunk: Thunk) -> bool:
        return self._seconds.get(thunk, math.inf) < math.inf

    def _rate(self, thunk: Thunk, amount: int) -> str:
        return rounded(amount / self._seconds[thunk] / 1e9) if amount and self._has_time(thunk) else ""

    def _facts(self, leaf: Leaf, thunk: KernelThunk) -> list[Fact]:
        work = f"{thunk.flops:,} FLOPs, " * bool(thunk.flops) + f"{size(thunk.bytes_moved)} read and written"
        if not self._has_time(thunk):
            return [("Work", [work])]
        rates = [(self._rate(thunk, thunk.flops), "GFLOP/s"), (self._rate(thunk, thunk.bytes_moved), "GB/s")]
        lines = [
            f"{duration(self._seconds[thunk])} {_TIMES} {_calls(leaf)}, {self._share(leaf):.1%} of the time",
            work,
            ", ".join(f"{rate} {unit}" for rate, unit in rates if rate),
        ]
        return [("Time", lines)]

    def tab(self, summaries: Mapping[str, tuple[str, str]]) -> Tab:
        """`summaries` has the operations and the source lines of each kernel, by name."""
        if not self._leaves:
            return Tab("Kernels", [Paragraph("This program computes nothing, so it has no kernels.")])
        table = Table("", _COLUMNS, [self._row(leaf, summaries) for leaf in self._leaves])
        if self._refusal:
            return Tab("Kernels", [Paragraph(f"The kernels were not timed: {self._refusal}.", True), table])
        points = [
            Point(
                self._addresses[thunk.name],
                thunk.flops / thunk.bytes_moved,
                thunk.flops / self._seconds[thunk] / 1e9,
                self._share(leaf),
            )
            for leaf, thunk in self.kernels
            if thunk.flops and thunk.bytes_moved and self._share(leaf) >= _LEAST_PLOTTED_SHARE
        ]
        note = self._method
        brief = (leaf for leaf in self._leaves if self._seconds[leaf.thunk] < _BRIEF_SECONDS)
        if sum(map(self._share, brief)) > 0.1:
            note += " Times under 1 µs are too brief for the clock, and are estimates."
        if not all(leaf.is_certain for leaf in self._leaves):
            note += (
                " A ? stands for a branch or a trip count that depends on the data. It counts as 1 here;"
                " fusel profile counts the calls of a real run."
            )
        if not points:
            return Tab("Kernels", [Paragraph(note), table])
        roofs = measure_roofs(self._threads)
        roofs = roofs._replace(gflops=max(roofs.gflops, *(point.gflops for point in points)))
        return Tab("Kernels", [Roofline(*roofs, points), Paragraph(f"{_LEGEND} {note}"), table])

    def _row(self, leaf: Leaf, summaries: Mapping[str, tuple[str, str]]) -> list[Cell]:
        thunk, share = leaf.thunk, self._share(leaf)
        what: list[Cell]
        if isinstance(thunk, KernelThunk):
            what = [self._page.link(self._addresses[thunk.name]), *summaries[thunk.name]]
            flops, moved = thunk.flops, thunk.bytes_moved
        else:
            title = Text(f"copy in {leaf.owner}", self._addresses[leaf.owner]) if leaf.owner else "copy"
            what = [title, f"copies {size(thunk.source.byte_size)}", ""]
            flops, moved = 0, 2 * thunk.source.byte_size
        if not self._has_time(thunk):
            return [*what, _calls(leaf), "", "", "", ""]
        bar = share and share / self._share(self._leaves[0])
        timing: list[Cell] = [duration(self._seconds[thunk]), Text(f"{share:.1%}", bar=bar)]
        return [*what, _calls(leaf), *timing, self._rate(thunk, flops), self._rate(thunk, moved)]


def _calls(leaf: Leaf) -> str:
    if leaf.is_certain or not leaf.calls:
        return f"{leaf.calls:,}"
    return "?" if leaf.calls == 1 else f"{leaf.calls:,} {_TIMES} ?"
