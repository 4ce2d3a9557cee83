"""A page as plain data, and as one HTML file that needs no network.

Everything on a page that can be selected is a node of one of its graphs. The scripts in `assets/` draw the
data, and put its strings only into text nodes, so a name from a program is never markup.
"""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, ClassVar

_SCRIPTS = ("elements.js", "graphs.js", "charts.js", "lanes.js", "source.js", "page.js")

Address = tuple[int, int]  # The numbers of a graph and of a node in it.


@dataclass(frozen=True)
class Text:
    """A link to a node, or text beside a bar whose length is up to 1."""

    text: str
    to: Address | None = None
    bar: float | None = None


@dataclass(frozen=True)
class Listing:
    """One of `Page.listings`, which many nodes may share."""

    listing: int


@dataclass(frozen=True)
class Folded:
    """Lines that are shown on demand."""

    folded: str
    lines: Sequence[str]


Cell = str | Text | Listing | Folded
Fact = tuple[str, Sequence[Cell]]  # A heading and its lines.


@dataclass(slots=True)
class Node:
    name: str
    op: str
    type: str
    inputs: Sequence[int]
    colour: int | None = None
    source: str = (
        ""  # `file:line`, or for a kernel several files with lines such as `3-5, 9`, a file to a line.
    )
    twins: Sequence[int] = ()  # What it became, or was made from, in the graph's twin.
    facts: Sequence[Fact] = ()
    controls: Sequence[int] = ()  # What it follows by a control edge.


@dataclass
class Graph:
    name: str
    nodes: list[Node] = field(default_factory=list)
    focus: int = 0  # Where to start, if it is too large to show whole.
    twin: int | None = None


@dataclass
class Pane:
    """Shows one of its graphs at a time, at first the first."""

    title: str
    graphs: Sequence[int]


@dataclass
class Block:
    """A part of a tab. The function of `assets/page.js` that `kind` names draws it."""

    kind: ClassVar[str]


@dataclass
class Panes(Block):
    kind = "panes"
    panes: Sequence[Pane]


@dataclass
class Paragraph(Block):
    kind = "paragraph"
    text: str
    is_alarm: bool = False
    is_heading: bool = False


@dataclass
class Table(Block):
    kind = "table"
    title: str
    columns: Sequence[str]  # One that starts with ">" is aligned to the right.
    rows: Sequence[Sequence[Cell]]


@dataclass
class Tab:
    title: str
    blocks: Sequence[Block]


@dataclass
class Page:
    title: str
    subtitle: str
    hint: str  # Stands in the side panel until something is selected.
    figures: list[tuple[str, str]] = field(default_factory=list)  # A value, and what it is.
    tabs: list[Tab] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    listings: list[str] = field(default_factory=list)

    def add(self, graph: Graph) -> int:
        self.graphs.append(graph)
        return len(self.graphs) - 1

    def link(self, address: Address) -> Text:
        return Text(self.graphs[address[0]].nodes[address[1]].name, address)

    def html(self) -> str:
        assets = files("fusel.report") / "assets"
        style = (assets / "page.css").read_text("utf-8")
        scripts = [
            # Unlike the minified file, this one carries the licences that must go with it.
            (files("xstatic.pkg.dagre") / "data" / "dagre.js").read_text("utf-8"),
            "\n".join(['"use strict";', *((assets / name).read_text("utf-8") for name in _SCRIPTS)]),
        ]
        policy = (
            f"default-src 'none'; img-src data:; style-src {_digest(style)}; "
            f"script-src {' '.join(map(_digest, scripts))}"
        )
        return "\n".join(
            [
                '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
                f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                '<title>fusel</title>\n<link rel="icon" href="data:,">',
                f"<style>{style}</style>",
                "<body>\n<noscript>This page draws itself with JavaScript.</noscript>",
                _data_element("page", self),
                *(_data_element(f"nodes{number}", graph.nodes) for number, graph in enumerate(self.graphs)),
                *(f"<script>{script}</script>" for script in scripts),
                "</body>\n</html>\n",
            ]
        )


def _data_element(name: str, value: object) -> str:
    # Without a "<", nothing in the data can end its element.
    text = json.dumps(value, default=_plain, separators=(",", ":")).replace("<", r"\u003c")
    return f'<script id="{name}" type="application/json">{text}</script>'


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _plain(value: Any) -> Any:
    if isinstance(value, Node):  # There may be very many, so each is a row without its empty tail.
        row = [getattr(value, name) for name in Node.__slots__]
        while row[-1] in (None, "", (), []) and len(row) > 1:
            row.pop()
        return row
    # A graph's nodes are in an element of their own, which is parsed only when they are needed.
    fields = {name: each for name, each in vars(value).items() if each is not None and name != "nodes"}
    return fields | {"kind": value.kind} if isinstance(value, Block) else fields


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def figure(number: int, noun: str, rest: str = "") -> tuple[str, str]:
    value, _, label = counted(number, noun).partition(" ")
    return value, f"{label} {rest}".rstrip()


def listed(words: Sequence[str], most: int) -> str:
    return ", ".join(words[:most]) + ", …" * (len(words) > most)


def tally(counts: Mapping[str, int], most: int) -> str:
    return listed([name if number == 1 else f"{number:,} {name}" for name, number in counts.items()], most)


def shortened(text: str, length: int = 400) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(byte_count: int) -> str:
    return _scaled(byte_count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = next((n for n in range(len(units)) if value < base ** (n + 1)), len(units) - 1)
    return f"{rounded(value / base**power)} {units[power]}"
