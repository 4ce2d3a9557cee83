"""Turns a buffer assignment into the thunk tree, placing every storage in one of the run's spaces."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusel.analysis.packing import Interval, pack_intervals, peak_bytes
from fusel.errors import VerifyError
from fusel.hlo import ops
from fusel.hlo.attributes import Literal
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.hlo.ops.custom_calls import read_config
from fusel.native.abi import ALIGNMENT
from fusel.planning.buffers import Assignment, Copy, Plan, Run, Storage
from fusel.planning.order import SMALL_BYTES
from fusel.runtime.image import Interface
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    HostCall,
    HostCallThunk,
    KernelThunk,
    SequentialThunk,
    Space,
    Thunk,
    WhileThunk,
)

_STACK_BYTES = 64 << 10  # Of all small temporaries together; any thread's stack has room for that.
_NOTHING = BufferSlice(Space.ARENA, 0, 0, 0)


@dataclass(frozen=True)
class ThunkProgram:
    thunks: SequentialThunk
    argument_count: int  # With the weights: the inputs whose values are not known yet.
    interface: Interface  # Less what only the code of its kernels tells.
    small_bytes: tuple[int, ...]
    slices: dict[Storage, BufferSlice]


def emit_thunks(assignment: Assignment, entry: Computation) -> ThunkProgram:
    """`entry` has the signature that callers see."""
    return _Emitter(assignment).program(entry)


class _Emitter:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.inputs = [*assignment.inputs, *assignment.weights.values()]
        self.slices: dict[Storage, BufferSlice] = {}
        self.constants: dict[Literal, int] = {}
        self.host_calls: list[HostCall] = []
        self.has_loops = False

    def program(self, entry: Computation) -> ThunkProgram:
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
        lives = [Interval(storage.first, storage.last, storage.byte_size) for storage in large]
        offsets, arena_bytes = pack_intervals(lives, ALIGNMENT)
        for storage, offset in zip(large, offsets, strict=True):
            self.slices[storage] = BufferSlice(Space.ARENA, 0, offset, storage.byte_size)
        thunks = self._sequence(self.assignment.plan)
        interface = Interface(
            tuple(parameter.shape for parameter in entry.parameters),
            entry.root.shape,
            tuple(np.require(literal.value, requirements=["C", "A"]) for literal in self.constants),
            arena_bytes,
            peak_bytes(lives),
            local_bytes=0,
            lapack_routines=(),
            host_calls=tuple(self.host_calls),
            may_run_long=self.has_loops,
            weights=tuple(self.assignment.weights),
            aliases=tuple(self.assignment.aliases),
        )
        small_bytes = tuple(storage.byte_size for storage in small)
        return ThunkProgram(thunks, len(self.inputs), interface, small_bytes, self.slices)

    def _slice(self, storage: Storage | None) -> BufferSlice:
        if storage is None or not storage.byte_size:
            return _NOTHING
        if storage.literal is None:
            return self.slices[storage.resolved()]
        number = self.constants.setdefault(Literal(storage.literal), len(self.constants))
        return BufferSlice(Space.INPUT, len(self.inputs) + number, 0, storage.byte_size)

    def _slices(self, storages: Sequence[Storage]) -> tuple[BufferSlice, ...]:
        return tuple(map(self._slice, storages))

    def _sequence(self, plan: Plan) -> SequentialThunk:
        thunks: list[Thunk] = []
        emitted: dict[Instruction, Thunk] = {}
        for step in plan.steps:
            if isinstance(step, Copy):
                if step.source.byte_size:
                    thunks.append(
                        CopyThunk(self._slice(step.source), self._slice(step.destination), name="copy")
                    )
            elif thunk := self._thunk(step):
                x = step.instruction
                thunk.name, thunk.metadata = x.name, x.metadata
                behind = post_order(x.predecessors, lambda each: () if each in emitted else each.predecessors)
                thunk.after = tuple(emitted[each] for each in behind if each in emitted)
                thunks.append(thunk)
                emitted[x] = thunk
        return SequentialThunk(tuple(thunks), name=plan.name)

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
            index = read_config(x.attrs).get("index")
            if not isinstance(index, int):
                raise VerifyError(f"the host callback {x.name} has no index in its backend_config")
            shapes = tuple(leaf for operand in x.operands for leaf in operand.shape.leaves)
            self.host_calls.append(HostCall(index, shapes, x.shape.leaves))
            return HostCallThunk(len(self.host_calls) - 1, operands, results)
        assert x.shape.byte_size == 0, f"{x} has no kernel"
        return None
