"""Finds the handler of each foreign call in a module, and makes the call a host call of the program."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fusel.errors import UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.ops.custom_calls import FOREIGN_TARGET
from fusel.jax import private
from fusel.jax.ffi.calls import Attributes, Signature, TypedCall, UntypedCall
from fusel.jax.mlir import attributes_of, find_operations, shape_of
from fusel.jax.status import Code, StatusError
from fusel.runtime.imports import Callback
from fusel.stablehlo.syntax.attributes import AttributeParser

_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"
_UNTYPED_VERSION = 1
_DENSE_ARRAYS: dict[Any, DType] = {
    ir.DenseBoolArrayAttr: DType.PRED,
    ir.DenseI8ArrayAttr: DType.S8,
    ir.DenseI16ArrayAttr: DType.S16,
    ir.DenseI32ArrayAttr: DType.S32,
    ir.DenseI64ArrayAttr: DType.S64,
    ir.DenseF32ArrayAttr: DType.F32,
    ir.DenseF64ArrayAttr: DType.F64,
}


def bind_foreign_calls(
    module: Any, targets: Collection[str], callbacks: Sequence[Callback], devices: Sequence[int]
) -> list[Callback]:
    """Changes `module`. What it returns follows `callbacks` among the program's own."""
    bound: list[Callback] = []
    for call in find_operations(module, ["stablehlo.custom_call"]):
        attributes = call.attributes
        if (target := attributes["call_target_name"].value) not in targets:
            continue
        signature = _signature(call, target)
        config = {"index": len(callbacks) + len(bound)}
        config |= {f"result{result}": operand for result, operand in signature.overwritten.items()}
        bound.append(_bind(call, target, signature, callbacks, devices))
        with module.context:
            attributes["call_target_name"] = ir.StringAttr.get(FOREIGN_TARGET)
            written = ", ".join(f"{key} = {value}" for key, value in config.items())
            attributes["mhlo.backend_config"] = ir.Attribute.parse(f"{{{written}}}")
    return bound


def _signature(call: Any, target: str) -> Signature:
    operands, results = ([shape_of(str(x.type)) for x in side] for side in (call.operands, call.results))
    for shape in (*operands, *results):
        if shape.dtype.bits < 8 and shape.dtype not in (DType.PRED, DType.TOKEN):
            raise UnsupportedError(f"the FFI target {target} cannot be given {shape}, which XLA would pack")
    listed = attributes_of(call).get("output_operand_aliases", ())
    aliases = map(stablehlo.OutputOperandAlias, listed)
    return Signature(operands, results, {sum(x.output_tuple_indices): x.operand_index for x in aliases})


def _bind(
    call: Any, target: str, signature: Signature, callbacks: Sequence[Callback], devices: Sequence[int]
) -> Callback:
    handlers = private.ffi_target(target)
    given = attributes_of(call)
    if handlers is None:
        raise StatusError(
            Code.NOT_FOUND, f"No FFI handler registered for {target} on a platform Host (fusel)"
        )
    if isinstance(handlers, int):
        if "api_version" in given and given["api_version"].value != _UNTYPED_VERSION:
            raise UnsupportedError(f"the target {target} has an untyped interface that reports a status")
        return UntypedCall(handlers, signature)
    configs = (given.get(key) for key in ("mhlo.backend_config", "backend_config"))
    config = next((each for each in configs if isinstance(each, ir.DictAttr)), None)
    attributes = {} if config is None else _attributes(config, target)
    return TypedCall(
        handlers, signature, attributes, devices, callbacks if target == _BUFFER_CALLBACK else ()
    )


def _attributes(config: Any, target: str) -> Attributes:
    return {each.name: _value(each.attr, target) for each in config}


def _value(attribute: Any, target: str) -> "bytes | Array | Attributes":
    if isinstance(attribute, ir.StringAttr):
        return bytes(attribute.value_bytes)
    if isinstance(attribute, ir.DictAttr):
        return _attributes(attribute, target)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        is_bool = isinstance(attribute, ir.BoolAttr)
        dtype = DType.PRED if is_bool else shape_of(f"tensor<{attribute.type}>").dtype
        return np.array(attribute.value).astype(dtype.numpy)
    if type(attribute) in _DENSE_ARRAYS:
        return np.array(list(attribute), _DENSE_ARRAYS[type(attribute)].numpy)
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.ravel(AttributeParser(str(attribute), f"<an attribute of {target}>").attribute())
    raise UnsupportedError(f"the FFI target {target} cannot be given the attribute {attribute}")
