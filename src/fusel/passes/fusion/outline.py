"""Moves a group of instructions into a computation of their own, called by one fusion."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fusel.hlo import ops
from fusel.hlo.attributes import Fusion, Literal, Parameter, TupleIndex
from fusel.hlo.layers import LAYER
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import Shape, TupleShape
from fusel.loops.roots import overwritten_count
from fusel.passes.duplicates import fingerprint

_RUNNING = (ops.WHILE, ops.CONDITIONAL, LAYER)

Reasons = dict[Instruction, list[str]]  # Why each fusion stops where it does.


def fusible_computations(module: Module) -> list[Computation]:
    """The entry and what its loops, conditionals and layers run, but no reducers or fused computations."""
    found = [module.entry]
    for computation in found:
        callers = [x for x in computation.instructions if x.called and x.op in _RUNNING]
        found += dict.fromkeys(callee for x in callers for callee in x.called)
    return found


class Outlined(NamedTuple):
    fusion: Instruction
    results: Sequence[Instruction]
    stand_ins: Sequence[Instruction]  # What takes the place of each result.


class Outliner:
    """Equal groups share one computation, and so are lowered, scheduled and compiled once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Computation] = {}
        self._fingerprint = cache(fingerprint)  # Late passes build equal reducers, and nothing merges them.

    def outline(
        self,
        members: Sequence[Instruction],
        results: Sequence[Instruction],
        attrs: Fusion,
        unread: Sequence[Instruction] = (),
    ) -> Outlined:
        """The fusion of `members`, which are in order.

        Nothing is added to a computation yet, and the members are left where they are. Zeros replace the
        operands that are `unread`, such as the pieces of a concatenation that are sliced away.
        """
        numbers = {member: number for number, member in enumerate([*unread, *members])}
        members = [*map(_zeros_like, unread), *members]
        operands: list[Instruction] = []
        sources = []  # A member's number, or a parameter's complement.
        for member in members:
            count = overwritten_count(member)
            operands += member.operands[:count]  # What is overwritten gets a parameter of its own.
            own = [*range(~(len(operands) - count), ~len(operands), -1)] if count else []
            for operand in member.operands[count:]:
                if operand not in numbers:
                    numbers[operand] = ~len(operands)
                    operands.append(operand)
                own.append(numbers[operand])
            sources.append(tuple(own))
        outputs = tuple([numbers[result] for result in results])
        # Plain tuples are hashed and compared without a call of Python's.
        outside = [(s.dtype, s.dims, s.layout) for x in (*operands, *results) for s in x.shape.leaves]
        inside = [
            (m.op, m.attrs, m.called and self._callees(m), (t := m.shape.leaves[0]).dtype, t.dims)
            for m in members
        ]
        key = (outputs, len(operands), *outside, *sources, *inside)
        computation = self._known.get(key)
        if computation is None:
            computation = self._known[key] = _build(members, sources, operands, outputs)
        main = results[0]
        fusion = Instruction(
            ops.FUSION, computation.root.shape, operands, attrs, [computation], main.name, main.metadata
        )
        if len(results) == 1:
            return Outlined(fusion, results, [fusion])
        elements = [
            Instruction(ops.GET_TUPLE_ELEMENT, result.shape, [fusion], TupleIndex(n), name=result.name)
            for n, result in enumerate(results)
        ]
        return Outlined(fusion, results, elements)

    def _callees(self, x: Instruction) -> Hashable:
        return x.called if x.op is ops.FUSION else tuple(map(self._fingerprint, x.called))


def _zeros_like(x: Instruction) -> Instruction:
    zeros = np.broadcast_to(np.zeros((), x.array.dtype.numpy), x.array.dims)
    return Instruction(ops.CONSTANT, x.shape, attrs=Literal(zeros))


def _build(
    members: Sequence[Instruction],
    sources: Sequence[Sequence[int]],
    operands: Sequence[Instruction],
    outputs: Sequence[int],
) -> Computation:
    computation = Computation("fused")
    parameters = [
        computation.add(Instruction(ops.PARAMETER, operand.shape, attrs=Parameter(number), name="p"))
        for number, operand in enumerate(operands)
    ]
    copies: list[Instruction] = []
    for member, numbers in zip(members, sources, strict=True):
        copies.append(
            computation.add(member.clone([copies[n] if n >= 0 else parameters[~n] for n in numbers]))
        )
    roots = [copies[number] for number in outputs]
    if len(roots) == 1:
        computation.root = roots[0]
    else:
        assert all(isinstance(root.shape, Shape) for root in roots)
        computation.root = computation.add(
            Instruction(ops.TUPLE, TupleShape(tuple(r.shape for r in roots)), roots)
        )
    return computation


def install(
    computation: Computation,
    fusions: Sequence[Outlined],
    absorbed: Sequence[Instruction],
) -> None:
    """Add each fusion with the stand-ins for its results, then drop what was absorbed, given users first."""
    for fusion, _, stand_ins in fusions:
        for instruction in (fusion, *stand_ins):
            computation.add(instruction)
    for fusion, results, stand_ins in fusions:
        for result, stand_in in zip(results, stand_ins, strict=True):
            computation.replace_uses(result, stand_in)
            for predecessor in result.control_predecessors:
                result.drop_control_edge(predecessor)
                fusion.run_after(predecessor)
            for successor in result.control_successors:
                successor.drop_control_edge(result)
                successor.run_after(fusion)
    for instruction in absorbed:
        if not instruction.users and instruction is not computation.root:
            computation.remove(instruction)
    computation.sort()
