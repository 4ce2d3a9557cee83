"""The types of HLO values: arrays, tokens and tuples."""

import math
from dataclasses import dataclass, field

from fusel.hlo.dtype import DType

Dims = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shape:
    """An array type. `layout` lists the axes from minor to major, and None means row-major.

    A layout changes no element's value, so it takes no part in equality. In a program as written only
    `bitcast` reads it. Core HLO has none; fusion then gives one to each array that it stores in planes.
    """

    dtype: DType
    dims: Dims = ()
    layout: Dims | None = field(default=None, compare=False)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def element_count(self) -> int:
        return math.prod(self.dims)

    @property
    def byte_size(self) -> int:
        return math.prod(self.dims) * self.dtype.byte_size

    @property
    def major_to_minor(self) -> Dims:
        return tuple(range(self.rank)) if self.layout is None else self.layout[::-1]

    @property
    def leaves(self) -> tuple["Shape", ...]:
        return (self,)

    def with_dtype(self, dtype: DType) -> "Shape":
        return Shape(dtype, self.dims)

    def with_dims(self, dims: Dims) -> "Shape":
        return Shape(self.dtype, dims)

    def __str__(self) -> str:
        return f"{self.dtype.text}[{','.join(map(str, self.dims))}]"


@dataclass(frozen=True, slots=True)
class TupleShape:
    elements: tuple["AnyShape", ...]

    @property
    def leaves(self) -> tuple[Shape, ...]:
        """The arrays and tokens inside, depth first."""
        return tuple(leaf for element in self.elements for leaf in element.leaves)

    @property
    def byte_size(self) -> int:
        return sum(element.byte_size for element in self.elements)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


AnyShape = Shape | TupleShape
TOKEN = Shape(DType.TOKEN)
