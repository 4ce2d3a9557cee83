"""How MLIR spells the types of elements."""

import re

from fusel.hlo.dtype import DType


def _spellings(dtype: DType) -> list[str]:
    if dtype.is_signed:
        return [f"i{dtype.bits}", f"si{dtype.bits}"]
    if dtype.is_unsigned:
        return [f"ui{dtype.bits}"]
    if dtype.is_complex:
        return [f"complex<{dtype.real}>"]
    if dtype.is_float:
        return [re.sub("e.*", lambda fields: fields[0].upper(), dtype.text)]
    return ["i1"] if dtype is DType.PRED else []


ELEMENT_TYPES = {name: dtype for dtype in DType for name in _spellings(dtype)} | {"index": DType.S64}
