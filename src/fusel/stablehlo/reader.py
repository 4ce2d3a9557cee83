"""StableHLO text to a verified HLO module.

Only the functions that `main` reaches are translated. Every result is checked against the type that the
text declares, so a translation that disagrees with StableHLO is an error and never a wrong program.
"""

import inspect
import re
from bisect import bisect
from collections.abc import Container, Iterator, Mapping
from itertools import accumulate, islice

from fusel.errors import FuselError, ParseError, UnsupportedError, VerifyError
from fusel.forks import cached_property
from fusel.hlo import limits, ops
from fusel.hlo.dtype import Array
from fusel.hlo.meshes import Mesh, parse_mesh
from fusel.hlo.module import Computation, Donation, Instruction, Metadata, Module
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.shape import Shape
from fusel.hlo.text.source import Span, suggestion
from fusel.hlo.verifier import verify, verify_donations
from fusel.native.float_mode import standard_mode
from fusel.stablehlo.rules import arrays, chlo, control, devices, dynamic, reductions
from fusel.stablehlo.site import Fields, Results, Rule, Site, have_types
from fusel.stablehlo.syntax.literals import array_from_hex
from fusel.stablehlo.syntax.pretty import parse_program
from fusel.stablehlo.syntax.tree import (
    Attributes,
    Location,
    Opaque,
    Operation,
    Program,
    Region,
    Resource,
    Signature,
)

RULES = arrays.RULES | chlo.RULES | control.RULES | devices.RULES | dynamic.RULES | reductions.RULES
SPECIAL_FUNCTIONS = chlo.SPECIAL_FUNCTIONS

_TERMINATORS = ("func.return", "sdy.return", "stablehlo.return")
_DEVICE_COUNTS = {"mhlo.num_replicas": "replica_count", "mhlo.num_partitions": "num_partitions"}


@standard_mode()
def parse_stablehlo(
    text: str, path: str = "<text>", detached: Mapping[str, Array] | None = None, *, is_verified: bool = False
) -> Module:
    """Read a module in pretty or generic form. Its root is a tuple unless `main` has just one result.

    `detached` has the bytes of constants that are not in the text, by the custom call that stands for each.
    If MLIR has verified the program, it is enough that each result has its declared type.
    """
    limits.check_file_size(len(text))
    translation = Translation(parse_program(text, path), detached or {})
    try:
        return translation.module(is_verified)
    except FuselError as error:
        # The innermost operation that was being translated is the cause.
        operation = translation.active[-1] if translation.active else None
        start = operation.start if operation else 0
        name = re.compile(r"[\w.\-]*").match(text, start)
        located = type(error)(f"{operation.name}: {error}") if operation else error
        raise Span(path, text, start, name.end() if name else start).locate(located) from None


