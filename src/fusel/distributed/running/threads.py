"""A group in one process: each device runs its linked function as one task on a stream of its own.

The caller watches meanwhile. Counters only grow, so if it twice finds every unfinished device in the same
wait, and in between finds those waits unmet, then none will ever end.
"""

import threading
from collections.abc import Sequence
from functools import partial

from fusel.distributed.running.actions import step_hook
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
from fusel.distributed.running.steps import HostStep
from fusel.distributed.running.wiring import Wiring
from fusel.errors import ExecutionError
from fusel.hlo.dtype import Array
from fusel.native.abi import Status
from fusel.runtime.executor import DeviceExecutor
from fusel.runtime.host import HostDevice

_WATCH_SECONDS = 0.02
_GRACE_SECONDS = 1.0  # After a failure. A device that takes longer is in a long kernel or a host's function.


class ThreadGroup:
    """Any number of threads may run it at once."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._idle: list[_Crew] = []

    def run(self, arguments: Sequence[Sequence[Array]], host: Host) -> list[list[Array]]:
        """From each device's argument leaves to its result leaves."""
        try:
            crew = self._idle.pop()
        except IndexError:
            crew = _Crew(self._devices)
        try:
            results = crew.run(arguments, host)
        except BaseException:
            crew.dismiss()  # A failure leaves the counters out of step.
            raise
        self._idle.append(crew)
        return results


class _Crew:
    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._host_hook = HOOK(self._answer)
        self._wiring = Wiring(devices, hook_address(self._host_hook))
        self._streams = [DeviceExecutor(HostDevice(device.number)).create_stream() for device in devices]
        self._local = threading.local()
        self._failures: list[BaseException] = []

    def run(self, arguments: Sequence[Sequence[Array]], host: Host) -> list[list[Array]]:
        wiring = self._wiring
        calls = [
            Call(device, leaves, host, wiring.cancel, step_hook(), state)
            for device, leaves, state in zip(self._devices, arguments, wiring.states, strict=True)
        ]
        running, done = set(range(len(calls))), threading.Event()
        try:
            for number, stream in enumerate(self._streams):
                if (
                    refusal := stream.call(partial(self._task, calls, number, host, running, done)).error
                ) is not None:
                    self._fail(device_failure(number, refusal))
                    running.discard(number)
            while not self._failures and not done.wait(_WATCH_SECONDS):
                self._look_for_deadlock(running)
        except BaseException:
            wiring.stop()
            raise
        if self._failures:
            done.wait(_GRACE_SECONDS)
            raise self._failures[0]
        return [call.outputs for call in calls]

    def dismiss(self) -> None:
        """Each thread ends as soon as its device has stopped."""
        for stream in self._streams:
            stream.queue.abandon(ExecutionError("the group has failed"))

    def _task(
        self, calls: Sequence[Call], number: int, host: Host, running: set[int], done: threading.Event
    ) -> None:
        """It holds all the calls, since a device reads the others' memory."""
        self._local.device, self._local.host = calls[number].device, host
        has_finished = calls[number].run()
        del self._local.host
        running.discard(number)
        if not running:
            done.set()
        if not has_finished:
            done.wait(_GRACE_SECONDS)  # A peer may still be reading a small operand from this thread's stack.

    def _answer(self, _: int, number: int, buffers: Buffers) -> int:
        device: Device = self._local.device
        step = device.steps[number]
        assert isinstance(step, HostStep)
        try:
            self._local.host.answer(device.number, step, buffers)
        except BaseException as error:
            self._fail(device_failure(device.number, error))
        return Status.HOST_CALL_FAILED if self._failures else Status.OK

    def _fail(self, error: BaseException) -> None:
        self._failures.append(error)
        self._wiring.stop()

    def _look_for_deadlock(self, running: set[int]) -> None:
        devices, waits = running.copy(), self._wiring.waits()
        if devices and all(waits[device][0] for device in devices):
            states = {device: self._wiring.unmet(device, waits[device][0]) for device in devices}
            if all(states.values()) and waits == self._wiring.waits():
                self._fail(stuck_group([states.get(device) for device in range(len(waits))]))
