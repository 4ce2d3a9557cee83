"""The call of a computation that several equal layers share. It exists only among the compiler's passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.definition import OpDef


@dataclass(eq=False)
class Layer:
    """What sets one of the layers apart, beside its operands."""

    labels: dict[Any, Any]  # Its own name or metadata, for each of the first layer's.
    # The number of its own weight, for each number below 0 in the shared computation.
    weights: dict[int, int] = field(default_factory=dict)


LAYER: OpDef = OpDef("layer", None, ops.CALL.infer, ops.CALL.evaluate, Layer, ops.CALL.calls)


def layer_calls(computation: Computation) -> dict[Computation, list[Instruction[Layer]]]:
    """By the computation that they share."""
    calls: dict[Computation, list[Instruction]] = {}
    for x in computation.instructions:
        if x.op is LAYER:
            calls.setdefault(x.called[0], []).append(x)
    return calls


def common_values(calls: Sequence[Instruction[Layer]]) -> set[Instruction]:
    """Those of the shared computation that are the same in all of these layers."""
    common: set[Instruction] = set()
    for x in calls[0].called[0].post_order() if calls else ():
        if x.op is ops.PARAMETER:
            is_common = len({call.operands[x.attrs.number] for call in calls}) == 1
        elif x.op is ops.WEIGHT:
            is_common = len({call.attrs.weights.get(x.attrs.weight) for call in calls}) == 1
        else:
            is_common = common.issuperset(x.operands)
        common.update([x] if is_common else [])
    return common
