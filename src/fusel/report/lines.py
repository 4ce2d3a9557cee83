"""Shares the time of kernels among the lines that they come from, by what each instruction should cost."""

import math
from collections.abc import Iterator

from fusel.hlo import ops
from fusel.hlo.module import Instruction, Place
from fusel.hlo.shape import Shape
from fusel.loops.elementwise import computation_cost, elementwise_cost
from fusel.report.recording import Recording
from fusel.runtime.profile import Entry

ESTIMATE = "These are estimates: a kernel's time is shared among its lines by their modelled costs."

_FREE = (ops.CONSTANT, ops.WEIGHT, ops.BROADCAST, ops.RESHAPE, ops.BITCAST, ops.GET_TUPLE_ELEMENT, ops.SLICE)
_INDIRECT_COST = 4


def line_shares(recording: Recording, kernel: str) -> dict[Place, float]:
    """They add up to 1, unless the kernel has no line at all."""
    costs: dict[Place, float] = {}
    for member in recording.members(kernel):
        if member.metadata and (place := member.metadata.place):
            costs[place] = costs.get(place, 0) + _cost(member)
    total = sum(costs.values())
    return {place: cost / total for place, cost in costs.items()}


def line_times(
    recording: Recording, entry: Entry, around: Place | None = None
) -> Iterator[tuple[Place | None, float]]:
    """The nanoseconds under an entry of a profile. What has no line goes to that of the loop around it."""
    place = (entry.metadata and entry.metadata.place) or around
    for child in entry.children:
        yield from line_times(recording, child, place)
    if not entry.children:
        shares = line_shares(recording, entry.name) if entry.kind == "kernel" else {}
        yield from ((each, share * entry.busy_nanoseconds) for each, share in shares.items())
        yield from [] if shares else [(place, entry.busy_nanoseconds)]


def _cost(x: Instruction) -> float:
    """In operations on one element. It is never 0, so that a kernel which only moves data has lines too."""
    count = sum(leaf.element_count for leaf in x.shape.leaves)
    first = (
        x.operands[0].shape
        if x.operands and isinstance(x.operands[0].shape, Shape)
        else Shape(x.shape.leaves[0].dtype)
    )
    if x.op in _FREE:
        return 1e-3
    if x.op is ops.DOT:
        return 1 + count * math.prod(first.dims[axis] for axis in x.attrs.lhs_contracting_dims)
    if x.op is ops.CONVOLUTION:
        kernel = x.operands[1].array
        return 1 + count * kernel.element_count / max(1, kernel.dims[x.attrs.rhs[0]])
    if x.op is ops.REDUCE:
        return 1 + first.element_count * computation_cost(x.called[0])
    if x.op is ops.REDUCE_WINDOW:
        return 1 + count * math.prod(axis.size for axis in x.attrs.window) * computation_cost(x.called[0])
    if x.op is ops.DYNAMIC_UPDATE_SLICE:
        return 1 + x.operands[1].array.element_count
    if x.op in (ops.GATHER, ops.SCATTER):
        return 1 + _INDIRECT_COST * (count if x.op is ops.GATHER else x.operands[-1].array.element_count)
    return 1 + count * (elementwise_cost(x) if x.op.is_elementwise else 1)
