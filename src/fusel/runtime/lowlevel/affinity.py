"""Keeps a sleeping worker off the core of the thread that will wake it.

In a virtual machine Linux takes a halted core for a busy one. It then wakes a worker on its waker's core,
where the two take turns for milliseconds.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fusel.native.builder import Builder
from fusel.native.types import S32, S64
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record

_MASK_WORDS = 16  # C's `cpu_set_t`. With more cores than it holds, the calls fail and change nothing.
_MASK_BYTES = _MASK_WORDS * WORD_BYTES


def current_core(f: Builder) -> Value:
    return f.call("sched_getcpu", S32).to(S64)


@contextmanager
def away_from(f: Builder, core: Value) -> Iterator[None]:
    """The calling thread may not run on `core` during the block, unless it has no other."""
    usual, narrowed, found = (Record(f, f.stack(_MASK_BYTES)) for _ in range(3))

    def call(function: str, mask: Record) -> Value:
        return f.call(function, S32, f.constant(S32, 0), f.constant(S64, _MASK_BYTES), mask.base)

    f.fill(usual.base, 0, _MASK_BYTES)
    call("sched_getaffinity", usual)
    f.copy(narrowed.base, usual.base, _MASK_BYTES)
    narrowed.inner((core >> 6) & (_MASK_WORDS - 1))[0] &= ~(f.constant(S64, 1) << (core & 63))
    is_narrowed = call("sched_setaffinity", narrowed).eq(0)
    yield
    with f.when(is_narrowed & call("sched_getaffinity", found).eq(0)):
        changes = f.constant(S64, 0)
        for word in range(_MASK_WORDS):
            changes |= found[word] ^ narrowed[word]
        with f.when(changes.eq(0)):  # Else someone has chosen its cores meanwhile.
            call("sched_setaffinity", usual)
