"""An executor makes one device's streams, memory, events and timers."""

import weakref
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Self

import numpy as np
import numpy.typing as npt

from fusel.errors import ArgumentError
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.runtime.device import Device
from fusel.runtime.events import Event, Timer
from fusel.runtime.lender import MAX_DRAINING, Lender
from fusel.runtime.memory import DeviceMemory
from fusel.runtime.stream import Stream, close_streams
from fusel.runtime.task_queue import TaskQueue


class DeviceExecutor:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.platform = device.platform
        self.ordinal = device.ordinal
        self._streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._orphans: set[TaskQueue] = set()
        self._is_closed = False
        self.pool = StreamPool(self)  # The device's own, from which programs borrow.

    def __repr__(self) -> str:
        return f"Executor({self.platform!r}, {self.ordinal})"

    def create_stream(self) -> Stream:
        if self._is_closed:
            raise ArgumentError(f"{self} is closed")
        stream = Stream(self)
        self._streams[id(stream)] = stream
        return stream

    def create_event(self) -> Event:
        return Event(self.platform)

    def create_timer(self) -> Timer:
        return Timer()

    def allocate(self, dims: int | tuple[int, ...], dtype: npt.DTypeLike = np.uint8) -> DeviceMemory:
        """Uninitialised memory for an array; `allocate(n)` gives `n` bytes."""
        sizes = dims if isinstance(dims, tuple | list) else (dims,)
        if not all(isinstance(size, Integral) and size >= 0 for size in sizes):
            raise ArgumentError(f"sizes must be whole numbers from 0, not {dims!r}")
        try:
            shape = Shape(DType.of(dtype), tuple(map(int, sizes)))
        except TypeError:
            raise ArgumentError(f"{dtype!r} is not an element type") from None
        return DeviceMemory(self.platform, self.device.allocate(shape))

    def close(self) -> None:
        """Close every stream that is still in use, and then raise a failure that nobody has seen."""
        close_streams(self._stop_making_streams(), None)

    def adopt(self, queue: TaskQueue) -> None:
        """The queue of a stream that was dropped, which `close` still has to wait for, or to report on."""
        self._orphans.add(queue)
        self._orphans -= {each for each in self._orphans.copy() if each.is_settled}

    def _stop_making_streams(self) -> list[Stream]:
        self._is_closed = True
        alive = [stream for reference in self._streams.valuerefs() if (stream := reference()) is not None]
        return alive + [Stream(self, queue) for queue in self._orphans.copy()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_streams(self._stop_making_streams(), error)


class StreamPool:
    """Healthy, idle streams of one device, to borrow from any thread. The latest returned is lent first."""

    def __init__(self, executor: DeviceExecutor, max_draining: int = MAX_DRAINING) -> None:
        if not isinstance(executor, DeviceExecutor):
            raise ArgumentError(f"a pool needs an Executor, not {executor!r}")
        if not isinstance(max_draining, int) or max_draining < 1:
            raise ArgumentError(f"max_draining must be a whole number from 1, not {max_draining!r}")
        self.streams = Lender(f"[pool={id(self):#x}]", executor.create_stream, max_draining)

    def borrow(self) -> AbstractContextManager[Stream]:
        """The stream goes back at the end of the `with` block, which does not wait for its work."""
        return self.streams.loan()

    def close(self) -> None:
        self.streams.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.close()
