"""TensorFlow's element types. A numeric one is simply HLO's `DType`, and a quantised one its storage."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusel.hlo.dtype import DType


class HostType(enum.Enum):
    """The types that HLO has no array for, by TensorFlow's numbers."""

    INVALID = 0
    STRING = 7
    RESOURCE = 20
    VARIANT = 21


@dataclass(frozen=True, slots=True)
class RefType:
    """The type of a v1 variable's own buffer, such as `float_ref`."""

    base: DType | HostType


TensorType = DType | HostType | RefType
REF_OFFSET = 100

# TensorFlow's number and name for each type.
TYPES: dict[int, tuple[str, DType | HostType]] = {
    1: ("DT_FLOAT", DType.F32),
    2: ("DT_DOUBLE", DType.F64),
    3: ("DT_INT32", DType.S32),
    4: ("DT_UINT8", DType.U8),
    5: ("DT_INT16", DType.S16),
    6: ("DT_INT8", DType.S8),
    8: ("DT_COMPLEX64", DType.C64),
    9: ("DT_INT64", DType.S64),
    10: ("DT_BOOL", DType.PRED),
    11: ("DT_QINT8", DType.S8),
    12: ("DT_QUINT8", DType.U8),
    13: ("DT_QINT32", DType.S32),
    14: ("DT_BFLOAT16", DType.BF16),
    15: ("DT_QINT16", DType.S16),
    16: ("DT_QUINT16", DType.U16),
    17: ("DT_UINT16", DType.U16),
    18: ("DT_COMPLEX128", DType.C128),
    19: ("DT_HALF", DType.F16),
    22: ("DT_UINT32", DType.U32),
    23: ("DT_UINT64", DType.U64),
    24: ("DT_FLOAT8_E5M2", DType.F8E5M2),
    25: ("DT_FLOAT8_E4M3FN", DType.F8E4M3FN),
    26: ("DT_FLOAT8_E4M3FNUZ", DType.F8E4M3FNUZ),
    27: ("DT_FLOAT8_E4M3B11FNUZ", DType.F8E4M3B11FNUZ),
    28: ("DT_FLOAT8_E5M2FNUZ", DType.F8E5M2FNUZ),
    29: ("DT_INT4", DType.S4),
    30: ("DT_UINT4", DType.U4),
    31: ("DT_INT2", DType.S2),
    32: ("DT_UINT2", DType.U2),
    33: ("DT_FLOAT4_E2M1FN", DType.F4E2M1FN),
} | {kind.value: (f"DT_{kind.name}", kind) for kind in HostType}


def tensor_type(number: int) -> TensorType:
    """The type that TensorFlow numbers so; one that it has added since reads as INVALID."""
    is_ref, base = divmod(number, REF_OFFSET)
    _, found = TYPES.get(base, TYPES[0])
    return RefType(found) if is_ref else found


def numpy_type(kind: TensorType) -> np.dtype[Any]:
    """Strings are `bytes` in arrays of objects."""
    if isinstance(kind, RefType):
        return numpy_type(kind.base)
    return kind.numpy if isinstance(kind, DType) else np.dtype(object)
