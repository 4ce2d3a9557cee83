"""Turns attributes and tensors from protocol buffers into the plain values that `Node` describes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusel.errors import ParseError, UnsupportedError
from fusel.hlo import limits
from fusel.hlo.dtype import Array, DType
from fusel.tf.dtypes import HostType, numpy_type, tensor_type
from fusel.tf.formats.schema import Message
from fusel.tf.graph import FunctionRef

_VALUE_FIELDS = {
    DType.F32: "float_val",
    DType.F64: "double_val",
    DType.C64: "scomplex_val",
    DType.C128: "dcomplex_val",
    DType.PRED: "bool_val",
    DType.S64: "int64_val",
    DType.U32: "uint32_val",
    DType.U64: "uint64_val",
}
_MOST_REPEATED = 2**28  # Elements of a tensor that a few bytes describe, unless all are the same.


def decode_attributes(attributes: Message) -> dict[str, Any]:
    decoded = {}
    for name in attributes:
        value = attributes[name]
        if kind := value.WhichOneof("value"):
            decoded[name] = _DECODERS[kind](getattr(value, kind))
    return decoded


def decode_shape(shape: Message) -> tuple[int, ...] | None:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def static_dims(shape: Message) -> tuple[int, ...]:
    dims = decode_shape(shape)
    if dims is None or min(dims, default=0) < 0:
        raise ParseError("a stored tensor has no definite shape")
    limits.check_dims(dims)
    return dims


def array_from_bytes(content: bytes, dtype: DType, dims: tuple[int, ...]) -> Array:
    if len(content) != math.prod(dims) * dtype.byte_size:
        raise ParseError(f"a tensor of {dtype}{list(dims)} is stored in {len(content)} bytes")
    if dtype is DType.PRED:
        content = (np.frombuffer(content, np.uint8) != 0).tobytes()
    return np.frombuffer(content, dtype.numpy).reshape(dims)


def decode_tensor(tensor: Message) -> Array | None:
    """None stands for a variant or a resource."""
    dtype = tensor_type(tensor.dtype)
    if not isinstance(dtype, DType) and dtype is not HostType.STRING:
        return None
    dims = static_dims(tensor.tensor_shape)
    if content := tensor.tensor_content:
        if not isinstance(dtype, DType):
            raise UnsupportedError("strings are stored in tensor_content; fusel reads only string_val")
        return array_from_bytes(content, dtype, dims)
    values, count = _listed_values(tensor, dtype), math.prod(dims)
    if len(values) > count > 0:
        raise ParseError(f"a tensor of {count} elements lists {len(values)} values")
    if len(values) <= 1:
        zero = np.array(b"" if dtype is HostType.STRING else 0, numpy_type(dtype))
        return np.broadcast_to(values.reshape(()) if len(values) else zero, dims)
    if count - len(values) > _MOST_REPEATED:
        raise ParseError(f"a tensor of {count} elements lists only {len(values)} values")
    full = np.concatenate([values[:count], np.repeat(values[-1:], max(count - len(values), 0))]).reshape(dims)
    full.flags.writeable = False
    return full


def _listed_values(tensor: Message, dtype: DType | HostType) -> Array:
    if isinstance(dtype, HostType):
        return np.array(list(tensor.string_val), object)
    if dtype in _VALUE_FIELDS:
        parts = np.array(getattr(tensor, _VALUE_FIELDS[dtype]), dtype.real.numpy)
        if dtype.is_complex and len(parts) % 2:
            raise ParseError("a complex tensor lists an odd number of parts")
        return parts.view(dtype.numpy)
    if dtype.is_integer:
        return np.array(tensor.int_val, np.int32).astype(dtype.numpy)
    if dtype.bits == 16:
        return np.array(tensor.half_val, np.int32).astype(np.uint16).view(dtype.numpy)
    return np.frombuffer(tensor.float8_val, dtype.numpy)


def _decode_list(values: Message) -> list[Any]:
    return [_DECODERS[field.name](item) for field, items in values.ListFields() for item in items]


def _refuse_placeholder(name: str) -> None:
    raise UnsupportedError(f"the attribute ${name} is left open; save the function for concrete types")


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": bytes,
    "i": int,
    "f": float,
    "b": bool,
    "type": tensor_type,
    "shape": decode_shape,
    "tensor": decode_tensor,
    "list": _decode_list,
    "func": lambda function: FunctionRef(function.name, decode_attributes(function.attr)),
    "placeholder": _refuse_placeholder,
}
