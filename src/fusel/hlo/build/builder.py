"""Adds well-typed instructions to a computation, inferring their shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.sizes import varies
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction, Metadata
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import TOKEN, AnyShape, Shape, TupleShape

# A constant that holds a `Size`, and so is none until a run. Its attributes are its array of objects.
SIZES: OpDef = OpDef("sizes", 0, lambda x: x.shape, lambda _, x: x.attrs)


class Builder:
    """Appends to `computation`; new instructions carry `metadata`.

    The helpers for data movement return their operand when they would change nothing.
    """

    def __init__(self, computation: Computation, metadata: Metadata | None = None) -> None:
        self.computation = computation
        self.metadata = metadata

    def emit(
        self,
        op: OpDef,
        *operands: Instruction,
        attrs: object = None,
        called: Sequence[Computation] = (),
        shape: AnyShape = TOKEN,
    ) -> Instruction:
        """Add any operation. `shape` is for those whose operands do not decide it."""
        instruction = Instruction(op, shape, operands, attrs, called, metadata=self.metadata)
        instruction.shape = op.infer(instruction)
        return self.computation.add(instruction)

    def parameter(self, number: int, shape: AnyShape) -> Instruction:
        return self.emit(ops.PARAMETER, attrs=at.Parameter(number), shape=shape)

    def constant(self, value: Array) -> Instruction:
        return self.emit(
            ops.CONSTANT, attrs=at.Literal(value), shape=Shape(DType.of(value.dtype), value.shape)
        )

    def literal(self, value: Any, dtype: DType) -> Instruction:
        """A number, or an array or a list of them. Sizes that vary count as numbers."""
        is_plain = isinstance(value, np.ndarray) and value.dtype != object
        if is_plain or not varies(*(sizes := np.array(value, object)).flat):
            return self.constant(np.asarray(value, dtype.numpy))
        whole = dtype if dtype is DType.S32 else DType.S64
        return self.convert(self.emit(SIZES, attrs=sizes, shape=Shape(whole, sizes.shape)), dtype)

    def full(self, shape: Shape, value: Any) -> Instruction:
        scalar = (
            self.literal(value, shape.dtype)
            if varies(value)
            else self.constant(np.array(value, shape.dtype.numpy))
        )
        return self.broadcast(scalar, shape.dims)

    def iota(self, shape: Shape, axis: int) -> Instruction:
        return self.emit(ops.IOTA, attrs=at.Iota(axis), shape=shape)

    def convert(self, x: Instruction, dtype: DType) -> Instruction:
        return x if x.array.dtype is dtype else self.emit(ops.CONVERT, x, shape=x.array.with_dtype(dtype))

    def compare(self, x: Instruction, direction: at.Direction, y: Instruction) -> Instruction:
        return self.emit(ops.COMPARE, x, y, attrs=at.Comparison(direction))

    def select(self, condition: Instruction, if_true: Instruction, if_false: Instruction) -> Instruction:
        return self.emit(ops.SELECT, condition, if_true, if_false)

    def broadcast(self, x: Instruction, dims: Sequence[int], axes: Sequence[int] = ()) -> Instruction:
        """Broadcast to `dims`, with the operand's axes landing on `axes`."""
        if tuple(axes) == tuple(range(len(dims))) and x.array.dims == tuple(dims):
            return x
        return self.emit(
            ops.BROADCAST, x, attrs=at.Dimensions(tuple(axes)), shape=x.array.with_dims(tuple(dims))
        )

    def reshape(self, x: Instruction, dims: Sequence[int]) -> Instruction:
        return (
            x
            if x.array.dims == tuple(dims)
            else self.emit(ops.RESHAPE, x, shape=x.array.with_dims(tuple(dims)))
        )

    def transpose(self, x: Instruction, axes: Sequence[int]) -> Instruction:
        if tuple(axes) == tuple(range(x.array.rank)):
            return x
        return self.emit(ops.TRANSPOSE, x, attrs=at.Dimensions(tuple(axes)))

    def reverse(self, x: Instruction, axes: Sequence[int]) -> Instruction:
        return self.emit(ops.REVERSE, x, attrs=at.Dimensions(tuple(axes))) if axes else x

    def slice(
        self, x: Instruction, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] = ()
    ) -> Instruction:
        attrs = at.Slice(tuple(starts), tuple(limits), tuple(strides) or (1,) * len(starts))
        if attrs == at.Slice((0,) * x.array.rank, x.array.dims, (1,) * x.array.rank):
            return x
        return self.emit(ops.SLICE, x, attrs=attrs)

    def slice_axis(self, x: Instruction, axis: int, start: int, limit: int, stride: int = 1) -> Instruction:
        starts, limits, strides = [0] * x.array.rank, list(x.array.dims), [1] * x.array.rank
        starts[axis], limits[axis], strides[axis] = start, limit, stride
        return self.slice(x, starts, limits, strides)

    def pad(
        self,
        x: Instruction,
        fill: Instruction,
        low: Sequence[int],
        high: Sequence[int],
        interior: Sequence[int] = (),
    ) -> Instruction:
        if not any((*low, *high, *interior)):
            return x
        return self.emit(
            ops.PAD, x, fill, attrs=at.Padding(tuple(low), tuple(high), tuple(interior) or (0,) * len(low))
        )

    def concatenate(self, pieces: Sequence[Instruction], axis: int) -> Instruction:
        return (
            pieces[0]
            if len(pieces) == 1
            else self.emit(ops.CONCATENATE, *pieces, attrs=at.Dimensions((axis,)))
        )

    def reduce(
        self, x: Instruction, initial: Instruction, axes: Sequence[int], combine: OpDef
    ) -> Instruction:
        """Reduce one array with a binary elementwise operation."""
        scalar = initial.array
        reducer = build_computation(combine.name, [scalar, scalar], lambda b, p, q: b.emit(combine, p, q))
        return self.emit(ops.REDUCE, x, initial, attrs=at.Dimensions(tuple(axes)), called=[reducer])

    def pack(self, elements: Sequence[Instruction]) -> Instruction:
        return self.emit(ops.TUPLE, *elements)

    def element(self, x: Instruction, index: int) -> Instruction:
        if x.op is ops.TUPLE:
            return x.operands[index]
        return self.emit(ops.GET_TUPLE_ELEMENT, x, attrs=at.TupleIndex(index))

    def unpack(self, x: Instruction) -> list[Instruction]:
        """The elements of a tuple, or an array alone."""
        if isinstance(x.shape, TupleShape):
            return [self.element(x, index) for index in range(len(x.shape.elements))]
        return [x]


def build_computation(name: str, shapes: Sequence[AnyShape], body: Callable[..., Instruction]) -> Computation:
    """The computation whose root is `body(builder, *parameters)`."""
    builder = Builder(Computation(name))
    parameters = [builder.parameter(number, shape) for number, shape in enumerate(shapes)]
    builder.computation.root = body(builder, *parameters)
    return builder.computation


def is_literal(x: Instruction) -> bool:
    return x.op is ops.CONSTANT or x.op is SIZES
