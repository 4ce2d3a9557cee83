"""Biases, batch normalisation and local response normalisation, with their gradients."""

import math
import operator

from fusel.hlo.attributes import WindowAxis
from fusel.hlo.build.operand import Operand, require
from fusel.hlo.ops.checks import FLOATS, other_axes
from fusel.tf.lowerings.definition import Lowering
from fusel.tf.lowerings.site import Site
from fusel.tf.lowerings.windows import FORMATS, Format


def _bias_axis(s: Site, x: Operand) -> int:
    is_first = s.choice("data_format", *FORMATS[4], *FORMATS[5]).startswith("NC")
    x.of_rank(2, math.inf)
    return 1 if is_first else x.rank - 1


def _per_channel(values: Operand, x: Operand, axis: int) -> Operand:
    return values.of_dims([x.dims[axis]]).spread(x.dims, [axis])


def _batch_norm(
    s: Site, x: Operand, scale: Operand, offset: Operand, mean: Operand, variance: Operand
) -> list[Operand]:
    """The result, the running statistics, and the statistics that the gradient needs."""
    axis = Format.of(s, x.of_types(FLOATS).of_rank(4, 5).rank).channels
    wide, others = x.to(scale.of_types(FLOATS).dtype), other_axes(x.rank, (axis,))
    running = used = [mean, variance]
    if s.flag("is_training"):
        count = math.prod(x.dims[other] for other in others)
        batch_mean = wide.sum(others) / count
        centred = wide - _per_channel(batch_mean, x, axis)
        used = [batch_mean, (centred * centred).sum(others) / count]
        running = [batch_mean, used[1] * (count / max(count - 1, 1))]
        weight = s.attr("exponential_avg_factor", float)
        if weight != 1:
            running = [
                (1 - weight) * old.of_dims(new.dims) + weight * new
                for old, new in zip((mean, variance), running, strict=True)
            ]
    factor = (used[1] + s.attr("epsilon", float)).rsqrt() * scale.of_dims(used[1].dims)
    y = (wide - _per_channel(used[0], x, axis)) * _per_channel(factor, x, axis) + _per_channel(
        offset, x, axis
    )
    return [y.to(x.dtype), *running, *used]


def _batch_norm_gradient(
    s: Site, dy: Operand, x: Operand, scale: Operand, mean: Operand, variance: Operand
) -> list[Operand]:
    axis = Format.of(s, x.of_types(FLOATS).of_rank(4, 5).rank).channels
    dy, others = dy.of_dims(x.dims).to(scale.of_types(FLOATS).dtype), other_axes(x.rank, (axis,))
    centred = x.to(scale.dtype) - _per_channel(mean, x, axis)
    inverse = (variance.of_dims(mean.dims) + s.attr("epsilon", float)).rsqrt()
    offset_gradient, scale_gradient = dy.sum(others), (dy * centred).sum(others) * inverse
    if s.flag("is_training"):
        count = math.prod(x.dims[other] for other in others)
        dy = dy - _per_channel(offset_gradient / count, x, axis)
        dy = dy - centred * _per_channel(scale_gradient * inverse / count, x, axis)
    dx = dy * _per_channel(scale.of_dims(mean.dims) * inverse, x, axis)
    unused = s.zeros(scale.dtype, (0,))
    return [dx.to(x.dtype), scale_gradient, offset_gradient, unused, unused]


def _channel_sums(s: Site, x: Operand) -> Operand:
    radius = s.attr("depth_radius", int)
    require(radius >= 0, "depth_radius must not be negative")
    radius = min(radius, x.of_rank(4).dims[3])
    return x.reduce_window(
        operator.add, 0, [*[WindowAxis(1)] * 3, WindowAxis(2 * radius + 1, 1, radius, radius)]
    )


def _local_norm(s: Site, x: Operand) -> Operand:
    return s.attr("bias", float) + s.attr("alpha", float) * _channel_sums(s, x * x)


def _local_response(s: Site, x: Operand) -> Operand:
    wide = x.of_types(FLOATS).widened()
    return (wide * _local_norm(s, wide) ** -s.attr("beta", float)).to(x.dtype)


def _local_response_gradient(s: Site, gradient: Operand, image: Operand, output: Operand) -> Operand:
    dy, x, y = (z.of_types(FLOATS).of_dims(image.dims).widened() for z in (gradient, image, output))
    norm, beta = _local_norm(s, x), s.attr("beta", float)
    through_norms = 2 * s.attr("alpha", float) * beta * x * _channel_sums(s, dy * y / norm)
    return (dy * norm**-beta - through_norms).to(image.dtype)


_NHWC = {"data_format": b"NHWC"}
_BATCH_NORM = {**_NHWC, "epsilon": 1e-4, "exponential_avg_factor": 1.0, "is_training": True}
_STATISTICS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")
_GRADIENTS = ("x_backprop", "scale_backprop", "offset_backprop")
_LOCAL_RESPONSE = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5}

LOWERINGS = {
    **dict.fromkeys(
        ("BiasAdd", "BiasAddV1"),
        Lowering(lambda s, x, bias: x + _per_channel(bias, x, _bias_axis(s, x)), (), _NHWC),
    ),
    "BiasAddGrad": Lowering(lambda s, dy: dy.sum(other_axes(dy.rank, (_bias_axis(s, dy),))), (), _NHWC),
    **dict.fromkeys(
        ("FusedBatchNorm", "FusedBatchNormV2"), Lowering(_batch_norm, (), _BATCH_NORM, _STATISTICS)
    ),
    "FusedBatchNormV3": Lowering(
        lambda s, x, scale, offset, mean, variance: [
            *_batch_norm(s, x, scale, offset, mean, variance),
            scale.like(0),
        ],
        defaults=_BATCH_NORM,
        outputs=(*_STATISTICS, "reserve_space_3"),
    ),
    **dict.fromkeys(
        ("FusedBatchNormGrad", "FusedBatchNormGradV2"),
        Lowering(_batch_norm_gradient, (), _BATCH_NORM, (*_GRADIENTS, "reserve_space_3", "reserve_space_4")),
    ),
    "FusedBatchNormGradV3": Lowering(
        lambda s, dy, x, scale, mean, variance, _: _batch_norm_gradient(s, dy, x, scale, mean, variance),
        defaults=_BATCH_NORM,
        outputs=(*_GRADIENTS, "reserve_space_4", "reserve_space_5"),
    ),
    "LRN": Lowering(_local_response, defaults=_LOCAL_RESPONSE),
    "LRNGrad": Lowering(_local_response_gradient, defaults=_LOCAL_RESPONSE),
}
