"""Turns a product of narrow factors into one of 32-bit words, which a dot instruction multiplies.

A word holds the factor's elements at neighbouring points of one summed axis. To every schedule it is then an
ordinary product, with fewer terms.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.index.expr import ZERO, Variable
from fusel.loops import ir
from fusel.loops.machine import Machine
from fusel.loops.transform import substitute


def in_words(stage: ir.Stage, machine: Machine) -> ir.Stage:
    """Any other stage is returned as it is."""
    reduction = stage.reduction
    if not reduction or not stage.is_product or reduction.terms[0].dtype is reduction.initial[0].dtype:
        return stage
    instruction = machine.dot_instruction(*(term.dtype for term in reduction.terms))
    assert instruction, "narrow products have been fitted to the machine"
    group = instruction.group
    loads = [node for node in ir.operands_first(reduction.terms) if isinstance(node, ir.Load)]
    axes = [axis for axis in reversed(stage.reduced) if axis.extent % group == 0]
    if axes:
        axis = max(axes, key=lambda axis: sum(load.stride(axis) == 1 for load in loads))
        words = Variable(axis.extent // group)
        parts = [substitute(stage, {axis: words.expr * group + n}, {axis: [words]}) for n in range(group)]
        terms = [_word([part.reduction.terms[side] for part in parts if part.reduction]) for side in (0, 1)]
        stage = replace(parts[0], reduced=tuple(a for a in parts[0].reduced if a.extent > 1) or (words,))
    else:  # A reshape has cut the axis of whole words in two. The rest of each word is then zero.
        terms = [ir.Word([term]) for term in reduction.terms]
    if reduction.terms[0].dtype.text != instruction.factors[0]:
        terms.reverse()
    return replace(stage, reduction=replace(reduction, terms=tuple(terms), instruction=instruction))


def _word(parts: Sequence[ir.Node], flips: int = 0) -> ir.Node:
    """Elements that lie side by side in memory are loaded as one, even under a change of sign."""
    first, bits = parts[0], 32 // len(parts)
    if all(isinstance(part, ir.Apply) for part in parts) and isinstance(first, ir.Apply):
        op, last = first.instruction.op, first.operands[-1]
        is_same = all(isinstance(p, ir.Apply) and p.instruction is first.instruction for p in parts)
        if is_same and op is ops.BITCAST_CONVERT:
            return _word([part.operands[0] for part in parts], flips)
        if op is ops.XOR and isinstance(last, ir.Constant) and all(p.operands[-1] is last for p in parts):
            mask = sum(int(last.element) % (1 << bits) << shift for shift in range(0, 32, bits))
            return (
                _word([part.operands[0] for part in parts], flips ^ mask)
                if is_same
                else ir.Word(parts, flips)
            )
    if (
        isinstance(first, ir.Load)
        and first.expr % len(parts) == ZERO
        and all(
            isinstance(part, ir.Load)
            and part.buffer is first.buffer
            and part.operands == first.operands
            and part.expr == first.expr + number
            for number, part in enumerate(parts)
        )
    ):
        whole = ir.Load(first.buffer, first.expr // len(parts), first.operands, DType.U32)
        return ir.Word([whole], flips) if flips else whole
    return ir.Word(parts, flips)
