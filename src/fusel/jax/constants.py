"""Takes the large constants out of an MLIR module, so that it can be printed without them.

Each becomes a custom call with a target of its own, and a view of the bytes where MLIR holds them. The
StableHLO reader puts them back.
"""

import ctypes
import io
import itertools
import math
import re
from functools import cache
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from fusel.compiler.unbound import LARGE_ELEMENTS
from fusel.hlo.dtype import Array
from fusel.jax.mlir import copy_module, find_operations
from fusel.runtime.imports import capsule_address

Detached = dict[str, Array]  # Bytes, by the target of the custom call that stands for them.

CONSTANT_TARGET = "fusel_constant_"
_numbers = itertools.count()
_SEARCHED_WORDS = 8


def text_if_small(module: Any) -> str | None:
    """The text of a verified module, unless that has a large constant.

    In a local scope MLIR does not look for aliases first, which takes as long as printing. It then leaves out
    resources, as it does large constants.
    """
    options = {"large_elements_limit": LARGE_ELEMENTS, "assume_verified": True, "use_local_scope": True}
    text: str = module.operation.get_asm(**options)
    return None if "dense_resource<" in text else text


def detach_constants(module: Any) -> tuple[Any, Detached]:
    """`module` is left as it is, and returned if it has no large constant."""
    if text_if_small(module):
        return module, {}
    with module.context:
        twin = copy_module(module)
        targets: dict[int, str] = {}  # By address, which equal constants share.
        detached: Detached = {}
        for constant in find_operations(twin.operation, ["stablehlo.constant"]):
            if (content := _large_content(constant)) is not None:
                target = targets.setdefault(content.ctypes.data, f"{CONSTANT_TARGET}{next(_numbers)}")
                detached.setdefault(target, content)
                _replace_by_call(constant, target)
    return twin, detached


def _replace_by_call(constant: Any, target: str) -> None:
    call: Any = ir.Operation.create(
        "stablehlo.custom_call",
        [constant.result.type],
        attributes={"call_target_name": ir.StringAttr.get(target)},
        loc=constant.location,
        ip=ir.InsertionPoint(constant),
    )
    constant.result.replace_all_uses_with(call.result)
    constant.erase()


def _large_content(constant: Any) -> Array | None:
    """None for what is better left to the text."""
    kind = constant.result.type
    if math.prod(kind.shape) <= LARGE_ELEMENTS:
        return None
    if isinstance(kind.element_type, ir.ComplexType):
        return _complex_content(constant)
    value, offset = constant.attributes["value"], _content_offset()
    if offset is None or not isinstance(value, ir.DenseElementsAttr) or value.is_splat:
        return None
    address, byte_size = _words(value)[offset : offset + 2]
    memory: Any = (ctypes.c_uint8 * byte_size).from_address(address)
    memory.owner = value  # Which keeps its context alive, and that owns the bytes.
    content = np.frombuffer(memory, np.uint8)
    content.setflags(write=False)
    return content


def _complex_content(constant: Any) -> Array | None:
    """Python cannot even hold such an attribute. In bytecode its bytes follow their count, as a varint."""
    kind, twin = constant.result.type, constant.clone(False)
    byte_size = math.prod(kind.shape) * kind.element_type.element_type.width // 4
    length = -(-byte_size.bit_length() // 7)
    count, written = ((2 * byte_size + 1) << length - 1).to_bytes(length, "little"), _bytecode(twin)
    for found in re.finditer(re.escape(count), written[: max(len(written) - byte_size, 0)]):
        content = np.frombuffer(written, np.uint8, byte_size, found.end())
        twin.attributes["value"] = ir.DenseElementsAttr.get(content.data, type=kind)
        if _bytecode(twin) == written:
            return content
    return None


def _bytecode(operation: Any) -> bytes:
    operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


@cache
def _content_offset() -> int | None:
    """The word of a dense attribute that points to its bytes, which their count follows.

    MLIR shows Python the bytes of NumPy's own types alone. One of those tells where all types keep theirs.
    """
    probe: Any = ir.DenseElementsAttr.get(np.arange(11, dtype=np.float32).data)
    content, words = np.asarray(memoryview(probe)), _words(probe)
    wanted = [content.ctypes.data, content.nbytes]
    return next((offset for offset in range(_SEARCHED_WORDS) if words[offset : offset + 2] == wanted), None)


def _words(attribute: Any) -> Any:
    return ctypes.cast(capsule_address(attribute._CAPIPtr), ctypes.POINTER(ctypes.c_uint64))
