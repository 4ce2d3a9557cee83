"""Machine types. Unlike LLVM's, an integer type knows its sign, so that operators need no variants."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import Enum
from functools import cache, lru_cache

Number = bool | int | float


class Kind(Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    POINTER = "pointer"

    __hash__ = object.__hash__


class Type:
    """A scalar (one lane) or a vector of any length. Types are interned: make them with `machine_type`."""

    def __init__(self, kind: Kind, bits: int, lanes: int) -> None:
        self.kind = kind
        self.bits = bits
        self.lanes = lanes
        self.is_float = kind is Kind.FLOAT
        self.is_signed = kind is Kind.SIGNED
        self.element_bytes = max(1, bits // 8)
        self.scalar: Type = self if lanes == 1 else machine_type(kind, bits, 1)
        if kind is Kind.FLOAT:
            element, suffix = {16: "half", 32: "float", 64: "double"}[bits], f"f{bits}"
        elif kind is Kind.POINTER:
            element, suffix = "ptr", "p0"
        else:
            element = suffix = f"i{bits}"
        self.text = element if lanes == 1 else f"<{lanes} x {element}>"
        self._plain_below = 1 << bits - 1 if lanes == 1 and kind in (Kind.SIGNED, Kind.UNSIGNED) else 0
        self.suffix = suffix if lanes == 1 else f"v{lanes}{suffix}"  # As in the names of intrinsics.

    def vector(self, lanes: int) -> Type:
        return machine_type(self.kind, self.bits, lanes)

    def of(self, scalar: Type) -> Type:
        """As many lanes of another element type."""
        return machine_type(scalar.kind, scalar.bits, self.lanes)

    @property
    def signed(self) -> Type:
        return machine_type(Kind.SIGNED, self.bits, self.lanes)

    @property
    def unsigned(self) -> Type:
        return machine_type(Kind.UNSIGNED, self.bits, self.lanes)

    def literal(self, value: Number | Sequence[Number]) -> str:
        """LLVM's spelling of one number in every lane, or of one for each."""
        if type(value) is int and 0 <= value < self._plain_below:
            return str(value)
        if not isinstance(value, (int, float)):
            if self.lanes == 1:
                return self.literal(value[0])
            # Floats are not looked up, since the two zeros are equal.
            return (_listed.__wrapped__ if self.is_float else _listed)(self, tuple(value))
        if self.lanes > 1:
            return f"splat ({self.scalar.text} {self.scalar.literal(value)})"
        if self.kind is Kind.FLOAT:
            if self.bits == 32:
                value = struct.unpack("f", struct.pack("f", value))[0]
            return "0x" + struct.pack(">d", value).hex()
        if self.kind is Kind.POINTER:
            assert value == 0, "no address of the running process may appear in code"
            return "null"
        if self.kind is Kind.BOOL:
            return "true" if value else "false"
        half = 1 << (self.bits - 1)
        return str((int(value) + half) % (2 * half) - half)

    def __repr__(self) -> str:
        return self.text


@lru_cache(maxsize=1024)
def _listed(type: Type, numbers: tuple[Number, ...]) -> str:
    element, literal = type.scalar.text, type.scalar.literal
    return f"<{', '.join([f'{element} {literal(number)}' for number in numbers])}>"


@cache
def machine_type(kind: Kind, bits: int, lanes: int) -> Type:
    return Type(kind, bits, lanes)


BOOL = machine_type(Kind.BOOL, 1, 1)
S8, S16, S32, S64 = (machine_type(Kind.SIGNED, bits, 1) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (machine_type(Kind.UNSIGNED, bits, 1) for bits in (8, 16, 32, 64))
F32, F64 = (machine_type(Kind.FLOAT, bits, 1) for bits in (32, 64))
POINTER = machine_type(Kind.POINTER, 64, 1)
