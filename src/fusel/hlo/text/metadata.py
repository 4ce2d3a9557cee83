"""Source locations as text: `metadata={...}`, and the stack-frame tables that it may refer to."""

import re

from fusel.hlo.module import Metadata, Place
from fusel.hlo.places import from_stack
from fusel.hlo.text.lexical import STRING, inside, parse_integer, quote, unquote

_DEEPEST_STACK = 200
_TABLE = re.compile(r"\s*+(FileNames|FunctionNames|FileLocations|StackFrames)(?=\s)")
_ROW = re.compile(rf"\s*+([0-9]++)\s++({STRING}|\{{[^{{}}]*+\}})", re.DOTALL)
_FIELD = re.compile(rf'(\w++)\s*+(?:=\s*+({STRING}|[^\s"]*+))?|{STRING}', re.DOTALL)


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(inside(text)))


class MetadataReader:
    """Reads the metadata of one module."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], str] = {}
        self._known: dict[str, Metadata | None] = {}

    def read_tables(self, text: str, position: int) -> int:
        """Take in any tables at `position`, and return the offset after them."""
        while table := _TABLE.match(text, position):
            position = table.end()
            while row := _ROW.match(text, position):
                self._rows[table[1], row[1]] = row[2]
                position = row.end()
        return position

    def parse(self, text: str) -> Metadata | None:
        if text not in self._known:
            fields = _fields(text)
            metadata = from_stack(
                unquote(fields.get("op_name", '""')), self._stack(fields.get("stack_frame_id"))
            )
            if "source_file" in fields or "source_line" in fields:
                path, line = fields.get("source_file", '""'), fields.get("source_line", "0")
                metadata = Metadata(metadata.op_name, unquote(path), parse_integer(line))
            self._known[text] = None if metadata == Metadata() else metadata
        return self._known[text]

    def _stack(self, number: str | None) -> list[Place]:
        """An excerpt of a dump may refer to tables that it lacks; it then has no source lines."""
        stack: list[Place] = []
        while number and len(stack) < _DEEPEST_STACK and (row := self._rows.get(("StackFrames", number))):
            frame = _fields(row)
            place = _fields(self._rows.get(("FileLocations", frame.get("file_location_id", "")), "{}"))
            if name := unquote(self._rows.get(("FileNames", place.get("file_name_id", "")), '""')):
                stack.append(Place(name, parse_integer(place.get("line", "0"))))
            number = str(parse_integer(frame.get("parent_frame_id", "0")) - 1)  # XLA prints it one too high.
        return stack


def print_metadata(metadata: Metadata) -> str:
    fields = [
        f"op_name={quote(metadata.op_name)}" if metadata.op_name else "",
        f"source_file={quote(metadata.source_file)}" if metadata.source_file else "",
        f"source_line={metadata.source_line}" if metadata.source_line else "",
    ]
    return f"{{{' '.join(filter(None, fields))}}}"
