"""Reads a vector whose elements lie wherever a vector of offsets says."""

import math
from collections.abc import Callable

from fusel.loops.sizes import ceiling
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import S32, S64, Type
from fusel.native.value import Value

# By feature and bits of an element: the intrinsic, its index type, and how many registers it picks from.
_PERMUTES = {
    ("avx512f", 32): ("llvm.x86.avx512.vpermi2var.d.512", S32.vector(16), 2),
    ("avx512f", 64): ("llvm.x86.avx512.vpermi2var.q.512", S64.vector(8), 2),
    ("avx2", 32): ("llvm.x86.avx2.permd", S32.vector(8), 1),
}


def _permute(target: Target, bits: int) -> tuple[str, Type, int] | None:
    return next((row for (name, width), row in _PERMUTES.items() if width == bits and target.has(name)), None)


def permute_count(target: Target, bits: int, span: int, lanes: int) -> float:
    """How many it takes to pick `lanes` elements from a table of `span`."""
    if (row := _permute(target, bits)) is None:
        return math.inf
    _, type, sources = row
    return ceiling(span, type.lanes * sources) * ceiling(lanes, type.lanes)


def look_up(
    f: Builder, read: Callable[[int, int], Value], element: Type, span: int, at: Value
) -> Value | None:
    """Element `at` of a table of `span`, picked from whole registers, unless single loads are quicker.

    `read(start, length)` loads a part of the table. A permute and its blend cost what one lane's load does.
    """
    wanted, row = at.type.lanes, _permute(f.unit.target, element.bits)
    if row is None or permute_count(f.unit.target, element.bits, span, wanted) >= wanted:
        return None
    intrinsic, type, sources = row
    lanes = type.lanes

    def register(start: int) -> Value:
        length = min(lanes, span)
        first = min(start, span - length)
        picks = [min(start - first + lane, length - 1) for lane in range(lanes)]
        return f.shuffle(read(first, length), None, picks).bitcast(type)

    def permute(start: int, index: Value) -> Value:
        others = [register(start + lanes)] if sources == 2 else []
        return f.pure_call(intrinsic, type, register(start), index, *others)

    result = f.poison(element.vector(wanted))
    for first in range(0, wanted, lanes):
        index = f.shuffle(at, None, [min(first + lane, wanted - 1) for lane in range(lanes)]).to(type)
        bit = lanes * sources
        parts = [permute(start, index) for start in range(0, span, bit)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [f.select((index & bit).ne(0), high, low) for low, high in pairs] + parts[
                len(parts) & ~1 :
            ]
            bit *= 2
        piece = f.shuffle(parts[0].bitcast(element), None, [lane % lanes for lane in range(wanted)])
        result = f.shuffle(result, piece, [lane + wanted * (lane >= first) for lane in range(wanted)])
    return result
