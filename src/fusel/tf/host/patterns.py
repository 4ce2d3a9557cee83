"""Regular expressions, matched by RE2 as in TensorFlow, and so in linear time."""

import re
from functools import lru_cache
from typing import Any

from fusel.errors import ExecutionError
from fusel.hlo.dtype import Array
from fusel.tf.formats.schema import library
from fusel.tf.host.definition import Context, each, on_strings

_REFERENCE = re.compile(rb"(?s)\\(.?)")
_CHARACTER = re.compile(rb"(?s).?[\x80-\xbf]*")


@lru_cache(256)
def _compiled(pattern: bytes) -> Any:
    re2 = library("re2")
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = b"".join(error.args).decode(errors="replace")
        raise ExecutionError(f"{pattern[:200]!r} is not a pattern of RE2: {reason}") from None


def _full_match(x: Array, pattern: bytes) -> Array:
    fullmatch = _compiled(pattern).fullmatch
    return each(lambda text: fullmatch(text) is not None, x, dtype=bool)


def _replace(context: Context, x: Array, pattern: bytes, rewrite: bytes) -> Array:
    """The binding's own `sub` has Python's rules for empty matches and for the rewrite, not RE2's."""
    compiled, is_global = _compiled(pattern), context.attr("replace_global", True)
    search, references = compiled.search, _REFERENCE.findall(rewrite)
    if any(name.isdigit() and int(name) > compiled.groups for name in references):
        return x

    def expanded(match: Any) -> bytes:
        """It ends at an escape that means nothing."""
        first, *rest = _REFERENCE.split(rewrite)
        for name, after in zip(rest[::2], rest[1::2], strict=True):
            if not name.isdigit() and name != b"\\":
                break
            first += (name if name == b"\\" else match[int(name)] or b"") + after
        return bytes(first)

    def replaced(text: bytes) -> bytes:
        pieces, copied, position, last_end = list[bytes](), 0, 0, -1
        while position <= len(text) and (match := search(text, position)):
            start, end = match.span()
            if start == end == last_end:  # An empty match may not touch the one before it.
                position = max(_CHARACTER.match(text, position).end(), position + 1)  # type: ignore[union-attr]
                continue
            pieces += text[copied:start], expanded(match) if references else rewrite
            copied = position = last_end = end
            if not is_global:
                break
        return b"".join(pieces) + text[copied:]

    distinct = {text: replaced(text) for text in set(x.flat)}
    return each(distinct.__getitem__, x)


KERNELS = {
    "RegexFullMatch": on_strings(lambda c, x, pattern: _full_match(x, pattern.item())),
    "RegexReplace": on_strings(lambda c, x, pattern, rewrite: _replace(c, x, pattern.item(), rewrite.item())),
    "StaticRegexFullMatch": on_strings(lambda c, x: _full_match(x, c.attr("pattern"))),
    "StaticRegexReplace": on_strings(lambda c, x: _replace(c, x, c.attr("pattern"), c.attr("rewrite"))),
}
