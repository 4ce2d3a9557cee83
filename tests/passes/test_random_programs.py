"""Random programs compute the same bits before and after the simplifier."""

import math
import random

import numpy as np
import pytest
from support.passes import run_pass

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape, TupleShape
from fusel.passes.pipeline import Pipeline
from fusel.passes.simplify import PREPARE, SIMPLIFY

DTYPES = [DType.F32, DType.F32, DType.S32, DType.S32, DType.S8, DType.U8, DType.F64, DType.PRED]
INDEX = Shape(DType.S32)
ORDERED = [ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.MAXIMUM, ops.MINIMUM]
BITWISE = [ops.AND, ops.OR, ops.XOR]
INTEGER = [*ORDERED, *BITWISE, ops.REMAINDER, ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL]


class Program:
    """Grows a computation from the values at hand, the latest ones more often."""

    def __init__(self, rng, b: Builder, values, depth):
        self.rng, self.b, self.values, self.depth = rng, b, list(values), depth

    def grow(self, steps):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for _ in range(steps):
            x = self.rng.choice(self.values[-2:] if self.rng.random() < 0.7 else self.values)
            made = self.rng.choice(moves + [self.make_binary] * 4)(x, x.array.dims)
            if made is not None and made.array.element_count < 400 and made.array.rank < 5:
                self.values.append(made)
        return self

    def like(self, shape):
        rng, b = self.rng, self.b
        same = [x for x in self.values if x.shape == shape]
        scalars = [x for x in self.values if not x.array.dims]
        choice = rng.random()
        if same and choice < 0.5:
            return rng.choice(same)
        if scalars and choice < 0.6:
            return b.broadcast(b.convert(rng.choice(scalars), shape.dtype), shape.dims)
        if shape.dims and choice < 0.75 and shape.dtype is not DType.PRED:
            return b.iota(shape, rng.randrange(shape.rank))
        value = np.array(rng.choice([0, -0.0, 1, 2, -1, 3, 4, 100])).astype(
            np.float64 if shape.dtype.is_float else int
        )
        return b.full(shape, value.astype(shape.dtype.numpy))

    def window(self, dims):
        return tuple(self.rng.randint(min(1, size), size) for size in dims)

    def make_binary(self, x, dims):
        dtype = x.array.dtype
        op = self.rng.choice(ORDERED if dtype.is_float else INTEGER if dtype.is_integer else BITWISE)
        return self.b.emit(op, *self.rng.sample([x, self.like(x.shape)], 2))

    def make_unary(self, x, dims):
        is_signed = x.array.dtype.is_float or x.array.dtype.is_signed
        return self.b.emit(self.rng.choice([ops.NEGATE, ops.ABS, ops.SIGN]) if is_signed else ops.NOT, x)

    def make_select(self, x, dims):
        test = self.b.compare(x, self.rng.choice(list(at.Direction)), self.like(x.shape))
        return self.rng.choice([test, self.b.select(test, self.like(x.shape), x)])

    def make_clamp(self, x, dims):
        return self.b.emit(ops.CLAMP, self.like(x.shape), x, self.like(x.shape))

    def make_convert(self, x, dims):
        return self.b.convert(x, self.rng.choice(DTYPES))

    def make_broadcast(self, x, dims):
        axes = self.rng.sample(range(len(dims) + 1), len(dims))
        result = [dims[axes.index(a)] if a in axes else self.rng.randint(1, 3) for a in range(len(dims) + 1)]
        return self.b.broadcast(x, result, axes)

    def make_reshape(self, x, dims):
        count = math.prod(dims)
        first = self.rng.choice([n for n in range(1, count + 1) if count % n == 0] or [2])
        options = [(first, count // first), (count,), (*dims, 1), [n for n in dims if n != 1]]
        return self.b.reshape(x, self.rng.choice(options))

    def make_transpose(self, x, dims):
        return self.b.transpose(x, self.rng.sample(range(len(dims)), len(dims)))

    def make_reverse(self, x, dims):
        return self.b.reverse(x, [axis for axis in range(len(dims)) if self.rng.random() < 0.5])

    def make_slice(self, x, dims):
        sizes = self.window(dims) if self.rng.random() < 0.9 else [0] * len(dims)
        starts = [self.rng.randint(0, room - size) for room, size in zip(dims, sizes, strict=True)]
        return self.b.slice(
            x, starts, np.add(starts, sizes).tolist(), [self.rng.choice([1, 1, 2]) for _ in dims]
        )

    def make_pad(self, x, dims):
        low, high, interior = ([self.rng.choice(c) for _ in dims] for c in ([0, 1], [0, 2], [0, 0, 0, 1]))
        low = [-1 if size > 1 and self.rng.random() < 0.3 else n for n, size in zip(low, dims, strict=True)]
        return self.b.pad(x, self.like(Shape(x.array.dtype)), low, high, interior)

    def make_concatenate(self, x, dims):
        return self.b.concatenate([x, self.like(x.shape)], self.rng.randrange(len(dims))) if dims else None

    def make_dynamic_slice(self, x, dims):
        starts = [self.like(INDEX) for _ in dims]
        return self.b.emit(ops.DYNAMIC_SLICE, x, *starts, attrs=at.DynamicSlice(self.window(dims)))

    def make_update(self, x, dims):
        update = self.like(x.array.with_dims(self.window(dims)))
        return self.b.emit(ops.DYNAMIC_UPDATE_SLICE, x, update, *(self.like(INDEX) for _ in dims))

    def make_gather_or_scatter(self, x, dims):
        axes, sizes = tuple(range(len(dims))), self.window(dims)
        indexed = tuple(self.rng.sample(axes, self.rng.randint(0, len(dims))))
        indices = self.like(INDEX.with_dims((len(indexed),)))
        if self.rng.random() < 0.5:
            return self.b.emit(ops.GATHER, x, indices, attrs=at.Gather(axes, (), indexed, 0, sizes))
        combiner = build_computation(
            "f", [Shape(x.array.dtype)] * 2, lambda b, p, q: b.emit(ops.MAXIMUM, p, q)
        )
        updates = self.like(x.array.with_dims(sizes))
        return self.b.emit(
            ops.SCATTER, x, indices, updates, attrs=at.Scatter(axes, (), indexed, 0), called=[combiner]
        )

    def make_reduce(self, x, dims):
        if x.array.dtype.is_float:
            return None
        axes = [axis for axis in range(len(dims)) if self.rng.random() < 0.5]
        return self.b.reduce(
            x, self.b.full(Shape(x.array.dtype), 0), axes, self.rng.choice([ops.OR, ops.XOR])
        )

    def make_dot(self, x, dims):
        if not dims or not x.array.dtype.is_integer:
            return None
        summed, *batch = self.rng.sample(range(len(dims)), self.rng.randint(1, len(dims)))
        attrs = at.Dot((summed,), (summed,), tuple(batch), tuple(batch))
        return self.b.emit(ops.DOT, x, self.like(x.shape), attrs=attrs, shape=x.shape)

    def inner(self, b, parameter, shapes):
        """Results of the given shapes from a nested program."""
        state = b.unpack(parameter)
        program = Program(self.rng, b, state, self.depth - 1).grow(self.rng.randint(0, 8))
        return [self.rng.choice([program.like, program.changed])(shape) for shape in shapes]

    def changed(self, shape):
        return self.make_binary(self.like(shape), shape.dims)

    def some(self, x):
        return [x, *(self.rng.choice([y, self.like(y.shape)]) for y in self.rng.choices(self.values, k=3))]

    def make_loop(self, x, dims):
        if not self.depth:
            return
        rng, step = self.rng, self.rng.choice([1, 1, 2, -1])
        start = rng.randint(-2, 2)
        initial = [self.b.full(INDEX, start), self.like(INDEX), *self.some(x)]
        shape = TupleShape(tuple(each.shape for each in initial))
        bound = start + step * rng.choice([0, 1, 3, 9])
        direction = rng.choice([at.Direction.NE, at.Direction.LT if step > 0 else at.Direction.GE])

        def body(b, p):
            counters = [b.emit(ops.ADD, b.element(p, k), b.full(INDEX, step)) for k in (0, 1)]
            return b.pack(counters + self.inner(b, p, shape.elements[2:]))

        test = build_computation(
            "c", [shape], lambda b, p: b.compare(b.element(p, 0), direction, b.full(INDEX, bound))
        )
        loop = self.b.emit(
            ops.WHILE, self.b.pack(initial), called=[test, build_computation("b", [shape], body)]
        )
        self.values += rng.sample(self.b.unpack(loop), 2)
        return

    def make_conditional(self, x, dims):
        if not self.depth:
            return
        index = self.like(self.rng.choice([INDEX, Shape(DType.PRED)]))
        operands = [
            self.b.pack(self.some(x)) for _ in range(2 if index.shape != INDEX else self.rng.randint(1, 3))
        ]
        shapes = [each.shape for each in self.some(x)]
        branches = [
            build_computation("branch", [each.shape], lambda b, p: b.pack(self.inner(b, p, shapes)))
            for each in operands
        ]
        self.values += self.rng.sample(
            self.b.unpack(self.b.emit(ops.CONDITIONAL, index, *operands, called=branches)), 2
        )
        return


def random_module(seed):
    rng = random.Random(seed)
    shapes = [
        Shape(rng.choice(DTYPES), tuple(rng.choices([1, 2, 3, 4], k=rng.randint(0, 3)))) for _ in range(2)
    ]

    def body(b, *parameters):
        values = Program(rng, b, parameters, depth=2).grow(30).values
        return b.pack(rng.choices(values, k=5) + values[-2:])

    return Module("random", build_computation("main", [INDEX, *shapes], body))


@pytest.mark.parametrize("seed", range(120))
def test_simplifying_keeps_every_bit_and_the_form_of_control_flow(seed):
    module = run_pass(Pipeline(PREPARE, SIMPLIFY), random_module(seed), seeds=2)
    assert not PREPARE.run(module)
