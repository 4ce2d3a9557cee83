"""The stated limits on a program. All are far above real use, and past one the refusal is quick."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fusel.errors import LimitError
from fusel.hlo.shape import Dims

if TYPE_CHECKING:
    from fusel.hlo.module import Computation, Module

MAX_FILE_BYTES = 2**31
MAX_NESTING = 64  # Of tuples and brackets.
MAX_CALL_DEPTH = 4096  # Of regions and calls. JAX runs out of stack before it has traced that many.
MAX_RANK = 32
MAX_ELEMENTS = 2**40  # In one array.
MAX_INSTRUCTIONS = 5_000_000  # In a module, once every call is inlined.
# So that a tiny file stays cheap: at most the allowance, plus the factor times the instructions as written.
INLINING_ALLOWANCE, INLINING_FACTOR = 100_000, 1_000
MAX_DEVICES = 2**16  # In the groups of one collective.


def check_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise LimitError(f"the program is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def check_nesting(depth: int, what: str, limit: int = MAX_NESTING) -> None:
    if depth > limit:
        raise LimitError(f"{what} are nested deeper than the limit of {limit:,}")


def check_dims(dims: Dims) -> None:
    if len(dims) > MAX_RANK:
        raise LimitError(f"an array has {len(dims)} axes, above the limit of {MAX_RANK}")
    # Empty axes are left out: the others still give strides, which must not overflow.
    if math.prod(size for size in dims if size) > MAX_ELEMENTS:
        raise LimitError(f"an array has more elements than the limit of {MAX_ELEMENTS:,}")


def check_module(module: Module) -> None:
    """Refuse calls that nest too deeply, or that inline to too many instructions."""
    sizes: dict[Computation, int] = {}
    depths: dict[Computation, int] = {}
    computations = module.computations()
    written = sum(len(computation.instructions) for computation in computations)
    limit = min(MAX_INSTRUCTIONS, INLINING_ALLOWANCE + INLINING_FACTOR * written)
    for computation in computations:
        callees = list(computation.callees())
        sizes[computation] = len(computation.instructions) + sum(sizes[callee] for callee in callees)
        depths[computation] = max((depths[callee] + 1 for callee in callees), default=0)
        check_nesting(depths[computation], "calls", MAX_CALL_DEPTH)
        if sizes[computation] > limit:
            raise LimitError(
                f"with its calls inlined, {computation.name} has more instructions "
                f"than the limit of {limit:,} for a program of {written:,}"
            )
