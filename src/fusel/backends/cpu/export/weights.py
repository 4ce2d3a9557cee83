"""The weights of an export as one run of bytes, which goes to its file without passing through LLVM."""

import hashlib
import io
import struct
from collections.abc import Iterator

from fusel.native.abi import ALIGNMENT

SECTION = ".rodata.fusel_weights"
LABEL_BYTES = ALIGNMENT

_MAGIC = b"fusel weights 1\n"
_SECTION_TABLE = struct.Struct(
    "<40xQ10xHHH"
)  # Of ELF's header: the offset, row size, rows, row of the names.
_PLACE = struct.Struct("<QQ")  # A section's offset and size,
_PLACE_OFFSET = 24  # and where in its row they are.


class WeightBlock:
    """A label, and then each distinct run of bytes once, aligned for any vector."""

    def __init__(self) -> None:
        self.byte_size = LABEL_BYTES
        self._parts: dict[bytes, tuple[int, memoryview]] = {}  # By digest, with their offsets.

    def add(self, content: memoryview) -> int:
        """Its offset, which equal contents share."""
        digest = hashlib.sha256(content).digest()
        if digest not in self._parts:
            self._parts[digest] = self.byte_size, content
            self.byte_size += len(content) + -len(content) % ALIGNMENT
        return self._parts[digest][0]

    @property
    def label(self) -> bytes:
        """By which an object knows the file that was written with it."""
        return (_MAGIC + hashlib.sha256(b"".join(self._parts)).digest()).ljust(LABEL_BYTES, b"\0")

    def write(self, file: io.BufferedIOBase) -> None:
        file.write(self.label)
        for _, content in self._parts.values():
            file.writelines([content, bytes(-len(content) % ALIGNMENT)])

    def write_into_object(self, file: io.BufferedIOBase, elf: bytes) -> None:
        """Write the object with the block after its end, and its `SECTION` moved there."""
        patched = bytearray(elf + bytes(-len(elf) % ALIGNMENT))
        for row in _rows_of_section(elf):
            _PLACE.pack_into(patched, row + _PLACE_OFFSET, len(patched), self.byte_size)
        file.write(patched)
        self.write(file)


def _rows_of_section(elf: bytes) -> Iterator[int]:
    table, row_bytes, count, names_row = _SECTION_TABLE.unpack_from(elf)
    names, _ = _PLACE.unpack_from(elf, table + names_row * row_bytes + _PLACE_OFFSET)
    for row in range(table, table + count * row_bytes, row_bytes):
        if elf.startswith(f"{SECTION}\0".encode(), names + int.from_bytes(elf[row : row + 4], "little")):
            yield row
