"""Links COFF objects into this process, on Windows.

llvmlite has only LLVM's older linker there. That one maps each section by itself, and aborts if they land out
of order or 2 GB apart, as they do among large arrays. Here all of a library is one block.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusel.errors import load_error

_HEADER = struct.Struct("<2xH4xII4x")  # The number of sections, and the place and number of symbols.
_SECTION = struct.Struct("<8s8xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIH2xBB")  # Name, offset, section from 1, class, and how many rows extend it.
_RELOCATION = struct.Struct("<IIH")  # Offset, symbol, type.
_IS_DISCARDED, _HAS_MANY_RELOCATIONS, _IS_WRITTEN = 0x2000A00, 0x1000000, 0x80000000
_EXTERNAL = 2
_ADDRESS, _FROM_START, _FROM_NEXT_BYTE = 1, 3, 4  # The types of relocation that LLVM writes for x86-64.
_POINTER_PREFIX = "__imp_"  # Of a symbol that stands for a word with the address of another.
_JUMP = bytes.fromhex("ff2502000000 cccc")  # To the address in the word after it.
_STUB_BYTES, _PAGE_BYTES = 16, 4096


class Symbol(NamedTuple):
    name: str
    offset: int
    section: int  # From 1; 0 for one that is defined elsewhere.
    is_external: bool


@dataclass
class Section:
    row_offset: int
    name: bytes
    byte_size: int
    content_offset: int  # In the file; 0 for zeros.
    relocations_offset: int
    relocation_count: int
    flags: int
    place: int | None = None  # In the block.


class CoffObject:
    def __init__(self, content: bytes) -> None:
        self.content = content
        section_count, symbols_offset, symbol_count = _HEADER.unpack_from(content)
        rows = range(_HEADER.size, _HEADER.size + section_count * _SECTION.size, _SECTION.size)
        self.sections = [Section(row, *_SECTION.unpack_from(content, row)) for row in rows]
        self._names_offset = symbols_offset + symbol_count * _SYMBOL.size
        self.symbols: dict[int, Symbol] = {}
        table = enumerate(_SYMBOL.iter_unpack(content[symbols_offset : self._names_offset]))
        for number, (name, offset, section, kind, extensions) in table:
            self.symbols[number] = Symbol(self._name(name), offset, section, kind == _EXTERNAL)
            for _ in range(extensions):
                next(table)

    def _name(self, field: bytes) -> str:
        if field[0]:
            return field.rstrip(b"\0").decode("latin-1")
        start = self._names_offset + int.from_bytes(field[4:], "little")
        return self.content[start : self.content.index(0, start)].decode("latin-1")

    def relocations(self, section: Section) -> Iterator[tuple[int, int, int]]:
        start, count = section.relocations_offset, section.relocation_count
        if section.flags & _HAS_MANY_RELOCATIONS:  # The first row has their number, itself included.
            start, count = start + _RELOCATION.size, _RELOCATION.unpack_from(self.content, start)[0] - 1
        return _RELOCATION.iter_unpack(self.content[start : start + count * _RELOCATION.size])

    def placed_symbols(self) -> Iterator[tuple[int, int]]:
        """The number of each symbol that is defined here, and its place in the block."""
        for number, (_, offset, section, _) in self.symbols.items():
            if 0 < section <= len(self.sections) and (start := self.sections[section - 1].place) is not None:
                yield number, start + offset


class Block:
    """Code and constants, a stub for each import, and then, from a new page, what may be written."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        self.objects = list(map(CoffObject, objects))
        self.sections = [s for each in self.objects for s in each.sections if not s.flags & _IS_DISCARDED]
        symbols = [symbol for each in self.objects for symbol in each.symbols.values()]
        defined = {name for name, _, section, is_external in symbols if section and is_external}
        imported = dict.fromkeys(
            name for name, _, section, _ in symbols if not section and name not in defined
        )
        self.stubs = {name: number * _STUB_BYTES for number, name in enumerate(imported)}
        self.byte_size = len(self.stubs) * _STUB_BYTES
        self._place([section for section in self.sections if not section.flags & _IS_WRITTEN])
        self.code_bytes = self.byte_size = self.byte_size + -self.byte_size % _PAGE_BYTES
        self._place([section for section in self.sections if section.flags & _IS_WRITTEN])
        self.exports = {
            each.symbols[number].name: place
            for each in self.objects
            for number, place in each.placed_symbols()
            if each.symbols[number].is_external
        }

    def _place(self, sections: Sequence[Section]) -> None:
        for section in sections:
            alignment = 1 << ((section.flags >> 20 & 15) or 5) - 1
            section.place = self.byte_size + -self.byte_size % alignment
            self.byte_size = section.place + section.byte_size

    def write(self, address: int, find: Callable[[str], int]) -> None:
        """Into zeroed memory. `find` gives the address of an import."""
        memory = memoryview((ctypes.c_char * self.byte_size).from_address(address)).cast("B")

        def outside(name: str) -> int:
            if name in self.exports:
                return self.exports[name]
            stub, target = self.stubs[name], find(name.removeprefix(_POINTER_PREFIX))
            memory[stub : stub + _STUB_BYTES] = _JUMP + target.to_bytes(8, "little")
            return stub + len(_JUMP) * name.startswith(_POINTER_PREFIX)

        for each in self.objects:
            places = dict(each.placed_symbols())  # So each object keeps its own copy of a shared constant.
            for section in each.sections:
                if (start := section.place) is None or not section.content_offset:
                    continue
                content = each.content[section.content_offset : section.content_offset + section.byte_size]
                memory[start : start + section.byte_size] = content
                for offset, symbol, kind in each.relocations(section):
                    if symbol not in places:
                        places[symbol] = outside(each.symbols[symbol].name)
                    _relocate(memory, start + offset, kind, places[symbol], address)


def _relocate(memory: memoryview, place: int, kind: int, target: int, block_address: int) -> None:
    if kind == _FROM_NEXT_BYTE:
        form, origin = "<i", place + 4
    else:
        form, origin = {_FROM_START: ("<I", 0), _ADDRESS: ("<q", -block_address)}[kind]
    struct.pack_into(form, memory, place, struct.unpack_from(form, memory, place)[0] + target - origin)


class CoffLibrary:
    """Gives the address of an export by its name. The code lives as long as this does."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int]) -> None:
        from fusel.system.windows_code import CodeMemory, function_address

        block = Block(objects)
        try:
            self._exports, self._memory = block.exports, CodeMemory(block.byte_size)
            block.write(
                self._memory.address,
                lambda name: imports[name] if name in imports else function_address(name),
            )
            self._memory.make_executable(block.code_bytes)
        except OSError as error:
            raise load_error(error) from None
        for section in block.sections:
            if section.name.startswith(b".pdata") and section.place is not None:
                self._memory.add_unwind_table(section.place, section.byte_size)

    def __getitem__(self, name: str) -> int:
        return int(self._memory.address + self._exports[name])
