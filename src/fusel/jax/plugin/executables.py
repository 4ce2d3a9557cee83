"""Turns the StableHLO that JAX sends into a compiled program, and the handle that describes it."""

import ctypes
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.errors import UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.jax import private
from fusel.jax.plugin.handles import EXECUTABLE, Field, Handle, int64s
from fusel.jax.plugin.protocol import ELEMENT_TYPES, MEMORY_KIND, ONLY_DEVICE_ZERO, REPLICATED
from fusel.jax.plugin.weights import compile_sent
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image
from fusel.runtime.imports import Callback

_TOKEN = np.zeros((), DType.TOKEN.numpy)


@dataclass(frozen=True)
class Device:
    """The addresses that the handles of executables refer to."""

    address: int
    layouts: Sequence[int]  # By rank.
    no_deleter: int  # A function that does nothing.


def load_executable(bytecode: bytes, callbacks: Sequence[Callback], device: Device) -> Handle:
    source = private.decode_program(bytecode)
    if source.device_count != 1:
        raise UnsupportedError(
            f"{source.name} is a program for {source.device_count} devices, and fusel's JAX backend has one"
        )

    program = compile_sent(source, callbacks)
    image, memory = program.executable.image, program.memory
    assert isinstance(image, Image) and isinstance(program.executable, Executable | BoundOnCall)
    parameters = [leaf for shape in image.interface.parameters for leaf in shape.leaves]
    results = image.interface.result.leaves
    code_bytes, scratch_bytes = len(image.object_code), memory.arena_bytes + memory.per_thread_bytes
    sizes = code_bytes, memory.argument_bytes, memory.result_bytes, 0, scratch_bytes
    handle = Handle(EXECUTABLE)
    return handle.fill(
        owner=id(handle),
        call=handle.reference(program.executable.call_donating),
        stand_ins=[id(_TOKEN) if shape.dtype is DType.TOKEN else 0 for shape in parameters],
        donated=source.donated,
        placeholders=handle.reference(tuple(map(_placeholder, results))),
        Executable_Name=source.name.encode(),
        Executable_Fingerprint=hashlib.sha256(source.text.encode()).hexdigest().encode(),
        Executable_NumReplicas=1,
        Executable_NumPartitions=1,
        Executable_NumOutputs=len(results),
        Executable_OutputElementTypes=(
            (ctypes.c_int32 * len(results))(*(ELEMENT_TYPES.index(shape.dtype) for shape in results)),
            len(results),
        ),
        Executable_OutputDimensions=(
            len(results),
            int64s([size for shape in results for size in shape.dims]),
            int64s([shape.rank for shape in results]),
        ),
        Executable_OutputMemoryKinds=_repeated(MEMORY_KIND, len(results)),
        Executable_ParameterMemoryKinds=_repeated(MEMORY_KIND, len(parameters)),
        Executable_OutputShardings=_repeated(REPLICATED, max(1, len(results))),  # An empty tuple has one too.
        Executable_ParameterShardings=_repeated(REPLICATED, len(parameters)),
        Executable_GetOutputLayouts=_layouts(results, device),
        Executable_GetParameterLayouts=_layouts(parameters, device),
        Executable_SizeOfGeneratedCodeInBytes=code_bytes,
        # The five sizes on the device, the same five on the host, and the peak.
        Executable_GetCompiledMemoryStats=(*sizes, *[0] * len(sizes), sum(sizes[1:])),
        LoadedExecutable_AddressableDevices=[device.address],
        LoadedExecutable_AddressableDeviceLogicalIds=[0],
        LoadedExecutable_GetDeviceAssignment=(ONLY_DEVICE_ZERO, 0, device.no_deleter),
        LoadedExecutable_IsDeleted=False,
    )


def _placeholder(shape: Shape) -> Array:
    return np.ndarray(shape.dims, np.uint8, b"\0", strides=(0,) * shape.rank)


def _layouts(shapes: Sequence[Shape], device: Device) -> tuple[Field, ...]:
    return len(shapes), int64s([device.layouts[shape.rank] for shape in shapes])


def _repeated(text: bytes, count: int) -> tuple[Field, ...]:
    """A list of texts: how many, where each is, and how long."""
    return count, int64s([ctypes.addressof(_lasting(text))] * count), int64s([len(text)] * count)


@cache
def _lasting(text: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text)
