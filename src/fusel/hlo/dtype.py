"""Element types. In memory every element takes whole bytes, exactly as in NumPy and ml_dtypes."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from fusel.errors import UnsupportedError

if TYPE_CHECKING:
    import numpy.typing as npt

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]


class DType(Enum):
    """An element type: its name in HLO text, its width in bits and its NumPy type."""

    PRED = "pred", 1, np.bool_
    S2 = "s2", 2, ml_dtypes.int2
    S4 = "s4", 4, ml_dtypes.int4
    S8 = "s8", 8, np.int8
    S16 = "s16", 16, np.int16
    S32 = "s32", 32, np.int32
    S64 = "s64", 64, np.int64
    U2 = "u2", 2, ml_dtypes.uint2
    U4 = "u4", 4, ml_dtypes.uint4
    U8 = "u8", 8, np.uint8
    U16 = "u16", 16, np.uint16
    U32 = "u32", 32, np.uint32
    U64 = "u64", 64, np.uint64
    F4E2M1FN = "f4e2m1fn", 4, ml_dtypes.float4_e2m1fn
    F6E2M3FN = "f6e2m3fn", 6, ml_dtypes.float6_e2m3fn
    F6E3M2FN = "f6e3m2fn", 6, ml_dtypes.float6_e3m2fn
    F8E3M4 = "f8e3m4", 8, ml_dtypes.float8_e3m4
    F8E4M3 = "f8e4m3", 8, ml_dtypes.float8_e4m3
    F8E4M3FN = "f8e4m3fn", 8, ml_dtypes.float8_e4m3fn
    F8E4M3FNUZ = "f8e4m3fnuz", 8, ml_dtypes.float8_e4m3fnuz
    F8E4M3B11FNUZ = "f8e4m3b11fnuz", 8, ml_dtypes.float8_e4m3b11fnuz
    F8E5M2 = "f8e5m2", 8, ml_dtypes.float8_e5m2
    F8E5M2FNUZ = "f8e5m2fnuz", 8, ml_dtypes.float8_e5m2fnuz
    F8E8M0FNU = "f8e8m0fnu", 8, ml_dtypes.float8_e8m0fnu
    BF16 = "bf16", 16, ml_dtypes.bfloat16
    F16 = "f16", 16, np.float16
    F32 = "f32", 32, np.float32
    F64 = "f64", 64, np.float64
    C64 = "c64", 64, np.complex64
    C128 = "c128", 128, np.complex128
    TOKEN = "token", 0, "V0"

    def __init__(self, text: str, bits: int, numpy: Any) -> None:
        self.text = text
        self.bits = bits
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.byte_size: int = self.numpy.itemsize
        self.is_signed = text[0] == "s"
        self.is_unsigned = text[0] == "u"
        self.is_integer = self.is_signed or self.is_unsigned
        self.is_float = text[0] in "fb"
        self.is_complex = text[0] == "c"
        # Narrow types are stored, moved and converted, but computed on in a wider type.
        self.is_narrow = (self.is_float and bits < 32) or (self.is_integer and bits < 8)

    # Enum's own hash is a Python call, and shapes are hashed all the time.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.text

    @property
    def real(self) -> DType:
        """The type of a complex number's parts; any other type is its own."""
        return {DType.C64: DType.F32, DType.C128: DType.F64}.get(self, self)

    @staticmethod
    def of(numpy: npt.DTypeLike) -> DType:
        """The element type that a NumPy type holds, in either byte order."""
        found = np.dtype(numpy)
        dtype = _BY_NUMPY.get(found if found.isnative else found.newbyteorder())
        if dtype is None:
            raise UnsupportedError(f"HLO has no element type for NumPy's {found}")
        return dtype


def integer_limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of pred or an integer type."""
    half = 1 << (dtype.bits - 1)
    return (-half, half - 1) if dtype.is_signed else (0, 2 * half - 1)


DTYPES_BY_TEXT = {dtype.text: dtype for dtype in DType}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
