"""The tab that shows the source, with the time beside each line."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusel.hlo.module import Place
from fusel.hlo.places import FileNames
from fusel.report.lines import ESTIMATE
from fusel.report.page import Address, Block, Paragraph, Tab, duration, shortened
from fusel.report.source_files import source_lines

_CONTEXT_LINES = 6
_WHOLE_LINES = 150  # A file up to this length is shown whole.
_MOST_FILES = 30


class Line(NamedTuple):
    number: int
    text: str
    time: str
    share: float
    kernels: Sequence[Address]  # The slowest first.


@dataclass
class Source(Block):
    kind = "source"
    name: str
    total: str
    hottest: float  # The largest share of any line on the page.
    lines: Sequence[Line]


def source_tab(
    seconds: Mapping[Place | None, float], kernels: Mapping[Place, Counter[Address]], names: FileNames
) -> Tab:
    """The file that takes the most time comes first."""
    whole = sum(seconds.values()) or 1
    by_file: dict[str, dict[int, float]] = defaultdict(dict)
    for place, each in seconds.items():
        if place:
            by_file[place.path][place.line] = each
    hottest = max((each for place, each in seconds.items() if place), default=0) / whole
    blocks: list[Block] = []
    for path in sorted(by_file, key=lambda path: -sum(by_file[path].values()))[:_MOST_FILES]:
        timed, text = by_file[path], source_lines(path)
        reach = len(text) if len(text) <= _WHOLE_LINES else _CONTEXT_LINES
        near = {n for line in timed for n in range(max(1, line - reach), min(line + reach, len(text)) + 1)}
        lines = [
            Line(
                n,
                shortened(text[n - 1].rstrip()) if 0 < n <= len(text) else "",
                duration(timed[n]) if n in timed else "",
                timed.get(n, 0) / whole,
                [address for address, _ in kernels.get(Place(path, n), Counter()).most_common()],
            )
            for n in sorted(near | timed.keys())
        ]
        total = sum(timed.values())
        blocks.append(Source(names.name(path), f"{duration(total)}, {total / whole:.1%}", hottest, lines))
    if not blocks:
        return Tab(
            "Source", [Paragraph("There are no times by line: the program cites no source, or did not run.")]
        )
    unplaced = f" {duration(seconds[None])} has no line." if seconds.get(None) else ""
    return Tab("Source", [Paragraph(f"{ESTIMATE}{unplaced}"), *blocks])
