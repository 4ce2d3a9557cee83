"""Operations, regions and whole files. Each operand is checked against the type written for it."""

import re
from collections.abc import Callable, Mapping, Sequence

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.shape import AnyShape, Shape
from fusel.hlo.text.source import suggestion
from fusel.stablehlo.syntax.attributes import AttributeParser
from fusel.stablehlo.syntax.scanner import BLANK, token
from fusel.stablehlo.syntax.tree import Attributes, Location, Operation, Program, Region, Signature, Value

# Reads what follows an operation's name into the operation, and returns its type.
Form = Callable[["Parser", Operation], Signature]
Argument = tuple[str, AnyShape, Location]

_NAME = r"%[\w$.\-]++"
_USE = rf"{_NAME}(?:#\d++)?"
_RESULT = rf"{_NAME}(?::\d{{1,9}})?"
_HEAD = token(rf'(?:({_RESULT}(?:\s*+,\s*+{_RESULT})*+)\s*+={BLANK})?("?)([A-Za-z_][\w$.\-]*+)\2')
# A line of modest length that has results, and that the next does not continue.
_LINE = re.compile(
    rf'(?P<results>{_RESULT}) = (?P<body>(?P<quote>"?)[^\n]{{1,2000}}+)\n{BLANK}(?!,|->)', re.ASCII
)
_USES = token(rf"({_USE}(?:\s*+,\s*+{_USE})*+)")
_USE_SPLITTER = re.compile(f"({_USE})", re.ASCII)
_ONE_USE = token(f"({_USE})")
_DEFINITION = token(f"({_NAME})")
_LABEL = token(r"\^[\w$.\-]++")
_ALIAS = token(r"([#!])([\w$.]++)\s*+=")
_RESOURCE = re.compile(r'(?<![\w$.\-])"?([\w$.\-]++)"?\s*+:\s*+"(0x\w*+)"')


