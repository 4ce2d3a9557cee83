"""A program's code without its weights, which are given to it as it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusel.hlo.dtype import Array
from fusel.native.abi import ALIGNMENT
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image

LARGE_ELEMENTS = 1024  # A constant with more is a weight.


@dataclass(frozen=True)
class Prologue:
    """A program for the host, whose results are the weights that are numbered after the module's own."""

    image: Image
    reads: tuple[tuple[bool, int], ...]  # Whether each is a parameter or a weight, and its number.
    guessed: tuple[int, ...] = ()  # The parameters among them that were only declared immutable.

    def run(
        self, weights: Sequence[Array], arguments: Sequence[Array] = (), threads: int | None = None
    ) -> Sequence[Array]:
        given = ((arguments if is_parameter else weights)[number] for is_parameter, number in self.reads)
        results: Sequence[Array] = Executable(self.image, threads)(*given)
        return results


@dataclass(frozen=True)
class Unbound:
    """All the code of a module, and none of its weights."""

    main: Image  # Or another backend's kind of image, which is never stored.
    prologue: Prologue | None = None

    @property
    def fixed_parameters(self) -> list[int]:
        """Those that the prologue reads."""
        return (
            [number for is_parameter, number in self.prologue.reads if is_parameter] if self.prologue else []
        )

    def bind(
        self, weights: Sequence[Array], arguments: Sequence[Array] = (), threads: int | None = None
    ) -> Any:
        """An image to load. Of `arguments`, only those for the module's fixed parameters are read."""
        prepared = self.prologue.run(weights, arguments, threads) if self.prologue else ()
        interface, count = self.main.interface, len(weights)
        bound = (frozen(weights[n]) if n < count else prepared[n - count] for n in interface.weights)
        return replace(
            self.main, interface=replace(interface, constants=(*bound, *interface.constants), weights=())
        )


def frozen(value: Array) -> Array:
    """The array as code reads it, which is a copy unless it is dense already and nobody can write to it."""
    owner: Any = value
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    is_ready = not isinstance(owner, np.ndarray) and value.flags.c_contiguous and value.flags.aligned
    return value if is_ready else frozen_copy(value)


def frozen_copy(value: Array) -> Array:
    """Read-only, and aligned for any vector."""
    memory = np.empty(value.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = value
    memory.flags.writeable = copy.flags.writeable = False
    return copy
