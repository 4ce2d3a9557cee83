"""Which compiler this is. Machine code is reused only by the very compiler that made it.

`import fusel` imports this before any of the compiler, so that an edit made since then can be told.
"""

import os
import sys
import time
from functools import cache

VERSION = "0.1.0"

_IMPORTED_AT = time.time()
_PACKAGE = os.path.dirname(__file__)


def compiler_identity() -> str | None:
    """The version, with a digest of the source, which in a checkout changes without the version.

    None if the files may not be the code that is running: they were edited since the import, or are absent.
    """
    return _identity_with(_own_module_count(len(sys.modules)))


@cache
def _own_module_count(module_count: int) -> int:
    return sum(name.startswith("fusel.") for name in list(sys.modules))


@cache
def _identity_with(own_module_count: int) -> str | None:
    """Only an import brings an edit into the process. Looking at every file costs as much as a cache hit."""
    try:
        identity, paths = _identity(), _source_files(_PACKAGE)
        is_edited = any(_IMPORTED_AT <= os.stat(path).st_mtime <= time.time() for path in paths)
    except OSError:
        return None
    return None if is_edited or not paths else identity


@cache
def _source_files(folder: str) -> list[str]:
    paths = []
    for entry in os.scandir(folder):
        if entry.name.endswith(".py") and entry.name.removesuffix(".py").isidentifier():
            paths.append(entry.path)
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            paths += _source_files(entry.path)
    return sorted(paths)


@cache
def _identity() -> str:
    import hashlib

    import llvmlite

    digest = hashlib.sha256()
    for path in _source_files(_PACKAGE):
        with open(path, "rb", buffering=0) as file:
            digest.update(b"\0".join([os.fsencode(path.removeprefix(_PACKAGE)), file.read(), b""]))
    return f"fusel {VERSION} {digest.hexdigest()} llvmlite {llvmlite.__version__}"
