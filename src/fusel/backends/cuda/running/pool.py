"""Keeps a GPU's freed memory for the next allocation of its size, since the driver's calls are slow.

A block is dropped only once the work that uses it is done, so it may be lent again at once, to any stream.
The lowest address is lent first, so that repeated calls get the same ones and can replay their graphs.
"""

import heapq
import weakref
from collections import defaultdict
from contextlib import suppress

from fusel.backends.cuda.running.driver import Driver, DriverError
from fusel.errors import ExecutionError

_SMALLEST = 256  # Which is also the driver's alignment.
_SIZES_PER_DOUBLING = 8


class Block:
    def __init__(self, pool: "MemoryPool", address: int, byte_size: int) -> None:
        self.address = address
        self.pool = pool
        self._finalizer = weakref.finalize(self, heapq.heappush, pool.idle[byte_size], address)
        self._finalizer.atexit = False

    def leave_pool(self) -> None:
        """Another library may still have work queued when it lets go, and only the driver waits for that."""
        if self._finalizer.detach():
            self.pool.driver.release_with(self, "cuMemFree", self.address)


class MemoryPool:
    """It has no lock, because a finaliser may run anywhere. The steps of a heap of integers are atomic."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.idle: defaultdict[int, list[int]] = defaultdict(list)

    def allocate(self, byte_size: int) -> Block:
        step = max(_SMALLEST, (1 << byte_size.bit_length()) // (2 * _SIZES_PER_DOUBLING))
        size = max(1, -(-byte_size // step)) * step
        with suppress(IndexError):
            return Block(self, heapq.heappop(self.idle[size]), size)
        address = self._from_driver(size)
        if address is None:
            self._trim()
            address = self._from_driver(size)
        if address is None:
            raise ExecutionError(f"cannot allocate {byte_size:,} bytes: the GPU is out of memory")
        return Block(self, address, size)

    def _from_driver(self, byte_size: int) -> int | None:
        try:
            with self.driver.current():
                return int(self.driver("cuMemAlloc", byte_size)) if byte_size < 2**63 else None
        except DriverError as error:
            if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
        return None

    def _trim(self) -> None:
        for addresses in list(self.idle.values()):
            with suppress(IndexError):
                while True:
                    self.driver.release("cuMemFree", addresses.pop())
