"""A program on a GPU. Any number of threads may call it at once.

Results are NumPy arrays if all arguments were on the host. If one is on the GPU, they stay there.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fusel.backends.cuda.running.arrays import DeviceArray, download, region_on, upload
from fusel.backends.cuda.running.batches import form_batches
from fusel.backends.cuda.running.device import CudaDevice
from fusel.backends.cuda.running.frames import Code, GpuFrame, Scratch
from fusel.backends.cuda.running.image import GpuImage
from fusel.errors import ArgumentError
from fusel.hlo.arguments import check_arguments, nest
from fusel.hlo.dtype import Array
from fusel.hlo.shape import TOKEN, AnyShape, Shape, TupleShape
from fusel.runtime.executor import DeviceExecutor
from fusel.runtime.imports import Callback, HostCalls
from fusel.runtime.memory import Region
from fusel.runtime.profile import Profile
from fusel.runtime.profiler import Profiler
from fusel.runtime.stepper import Schedules, Stepper, prepare, step_to_end
from fusel.runtime.stream import Pending, Stream
from fusel.runtime.thunks import SequentialThunk


class GpuExecutable:
    def __init__(self, device: CudaDevice, image: GpuImage, callbacks: Sequence[Callback] = ()) -> None:
        self.image = image
        self._device = device
        self._code = Code(device, image, HostCalls(image.interface.host_calls, callbacks))
        self._batches = form_batches(image.thunks, image)
        self._schedules = prepare(self._batches, max_streams=1)  # Each batch has streams of its own.
        self._executor = DeviceExecutor(device)
        self._idle_scratch: list[Scratch] = []

    @property
    def call(self) -> Callable[..., Any]:
        return self

    def __call__(self, *arguments: Any) -> Any:
        return self._run(arguments, self._batches, self._schedules, None)

    def enqueue(self, stream: Stream, *arrays: Any) -> Pending[Any]:
        if not isinstance(stream, Stream) or stream.executor.platform != "cuda":
            raise ArgumentError(f"a program for a GPU is enqueued on a cuda stream, not on {stream!r}")
        return stream.compute(partial(self, *arrays))

    def profile(self, *arguments: Any) -> Profile:
        profiler, thunks = Profiler(), self.image.thunks
        return profiler.finish(self._run(arguments, thunks, prepare(thunks, max_streams=1), profiler))

    def _run(
        self, arguments: Sequence[Any], root: SequentialThunk, schedules: Schedules, profiler: Profiler | None
    ) -> Any:
        device, interface = self._device, self.image.interface
        resident, arrays = _sort_out(device, interface.parameters, arguments)
        regions = [region or upload(device, array) for region, array in zip(resident, arrays, strict=True)]
        scratch = self._borrow_scratch()
        frame = GpuFrame(self._code, scratch, regions)
        step_to_end(Stepper(schedules, frame, profiler), root, self._executor)
        self._idle_scratch.append(scratch)  # Not after a failure, when a task may still be using it.
        deliver = DeviceArray if any(resident) else download
        results: list[Any] = [deliver(device, region) for region in frame.outputs]
        return nest(interface.result, results)

    def _borrow_scratch(self) -> Scratch:
        with suppress(IndexError):
            return self._idle_scratch.pop()
        return Scratch(self._code)


def _sort_out(
    device: CudaDevice, parameters: Sequence[AnyShape], arguments: Sequence[Any]
) -> tuple[list[Region | None], list[Array]]:
    """For each leaf, its memory if it is on the GPU; and its array, or else a token in its place."""
    resident: list[Region | None] = []

    def for_host(shape: AnyShape, argument: Any, where: str) -> tuple[AnyShape, Any]:
        if isinstance(shape, Shape):
            resident.append(region := region_on(device, argument))
            if region and (region.shape.dtype, region.shape.dims) != (shape.dtype, shape.dims):
                raise ArgumentError(f"{where}: expected {shape}, got {region.shape}")
            return (TOKEN, None) if region else (shape, argument)
        if not isinstance(argument, tuple | list) or len(argument) != len(shape.elements):
            return shape, argument
        pairs = [for_host(shape.elements[n], each, f"{where}[{n}]") for n, each in enumerate(argument)]
        return TupleShape(tuple(element for element, _ in pairs)), [each for _, each in pairs]

    if len(arguments) == len(parameters):
        pairs = [for_host(parameters[n], each, f"argument {n}") for n, each in enumerate(arguments)]
        parameters, arguments = [shape for shape, _ in pairs], [each for _, each in pairs]
    return resident, check_arguments(parameters, arguments)
