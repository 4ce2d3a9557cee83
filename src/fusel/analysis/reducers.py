"""Facts about the scalar computation of a reduction or a scan, which decide how its terms may be grouped."""

from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, post_order

_PICKED_OPERANDS = {ops.SELECT: slice(1, None), ops.MAXIMUM: slice(None), ops.MINIMUM: slice(None)}


def multiplies_floats(reducer: Computation) -> bool:
    """Such terms are taken in order: some of them may overflow together although every prefix fits."""
    return any(x.op is ops.MULTIPLY and x.array.dtype.is_float for x in reducer.instructions)


def only_picks(reducer: Computation) -> bool:
    """Whether each result is one of its own two parameters, so that repeating a term changes nothing."""
    roots = reducer.root.operands if reducer.root.op is ops.TUPLE else (reducer.root,)

    def choices(x: Instruction) -> list[Instruction]:
        is_conversion = x.op is ops.CONVERT and _rounds_back(x)
        return list(x.operands[slice(None) if is_conversion else _PICKED_OPERANDS.get(x.op, slice(0))])

    return all(
        {x for x in post_order([root], choices) if not choices(x)} <= set(reducer.parameters[n :: len(roots)])
        for n, root in enumerate(roots)
    )


def _rounds_back(conversion: Instruction) -> bool:
    """A narrow type is computed in a wide one, and converted there and back."""
    return conversion.array.dtype.is_narrow or conversion.operands[0].array.dtype.is_narrow
