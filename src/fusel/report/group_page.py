"""The page for a group: a lane for each device with what it sends and waits for, and any deadlock's cycle."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from fusel.distributed.deadlock import Wait
from fusel.distributed.operations import COLLECTIVES, DEVICE_OPS, IDS, collective_kind
from fusel.distributed.ordering import Edge, Ordering
from fusel.distributed.places import Level, sharded_device
from fusel.distributed.structure import Members, Structure
from fusel.distributed.topology import choose_topology
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module
from fusel.report.hlo_graphs import HloGraphs
from fusel.report.page import (
    Address,
    Block,
    Cell,
    Fact,
    Page,
    Pane,
    Panes,
    Paragraph,
    Tab,
    Table,
    counted,
    figure,
    shortened,
)

_HINT = (
    "A lane shows what one device sends, receives and does together with others, from the top down. "
    "Select an instruction to see what it waits for."
)
_MOST_LANES = 64  # Of replicas and partitions, which only repeat the modules.


class Item(NamedTuple):
    lane: int
    row: int
    address: Address
    step: int  # Its place in the cycle, from 1, or 0.


class Arrow(NamedTuple):
    start: int  # The number of an item.
    end: int
    kind: str  # "data", "bond" between those that run as one, or "wait" in the cycle.


@dataclass
class Scene:
    """Computations that run side by side."""

    title: str
    graphs: Sequence[int]
    items: list[Item] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)


@dataclass
class Lanes(Block):
    kind = "lanes"
    devices: Sequence[tuple[int, str]]  # With their modules' names.
    scenes: Sequence[Scene]


def group_page(modules: Sequence[Module], replicas: int | None, cycle: Sequence[Wait] = ()) -> Page:
    """For a group that is well formed, and has no deadlock unless `cycle` is one."""
    paths = ", ".join(module.path or module.name for module in modules)
    title = modules[0].name if len(modules) == 1 else f"A group of {len(modules)} modules"
    page = Page(title, shortened(paths), _HINT)
    group = _Group(page, modules, replicas, cycle)
    lanes = group.lanes()
    blocks: list[Block] = [lanes]
    if cycle:
        alarm = (
            "Deadlock: each red instruction waits for the one that its arrow points to, so none can start."
        )
        blocks = [Paragraph(alarm, is_alarm=True), lanes, group.cycle_table()]
    elif not lanes.scenes[0].items:
        blocks.append(Paragraph("The devices exchange nothing."))
    if len(lanes.devices) < group.device_count:
        blocks.append(Paragraph(f"{len(lanes.devices)} of the {group.device_count:,} devices are shown."))
    numbers = [number for graphs in group.graphs for number in graphs.numbers.values()]
    page.tabs = [Tab("Devices", blocks), Tab("Modules", [Panes([Pane("Computation", numbers)])])]
    structure = group.structure
    page.figures = [
        figure(group.device_count, "device"),
        figure(len(structure.channels), "channel"),
        figure(len(set(map(structure.together, structure.collectives))), "collective"),
        ("deadlock" if cycle else "ok", "verdict"),
    ]
    return page


class _Group:
    def __init__(
        self, page: Page, modules: Sequence[Module], replicas: int | None, cycle: Sequence[Wait]
    ) -> None:
        self._page, self._modules, self._cycle = page, modules, cycle
        self.structure = Structure(modules)
        self._places, self._ordering = self.structure.places, Ordering(self.structure)
        self._topology = choose_topology(modules, replicas)
        self.graphs = [
            HloGraphs(page, module, prefix=f"{number}: " * (len(modules) > 1))
            for number, module in enumerate(modules)
        ]
        self._addresses = {x: at for graphs in self.graphs for x, at in graphs.addresses.items()}
        self._steps = self._number_steps()
        self._shown = dict.fromkeys(self._steps)
        self._busy: set[Computation] = set()  # Those that hold something shown.
        for computation in self._places.module_of:
            for x in computation.instructions:
                if x in self._steps or _communicates(x) or not self._busy.isdisjoint(x.called):
                    self._shown[x] = None
                    self._busy.add(computation)
        copies = range(min(self._topology.device_count, max(_MOST_LANES, len(modules))))
        self._homes = [copies[number :: len(modules)] for number in range(len(modules))]
        placed = {device for x in self._shown for device in self._devices(x)}
        self._lanes = {device: lane for lane, device in enumerate(sorted({*copies, *placed}))}
        self.device_count = max(self._topology.device_count, len(self._lanes))

    def _number_steps(self) -> dict[Instruction, int]:
        """The instructions of the cycle, less the middle of each run within one device."""
        steps: dict[Instruction, int] = {}
        for is_local, group in groupby(enumerate(self._cycle, 1), lambda step: step[1].is_local):
            run = list(group)
            for number, wait in (*run[:2], *run[-2:]) if is_local else run:
                steps |= {member.instruction: number for member in wait.members}
        return steps

    def _devices(self, x: Instruction) -> Sequence[int]:
        device = sharded_device(x)
        return self._homes[self._places.module_index(x)] if device is None else [device]

    def lanes(self) -> Lanes:
        """The scene with the cycle comes first."""
        if self._cycle:  # No order suits all, so each device keeps its own.
            order: list[Members] = [(x,) for each in self._places.module_of for x in each.post_order()]
        else:
            order = list(dict.fromkeys(map(self.structure.together, self._ordering.verify())))
        positions = {x: position for position, members in enumerate(order) for x in members}
        scenes = []
        for title, computations in self._side_by_side():
            inside = (x for computation in computations for x in computation.instructions if x in self._shown)
            nodes = [order[position] for position in sorted({positions[x] for x in inside})]
            graphs = [self._addresses[computation.root][0] for computation in computations]
            scenes.append(self._draw(Scene(title, graphs), nodes))
        scenes.sort(key=lambda scene: not any(item.step for item in scene.items))
        for x in self._shown:
            self._annotate(x)
        names = [(device, self._modules[device % len(self._modules)].name) for device in self._lanes]
        return Lanes(names, scenes)

    def _side_by_side(self) -> list[tuple[str, list[Computation]]]:
        found = [("the entry computations", [module.entry for module in self._modules])]
        seen: set[Computation] = set()
        for _, computations in found:
            for x in (x for computation in computations for x in computation.instructions):
                for number, callee in enumerate(x.called):
                    if callee in self._busy and callee not in seen:
                        callers = [each for each in self.structure.together(x) if number < len(each.called)]
                        callees = [caller.called[number] for caller in callers]
                        seen.update(callees)
                        found.append((f"{Level(x, number)}: {', '.join(c.name for c in callers)}", callees))
        return found

    def _draw(self, scene: Scene, nodes: Sequence[Members]) -> Scene:
        items: dict[Instruction, list[int]] = defaultdict(list)  # One on each device that runs it.
        free_rows = [0] * len(self._lanes)
        for members in nodes:
            seats = [(x, self._lanes[device]) for x in members for device in self._devices(x)]
            row = max(free_rows[lane] for _, lane in seats)
            if not self._cycle:
                awaited = (items.get(before) for before in self._ordering.predecessors(members[0]))
                row = max([row, *(scene.items[numbers[0]].row + 1 for numbers in awaited if numbers)])
            for x, lane in seats:
                items[x].append(len(scene.items))
                scene.items.append(Item(lane, row, self._addresses[x], self._steps.get(x, 0)))
                free_rows[lane] = row + 1
        waits = self._waits(items)
        scene.arrows = [Arrow(items[waiter][0], items[awaited][0], "wait") for waiter, awaited in waits]
        for x in items:
            channel = self.structure.channel_of(x)
            if channel and x is channel.send and (channel.recv_done, x) not in waits:
                ends = zip(items[x], items.get(channel.recv_done, ()), strict=False)
                scene.arrows += (Arrow(start, end, "data") for start, end in ends)
            elif x is (members := self.structure.together(x))[0]:
                seated = {scene.items[n].lane: n for member in members for n in items.get(member, ())}
                scene.arrows += self._bonds(x, seated)
        return scene

    def _waits(self, shown: Container[Instruction]) -> dict[Edge, None]:
        """The arrows of the cycle, if it is among what is shown. They leap over the steps that are not."""
        waits = [wait for wait in self._cycle if wait.waiter.instruction in shown]
        arrows: dict[Edge, None] = {}
        for wait, following in pairwise([*waits, *waits[:1]]):
            end = wait.awaited if wait.awaited.instruction in shown else following.waiter
            arrows[wait.waiter.instruction, end.instruction] = None
        return arrows

    def _bonds(self, x: Instruction, seated: dict[int, int]) -> Iterator[Arrow]:
        """`seated` has the item in each lane of `x` and of those that run as one with it."""
        groups: list[Sequence[int]] = [list(self._lanes)] if len(self.structure.together(x)) > 1 else []
        if x.op in COLLECTIVES and sharded_device(x) is None:
            groups = [*self._topology.groups(self.structure, x)]
        is_permute = collective_kind(x) is ops.COLLECTIVE_PERMUTE
        for group in groups:
            lanes = [self._lanes.get(device) for device in (group if is_permute else sorted(group))]
            for start, end in pairwise(seated[lane] for lane in lanes if lane in seated):
                if start != end:
                    yield Arrow(start, end, "data" if is_permute else "bond")

    def _annotate(self, x: Instruction) -> None:
        graph, number = self._addresses[x]
        node, channel = self._page.graphs[graph].nodes[number], self.structure.channel_of(x)
        facts: list[Fact] = []
        if step := self._steps.get(x):
            facts.append((f"Step {step:,} of the deadlock", [_sentence(self._cycle[step - 1])]))
        if channel:
            node.colour = x.attrs.channel_id
            facts.append(
                (f"Channel {x.attrs.channel_id}", [self._link(end) for end in channel if end is not x])
            )
        elif x.op in COLLECTIVES:
            node.colour = x.attrs.channel_id or 0
            groups = self._topology.groups(self.structure, x)
            facts.append(("Devices that meet", [shortened(" ".join(str(list(each)) for each in groups))]))
        others = [self._link(member) for member in self.structure.together(x) if member is not x]
        node.facts = [*facts, ("Runs as one with", others), *node.facts]

    def _link(self, x: Instruction) -> Cell:
        return self._page.link(self._addresses[x])

    def cycle_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                f"{number:,}",
                str(wait.waiter.device),
                self._link(wait.waiter.instruction),
                _sentence(wait).removeprefix(f"{wait.waiter.instruction.name} "),
                wait.waiter.source,
            ]
            for number, wait in enumerate(self._cycle, 1)
        ]
        columns = (">Step", ">Device", "Instruction", "Why it waits", "Source")
        return Table(f"The cycle has {counted(len(rows), 'step')}", columns, rows)


def _communicates(x: Instruction) -> bool:
    return x.op in DEVICE_OPS and x.op not in IDS


def _sentence(wait: Wait) -> str:
    others = [
        f"{each.instruction.name} on device {each.device}" for each in wait.members if each != wait.waiter
    ]
    return (
        f"{wait.waiter.instruction.name} {wait.reason}"
        + f", and runs as one with {', '.join(others)}" * bool(others)
    )
