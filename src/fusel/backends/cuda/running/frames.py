"""The memory of one run on a GPU, and the work of its thunks.

A batch is launched kernel by kernel the first time. Once it comes again with the same memory, in a loop or
in a later call, it is captured as a CUDA graph and replayed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np

from fusel.backends.cuda.running.arrays import download, upload
from fusel.backends.cuda.running.batches import Batch
from fusel.backends.cuda.running.cublas import WORKSPACE_BYTES
from fusel.backends.cuda.running.device import CudaDevice, Lane
from fusel.backends.cuda.running.driver import Driver, DriverError
from fusel.backends.cuda.running.image import Gemm, GpuImage
from fusel.backends.cuda.running.pool import Block
from fusel.errors import ExecutionError
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.native.abi import ALIGNMENT
from fusel.runtime.imports import HostCalls
from fusel.runtime.memory import DeviceMemory, Region
from fusel.runtime.profiler import Work
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import BufferSlice, CopyThunk, HostCallThunk, KernelThunk, Space, Thunk

_MOST_BINDINGS = 8  # Of arguments and results to addresses, for which graphs are kept.


class Code:
    """A program's kernels and constants, loaded into a GPU."""

    def __init__(self, device: CudaDevice, image: GpuImage, host_calls: HostCalls) -> None:
        self.device, self.image, self.host_calls = device, image, host_calls
        grids = (kernel for kernel in image.kernels if not isinstance(kernel, Gemm))
        symbols = dict.fromkeys(launch.symbol for launches in grids for launch in launches)
        driver = device.driver
        with driver.current():
            module = driver("cuModuleLoadData", image.ptx.encode() + b"\0")
            driver.release_with(self, "cuModuleUnload", module)
            self.functions = {name: driver("cuModuleGetFunction", module, name.encode()) for name in symbols}
        if any(isinstance(kernel, Gemm) for kernel in image.kernels):
            _ = device.cublas  # If it is missing, say so now.
        self.constants = [upload(device, constant) for constant in image.interface.constants]


class _Graph:
    def __init__(self, driver: Driver, graph: object) -> None:
        try:
            self.executable = driver("cuGraphInstantiate", graph, 0)
        finally:
            driver.release("cuGraphDestroy", graph)
        driver.release_with(self, "cuGraphExecDestroy", self.executable)


def _end_capture(driver: Driver, stream: object) -> object | None:
    try:
        graph: object = driver("cuStreamEndCapture", stream)
    except DriverError as error:
        if error.status != "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED":
            raise
        return None
    return graph


Graphs = dict[Batch, _Graph | None]  # None for a batch that has run once.


