"""The handle that describes a compiled program to JAX."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from fusel.forks import cached_property
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.jax.plugin.devices import Client
from fusel.jax.plugin.handles import EXECUTABLE, Handle
from fusel.jax.plugin.library import plugin_library
from fusel.jax.plugin.protocol import ELEMENT_TYPES, FLOAT_ATTRIBUTE
from fusel.jax.programs import Compiled
from fusel.jax.protobuf import message, op_sharding
from fusel.jax.source import Port
from fusel.jax.words import Field, int64s

_TOKEN = np.broadcast_to(np.zeros((), DType.TOKEN.numpy), ())  # Read-only, so never taken for a donation.


class LoadedExecutable(Handle):
    def __init__(self, compiled: Compiled, client: Client) -> None:
        super().__init__(EXECUTABLE)
        self.compiled, source = compiled, compiled.source
        local = {n: number for n, number in enumerate(source.devices) if number in client.local_ids}
        parameters, results = (
            [tiling.shard(port.shape) for port, tiling in zip(ports, tilings, strict=True)]
            for ports, tilings in zip((source.parameters, source.results), source.tilings, strict=True)
        )
        assignment = message((1, 1), (2, source.partitions), *((3, message((1, n))) for n in source.devices))
        self.fill(
            owner=id(self),
            call=self.reference(compiled.call),
            traced_call=self.reference(compiled.traced_call),
            stand_ins=[id(_TOKEN) if shape.dtype is DType.TOKEN else 0 for shape in parameters],
            donated=[number for number, port in enumerate(source.parameters) if port.is_donated],
            runs_once=compiled.program is not None and source.partitions > 1,
            placeholders=self.reference(tuple(map(_placeholder, results)) * len(local)),
            memories=int64s(
                [client.memories[n, x.memory_kind].address for n in local.values() for x in source.results]
            ),
            Executable_Name=source.name.encode(),
            Executable_Fingerprint=compiled.fingerprint,
            Executable_NumReplicas=1,
            Executable_NumPartitions=source.partitions,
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
            Executable_OutputMemoryKinds=self._texts([port.memory_kind.encode() for port in source.results]),
            Executable_ParameterMemoryKinds=self._texts([x.memory_kind.encode() for x in source.parameters]),
            # An empty tuple has a sharding too.
            Executable_OutputShardings=self._texts(list(map(op_sharding, source.tilings[1])) or [b""]),
            Executable_ParameterShardings=self._texts(list(map(op_sharding, source.tilings[0]))),
            Executable_GetOutputLayouts=_layouts(source.results),
            Executable_GetParameterLayouts=_layouts(source.parameters),
            Executable_SizeOfGeneratedCodeInBytes=compiled.code_bytes,
            Executable_GetCompiledMemoryStats=_memory_stats(compiled, parameters, results),
            LoadedExecutable_AddressableDevices=[client.find_device(number) for number in local.values()],
            LoadedExecutable_AddressableDeviceLogicalIds=[partition << 32 for partition in local],
            LoadedExecutable_GetDeviceAssignment=(assignment, 0, plugin_library().no_deleter),
            LoadedExecutable_IsDeleted=False,
        )

    def _texts(self, texts: Sequence[bytes]) -> tuple[Field, ...]:
        """A list of texts: how many, where each is, and how long."""
        addresses = {text: self.flatten(text)[0] for text in dict.fromkeys(texts)}
        return len(texts), int64s([addresses[text] for text in texts]), int64s(list(map(len, texts)))

    @cached_property
    def costs(self) -> tuple[int, int]:
        """How many named values there are, and where. As in XLA, a loop's body counts once."""
        from fusel.runtime.thunks import KernelThunk, Thunk

        kernels, pending = [], list[Thunk]([self.compiled.compilation().thunks.thunks])
        while pending:
            kernels += [thunk for thunk in pending if isinstance(thunk, KernelThunk)]
            pending = [child for thunk in pending for child in thunk.children()]
        costs = {
            b"flops": sum(x.flops for x in kernels),
            b"bytes accessed": sum(x.bytes_moved for x in kernels),
        }
        bits = {name: int.from_bytes(struct.pack("<f", value), "little") for name, value in costs.items()}
        return len(costs), self.place(
            *(word for name in costs for word in self.sized(name, FLOAT_ATTRIBUTE, bits[name], 1))
        )


def _placeholder(shape: Shape) -> Array:
    return np.ndarray(shape.dims, np.uint8, b"\0", strides=(0,) * shape.rank)


def _layouts(ports: Sequence[Port]) -> tuple[Field, ...]:
    return len(ports), int64s([plugin_library().layout(port.layout) for port in ports])


def _memory_stats(
    compiled: Compiled, parameters: Sequence[Shape], results: Sequence[Shape]
) -> tuple[int, ...]:
    """For one device: five sizes, the same five on the host, and five totals."""
    interface = compiled.interface
    arguments, outputs = (sum(shape.byte_size for shape in side) for side in (parameters, results))
    aliased = sum(parameters[number].byte_size for number, _ in interface.aliases)
    scratch, lasting = interface.arena_bytes + interface.local_bytes, arguments + outputs - aliased
    sizes, total = (compiled.code_bytes, arguments, outputs, aliased, scratch), lasting + scratch
    return *sizes, *[0] * len(sizes), total, total, total, lasting, interface.peak_live_bytes
