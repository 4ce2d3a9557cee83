"""What compiling yields: relocatable objects and plain data, loadable without parsing HLO."""

from dataclasses import dataclass

from fusel.hlo.dtype import Array
from fusel.hlo.shape import AnyShape, Shape


@dataclass(frozen=True)
class HostCall:
    """A call to the Python callable that is bound at `index`."""

    index: int
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]


@dataclass(frozen=True)
class Interface:
    """All that a caller must know and provide, whichever way the program is run."""

    parameters: tuple[AnyShape, ...]
    result: AnyShape
    constants: tuple[Array, ...]  # Contiguous; they follow the parameters' leaves among the inputs.
    arena_bytes: int
    peak_live_bytes: int  # Of the temporaries in the arena, which no packing can beat.
    local_bytes: int  # For each thread; this and `arena_bytes` are multiples of the ABI's alignment.
    lapack_routines: tuple[str, ...]
    host_calls: tuple[HostCall, ...]
    may_run_long: bool = True  # Watching for Ctrl-C takes two system calls, which a brief program skips.
    # The numbers of the weights that come before `constants`, which they join before the image is loaded.
    weights: tuple[int, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # A donated input, and the output that may have its address.


@dataclass(frozen=True)
class Image:
    """A program linked into one function, the ABI's entry."""

    objects: tuple[bytes, ...]
    interface: Interface
