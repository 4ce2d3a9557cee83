"""Phases that run as grids of blocks, and what their code has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusel.backends.cuda.machine import WARP
from fusel.backends.cuda.nvptx import thread_index
from fusel.errors import UnsupportedError
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.loops.elements import from_storage, storage_type, to_storage
from fusel.loops.kernel import Frame, Phase
from fusel.loops.sizes import ceiling, power_of_two_ceiling
from fusel.native.abi import ALIGNMENT
from fusel.native.types import S64
from fusel.native.value import Value

BLOCK = 256  # Threads. With no more than this, each may use all 255 registers.


@dataclass(frozen=True)
class Grid(Phase):
    """`tasks` blocks of `threads`. Grids with the same `emit` share their code, and differ in `arguments`."""

    threads: int = BLOCK
    arguments: tuple[int, ...] = ()  # Passed as the last parameters of the function.


def refusal(x: Instruction, reason: str) -> UnsupportedError:
    source = x.metadata
    place = f" at {source.source_file}:{source.source_line}" if source and source.source_file else ""
    return UnsupportedError(f"cannot compile the {x.op.name} {x.name}{place} for CUDA: {reason}")


def block_size(wanted: int) -> int:
    return min(BLOCK, max(WARP, power_of_two_ceiling(wanted)))


def grid_over(emit: Callable[[Frame, Value], None], count: int) -> Grid:
    """One thread for each of `count` items."""
    threads = block_size(count)

    def emit_thread(frame: Frame) -> None:
        item = frame.task * threads + thread_index(frame.f).to(S64)
        with frame.f.when(item < count):
            emit(frame, item)

    return Grid(emit_thread, ceiling(count, threads), threads=threads)


@dataclass(frozen=True)
class Arrays:
    """Arrays of one length, whose elements are read and written together."""

    pointers: Sequence[Value]
    dtypes: Sequence[DType]

    @classmethod
    def shared(cls, frame: Frame, dtypes: Sequence[DType], length: int) -> "Arrays":
        return cls([frame.local(length * dtype.byte_size) for dtype in dtypes], dtypes)

    def load(self, position: Value | int) -> list[Value]:
        return [
            from_storage(pointer.function.load(storage_type(dtype), pointer, position), dtype)
            for pointer, dtype in zip(self.pointers, self.dtypes, strict=True)
        ]

    def store(self, values: Sequence[Value], position: Value | int) -> None:
        for pointer, value in zip(self.pointers, values, strict=True):
            pointer.function.store(to_storage(value), pointer, position)


class Workspace:
    """Lays arrays out in a kernel's workspace."""

    def __init__(self) -> None:
        self.byte_size = 0

    def reserve(self, dtypes: Sequence[DType], length: int) -> Callable[[Frame], Arrays]:
        offsets = []
        for dtype in dtypes:
            offsets.append(self.byte_size)
            self.byte_size += ceiling(length * dtype.byte_size, ALIGNMENT) * ALIGNMENT
        return lambda frame: Arrays([frame.f.address(frame.workspace, at) for at in offsets], dtypes)


def position_along(row: Value, index: Value, length: int, inner: int) -> Value:
    """In an array of the dimensions `[outer, length, inner]`, whose rows run along the middle one."""
    return (row / inner * length + index) * inner + row % inner


def choose(condition: Value, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
    return [condition.function.select(condition, *pair) for pair in zip(if_true, if_false, strict=True)]


class BlockFrame(Frame):
    """Code may lower `local_bytes` to use shared memory again, once a barrier has ended its earlier use."""

    shared_bytes = 0  # The most that was ever in use.

    def local(self, byte_size: int) -> Value:
        address = super().local(byte_size)
        self.shared_bytes = max(self.shared_bytes, self.local_bytes)
        return address
