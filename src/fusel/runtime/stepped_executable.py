"""A program whose kernels are launched one by one on host streams. It gives the bits of linked code."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from fusel.hlo.arguments import check_arguments, nest
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.native.abi import ALIGNMENT, Context
from fusel.native.backend import Library
from fusel.runtime.executor import DeviceExecutor
from fusel.runtime.host import HostDevice
from fusel.runtime.imports import Callback, HostCalls, lapack_table
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.memory import DeviceMemory, Region
from fusel.runtime.profile import Profile
from fusel.runtime.profiler import Profiler, Work
from fusel.runtime.resources import choose_threads, require_memory
from fusel.runtime.schedule import MAX_STREAMS
from fusel.runtime.stepped_image import SteppedImage
from fusel.runtime.stepper import Stepper, prepare, step_to_end
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import BufferSlice, CopyThunk, HostCallThunk, KernelThunk, Space, Thunk


class SteppedExecutable:
    """`max_streams=1` keeps all the work on one stream."""

    def __init__(
        self,
        image: SteppedImage,
        threads: int | None = None,
        callbacks: Sequence[Callback] = (),
        max_streams: int = MAX_STREAMS,
    ) -> None:
        self.image = image
        self.threads = choose_threads(threads)
        self.host_calls = HostCalls(image.interface.host_calls, callbacks)
        self._schedules = prepare(image.thunks, max_streams)
        symbols = [launch.symbol for launches in image.kernels for launch in launches]
        self._library = Library(image.objects, dict.fromkeys(symbols)) if symbols else None
        self.addresses = {symbol: self._library.address(symbol) for symbol in symbols if self._library}
        self._lapack = lapack_table(image.interface.lapack_routines)

    def new_context(self, threads: int, cancel: Array) -> Array:
        context = np.zeros(len(Context), np.int64)
        context[Context.PARALLEL_FOR] = native_runtime().parallel_for_address
        context[Context.THREADS] = threads
        context[Context.CANCEL] = cancel.ctypes.data
        context[Context.LARGE_STACK] = native_runtime().large_stack_address
        context[Context.LAPACK] = self._lapack.ctypes.data
        return context

    def __call__(self, *arguments: Any) -> Any:
        return self._run(arguments, None)

    def profile(self, *arguments: Any, profiler: Profiler | None = None) -> Profile:
        profiler = profiler or Profiler()
        return profiler.finish(self._run(arguments, profiler))

    def _run(self, arguments: Sequence[Any], profiler: Profiler | None) -> Any:
        interface = self.image.interface
        frame = _HostFrame(self, check_arguments(interface.parameters, arguments))
        if profiler is not None:
            frame.touch_pages()
        try:
            step_to_end(Stepper(self._schedules, frame, profiler), self.image.thunks, _host_executor())
        except BaseException:
            frame.cancel[0] = 1
            raise
        return nest(interface.result, frame.outputs)


@cache
def _host_executor() -> DeviceExecutor:
    return DeviceExecutor(HostDevice())


class _HostFrame:
    """Each task holds the frame, and so keeps its memory and code alive even if the caller has left."""

    def __init__(self, executable: SteppedExecutable, arguments: list[Array]) -> None:
        image, interface = executable.image, executable.image.interface
        aligned_sizes = (-(-byte_size // ALIGNMENT) * ALIGNMENT for byte_size in image.small_bytes)
        small_start = interface.arena_bytes + interface.local_bytes
        *small_offsets, scratch_bytes = accumulate(aligned_sizes, initial=small_start)
        require_memory(
            interface.result.byte_size + scratch_bytes + executable.threads * interface.local_bytes
        )
        self._executable = executable
        self._inputs = [*arguments, *interface.constants]
        self.outputs = [native_runtime().empty(leaf) for leaf in interface.result.leaves]
        self._scratch = _bytes(scratch_bytes)
        self._starts = {
            Space.INPUT: [array.ctypes.data for array in self._inputs],
            Space.OUTPUT: [array.ctypes.data for array in self.outputs],
            Space.ARENA: [self._scratch.ctypes.data],
            Space.LOCAL: [self._scratch.ctypes.data + interface.arena_bytes],
            Space.SMALL: [self._scratch.ctypes.data + offset for offset in small_offsets],
        }
        self.cancel = np.zeros(1, np.int32)
        self._contexts = [executable.new_context(n, self.cancel) for n in (1, executable.threads)]
        self._local_spaces: dict[Stream, Array] = {}
        self._bound: dict[tuple[Thunk, Stream], Work] = {}

    def touch_pages(self) -> None:
        """Fresh pages would be charged to the first kernel that writes them; repeated calls have none."""
        for array in (self._scratch, *self.outputs):
            ctypes.memset(array.ctypes.data, 0, array.nbytes)

    def _address(self, buffer: BufferSlice) -> int:
        return int(self._starts[buffer.space][buffer.number]) + buffer.offset

    def memory(self, buffer: BufferSlice) -> DeviceMemory:
        return DeviceMemory("host", Region(self._address(buffer), Shape(DType.U8, (buffer.byte_size,)), self))

    def task(self, thunk: Thunk, stream: Stream) -> Work:
        if (thunk, stream) not in self._bound:
            self._bound[thunk, stream] = self._bind(thunk, stream)
        return partial(self._perform, self._bound[thunk, stream])

    def _perform(self, work: Work) -> int | None:
        return None if self.cancel[0] else work()

    def _bind(self, thunk: Thunk, stream: Stream) -> Work:
        addresses = [self._address(buffer) for buffer in (*thunk.reads(), *thunk.writes())]
        executable = self._executable
        if isinstance(thunk, HostCallThunk):
            return partial(executable.host_calls.run, thunk.number, addresses)
        if isinstance(thunk, CopyThunk):
            words = [*addresses, thunk.source.byte_size]
            return self._launcher(native_runtime().copy_kernel_address, words, 1, False, stream)
        assert isinstance(thunk, KernelThunk), thunk
        phases = [
            self._launcher(
                executable.addresses[phase.symbol], addresses, phase.tasks, phase.is_parallel, stream
            )
            for phase in executable.image.kernels[thunk.kernel]
        ]
        return lambda: sum(phase() for phase in phases if not self.cancel[0])

    def _launcher(
        self, kernel: int, buffers: list[int], tasks: int, is_parallel: bool, stream: Stream
    ) -> Callable[[], int]:
        executable = self._executable
        stride = executable.image.interface.local_bytes
        if stream not in self._local_spaces:
            self._local_spaces[stream] = _bytes(executable.threads * stride)
        context, local = self._contexts[is_parallel].ctypes.data, self._local_spaces[stream].ctypes.data
        table = (ctypes.c_void_p * len(buffers))(*buffers)
        return partial(native_runtime().timed_parallel_for, context, kernel, table, tasks, local, stride)


def _bytes(count: int) -> Array:
    return native_runtime().empty(Shape(DType.U8, (count,)))
