"""The disk cache of compiled programs. Whatever goes wrong with it costs a compile and nothing else.

An entry is one container, renamed into place, so there are no locks to go stale. It is code: it is used only
if this user alone could have written it, and if it names the key that was asked for.
"""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from fusel.compiler.store.container import Content, read_container, write_container
from fusel.compiler.store.files import PARTIAL_PATTERN, replacing
from fusel.compiler.store.image_sections import code_origin, decode_code, encode_code
from fusel.compiler.unbound import Unbound
from fusel.errors import FuselError
from fusel.native.target import Target
from fusel.system import host

# A key's first digit names one of 16 shelves. Each is bounded alone, so that a write looks at few files.
_SHELF_BYTES = 64 << 20
_SHELF_ENTRIES = 512
# Functions have 16 shelves of their own, so that they never drive programs out.
_FUNCTION_SHELF_BYTES, _FUNCTION_BYTES = 8 << 20, 1 << 20
_ABANDONED_SECONDS = 3600
_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.fusel|({PARTIAL_PATTERN})")


class Entry:
    """The place of the code that `digest` names. Without one, or with the cache off, it stays empty."""

    def __init__(
        self, digest: Callable[[], bytes] | None, target: Target, *, is_function: bool = False
    ) -> None:
        self._target = target
        self._path: Path | None = None
        self._is_function = is_function
        if digest and (folder := _cache_folder()) and (origin := code_origin(target)):
            key = hashlib.sha256(origin + b"\0" + digest()).hexdigest()
            self._path = folder / (f"functions-{key[0]}" if is_function else key[0]) / f"{key}.fusel"

    def fetch(self) -> Unbound | None:
        with suppress(OSError, FuselError):
            return decode_code(sections, self._target) if (sections := self._read()) else None
        return None

    def store(self, code: Unbound) -> None:
        if self._path:
            self._write(encode_code(code, self._target))

    def fetch_object(self) -> bytes | None:
        with suppress(OSError, FuselError):
            return bytes(self._read().get("object", b"")) or None
        return None

    def store_object(self, object_code: bytes) -> None:
        self._write({"object": object_code})

    def _read(self) -> Mapping[str, memoryview]:
        return _fetch(self._path) if self._path else {}

    def _write(self, sections: Mapping[str, Content]) -> None:
        if not (path := self._path):
            return
        with suppress(OSError):
            if not self._is_function:
                _store(path, sections, _SHELF_BYTES)
                _evict(path.parent, _SHELF_BYTES)
                return
            _store(path, sections, _FUNCTION_BYTES)
            if path.name[1] == "0":  # A program has hundreds, so only one in 16 looks at its shelf.
                _evict(path.parent, _FUNCTION_SHELF_BYTES)


def digest_text(text: str | bytes | bytearray) -> bytes:
    if isinstance(text, str):
        return b"str" + hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return b"bytes" + hashlib.sha256(text).digest()


def cached_object(name: str, target: Target, write: Callable[[Target], str]) -> bytes:
    """Code of fusel's own, whose LLVM text is written only if the cache lacks it.

    Unlike a program, it may know how this Python lays out its objects.
    """
    name = f"{sys.implementation.cache_tag} {EXTENSION_SUFFIXES[0]} {name}"
    entry = Entry(name.encode, target)
    if (object_code := entry.fetch_object()) is None:
        from fusel.native.emission import emit_object

        entry.store_object(object_code := emit_object(write(target), target))
    return object_code


def is_cache_on() -> bool:
    return os.environ.get("FUSEL_CACHE", "").strip().lower() not in ("0", "off", "false", "no")


def _cache_folder() -> Path | None:
    if not is_cache_on():
        return None
    if chosen := os.environ.get("FUSEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    with suppress(RuntimeError):
        folder = platformdirs.user_cache_path("fusel")
        if folder.is_absolute():  # It starts with a literal ~ for a user who has no home.
            return folder
    return None


def _fetch(path: Path) -> Mapping[str, memoryview]:
    with host.open_trusted(path) as file:
        sections = read_container(file)
    with suppress(OSError):
        os.utime(path)  # Eviction goes by this.
    return sections if bytes(sections.get("key", b"")) == path.stem.encode() else {}


def _store(path: Path, sections: Mapping[str, Content], most_bytes: int) -> None:
    if not sections or sum(map(len, sections.values())) >= most_bytes:
        return
    path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    with replacing(path, is_private=True) as file:
        write_container(file, {"key": path.stem.encode(), **sections})


def _evict(shelf: Path, most_bytes: int) -> None:
    """Keep the most recently used entries that fit. Files that are not fusel's are left alone."""
    entries = []
    for name in os.listdir(shelf):
        if own := _OWN_FILE.fullmatch(name):
            with suppress(OSError):  # Another process may be evicting too.
                status = os.lstat(path := os.path.join(shelf, name))
                if own[1] and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(path)
                else:
                    entries.append((status.st_mtime_ns, status.st_size, path))
    kept_bytes = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        kept_bytes += size
        if count > _SHELF_ENTRIES or kept_bytes > most_bytes:
            with suppress(OSError):
                os.unlink(path)
