"""The entry points that the files and shapes of `fusel export` ask for."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fusel.errors import ArgumentError
from fusel.hlo.module import Module
from fusel.hlo.shape import Dims


def read_entry_points(
    files: Sequence[str], shapes: dict[str, list[Dims]], read: Callable[[str, list[Dims]], Module]
) -> Module | dict[str, Module]:
    """`shapes` is by entry point. Those under the empty name are for every one that has none of its own."""
    named = [_split(file) for file in files]
    labels, common = [label for label in shapes if label], shapes.get("", [])
    if len(named) == 1 and not named[0][0]:
        path = named[0][1]
        if not labels:
            return read(path, common)
        if common:
            raise ArgumentError("give every --shape the name of its entry point, or none of them")
        if path == "-" and len(labels) > 1:
            raise ArgumentError("standard input cannot be read for several entry points; give a file")
        named = [(label, path) for label in labels]
    paths: dict[str, str] = {}
    for label, path in named:
        entry = label or re.sub(r"[^A-Za-z0-9_]", "_", Path(path).stem)
        if entry in paths:
            raise ArgumentError(
                f"{paths[entry]} and {path} would both be {entry!r}; name them, as in short={path}"
            )
        paths[entry] = path
    for label in labels:
        if label not in paths:
            raise ArgumentError(f"--shape names {label!r}, but the entry points are {', '.join(paths)}")
    return {entry: read(path, shapes.get(entry, common)) for entry, path in paths.items()}


def _split(file: str) -> tuple[str, str]:
    """The name before an equals sign, if that is no part of the path, and the path."""
    named = re.fullmatch(r"(\w+)=(.+)", file)
    return (named[1], named[2]) if named and not os.path.exists(file) else ("", file)
