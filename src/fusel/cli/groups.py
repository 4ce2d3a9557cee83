"""What `fusel run` needs for a program on several devices: their arguments, and the ranks of an MPI job."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice

from fusel.cli import arrays
from fusel.distributed.plan import GroupPlan
from fusel.distributed.running.job import current_job
from fusel.errors import ArgumentError, FuselError
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import Value

_DEVICE_KEY = re.compile(r"device([0-9]{1,9})_(.+)")


def bind_inputs(plan: GroupPlan, inputs: list[arrays.Named] | None) -> list[list[Value]]:
    """The arguments of each device that reports; random ones without `inputs`."""
    signatures = [plan.module(device).entry.parameters for device in plan.reporting_devices]
    if inputs is None:
        values = iter(arrays.random_arguments([x for parameters in signatures for x in parameters]))
        return [list(islice(values, len(parameters))) for parameters in signatures]
    arguments = []
    for device, (parameters, given) in enumerate(zip(signatures, _deal(signatures, inputs), strict=True)):
        try:
            arguments.append(arrays.bind_inputs(parameters, given))
        except ArgumentError as error:
            raise ArgumentError(f"device {device}: {error}") if len(signatures) > 1 else error from None
    return arguments


def _deal(
    signatures: Sequence[Sequence[Instruction]], inputs: list[arrays.Named]
) -> list[list[arrays.Named]]:
    """By keys such as `device0_x`; or in order; or, if they are just enough for one, the same to all."""
    keys = [found for key, _ in inputs if (found := _DEVICE_KEY.fullmatch(key))]
    if len(signatures) == 1 and not keys:
        return [inputs]
    if len(keys) == len(inputs):
        dealt: list[list[arrays.Named]] = [[] for _ in signatures]
        for key, (_, array) in zip(keys, inputs, strict=True):
            if int(key[1]) >= len(dealt):
                raise ArgumentError(f"--input has the key {key[0]}, but the last device is {len(dealt) - 1}")
            dealt[int(key[1])].append((key[2], array))
        return list(map(arrays.in_numbered_order, dealt))
    counts = [
        sum(leaf.dtype is not DType.TOKEN for x in parameters for leaf in x.shape.leaves)
        for parameters in signatures
    ]
    if sum(counts) == len(inputs):
        remaining = iter(inputs)
        return [list(islice(remaining, count)) for count in counts]
    if set(counts) == {len(inputs)}:
        return [inputs] * len(counts)
    raise ArgumentError(
        f"the devices take {' + '.join(map(str, counts))} arrays, but --input gives {len(inputs)}"
    )


class Ranks:
    """The processes that run this command: one, or those of an MPI job, of which the first reports."""

    def __init__(self, mpi: bool) -> None:
        self._job = current_job() if mpi else None
        self.is_first = self._job is None or self._job.rank == 0

    def in_step(self) -> AbstractContextManager[None]:
        return self._job.in_step() if self._job else nullcontext()

    @contextmanager
    def reporting_once(self) -> Iterator[None]:
        """An error that every rank knows of is for the first to print."""
        try:
            yield
        except FuselError as error:
            if self._job and not self.is_first and not self._job.is_abandoned:
                sys.exit(2 if isinstance(error, ArgumentError) else 1)
            raise
