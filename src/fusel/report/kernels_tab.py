"""The tab that puts a module's kernels on a roofline and in a table, the slowest first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusel.report.measuring import Leaf, leaves, measure_roofs, time_call, time_leaves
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
from fusel.runtime.image import SteppedImage
from fusel.runtime.resources import choose_threads, memory_bytes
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
        make_arguments: Callable[[], Sequence[Any]],
    ) -> None:
        self._page, self._addresses = page, addresses
        self._threads = choose_threads(None)
        image = recording.image(is_stepped=True)
        assert isinstance(image, SteppedImage)
        self._leaves = list(leaves(image.thunks))
        self._refusal = self._reason_not_to_run(recording, image)
        self._seconds: dict[Thunk, float] = {}
        self.call_seconds: float | None = None
        if not self._refusal:
            arguments = make_arguments()
            self._seconds = time_leaves(image, arguments, self._threads)
            self.call_seconds = time_call(recording, arguments, self._threads, self._seconds)
        self._leaves.sort(key=lambda leaf: -self._total(leaf))
        self._all_seconds = sum(map(self._total, self._leaves))
        self.kernels = [(leaf, leaf.thunk) for leaf in self._leaves if isinstance(leaf.thunk, KernelThunk)]
        page.listings = recording.assembly()
        for leaf, thunk in self.kernels:
            graph, number = addresses[thunk.name]
            node = page.graphs[graph].nodes[number]
            node.facts = [*self._facts(leaf, thunk), *node.facts, ("Assembly", [Listing(thunk.kernel)])]

    def _reason_not_to_run(self, recording: Recording, image: SteppedImage) -> str:
        interface = image.interface
        needed = interface.arena_bytes + sum(s.byte_size for s in (*interface.parameters, interface.result))
        if needed > memory_bytes() // 4:
            return f"a call needs {size(needed)}, which is more than a quarter of this machine's memory"
        kernels = (leaf.thunk.kernel for leaf in self._leaves if isinstance(leaf.thunk, KernelThunk))
        if (cycles := sum(map(recording.estimated_cycles, kernels))) > _MOST_CYCLES:
            return f"running each once would take about {cycles:.1g} cycles"
        return ""

    def _total(self, leaf: Leaf) -> float:
        return self._seconds.get(leaf.thunk, 0) * leaf.calls

    def _share(self, leaf: Leaf) -> float:
        return self._total(leaf) / self._all_seconds if self._all_seconds else 0

    def _rate(self, thunk: Thunk, amount: int) -> str:
        return rounded(amount / self._seconds[thunk] / 1e9) if amount and self._seconds else ""

    def _facts(self, leaf: Leaf, thunk: KernelThunk) -> list[Fact]:
        work = f"{thunk.flops:,} FLOPs, " * bool(thunk.flops) + f"{size(thunk.bytes_moved)} read and written"
        if not self._seconds:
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
        note = f"Each kernel was timed alone, on random arguments with {counted(self._threads, 'thread')}."
        brief = (leaf for leaf in self._leaves if self._seconds[leaf.thunk] < _BRIEF_SECONDS)
        if sum(map(self._share, brief)) > 0.1:
            note += " Times under 1 µs are mostly the clock's own, and linked code inlines such kernels."
        if not all(leaf.is_certain for leaf in self._leaves):
            note += (
                " A ? stands for a branch or a trip count that depends on the data. It counts as 1 here;"
                " fusel run --profile counts the calls of a real run."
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
        if not self._seconds:
            return [*what, _calls(leaf), "", "", "", ""]
        bar = share and share / self._share(self._leaves[0])
        timing: list[Cell] = [duration(self._seconds[thunk]), Text(f"{share:.1%}", bar=bar)]
        return [*what, _calls(leaf), *timing, self._rate(thunk, flops), self._rate(thunk, moved)]


def _calls(leaf: Leaf) -> str:
    if leaf.is_certain or not leaf.calls:
        return f"{leaf.calls:,}"
    return "?" if leaf.calls == 1 else f"{leaf.calls:,} {_TIMES} ?"
