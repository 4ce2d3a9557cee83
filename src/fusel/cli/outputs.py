"""Keeps a command from writing over what it reads."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from fusel.errors import ArgumentError

_MODEL_PARTS = ("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "variables", "assets")


def require_apart(inputs: Iterable[str], outputs: Sequence[str | None]) -> None:
    """Files are compared, not names, so links and other spellings count. A device or a pipe loses nothing."""
    named = [path for path in outputs if path and (os.path.isfile(path) or not os.path.exists(path))]
    if len(set(map(os.path.realpath, named))) < len(named):
        raise ArgumentError(f"two outputs would both be written to {named[-1]}; choose another name for one")
    existing = list(filter(os.path.isfile, named))
    for source in inputs if existing else ():
        for status in _files_of(source):
            for path in existing:
                if os.path.samestat(status, os.stat(path)):
                    raise ArgumentError(f"writing {path} would replace an input; choose another name")


def _files_of(source: str) -> Iterator[os.stat_result]:
    """Whatever cannot be read is left for its reader to report."""
    with suppress(OSError, ValueError):
        if source == "-":
            yield os.fstat(sys.stdin.fileno())
        elif not os.path.isdir(source):
            yield os.stat(source)
        else:
            for part in (os.path.join(source, name) for name in _MODEL_PARTS):
                within = (os.path.join(folder, name) for folder, _, names in os.walk(part) for name in names)
                yield from map(os.stat, filter(os.path.exists, (part, *within)))
