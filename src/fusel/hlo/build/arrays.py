"""A builder whose new arrays are operands, for the front ends' lowerings."""

from fusel.hlo.build.builder import Builder
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Dims, Shape


class ArrayBuilder(Builder):
    index_dtype: DType  # In which the framework counts, unless it is told otherwise.

    def array(self, value: object, dtype: DType) -> Operand:
        return Operand(self, self.literal(value, dtype))

    def zeros(self, dtype: DType, dims: Dims) -> Operand:
        return self.array(0, dtype).broadcast(dims)

    def arange(self, count: int, dtype: DType | None = None) -> Operand:
        return Operand(self, self.iota(Shape(dtype or self.index_dtype, (count,)), 0))

    def operation(self, op: OpDef, *operands: Operand, attrs: object) -> Operand:
        return Operand(self, self.emit(op, *(x.instruction for x in operands), attrs=attrs))
