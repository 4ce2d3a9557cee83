"""Groups straight runs of kernels and copies into batches: what one task queues and one graph replays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from fusel.backends.cuda.running.image import Gemm, GpuImage
from fusel.runtime.schedule import Step, schedule_thunks
from fusel.runtime.thunks import ConditionalThunk, CopyThunk, KernelThunk, SequentialThunk, Thunk, WhileThunk

_MOST_STREAMS = 4  # Each needs a workspace for cuBLAS.


@dataclass(eq=False)
class Batch(Thunk):
    """Thunks on their assigned streams, run `repeats` times over."""

    steps: Sequence[Step]
    repeats: int = 1

    @property
    def stream_count(self) -> int:
        return 1 + max(step.stream for step in self.steps)


def form_batches(sequence: SequentialThunk, image: GpuImage) -> SequentialThunk:
    """The same tree, to be stepped on one stream. A counted loop around one batch becomes its repeats."""
    thunks: list[Thunk] = []
    for is_straight, group in groupby(sequence.thunks, lambda x: isinstance(x, KernelThunk | CopyThunk)):
        run = list(group)
        thunks += [_batch_of(run, image)] if is_straight else [_within(thunk, image) for thunk in run]
    return replace(sequence, thunks=tuple(thunks))


def _batch_of(thunks: Sequence[Thunk], image: GpuImage) -> Batch:
    twins: dict[Thunk, Thunk] = {}
    for thunk in thunks:
        twin = twins[thunk] = replace(thunk, after=tuple(twins[x] for x in thunk.after if x in twins))
        if isinstance(twin, KernelThunk):
            twin.is_matrix_product |= isinstance(image.kernels[twin.kernel], Gemm)
    return Batch(schedule_thunks(list(twins.values()), _MOST_STREAMS))


def _within(thunk: Thunk, image: GpuImage) -> Thunk:
    if isinstance(thunk, ConditionalThunk):
        return replace(thunk, branches=tuple(form_batches(branch, image) for branch in thunk.branches))
    if not isinstance(thunk, WhileThunk):
        return thunk
    body = form_batches(thunk.body, image)
    match body.thunks:
        case [Batch() as batch] if thunk.trip_count is not None:
            return replace(batch, repeats=batch.repeats * thunk.trip_count)
    return replace(thunk, condition=form_batches(thunk.condition, image), body=body)
