"""The context in which one operator is lowered.

A lowering takes a site and then every argument of its operator's schema, in order. It may assume what
PyTorch checked while it traced. Its results are converted to the types that PyTorch gave them, and None
stands for one that it cannot give. Raising `UnsupportedError` or `VerifyError` leaves the operator to eager
PyTorch, and returning `NotImplemented` leaves it to PyTorch's decomposition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusel.errors import UnsupportedError
from fusel.hlo import ops
from fusel.hlo.build.arrays import ArrayBuilder
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims
from fusel.torch.layouts import Layout

Lowering = Callable[..., Any]
Lowerings = dict[str, Lowering]  # By `name.overload`, or by a name for all its overloads.
Value = Operand | float  # A tensor, or one of PyTorch's scalars.


class Site(ArrayBuilder):
    index_dtype = DType.S64

    def __init__(self, computation: Computation, results: Sequence[Any] = ()) -> None:
        super().__init__(computation)
        self.results = results  # Their layouts.
        self.layouts: dict[Instruction, Layout] = {}  # Of the arguments.
        self.failed: Operand | None = None

    @property
    def dtype(self) -> DType:
        """Of the first result, as are `dims`."""
        dtype: DType = self.results[0].dtype
        return dtype

    @property
    def wide(self) -> DType:
        """What the first result is computed in."""
        return DType.F32 if self.dtype.is_narrow else self.dtype

    @property
    def dims(self) -> Dims:
        dims: Dims = self.results[0].dims
        return dims

    def operand(self, value: Value | complex, dtype: DType) -> Operand:
        if isinstance(value, Operand):
            return convert(value, dtype)
        if dtype.is_integer:
            least, most = integer_limits(dtype)
            supports(not isinstance(value, complex) and least <= value <= most, f"{value} as {dtype}")
        with np.errstate(over="ignore"):
            return self.array(value, dtype)

    def refuse(self, is_bad: Operand) -> None:
        """If any element is bad, the compiled results are dropped, and PyTorch raises its own error."""
        if is_bad.size:
            failed = is_bad.reduce(ops.OR, range(is_bad.rank))
            self.failed = failed if self.failed is None else self.failed | failed

    def in_range(self, indices: Operand, limit: int) -> Operand:
        """The indices, which must be from 0 to below the limit."""
        indices = indices if indices.dtype is DType.S32 and limit < 2**31 else indices.to(DType.S64)
        self.refuse(indices.bits() >= limit)
        return indices


def supports(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(f"it has no lowering for {otherwise}")


def convert(x: Operand, dtype: DType) -> Operand:
    """As PyTorch converts, which takes a float to a short integer through a long one, and so wraps."""
    if x.dtype.is_complex and not dtype.is_complex:
        x = x.differs(0) if dtype is DType.PRED else x.apply(ops.REAL)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        x = x.to(DType.S64)
    return x.to(dtype)


def axis_of(dim: int, x: Operand) -> int:
    """PyTorch lets a tensor of rank 0 have the axis 0."""
    return dim % max(x.rank, 1)


def with_axis(x: Operand) -> Operand:
    return x if x.rank else x.reshape([1])


def each_axis(sizes: Sequence[int] | int, count: int) -> Dims:
    """One number may stand for all axes."""
    given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return given * count if len(given) == 1 else given
