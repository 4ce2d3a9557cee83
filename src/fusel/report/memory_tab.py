"""The tab that shows a module's temporaries: when each is alive, and where in the arena."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fusel.hlo import ops
from fusel.hlo.places import FileNames
from fusel.hlo.shape import Shape
from fusel.planning.buffers import Fork, Plan, Run, Storage
from fusel.report.page import Address, Block, Cell, Page, Paragraph, Tab, Table, Text, size
from fusel.report.recording import Recording
from fusel.runtime.thunks import Space

_MOST_DRAWN = 3000  # The largest are kept. The curve of live bytes counts all.


class Buffer(NamedTuple):
    first: int
    last: int
    offset: int
    byte_size: int
    writer: Address | None


@dataclass
class Arena(Block):
    kind = "arena"
    byte_size: int
    live_bytes: Sequence[int]  # At each step.
    buffers: Sequence[Buffer]
    peak: int  # The step.


def memory_tab(page: Page, recording: Recording, addresses: Mapping[str, Address], names: FileNames) -> Tab:
    """`addresses` has the nodes of the optimised module by name."""
    program, entry = recording.thunks, recording.source.entry
    totals = {
        "Arguments": sum(parameter.shape.byte_size for parameter in entry.parameters),
        "Results": entry.root.shape.byte_size,
        "Constants": sum(constant.nbytes for constant in program.interface.constants),
        "Arena of temporaries": program.interface.arena_bytes,
        "Temporaries of parallel tasks, for each thread": program.interface.local_bytes,
        "Small temporaries, in registers or on the stack": sum(program.small_bytes),
    }
    overview = Table(
        "What a call needs",
        ("Kind", "Size"),
        [[kind, _sized(count, max(totals.values()))] for kind, count in totals.items()],
    )
    offsets = {storage: at.offset for storage, at in program.slices.items() if at.space is Space.ARENA}
    if not offsets:
        return Tab("Memory", [Paragraph("This program needs no arena of temporaries."), overview])
    writers: dict[Storage, dict[Address, None]] = defaultdict(dict)
    values: dict[Storage, list[tuple[int, Run, int]]] = defaultdict(list)
    for run in _runs(recording.assignment.plan):
        for number, storage in enumerate(run.results):
            values[storage.resolved()].append((run.step, run, number))
        if run.workspace:
            values[run.workspace.resolved()].append((run.step, run, -1))
        for storage in filter(None, [*run.results, run.workspace]):
            writers[storage.resolved()][addresses[run.instruction.name]] = None
    live = _live_bytes(list(offsets))
    peak = live.index(max(live))
    largest_first = sorted(offsets, key=lambda storage: -storage.byte_size)
    buffers = [
        Buffer(each.first, each.last, offsets[each], each.byte_size, next(iter(writers[each]), None))
        for each in largest_first[:_MOST_DRAWN]
    ]
    rows = [
        [
            *_contents(page, recording, addresses, names, values[each], peak),
            _sized(each.byte_size, live[peak]),
            f"{each.first} to {each.last}",
        ]
        for each in largest_first
        if each.first <= peak <= each.last
    ]
    note = (
        "Each box is a buffer: its life from left to right, and its place in the arena from the bottom up. "
        "A loop's body appears once."
    )
    if len(offsets) > _MOST_DRAWN:
        note += f" The {_MOST_DRAWN:,} largest of {len(offsets):,} are drawn."
    at_peak = Table(
        f"Alive at the peak: {size(live[peak])} at step {peak:,}",
        ("Value", "Shape", "Source", "Written by", "Size", ">Steps"),
        rows,
    )
    return Tab(
        "Memory",
        [Arena(program.interface.arena_bytes, live, buffers, peak), Paragraph(note), overview, at_peak],
    )


def _runs(plan: Plan) -> Iterator[Run]:
    for step in plan.steps:
        if isinstance(step, Run):
            yield step
            for callee in step.callees:
                yield from _runs(callee)
        elif isinstance(step, Fork):
            for branch in step.branches:
                yield from _runs(branch)


def _live_bytes(storages: Sequence[Storage]) -> list[int]:
    changes = [0] * (max(storage.last for storage in storages) + 2)
    for storage in storages:
        changes[storage.first] += storage.byte_size
        changes[storage.last + 1] -= storage.byte_size
    return list(accumulate(changes))


def _contents(
    page: Page,
    recording: Recording,
    addresses: Mapping[str, Address],
    names: FileNames,
    values: Sequence[tuple[int, Run, int]],
    step: int,
) -> tuple[Cell, ...]:
    """Of the values that a buffer holds in turn, each from its own step on, the one there at `step`."""
    if not values:
        return "a copy", "", "", ""
    earlier = [each for each in values if each[0] <= step]
    _, run, number = (
        max(earlier, key=lambda each: each[0]) if earlier else min(values, key=lambda each: each[0])
    )
    x, writer = run.instruction, page.link(addresses[run.instruction.name])
    if number < 0:
        return f"the workspace of {x.name}", "", names.cite(x.metadata.place if x.metadata else None), writer
    parts = (user for user in x.users if user.op is ops.GET_TUPLE_ELEMENT and user.attrs.index == number)
    name = next((part.name for part in parts if x.op is ops.FUSION), x.name)
    source = next((each.metadata for each in recording.members(x.name) if each.name == name), x.metadata)
    is_part = name == x.name and x.op is not ops.FUSION and len(x.shape.leaves) > 1
    shape = x.shape.leaves[number]
    label = f"{name}, result {number}" if is_part else name
    return label, str(Shape(shape.dtype, shape.dims)), names.cite(source.place if source else None), writer


def _sized(byte_count: int, whole: int) -> Text:
    return Text(size(byte_count), bar=byte_count / max(whole, 1))
