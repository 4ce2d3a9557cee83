"""A stream: an ordered queue of work on one device.

Methods that enqueue never wait, may be called from any thread and return the stream. A wrong call raises at
once; anything that goes wrong in the work fails the stream for good, and is raised by `synchronize`, or
by `close` if nobody has seen it.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import numpy as np
import numpy.typing as npt

from fusel.errors import ArgumentError, ExecutionError, UnsupportedError
from fusel.forks import cached_property
from fusel.hlo.dtype import Array, DType
from fusel.runtime.device import Library
from fusel.runtime.events import Event, Timer
from fusel.runtime.lender import Lender
from fusel.runtime.memory import DeviceMemory, Region, Temporaries, TemporaryMemory
from fusel.runtime.task_queue import Mark, Task, TaskQueue
from fusel.runtime.tracing import log, traced

if TYPE_CHECKING:
    from fusel.runtime.executor import DeviceExecutor

_T = TypeVar("_T")


class Stream:
    def __init__(self, executor: DeviceExecutor, queue: TaskQueue | None = None) -> None:
        self.executor = executor
        self.queue = queue or TaskQueue()
        self._device = executor.device
        self._temporaries = Temporaries()
        self.substreams = Lender(repr(self), executor.create_stream)

    def __del__(self) -> None:
        self.executor.adopt(self.queue)

    def __repr__(self) -> str:
        return f"[stream={id(self):#x},impl={id(self.queue):#x}]"

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def error(self) -> BaseException | None:
        """The first cause of the stream's failure."""
        if (cause := self.queue.failure) is not None:
            self.queue.witness.acknowledge()
        return cause

    def _enqueue(self, what: str, task: Task) -> Self:
        self._submit(what, task)
        return self

    def _submit(self, what: str, task: Task) -> Mark:
        mark = self.queue.submit(task)
        if mark.earlier_failure is not None:
            log.info("%s has failed, and dropped a %s", self, what)
        return mark

    # The host.

    @traced
    def call(self, callback: Callable[..., object], *arguments: object) -> Self:
        """Run `callback(*arguments)` on the stream's thread. An exception fails the stream."""
        if not callable(callback):
            raise ArgumentError(f"a stream can call only what is callable, not {callback!r}")
        return self._enqueue("callback", partial(callback, *arguments))

    def compute(self, function: Callable[[], _T]) -> Pending[_T]:
        """Like `call`, for a function whose result is wanted."""
        values: list[_T] = []
        return Pending(self, self._submit("callback", lambda: values.append(function())), values)

    @traced
    def synchronize(self) -> None:
        """Block until all that is queued has run. A stream that has already failed raises at once."""
        finished = self._temporaries.marked()  # Before the mark, which so covers all the work that uses them.
        mark = self.queue.mark()
        try:
            self.block_until(mark)
        finally:
            if self.queue.retired >= mark.count:
                self._temporaries.free(finished)

    def block_until(self, mark: Mark) -> None:
        if self.queue.is_current and not mark.is_reached:
            raise ArgumentError(f"{self} cannot be blocked on from its own callback")
        if (cause := mark.wait()) is not None:
            self._raise(cause)

    def _raise(self, cause: BaseException) -> NoReturn:
        self.queue.witness.acknowledge()
        raise ExecutionError(f"{self} failed: {type(cause).__name__}: {cause}") from cause

    def close(self) -> None:
        """Wait for the work, and free what the stream owns. A failure that nobody has seen is raised."""
        if self.queue.is_current:
            raise ArgumentError(f"{self} cannot be closed from its own callback")
        self.queue.wait_until(self.queue.queued)  # First, so that a task's failure is kept as the cause.
        self.queue.fail(ArgumentError("the stream is closed"))
        self.queue.wait_until(self.queue.queued)
        self.substreams.close()
        self._temporaries.free(self._temporaries.all())
        if self.queue.witness.is_pending and self.queue.failure is not None:
            self._raise(self.queue.failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_streams([self], error)

    # Ordering.

    @traced
    def wait_for(self, other: Stream | Event) -> Self:
        """Hold back later work until what `other` covers now is done. If that fails, so does this stream."""
        if other is self:
            raise ArgumentError(f"{self} cannot wait for itself")
        if isinstance(other, Stream):
            mark = other.queue.mark()
        elif not isinstance(other, Event):
            raise ArgumentError(f"a stream can wait for a stream or an event, not for {other!r}")
        elif self._can_use(other) and other.mark is not None:
            mark = other.mark
        else:
            return self
        if self.queue.failure is not None or not mark.is_reached:
            return self._enqueue("wait", partial(_await, self.queue, mark))
        if (cause := mark.wait()) is not None:
            self.queue.report(cause, mark.queue)
        return self

    @traced
    def record(self, event: Event) -> Self:
        if self._can_use(_expect(event, Event)):
            event.mark = self.queue.mark()
        return self

    def _can_use(self, event: Event) -> bool:
        if event.platform != self.executor.platform:
            log.warning("%s ignored %s, which belongs to the platform %s", self, event, event.platform)
        return event.platform == self.executor.platform

    @traced
    def start_timer(self, timer: Timer) -> Self:
        start_at = _expect(timer, Timer).start_at
        return self._enqueue("timer", lambda: start_at(time.perf_counter_ns()))

    @traced
    def stop_timer(self, timer: Timer) -> Self:
        stop_at = _expect(timer, Timer).stop_at
        return self._enqueue("timer", lambda: stop_at(time.perf_counter_ns()))

    # Memory, which is read and written when the work runs and not when it is queued.

    @traced
    def copy(
        self, destination: DeviceMemory | Array, source: DeviceMemory | Array, byte_size: int | None = None
    ) -> Self:
        """Copy to, from or within the device: all of a NumPy array, or by default all of the source."""
        task: Task
        if isinstance(source, np.ndarray):
            region = self._region(destination, _whole(source, byte_size))
            task = partial(self._device.write, region, source)
        elif isinstance(destination, np.ndarray):
            if not destination.flags.writeable:
                raise ArgumentError("cannot copy into an array that is read-only")
            task = partial(
                self._device.read, destination, self._region(source, _whole(destination, byte_size))
            )
        else:
            size = _expect(source, DeviceMemory).byte_size if byte_size is None else byte_size
            task = partial(
                self._device.copy, self._region(destination, size), self._region(source, size), int(size)
            )
        return self._enqueue("copy", task)

    @traced
    def zero(self, memory: DeviceMemory, byte_size: int | None = None) -> Self:
        return self._fill(memory, b"\0", byte_size)

    @traced
    def fill32(self, memory: DeviceMemory, pattern: int, byte_size: int | None = None) -> Self:
        if not isinstance(pattern, Integral) or not 0 <= pattern < 2**32:
            raise ArgumentError(f"a pattern must be a 32-bit unsigned integer, not {pattern!r}")
        return self._fill(memory, int(pattern).to_bytes(4, sys.byteorder), byte_size)

    def _fill(self, memory: DeviceMemory, pattern: bytes, byte_size: int | None) -> Self:
        size = _expect(memory, DeviceMemory).byte_size if byte_size is None else byte_size
        region = self._region(memory, size)
        if size % len(pattern):
            raise ArgumentError(f"cannot fill {size} bytes with a pattern of {len(pattern)}")
        return self._enqueue("fill", partial(self._device.fill, region, pattern, int(size)))

    def _region(self, candidate: object, byte_size: object = 0) -> Region:
        memory = _expect(candidate, DeviceMemory)
        region = memory.region
        if memory.platform != self.executor.platform:
            raise ArgumentError(f"{self} cannot use memory of the platform {memory.platform}")
        if not isinstance(byte_size, Integral) or not 0 <= int(byte_size) <= memory.byte_size:
            raise ArgumentError(f"{byte_size!r} bytes do not lie within the {memory.byte_size} of {memory}")
        return region

    @traced
    def allocate_temporary(
        self, dims: int | tuple[int, ...], dtype: npt.DTypeLike = np.uint8
    ) -> TemporaryMemory:
        """Memory that is freed by the first `synchronize` after its handle is finalised or dropped."""
        return self._temporaries.adopt(self.executor.allocate(dims, dtype))

    # Libraries.

    @traced
    def call_library(self, library: str, routine: str, *arguments: object, **options: object) -> Self:
        """Enqueue a routine of `rng`, `fft`, `blas` or `dnn`. One that is missing fails the stream now."""
        function = self._libraries.get(library, {}).get(routine)
        if function is None:
            missing = f"routine {routine!r} in its {library}" if library in self._libraries else library
            error = UnsupportedError(f"the {self.executor.platform} executor has no {missing} library")
            log.warning("%s failed: %s", self, error)
            self.queue.report(error)
            return self
        pinned = {name: self._pin(value) for name, value in options.items()}
        return self._enqueue(
            f"call of {library}.{routine}", partial(function, *map(self._pin, arguments), **pinned)
        )

    def _pin(self, argument: object) -> object:
        return self._region(argument) if isinstance(argument, DeviceMemory) else argument

    @cached_property
    def _libraries(self) -> Mapping[str, Library]:
        return self._device.libraries()

    # Sub-streams. Their failure reaches this stream only if it waits for them.

    @traced
    def get_substream(self) -> Stream:
        return self.substreams.lend()

    @traced
    def return_substream(self, substream: Stream) -> None:
        """It may still have work: it is not lent again until that is done."""
        self.substreams.take_back(_expect(substream, Stream))

    def substream(self) -> AbstractContextManager[Stream]:
        return self.substreams.loan()


class Pending(Generic[_T]):
    """The result of a function that is queued on a stream."""

    def __init__(self, stream: Stream, mark: Mark, values: list[_T]) -> None:
        self._stream, self._mark, self._values = stream, mark, values

    def done(self) -> bool:
        return self._mark.is_reached

    def result(self) -> _T:
        """Block for the value. If the function failed or never ran, raise as `synchronize` does."""
        self._stream.block_until(self._mark)
        return self._values[0]


def close_streams(streams: Iterable[Stream], raised: BaseException | None) -> None:
    """At the end of a block that `raised` or did not. The first error goes on, with the others as notes."""
    first = raised
    for stream in streams:
        try:
            if isinstance(raised, KeyboardInterrupt):
                stream.queue.abandon(raised)
            else:
                stream.close()
        except ExecutionError as error:
            if first is None:
                first = error
            else:
                first.add_note(str(error))
    if first is not None and raised is None:
        raise first


def _await(queue: TaskQueue, mark: Mark) -> None:
    if (cause := mark.wait()) is not None:
        queue.report(cause, mark.queue)
        raise cause


def _expect(value: Any, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise ArgumentError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _whole(array: Array, byte_size: int | None) -> int:
    DType.of(array.dtype)  # Raises for objects and other things that are not plain bytes.
    if byte_size not in (None, array.nbytes):
        raise ArgumentError(f"an array of {array.nbytes} bytes is copied whole; slice it to copy {byte_size}")
    return array.nbytes
