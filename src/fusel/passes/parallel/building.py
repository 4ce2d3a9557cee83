"""Builds the loop whose trips are independent, in the one form that planning hands to threads."""

from collections.abc import Callable, Sequence

import numpy as np

from fusel.analysis.trip_count import note_loop
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Instruction
from fusel.hlo.ops.custom_calls import BLANK_TARGET
from fusel.hlo.shape import Shape

Values = Sequence[Instruction]
MOST_TRIPS = 2**31 - 1


def independent_loop(
    b: Builder,
    name: str,
    trips: int,
    inputs: Values,
    outputs: Values,
    trip: Callable[[Builder, Instruction, Values, Values], Values],
) -> list[Instruction]:
    """The `outputs` after `trip(builder, number, inputs, outputs)` has updated its own part of each."""

    def test(inner: Builder, state: Instruction) -> Instruction:
        return inner.compare(inner.element(state, 0), at.Direction.LT, number(inner, trips))

    def advance(inner: Builder, state: Instruction) -> Instruction:
        inner.metadata = b.metadata
        counter, *rest = inner.unpack(state)
        updated = trip(inner, counter, rest[: len(inputs)], rest[len(inputs) :])
        return inner.pack([inner.emit(ops.ADD, counter, number(inner, 1)), *rest[: len(inputs)], *updated])

    state = b.pack([number(b, 0), *inputs, *outputs])
    called = [
        build_computation("more", [state.shape], test),
        build_computation("trip", [state.shape], advance),
    ]
    loop = b.emit(ops.WHILE, state, called=called)
    loop.name = name
    note_loop(loop, trips, are_independent=True)
    return [b.element(loop, 1 + len(inputs) + n) for n in range(len(outputs))]


def number(b: Builder, value: int) -> Instruction:
    return b.constant(np.array(value, np.int32))


def blank(b: Builder, shape: Shape) -> Instruction:
    """An array of any values, for what is overwritten before it is read."""
    return b.emit(ops.CUSTOM_CALL, attrs=at.CustomCall(BLANK_TARGET), shape=shape)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return shape.with_dims((*shape.dims[:axis], size, *shape.dims[axis + 1 :]))


def corner(b: Builder, rank: int, axis: int, start: Instruction) -> list[Instruction]:
    """The start indices of a slice that is displaced along one axis."""
    return [start if n == axis else number(b, 0) for n in range(rank)]
