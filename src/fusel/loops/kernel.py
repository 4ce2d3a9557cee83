"""What code generation yields for one instruction, before it is placed in a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusel.hlo.module import Instruction
from fusel.native.abi import ALIGNMENT, Context, read_context
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import POINTER
from fusel.native.value import Value

UNPOLLED_CYCLES = 10_000_000  # Work that takes longer has to look for Ctrl-C.


@dataclass
class Frame:
    """What one task of a kernel has to work with. All buffers are row-major."""

    f: Builder
    context: Value
    operands: Sequence[Value]
    results: Sequence[Value]  # One for each array of the instruction's shape. None overlaps an operand.
    workspace: Value  # `Kernel.workspace_bytes`, shared by all tasks and phases; aligned, uninitialised.
    task: Value
    local_space: Value
    lapack_routines: list[str]  # Of the whole program, in the order of the context's table.
    local_bytes: int = 0
    has_many_products: bool = False  # Of the whole program, which then does with fewer kinds of block.

    def local(self, byte_size: int) -> Value:
        """Aligned, uninitialised memory for this task alone."""
        address = self.f.address(self.local_space, self.local_bytes)
        self.local_bytes += -(-byte_size // ALIGNMENT) * ALIGNMENT
        return address

    def lapack(self, name: str) -> Value:
        """The address of a LAPACK or BLAS routine such as `sgetrf`, with Fortran's convention."""
        if name not in self.lapack_routines:
            self.lapack_routines.append(name)
        table = read_context(self.f, self.context, Context.LAPACK)
        return self.f.load(POINTER, table, self.lapack_routines.index(name))


@dataclass(frozen=True)
class Phase:
    """Tasks that may run in any order and at once. Their number never depends on the thread count.

    `emit` writes one task. It may be called more than once, and in the middle of a larger function (a small
    phase is inlined into the loop around it), so it must not return early.
    """

    emit: Callable[[Frame], None]
    tasks: int = 1
    cycles: float = 0  # An estimate for all tasks together; decides inlining and threading.
    needs_large_stack: bool = False


@dataclass(frozen=True)
class Kernel:
    """Phases that run one after another."""

    phases: tuple[Phase, ...]
    workspace_bytes: int = 0
    flops: int = 0
    bytes_moved: int | None = None  # None for all of the operands and results.


Routine = Callable[[Instruction, Target], Kernel]  # Of an instruction that is no loop over its elements.
