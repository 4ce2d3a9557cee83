"""A unit of compilation: functions and constant data for one target, as LLVM text.

Symbols are chosen by fusel, never by the program being compiled, so they need no quoting. Data and shared
functions are named by their content, so equal code has equal text in any program.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import Type

_SYMBOL = re.compile(r"@([\w.$]+)")


class Unit:
    def __init__(self, target: Target, on_settled: Callable[[Builder], None] | None = None) -> None:
        """`on_settled` is given each new function that is named by its content."""
        self.target = target
        self._on_settled = on_settled
        self._functions: dict[str, tuple[Builder, bool]] = {}
        self._declarations: dict[str, str] = {}
        self._data: dict[bytes, str] = {}
        self._globals: dict[str, str] = {}
        self._shared: dict[Hashable, str] = {}
        self.is_cold = False  # Whether every function is.
        self.attributes = ""  # LLVM's, for every function.

    def define(
        self, name: str, parameters: Sequence[Type], result: Type | None = None, *, is_exported: bool = False
    ) -> Builder:
        assert name not in self._functions, name
        function = Builder(self, name, parameters, result)
        self._functions[name] = function, is_exported
        return function

    def export_only(self, *symbols: str) -> None:
        """Make every other function private."""
        self._functions = {
            name: (function, name in symbols) for name, (function, _) in self._functions.items()
        }

    def shared_function(
        self, key: Hashable, parameters: Sequence[Type], result: Type | None, write: Callable[[Builder], None]
    ) -> str:
        """The name of a private function that `write` fills in, only the first time that `key` is seen."""
        if key not in self._shared:
            write(function := self.draft(parameters, result))
            self._shared[key] = self.settle(function)
        return self._shared[key]

    def has_shared(self, key: Hashable) -> bool:
        return key in self._shared

    def draft(self, parameters: Sequence[Type], result: Type | None) -> Builder:
        """A function that gets its name from `settle`, once it is written."""
        return Builder(self, "", parameters, result)

    def settle(self, function: Builder, *, is_exported: bool = False) -> str:
        function.close()
        function.name = ("cold" if function.is_cold else "hot") + _digest(
            self._definition(function, is_exported=True).encode()
        )
        if function.name not in self._functions:
            self._functions[function.name] = function, is_exported
            if self._on_settled:
                self._on_settled(function)
        return function.name

    @property
    def functions(self) -> list[Builder]:
        return [function for function, _ in self._functions.values()]

    def declare(self, name: str, parameters: Sequence[Type], result: Type | None) -> None:
        if name not in self._declarations:
            self._declarations[name] = _declaration(name, parameters, result)

    def data(self, content: bytes) -> str:
        """A reference, for `Function.symbol`, to read-only bytes aligned for any vector."""
        if content not in self._data:
            name = self._data[content] = "d" + _digest(content)
            self._globals[name] = f"@{name} = private unnamed_addr constant {_array(content)}, align 64"
        return "@" + self._data[content]

    def import_symbol(self, name: str) -> str:
        """A reference to something in this process, whose address `Library` is given under this name."""
        self._globals[name] = f"@{name} = {self.target.import_linkage} global i8"
        return f"@{name}"

    def define_constant(self, name: str, type: Type, value: int) -> None:
        """A number that code may load before its value is known."""
        self._globals[name] = f"@{name} = private constant {type.text} {type.literal(value)}"

    def define_zeros(self, name: str, byte_size: int, alignment: int) -> None:
        """Writable memory that starts as zeros."""
        self._globals[name] = (
            f"@{name} = internal global [{byte_size} x i8] zeroinitializer, align {alignment}"
        )

    def define_section(self, name: str, section: str, content: bytes) -> None:
        """Read-only bytes in a section of the object that holds nothing else."""
        self._globals[name] = f'@{name} = internal constant {_array(content)}, section "{section}", align 64'

    def define_machine_code(self, name: str, parameters: Sequence[Type], result: Type, code: bytes) -> None:
        """A whole function, for instructions that LLVM has no name for."""
        types = ", ".join(type.text for type in parameters)
        header = f"internal {result.text} @{name}({types}) naked noinline nounwind prologue {_array(code)}"
        self._declarations[name] = f"define {header} {{\nunreachable\n}}"

    def text(self) -> str:
        declarations = (text for name, text in self._declarations.items() if name not in self._functions)
        definitions = (self._definition(*each) for each in self._functions.values())
        return self._module([*self._globals.values(), *declarations, *definitions])

    def text_of(self, functions: Collection[Builder]) -> str:
        """A module of just these, all exported, to be linked with others. It has its own copy of its data."""
        definitions = [self._definition(function, is_exported=True) for function in functions]
        own = {function.name for function in functions}
        used = (name for text in definitions for name in _SYMBOL.findall(text) if name not in own)
        return self._module([*map(self._outside, dict.fromkeys(used)), *definitions])

    def _outside(self, name: str) -> str:
        if name in self._functions:
            function = self._functions[name][0]
            return _declaration(name, (each.type for each in function.parameters), function.result)
        return self._globals.get(name) or self._declarations[name]

    def _module(self, parts: Iterable[str]) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *parts, ""])

    def _definition(self, function: Builder, is_exported: bool) -> str:
        result = function.result.text if function.result else "void"
        signature = (
            f"{result} @{function.name}({', '.join(map(str, function.parameters))}){function.attributes}"
        )
        return f"define {self._header(function.name, signature, is_exported)} {{\n{function.body_text()}\n}}"

    def _header(self, name: str, signature: str, is_exported: bool) -> str:
        attributes = self.target.function_attributes + self.attributes
        return f"{'' if is_exported else 'internal '}{signature} nounwind{attributes}"


def _array(content: bytes) -> str:
    escaped = "\\" + content.hex("\\") if content else ""
    return f'[{len(content)} x i8] c"{escaped}"'


def _declaration(name: str, parameters: Iterable[Type], result: Type | None) -> str:
    return (
        f"declare {result.text if result else 'void'} @{name}({', '.join(each.text for each in parameters)})"
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
