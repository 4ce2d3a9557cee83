"""The kernel of a fusion.

One stage is spread over a whole grid. Of several, each block takes one row, a point of the axes that they
share, through them all; a value that only those stages use stays in shared memory.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from fusel.backends.cuda.kernels.costs import digits, row_count, row_threads
from fusel.backends.cuda.kernels.grids import BLOCK, Grid
from fusel.backends.cuda.kernels.nests import emit_round
from fusel.backends.cuda.kernels.scatters import scatter_kernel
from fusel.backends.cuda.kernels.schedule import choose_schedule
from fusel.backends.cuda.kernels.threads import Team
from fusel.backends.cuda.kernels.transposes import find_transpose
from fusel.backends.cuda.nvptx import barrier
from fusel.index.expr import Expr, delinearize, recombine
from fusel.loops import ir
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.members import FusedStages, Member
from fusel.loops.points import Memory
from fusel.loops.transform import cut_at_edges, merge_axes, restrict
from fusel.native.value import Value

_MOST_CHOICES = 8  # A thread computes both sides of each, so with more the loop is cut at its edges.


class BlockStages(FusedStages):
    def kernel(self, repeats: float) -> Kernel:
        if len(self._members) > 1:
            threads = row_threads(self._members)
            return Kernel(
                (Grid(partial(self._emit_row, threads), row_count(self._members[0]), threads=threads),)
            )
        stage = self._members[0].lowered.stage
        if stage.is_scatter:
            return scatter_kernel(stage, self._bind)
        regions = _regions(stage)
        if len(regions) == 1 and (transpose := find_transpose(regions[0])):

            def emit(frame: Frame) -> None:
                team = Team(frame, transpose.threads)
                transpose.emit(team, self._bind(team), team.indices.variable(frame.task, transpose.rounds))

            return Kernel((Grid(emit, transpose.rounds, threads=transpose.threads),))
        return Kernel((self._grid(regions),))

    def _bind(self, team: Team) -> Memory:
        return _memory(team, self._members[0], self._pointers(team.frame))

    def _grid(self, regions: Sequence[ir.Stage]) -> Grid:
        """Each region has a run of blocks."""
        schedules = [choose_schedule(region) for region in regions]
        if len(regions) > 1:
            schedules = [replace(schedule, threads=BLOCK) for schedule in schedules]
        firsts = list(accumulate((schedule.rounds for schedule in schedules), initial=0))

        def emit(frame: Frame) -> None:
            team, block = Team(frame, schedules[0].threads), frame.task
            kind = sum(((block >= first).to(block.type) for first in firsts[1:-1]), block * 0)
            for case in frame.f.cases(kind, len(regions)):
                frame.local_bytes = 0
                number = team.indices.variable(block - firsts[case], schedules[case].rounds)
                emit_round(team, self._bind(team), regions[case], schedules[case], number)

        return Grid(emit, firsts[-1], threads=schedules[0].threads)

    def _emit_row(self, threads: int, frame: Frame) -> None:
        team, pointers, leader = Team(frame, threads), self._pointers(frame), self._members[0]
        rows = row_count(leader)
        extents = [leader.lowered.stage.axes[number].extent for number in leader.axes]
        row = delinearize(team.indices.variable(frame.task, rows), extents)
        private = {key: b for member in self._members for key, b in member.arrays() if key not in pointers}
        pointers |= {key: frame.local(buffer.byte_size // rows) for key, buffer in private.items()}
        private_bytes = frame.local_bytes
        for member in self._members:
            stage, strides = member.lowered.stage, digits(member.lowered)
            relocations = {
                buffer: partial(
                    _drop_digits, [(strides[buffer, n], stage.axes[n].extent) for n in member.axes]
                )
                for key, buffer in member.arrays()
                if key in private and member.axes
            }
            ranges = {stage.axes[number]: (at, 1) for number, at in zip(member.axes, row, strict=True)}
            if member is not leader:
                barrier(frame.f)
            for region in _regions(restrict(stage, ranges, relocations)):
                frame.local_bytes = private_bytes  # What a reduction takes beyond them, it leaves free.
                schedule, memory = choose_schedule(region, threads), _memory(team, member, pointers)
                with team.loop(schedule.rounds) as number:
                    emit_round(team, memory, region, schedule, number)


def _memory(team: Team, member: Member, pointers: dict[Hashable, Value]) -> Memory:
    return team.memory({buffer: pointers[key] for key, buffer in member.arrays()}, member.lowered.operands)


def _regions(stage: ir.Stage) -> list[ir.Stage]:
    has_many_choices = sum(isinstance(node, ir.Choose) for node in stage.nodes) > _MOST_CHOICES
    return list(map(merge_axes, cut_at_edges(stage) if has_many_choices else [stage]))


def _drop_digits(parts: Sequence[tuple[int, int]], address: Expr) -> Expr:
    """The address within a row, given the stride and extent of each axis that numbers the rows."""
    for stride, extent in sorted(parts, reverse=True):
        address = address // (stride * extent) * stride + address % stride
    return recombine(address)
