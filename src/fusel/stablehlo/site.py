"""What a translation rule works with: a builder, the current operation, and its checked attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol, TypeVar

import numpy as np

from fusel.errors import ParseError, VerifyError
from fusel.hlo.build.builder import Builder, is_literal
from fusel.hlo.dtype import Array
from fusel.hlo.meshes import Mesh
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import AnyShape, Dims, Shape, TupleShape
from fusel.stablehlo.syntax.tree import Attributes, Operation, Region, Resource, Value

Kind = TypeVar("Kind")
Member = TypeVar("Member", bound=Enum)

# rule(site, *operands) returns the operation's results, or one instruction that holds them as HLO does:
# a single result as itself, any other number as a tuple.
Results = Instruction | list[Instruction]
Rule = Callable[..., Results]

_KIND_NAMES = {
    bool: "true or false",
    dict: "a structure",
    float: "a float",
    int: "an integer",
    str: "a string",
}


class Context(Protocol):
    """What a rule may ask of the translation as a whole."""

    module_attributes: Attributes
    meshes: dict[str, Mesh]
    detached: Mapping[str, Array]

    def function(self, name: str) -> Computation: ...

    def resource(self, resource: Resource) -> Array: ...

    def translate(self, site: Site, region: Region) -> list[Instruction]: ...


class Fields:
    """Attributes, each checked for its kind when it is read. One with no default must be present."""

    def __init__(self, entries: Attributes) -> None:
        self.entries = entries

    def get(self, name: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        value = self._lookup(name, default)
        if type(value) is not kind:
            raise ParseError(f"'{name}' must be {_KIND_NAMES.get(kind, f'a {kind.__name__}')}")
        return value

    def integers(self, name: str, default: Dims | None = None) -> Dims:
        value = self._lookup(name, default)
        if isinstance(value, np.ndarray) and value.ndim <= 1:  # As written before 2024.
            value = small_list(value.reshape(-1), name)
        if not isinstance(value, (list, tuple)) or not {int, bool}.issuperset(map(type, value)):
            raise ParseError(f"'{name}' must be a list of integers")
        return tuple(map(int, value))

    def rows(self, name: str, default: tuple[Dims, ...] | None = None) -> tuple[Dims, ...]:
        value = self._lookup(name, default)
        if isinstance(value, np.ndarray) and value.ndim:
            value = small_list(value, name)
        if not isinstance(value, list | tuple):
            raise ParseError(f"'{name}' must be a matrix of integers")
        return tuple(Fields({name: row}).integers(name) for row in value)

    def member(self, name: str, kind: type[Member]) -> Member:
        value = self.get(name, str)
        if value not in kind.__members__:
            raise ParseError(f"'{name}' must be one of {', '.join(kind.__members__)}, not '{value}'")
        return kind[value]

    def structure(self, name: str, default: Attributes | None = None) -> Fields:
        return Fields(self.get(name, dict, default))

    def _lookup(self, name: str, default: object) -> Any:
        if default is None and name not in self.entries:
            raise ParseError(f"the attribute '{name}' is missing")
        return self.entries.get(name, default)


def small_list(array: Array, name: str) -> list[Any]:
    """A short text can be a huge splat, which must not be spelt out."""
    if array.size > 2**20 or any(size > 2**20 for size in array.shape):
        raise ParseError(f"'{name}' has too many elements")
    items: list[Any] = array.tolist()
    return items


def have_types(given: Sequence[Instruction], values: Sequence[Value]) -> bool:
    return len(given) == len(values) and all(map(_has_type, given, values))


def _has_type(x: Instruction, value: Value) -> bool:
    """A declared size of -1 stands for any."""
    actual, declared = x.shape, value.shape
    if isinstance(declared, Shape) and isinstance(actual, Shape) and -1 in declared.dims:
        sizes = (m if n == -1 else n for m, n in zip(actual.dims, declared.dims, strict=False))
        return actual.rank == declared.rank and actual == declared.with_dims(tuple(sizes))
    return actual is declared or actual == declared


class Site(Builder):
    """Builds the computation of one region; `operation` is the one being translated."""

    operation: Operation
    fields: Fields
    result_dims: Sequence[Dims] = ()  # Of each result, where its declared type leaves sizes open.

    def __init__(self, context: Context, name: str, outer: Site | None = None) -> None:
        super().__init__(Computation(name), outer.metadata if outer else None)
        self.context = context
        self.outer = outer
        self.values: dict[Value, Instruction] = {}
        self.constants: dict[tuple[Instruction, ...], Instruction] = {}  # By what each was modelled on.

    @property
    def result(self) -> AnyShape:
        """The declared type, as HLO holds it."""
        shapes = [value.shape for value in self.operation.results]
        if self.result_dims:
            shapes = [
                shape.leaves[0].with_dims(dims) for shape, dims in zip(shapes, self.result_dims, strict=False)
            ]
        return shapes[0] if len(shapes) == 1 else TupleShape(tuple(shapes))

    @property
    def result_array(self) -> Shape:
        shape = self.result
        if not isinstance(shape, Shape):
            raise VerifyError(f"the result must be one array, not {shape}")
        return shape

    def regions(self, count: int) -> list[Region]:
        if len(self.operation.regions) != count:
            raise ParseError(f"{count} regions are needed, but {len(self.operation.regions)} are given")
        return self.operation.regions

    def captures(self, *regions: Region) -> list[Value]:
        """The outer values that must be passed to these regions. Constants are copied into them instead."""
        used = {value: None for region in regions for value in region.captures}
        return [value for value in used if not is_literal(self.values[value])]

    def inner(self, name: str) -> Site:
        return Site(self.context, name, self)

    def parameters(self, shapes: Sequence[AnyShape]) -> list[Instruction]:
        return [self.parameter(number, shape) for number, shape in enumerate(shapes)]

    def run(self, region: Region, values: Sequence[Value], given: Sequence[Instruction]) -> list[Instruction]:
        """Translate `region` here, with `given` for its arguments and captures; returns what it returns."""
        if not have_types(given, values):
            taken = ", ".join(str(value.shape) for value in values)
            raise VerifyError(
                f"a region takes ({taken}), but gets ({', '.join(str(x.shape) for x in given)})"
            )
        self.values.update(zip(values, given, strict=True))
        for value in region.captures:
            if value not in self.values:
                assert self.outer is not None
                self.values[value] = self.computation.add(self.outer.values[value].clone(()))
        return self.context.translate(self, region)

    def joined(self, values: Sequence[Instruction]) -> Instruction:
        return values[0] if len(values) == 1 else self.pack(values)

    def finish(self, root: Instruction) -> Computation:
        self.computation.root = root
        return self.computation
