"""What compiling for a GPU yields."""

from dataclasses import dataclass

from fusel.runtime.image import Interface
from fusel.runtime.thunks import SequentialThunk


@dataclass(frozen=True)
class GridLaunch:
    """The function takes its thunk's operands, results and workspace, then `arguments`, 8 bytes for each."""

    symbol: str
    blocks: int
    threads: int
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Gemm:
    """`count` products C = op(A) op(B) in column-major terms. A thunk's buffers are A, B and a dense C."""

    is_double: bool
    transposes_a: bool
    transposes_b: bool
    m: int
    n: int
    k: int
    lda: int
    stride_a: int
    ldb: int
    stride_b: int
    count: int


@dataclass(frozen=True)
class GpuImage:
    ptx: str
    interface: Interface
    thunks: SequentialThunk
    kernels: tuple[tuple[GridLaunch, ...] | Gemm, ...]
    small_bytes: tuple[int, ...]  # The size of each allocation in the small space.
