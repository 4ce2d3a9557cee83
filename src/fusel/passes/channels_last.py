"""Lays a network's images out with their channels last, from one convolution to the next.

A convolution whose channels are elsewhere gets a transposed result, and so does whatever can work on that as
it lies. Only where such a run of instructions begins and ends is anything really transposed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Dims, Shape
from fusel.passes.rewrite import replace as replace_instruction

Item = TypeVar("Item")
_AXIS_BY_AXIS = (ops.PAD, ops.SLICE, ops.REDUCE_WINDOW)


def put_channels_last(module: Module, fewest_channels: int) -> bool:
    """With fewer channels than that, vectors run better along an image's rows."""
    changes = [
        _Layouts(computation, fewest_channels).run()
        for computation in module.computations()
        if any(_better_order(x, fewest_channels) for x in computation.instructions)
    ]
    return any(changes)


def _better_order(x: Instruction, fewest_channels: int) -> Dims | None:
    """For the result of a convolution that is no gradient of a kernel, as its long window would show."""
    if x.op is not ops.CONVOLUTION:
        return None
    attrs, dims = x.attrs, x.array.dims
    feature, taps = attrs.out[1], math.prod(axis.size for axis in attrs.window)
    is_last = math.prod(dims[feature + 1 :]) == 1
    if is_last or dims[feature] < fewest_channels or taps > x.array.element_count // dims[feature]:
        return None
    return (*other_axes(len(dims), (feature,)), feature)


def _picked(items: Sequence[Item], order: Dims) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


class _Layouts:
    def __init__(self, computation: Computation, fewest_channels: int) -> None:
        self.computation = computation
        self.b = Builder(computation)
        self.fewest_channels = fewest_channels
        self.stored: dict[
            Instruction, tuple[Instruction, Dims]
        ] = {}  # Of each transpose that undoes an order.

    def run(self) -> bool:
        for x in self.computation.post_order():
            self.b.metadata = x.metadata
            if x not in self.computation.instructions or x.control_predecessors or x.control_successors:
                continue
            if found := self._rebuilt(x):
                new, order = found
                back = self.b.transpose(new, [order.index(axis) for axis in range(len(order))])
                self.stored |= {} if back is new else {back: found}
                replace_instruction(self.computation, x, back)
        for back in self.stored:
            remove_if_dead(self.computation, back)
        return True

    def _rebuilt(self, x: Instruction) -> tuple[Instruction, Dims] | None:
        """`x` with its axes in some order, from operands as they are stored."""
        order = next((self.stored[each][1] for each in x.operands if each in self.stored), None)
        if x.op is ops.CONVOLUTION:
            return self._convolution(x)
        if order is None or not isinstance(x.shape, Shape):
            return None
        attrs, shape = x.attrs, x.array
        if x.op is ops.TRANSPOSE:
            source = self.stored[x.operands[0]][0]
            return source, tuple(map(attrs.dimensions.index, order))
        if x.op is ops.REDUCE:
            kept = other_axes(len(order), attrs.dimensions)
            attrs = at.Dimensions(tuple(sorted(map(order.index, attrs.dimensions))))
            result_order = tuple(kept.index(axis) for axis in order if axis in kept)
        elif x.op in (ops.CONCATENATE, ops.REVERSE):
            attrs, result_order = at.Dimensions(tuple(map(order.index, attrs.dimensions))), order
        elif x.op in _AXIS_BY_AXIS:
            attrs, result_order = type(attrs)(*(_picked(each, order) for each in vars(attrs).values())), order
        elif x.op.is_elementwise:
            result_order = order
        else:
            return None
        operands = [self._in_order(each, order) if each.array.rank else each for each in x.operands]
        shape = shape.with_dims(_picked(shape.dims, result_order))
        return self.b.emit(x.op, *operands, attrs=attrs, called=x.called, shape=shape), result_order

    def _convolution(self, x: Instruction[at.Convolution]) -> tuple[Instruction, Dims] | None:
        """Its axes are only labels, so it takes each operand as it lies."""
        attrs, (image, kernel), same = x.attrs, x.operands, tuple(range(x.array.rank))
        order = _better_order(x, self.fewest_channels)
        if order is None and image not in self.stored and kernel not in self.stored:
            return None
        if order and image not in self.stored and image.array.dims[attrs.lhs[1]] >= self.fewest_channels:
            lhs_order = (*other_axes(len(same), attrs.lhs[1:2]), attrs.lhs[1])
            image = self._in_order(image, lhs_order)
        else:
            image, lhs_order = self.stored.get(image, (image, same))
        kernel, rhs_order = self.stored.get(kernel, (kernel, same))
        order = order or same
        attrs = replace(
            attrs,
            lhs=tuple(map(lhs_order.index, attrs.lhs)),
            rhs=tuple(map(rhs_order.index, attrs.rhs)),
            out=tuple(map(order.index, attrs.out)),
        )
        return self.b.emit(x.op, image, kernel, attrs=attrs, shape=x.shape), order

    def _in_order(self, x: Instruction, order: Dims) -> Instruction:
        if x in self.stored:
            source, present = self.stored[x]
            return self.b.transpose(source, [present.index(axis) for axis in order])
        if x.op is ops.BROADCAST:
            places = [order.index(axis) for axis in x.attrs.dimensions]
            source = self.b.transpose(x.operands[0], sorted(range(len(places)), key=places.__getitem__))
            return self.b.broadcast(source, _picked(x.array.dims, order), sorted(places))
        return self.b.transpose(x, order)
