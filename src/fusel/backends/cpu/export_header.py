"""The C header of an export. Names from the program appear only in comments, and cannot end one."""

import re
from collections.abc import Sequence

from fusel.hlo.dtype import DType
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape
from fusel.native.abi import ALIGNMENT
from fusel.native.target import Target
from fusel.release import VERSION

_C_TYPES = {
    DType.PRED: "uint8_t, 0 or 1",
    DType.F32: "float",
    DType.F64: "double",
    DType.C64: "float _Complex",
    DType.C128: "double _Complex",
}


def print_header(
    module: Module, name: str, target: Target, *, scratch_bytes: int, threads: int, libraries: Sequence[str]
) -> str:
    inputs = [
        (leaf, x.metadata.op_name if x.metadata and x.metadata.op_name else x.name)
        for x in module.entry.parameters
        for leaf in x.shape.leaves
    ]
    outputs = [(leaf, "") for leaf in module.entry.root.shape.leaves]
    where = "the calling thread" if threads == 1 else f"up to {threads} threads"
    macro = name.upper()
    return f"""\
/* The program {_harmless(module.name)}, compiled by fusel {VERSION} for {target.triple}, CPU {target.cpu}.
 * Link with: {name}.o {" ".join(libraries)}
 */
#ifndef {macro}_FUSEL_H
#define {macro}_FUSEL_H

#define {macro}_SCRATCH_BYTES {scratch_bytes}

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the program on {where}, and returns 0.
 *
{_print_arrays("inputs", inputs)} *
{_print_arrays("outputs", outputs)} *
 * Arrays are dense and row-major, and need only the alignment of their elements.
 * Inputs are not changed. An output must not overlap an input, another output or the scratch.
 *
 * scratch is {macro}_SCRATCH_BYTES bytes, aligned to {ALIGNMENT}. Its content does not matter.
 * Several threads may call at once, each with its own scratch and outputs.
 */
int {name}_run(const void *const *inputs, void *const *outputs, void *scratch);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _print_arrays(table: str, leaves: Sequence[tuple[Shape, str]]) -> str:
    arrays = [(shape, label) for shape, label in leaves if shape.dtype is not DType.TOKEN]
    if not arrays:
        return f" *   {table} is not used, and may be NULL.\n"
    rows = [
        (f"{table}[{n}]", str(shape), _c_type(shape.dtype), f"{shape.byte_size} bytes", _harmless(label))
        for n, (shape, label) in enumerate(arrays)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join(f" *   {'  '.join(map(str.ljust, row, widths)).rstrip()}\n" for row in rows)


def _c_type(dtype: DType) -> str:
    if dtype.is_narrow:
        return f"uint{8 * dtype.byte_size}_t, {'its' if dtype.bits >= 8 else f'low {dtype.bits}'} bits"
    return _C_TYPES.get(dtype) or f"{'u' * dtype.is_unsigned}int{dtype.bits}_t"


def _harmless(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.,:'\[\]() -]", "_", text.replace("\\'", "'")[:80])