class Translation:
    # Operations whose rules look only at types, attributes and regions.
    repeatable: Container[str] = frozenset((*arrays.RULES, "stablehlo.reduce"))

    def __init__(self, program: Program, detached: Mapping[str, Array]) -> None:
        self.program = program
        self.detached = detached
        self.module_attributes: Attributes = {}
        self.meshes: dict[str, Mesh] = {}
        self.active: list[Operation] = []  # Outermost first.
        self._symbols: dict[str, Operation] = {}
        self._functions: dict[str, Computation] = {}
        self._depth = 0
        # What a line became, by the identity of its attributes, which equal lines share.
        self._chains: dict[int, list[Instruction]] = {}

    def declare_all(self) -> str:
        """The name of the entry."""
        operations = self.program.operations
        if len(operations) == 1 and operations[0].name == "builtin.module":
            self.module_attributes = operations[0].attributes
            operations = [inner for region in operations[0].regions for inner in region.operations]
        for operation in operations:
            self._declare(operation)
        return "main" if "main" in self._symbols or len(self._symbols) != 1 else next(iter(self._symbols))

    def module(self, is_verified: bool) -> Module:
        main = self.declare_all()
        fields = Fields(self.module_attributes)
        module = Module(fields.get("sym_name", str, main), self.function(main), path=self.program.path)
        self._name_parameters(module.entry, self._symbols[main].regions[0])
        for attribute, name in _DEVICE_COUNTS.items():
            if (count := fields.get(attribute, int, 1)) != 1:
                module.header[name] = str(count)
        self.active.append(self._symbols[main])
        module.donations = tuple(_donations(self._symbols[main], module.entry))
        limits.check_module(module)
        (verify_donations if is_verified else verify)(module)
        return module

    def body(self, name: str) -> Region:
        definition = self._symbols.get(name)
        if definition is None:
            raise ParseError(f"there is no function '@{name}'{suggestion(name, self._symbols)}")
        if definition in self.active:
            raise UnsupportedError(f"'@{name}' calls itself, and HLO has no recursion")
        if len(definition.regions) != 1 or not definition.regions[0].operations:
            self.active.append(definition)
            raise ParseError(f"'@{name}' has no body")
        return definition.regions[0]

    def function(self, name: str) -> Computation:
        if name in self._functions:
            return self._functions[name]
        body, definition = self.body(name), self._symbols[name]
        self.active.append(definition)
        signature = Fields(definition.attributes).get("function_type", Signature)
        site = Site(self, name)
        results = site.run(body, body.arguments, site.parameters(signature.inputs))
        if tuple(result.shape for result in results) != signature.outputs:
            raise VerifyError(f"'@{name}' returns {_types(results)}, which is not what it declares")
        self.active.pop()
        self._functions[name] = site.finish(site.joined(results))
        return self._functions[name]

    def resource(self, resource: Resource) -> Array:
        if resource.name not in self.program.resources:
            raise ParseError(
                f"the data of the constant '{resource.name}' is not in the text; print the module with its"
                " constants in full, as jax.jit(f).lower(...).as_text() does"
            )
        return array_from_hex(self.program.resources[resource.name], resource.shape, header_bytes=4)

    @one_level_deeper
    def translate(self, site: Site, region: Region) -> list[Instruction]:
        if not region.operations or region.operations[-1].name not in _TERMINATORS:
            raise ParseError("a region must end with a return")
        self._depth += 1
        limits.check_nesting(self._depth, "calls and regions", limits.MAX_CALL_DEPTH)
        for operation in region.operations[:-1]:
            if chain := self._chains.get(id(operation.attributes)):
                self._repeat(site, operation, chain)
                continue
            self.active.append(operation)
            self._apply(site, operation)
            self.active.pop()
        self._depth -= 1
        return [site.values[value] for value in region.operations[-1].operands]

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self.program.text)]

    def _declare(self, operation: Operation) -> None:
        self.active.append(operation)
        if operation.name == "func.func":
            name = Fields(operation.attributes).get("sym_name", str)
            if self._symbols.setdefault(name, operation) is not operation:
                raise ParseError(f"'@{name}' is defined twice")
        elif operation.name != "sdy.mesh" or operation.results:
            raise ParseError("a module holds only functions and meshes")
        else:
            fields = Fields(operation.attributes)
            self.meshes[fields.get("sym_name", str)] = parse_mesh(fields.get("mesh", Opaque).text)
        self.active.pop()

    def _metadata(self, location: Location) -> Metadata | None:
        found = self.program.aliases.get(location) if isinstance(location, str) else location
        return found if isinstance(found, Metadata) and (found.op_name or found.source_file) else None

    def _name_parameters(self, entry: Computation, body: Region) -> None:
        """JAX gives the path of each argument, such as `params['w']`, as its location."""
        for parameter, argument in zip(entry.parameters, body.arguments, strict=True):
            if metadata := self._metadata(argument.location):
                words = re.findall("[A-Za-z0-9_]+", metadata.op_name)
                parameter.metadata, parameter.name = metadata, "_".join(words) or parameter.name

    def results(self, site: Site, operation: Operation, operands: list[Instruction]) -> Results:
        rule = RULES.get(operation.name)
        if rule is None:
            raise UnsupportedError(f"unknown operation{suggestion(operation.name, RULES)}")
        _check_operand_count(rule, len(operands))
        return rule(site, *operands)

    def _repeat(self, site: Site, operation: Operation, chain: list[Instruction]) -> None:
        values = site.values
        operands = [values[operand] for operand in operation.operands]
        key = _constant_key(chain, operands)
        if (made := site.constants.get(key)) is None:
            line = bisect(self._line_ends, operation.start) + 1
            metadata = site.metadata = self._metadata(operation.location) if operation.location else None
            for model in chain:
                made = Instruction(model.op, model.shape, operands, model.attrs, model.called, "", metadata)
                made.line, operands = line, [site.computation.add(made)]
            assert made
            if key:
                site.constants[key] = made
        values[operation.results[0]] = made

    def _apply(self, site: Site, operation: Operation) -> None:
        site.metadata = self._metadata(operation.location)
        site.operation, site.fields = operation, Fields(operation.attributes)
        values, built = site.values, site.computation.instructions
        count, operands = len(built), [values[operand] for operand in operation.operands]
        results = self.results(site, operation, operands)
        line = bisect(self._line_ends, operation.start) + 1
        made = list(islice(reversed(built), len(built) - count))[::-1]
        for instruction in made:
            instruction.line = line
        if isinstance(results, Instruction):
            results = [results] if len(operation.results) == 1 else site.unpack(results)
        if operation.name in self.repeatable and _is_chain(operands, made, results):
            self._chains[id(operation.attributes)] = made
            if key := _constant_key(made, operands):
                site.constants[key] = made[-1]
        if not have_types(results, operation.results):
            declared = ", ".join(str(value.shape) for value in operation.results)
            raise VerifyError(f"the result is {_types(results)}, but the type says ({declared})")
        values.update(zip(operation.results, results, strict=True))


