"""Gets memory from the system on a core that would be idle. A fresh gigabyte can take a second in a VM."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from fusel.errors import OutOfMemoryError
from fusel.hlo.dtype import Array
from fusel.hlo.shape import Shape
from fusel.runtime.lowlevel.library import NativeRuntime

_LEAST_BYTES = 16 << 20
_FULLEST = 0.8  # A block is up to a quarter larger than its array.


@contextmanager
def warming(runtime: NativeRuntime, shapes: Iterable[Shape]) -> Iterator[None]:
    """Afterwards the heap has idle blocks for as many of these arrays as its limit allows."""
    room = (runtime.idle_limit - runtime.idle_bytes) * _FULLEST
    wanted = [shape for shape in shapes if (room := room - shape.byte_size) >= 0]
    arrays: list[Array] = []
    if sum(shape.byte_size for shape in wanted) >= _LEAST_BYTES:
        with suppress(OutOfMemoryError):
            arrays += map(runtime.empty, wanted)
    spans = np.array([(array.ctypes.data, array.nbytes) for array in arrays], np.uint64)
    stop = np.zeros(1, np.int32)

    def touch(held: list[Array]) -> None:
        runtime.touch(spans.ctypes.data, len(held), stop.ctypes.data)

    thread = threading.Thread(target=touch, args=[arrays], name="fusel-warming", daemon=True)
    if arrays:
        with suppress(RuntimeError):  # No thread is to be had.
            thread.start()
    try:
        yield
    finally:
        stop[0] = 1
        if thread.is_alive():
            thread.join()
