"""The text of the files that a program cites. A program may name any file, so only source is ever read."""

import linecache
import os
from collections.abc import Sequence

from fusel.hlo.module import Place

_SUFFIXES = (".py", ".hlo", ".mlir")
_LARGEST_BYTES = 2 << 20


def source_lines(path: str) -> Sequence[str]:
    """Empty if they are not to be had. A notebook's cells are in Python's cache, and in no file."""
    is_file = path.endswith(_SUFFIXES) and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_BYTES
    if is_file:
        linecache.checkcache(path)
    return linecache.getlines(path) if is_file or path in linecache.cache else ()


def source_line(place: Place | None) -> str:
    lines = source_lines(place.path) if place else ()
    return lines[place.line - 1] if place and 0 < place.line <= len(lines) else ""
