"""Sums of products. The operands and the result may each have their own element type."""

import math
from collections.abc import Sequence

import numpy as np

from fusel.errors import VerifyError
from fusel.hlo import attributes as at
from fusel.hlo.dtype import Array
from fusel.hlo.module import Instruction
from fusel.hlo.ops import checks
from fusel.hlo.ops.checks import array_of, braces, other_axes, pick
from fusel.hlo.ops.definition import Evaluator, OpDef
from fusel.hlo.ops.movement import pad_array
from fusel.hlo.ops.numerics import convert
from fusel.hlo.ops.windows import window_counts, window_padding, window_taps
from fusel.hlo.shape import Dims, Shape


def _widened(instruction: Instruction, lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """The factors in the type that their products are summed in."""
    dtypes = {x.array.dtype for x in (instruction, *instruction.operands[:2])}
    holder = (
        np.complex128 if dtypes & checks.COMPLEXES else np.float64 if dtypes & checks.FLOATS else np.int64
    )
    return lhs.astype(holder), rhs.astype(holder)


def _dot_dims(attrs: at.Dot, lhs: Shape, rhs: Shape) -> Dims:
    lhs_axes = attrs.lhs_batch_dims + attrs.lhs_contracting_dims
    rhs_axes = attrs.rhs_batch_dims + attrs.rhs_contracting_dims
    checks.check_axes("the left batch and contracting axes", lhs_axes, lhs.rank)
    checks.check_axes("the right batch and contracting axes", rhs_axes, rhs.rank)
    for role, left, right in (
        ("batch", attrs.lhs_batch_dims, attrs.rhs_batch_dims),
        ("contracting", attrs.lhs_contracting_dims, attrs.rhs_contracting_dims),
    ):
        if pick(lhs.dims, left) != pick(rhs.dims, right):
            raise VerifyError(
                f"the {role} axes {braces(left)} of {lhs} and {braces(right)} of {rhs} differ in size"
            )
    lhs_kept = attrs.lhs_batch_dims + other_axes(lhs.rank, lhs_axes)
    return pick(lhs.dims, lhs_kept) + pick(rhs.dims, other_axes(rhs.rank, rhs_axes))


def _matrices(x: Array, batch: Dims, contracting: Dims) -> Array:
    groups = batch, other_axes(x.ndim, batch + contracting), contracting
    return x.transpose(sum(groups, ())).reshape([math.prod(pick(x.shape, axes)) for axes in groups])


def _contract(attrs: at.Dot, lhs: Array, rhs: Array) -> Array:
    """The products, with the batch, left and right axes each merged into one."""
    left = _matrices(lhs, attrs.lhs_batch_dims, attrs.lhs_contracting_dims)
    right = _matrices(rhs, attrs.rhs_batch_dims, attrs.rhs_contracting_dims).swapaxes(1, 2)
    return np.asarray(left @ right + 0)  # A sum starts from +0, but BLAS can turn a complex one's into -0.


def _result(instruction: Instruction, dims: Dims) -> Shape:
    """The result has the type written, or else that of the left operand."""
    written = instruction.array.dtype
    return Shape(written if written in checks.ELEMENTS else instruction.operands[0].array.dtype, dims)


def _infer_dot(instruction: Instruction[at.Dot]) -> Shape:
    return _result(instruction, _dot_dims(instruction.attrs, *map(array_of, instruction.operands)))


def _dot(_: Evaluator, instruction: Instruction[at.Dot], lhs: Array, rhs: Array) -> Array:
    products = _contract(instruction.attrs, *_widened(instruction, lhs, rhs))
    return convert(products.reshape(instruction.array.dims), instruction.array.dtype)


def _group_dot(attrs: at.RaggedDot) -> at.Dot:
    """The product of one group: the right operand's group axis is gone."""

    def right(axes: Dims) -> Dims:
        return tuple(axis - sum(group < axis for group in attrs.rhs_group_dims) for axis in axes)

    return at.Dot(
        attrs.lhs_contracting_dims,
        right(attrs.rhs_contracting_dims),
        attrs.lhs_batch_dims,
        right(attrs.rhs_batch_dims),
    )


def _axes_before_ragged(attrs: at.RaggedDot, rank: int) -> Dims:
    """The left axes along which the group sizes may vary."""
    batch, contracting, [ragged] = attrs.lhs_batch_dims, attrs.lhs_contracting_dims, attrs.lhs_ragged_dims
    axes = batch + (contracting if ragged in contracting else other_axes(rank, batch + contracting))
    return axes[: axes.index(ragged)]


def _infer_ragged_dot(instruction: Instruction[at.RaggedDot]) -> Shape:
    attrs, (lhs, rhs) = instruction.attrs, map(array_of, instruction.operands[:2])
    sizes = array_of(instruction.operands[2], checks.INTEGERS)
    ragged = checks.single_axis(attrs.lhs_ragged_dims, lhs)
    checks.check_axes(
        "the right axes", attrs.rhs_group_dims + attrs.rhs_batch_dims + attrs.rhs_contracting_dims, rhs.rank
    )
    group = rhs.with_dims(pick(rhs.dims, other_axes(rhs.rank, attrs.rhs_group_dims)))
    dims = _dot_dims(_group_dot(attrs), lhs, group)
    if not sizes.dims or sizes.dims[:-1] not in ((), pick(lhs.dims, _axes_before_ragged(attrs, lhs.rank))):
        raise VerifyError(f"the group sizes {sizes} do not fit the axes of {lhs} before the ragged one")
    is_free = ragged not in attrs.lhs_batch_dims + attrs.lhs_contracting_dims
    if pick(rhs.dims, attrs.rhs_group_dims) != (sizes.dims[-1:] if is_free else ()):
        needed = f"one group axis of size {sizes.dims[-1]}" if is_free else "no group axis"
        raise VerifyError(f"with this ragged axis, {rhs} must have {needed}")
    return _result(instruction, sizes.dims[-1:] + dims if ragged in attrs.lhs_contracting_dims else dims)


def _ragged_dot(
    _: Evaluator, instruction: Instruction[at.RaggedDot], lhs: Array, rhs: Array, sizes: Array
) -> Array:
    """Each group takes part only where the ragged axis is within it, so its NaNs stay its own."""
    attrs, shape, dot = instruction.attrs, instruction.array, _group_dot(instruction.attrs)
    lhs, rhs = _widened(instruction, lhs, rhs)
    [ragged] = attrs.lhs_ragged_dims
    if ragged in attrs.lhs_batch_dims:
        return convert(_contract(dot, lhs, rhs).reshape(shape.dims), shape.dtype)
    leading = (*_axes_before_ragged(attrs, lhs.ndim), ragged)
    paired = dict(
        zip(
            dot.lhs_batch_dims + dot.lhs_contracting_dims,
            dot.rhs_batch_dims + dot.rhs_contracting_dims,
            strict=True,
        )
    )
    total, limits = np.zeros(shape.dims, lhs.dtype), np.cumsum(sizes, -1, np.int64)

    def masked(x: Array, axes: Sequence[int], group: int) -> Array:
        positions = np.indices(x.shape, sparse=True)
        where = (*(positions[axis] for axis in axes[: sizes.ndim - 1]), group)
        past = limits[where] - positions[axes[-1]]
        return np.where((past > 0) & (past <= sizes[where].astype(np.int64)), x, 0)

    for group in range(sizes.shape[-1]):
        if attrs.rhs_group_dims:
            part = _contract(dot, lhs, rhs.take(group, attrs.rhs_group_dims[0])).reshape(shape.dims)
            total += masked(part, range(len(leading)), group)
        else:
            right = masked(rhs, [paired[axis] for axis in leading], group)
            total[group] = _contract(dot, masked(lhs, leading, group), right).reshape(shape.dims[1:])
    return convert(total, shape.dtype)


def _infer_convolution(instruction: Instruction[at.Convolution]) -> Shape:
    attrs, (lhs, rhs) = instruction.attrs, map(array_of, instruction.operands)
    rank = len(attrs.window) + 2
    if not lhs.rank == rhs.rank == rank:
        raise VerifyError(f"with {rank - 2} window axes, {lhs} and {rhs} must both have rank {rank}")
    if any(sorted(labels) != list(range(rank)) for labels in (attrs.lhs, attrs.rhs, attrs.out)):
        raise VerifyError(f"dim_labels must give each of the {rank} axes one role")
    batch, features, *spatial = pick(lhs.dims, attrs.lhs)
    outputs, inputs, *kernel = pick(rhs.dims, attrs.rhs)
    feature_groups, batch_groups = attrs.feature_group_count, attrs.batch_group_count
    if min(feature_groups, batch_groups) != 1:
        raise VerifyError("group counts must be positive, and at most one of them above 1")
    if features != inputs * feature_groups:
        raise VerifyError(f"{lhs} has {features} features, but the kernel takes {feature_groups} x {inputs}")
    if outputs % (feature_groups * batch_groups):
        raise VerifyError(
            f"{outputs} output features do not split into {feature_groups * batch_groups} groups"
        )
    if batch % batch_groups:
        raise VerifyError(f"a batch of {batch} does not split into {batch_groups} groups")
    if kernel != [axis.size for axis in attrs.window]:
        raise VerifyError(f"the window must have the kernel's spatial sizes {braces(kernel)}")
    by_role = (batch // batch_groups, outputs, *window_counts(tuple(spatial), attrs.window))
    return _result(instruction, tuple(by_role[attrs.out.index(axis)] for axis in range(rank)))


def _convolution(_: Evaluator, instruction: Instruction[at.Convolution], lhs: Array, rhs: Array) -> Array:
    attrs, shape = instruction.attrs, instruction.array
    if 0 in shape.dims + rhs.shape:
        return np.zeros(shape.dims, shape.dtype.numpy)
    lhs, rhs = _widened(instruction, lhs, rhs)
    batch, outputs, *counts = pick(shape.dims, attrs.out)
    groups, inputs = attrs.feature_group_count * attrs.batch_group_count, rhs.shape[attrs.rhs[1]]

    # Images become [group, batch, spatial..., input] and kernels [spatial..., group, input, output].
    images = lhs.transpose(attrs.lhs[0], *attrs.lhs[2:], attrs.lhs[1])
    unit = at.WindowAxis(1)
    images = pad_array(images, np.zeros((), lhs.dtype), window_padding([unit, *attrs.window, unit]))
    if attrs.batch_group_count > 1:
        images = images.reshape(groups, batch, *images.shape[1:])
    else:
        images = np.moveaxis(images.reshape(*images.shape[:-1], groups, inputs), -2, 0)
    kernels = rhs.transpose(*attrs.rhs[2:], *attrs.rhs[:2])
    kernels = np.flip(kernels, tuple(k for k, axis in enumerate(attrs.window) if axis.rhs_reversal))
    kernels = kernels.reshape(*kernels.shape[:-2], groups, -1, inputs).swapaxes(-1, -2)

    total = np.zeros((groups, batch * math.prod(counts), outputs // groups), lhs.dtype)
    for position, tap in window_taps(attrs.window, tuple(counts)):
        total += images[:, :, *tap].reshape(groups, -1, inputs) @ kernels[position]
    by_role = np.moveaxis(total.swapaxes(0, 1).reshape(batch, *counts, outputs), -1, 1)
    return convert(by_role.transpose(np.argsort(attrs.out)), shape.dtype)


DOT = OpDef("dot", 2, _infer_dot, _dot, at.Dot)
RAGGED_DOT = OpDef("ragged-dot", 3, _infer_ragged_dot, _ragged_dot, at.RaggedDot)
CONVOLUTION = OpDef("convolution", 2, _infer_convolution, _convolution, at.Convolution)
