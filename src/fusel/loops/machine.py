"""What shared passes know of a device. Each backend adds the costs that its own schedules need."""

from dataclasses import dataclass

from fusel.hlo.dtype import DType
from fusel.native.dot_instructions import DotInstruction
from fusel.native.target import Target


@dataclass(frozen=True, kw_only=True)
class Machine(Target):
    """Nothing else about a device shapes code, so a description's `repr` is its part of a cache key."""

    cache_bytes: tuple[int, ...]  # Of each level of data cache, nearest first, as one core sees them.
    dot_instructions: tuple[DotInstruction, ...] = ()  # That are quicker than widening, the best first.
    # In arithmetic instructions, for one vector. Time an elementwise chain whole, and cut in two at a value.
    load_instructions: float = 1
    store_instructions: float = 2  # While the array fits the second level of cache.
    far_store_instructions: float = 12  # Beyond that.

    @property
    def lanes(self) -> int:
        """The 32-bit elements that one instruction works on."""
        return self.vector_bytes // 4

    def dot_instruction(self, left: DType, right: DType) -> DotInstruction | None:
        """The one that takes factors of just these types, in either order."""
        factors = sorted((left.text, right.text))
        return next((each for each in self.dot_instructions if sorted(each.factors) == factors), None)

    def storing_instructions(self, byte_size: int) -> float:
        """For each vector of an array of this size."""
        return self.store_instructions if byte_size <= self.cache_bytes[1] else self.far_store_instructions


@dataclass(frozen=True, kw_only=True)
class Multicore(Machine):
    """A device whose threads each run loops and branches of their own. Its backend says what these are."""

    issue_width: int
    latency_instructions: int
    byte_cycles: tuple[float, ...]
    launch_cycles: float
    parallel_cycles: float
    private_bytes: int
