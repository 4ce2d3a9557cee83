"""What this process may use of its machine: processors and memory, within a container's limits."""

import math
import os
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import NoReturn

from fusel.errors import ArgumentError, OutOfMemoryError

MAX_THREADS = 512


def choose_threads(threads: int | None) -> int:
    """The number asked for, or else `FUSEL_THREADS`, or else one for each processor."""
    if threads is not None:
        is_integer = isinstance(threads, Integral) and not isinstance(threads, bool)
        return _checked(int(threads) if is_integer else 0, "threads", threads)
    if setting := os.environ.get("FUSEL_THREADS", "").strip():
        return _checked(
            int(setting) if setting.isdecimal() and len(setting) < 9 else 0, "FUSEL_THREADS", setting
        )
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _processor_quota(), MAX_THREADS)


def _checked(count: int, name: str, given: object) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {given!r}")
    return count


@cache
def _processor_quota() -> int:
    match _container_limit("cpu.max"):
        case [time_allowed, period]:
            return math.ceil(time_allowed / period)
    return MAX_THREADS


@cache
def memory_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limit("memory.max")])


def data_cache_bytes() -> dict[int, int]:
    """By level, from 1, for the levels that the system tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and (kib := int(size.removesuffix("K"))):
                sizes[int(level)] = kib << 10
    return sizes


def _container_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # No container, or the word "max".
        return []


def require_memory(byte_size: int) -> None:
    """The system would often grant more than it has, and kill the process once that is touched."""
    if byte_size > memory_bytes():
        refuse_allocation(byte_size)


def refuse_allocation(byte_size: int) -> NoReturn:
    raise OutOfMemoryError(
        f"out of memory: cannot allocate {byte_size} bytes ({byte_size / 2**30:,.1f} GiB) "
        f"on a machine that has {memory_bytes() / 2**30:,.1f} GiB"
    )
