"""Schedules a routine that takes each of its rows through a list of steps.

With many rows or short ones, a task takes a few rows through every step in its local space, where they stay
in cache. With a few long rows, each step is a phase whose parts run side by side on the workspace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from fusel.loops.kernel import Frame, Kernel, Phase
from fusel.loops.sizes import ceiling
from fusel.native.abi import ALIGNMENT
from fusel.native.builder import Builder
from fusel.native.types import S64
from fusel.native.value import Value

TASK_CYCLES = 80_000
_ENOUGH_ROWS = 8


@dataclass(frozen=True)
class Step:
    """`emit(frame, space, row, part)` does one of `parts` independent parts; `space` belongs to the row."""

    emit: Callable[[Frame, Value, Value, Value], None]
    parts: int
    cycles: float  # For all parts of one row.


class Layout:
    """Hands out aligned offsets in a row's space."""

    def __init__(self) -> None:
        self.byte_size = 0

    def reserve(self, byte_size: int) -> int:
        offset = self.byte_size
        self.byte_size += ceiling(byte_size, ALIGNMENT) * ALIGNMENT
        return offset


def threads_share_rows(rows: int, row_cycles: float) -> bool:
    return rows < _ENOUGH_ROWS and row_cycles > 4 * TASK_CYCLES


def run_steps(
    steps: Sequence[Step], rows: int, layout: Layout, share_rows: bool, taken_bytes: int = 0
) -> Kernel:
    """The steps' own workspace follows `taken_bytes` of the caller's."""

    def one_part(step: Step, frame: Frame, item: Value) -> None:
        row = item / step.parts
        step.emit(
            frame,
            frame.f.address(frame.workspace, row * layout.byte_size + taken_bytes),
            row,
            item % step.parts,
        )

    def whole_row(frame: Frame, row: Value) -> None:
        space = frame.local(layout.byte_size)
        for step in steps:
            with frame.f.loop(0, step.parts) as part:
                step.emit(frame, space, row, part)

    if not share_rows:
        return Kernel((phase_over(whole_row, rows, sum(step.cycles for step in steps)),))
    phases = (phase_over(partial(one_part, s), rows * s.parts, s.cycles / s.parts) for s in steps)
    return Kernel(tuple(phases), rows * layout.byte_size)


def phase_over(emit: Callable[[Frame, Value], None], items: int, item_cycles: float) -> Phase:
    """Calls `emit(frame, item)` for independent items, in tasks of a good size."""
    per_task = ceiling(items, ceiling(items, max(1, int(TASK_CYCLES / item_cycles))))

    def emit_task(frame: Frame) -> None:
        with loop_over_part(frame.f, frame.task, per_task, items) as item:
            emit(frame, item)

    return Phase(emit_task, ceiling(items, per_task), items * item_cycles)


def part_bounds(f: Builder, part: Value, part_size: int, total: int) -> tuple[Value, Value]:
    if part_size >= total:
        return f.constant(S64, 0), f.constant(S64, total)
    start = part * part_size
    return start, f.minimum(start + part_size, total) if total % part_size else start + part_size


@contextmanager
def loop_over_part(f: Builder, part: Value, part_size: int, total: int) -> Iterator[Value]:
    if part_size == 1:
        yield part
        return
    bounds = (0, total) if part_size >= total else part_bounds(f, part, part_size, total)
    with f.loop(*bounds) as index:
        yield index


@contextmanager
def overlapping_loop(f: Builder, start: Value | int, stop: Value | int, width: int) -> Iterator[Value]:
    """Steps of `width` without a tail: the last one moves back to end at `stop`, so `stop >= width`."""
    with f.loop(start, stop, width) as index:
        if isinstance(start, int) and isinstance(stop, int) and (stop - start) % width == 0:
            yield index
        else:
            yield f.minimum(index, stop - width)
