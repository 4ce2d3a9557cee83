"""A unit of compilation: functions and constant data for one target, as LLVM text.

Symbols are chosen by fusel, never by the program being compiled, so they need no quoting.
"""

from collections.abc import Callable, Hashable, Sequence

from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import Type


class Unit:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._functions: dict[str, tuple[Builder, bool]] = {}
        self._declarations: dict[str, str] = {}
        self._data: dict[bytes, str] = {}
        self._constants: list[str] = []
        self._shared: dict[Hashable, str] = {}
        self.imports: dict[int, str] = {}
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
            self._shared[key] = f"shared{len(self._shared)}"
            write(self.define(self._shared[key], parameters, result))
        return self._shared[key]

    def declare(self, name: str, parameters: Sequence[Type], result: Type | None) -> None:
        if name not in self._declarations:
            types = ", ".join(type.text for type in parameters)
            self._declarations[name] = f"declare {result.text if result else 'void'} @{name}({types})"

    def data(self, content: bytes) -> str:
        """A reference, for `Function.symbol`, to read-only bytes aligned for any vector."""
        return self._data.setdefault(content, f"@data{len(self._data)}")

    def import_address(self, address: int) -> str:
        """A reference to something in this process. The text only numbers it; `Library` takes `imports`."""
        return "@" + self.imports.setdefault(address, f"fusel_import{len(self.imports)}")

    def define_constant(self, name: str, type: Type, value: int) -> None:
        """A number that code may load before its value is known."""
        self._constants.append(f"@{name} = private constant {type.text} {type.literal(value)}")

    def define_zeros(self, name: str, byte_size: int, alignment: int) -> None:
        """Writable memory that starts as zeros."""
        self._constants.append(
            f"@{name} = internal global [{byte_size} x i8] zeroinitializer, align {alignment}"
        )

    def define_section(self, name: str, section: str, content: bytes) -> None:
        """Read-only bytes in a section of the object that holds nothing else."""
        self._constants.append(
            f'@{name} = internal constant {_array(content)}, section "{section}", align 64'
        )

    def define_machine_code(self, name: str, parameters: Sequence[Type], result: Type, code: bytes) -> None:
        """A whole function, for instructions that LLVM has no name for."""
        types = ", ".join(type.text for type in parameters)
        header = f"internal {result.text} @{name}({types}) naked noinline nounwind prologue {_array(code)}"
        self._declarations[name] = f"define {header} {{\nunreachable\n}}"

    def text(self) -> str:
        parts = [f'target triple = "{self.target.triple}"', *self._constants]
        parts += [f"@{name} = external global i8" for name in self.imports.values()]
        for content, ref in self._data.items():
            parts.append(f"{ref} = private unnamed_addr constant {_array(content)}, align 64")
        parts += [text for name, text in self._declarations.items() if name not in self._functions]
        for name, (function, is_exported) in self._functions.items():
            result = function.result.text if function.result else "void"
            parameters = ", ".join(map(str, function.parameters))
            header = self._header(name, f"{result} @{name}({parameters})", is_exported)
            parts.append(f"define {header} {{\n{function.body_text()}\n}}")
        return "\n".join(parts) + "\n"

    def _header(self, name: str, signature: str, is_exported: bool) -> str:
        return f"{'' if is_exported else 'internal '}{signature} nounwind{self.attributes}"


def _array(content: bytes) -> str:
    escaped = "\\" + content.hex("\\") if content else ""
    return f'[{len(content)} x i8] c"{escaped}"'
