"""What generated code and the runtime agree on.

The entry is `int run(context, inputs, outputs, scratch)`. `inputs` and `outputs` are arrays of pointers; a
program's large constants follow its arguments in `inputs`. Scratch is aligned to `ALIGNMENT` and holds the
arena, then one local space for each thread.

A kernel is `void kernel(context, buffers, task, local)`: it does one of its independent tasks on an array of
buffer pointers, using the local space of the thread that runs it.

The entry sets the standard floating-point mode for the run. A long kernel leaves its results unfinished once
the run is cancelled, so no other kernel may follow it then.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

from fusel.native.types import POINTER, S64, Type

if TYPE_CHECKING:
    from fusel.native.builder import Builder
    from fusel.native.value import Value

ALIGNMENT = 64
ENTRY_NAME = "run"
ENTRY_PARAMETERS = (POINTER, POINTER, POINTER, POINTER)
KERNEL_PARAMETERS = (POINTER, POINTER, S64, POINTER)


class Context(IntEnum):
    """The 8-byte fields of a call's context."""

    # void parallel_for(context, kernel, buffers, tasks, local, local_stride) runs every task and returns when
    # all are done. Thread n uses `local + n * local_stride`, and the caller is thread 0.
    PARALLEL_FOR = 0
    POOL = 1  # Private to `parallel_for`, and 0 at first. A task may call that again, with its context.
    THREADS = 2  # How many local spaces the scratch has.
    CANCEL = 3  # Points to an int32 that long work polls; any but 0 makes the run return `CANCELLED`.
    ERROR = 4  # Private to the hooks, which leave the cause of a failure here.
    LAPACK = 5  # Points to the addresses of the program's LAPACK routines, in the order it lists them.
    HOST_CALL = 6  # int32 host_call(context, number, buffers); a status but 0 unwinds the run.
    # void on_large_stack(kernel, context, buffers, task, local) runs one task on a stack that suits LAPACK.
    LARGE_STACK = 7


class Status(IntEnum):
    OK = 0
    CANCELLED = 1
    HOST_CALL_FAILED = 2


def read_context(f: Builder, context: Value, field: Context, type: Type = POINTER) -> Value:
    return f.load(type, f.address(context, 8 * field))