def _is_chain(operands: list[Instruction], made: list[Instruction], results: list[Instruction]) -> bool:
    """Whether the first takes the operands, each other one takes only the one before, and the last is all."""
    if not made or made[-1:] != results or not isinstance(made[-1].shape, Shape):
        return False
    taken = tuple(operands)
    for instruction in made:
        if instruction.operands != taken:
            return False
        taken = (instruction,)
    return True


def _constant_key(chain: list[Instruction], operands: list[Instruction]) -> tuple[Instruction, ...]:
    """For a constant or its broadcast, which a computation needs only once. Many of JAX's lines are."""
    first = chain[0]
    is_constant = first.op is ops.CONSTANT or (first.op is ops.BROADCAST and operands[0].op is ops.CONSTANT)
    return (first, *operands) if is_constant else ()


def _check_operand_count(rule: Rule, count: int) -> None:
    """A rule's parameters, after the site, are the operands that it takes."""
    needed, takes_more = rule.__code__.co_argcount - 1, rule.__code__.co_flags & inspect.CO_VARARGS
    if count < needed or (count > needed and not takes_more):
        raise VerifyError(f"takes {'at least ' if takes_more else ''}{needed} operands, not {count}")


def _donations(main: Operation, entry: Computation) -> Iterator[Donation]:
    fields = Fields(main.attributes)
    outputs = fields.get("function_type", Signature).outputs
    first_leaves = list(accumulate((len(shape.leaves) for shape in outputs), initial=0))
    leaf = 0
    for parameter, marks in zip(entry.parameters, fields.get("arg_attrs", list, []), strict=False):
        count = len(parameter.shape.leaves)
        if isinstance(marks, dict) and "tf.aliasing_output" in marks:
            output = Fields(marks).get("tf.aliasing_output", int)
            if output not in range(len(outputs)):
                raise VerifyError(
                    f"argument {parameter.attrs.number} cannot share memory with result {output}"
                )
            yield from (Donation(leaf + n, first_leaves[output] + n) for n in range(count))
        elif isinstance(marks, dict) and marks.get("jax.buffer_donor"):
            yield from map(Donation, range(leaf, leaf + count))
        leaf += count


def _types(values: list[Instruction]) -> str:
    return f"({', '.join(str(value.shape) for value in values)})"
