"""Operations that stand for a short program: batch normalisation and scan."""

import math

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.control import repeat
from fusel.hlo.build.formula import Term
from fusel.hlo.build.indexing import read_at, write_at
from fusel.hlo.module import Instruction
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Shape
from fusel.passes.expand.narrow import wide_type
from fusel.passes.flatten import leaves, nest
from fusel.passes.rewrite import rule


class _BatchNorm:
    """The operands of a batch normalisation, widened if narrow, and its statistics for each feature."""

    def __init__(self, b: Builder, instruction: Instruction[at.BatchNorm]) -> None:
        self.b, self.instruction = b, instruction
        self.operands = [Term(b, x).to(wide_type(x.array.dtype)) for x in instruction.operands]
        self.dims, self.axis = instruction.operands[0].array.dims, instruction.attrs.feature_index
        self.other_axes = other_axes(len(self.dims), (self.axis,))
        self.count = math.prod(self.dims[axis] for axis in self.other_axes)

    def spread(self, features: Term) -> Term:
        return Term(self.b, self.b.broadcast(features.instruction, self.dims, (self.axis,)))

    def sum(self, x: Term) -> Term:
        return Term(
            self.b, self.b.reduce(x.instruction, self.b.full(Shape(x.dtype), 0), self.other_axes, ops.ADD)
        )

    def inverse_deviation(self, variance: Term) -> Term:
        return (variance + self.instruction.attrs.epsilon).apply(ops.RSQRT)

    def normalize(self, x: Term, scale: Term, offset: Term, mean: Term, variance: Term) -> Term:
        factor = scale * self.inverse_deviation(variance)
        return (x - self.spread(mean)) * self.spread(factor) + self.spread(offset)

    def result(self, *values: Term) -> Instruction:
        shape = self.instruction.shape
        return nest(self.b, shape, (x.to(shape.leaves[0].dtype).instruction for x in values))


@rule(ops.BATCH_NORM_INFERENCE)
def expand_inference(b: Builder, instruction: Instruction) -> Instruction:
    norm = _BatchNorm(b, instruction)
    return norm.result(norm.normalize(*norm.operands))


@rule(ops.BATCH_NORM_TRAINING)
def expand_training(b: Builder, instruction: Instruction) -> Instruction:
    """The variance is taken around the mean: the mean of squares would cancel for a large mean."""
    norm = _BatchNorm(b, instruction)
    x, scale, offset = norm.operands
    mean = norm.sum(x) / norm.count
    centred = x - norm.spread(mean)
    variance = norm.sum(centred * centred) / norm.count
    return norm.result(norm.normalize(x, scale, offset, mean, variance), mean, variance)


@rule(ops.BATCH_NORM_GRAD)
def expand_gradient(b: Builder, instruction: Instruction) -> Instruction:
    norm = _BatchNorm(b, instruction)
    x, scale, mean, variance, gradient = norm.operands
    inverse = norm.inverse_deviation(variance)
    normal = (x - norm.spread(mean)) * norm.spread(inverse)
    of_scale, of_offset = norm.sum(gradient * normal), norm.sum(gradient)
    centred = gradient - norm.spread(of_offset / norm.count) - normal * norm.spread(of_scale / norm.count)
    return norm.result(centred * norm.spread(scale * inverse), of_scale, of_offset)


@rule(ops.SCAN)
def scan_in_a_loop(b: Builder, instruction: Instruction[at.Scan]) -> Instruction:
    attrs, shapes = instruction.attrs, instruction.shape.leaves
    [axis], input_count = attrs.dimensions, len(instruction.operands) - attrs.num_carries
    inputs, carries = instruction.operands[:input_count], instruction.operands[input_count:]
    outputs = [b.full(shape, 0) for shape in shapes[: len(shapes) - len(carries)]]
    length = inputs[0].array.dims[axis]

    def step(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        place = (length - 1 - Term(b, index)).instruction if attrs.is_reverse else index
        arguments = [read_at(b, x, place, axis) for x in state[len(shapes) :]] + state[
            len(outputs) : len(shapes)
        ]
        results = leaves(b, b.emit(ops.CALL, *arguments, called=instruction.called))
        written = [write_at(b, state[n], place, results[n], axis) for n in range(len(outputs))]
        return written + results[len(outputs) :]

    return nest(b, instruction.shape, iter(repeat(b, length, [*outputs, *carries, *inputs], step)))


RULES = (expand_inference, expand_training, expand_gradient, scan_in_a_loop)
