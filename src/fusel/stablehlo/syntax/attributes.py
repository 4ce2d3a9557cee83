"""MLIR's attributes as plain Python values, and its locations as metadata."""

import re
from typing import Any

from fusel.hlo.dtype import Array
from fusel.hlo.module import Metadata
from fusel.hlo.places import is_own
from fusel.hlo.shape import TOKEN, Shape
from fusel.stablehlo.syntax import literals
from fusel.stablehlo.syntax.scanner import STRING, token, unescape
from fusel.stablehlo.syntax.tree import Attributes, Opaque, Resource
from fusel.stablehlo.syntax.types import TypeParser

_NUMBER = token(r"(0x[0-9A-Fa-f]{1,32}+|-?\d{1,40}+)(?![\w.])|([-+]?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)")
_INTEGERS = r"-?\d{1,19}(?:, ?-?\d{1,19})*+"
_INTEGER_LIST = token(rf"\[({_INTEGERS})?\]|array<i64(?:: ?({_INTEGERS}))?>")
_DENSE = token(r"dense\s*+<([^>]*+)>")
_RESOURCE = token(r"dense_resource\s*+<\s*+([^>\s]++)\s*+>")
_HASH_NAME = token(r"#([\w$.]++)")
_SYMBOL = token(rf"@(?:([\w$.\-]++)|({STRING}))")
_ALIAS_LOCATION = token(r"loc\(#([\w$.]++)\)")
_FILE_LOCATION = token(rf"({STRING}):(\d{{1,18}})(?::\d++)?(?: to \d*+:\d++)?")
_AXIS_LABELS = token(r"\[([\w\s,]*+)\]")
_NOWHERE = Metadata()
_DEEPEST_STACK = 200

# StableHLO's attributes that are written as `<key = value, ...>`. Those not listed carry nothing we use.
_STRUCTURES = {
    "chlo.ragged_dot",
    "stablehlo.channel_handle",
    "stablehlo.dot",
    "stablehlo.gather",
    "stablehlo.scatter",
}


