"""Keeps the machine code of functions between programs, in this process and in the disk cache.

The key is a function's LLVM text, which holds all that it calls by names made from their content. So a
program with another size or an edited line gives LLVM only what is new.
"""

from collections import OrderedDict

from fusel.compiler.store.cache import Entry, digest_text, is_cache_on
from fusel.native.target import Target

_MOST_IN_MEMORY, _MOST_BYTES = 2048, 32 << 10  # Most have about 2 KB.
_recent: OrderedDict[tuple[Target, bytes], bytes] = OrderedDict()


class KeptObjects:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._is_on = is_cache_on()

    def fetch(self, text: str) -> bytes | None:
        if not self._is_on:
            return None
        digest = digest_text(text)
        object_code = _recent.pop((self._target, digest), None) or self._entry(digest).fetch_object()
        if object_code:
            self._remember(digest, object_code)
        return object_code

    def keep(self, text: str, object_code: bytes) -> None:
        if self._is_on:
            self._remember(digest := digest_text(text), object_code)
            self._entry(digest).store_object(object_code)

    def _entry(self, digest: bytes) -> Entry:
        return Entry(lambda: digest, self._target, is_function=True)

    def _remember(self, digest: bytes, object_code: bytes) -> None:
        if len(object_code) <= _MOST_BYTES:
            _recent[self._target, digest] = object_code
        if len(_recent) > _MOST_IN_MEMORY:
            _recent.popitem(last=False)
