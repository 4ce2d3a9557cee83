"""Splits every complex array into a real and an imaginary array.

Between the three sweeps here `complex(re, im)` stands for the pair. The first splits the parameters and
results of called computations. The second carries the pairs through every other operation. The third
interleaves the pairs that are still read, which is by the entry's root or by an operation on whole
complex buffers.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import AnyShape, Shape, TupleShape
from fusel.passes.expand import complex_math
from fusel.passes.expand.complex_math import Complex
from fusel.passes.flatten import forward_element, leaves
from fusel.passes.inline import inline
from fusel.passes.rewrite import RuleSet, apply_rules, rule


def is_complex(shape: AnyShape) -> bool:
    """Whether the shape is a complex array or holds one."""
    return shape.dtype.is_complex if isinstance(shape, Shape) else any(map(is_complex, shape.elements))


def _reads_complex(instruction: Instruction) -> bool:
    return any(is_complex(operand.shape) for operand in instruction.operands)


def split_complex(module: Module) -> bool:
    if not any(
        is_complex(x.shape) for computation in module.computations() for x in computation.instructions
    ):
        return False
    return any([apply_rules(module, rules) for rules in _SWEEPS])  # noqa: C419 - every sweep has to run


# The first sweep: called computations.


def _split_shapes(shapes: Sequence[AnyShape]) -> list[AnyShape]:
    return [
        leaf.with_dtype(leaf.dtype.real)
        for shape in shapes
        for leaf in shape.leaves
        for _ in range(1 + leaf.dtype.is_complex)
    ]


def _split_values(b: Builder, values: Sequence[Instruction]) -> list[Instruction]:
    """The real arrays that make up the values, in order."""
    return [
        part
        for x in leaves(b, *values)
        for part in ([b.emit(ops.REAL, x), b.emit(ops.IMAG, x)] if is_complex(x.shape) else [x])
    ]


def _join(b: Builder, shape: AnyShape, parts: Iterator[Instruction]) -> Instruction:
    """The inverse of `_split_values`, for one value."""
    if isinstance(shape, TupleShape):
        return b.pack([_join(b, element, parts) for element in shape.elements])
    return b.emit(ops.COMPLEX, next(parts), next(parts)) if is_complex(shape) else next(parts)


def _inline_and_split(b: Builder, computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
    """Copy the computation's instructions, and give its result as real arrays."""
    root = inline(b, computation, arguments)
    return b.pack(_split_values(b, [root])) if is_complex(root.shape) else root


def _split_branch(computation: Computation) -> Computation:
    """For a loop's body or condition, or a conditional's branch: a complex parameter becomes a tuple."""
    shape = computation.parameters[0].shape

    def body(b: Builder, x: Instruction) -> Instruction:
        return _inline_and_split(
            b, computation, [_join(b, shape, iter(b.unpack(x))) if is_complex(shape) else x]
        )

    split = TupleShape(tuple(_split_shapes([shape]))) if is_complex(shape) else shape
    return build_computation(computation.name, [split], body)


@rule(ops.WHILE, ops.CONDITIONAL)
def split_control_flow(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape) and not _reads_complex(instruction):
        return None
    operands = [b.pack(_split_values(b, [x])) if is_complex(x.shape) else x for x in instruction.operands]
    result = b.emit(instruction.op, *operands, called=[_split_branch(f) for f in instruction.called])
    return _join(b, instruction.shape, iter(b.unpack(result))) if is_complex(instruction.shape) else result


def _on_one_part(function: Computation) -> Computation | None:
    """The real form of a sum or an overwrite, which treat the two parts separately."""
    root, parameters = function.root, function.parameters
    if len(parameters) != 2 or root.op not in (ops.PARAMETER, ops.ADD, ops.SUBTRACT):
        return None
    if any(operand.op is not ops.PARAMETER for operand in root.operands):
        return None

    def body(b: Builder, *xs: Instruction) -> Instruction:
        if root.op is ops.PARAMETER:
            return xs[parameters.index(root)]
        return b.emit(root.op, *(xs[operand.attrs.number] for operand in root.operands))

    return build_computation(function.name, _split_shapes([root.shape]), body)


