"""What fusion asks of a backend."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from fusel.loops import ir
from fusel.loops.lower import Lowered
from fusel.loops.machine import Machine
from fusel.loops.members import Member


class TilingModel(Protocol):
    fewest_axes: int  # That the stages of one kernel have to share.

    @property
    def machine(self) -> Machine: ...

    def is_large(self, lowered: Lowered) -> bool:
        """Whether a stage takes long enough for a join to be worth looking for."""

    def axes(self, lowered: Lowered) -> tuple[int, ...]:
        """The positions of the axes that can be tiled."""

    def digits(self, lowered: Lowered) -> Mapping[tuple[ir.Buffer, int], int]:
        """The stride of each axis that partitions a buffer."""

    def holding_time(self, byte_size: int) -> float:
        """What it is worth, beside time, that an array of this size never exists whole."""

    def time(self, members: Sequence[Member], private: set[Hashable]) -> float:
        """Of these stages as one kernel, outside which nothing reads the `private` arrays."""
