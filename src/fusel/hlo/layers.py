"""The call of a computation that several equal layers share. It exists only among the compiler's passes."""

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
