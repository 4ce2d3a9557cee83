"""The page for one module: what fusion did and why, the kernels, memory, and the passes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from fusel.compiler.progress import show_progress
from fusel.hlo import ops
from fusel.hlo.module import Instruction, Module, Place, post_order
from fusel.hlo.places import FileNames
from fusel.native.target import host_target
from fusel.passes.fusion.kernels import reason_not_to_join
from fusel.passes.fusion.outline import fusible_computations
from fusel.report.hlo_graphs import HloGraphs, is_fusion_result
from fusel.report.kernels_tab import KernelsTab
from fusel.report.lines import line_shares
from fusel.report.measuring import leaves
from fusel.report.memory_tab import memory_tab
from fusel.report.page import (
    Address,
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
    shortened,
    size,
    tally,
)
from fusel.report.recording import Recording
from fusel.report.source_tab import source_tab
from fusel.runtime.profile import Profile
from fusel.runtime.thunks import KernelThunk, ParallelThunk, Thunk

HINT = (
    "Select a kernel to see what went into it, why fusion stopped there, its time and its assembly. "
    "An instruction has the colour of the kernel that computes it, and is grey if several do, or none."
)
_MOST_LISTED = 4
_VIEWS = (ops.RESHAPE, ops.BITCAST, ops.GET_TUPLE_ELEMENT)
_PLUMBING = (ops.CONSTANT, ops.BROADCAST, ops.RESHAPE)
_HEAVY = (ops.DOT, ops.CONVOLUTION, ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER, ops.GATHER)


def module_page(module: Module, make_arguments: Callable[[], Sequence[Any]]) -> Page:
    """Compiles for this machine, and times the kernels on the arguments unless they are too large."""
    page = Page(module.name, f"{module.path or 'A module'}, compiled for {host_target().cpu}", HINT)
    with show_progress(module.name) as progress:
        progress.stage = "simplifying and fusing"
        recording = Recording(module)
        names = FileNames(recording.paths)
        progress.stage = "timing kernels"
        part = ModuleTabs(page, recording, names, make_arguments)
    page.tabs = [*part.tabs[:2], source_tab(part.line_seconds, part.kernels_by_line, names), *part.tabs[2:]]
    page.figures = [
        figure(recording.source_opcodes.total(), "instruction"),
        figure(len(part.kernels.kernels), "kernel"),
        *([(duration(part.kernels.call_seconds), "for a call")] if part.kernels.call_seconds else []),
        (size(recording.thunks.interface.arena_bytes), "in the arena"),
    ]
    return page


class ModuleTabs:
    """One module's part of a page. Its times are those of a profile, or else of made-up arguments."""

    def __init__(
        self,
        page: Page,
        recording: Recording,
        names: FileNames,
        timing: Profile | Callable[[], Sequence[Any]],
        name: str = "",
    ) -> None:
        prefix = name and f"{name}: "
        fusion = _Fusion(page, recording, names, prefix)
        self.kernels = KernelsTab(page, recording, fusion.addresses, timing)
        given = HloGraphs(page, recording.source, prefix=prefix, names=names)
        self.tabs = [
            fusion.tab([thunk.name for _, thunk in self.kernels.kernels]),
            self.kernels.tab(fusion.summaries),
            memory_tab(page, recording, fusion.addresses, names),
            _passes_tab(recording),
            Tab("Input", [Panes([Pane("As given", list(given.numbers.values()))])]),
        ]
        self.line_seconds: dict[Place | None, float] = defaultdict(float)
        self.kernels_by_line: dict[Place, Counter[Address]] = defaultdict(Counter)  # In nanoseconds.
        for leaf, thunk in self.kernels.kernels:
            shares, seconds = line_shares(recording, thunk.name), self.kernels.total_seconds(leaf)
            for place, share in shares.items():
                self.kernels_by_line[place][fusion.addresses[thunk.name]] += round(share * seconds * 1e9)
                self.line_seconds[place] += share * seconds
            self.line_seconds[None] += 0 if shares else seconds


class _Fusion:
    """The graphs before and after fusion, with each kernel tied to the instructions that it computes."""

    def __init__(self, page: Page, recording: Recording, names: FileNames, prefix: str) -> None:
        self._page, self._recording = page, recording
        self._before, self._after = (
            HloGraphs(page, module, list(dict.fromkeys(fusible_computations(module))), prefix, names)
            for module in (recording.unfused, recording.optimized)
        )
        unfused = {computation.name: number for computation, number in self._before.numbers.items()}
        for computation, number in self._after.numbers.items():
            twin = unfused[computation.name]
            page.graphs[number].twin, page.graphs[twin].twin = twin, number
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
        self._explain_neighbours(kernels)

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

    def _explain_neighbours(self, kernels: set[str]) -> None:
        """Both of two kernels that hand over an array get the reason why they are not one."""
        apart: dict[Instruction, dict[Instruction, str]] = defaultdict(dict)
        for user in (x for x in self._after.addresses if x.name in kernels and not is_fusion_result(x)):
            for value in user.operands:
                maker = stored = value
                while maker.op in _VIEWS:
                    stored, maker = maker if is_fusion_result(maker) else maker.operands[0], maker.operands[0]
                if maker.name in kernels:
                    reason = self._reason_apart(maker, stored, user)
                    apart[maker].setdefault(user, reason)
                    apart[user].setdefault(maker, reason)
        for x, neighbours in apart.items():
            node = self._after.node(x)
            lines = [
                line
                for other, reason in neighbours.items()
                for line in (self._page.link(self._after.addresses[other]), reason)
            ]
            node.facts = [node.facts[0], ("Why it is apart from its neighbours", lines), *node.facts[1:]]

    def _reason_apart(self, maker: Instruction, value: Instruction, user: Instruction) -> str:
        reasons = self._recording.reasons
        for x in (maker, user):
            if x.op is not ops.FUSION:
                return f"{x.name} has a routine of its own"
        lines = reasons.get(maker, ())
        stored = next((line for line in lines if line.startswith(f"{value.name} is stored: ")), None)
        stored = stored or f"{value.name} is stored as a side result"
        for x, other in ((maker, user), (user, maker)):
            for line in reasons.get(x, ()):
                if line.startswith(opening := f"not joined with {other.name}: "):
                    return f"{stored}; and {line.removeprefix(opening)}"
        for x in (maker, user):
            if refusal := reason_not_to_join(x):
                return f"{stored}; and {refusal}"
        return f"{stored}; and both are too small to gain from sharing tiles"

    def _tie(self, x: Instruction, colour: int | None) -> None:
        node, members = self._after.node(x), self._recording.members(x.name)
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
        self.summaries[x.name] = operations, shortened(sources[0], 60) if sources else ""
        facts: list[Fact] = []
        if x.op is ops.FUSION:
            node.op = operations
            facts.insert(0, ("Why fusion stopped here", self._recording.reasons.get(x, ())))
        else:
            facts.insert(0, ("Why it is not fused", [f"{node.op} has a routine of its own"]))
        node.source, node.facts = "\n".join(sources), [*facts, *node.facts]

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
        lines.append(f"{path}:{', '.join(runs)}")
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
