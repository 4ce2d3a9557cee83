"""One device of a group as an MPI rank.

A rank that has waited for a while, has finished or has failed joins rounds in which all ranks tell their
state. A round completes only when nobody is computing, and many in a row that read the same mean that nobody
ever will. All ranks read the same rounds, so they end a run together, also one that fails. Only when the
others do not answer does a failing rank abort the job.
"""

import ctypes
import math
import os
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fusel.distributed.running.device import (
    HOOK,
    Buffers,
    Call,
    Device,
    Host,
    device_failure,
    hook_address,
    stuck_group,
)
from fusel.distributed.running.job import NAP_SECONDS, Job, Request, texts
from fusel.distributed.running.steps import (
    ChannelStep,
    Exchange,
    HostStep,
    Number,
    Post,
    Send,
    Step,
    describe_wait,
)
from fusel.errors import ArgumentError, ExecutionError
from fusel.hlo.dtype import Array
from fusel.native.abi import Status
from fusel.runtime.executor import DeviceExecutor
from fusel.runtime.host import HostDevice
from fusel.runtime.lowlevel.foreign import immortal

_DEFAULT_TIMEOUT = "600"
_SPIN_SECONDS, _LONGEST_SLEEP = 0.002, 0.001
_ROUND_SECONDS = 0.1
_GRACE_SECONDS = 3.0  # For the others to learn of a failure.
_STUCK_ROUNDS = 20  # Without a change. A transfer that may merely be slow gets more, by its size.
_SLOWEST_BYTES_PER_ROUND = 1 << 20
_FAILED = "!"


def _timeout_seconds() -> float:
    setting = os.environ.get("FUSEL_MPI_TIMEOUT", "").strip() or _DEFAULT_TIMEOUT
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentError(f"FUSEL_MPI_TIMEOUT must be a number of seconds above 0, not {setting!r}")
    return seconds


class _Rounds:
    """A state is empty for a rank that has finished, `!` and a message for one that has failed, and otherwise
    the number of its wait, the bytes in question and what it waits for.
    """

    def __init__(self, job: Job) -> None:
        self.have_all_finished = False
        self.failure: ExecutionError | None = None
        self._job = job
        self._pending: tuple[Any, Array] | None = None
        self._states: list[str] = []
        self._repeats, self._next_round = 0, 0.0

    def take_part(self, state: str) -> None:
        if self._pending is None and time.monotonic() >= self._next_round:
            self._pending = self._job.tell(state)
        if self._pending is None or not self._pending[0].Test():
            return
        states, self._pending = texts(self._pending[1]), None
        self._repeats = self._repeats + 1 if states == self._states else 1
        self._states, self._next_round = states, time.monotonic() + _ROUND_SECONDS
        self.have_all_finished = not any(states)
        if failures := [state for state in states if state.startswith(_FAILED)]:
            self.failure = ExecutionError(failures[0].removeprefix(_FAILED))
            return
        _, sizes, waits = zip(*((state or "0 0 ").split(" ", 2) for state in states), strict=True)
        if self._repeats > _STUCK_ROUNDS + sum(map(int, sizes)) // _SLOWEST_BYTES_PER_ROUND:
            self.failure = stuck_group(waits)


