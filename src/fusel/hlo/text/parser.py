"""Reads HLO text into a verified module.

As in XLA, a name is defined before it is used, so the graph cannot have a cycle. Beside whole modules
it takes computations with no header, and instructions with no computation around them.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from fusel.errors import FuselError, ParseError, UnsupportedError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import limits, ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import AnyShape, Shape
from fusel.hlo.text import lexical
from fusel.hlo.text.attributes import Written, parse_attributes
from fusel.hlo.text.donations import take_donations
from fusel.hlo.text.lexical import CLOSERS, NAME, STRING, group_end, inside, skip, split_list
from fusel.hlo.text.literals import parse_literal
from fusel.hlo.text.metadata import MetadataReader
from fusel.hlo.text.shapes import ARRAY_SHAPE, parse_shape
from fusel.hlo.text.source import Span, suggestion
from fusel.hlo.verifier import verify_donations, verify_instruction
from fusel.native.float_mode import standard_mode

_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.\-%]*+")
_HEADER = re.compile(r"HloModule\b[ \t]*+%?([\w.\-]*+):?")
_COMPUTATION = re.compile(rf"(ENTRY\s++)?%?({NAME})\s*+(?=[({{])")
_ARROW = re.compile(r"\s*+->")
_DEFINITION = re.compile(rf"\s*+(ROOT\s++)?%?({NAME})\s*+=\s*+({ARRAY_SHAPE})?+")
_INLINE_BODIES = re.compile(rf"\{{\s*+(?:\{{|(?:ROOT\s++)?%?{NAME}\s*+=)")
_SHAPE = re.compile(ARRAY_SHAPE)
_OPCODE = re.compile(r"\s*+([\w\-]++)\s*+\((?:([^(){}\[\]]*+)\))?+")
_REFERENCE = re.compile(rf"(.*[\s)\]}}])?%?({NAME})((?:#[0-9]++)*+)", re.DOTALL)
_ATTRIBUTE = re.compile(r"\s*+,\s*+([\w\-]++)\s*+=[ \t]*+(?:\s*+(?=\{))?+")
# The groups of a mesh are the one value with spaces and commas outside its brackets.
_VALUE_RUN = re.compile(
    rf'(?:[^\s,(){{}}\[\]"]++|{STRING}|\{{(?:[^(){{}}\[\]"]++|{STRING})*+\}}'
    r"|(?<=\]), device_ids=|(?<=[\])]) (?=\{['}]))*+",
    re.DOTALL,
)

_OLD_OPCODES: dict[str, tuple[str, Written]] = {
    "cross-replica-sum": ("all-reduce", {}),
    "equal-to": ("compare", {"direction": "EQ"}),
    "generate-token": ("after-all", {}),
    "greater-than": ("compare", {"direction": "GT"}),
    "greater-than-or-equal-to": ("compare", {"direction": "GE"}),
    "less-than": ("compare", {"direction": "LT"}),
    "less-than-or-equal-to": ("compare", {"direction": "LE"}),
    "not-equal-to": ("compare", {"direction": "NE"}),
}
# A second way to name an operation's computations.
_OTHER_CALLS = {ops.CONDITIONAL: ("true_computation", "false_computation"), ops.CUSTOM_CALL: ("to_apply",)}
_DYNAMIC_OPCODES = ("dynamic-reshape", "set-dimension-size")

Offsets = tuple[int, int]


class _Scope(NamedTuple):
    computation: Computation
    names: dict[str, Instruction]


@standard_mode()
def parse_hlo(text: str, path: str = "<text>") -> Module:
    limits.check_file_size(len(text))
    parser = _Parser(lexical.blank_comments(text))
    try:
        module = parser.module()
    except FuselError as error:
        raise Span(path, text, *parser.focus).locate(error) from None
    limits.check_module(module)
    module.path = path
    return module


class _Parser:
    """Errors are raised without a place; `focus` holds the offsets of what was being read."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.focus = (0, 0)
        self.depth = 0
        self.computations: dict[str, Computation] = {}
        self.metadata = MetadataReader()
        self.verified: dict[tuple[object, ...], Instruction] = {}
        self.has_tiles = False
        self.line, self.counted = 1, 0  # The line at an offset, from which counting goes on.

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        self.position = skip(_SPACE, self.text, self.position)
        return self.text[self.position : self.position + 1]

    def expected(self, what: str) -> ParseError:
        if not self.peek():
            self.focus = (len(self.text.rstrip()),) * 2
            return ParseError(f"expected {what}, but the text ends here")
        self.focus = (self.position, max(skip(_WORD, self.text, self.position), self.position + 1))
        return ParseError(f"expected {what}, found '{self.text[slice(*self.focus)]}'")

    def expect(self, character: str, what: str) -> None:
        if self.peek() != character:
            raise self.expected(what)
        self.position += 1

    def group(self) -> str:
        """The brackets that open here, with all they hold."""
        start = self.position
        self.focus = (start, start + 1)
        self.position = group_end(self.text, start)
        self.focus = (start, self.position)
        return self.text[start : self.position]

    def module(self) -> Module:
        self.peek()
        name, header = "", {}
        if match := _HEADER.match(self.text, self.position):
            self.position = match.end()
            name, header = match[1], self.attributes()[0]
        self.position = self.metadata.read_tables(self.text, self.position)
        if _DEFINITION.match(self.text, self.position):
            entry = self.instructions("main")
            if self.peek():
                raise self.expected("an instruction")
            return _module(name or "main", entry, header)
        marked = last = None
        while self.peek() or last is None:
            match = _COMPUTATION.match(self.text, self.position)
            if match is None:
                raise self.expected("a computation")
            self.position, self.focus = match.end(), match.span(2)
            if match[2] in self.computations:
                raise ParseError(f"the computation '{match[2]}' is defined twice")
            if match[1] and marked:
                raise ParseError(f"a module has one ENTRY, and '{marked.name}' is that already")
            last = self.computations[match[2]] = self.computation(match[2])
            marked = last if match[1] else marked
            self.attributes()  # Only the execution thread is written here.
            self.position = self.metadata.read_tables(self.text, self.position)
        entry = marked or last
        return _module(name or entry.name, entry, header)

    def computation(self, name: str) -> Computation:
        if self.peek() != "(":
            return self.body(name)
        start = self.position
        parameters = [parse_shape(item.partition(":")[2].strip()) for item in split_list(self.group()[1:-1])]
        if not (arrow := _ARROW.match(self.text, self.position)):
            raise self.expected("'->'")
        self.position = arrow.end()
        result = self.shape()
        signature = (start, self.position)
        computation = self.body(name)
        actual = [parameter.shape for parameter in computation.parameters]
        if parameters != actual or result != computation.root.shape:
            self.focus = signature
            takes = ", ".join(map(str, actual))
            raise VerifyError(f"the body of {name} takes ({takes}) and returns {computation.root.shape}")
        return computation

    def body(self, name: str) -> Computation:
        self.expect("{", "'{'")
        computation = self.instructions(name)
        self.expect("}", "an instruction or '}'")
        return computation

    def instructions(self, name: str) -> Computation:
        computation, names = scope = _Scope(Computation(name), {})
        numbered: dict[int, Offsets] = {}
        root = last = None
        while match := _DEFINITION.match(self.text, self.position):
            self.focus = named = match.span(2)
            if match[2] in names:
                raise ParseError(f"'{match[2]}' is defined twice")
            if match[1] and root:
                raise ParseError(f"a computation has one ROOT, and '{root.name}' is that already")
            line = self.line = self.line + self.text.count("\n", self.counted, named[0])
            self.counted = named[0]
            last = names[match[2]] = self.instruction(match, scope)
            last.line = line
            if match[1]:
                root = last
            if last.op is ops.PARAMETER:
                self.focus = named
                if last.attrs.number in numbered:
                    raise VerifyError(f"{name} has two parameters numbered {last.attrs.number}")
                numbered[last.attrs.number] = self.focus
        if last is None:
            raise self.expected("an instruction")
        for number, self.focus in numbered.items():
            if not 0 <= number < len(numbered):
                raise VerifyError(f"the parameters of {name} must be numbered 0 to {len(numbered) - 1}")
        computation.root = root or last
        return computation

    def shape(self) -> AnyShape:
        if self.peek() == "(":
            return parse_shape(self.group())
        match = _SHAPE.match(self.text, self.position)
        if match is None:
            raise self.expected("a shape such as f32[2,3]")
        self.position, self.focus = match.end(), match.span()
        return parse_shape(match[0])

    def instruction(self, definition: re.Match[str], scope: _Scope) -> Instruction:
        self.position = definition.end()
        _, name, array_shape = definition.groups()
        if array_shape:
            self.focus = definition.span(3)
            shape = parse_shape(array_shape)
        else:
            shape = self.shape()
        if "T(" in self.text[slice(*self.focus)]:
            self.has_tiles = True

        call = _OPCODE.match(self.text, self.position)
        if call is None:
            raise self.expected("an opcode and its operands")
        self.focus = opcode_offsets = call.span(1)
        opcode, arguments = call.groups()
        op, implied = (ops.OPS[opcode], None) if opcode in ops.OPS else _old_opcode(opcode)
        if arguments is not None:
            self.position, self.focus = call.end(), call.span(2)
        else:
            self.position = call.end() - 1
            arguments = self.group()[1:-1]
            self.focus = (call.end(), self.position - 1)

        if op is ops.CONSTANT:
            instruction = _constant(arguments.strip(), shape, scope.computation, name)
        elif op is ops.PARAMETER:
            instruction = Instruction(op, shape, (), at.Parameter(lexical.parse_integer(arguments)), (), name)
        else:
            instruction = Instruction(op, shape, self.references(arguments, scope), None, (), name)

        calls = op.calls + _OTHER_CALLS[op] if op in _OTHER_CALLS else op.calls
        written, offsets = self.attributes(calls)
        if written:
            self.annotate(instruction, written, offsets, scope)
        self.focus = opcode_offsets
        if written or (op.attrs and instruction.attrs is None):
            self.set_attributes(instruction, written | implied if implied else written, offsets)
        self.verify(instruction)
        return scope.computation.add(instruction)

    def verify(self, instruction: Instruction) -> None:
        # Equal texts give one shape or attributes object, and programs repeat themselves.
        shapes = [id(operand.shape) for operand in instruction.operands]
        key = (instruction.op, id(instruction.shape), id(instruction.attrs), instruction.called, *shapes)
        if key not in self.verified:
            if instruction.op is ops.BITCAST and self.has_tiles:
                raise UnsupportedError("a bitcast is not supported in a module with tiled layouts")
            verify_instruction(instruction)
            self.verified[key] = instruction  # This keeps alive the objects whose ids are in the key.

    def references(self, text: str, scope: _Scope) -> list[Instruction]:
        """The instructions that `text`, which is in focus, lists by name, with or without their shapes."""
        names = scope.names
        try:
            return [names[name] for name in text.replace(" %", " ").removeprefix("%").split(", ")]
        except KeyError:
            pass
        found = []
        offset = self.focus[0]
        for item in split_list(text):
            start = self.text.find(item, offset)
            self.focus = (start, offset := start + len(item))
            match = _REFERENCE.fullmatch(item)
            if match is None:
                raise ParseError(f"expected the name of an instruction, found '{item}'")
            shape, name, indices = match.groups()
            if name not in names:
                raise ParseError(f"'{name}' is not defined before its use{suggestion(name, names)}")
            instruction = names[name]
            for index in lexical.parse_integers(indices[1:], "#"):  # `x#1` is an element of the tuple x.
                builder = Builder(scope.computation, instruction.metadata)
                instruction = builder.emit(ops.GET_TUPLE_ELEMENT, instruction, attrs=at.TupleIndex(index))
            if shape and parse_shape(shape.strip()) != instruction.shape:
                raise VerifyError(f"{name}{indices} is {instruction.shape}, but is used as {shape.strip()}")
            found.append(instruction)
        return found

    def attributes(self, calls: tuple[str, ...] = ()) -> tuple[Written, dict[str, Offsets]]:
        """The text of each `, name=value` that follows, and its offsets."""
        text = self.text
        written, offsets = {}, {}
        while match := _ATTRIBUTE.match(text, self.position):
            name, start = match[1], match.end()
            self.position = start
            if name in written:
                self.focus = match.span(1)
                raise ParseError(f"the attribute {name} is given twice")
            if name in calls and _INLINE_BODIES.match(text, start):
                written[name] = self.inline_computations(name)
            else:
                while True:
                    self.position = skip(_VALUE_RUN, text, self.position)
                    if text[self.position : self.position + 1] not in CLOSERS:
                        break
                    self.group()
                written[name] = text[start : self.position]
            offsets[name] = (match.start(1), self.position)
        return written, offsets

    def inline_computations(self, name: str) -> str:
        """Read and name the body, or list of bodies, that the canonical style writes in place of names."""
        self.focus = (self.position, self.position + 1)
        limits.check_nesting(self.depth + 1, "computations")
        self.depth += 1
        if _DEFINITION.match(self.text, self.position + 1):
            bodies = [self.body(name)]
        else:
            bodies = []
            while not bodies or self.peek() == ",":
                self.position += 1
                bodies.append(self.body(name))
            self.expect("}", "',' or '}'")
        self.depth -= 1
        keyed = {f"<{self.position}.{number}>": body for number, body in enumerate(bodies)}
        self.computations |= keyed
        return f"{{{','.join(keyed)}}}"

    def annotate(
        self, instruction: Instruction, written: Written, offsets: dict[str, Offsets], scope: _Scope
    ) -> None:
        """Move from `written` to `instruction` all that does not belong in its `attrs`."""
        if "metadata" in written:
            self.focus = offsets["metadata"]
            instruction.metadata = self.metadata.parse(written.pop("metadata"))
        instruction.sharding = written.pop("sharding", None)
        if "control-predecessors" in written:
            self.focus = offsets["control-predecessors"]
            for predecessor in self.references(inside(written.pop("control-predecessors")), scope):
                instruction.run_after(predecessor)
        calls = _OTHER_CALLS.get(instruction.op, ())
        for name in calls if calls and calls[0] in written else instruction.op.calls:
            if name in written:
                self.focus = offsets[name]
                instruction.called += self.callees(written.pop(name))

    def set_attributes(self, instruction: Instruction, written: Written, offsets: dict[str, Offsets]) -> None:
        try:
            attrs = parse_attributes(instruction.op, tuple(written.items()))
        except FuselError as error:
            # Point at the first attribute that the message names.
            words = re.findall(r"[\w\-]+", str(error).removeprefix(instruction.op.name))
            self.focus = next((offsets[word] for word in words if word in offsets), self.focus)
            raise
        instruction.attrs = instruction.attrs or attrs

    def callees(self, text: str) -> tuple[Computation, ...]:
        items = split_list(inside(text)) if text.startswith("{") else [text]
        names = [item.removeprefix("%") for item in items]
        for name in names:
            if name not in self.computations:
                hint = suggestion(name, self.computations)
                raise ParseError(f"the computation '{name}' is not defined before its use{hint}")
        return tuple(self.computations[name] for name in names)