class Scratch:
    """Temporary memory, and the graphs that have its addresses in them. It serves one run at a time."""

    def __init__(self, code: Code) -> None:
        image, self._pool = code.image, code.device.pool
        sizes = (-(-byte_size // ALIGNMENT) * ALIGNMENT for byte_size in image.small_bytes)
        *self.small_offsets, byte_size = accumulate(sizes, initial=image.interface.arena_bytes)
        self.block = self._pool.allocate(byte_size)
        self._workspaces: dict[int, Block] = {}
        self._graphs: dict[tuple[object, ...], Graphs] = {}

    def cublas_workspace(self, stream: int) -> int:
        if stream not in self._workspaces:
            self._workspaces[stream] = self._pool.allocate(WORKSPACE_BYTES)
        return self._workspaces[stream].address

    def graphs(self, addresses: Sequence[int]) -> Graphs:
        """A graph is void once memory that it uses is freed, even if the address comes back."""
        with self._pool.driver.current():
            key = (*addresses, *self._pool.driver.allocations(addresses))
        graphs = self._graphs[key] = self._graphs.pop(key, {})
        if len(self._graphs) > _MOST_BINDINGS:
            del self._graphs[next(iter(self._graphs))]
        return graphs


class GpuFrame:
    """Each task holds the frame, and so keeps its memory and code alive even if the caller has left."""

    def __init__(self, code: Code, scratch: Scratch, arguments: Sequence[Region]) -> None:
        self._code, self._scratch, self._arguments = code, scratch, arguments
        self._device, self._driver = code.device, code.device.driver
        self.outputs = [code.device.allocate(leaf) for leaf in code.image.interface.result.leaves]
        self._starts: Mapping[Space, Sequence[int]] = {
            Space.INPUT: [region.address for region in (*arguments, *code.constants)],
            Space.OUTPUT: [region.address for region in self.outputs],
            Space.ARENA: [scratch.block.address],
            Space.SMALL: [scratch.block.address + offset for offset in scratch.small_offsets],
        }
        self._graphs = scratch.graphs([region.address for region in (*arguments, *self.outputs)])

    def _address(self, buffer: BufferSlice) -> int:
        return self._starts[buffer.space][buffer.number] + buffer.offset

    def _region(self, buffer: BufferSlice) -> Region:
        return Region(self._address(buffer), Shape(DType.U8, (buffer.byte_size,)), self)

    def memory(self, buffer: BufferSlice) -> DeviceMemory:
        return DeviceMemory("cuda", self._region(buffer))

    def task(self, thunk: Thunk, stream: Stream) -> Work:
        """A kernel or a copy outside a batch is being profiled."""
        if isinstance(thunk, Batch):
            return partial(self._run_batch, thunk, stream)
        return (
            partial(self._call_host, thunk)
            if isinstance(thunk, HostCallThunk)
            else partial(self._time, thunk)
        )

    def _run_batch(self, batch: Batch, stream: Stream) -> None:
        graphs = self._graphs
        with self._device.working(batch.stream_count) as lanes:
            for _ in range(batch.repeats):
                if not stream.ok:  # The caller was interrupted.
                    return
                graphs[batch] = (graphs[batch] or self._capture(batch, lanes)) if batch in graphs else None
                if graph := graphs[batch]:
                    self._driver("cuGraphLaunch", graph.executable, lanes[0].stream)
                else:
                    self._queue_batch(batch, lanes)

    def _capture(self, batch: Batch, lanes: Sequence[Lane]) -> _Graph | None:
        """None if another thread spoils the capture, as it does by synchronising the whole context."""
        driver, stream = self._driver, lanes[0].stream
        for step in batch.steps:
            if isinstance(step.thunk, KernelThunk) and isinstance(
                self._code.image.kernels[step.thunk.kernel], Gemm
            ):
                _ = lanes[step.stream].cublas_handle  # Creating one allocates, which is best not captured.
        # In the other modes, a finaliser or another thread that frees memory would end the capture.
        driver("cuStreamBeginCapture", stream, driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            self._queue_batch(batch, lanes)
        except BaseException as error:
            with suppress(DriverError):
                if (unfinished := _end_capture(driver, stream)) is not None:
                    driver("cuGraphDestroy", unfinished)
                elif isinstance(error, ExecutionError):
                    return None
            raise
        graph = _end_capture(driver, stream)
        return None if graph is None else _Graph(driver, graph)

    def _queue_batch(self, batch: Batch, lanes: Sequence[Lane]) -> None:
        """The other lanes branch off the first and join it again, as a capture requires."""
        first, *others = lanes
        for lane in others:
            lane.wait_for(first.record(0))
        events: dict[int, object] = {}
        for position, step in enumerate(batch.steps):
            lane = lanes[step.stream]
            for earlier in step.waits:
                lane.wait_for(events[earlier])
            self._queue(step.thunk, lane, step.stream)
            if step.is_awaited:
                events[position] = lane.record(1 + len(events))
        for lane in others:
            first.wait_for(lane.record(0))

    def _queue(self, thunk: Thunk, lane: Lane, stream_number: int) -> None:
        addresses = [self._address(buffer) for buffer in (*thunk.reads(), *thunk.writes())]
        if isinstance(thunk, CopyThunk):
            self._driver("cuMemcpyDtoDAsync", addresses[1], addresses[0], thunk.source.byte_size, lane.stream)
            return
        assert isinstance(thunk, KernelThunk), thunk
        kernel = self._code.image.kernels[thunk.kernel]
        if isinstance(kernel, Gemm):
            a, b, c, _ = addresses
            workspace = self._scratch.cublas_workspace(stream_number)
            self._device.cublas.multiply(lane.cublas_handle, kernel, a, b, c, workspace)
            return
        for launch in kernel:
            values = np.array([*addresses, *launch.arguments], np.uint64)
            pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
            geometry = (launch.blocks, 1, 1, launch.threads, 1, 1)
            function = self._code.functions[launch.symbol]
            self._driver("cuLaunchKernel", function, *geometry, 0, lane.stream, pointers.ctypes.data, 0)

    def _time(self, thunk: Thunk) -> int:
        """The nanoseconds that the GPU took."""
        driver = self._driver
        with self._device.working() as (lane,):
            start, stop = lane.timing_events
            driver("cuEventRecord", start, lane.stream)
            self._queue(thunk, lane, 0)
            driver("cuEventRecord", stop, lane.stream)
            driver("cuEventSynchronize", stop)
            return round(float(driver("cuEventElapsedTime", start, stop)) * 1e6)

    def _call_host(self, thunk: HostCallThunk) -> None:
        operands = [download(self._device, self._region(buffer)) for buffer in thunk.operands]
        results = [np.empty(buffer.byte_size, np.uint8) for buffer in thunk.results]
        self._code.host_calls.run(thunk.number, [array.ctypes.data for array in (*operands, *results)])
        for buffer, result in zip(thunk.results, results, strict=True):
            self._device.write(self._region(buffer), result)
