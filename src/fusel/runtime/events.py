"""Events and timers: points in a stream's work, to wait for or to measure between."""

from enum import StrEnum

from fusel.errors import ArgumentError
from fusel.runtime.task_queue import Mark


class EventStatus(StrEnum):
    UNRECORDED = "unrecorded"
    PENDING = "pending"
    COMPLETE = "complete"
    FAILED = "failed"  # The work before its record failed.


class Event:
    """Stands for the work that was queued on a stream before the event's latest record."""

    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.mark: Mark | None = None

    def poll(self) -> EventStatus:
        mark = self.mark
        if mark is None:
            return EventStatus.UNRECORDED
        if not mark.is_reached:
            return EventStatus.PENDING
        if mark.wait() is None:
            return EventStatus.COMPLETE
        mark.queue.witness.acknowledge()
        return EventStatus.FAILED

    def __repr__(self) -> str:
        return f"[event={id(self):#x}]"


class Timer:
    """Measures between the moments at which a stream reaches its start and its stop."""

    def __init__(self) -> None:
        self.started_ns = 0
        self._was_started = False
        self._elapsed_ns: int | None = None

    def start_at(self, moment_ns: int) -> None:
        self.started_ns, self._was_started, self._elapsed_ns = moment_ns, True, None

    def stop_at(self, moment_ns: int) -> None:
        if not self._was_started:
            raise ArgumentError("a timer is stopped before it was started")
        self._elapsed_ns = moment_ns - self.started_ns

    @property
    def nanoseconds(self) -> int:
        if self._elapsed_ns is None:
            raise ArgumentError("a timer is read before its stream has stopped it")
        return self._elapsed_ns

    @property
    def microseconds(self) -> float:
        return self.nanoseconds / 1000