def _old_opcode(name: str) -> tuple[OpDef, Written]:
    if name in _OLD_OPCODES:
        current, implied = _OLD_OPCODES[name]
        return ops.OPS[current], implied
    if name in _DYNAMIC_OPCODES:
        raise UnsupportedError(f"{name} makes a dynamic shape; every size must be known at compile time")
    raise ParseError(f"unknown opcode '{name}'{suggestion(name, ops.OPS)}")


@lru_cache(maxsize=1024)
def _scalar(text: str, shape: Shape) -> at.Literal:
    value = parse_literal(text, shape)
    value.setflags(write=False)  # Modules share it.
    return at.Literal(value)


def _constant(text: str, shape: AnyShape, computation: Computation, name: str) -> Instruction:
    """A constant, not yet added to `computation`. That of a tuple becomes a tuple of constants."""
    if isinstance(shape, Shape):
        if repeated := _SHAPE.match(text):  # Old versions repeat the shape before the elements.
            if parse_shape(repeated[0]) != shape:
                raise VerifyError(f"this constant is {repeated[0]}, but is declared as {shape}")
            text = text[repeated.end() :]
        literal = at.Literal(parse_literal(text, shape)) if shape.dims else _scalar(text, shape)
        return Instruction(ops.CONSTANT, shape, (), literal, name=name)
    if text.startswith("(") and group_end(text, 0) < len(text):
        text = text[group_end(text, 0) :].strip()
    items = split_list(inside(text, "("))
    if len(items) != len(shape.elements):
        raise ParseError(f"this constant has {len(items)} elements, but is declared as {shape}")
    pairs = zip(items, shape.elements, strict=True)
    elements = [computation.add(_constant(item, element, computation, name)) for item, element in pairs]
    return Instruction(ops.TUPLE, shape, elements, name=name)


def _module(name: str, entry: Computation, header: dict[str, str]) -> Module:
    module = Module(name, entry, header, donations=take_donations(header, entry))
    verify_donations(module)
    return module
