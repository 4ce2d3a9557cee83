"""Tells the `reduce-window` that is a running total along one axis."""

import numpy as np

from fusel.hlo import ops
from fusel.hlo.attributes import Window, WindowAxis
from fusel.hlo.module import Instruction


def is_prefix_scan(instruction: Instruction) -> bool:
    return (
        instruction.op is ops.REDUCE_WINDOW
        and scanned_axis(instruction) is not None
        and _initial_value_may_repeat(instruction)
    )


def scanned_axis(instruction: Instruction[Window]) -> tuple[int, bool] | None:
    """The axis that is scanned, and whether from its end."""
    match [(axis, w) for axis, w in enumerate(instruction.attrs.window) if w != WindowAxis(1)]:
        case [(axis, window)]:
            length = instruction.operands[0].array.dims[axis]
            if window == WindowAxis(length, pad_low=length - 1):
                return axis, False
            if window == WindowAxis(length, pad_high=length - 1):
                return axis, True
    return None


def _initial_value_may_repeat(instruction: Instruction[Window]) -> bool:
    """Padding holds the initial value, so a window has it many times, where a scan has it once."""
    reducer = instruction.called[0]
    if simple_operation(instruction) in (ops.MAXIMUM, ops.MINIMUM, ops.AND, ops.OR):
        return True
    initials = instruction.operands[len(instruction.operands) // 2 :]
    if any(initial.op is not ops.CONSTANT for initial in initials):
        return False
    from fusel.hlo.interpreter import Interpreter

    once = [initial.attrs.value for initial in initials]
    with np.errstate(all="ignore"):
        twice = Interpreter().map(reducer, once * 2)
    return all(x.tobytes() == y.tobytes() for x, y in zip(once, twice, strict=True))


def simple_operation(instruction: Instruction[Window]) -> object:
    """The opcode of a reducer that applies just one to its two parameters."""
    reducer = instruction.called[0]
    return reducer.root.op if set(reducer.root.operands) == set(reducer.parameters) else None
