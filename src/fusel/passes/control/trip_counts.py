"""Keeps the trip counts of loops, which can no longer be worked out once their counters are fused."""

from fusel.analysis.trip_count import has_independent_trips, note_loop, trip_count
from fusel.hlo import ops
from fusel.hlo.module import Module
from fusel.passes.fusion.outline import fusible_computations


def note_trip_counts(module: Module) -> bool:
    loops = [
        x
        for computation in fusible_computations(module)
        for x in computation.instructions
        if x.op is ops.WHILE
    ]
    for loop in loops:
        if not loop.called[0].has_effect and (trips := trip_count(loop)) is not None and trips < 2**62:
            note_loop(loop, trips, has_independent_trips(loop))
    return any(loop.attrs for loop in loops)
