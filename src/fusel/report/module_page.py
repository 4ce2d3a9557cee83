"""The page for one module: what fusion did and why, the kernels, memory, and the passes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from fusel.compiler.progress import show_progress
from fusel.hlo import ops
from fusel.hlo.module import Instruction, Module, post_order
from fusel.native.target import host_target
from fusel.passes.fusion.outline import fusible_computations
from fusel.report.hlo_graphs import HloGraphs, is_fusion_result
from fusel.report.kernels_tab import KernelsTab
from fusel.report.measuring import leaves
from fusel.report.memory_tab import memory_tab
from fusel.report.page import (
    Cell,
    Fact,
    Page,
    Pane,
    Panes,
    Paragraph,
    Tab,
    Table,
    Text,
    duration,
    figure,
    listed,
    size,
    tally,
)
from fusel.report.recording import Recording
from fusel.runtime.thunks import KernelThunk, ParallelThunk, Thunk

_HINT = (
    "Select a kernel to see what went into it, why fusion stopped there, its time and its assembly. "
    "An instruction has the colour of the kernel that computes it, and is grey if several do, or none."
)
_MOST_LISTED = 4
_PLUMBING = (ops.CONSTANT, ops.BROADCAST, ops.RESHAPE)
_HEAVY = (ops.DOT, ops.CONVOLUTION, ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER, ops.GATHER)


def module_page(module: Module, make_arguments: Callable[[], Sequence[Any]]) -> Page:
    """Compiles for this machine, and times the kernels on the arguments unless they are too large."""
    page = Page(module.name, f"{module.path or 'A module'}, compiled for {host_target().cpu}", _HINT)
    with show_progress(module.name) as progress:
        progress.stage = "simplifying and fusing"
        recording = Recording(module)
        fusion = _Fusion(page, recording)
        progress.stage = "timing kernels"
        kernels = KernelsTab(page, recording, fusion.addresses, make_arguments)
        page.tabs = [
            fusion.tab([thunk.name for _, thunk in kernels.kernels]),
            kernels.tab(fusion.summaries),
            memory_tab(page, recording, fusion.addresses),
            _passes_tab(recording),
            Tab("Input", [Panes([Pane("As given", list(HloGraphs(page, module).numbers.values()))])]),
        ]
    page.figures = [
        figure(recording.source_opcodes.total(), "instruction"),
        figure(len(kernels.kernels), "kernel"),
        *([(duration(kernels.call_seconds), "for a call")] if kernels.call_seconds else []),
        (size(recording.thunks.interface.arena_bytes), "in the arena"),
    ]
    return page


class _Fusion:
    """The graphs before and after fusion, with each kernel tied to the instructions that it computes."""

    def __init__(self, page: Page, recording: Recording) -> None:
        self._page, self._recording = page, recording
        self._before, self._after = (
            HloGraphs(page, module, list(dict.fromkeys(fusible_computations(module))))
            for module in (recording.unfused, recording.optimized)
        )
        unfused = {computation.name: number for computation, number in self._before.numbers.items()}
        for computation, number in self._after.numbers.items():
            twin = unfused[computation.name]
            page.graphs[number].twin, page.graphs[twin].twin = twin, number
        self._originals = {x.name: x for x in self._before.addresses}
        self.addresses = {x.name: at for x, at in self._after.addresses.items() if not is_fusion_result(x)}
        self.summaries: dict[str, tuple[str, str]] = {}
        thunks = (leaf.thunk for leaf in leaves(recording.thunks.thunks))
        kernels = {thunk.name for thunk in thunks if isinstance(thunk, KernelThunk)}
        self._homes: dict[Instruction, list[Instruction]] = defaultdict(list)
        colours = count()
        for x in self._after.addresses:
            if not is_fusion_result(x):
                self._tie(x, next(colours) if x.name in kernels else None)
        self._note_threads(recording.thunks.thunks)
        for original, homes in self._homes.items():
            node, computing = self._before.node(original), [x for x in homes if x.name in kernels]
            node.twins = [self._after.addresses[x][1] for x in homes]
            node.colour = self._after.node(computing[0]).colour if len(computing) == 1 else None

    def _note_threads(self, root: Thunk) -> None:
        notes: dict[str, list[str]] = defaultdict(list)
        for fork in post_order([root], lambda thunk: thunk.children()):
            if isinstance(fork, ParallelThunk) and fork.counter:
                notes[fork.name].append(f"its {fork.trips:,} trips run side by side")
            elif isinstance(fork, ParallelThunk):
                for number, branch in enumerate(fork.branches, 1):
                    for thunk in branch.thunks:
                        notes[thunk.name] = [
                            f"in branch {number} of {len(fork.branches)} that run side by side"
                        ]
        for x in self._after.addresses:
            lines = [*notes.get(x.name, ())] if not is_fusion_result(x) else []
            if x.op is ops.WHILE:
                lines += self._recording.reasons.get(x.called[1].root, ())
            if lines:
                node = self._after.node(x)
                node.facts = [("Threads", lines), *node.facts]

    def _members(self, x: Instruction) -> list[Instruction]:
        """The instructions from before fusion that lie between the operands of `x` and its results."""
        names = (each.name for each in (x, *filter(is_fusion_result, x.users)))
        results = [self._originals[name] for name in names if name in self._originals]
        if x.op is not ops.FUSION:
            return results
        given = {operand.name for operand in x.operands}
        return post_order(results, lambda member: (o for o in member.operands if o.name not in given))

    def _tie(self, x: Instruction, colour: int | None) -> None:
        node, members = self._after.node(x), self._members(x)
        node.colour, node.twins = colour, [self._before.addresses[member][1] for member in members]
        for member in members:
            self._homes[member].append(x)
        if colour is None:
            return
        working = [member for member in members if member.op not in _PLUMBING] or members
        heavy_first = sorted(working, key=lambda member: member.op not in _HEAVY)
        operations = tally(Counter(self._before.node(member).op for member in heavy_first), _MOST_LISTED)
        cited = [member for member in working if member.metadata and member.metadata.source_file] or working
        sources = _source_lines(self._before.node(member).source for member in cited)
        self.summaries[x.name] = operations, sources[0] if sources else ""
        facts: list[Fact] = [("Source", sources)] if sources else []
        if x.op is ops.FUSION:
            node.op = operations
            facts.insert(0, ("Why fusion stopped here", self._recording.reasons.get(x, ())))
        else:
            facts.insert(0, ("Why it is not fused", [f"{node.op} has a routine of its own"]))
        node.source, node.facts = "", [*facts, *node.facts]

    def tab(self, slowest_first: Sequence[str]) -> Tab:
        """Each graph opens at its slowest kernel."""
        for name in reversed(slowest_first):
            number, position = self.addresses[name]
            graph = self._page.graphs[number]
            graph.focus = position
            if graph.twin is not None and (twins := graph.nodes[position].twins):
                self._page.graphs[graph.twin].focus = twins[-1]
        before, after = (list(each.numbers.values()) for each in (self._before, self._after))
        return Tab("Fusion", [Panes([Pane("Before fusion", before), Pane("After fusion", after)])])


def _source_lines(places: Iterable[str]) -> list[str]:
    """`file:line` places as one line for each file, with runs of lines joined: `model.py:3-5, 9`."""
    numbers: dict[str, set[int]] = {}
    for path, _, line in (place.rpartition(":") for place in places if place):
        numbers.setdefault(path, set()).add(int(line))
    lines = []
    for path, found in numbers.items():
        starts = sorted(line for line in found if line - 1 not in found)
        ends = sorted(line for line in found if line + 1 not in found)
        runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)]
        lines.append(f"{path}:{listed(runs, 2 * _MOST_LISTED)}")
    return lines


def _passes_tab(recording: Recording) -> Tab:
    passes, before = recording.passes, recording.source_opcodes
    longest = max(record.seconds for record in passes)
    rows: list[list[Cell]] = []
    for record in passes:
        after = record.opcodes
        changes = {name: after[name] - before[name] for name in before | after if after[name] != before[name]}
        largest_first = sorted(changes, key=lambda name: -abs(changes[name]))
        words = listed(
            [f"{changes[name]:+,}\N{NO-BREAK SPACE}{name}" for name in largest_first], 2 * _MOST_LISTED
        )
        growth = after.total() - before.total()
        rows.append(
            [
                record.name,
                Text(duration(record.seconds), bar=record.seconds / longest),
                f"{after.total():,}" if record.has_changed else "",
                f"{growth:+,}" if growth else "",
                words or "rewrote instructions in place" * record.has_changed,
            ]
        )
        before = after
    busy, total = sum(record.has_changed for record in passes), sum(record.seconds for record in passes)
    summary = (
        f"{len(passes)} passes ran in {duration(total)}, in this order, and {busy} changed the module. "
        "A fusion counts as one instruction."
    )
    columns = ("Pass", "Time", ">Instructions", ">Change", "What came and went")
    return Tab("Passes", [Paragraph(summary), Table("", columns, rows)])