class Rank:
    """One run of this process's device."""

    def __init__(self, job: Job, device: Device, arguments: Sequence[Array], host: Host) -> None:
        self._job, self._device, self._host = job, device, host
        self._timeout = _timeout_seconds()
        self._cancel = np.zeros(1, np.int32)
        self._hook = HOOK(self._answer)
        self._call = Call(device, arguments, host, self._cancel.ctypes.data, hook_address(self._hook))
        self._rounds = _Rounds(job)
        self._mailboxes: dict[int, Array] = {}
        self._outbox: Array | None = None
        self._posted: dict[int, list[Request]] = {}
        self._receives: list[Request] = []  # These two are those of the latest step.
        self._sends: list[Request] = []
        self._waits = 0
        self._failure: BaseException | None = None

    def run(self) -> list[Array]:
        try:
            DeviceExecutor(HostDevice()).create_stream().compute(self._call.run).result()
            while not (self._failure or self._rounds.have_all_finished):
                self._rounds.take_part("")
                if self._rounds.failure:
                    self._wind_up(self._rounds.failure)
                time.sleep(NAP_SECONDS)
        except BaseException:  # Such as Ctrl-C.
            self._cancel[0] = 1
            self._abandon()
            raise
        if self._failure:
            raise self._failure
        return self._call.outputs

    def _answer(self, _: int, number: int, buffers: Buffers) -> int:
        step = self._device.steps[number]
        try:
            if isinstance(step, Exchange):
                self._exchange(step, buffers[0], buffers[1])
            elif isinstance(step, ChannelStep):
                self._use_channel(step, buffers)
            elif isinstance(step, Number):
                ctypes.c_uint32.from_address(buffers[0]).value = step.value
            elif isinstance(step, HostStep):
                self._host.answer(self._device.number, step, buffers)
        except BaseException as error:
            self._wind_up(self._rounds.failure or device_failure(self._device.number, error))
        return Status.HOST_CALL_FAILED if self._failure else Status.OK

    def _exchange(self, step: Exchange, operand: int, result: int) -> None:
        job, size = self._job, step.piece_bytes
        if not step.sources:
            ctypes.memset(result, 0, size)
        for position, (peer, number) in enumerate(step.sources):
            if peer == job.rank:
                ctypes.memmove(result + position * size, operand + number * size, size)
            else:
                self._receives += job.receive(result + position * size, size, peer, step.link)
        for peer, number in step.targets:
            if peer != job.rank:
                self._sends += job.send(operand + number * size, size, peer, step.link)
        self._wait(step, size * (len(step.sources) + len(step.targets)))

    def _use_channel(self, step: ChannelStep, buffers: Buffers) -> None:
        """A synchronous send ends only once its receive is posted, as a channel's must."""
        job, total = self._job, sum(step.byte_sizes)
        if isinstance(step, Post):
            mailbox = self._mailboxes[step.link] = np.empty(total, np.uint8)
            self._posted[step.link] = job.receive(mailbox.ctypes.data, total, step.peer, step.link)
        elif isinstance(step, Send):
            address = buffers[0] if len(step.byte_sizes) == 1 else self._join(step, buffers)
            self._sends += job.send(address, total, step.peer, step.link)
            self._wait(step, total)
        else:
            self._receives += self._posted.pop(step.link)
            self._wait(step, total)
            address = self._mailboxes[step.link].ctypes.data
            for number, size in enumerate(step.byte_sizes):
                ctypes.memmove(buffers[number], address, size)
                address += size

    def _join(self, step: Send, buffers: Buffers) -> int:
        """The address of the step's arrays, end to end."""
        self._outbox = np.empty(sum(step.byte_sizes), np.uint8)
        start = address = self._outbox.ctypes.data
        for number, size in enumerate(step.byte_sizes):
            ctypes.memmove(address, buffers[number], size)
            address += size
        return start

    def _wait(self, step: Step, byte_size: int) -> None:
        start = time.monotonic()
        for request, peer in self._receives + self._sends:
            self._waits += 1
            while not request.Test():
                waited = time.monotonic() - start
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                    continue
                time.sleep(min(waited / 64, _LONGEST_SLEEP))
                if waited > _ROUND_SECONDS:
                    self._rounds.take_part(f"{self._waits} {byte_size} {describe_wait(step, peer)}")
                if self._rounds.failure or self._cancel[0] or waited > self._timeout:
                    raise ExecutionError(f"timed out after {waited:.3g} s: it {describe_wait(step, peer)}")
        self._receives, self._sends = [], []

    def _wind_up(self, failure: BaseException) -> None:
        """Tell the others, and then leave no message under way, so that the job can go on or end."""
        self._failure = failure
        deadline = time.monotonic() + _GRACE_SECONDS

        def is_in_time(attempt: Callable[[], object]) -> bool:
            while not attempt():
                if time.monotonic() > deadline or self._cancel[0]:
                    self._abandon()
                    return False
                time.sleep(NAP_SECONDS)
            return True

        def is_known() -> bool:
            if not self._rounds.failure:
                self._rounds.take_part(f"{_FAILED}{failure}")
            return self._rounds.failure is not None

        if is_in_time(is_known):
            receives = [request for request, _ in chain(self._receives, *self._posted.values()) if request]
            for request in receives:
                request.Cancel()
            pending = receives + [request for request, _ in self._sends]
            if is_in_time(lambda: self._job.discard_until(pending)):
                barrier = [self._job.control.Ibarrier()]
                is_in_time(lambda: self._job.discard_until(barrier))

    def _abandon(self) -> None:
        immortal(self)  # MPI may still write to its memory.
        self._job.abandon()
