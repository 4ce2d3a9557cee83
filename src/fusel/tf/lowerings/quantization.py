"""The fake quantisation that quantisation-aware training leaves in a model, and its gradients."""

from fusel.hlo import ops
from fusel.hlo.build.formula import where
from fusel.hlo.build.operand import Operand, require
from fusel.hlo.dtype import DType
from fusel.hlo.ops.checks import other_axes
from fusel.tf.lowerings.definition import Lowering
from fusel.tf.lowerings.site import Site


def _grid(s: Site, x: Operand, low: Operand, high: Operand) -> tuple[Operand, Operand, Operand]:
    """The range, moved so that zero is one of its levels, and the step between levels."""
    bits = s.attr("num_bits", int)
    require(2 <= bits <= 16, "num_bits must be from 2 to 16")
    first, last = int(s.flag("narrow_range")), (1 << bits) - 1
    step = (high.of_dims(low.dims) - low.of_dims(x.dims[-1:] if low.rank else ())) / (last - first)
    zero = (first - low / step).clip(first, last).apply(ops.ROUND_NEAREST_AFZ)
    return (first - zero) * step, (last - zero) * step, step


def _quantize(s: Site, x: Operand, low: Operand, high: Operand) -> Operand:
    least, most, step = _grid(s, x, low, high)
    levels = ((x.clip(least, most) - least) * (1 / step) + 0.5).floor()
    return where(low.equals(0) & high.equals(0), 0, levels * step + least)


def _gradients(s: Site, dy: Operand, x: Operand, low: Operand, high: Operand) -> list[Operand]:
    """What is clipped goes to the bound. The grid of an empty range at zero is NaN, which clips nothing."""
    least, most, _ = _grid(s, x.of_dims(dy.dims), low, high)
    below, above = x < least, x > most
    axes = other_axes(x.rank, (x.rank - 1,) if low.rank else ())
    return [where(below | above, 0, dy), where(below, dy, 0).sum(axes), where(above, dy, 0).sum(axes)]


def _fixed_range(s: Site) -> list[Operand]:
    require(s.attr("min", float) < s.attr("max", float), "min must be less than max")
    return [s.array(s.attr(name, float), DType.F32) for name in ("min", "max")]


_DEFAULTS = {"max": 6.0, "min": -6.0, "narrow_range": False, "num_bits": 8}
_QUANTIZE = Lowering(_quantize, defaults=_DEFAULTS)
_GRADIENTS = Lowering(
    _gradients, (), _DEFAULTS, ("backprops_wrt_input", "backprop_wrt_min", "backprop_wrt_max")
)

LOWERINGS = {
    "FakeQuantWithMinMaxArgs": Lowering(lambda s, x: _quantize(s, x, *_fixed_range(s)), defaults=_DEFAULTS),
    "FakeQuantWithMinMaxArgsGradient": Lowering(
        lambda s, dy, x: _gradients(s, dy, x, *_fixed_range(s))[0], defaults=_DEFAULTS
    ),
    "FakeQuantWithMinMaxVars": _QUANTIZE,
    "FakeQuantWithMinMaxVarsGradient": _GRADIENTS,
    "FakeQuantWithMinMaxVarsPerChannel": _QUANTIZE,
    "FakeQuantWithMinMaxVarsPerChannelGradient": _GRADIENTS,
}