@rule(ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER)
def split_reduction(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape):
        return None
    op, [function] = instruction.op, instruction.called
    if (real := _on_one_part(function)) is not None:
        parts = []
        for part in (ops.REAL, ops.IMAG):
            operands = [b.emit(part, x) if is_complex(x.shape) else x for x in instruction.operands]
            parts.append(b.emit(op, *operands, attrs=instruction.attrs, called=[real]))
        return _join(b, instruction.shape, iter(parts))
    shapes = [parameter.shape for parameter in function.parameters]

    def body(inner: Builder, *xs: Instruction) -> Instruction:
        pending = iter(xs)
        return _inline_and_split(inner, function, [_join(inner, shape, pending) for shape in shapes])

    split = build_computation(function.name, _split_shapes(shapes), body)
    result = b.emit(op, *_split_values(b, instruction.operands), attrs=instruction.attrs, called=[split])
    return _join(b, instruction.shape, iter(b.unpack(result)))


@rule(ops.SORT)
def split_sort(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape):
        return None
    [comparator] = instruction.called
    shapes = [parameter.shape for parameter in comparator.parameters]

    def body(inner: Builder, *xs: Instruction) -> Instruction:
        sides = iter(xs[0::2]), iter(xs[1::2])
        arguments = [_join(inner, shape, sides[number % 2]) for number, shape in enumerate(shapes)]
        return _inline_and_split(inner, comparator, arguments)

    split = build_computation(comparator.name, [s for s in _split_shapes(shapes[::2]) for _ in "ab"], body)
    result = b.emit(
        ops.SORT, *_split_values(b, instruction.operands), attrs=instruction.attrs, called=[split]
    )
    return _join(b, instruction.shape, iter(b.unpack(result)))


# The second sweep: everything else.


def _parts(b: Builder, x: Instruction) -> Complex:
    if x.op is ops.COMPLEX:
        return Complex(*(Term(b, part) for part in x.operands))
    if not is_complex(x.shape):
        return Complex(Term(b, x), Term(b, x).like(0))
    dims = x.array.dims
    pairs = b.emit(ops.BITCAST, x, shape=Shape(x.array.dtype.real, (*dims, 2)))
    return Complex(*(Term(b, b.reshape(b.slice_axis(pairs, len(dims), i, i + 1), dims)) for i in (0, 1)))


def _pair(z: Complex) -> Instruction:
    return z.re.b.emit(ops.COMPLEX, z.re.instruction, z.im.instruction)


def _real_twin(b: Builder, instruction: Instruction, *operands: Instruction) -> Term:
    """The same operation on real operands."""
    shape = instruction.array.with_dtype(instruction.array.dtype.real)
    return Term(b, b.emit(instruction.op, *operands, attrs=instruction.attrs, shape=shape))


