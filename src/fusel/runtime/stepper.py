"""Steps a thunk tree on streams. The calling thread makes the decisions, and the streams do the work.

What a kernel, a copy or a host call does is left to a `Frame`, so the same stepping serves any device.
"""

from contextlib import ExitStack, nullcontext
from typing import Protocol

import numpy as np

from fusel.errors import ExecutionError, VerifyError
from fusel.runtime.events import Event
from fusel.runtime.executor import DeviceExecutor
from fusel.runtime.memory import DeviceMemory
from fusel.runtime.profiler import Profiler, Work
from fusel.runtime.schedule import MAX_STREAMS, Step, schedule_thunks
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    ParallelThunk,
    SequentialThunk,
    Thunk,
    WhileThunk,
)

Schedules = dict[SequentialThunk, list[Step]]

_PRED_BYTES, _S32_BYTES = 1, 4
_MAX_BACKLOG = 1024  # How far a counted loop may be queued ahead of its stream.


class Frame(Protocol):
    """The memory and the code of one run."""

    def memory(self, buffer: BufferSlice) -> DeviceMemory: ...

    def task(self, thunk: Thunk, stream: Stream) -> Work:
        """The work of a thunk that has no children."""


def prepare(root: SequentialThunk, max_streams: int = MAX_STREAMS) -> Schedules:
    """Check and schedule the whole tree, taken or not, stopping at the first error."""
    schedules: Schedules = {}
    pending: list[Thunk] = [root]
    while pending:
        thunk = pending.pop()
        if isinstance(thunk, SequentialThunk):
            schedules[thunk] = schedule_thunks(thunk.thunks, max_streams)
        elif isinstance(thunk, ConditionalThunk):
            _check_branches(thunk)
        pending += reversed(thunk.children())
    return schedules


def _check_branches(thunk: ConditionalThunk) -> None:
    count, index_bytes = len(thunk.branches), thunk.index.byte_size
    if index_bytes not in (_PRED_BYTES, _S32_BYTES):
        raise VerifyError(
            f"the index of conditional {thunk.name} must be pred or s32, not {index_bytes} bytes"
        )
    if index_bytes == _PRED_BYTES and count != 2:
        raise VerifyError(f"conditional {thunk.name} has a pred index and needs 2 branches, not {count}")
    if count == 0:
        raise VerifyError(f"conditional {thunk.name} needs at least one branch")


class Stepper:
    """Serves one run. When `run` returns, the rest of the work is queued on the stream that it was given."""

    def __init__(self, schedules: Schedules, frame: Frame, profiler: Profiler | None = None) -> None:
        self._schedules = schedules
        self._frame = frame
        self._profiler = profiler
        self._loans = ExitStack()
        self._helpers: dict[Stream, list[Stream]] = {}  # Kept for the run, since a loop needs them each trip.

    def run(self, root: Thunk, stream: Stream) -> None:
        with self._loans:
            try:
                self._step(root, stream)
            except BaseException as error:
                for helpers in self._helpers.values():
                    for helper in helpers:
                        helper.queue.abandon(error)
                raise

    def _step(self, thunk: Thunk, stream: Stream) -> None:
        if not thunk.children() and not isinstance(thunk, SequentialThunk):
            work = self._frame.task(thunk, stream)
            if self._profiler is None:
                stream.call(work)
            else:
                self._profiler.time_work(thunk, stream, work)
            return
        with nullcontext() if self._profiler is None else self._profiler.scope(thunk, stream):
            match thunk:
                case SequentialThunk():
                    self._step_sequence(self._schedules[thunk], stream)
                case ConditionalThunk():
                    self._step(self._choose_branch(thunk, stream), stream)
                case WhileThunk():
                    self._step_loop(thunk, stream)
                case ParallelThunk():
                    self._step_tasks(thunk, stream)

    def _step_sequence(self, steps: list[Step], stream: Stream) -> None:
        helpers = self._borrow(stream, max((step.stream for step in steps), default=0))
        streams = [stream, *(helper.wait_for(stream) for helper in helpers)]
        events: dict[int, Event] = {}
        for position, step in enumerate(steps):
            own = streams[step.stream]
            for earlier in step.waits:
                own.wait_for(events[earlier])
            self._step(step.thunk, own)
            if step.is_awaited:
                events[position] = own.executor.create_event()
                own.record(events[position])
        for helper in helpers:
            stream.wait_for(helper)

    def _borrow(self, stream: Stream, count: int) -> list[Stream]:
        helpers = self._helpers.setdefault(stream, [])
        while len(helpers) < count:
            helpers.append(self._loans.enter_context(stream.executor.pool.borrow()))
        return helpers[:count]

    def _choose_branch(self, thunk: ConditionalThunk, stream: Stream) -> Thunk:
        index = self._read_back(thunk.index, thunk, stream)
        if thunk.index.byte_size == _PRED_BYTES:
            return thunk.branches[0 if index else 1]
        return thunk.branches[index if 0 <= index < len(thunk.branches) else -1]

    def _step_loop(self, thunk: WhileThunk, stream: Stream) -> None:
        if thunk.trip_count is not None:
            for _ in range(thunk.trip_count):
                self._step_trip(thunk.body, stream)
            return
        while True:
            self._step(thunk.condition, stream)
            if not self._read_back(thunk.flag, thunk, stream):
                return
            self._step(thunk.body, stream)

    def _step_tasks(self, thunk: ParallelThunk, stream: Stream) -> None:
        """One after another, so that one local space serves all, and each kernel is timed alone."""
        for trip in range(thunk.trips):
            if thunk.counter:
                stream.copy(self._frame.memory(thunk.counter), np.array(trip, np.int32))
            for branch in thunk.branches:
                self._step_trip(branch, stream)

    def _step_trip(self, body: Thunk, stream: Stream) -> None:
        self._step(body, stream)
        if stream.queue.backlog > _MAX_BACKLOG or not stream.ok:
            stream.synchronize()

    def _read_back(self, buffer: BufferSlice, thunk: Thunk, stream: Stream) -> int:
        value = np.zeros((), f"i{buffer.byte_size}")
        try:
            stream.copy(value, self._frame.memory(buffer)).synchronize()
        except ExecutionError as error:
            raise ExecutionError(f"cannot read back the choice of {thunk.name}: {error}") from error.__cause__
        return int(value)


def step_to_end(stepper: Stepper, root: Thunk, executor: DeviceExecutor) -> None:
    """Run on a stream of the executor's pool, and wait."""
    with executor.pool.borrow() as stream:
        try:
            stepper.run(root, stream)
            stream.synchronize()
            return
        except BaseException as error:
            stream.queue.abandon(error)
            cause = error.__cause__ if isinstance(error, ExecutionError) else None
            if cause is None:
                raise
    raise cause  # A callback's own exception, as from linked code.
