"""The page of a profiled script: its source and functions, and then the tabs of its slowest programs."""

import sys
from collections import Counter, defaultdict

from fusel.hlo.module import Place
from fusel.native.target import host_target
from fusel.report.module_page import HINT, ModuleTabs
from fusel.report.page import Address, Cell, Page, Pane, Panes, Paragraph, Tab, Table, Text, duration, figure
from fusel.report.source_tab import source_tab
from fusel.report.summary import Summary

_MOST_PROGRAMS = 6
_LEAST_SHARE = 0.02


def script_page(summary: Summary) -> Page:
    page = Page(summary.names.name(sys.argv[0]) or "A profile", f"Profiled on {host_target().cpu}", HINT)
    seconds = {program: profile.root.busy_nanoseconds / 1e9 for program, profile in summary.profiles.items()}
    slowest = sorted(seconds, key=lambda program: -seconds[program])[:_MOST_PROGRAMS]
    shown = slowest[:1] + [each for each in slowest[1:] if seconds[each] >= _LEAST_SHARE * summary.seconds]
    parts = [
        (
            summary.name(each),
            ModuleTabs(page, each.recording, summary.names, summary.profiles[each], summary.name(each)),
        )
        for each in shown
    ]
    kernels: dict[Place, Counter[Address]] = defaultdict(Counter)
    for _, part in parts:
        for place, addresses in part.kernels_by_line.items():
            kernels[place].update(addresses)
    page.tabs = [source_tab(summary.lines, kernels, summary.names), _functions_tab(summary, len(shown))]
    for same in zip(*(part.tabs for _, part in parts), strict=True):
        page.tabs.append(_merged([name for name, _ in parts], same))
    page.figures = [
        figure(len(summary.functions), "function"),
        (duration(summary.seconds), "running"),
        (duration(sum(function.compile_seconds for function in summary.functions)), "compiling"),
    ]
    return page


def _functions_tab(summary: Summary, shown: int) -> Tab:
    rows: list[list[Cell]] = [
        [
            each.name,
            f"{each.calls:,}",
            Text(duration(each.seconds), bar=each.seconds / (summary.seconds or 1)),
            f"{each.compiles:,}",
            duration(each.compile_seconds),
            "; ".join(list(dict.fromkeys(each.changes))[:5]),
        ]
        for each in summary.functions
    ]
    columns = ("Function", ">Calls", "Run time", ">Compiles", ">Compile time", "What changed")
    note = f"The other tabs describe the slowest {shown} of {len(summary.profiles):,} programs."
    return Tab("Functions", [Table("", columns, rows), Paragraph(note)])


def _merged(names: list[str], tabs: tuple[Tab, ...]) -> Tab:
    """Panes offer the graphs of all programs. Anything else follows its program's name."""
    panes = [block.panes for tab in tabs for block in tab.blocks if isinstance(block, Panes)]
    if panes:
        sides = zip(*panes, strict=True)
        return Tab(
            tabs[0].title,
            [Panes([Pane(side[0].title, [g for p in side for g in p.graphs]) for side in sides])],
        )
    titled = ((Paragraph(name, is_heading=True), *tab.blocks) for name, tab in zip(names, tabs, strict=True))
    return Tab(tabs[0].title, [block for blocks in titled for block in blocks])