@rule(ops.TRANSPOSE)
def transpose_buffer(b: Builder, instruction: Instruction[at.Dimensions]) -> Instruction | None:
    """Between two operations on buffers, as in an FFT over several axes, the parts move together."""
    [x] = instruction.operands
    if x.op is ops.COMPLEX or not is_complex(x.shape) or any(u.op is not ops.FFT for u in instruction.users):
        return None
    words = b.emit(ops.BITCAST, x, shape=Shape(DType.U64, (*x.array.dims, x.array.dtype.byte_size // 8)))
    moved = b.transpose(words, (*instruction.attrs.dimensions, x.array.rank))
    return b.emit(ops.BITCAST, moved, shape=instruction.shape)


@rule(
    *(ops.BROADCAST, ops.CONCATENATE, ops.COPY, ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER),
    *(ops.PAD, ops.RESHAPE, ops.REVERSE, ops.SELECT, ops.SLICE, ops.TRANSPOSE),
)
def split_movement(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape):
        return None
    pairs = [
        [part.instruction for part in _parts(b, x)] if is_complex(x.shape) else [x, x]
        for x in instruction.operands
    ]
    return _pair(Complex(*(_real_twin(b, instruction, *operands) for operands in zip(*pairs, strict=True))))


@rule(ops.CONSTANT)
def split_constant(b: Builder, instruction: Instruction[at.Literal]) -> Instruction | None:
    if not is_complex(instruction.shape):
        return None
    value = instruction.attrs.value
    return b.emit(ops.COMPLEX, b.constant(np.asarray(value.real)), b.constant(np.asarray(value.imag)))


@rule(ops.IOTA)
def split_iota(b: Builder, instruction: Instruction) -> Instruction | None:
    return _pair(_parts(b, _real_twin(b, instruction).instruction)) if is_complex(instruction.shape) else None


@rule(ops.CONVERT)
def split_convert(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape) and not _reads_complex(instruction):
        return None
    [x], dtype = instruction.operands, instruction.array.dtype
    z = _parts(b, x if is_complex(x.shape) else b.convert(x, dtype.real))  # f8e8m0fnu has no zero.
    if dtype is DType.PRED:
        return (~z.equals(z.like(0))).instruction
    return _pair(z.to(dtype.real)) if dtype.is_complex else z.re.to(dtype).instruction


@rule(ops.REAL, ops.IMAG)
def take_part(b: Builder, instruction: Instruction) -> Instruction:
    [x] = instruction.operands
    return _parts(b, x)[instruction.op is ops.IMAG].instruction


@rule(ops.ABS)
def split_abs(b: Builder, instruction: Instruction) -> Instruction | None:
    [x] = instruction.operands
    return complex_math.magnitude(_parts(b, x)).instruction if is_complex(x.shape) else None


_COMPARISONS: dict[at.Direction, Callable[[Complex, Complex], Term]] = {
    at.Direction.EQ: Complex.equals,
    at.Direction.NE: lambda z, w: ~z.equals(w),
    at.Direction.LT: complex_math.precedes,
    at.Direction.LE: lambda z, w: complex_math.precedes(z, w, or_equal=True),
    at.Direction.GT: lambda z, w: complex_math.precedes(w, z),
    at.Direction.GE: lambda z, w: complex_math.precedes(w, z, or_equal=True),
}


@rule(ops.COMPARE)
def split_compare(b: Builder, instruction: Instruction[at.Comparison]) -> Instruction | None:
    if not _reads_complex(instruction):
        return None
    return _COMPARISONS[instruction.attrs.direction](
        *(_parts(b, x) for x in instruction.operands)
    ).instruction


@rule(*complex_math.FUNCTIONS)
def split_function(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_complex(instruction.shape):
        return None
    return _pair(complex_math.FUNCTIONS[instruction.op](*(_parts(b, x) for x in instruction.operands)))


@rule(ops.DOT, ops.CONVOLUTION)
def split_product(b: Builder, instruction: Instruction) -> Instruction | None:
    """Four real products: the form with three loses the accuracy of a small imaginary part."""
    if not is_complex(instruction.shape):
        return None
    z, w = (_parts(b, x) for x in instruction.operands)

    def times(x: Term, y: Term) -> Term:
        return _real_twin(b, instruction, x.instruction, y.instruction)

    return _pair(Complex(times(z.re, w.re) - times(z.im, w.im), times(z.re, w.im) + times(z.im, w.re)))


# The third sweep.


@rule(ops.COMPLEX)
def interleave_parts(b: Builder, instruction: Instruction) -> Instruction:
    dims = instruction.array.dims
    pairs = b.concatenate([b.reshape(part, (*dims, 1)) for part in instruction.operands], len(dims))
    return b.emit(ops.BITCAST, pairs, shape=instruction.shape)


_SWEEPS = (
    RuleSet([split_control_flow, split_reduction, split_sort, forward_element]),
    RuleSet(
        [
            *(
                transpose_buffer,
                split_movement,
                split_constant,
                split_iota,
                split_convert,
                take_part,
                split_abs,
            ),
            *(split_compare, split_function, split_product),
        ]
    ),
    RuleSet([interleave_parts]),
)
