"""What a device must be able to do for its streams."""

from collections.abc import Callable, Mapping
from typing import Protocol

from fusel.hlo.dtype import Array
from fusel.hlo.shape import Shape
from fusel.runtime.memory import Region

Library = Mapping[str, Callable[..., object]]  # Routines by name; they take a `Region` for each memory.


class Device(Protocol):
    """All but `allocate` and `libraries` runs on a stream's thread, with sizes already checked."""

    platform: str
    ordinal: int

    def allocate(self, shape: Shape) -> Region: ...

    def write(self, destination: Region, source: Array) -> None: ...

    def read(self, destination: Array, source: Region) -> None: ...

    def copy(self, destination: Region, source: Region, byte_size: int) -> None: ...

    def fill(self, destination: Region, pattern: bytes, byte_size: int) -> None: ...

    def libraries(self) -> Mapping[str, Library]:
        """Called once for each stream, which so has its own library state."""
