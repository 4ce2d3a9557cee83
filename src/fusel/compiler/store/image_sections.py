"""A program's code as sections of a container: JSON for its records, and one section for each run of bytes.

These sections are decoded only by the compiler that wrote them, and only for the same CPU. So they simply
follow the fields of the dataclasses, and are free to change with them.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, get_args, get_type_hints

import numpy as np

from fusel.compiler.store.container import Content
from fusel.compiler.unbound import Unbound
from fusel.hlo.dtype import Array, DType
from fusel.native.target import Target
from fusel.release import compiler_identity


def encode_code(code: Unbound, target: Target) -> dict[str, Content]:
    """No sections at all if it cannot be told which compiler this is."""
    origin = code_origin(target)
    if origin is None:
        return {}
    sections: dict[str, Content] = {}
    records = json.dumps(_encode(sections, code), separators=(",", ":"), default=int)
    return {"origin": origin, "image": records.encode(), **sections}


def _encode(sections: dict[str, Content], value: Any) -> Any:
    """A list is a tag followed by what it is made from."""
    encode = partial(_encode, sections)
    if isinstance(value, tuple):
        return ["tuple", *map(encode, value)]
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if isinstance(value, bytes | memoryview):
        name = f"bytes{len(sections)}"
        sections[name] = value
        return ["bytes", name]
    if isinstance(value, np.ndarray):
        return ["array", encode(DType.of(value.dtype)), encode(value.shape), encode(bytes_of(value))[1]]
    if is_dataclass(value):
        return [type(value).__name__, *(encode(getattr(value, field.name)) for field in fields(value))]
    return value


def decode_code(sections: Mapping[str, memoryview], target: Target) -> Unbound | None:
    """None unless this compiler made the code, for `target`."""
    if bytes(sections.get("origin", b"")) != code_origin(target):
        return None
    code: Unbound = _decode(sections, json.loads(bytes(sections["image"])))
    return code


def _decode(sections: Mapping[str, memoryview], value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = (_decode(sections, part) for part in value)
    if tag == "tuple":
        return tuple(parts)
    if tag == "bytes":
        return bytes(sections[parts[0]])
    if tag == "array":
        dtype, dims, name = parts
        return np.frombuffer(sections[name], dtype.numpy).reshape(dims)
    kind = _record_types()[tag]
    return kind[parts[0]] if issubclass(kind, Enum) else kind(*parts)


def bytes_of(value: Array) -> memoryview:
    """In row-major order, and without a copy if the array is dense."""
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def code_origin(target: Target) -> bytes | None:
    """All that decides machine code, apart from the program."""
    identity = compiler_identity()
    return None if identity is None else f"{identity}\n{target!r}".encode()


@cache
def _record_types() -> dict[str, Any]:
    """The dataclasses and enumerations that an image can hold. Decoding builds nothing else."""
    found: dict[str, Any] = {}
    pending: list[Any] = [Unbound]
    while pending:
        hint = pending.pop()
        pending += get_args(hint)
        if isinstance(hint, type) and hint.__name__ not in found:
            if is_dataclass(hint):
                found[hint.__name__] = hint
                pending += get_type_hints(hint).values()
            elif issubclass(hint, Enum):
                found[hint.__name__] = hint
    return found