class Parser(AttributeParser):
    """`forms` has the pretty syntax of each operation that has its own; others use `default_form`."""

    def __init__(self, text: str, path: str, forms: Mapping[str, Form], default_form: Form) -> None:
        super().__init__(text, path)
        self._forms = forms
        self._default_form = default_form
        self._regions: list[Region] = []
        self._visible: dict[str, Value] = {}
        self._hidden: list[tuple[str, Value | None]] = []  # What each definition replaced.
        self._lines: dict[tuple[str, ...], tuple[Operation, Signature]] = {}

    def program(self) -> Program:
        program = Program(self.path, self.text, [], self.aliases, {})
        while self.position < len(self.text):
            if alias := self.match(_ALIAS):
                self._define_alias(alias)
            elif self.at("{-#"):
                end = self.text.find("#-}", self.position)
                if end < 0:
                    raise self.error("this section of resources is never closed")
                program.resources.update(_RESOURCE.findall(self.text, self.position, end))
                self.move_to(end + len("#-}"))
            else:
                program.operations.append(self._operation())
        return program

    def operands(self) -> list[Value]:
        """Any number of values. A comma that no value follows is left in place."""
        values: list[Value] = []
        while found := self.match(_USES):
            start = found.start()
            for name in found[1].split(","):
                values.append(self._use(name.strip(), start))
            after = self.position
            # Only a comment can have stopped the pattern before another value.
            if not (self.accept(",") and self.at("%")):
                self.position = after
                break
        return values

    def operand(self) -> Value:
        found = self.require(_ONE_USE, "a value such as '%0'")
        return self._use(found[1], found.start())

    def enclosed_operands(self) -> list[Value]:
        self.expect("(")
        values = self.operands()
        self.expect(")")
        return values

    def new_name(self) -> str:
        return self.require(_DEFINITION, "a name such as '%arg0'")[1]

    def argument(self) -> tuple[Argument, Attributes]:
        """`%name: type {attributes} loc(...)`."""
        name = self.new_name()
        self.expect(":")
        shape = self.type()
        attributes = self.dictionary() if self.at("{") else {}
        return (name, shape, self.trailing_location()), attributes

    def arguments(self) -> list[Argument]:
        return [argument for argument, _ in self.enclosed("(", self.argument, ")")]

    @one_level_deeper
    def region(self, arguments: Sequence[Argument] = ()) -> Region:
        """`{ operations }`. Its arguments are given, or follow a label at its start."""
        region, hidden_before = Region(), len(self._hidden)
        with self.in_region():
            self.expect("{")
            if not arguments and self.match(_LABEL):
                arguments = self.arguments() if self.at("(") else ()
                self.expect(":")
            self._regions.append(region)
            for name, shape, location in arguments:
                region.arguments.append(Value(shape, len(self._regions), location))
                self._define(name, region.arguments[-1], self.position)
            while not self.text.startswith("}", self.position):
                region.operations.append(self._operation())
            self._regions.pop()
            self.expect("}")
        while len(self._hidden) > hidden_before:
            name, outer = self._hidden.pop()
            if outer is None:
                del self._visible[name]
            else:
                self._visible[name] = outer
        return region

    def _define_alias(self, alias: re.Match[str]) -> None:
        if alias[1] == "#":
            self.aliases[alias[2]] = self.attribute()
            return
        shape = self.type()
        if not isinstance(shape, Shape):  # Aliases of tuples could double a type's size with each line.
            raise self.error("an alias for a tuple type is not supported", alias.start(), UnsupportedError)
        self.named_types[alias[2]] = shape

    def _operation(self) -> Operation:
        """Most lines repeat an earlier one but for the names of values, and are not parsed again."""
        line = _LINE.match(self.text, start := self.position)
        if line is None:
            return self._finish(*self._parsed(), start)
        results, body, name_start = line["results"], line["body"], line.end("quote")
        end = line.end()
        if " loc(" in body:
            body = body.partition(" loc(")[0]
            end = line.start("body") + len(body) + 1
        pieces = _USE_SPLITTER.split(body)
        key, uses = tuple(pieces[::2]), pieces[1::2]
        if earlier := self._lines.get(key):
            model, signature = earlier
            operands, self.position = [self._use(use, start) for use in uses], end
            operation = Operation(model.name, name_start, operands, model.attributes, model.regions, [])
            return self._finish(operation, signature, results, start)
        operation, signature, _ = self._parsed()
        # A region that names no value, as in `applies stablehlo.add`, is shared too.
        if self.position == end and [self._visible.get(use) for use in uses] == operation.operands:
            self._lines[key] = operation, signature
        return self._finish(operation, signature, results, start)

    def _parsed(self) -> tuple[Operation, Signature, str | None]:
        """An operation without its results, its type, and their names."""
        head = self.require(_HEAD, "an operation")
        operation = Operation(head[3], head.start(3), [], {}, [], [])
        form = _generic_form if head[2] else self._forms.get(operation.name, self._default_form)
        return operation, form(self, operation), head[1]

    def _finish(
        self, operation: Operation, signature: Signature, results: str | None, start: int
    ) -> Operation:
        given = tuple([operand.shape for operand in operation.operands])
        if given != signature.inputs:
            message = f"the operands are {_listed(given)}, but the type says {_listed(signature.inputs)}"
            raise self.error(message, operation.start, VerifyError)
        depth = len(self._regions)
        values = operation.results = [Value(shape, depth) for shape in signature.outputs]
        if results and len(values) == 1 and "," not in results and ":" not in results:
            self._define(results, values[0], start)
        elif results:
            self._name_results(results, values, start)
        operation.location = self.trailing_location()
        return operation

    def _name_results(self, names: str, values: list[Value], start: int) -> None:
        groups = [group.strip().partition(":") for group in names.split(",")]
        count = sum(int(size or 1) for _, _, size in groups)
        if count != len(values):
            raise self.error(f"{count} results are named, but the type has {len(values)}", start)
        remaining = iter(values)
        for name, _, size in groups:
            for index in range(int(size or 1)):
                self._define(f"{name}#{index}" if index else name, next(remaining), start)

    def _define(self, name: str, value: Value, start: int) -> None:
        outer = self._visible.get(name)
        if outer is not None and outer.depth == value.depth:
            raise self.error(f"'{name}' is defined twice", start)
        self._hidden.append((name, outer))
        self._visible[name] = value

    def _use(self, name: str, after: int) -> Value:
        value = self._visible.get(name) or self._visible.get(name.removesuffix("#0"))
        if value is None:
            start = re.compile(rf"{re.escape(name)}(?![\w$.\-#])|$").search(self.text, after)
            message = f"'{name}' is not defined{suggestion(name, list(self._visible)[-1000:])}"
            raise self.error(message, start.start() if start else after)
        if value.depth < len(self._regions):
            for region in self._regions[value.depth :]:
                region.captures[value] = None
        return value


def _generic_form(parser: Parser, operation: Operation) -> Signature:
    """`"name"(operands) <{properties}> (regions) {attributes} : type`."""
    operation.operands = parser.enclosed_operands()
    if parser.accept("<"):
        operation.attributes = parser.dictionary()
        parser.expect(">")
    if parser.accept("("):
        operation.regions = parser.separated(parser.region)
        parser.expect(")")
    if parser.at("{"):
        operation.attributes |= parser.dictionary()
    parser.expect(":")
    return parser.signature()


def _listed(shapes: Sequence[AnyShape]) -> str:
    return f"({', '.join(map(str, shapes))})"
