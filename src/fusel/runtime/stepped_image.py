"""What compiling yields for a program that is stepped on streams."""

from dataclasses import dataclass

from fusel.runtime.image import Interface
from fusel.runtime.thunks import SequentialThunk


@dataclass(frozen=True)
class Launch:
    """One phase of a kernel: an exported function with the ABI's kernel signature."""

    symbol: str
    tasks: int
    is_parallel: bool


@dataclass(frozen=True)
class SteppedImage:
    """A program with every kernel exported, to be stepped thunk by thunk.

    A kernel's `buffers` are its thunk's operands, then its results, then its workspace.
    """

    objects: tuple[bytes, ...]
    interface: Interface
    thunks: SequentialThunk
    kernels: tuple[tuple[Launch, ...], ...]
    small_bytes: tuple[int, ...]  # The size of each allocation in the small space.
