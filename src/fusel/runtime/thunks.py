"""The thunk tree: the single description of a run, which is either linked natively or stepped on streams."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from fusel.hlo.module import Metadata


class Space(Enum):
    INPUT = "input"  # Arguments, then constants. Written only as an output's alias.
    OUTPUT = "output"
    ARENA = "arena"
    LOCAL = "local"  # Of the task that a thread is running.
    SMALL = "small"  # A temporary that linked code keeps on the stack or in registers.


@dataclass(frozen=True)
class BufferSlice:
    """`byte_size` bytes at `offset` in allocation `number` of a space. An arena or local space is one."""

    space: Space
    number: int
    offset: int
    byte_size: int

    def __str__(self) -> str:
        where = f"+{self.offset}" if self.space in (Space.ARENA, Space.LOCAL) else self.number
        return f"{self.space.value}{where}[{self.byte_size}]"


@dataclass(eq=False, kw_only=True)
class Thunk:
    name: str = ""  # Of its instruction or, for a sequence, of its computation.
    metadata: Metadata | None = None
    # Earlier thunks of its sequence that made its operands or precede it by a control edge.
    after: tuple["Thunk", ...] = ()

    def reads(self) -> Iterator[BufferSlice]:
        return (buffer for child in self.children() for buffer in child.reads())

    def writes(self) -> Iterator[BufferSlice]:
        return (buffer for child in self.children() for buffer in child.writes())

    def children(self) -> tuple["Thunk", ...]:
        return ()


@dataclass(eq=False)
class CopyThunk(Thunk):
    source: BufferSlice
    destination: BufferSlice

    def reads(self) -> Iterator[BufferSlice]:
        yield self.source

    def writes(self) -> Iterator[BufferSlice]:
        yield self.destination


@dataclass(eq=False)
class KernelThunk(Thunk):
    """Runs generated code, which may call into a library such as LAPACK."""

    kernel: int  # In the program's list of distinct kernels.
    operands: tuple[BufferSlice, ...]
    results: tuple[BufferSlice, ...]
    workspace: BufferSlice
    flops: int = 0
    bytes_moved: int = 0
    is_matrix_product: bool = False

    def reads(self) -> Iterator[BufferSlice]:
        return iter(self.operands)

    def writes(self) -> Iterator[BufferSlice]:
        return iter((*self.results, self.workspace))


@dataclass(eq=False)
class HostCallThunk(Thunk):
    number: int  # In the program's list of host calls; the hook gets the operands, then the results.
    operands: tuple[BufferSlice, ...]
    results: tuple[BufferSlice, ...]

    def reads(self) -> Iterator[BufferSlice]:
        return iter(self.operands)

    def writes(self) -> Iterator[BufferSlice]:
        return iter(self.results)


@dataclass(eq=False)
class SequentialThunk(Thunk):
    thunks: tuple[Thunk, ...]

    def children(self) -> tuple[Thunk, ...]:
        return self.thunks


@dataclass(eq=False)
class ConditionalThunk(Thunk):
    """A `pred` index (one byte) takes branch 0 when true; an `s32` out of range takes the last branch."""

    index: BufferSlice
    branches: tuple[SequentialThunk, ...]

    def reads(self) -> Iterator[BufferSlice]:
        yield self.index
        yield from super().reads()

    def children(self) -> tuple[Thunk, ...]:
        return self.branches


@dataclass(eq=False)
class WhileThunk(Thunk):
    """`condition` leaves a `pred` in `flag`. With a known `trip_count` it need not run at all."""

    condition: SequentialThunk
    flag: BufferSlice
    body: SequentialThunk
    trip_count: int | None = None

    def reads(self) -> Iterator[BufferSlice]:
        yield self.flag
        yield from super().reads()

    def children(self) -> tuple[Thunk, ...]:
        return self.condition, self.body


@dataclass(eq=False)
class ParallelThunk(Thunk):
    """Tasks that may run in any order and at once: each branch, or else the one branch for each trip.

    They call no host. Small and local buffers are each task's own, but for the `shared` ones.
    """

    branches: tuple[SequentialThunk, ...]
    shared: tuple[BufferSlice, ...] = ()
    trips: int = 1
    counter: BufferSlice | None = None  # Gets the number of the trip, as an `s32`.

    def children(self) -> tuple[Thunk, ...]:
        return self.branches


class Tally(Enum):
    START = "start"  # Set the `counters` to 0, and read the clock.
    RESET = "reset"  # Only the former.
    COUNT = "count"  # Add 1 to the counter of `slot`.
    CLOCK = "clock"  # Add the time since the previous reading to `slot`.
    SAVE = "save"  # Add each of the `counters` to its slot.


@dataclass(eq=False)
class TallyThunk(Thunk):
    """A step by which linked code profiles itself, in the input that has the number `table`."""

    action: Tally
    table: int
    slot: int
    counters: tuple[int, ...]
