"""The generic form of an MLIR program. Names are resolved: an operand is the value that it names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fusel.hlo.module import Metadata
from fusel.hlo.shape import AnyShape, Shape

# A value is a bool, an int, a float, a str (also for symbols and enumerations), a list, a dict (also for
# structures such as `#stablehlo.gather<...>`), an array, a `Resource`, a type, a `Signature`, an
# `Opaque`, or None for a short form that carries nothing we use.
Attributes = dict[str, Any]
Location = Metadata | str | None  # A str names an alias, which may be defined further down.


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: tuple[AnyShape, ...]
    outputs: tuple[AnyShape, ...]


@dataclass(frozen=True, slots=True)
class Resource:
    """An array whose bytes are at the end of the file."""

    name: str
    shape: Shape


@dataclass(frozen=True, slots=True)
class Opaque:
    """The brackets of an attribute that has a syntax of its own, such as a mesh."""

    text: str


@dataclass(eq=False, slots=True)
class Value:
    shape: AnyShape
    depth: int  # The number of regions around its definition.
    location: Location = None  # Of an argument.


@dataclass(eq=False, slots=True)
class Region:
    """One block. `captures` are the outer values that it, or a region inside it, uses."""

    arguments: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    captures: dict[Value, None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    start: int  # Where its name is in the text.
    operands: list[Value]
    attributes: Attributes  # Shared between operations: not to be changed.
    regions: list[Region]  # Likewise.
    results: list[Value]
    location: Location = None


@dataclass(eq=False)
class Program:
    """A whole file."""

    path: str
    text: str = field(repr=False)
    operations: list[Operation]
    aliases: Attributes
    resources: dict[str, str]  # In hexadecimal.
