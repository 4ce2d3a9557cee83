"""The tab that shows a module's temporaries: when each is alive, and where in the arena."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fusel.planning.buffers import Fork, Plan, Run, Storage
from fusel.report.page import Address, Block, Cell, Page, Paragraph, Tab, Table, Text, listed, size
from fusel.report.recording import Recording
from fusel.runtime.thunks import Space

_MOST_DRAWN = 3000  # The largest are kept. The curve of live bytes counts all.
_MOST_LISTED_VALUES = 4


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


def memory_tab(page: Page, recording: Recording, addresses: Mapping[str, Address]) -> Tab:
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
    for run in _runs(recording.assignment.plan):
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
            *_contents(page, list(writers[each])),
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
        ("Written by", "Then reused by", "Size", ">Steps"),
        rows,
    )
    return Tab(
        "Memory", [Arena(program.interface.arena_bytes, live, buffers), Paragraph(note), overview, at_peak]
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


def _contents(page: Page, writers: Sequence[Address]) -> tuple[Cell, Cell]:
    if not writers:
        return "a copy", ""
    return page.link(writers[0]), listed(
        [page.link(later).text for later in writers[1:]], _MOST_LISTED_VALUES
    )


def _sized(byte_count: int, whole: int) -> Text:
    return Text(size(byte_count), bar=byte_count / max(whole, 1))
