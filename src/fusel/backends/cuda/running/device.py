"""A GPU as a device of the runtime.

A stream's task borrows CUDA streams, queues its work there and waits for it. So the runtime's events, timers
and waits hold for the GPU as they do for the host, and a driver's error fails the stream of the task that
caused it.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from fusel.backends.cuda.running.cublas import Cublas
from fusel.backends.cuda.running.driver import Driver, DriverError
from fusel.backends.cuda.running.pool import MemoryPool
from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.hlo.shape import Shape
from fusel.runtime.device import Library
from fusel.runtime.memory import Region

_DEVICES: dict[int, "CudaDevice"] = {}
_OPENING = threading.Lock()


def open_gpu(ordinal: int) -> "CudaDevice":
    """All executors of one GPU share its memory pool and its CUDA streams."""
    with _OPENING:
        if ordinal not in _DEVICES:
            _DEVICES[ordinal] = CudaDevice(ordinal)
        return _DEVICES[ordinal]


class Lane:
    """A CUDA stream, and what only its borrower may use. Its methods need the context to be current."""

    def __init__(self, device: "CudaDevice") -> None:
        self._device, driver = device, device.driver
        self.stream = driver("cuStreamCreate", driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        driver.release_with(self, "cuStreamDestroy", self.stream)
        self._events: list[object] = []

    def record(self, number: int) -> object:
        """Record one of this lane's events. Waits that were queued on its earlier record are not affected."""
        driver = self._device.driver
        while len(self._events) <= number:
            self._events.append(self._create_event(driver.api.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        driver("cuEventRecord", self._events[number], self.stream)
        return self._events[number]

    def wait_for(self, event: object) -> None:
        self._device.driver("cuStreamWaitEvent", self.stream, event, 0)

    @cached_property
    def timing_events(self) -> tuple[object, object]:
        flags = self._device.driver.api.CUevent_flags.CU_EVENT_DEFAULT.value
        return self._create_event(flags), self._create_event(flags)

    def _create_event(self, flags: int) -> object:
        event = self._device.driver("cuEventCreate", flags)
        self._device.driver.release_with(self, "cuEventDestroy", event)
        return event

    @cached_property
    def cublas_handle(self) -> int:
        handle = self._device.cublas.create_handle(int(self.stream))
        weakref.finalize(self, self._device.destroy_cublas_handle, handle).atexit = False
        return handle


class CudaDevice:
    platform = "cuda"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver = Driver(ordinal)
        self.pool = MemoryPool(self.driver)
        self._idle_lanes: list[Lane] = []

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas()

    def destroy_cublas_handle(self, handle: int) -> None:
        with suppress(DriverError), self.driver.current():
            self.cublas.destroy_handle(handle)

    @contextmanager
    def working(self, count: int = 1) -> Iterator[list[Lane]]:
        """Lend lanes with the context current, then wait for the first, which must wait for the others."""
        with self.driver.current():
            lanes = [self._borrow() for _ in range(count)]
            try:
                yield lanes
            except BaseException:
                for lane in lanes:  # Their memory is about to be lent again.
                    with suppress(DriverError):
                        self.driver("cuStreamSynchronize", lane.stream)
                raise
            self.driver("cuStreamSynchronize", lanes[0].stream)
        self._idle_lanes += reversed(lanes)

    def _borrow(self) -> Lane:
        with suppress(IndexError):
            return self._idle_lanes.pop()
        return Lane(self)

    def allocate(self, shape: Shape) -> Region:
        block = self.pool.allocate(shape.byte_size)
        return Region(block.address, shape, block)

    def write(self, destination: Region, source: Array) -> None:
        plain = np.ascontiguousarray(source, source.dtype.newbyteorder("="))
        self._queue_and_wait("cuMemcpyHtoDAsync", destination.address, plain.ctypes.data, plain.nbytes)

    def read(self, destination: Array, source: Region) -> None:
        is_plain = destination.flags.c_contiguous and destination.dtype.isnative
        plain = destination if is_plain else np.empty(destination.shape, destination.dtype.newbyteorder("="))
        self._queue_and_wait("cuMemcpyDtoHAsync", plain.ctypes.data, source.address, plain.nbytes)
        if not is_plain:
            destination[...] = plain

    def copy(self, destination: Region, source: Region, byte_size: int) -> None:
        self._queue_and_wait("cuMemcpyDtoDAsync", destination.address, source.address, byte_size)

    def fill(self, destination: Region, pattern: bytes, byte_size: int) -> None:
        function = {1: "cuMemsetD8Async", 4: "cuMemsetD32Async"}[len(pattern)]
        word = int.from_bytes(pattern, sys.byteorder)
        self._queue_and_wait(function, destination.address, word, byte_size // len(pattern))

    def _queue_and_wait(self, function: str, destination: int, source: int, count: int) -> None:
        if count:
            with self.working() as (lane,):
                self.driver(function, destination, source, count, lane.stream)

    def libraries(self) -> Mapping[str, Library]:
        return {}
