"""The attributes of instructions: immutable, hashable, and named as in HLO text."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.hlo.shape import Dims

_BLOCK = 4096  # Elements that are compared at once, so that most large arrays are not read to their end.


@dataclass(frozen=True)
class Parameter:
    number: int


@dataclass(frozen=True)
class Weight:
    """A constant whose value is kept from the compiler: an index into `Module.weights`."""

    weight: int


@dataclass(frozen=True, eq=False)
class Literal:
    """A constant array, compared bit for bit. A splat is held as a view with zero strides."""

    value: Array

    @cached_property
    def splat(self) -> Array | None:
        """The one element, as an array of rank 0, if all elements have the same bits."""
        if self.value.size <= 1:
            return self.value.reshape(()) if self.value.size else None
        stored = self.value[(*(slice(None if step else 1) for step in self.value.strides), ...)]
        flat = np.ascontiguousarray(stored).reshape(-1)
        rows = flat.view(np.uint8).reshape(flat.size, -1)
        blocks = (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))
        return flat[:1].reshape(()) if all((block == rows[0]).all() for block in blocks) else None

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        stored = self.value if self.splat is None else self.splat
        return self.value.dtype, self.value.shape, stored.tobytes()

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Dimensions:
    """Of broadcast, concatenate, map, reduce, reverse and transpose."""

    dimensions: Dims


@dataclass(frozen=True)
class Iota:
    iota_dimension: int


@dataclass(frozen=True)
class TupleIndex:
    index: int


class Direction(Enum):
    EQ = "EQ"
    NE = "NE"
    LT = "LT"
    LE = "LE"
    GT = "GT"
    GE = "GE"


@dataclass(frozen=True)
class Comparison:
    direction: Direction
    total_order: bool = False


@dataclass(frozen=True)
class ReducePrecision:
    exponent_bits: int
    mantissa_bits: int


@dataclass(frozen=True)
class Slice:
    starts: Dims
    limits: Dims
    strides: Dims


@dataclass(frozen=True)
class DynamicSlice:
    dynamic_slice_sizes: Dims


@dataclass(frozen=True)
class Padding:
    low: Dims
    high: Dims
    interior: Dims


@dataclass(frozen=True)
class WindowAxis:
    size: int
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0
    lhs_dilate: int = 1
    rhs_dilate: int = 1
    rhs_reversal: bool = False


@dataclass(frozen=True)
class Window:
    """Of reduce-window and select-and-scatter."""

    window: tuple[WindowAxis, ...]


class Precision(Enum):
    """Above the default, a product is computed by plain multiplications and additions alone."""

    HIGH = "high"
    HIGHEST = "highest"

    @staticmethod
    def strictest(names: Iterable[str]) -> "Precision | None":
        """Of those asked for the operands, in either case. None is the default."""
        asked = {name.lower() for name in names}
        return next((each for each in reversed(Precision) if each.value in asked), None)


@dataclass(frozen=True)
class Dot:
    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()
    operand_precision: Precision | None = None
    in_order: bool = False  # fusel's own: terms are added one by one, so copies give the same bits.


@dataclass(frozen=True)
class Convolution:
    """Each of `lhs`, `rhs` and `out` lists axis numbers by role; together they are `dim_labels`."""

    window: tuple[WindowAxis, ...]
    lhs: Dims  # Batch, feature, then the spatial axes.
    rhs: Dims  # Output feature, input feature, then the spatial axes.
    out: Dims  # Batch, feature, then the spatial axes.
    feature_group_count: int = 1
    batch_group_count: int = 1
    operand_precision: Precision | None = None


@dataclass(frozen=True)
class Gather:
    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    index_vector_dim: int
    slice_sizes: Dims
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False


@dataclass(frozen=True)
class Scatter:
    update_window_dims: Dims
    inserted_window_dims: Dims
    scatter_dims_to_operand_dims: Dims
    index_vector_dim: int
    input_batching_dims: Dims = ()
    scatter_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False
    unique_indices: bool = False


@dataclass(frozen=True)
class Sort:
    dimensions: Dims
    is_stable: bool = False


@dataclass(frozen=True)
class TopK:
    k: int
    largest: bool = True


class FftType(Enum):
    FFT = "FFT"
    IFFT = "IFFT"
    RFFT = "RFFT"
    IRFFT = "IRFFT"


@dataclass(frozen=True)
class Fft:
    fft_type: FftType
    fft_length: Dims


@dataclass(frozen=True)
class Cholesky:
    lower: bool = False


class Transposition(Enum):
    NO_TRANSPOSE = "NO_TRANSPOSE"
    TRANSPOSE = "TRANSPOSE"
    ADJOINT = "ADJOINT"


@dataclass(frozen=True)
class TriangularSolve:
    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: Transposition = Transposition.NO_TRANSPOSE


@dataclass(frozen=True)
class CustomCall:
    custom_call_target: str
    backend_config: str = ""  # For JAX's targets, a dictionary in MLIR syntax: {uplo = 76 : ui8}.
    custom_call_has_side_effect: bool = False
    frontend_attributes: str = ""  # As written. They say how `shard_map` splits its arrays.


@dataclass(frozen=True)
class Loop:
    """What the compiler notes on a `while` before fusion hides its counter. It is never read from text."""

    backend_config: str


@dataclass(frozen=True)
class Fusion:
    kind: str = "kLoop"
    backend_config: str = ""


@dataclass(frozen=True)
class RaggedDot:
    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()
    lhs_ragged_dims: Dims = ()
    rhs_group_dims: Dims = ()
    operand_precision: Precision | None = None


@dataclass(frozen=True)
class Scan:
    dimensions: Dims
    num_carries: int
    is_reverse: bool = False


@dataclass(frozen=True)
class BatchNorm:
    epsilon: float
    feature_index: int


class Distribution(Enum):
    UNIFORM = "rng_uniform"
    NORMAL = "rng_normal"


@dataclass(frozen=True)
class Rng:
    distribution: Distribution


class RngAlgorithm(Enum):
    DEFAULT = "rng_default"
    THREE_FRY = "rng_three_fry"
    PHILOX = "rng_philox"


@dataclass(frozen=True)
class RngBitGenerator:
    algorithm: RngAlgorithm


@dataclass(frozen=True)
class Channel:
    """Of send, recv and their -done operations. Here and below, a `channel_id` of 0 means none."""

    channel_id: int = 0
    is_host_transfer: bool = False


@dataclass(frozen=True)
class Infeed:
    infeed_config: str = ""


@dataclass(frozen=True)
class Outfeed:
    outfeed_config: str = ""


@dataclass(frozen=True)
class Collective:
    """`dimensions` is the axis that all-gather, reduce-scatter and all-to-all join or split."""

    channel_id: int = 0
    replica_groups: tuple[Dims, ...] = ()
    use_global_device_ids: bool = False
    dimensions: Dims = ()


@dataclass(frozen=True)
class CollectivePermute:
    source_target_pairs: tuple[Dims, ...]
    channel_id: int = 0