class AttributeParser(TypeParser):
    def __init__(self, text: str, path: str) -> None:
        super().__init__(text, path)
        self.aliases: Attributes = {}
        self._arrays: dict[tuple[str, Shape], Array] = {}

    def attribute(self) -> Any:
        """An attribute, where a number may be followed by its type."""
        start = self.position
        number = self.match(_NUMBER)
        if number is None:
            return self.untyped_attribute()
        if not self.accept(":"):
            return _number(number)
        dtype = self.element_type()
        with self.blaming(start):
            return literals.elements([number[1] or number[2]], dtype.real).item()

    def untyped_attribute(self) -> Any:
        """An attribute in a place where a colon after a number starts something else."""
        if found := self.match(_INTEGER_LIST):
            listed = found[1] or found[2]
            return list(map(int, listed.split(","))) if listed else []
        if found := self.match(_NUMBER):
            return _number(found)
        match self.text[self.position : self.position + 1]:
            case '"':
                return self.string()
            case "[":
                return self.enclosed("[", self.attribute, "]")
            case "{":
                return self.dictionary()
            case "#":
                return self._dialect_attribute()
            case "@":
                return self.symbol()
            case "(":
                return self.signature()
            case "<":
                self.skip_brackets()  # The short form of a sharding, a mesh or a dot algorithm.
                return None
        return self._keyword_attribute()

    def dictionary(self) -> Attributes:
        return self._entries("{", "}")

    def opaque(self) -> Opaque:
        start = self.position
        self.skip_brackets()
        return Opaque(self.text[start : self.position])

    def symbol(self) -> str:
        found = self.require(_SYMBOL, "a symbol such as '@main'")
        return found[1] or unescape(found[2][1:-1])

    def elements(self) -> tuple[Array | Resource, Shape]:
        """`dense<...> : type` or `dense_resource<...> : type`."""
        start = self.position
        found = self.match(_RESOURCE) or self.require(_DENSE, "'dense<...>'")
        self.expect(":")
        shape = self.type()
        if not isinstance(shape, Shape) or shape is TOKEN:
            raise self.error(f"a constant cannot have the type {shape}", start)
        if found.re is _RESOURCE:
            return Resource(found[1].strip('"'), shape), shape
        key = found[1], shape
        if key not in self._arrays:
            with self.blaming(start):
                self._arrays[key] = literals.dense_array(*key)
        return self._arrays[key], shape

    def convolution_axes(self) -> Attributes:
        """`[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`, as the axis numbers of each array by role."""
        lhs = self._axes_by_role("b", "f")
        self.expect("x")
        rhs = self._axes_by_role("o", "i")
        self.expect("->")
        return {"lhs": lhs, "rhs": rhs, "out": self._axes_by_role("b", "f")}

    def trailing_location(self) -> Metadata | str | None:
        if not self.text.startswith("loc(", self.position):
            return None
        alias = self.match(_ALIAS_LOCATION)
        return alias[1] if alias else self.location()

    def location(self) -> Metadata:
        self.expect("loc(")
        metadata = self._location()
        self.expect(")")
        return metadata

    def _keyword_attribute(self) -> Any:
        if self.at("dense"):
            return self.elements()[0]
        if self.at("loc("):
            return self.location()
        if self.at(("tensor<", "tuple<", "!")):
            return self.type()
        if self.accept("array<"):
            self.element_type()
            with self.nested():
                values = self.separated(self.untyped_attribute) if self.accept(":") else []
            self.expect(">")
            return values
        word = self.word()
        if self.at("<"):
            self.skip_brackets()
            return None
        return {"true": True, "false": False, "unit": True}.get(word, word)

    def _entries(self, opening: str, closing: str) -> Attributes:
        entries: Attributes = {}

        def entry() -> None:
            start = self.position
            key = self.name()
            if key in entries:
                raise self.error(f"'{key}' is given twice", start)
            if not self.accept("="):
                entries[key] = True
            elif key.endswith("backend_config") and self.at("{"):
                start = self.position  # HLO holds this dictionary as text.
                self.skip_brackets()
                entries[key] = self.text[start : self.text.rindex("}", start, self.position) + 1]
            else:
                entries[key] = self.attribute()

        self.enclosed(opening, entry, closing)
        return entries

    def _dialect_attribute(self) -> Any:
        start = self.position
        name = self.require(_HASH_NAME, "an attribute")[1]
        if not self.at("<"):
            if name not in self.aliases:
                raise self.error(f"'#{name}' is not defined", start)
            return self.aliases[name]
        if name in _STRUCTURES:
            return self._entries("<", ">")
        value: Any = None
        if name in ("stablehlo", "chlo"):  # An enumeration: `#stablehlo<comparison_direction LT>`.
            self.expect("<")
            self.word()
            value = self.word()
            self.expect(">")
        elif name == "stablehlo.conv":
            self.expect("<")
            value = self.convolution_axes()
            self.expect(">")
        else:
            value = self.opaque()
        return value

    def _axes_by_role(self, first: str, second: str) -> list[int]:
        start = self.position
        labels = [label.strip() for label in self.require(_AXIS_LABELS, "axis labels")[1].split(",")]
        roles = [first, second, *map(str, range(len(labels) - 2))]
        if sorted(labels) != sorted(roles):
            raise self.error(f"these labels must be {', '.join(roles)}, in any order", start)
        axes = {label: axis for axis, label in enumerate(labels)}
        return [axes[role] for role in roles]

    def _location(self) -> Metadata:
        """The outermost name, with the call stack."""
        if alias := self.match(_HASH_NAME):
            known = self.aliases.get(alias[1])
            return known if isinstance(known, Metadata) else _NOWHERE
        if place := self.match(_FILE_LOCATION):
            return Metadata("", unescape(place[1][1:-1]), int(place[2]))
        if self.at('"'):
            name = self.string()
            inner = (
                next(iter(self.enclosed("(", self._location, ")")), _NOWHERE) if self.at("(") else _NOWHERE
            )
            # JAX wraps an operation's full name in its kind, as in "add:"("jit(f)/add"(...)).
            is_kind = name.endswith(":") and inner.op_name
            return inner if is_kind else Metadata(name, inner.source_file, inner.source_line, inner.stack)
        if self.accept("callsite("):
            with self.nested():
                callee = self._location()
                self.expect("at")
                caller = self._location()
            self.expect(")")
            is_callers = not callee.source_file or (
                is_own(caller.source_file) and not is_own(callee.source_file)
            )
            frame, stack = caller if is_callers else callee, (*callee.frames, *caller.frames)[:_DEEPEST_STACK]
            return Metadata("", frame.source_file, frame.source_line, stack)
        if self.accept("fused"):
            if self.at("<"):
                self.skip_brackets()
            parts = self.enclosed("[", self._location, "]")
            name = next((part.op_name for part in parts if part.op_name and part.op_name[-1] != ":"), "")
            frame = next((part for part in parts if part.source_file), _NOWHERE)
            return Metadata(name, frame.source_file, frame.source_line, frame.stack)
        if not self.accept("unknown"):
            raise self.expected("a location")
        return _NOWHERE


def _number(found: re.Match[str]) -> int | float:
    return int(found[1], 16 if "x" in found[1] else 10) if found[1] else float(found[2])
