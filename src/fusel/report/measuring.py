"""Times every kernel of a program, in a bounded time even if the program never ends.

Unless it is sure to, control flow is laid out flat: each loop makes one trip, each branch is taken, and
host callbacks are left out. The values may then be nonsense, which is safe, since generated code stays in
bounds for any values.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fusel.backends.cpu.backend import CpuBackend
from fusel.compiler.compilation import Compilation
from fusel.hlo.shape import Dims
from fusel.hlo.text.parser import parse_hlo
from fusel.runtime.profile import Profile
from fusel.runtime.stepped_executable import SteppedExecutable
from fusel.runtime.stepped_image import SteppedImage
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    ParallelThunk,
    SequentialThunk,
    Thunk,
    WhileThunk,
)

_MOST_RUNS, _ENOUGH_SECONDS = 10, 1.0
_CYCLE_SECONDS = 3e-10
_TRIP_SECONDS = 1e-9  # Even a loop that does nothing can be too long.
_PRODUCT_ROWS, _PRODUCT_WIDTH = 384, 256  # The rows are for each thread.
_CACHED_ELEMENTS = 1 << 15  # For each thread, and within a second-level cache.
_UNCACHED_ELEMENTS = 1 << 24


class Leaf(NamedTuple):
    """A kernel or a copy, and how often a call of the program runs it."""

    thunk: KernelThunk | CopyThunk
    calls: int  # The product of the trip counts that are known.
    is_certain: bool  # False in a branch, or in a loop whose trips depend on the data.
    owner: str  # The name of the innermost loop or conditional around it.


class Roofs(NamedTuple):
    """What fusel's own simplest kernels reach on this machine."""

    gflops: float
    cache_gbytes: float
    memory_gbytes: float


def leaves(thunk: Thunk, calls: int = 1, is_certain: bool = True, owner: str = "") -> Iterator[Leaf]:
    children = thunk.children()
    match thunk:
        case KernelThunk() | CopyThunk():
            yield Leaf(thunk, calls, is_certain, owner)
        case WhileThunk(trip_count=int(trips)):
            yield from leaves(thunk.condition, 0, is_certain, thunk.name)
            children, calls, owner = (thunk.body,), calls * trips, thunk.name
        case ParallelThunk(counter=BufferSlice()):
            calls, owner = calls * thunk.trips, thunk.name
        case WhileThunk() | ConditionalThunk():
            is_certain, owner = False, thunk.name
    for child in children:
        yield from leaves(child, calls, is_certain, owner)


def time_leaves(image: SteppedImage, arguments: Sequence[Any], threads: int) -> dict[Thunk, float]:
    """The best seconds of a few runs. What may repeat is timed twice in a row, to find its data in cache."""
    originals: list[Thunk] = []
    for leaf in leaves(image.thunks):
        originals += [leaf.thunk] * (1 if leaf.calls == 1 and leaf.is_certain else 2)
    flat = SequentialThunk(tuple(replace(thunk, after=()) for thunk in originals))
    interface = replace(image.interface, host_calls=())
    executable = SteppedExecutable(replace(image, thunks=flat, interface=interface), threads, max_streams=1)
    best: dict[Thunk, float] = {}
    for _ in _runs():
        for thunk, entry in zip(originals, executable.profile(*arguments).root.children, strict=True):
            seconds = max(entry.busy_nanoseconds, 1) / 1e9
            best[thunk] = min(seconds, best.get(thunk, seconds))
    return best


def profile_call(compilation: Compilation, arguments: Sequence[Any], threads: int) -> Profile | None:
    """The quickest of a few calls of the linked program, if the model shows that it ends soon."""
    root = compilation.thunks.thunks
    seconds: dict[Thunk, float] = {
        thunk: _CYCLE_SECONDS
        * (
            compilation.estimated_cycles(thunk.kernel)
            if isinstance(thunk, KernelThunk)
            else thunk.source.byte_size / 8
        )
        for thunk, *_ in leaves(root)
    }
    if _worst_seconds(root, seconds) > _ENOUGH_SECONDS:
        return None
    code, tallies = compilation.timed()
    image = code.bind(compilation.optimized.weights, threads=threads)
    profiles = (replace(tallies.profile(image, threads, (), *arguments), result=None) for _ in _runs())
    return min(profiles, key=lambda profile: profile.root.busy_nanoseconds)


def _worst_seconds(thunk: Thunk, seconds: Mapping[Thunk, float]) -> float:
    match thunk:
        case HostCallThunk() | WhileThunk(trip_count=None):
            return math.inf
        case WhileThunk(trip_count=int(trips)):
            return max(trips, 1) * (_worst_seconds(thunk.body, seconds) + _TRIP_SECONDS)
    trips = thunk.trips if isinstance(thunk, ParallelThunk) else 1
    return seconds.get(thunk, 0) + trips * sum(_worst_seconds(child, seconds) for child in thunk.children())


def _runs() -> Iterator[None]:
    deadline = time.monotonic() + _ENOUGH_SECONDS
    for _ in range(_MOST_RUNS):
        yield
        if time.monotonic() > deadline:
            return


@cache
def measure_roofs(threads: int) -> Roofs:
    rows, width = _PRODUCT_ROWS * threads, _PRODUCT_WIDTH
    product = "dot(x0, x1), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    flops = 2 * rows * width * width

    def gbytes(count: int, repeats: int) -> float:
        return 2 * 4 * count / _nanoseconds("negate(x0)", [(count,)], threads, repeats)

    return Roofs(
        flops / _nanoseconds(product, [(rows, width), (width, width)], threads, 4),
        gbytes(_CACHED_ELEMENTS * threads, 4),
        gbytes(_UNCACHED_ELEMENTS, 1),
    )


def _nanoseconds(operation: str, operands: Sequence[Dims], threads: int, repeats: int) -> float:
    """Of one operation on f32 arrays `x0`, `x1`..., whose result has the shape of the first."""
    lines = [f"x{number} = f32{list(dims)} parameter({number})" for number, dims in enumerate(operands)]
    module = parse_hlo("\n".join(["ENTRY e {", *lines, f"ROOT y = f32{list(operands[0])} {operation}", "}"]))
    image = Compilation(module, CpuBackend()).image(is_stepped=True)
    assert isinstance(image, SteppedImage)
    image = replace(image, thunks=SequentialThunk(image.thunks.thunks * repeats))
    return sum(time_leaves(image, [np.ones(dims, np.float32) for dims in operands], threads).values()) * 1e9
