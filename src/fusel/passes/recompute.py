"""Computes huge, cheap arrays again instead of keeping them, such as the scores of long attention.

A kernel holds such an array a few rows at a time, if all that reads it runs along the same rows and can run
at once. Readers that want columns instead, or that have to wait for later work as a gradient does, get a
copy of its computation. What is summed from it is small, and is kept.
"""

from collections.abc import Hashable
from dataclasses import replace
from math import prod

from fusel.hlo import ops
from fusel.hlo.build.products import factors_of, term_count
from fusel.hlo.module import Computation, Instruction, Module, post_order, remove_if_dead
from fusel.loops.machine import Machine
from fusel.passes.fusion.outline import fusible_computations

_LEAST_GROWTH = 8  # Of a product over its factors, in elements.
_MOST_TERMS = 256  # With more, computing an element again takes far longer than keeping it in memory.
_MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.IOTA)
Axis = tuple[Instruction, int]


def recompute_huge_values(module: Module, machine: Machine) -> bool:
    least = machine.cache_bytes[-1] // 4  # Elements of f32.
    changes = [
        _separate_readers(computation, least)
        for computation in fusible_computations(module)
        if any(_is_outer_product(x, least) for x in computation.instructions)
    ]
    return any(changes)


def _is_outer_product(x: Instruction, least: int) -> bool:
    if x.op is not ops.DOT or x.array.element_count <= least or term_count(x) > _MOST_TERMS:
        return False
    return x.array.element_count >= _LEAST_GROWTH * max(each.array.element_count for each in x.operands)


def _separate_readers(computation: Computation, least: int) -> bool:
    order = computation.post_order()
    huge = _huge_values(order, computation.root, least)
    axes, waits = _Axes(huge), dict[Instruction, int]()
    teams: dict[Hashable, list[Instruction]] = {}
    for x in order:
        waits[x] = max((waits[operand] for operand in x.operands), default=0)
        if x not in huge and (read := [operand for operand in x.operands if operand in huge]):
            teams.setdefault((waits[x], axes.summed_by(x, read[0])), []).append(x)
            waits[x] += x.op is ops.DOT  # A row's maximum or total, though, may come back within a kernel.
    taken: set[Instruction] = set()
    copied = False
    for readers in teams.values():
        copies: dict[Instruction, Instruction] = {}
        needed = [operand for reader in readers for operand in reader.operands if operand in huge]
        for x in post_order(needed, lambda x: [operand for operand in x.operands if operand in huge]):
            if x.op is ops.DOT and x in taken:
                x.attrs = replace(x.attrs, in_order=True)
            if x in taken or not copies.keys().isdisjoint(x.operands):
                copies[x] = computation.add(x.clone([copies.get(each, each) for each in x.operands]))
            taken.add(x)
        for reader in readers:
            reader.set_operands([copies.get(operand, operand) for operand in reader.operands])
        copied |= bool(copies)
    for x in reversed(huge):
        if x in computation.instructions:
            remove_if_dead(computation, x)
    return copied


def _huge_values(order: list[Instruction], root: Instruction, least: int) -> dict[Instruction, None]:
    """Those that come from a cheap product, and end in nothing but sums."""
    found: dict[Instruction, None] = {}
    for x in order:
        is_made = (x.op.is_elementwise or x.op in _MOVES) and not found.keys().isdisjoint(x.operands)
        if _is_outer_product(x, least) or is_made:
            found[x] = None
    # A mask or a random pattern that is large too is made from positions, and belongs with them.
    for x in reversed(order):
        is_pattern = (x.op.is_elementwise or x.op in _MOVES) and x.array.element_count > least
        if is_pattern and x.users and all(user in found and user.op is not ops.DOT for user in x.users):
            found[x] = None
    whole = [
        x
        for x in found
        if x is root
        or x.control_predecessors
        or x.control_successors
        or any(user not in found and user.op not in (ops.DOT, ops.REDUCE) for user in x.users)
    ]
    needed_anyway = set(post_order(whole, lambda x: [user for user in x.users if user in found]))
    return {x: None for x in order if x in found and x not in needed_anyway}


class _Axes:
    """Which axes of the huge values are one and the same."""

    def __init__(self, huge: dict[Instruction, None]) -> None:
        self._same_as: dict[Axis, Axis] = {}
        for x in huge:
            for operand in (each for each in x.operands if each in huge and x.op is not ops.DOT):
                for own, theirs in _matching_axes(x, operand):
                    if (first := self._find((x, own))) != (second := self._find((operand, theirs))):
                        self._same_as[first] = second

    def _find(self, axis: Axis) -> Axis:
        found = axis
        while found in self._same_as:
            found = self._same_as[found]
        self._same_as |= {} if found == axis else {axis: found}
        return found

    def summed_by(self, reader: Instruction, x: Instruction) -> frozenset[Axis]:
        """No axis, for a reader that makes a whole array of it."""
        if reader.op is ops.DOT:
            summed = factors_of(reader)[reader.operands.index(x)].summed
        else:
            summed = reader.attrs.dimensions if reader.op is ops.REDUCE else ()
        return frozenset(self._find((x, axis)) for axis in summed if x.array.dims[axis] > 1)


def _matching_axes(x: Instruction, operand: Instruction) -> list[tuple[int, int]]:
    if x.op is ops.TRANSPOSE:
        return list(enumerate(x.attrs.dimensions))
    if x.op is ops.BROADCAST:
        return [(own, theirs) for theirs, own in enumerate(x.attrs.dimensions)]
    own, theirs = (
        {(prod(dims[:axis]), size): axis for axis, size in enumerate(dims)}
        for dims in (x.array.dims, operand.array.dims)
    )
    return [(own[place], theirs[place]) for place in own if place in theirs]
