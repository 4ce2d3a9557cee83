"""Turns a buffer assignment into the thunk tree, placing every storage in one of the run's spaces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusel.analysis.packing import Interval, pack_intervals, peak_bytes
from fusel.hlo import ops
from fusel.hlo.attributes import Literal
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.ops.custom_calls import callback_index
from fusel.hlo.shape import AnyShape
from fusel.native.abi import ALIGNMENT
from fusel.planning.buffers import Assignment, Copy, Fork, Plan, Run, Step, Storage
from fusel.planning.order import SMALL_BYTES
from fusel.runtime.image import HostCall, Interface
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    ParallelThunk,
    SequentialThunk,
    Space,
    Thunk,
    WhileThunk,
)

_STACK_BYTES = 64 << 10  # Of all small temporaries together; any thread's stack has room for that.
_GAP_BYTES = 4096  # After the temporaries of a task, or prefetchers would take those of the next thread.
_NOTHING = BufferSlice(Space.ARENA, 0, 0, 0)


@dataclass(frozen=True)
class ThunkProgram:
    thunks: SequentialThunk
    argument_count: int  # With the weights: the inputs whose values are not known yet.
    interface: Interface  # Less what only the code of its kernels tells.
    small_bytes: tuple[int, ...]
    slices: dict[Storage, BufferSlice]


def emit_thunks(assignment: Assignment, parameters: tuple[AnyShape, ...], result: AnyShape) -> ThunkProgram:
    """The shapes are those that callers see."""
    return _Emitter(assignment).program(parameters, result)


class _Emitter:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.inputs = [*assignment.inputs, *assignment.weights.values()]
        self.slices: dict[Storage, BufferSlice] = {}
        self.constants: dict[Literal, int] = {}
        self.host_calls: list[HostCall] = []
        self.has_loops = False

    def program(self, parameters: tuple[AnyShape, ...], result: AnyShape) -> ThunkProgram:
        small, large, stack_bytes = [], [], 0
        for storage in sorted(self.assignment.temporaries, key=lambda storage: not storage.is_loop_state):
            if storage.byte_size <= SMALL_BYTES and stack_bytes < _STACK_BYTES:
                small.append(storage)
                stack_bytes += max(storage.byte_size, 16)
            else:
                large.append(storage)
        spaces = {
            Space.INPUT: self.inputs,
            Space.OUTPUT: self.assignment.outputs,
            Space.SMALL: small,
        }
        for space, storages in spaces.items():
            self.slices |= {each: BufferSlice(space, n, 0, each.byte_size) for n, each in enumerate(storages)}
        arena_bytes, live_bytes = self._pack([each for each in large if not each.is_private], Space.ARENA)
        local_bytes, _ = self._pack([each for each in large if each.is_private], Space.LOCAL)
        local_bytes += _GAP_BYTES if local_bytes else 0
        thunks = self._sequence(self.assignment.plan)
        interface = Interface(
            parameters,
            result,
            tuple(np.require(literal.value, requirements=["C", "A"]) for literal in self.constants),
            arena_bytes,
            live_bytes,
            local_bytes,
            lapack_routines=(),
            host_calls=tuple(self.host_calls),
            may_run_long=self.has_loops,
            weights=tuple(self.assignment.weights),
            aliases=tuple(self.assignment.aliases),
        )
        small_bytes = tuple(storage.byte_size for storage in small)
        return ThunkProgram(thunks, len(self.inputs), interface, small_bytes, self.slices)

    def _pack(self, storages: Sequence[Storage], space: Space) -> tuple[int, int]:
        """The size of the space, and the most that is alive in it at once."""
        lives = [Interval(storage.first, storage.last, storage.byte_size) for storage in storages]
        offsets, byte_size = pack_intervals(lives, ALIGNMENT)
        for storage, offset in zip(storages, offsets, strict=True):
            self.slices[storage] = BufferSlice(space, 0, offset, storage.byte_size)
        return byte_size, peak_bytes(lives)

    def _slice(self, storage: Storage | None) -> BufferSlice:
        if storage is None or not storage.byte_size:
            return _NOTHING
        if storage.literal is None:
            return self.slices[storage.resolved()]
        number = self.constants.setdefault(Literal(storage.literal), len(self.constants))
        return BufferSlice(Space.INPUT, len(self.inputs) + number, 0, storage.byte_size)

    def _slices(self, storages: Sequence[Storage]) -> tuple[BufferSlice, ...]:
        return tuple(map(self._slice, storages))

    @one_level_deeper
    def _sequence(self, plan: Plan, around: dict[Instruction, Thunk] | None = None) -> SequentialThunk:
        """A branch is given the thunks of the instructions `around` it, and adds its own to them."""
        thunks: dict[Thunk, None] = {}
        emitted = {} if around is None else around
        for step in plan.steps:
            if isinstance(step, Copy):
                if step.source.byte_size:
                    thunks[
                        CopyThunk(self._slice(step.source), self._slice(step.destination), name="copy")
                    ] = None
                continue
            if thunk := self._fork(step, emitted) if isinstance(step, Fork) else self._thunk(step):
                instructions = list(_instructions(step))
                if isinstance(step, Run) or step.loop:
                    thunk.name, thunk.metadata = instructions[0].name, instructions[0].metadata
                thunk.after = tuple(each for each in _makers(instructions, emitted) if each in thunks)
                thunks[thunk] = None
                emitted.update(dict.fromkeys(instructions, thunk))
        return SequentialThunk(tuple(thunks), name=plan.name)

    def _fork(self, fork: Fork, emitted: dict[Instruction, Thunk]) -> ParallelThunk:
        self.has_loops |= fork.loop is not None
        branches = tuple(self._sequence(branch, None if fork.loop else emitted) for branch in fork.branches)
        shared = tuple(each for each in self._slices(fork.shared) if each.space is not Space.ARENA)
        counter = self._slice(fork.counter) if fork.counter else None
        return ParallelThunk(branches, shared, fork.trips, counter, name="branches")

    def _thunk(self, run: Run) -> Thunk | None:
        """None for an instruction that makes only tokens and empty arrays."""
        x, operands, results = run.instruction, self._slices(run.operands), self._slices(run.results)
        if entry := run.kernel:
            entry.calls += 1
            return KernelThunk(
                entry.number,
                operands,
                results,
                self._slice(run.workspace),
                entry.kernel.flops,
                entry.kernel.bytes_moved or sum(buffer.byte_size for buffer in operands + results),
                entry.stages is not None and entry.stages.has_product,
            )
        if x.op is ops.WHILE:
            self.has_loops = True
            condition, body = map(self._sequence, run.callees)
            return WhileThunk(condition, self._slice(run.callees[0].results[0]), body, run.trip_count)
        if x.op is ops.CONDITIONAL:
            return ConditionalThunk(operands[0], tuple(map(self._sequence, run.callees)))
        if x.op is ops.CUSTOM_CALL:
            shapes = tuple(leaf for operand in x.operands for leaf in operand.shape.leaves)
            self.host_calls.append(HostCall(callback_index(x), shapes, x.shape.leaves))
            return HostCallThunk(len(self.host_calls) - 1, operands, results)
        assert x.shape.byte_size == 0, f"{x} has no kernel"
        return None


def _instructions(step: Step) -> Iterator[Instruction]:
    """Those of its own computation that a step runs."""
    if isinstance(step, Run):
        yield step.instruction
    elif isinstance(step, Fork) and step.loop:
        yield step.loop
    elif isinstance(step, Fork):
        yield from (x for branch in step.branches for inner in branch.steps for x in _instructions(inner))


def _makers(instructions: Sequence[Instruction], emitted: Mapping[Instruction, Thunk]) -> dict[Thunk, None]:
    """The thunks of their operands and control predecessors, looking through what has none."""
    starts = [predecessor for x in instructions for predecessor in x.predecessors]
    behind = post_order(starts, lambda each: () if each in emitted else each.predecessors)
    return dict.fromkeys(emitted[each] for each in behind if each in emitted)
