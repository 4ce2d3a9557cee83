"""Marks the loops whose trips are independent, and spares any loop the filling of what it overwrites."""

import numpy as np

from fusel.analysis.trip_count import has_independent_trips
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.hlo.ops.custom_calls import is_blank
from fusel.passes.inline import inline
from fusel.passes.parallel.building import MOST_TRIPS, Values, blank, independent_loop, number
from fusel.passes.parallel.slots import Trips
from fusel.passes.rewrite import rule


@rule(ops.WHILE)
def free_trips(b: Builder, loop: Instruction) -> Instruction | None:
    """while { ys[i] = f(xs, i) } -> the same with one plain counter, noted as independent"""
    if has_independent_trips(loop):
        return None
    trips = Trips(loop)
    initial = list(loop.operands[0].operands)
    stale = [k for k in trips.changing if not is_blank(initial[k]) and trips.is_overwritten(k)]
    for k in stale:
        initial[k] = blank(b, initial[k].array)
    if not 1 < trips.count <= MOST_TRIPS or not (slots := trips.independent_slots()):
        return b.computation.add(loop.clone([b.pack(initial)])) if stale else None
    kept = [k for k in range(len(initial)) if k not in slots]

    def trip(inner: Builder, counter: Instruction, inputs: Values, outputs: Values) -> Values:
        state = dict(zip([*kept, *slots], [*inputs, *outputs], strict=True))
        for k, step in trips.steps.items():
            first = initial[k].clone(()) if initial[k].op is ops.CONSTANT else state[k]
            state[k] = advanced(inner, inner.computation.add(first), step, counter)
        following = inline(inner, trips.body, [inner.pack([state[k] for k in sorted(state)])])
        return [following.operands[k] for k in slots]

    outputs = independent_loop(
        b, loop.name, trips.count, [initial[k] for k in kept], [initial[k] for k in slots], trip
    )
    return last_state(b, trips, dict(zip(slots, outputs, strict=True)))


def last_state(b: Builder, trips: Trips, outputs: dict[int, Instruction]) -> Instruction:
    initial = trips.loop.operands[0].operands
    counters = {k: advanced(b, initial[k], step, number(b, trips.count)) for k, step in trips.steps.items()}
    return b.pack([(outputs | counters).get(k, first) for k, first in enumerate(initial)])


def advanced(b: Builder, first: Instruction, step: int, trips: Instruction) -> Instruction:
    """A counter after some trips, or after each of many numbers of them. It wraps around as it would have."""
    dtype = first.array.dtype
    travel = b.convert(trips, dtype)
    if step != 1:
        factor = b.constant(np.array(step % 2**64, np.uint64).astype(dtype.numpy))
        travel = b.emit(ops.MULTIPLY, travel, b.broadcast(factor, travel.array.dims))
    return b.emit(ops.ADD, b.broadcast(first, travel.array.dims), travel)
