"""Answers `jax.debug.inspect_array_sharding`, whose callback a partitioner would make while it compiles."""

from collections.abc import Mapping
from typing import Any

from jaxlib.mlir import ir

from fusel.hlo.meshes import Mesh, read_tilings
from fusel.jax import private
from fusel.jax.mlir import attributes_of, find_operations
from fusel.jax.protobuf import op_sharding


def report_shardings(propagated: Any, target: str, meshes: Mapping[str, Mesh]) -> None:
    for call in find_operations(propagated, ["stablehlo.custom_call"]):
        if call.attributes["call_target_name"].value == target:
            key = call.attributes["backend_config"].value_bytes
            private.report_sharding(key, None if _is_manual(call) else _sharding(call.operands[0], meshes))


def _is_manual(operation: Any) -> bool:
    while (operation := operation.parent) is not None:
        if operation.name == "sdy.manual_computation":
            return True
    return False


def _sharding(value: Any, meshes: Mapping[str, Mesh]) -> bytes:
    if isinstance(value.owner, ir.Block):
        number, marks = ir.BlockArgument(value).arg_number, attributes_of(value.owner.owner.operation)
        if "arg_attrs" in marks:  # Of a function. Those of a loop are its results'.
            number, marks = 0, {each.name: each.attr for each in marks["arg_attrs"][number]}
    else:
        number, marks = ir.OpResult(value).result_number, attributes_of(value.owner.operation)
    written = next((marks[key] for key in ("sdy.sharding", "out_shardings", "sharding") if key in marks), "")
    tilings = read_tilings(str(written), meshes)
    return op_sharding(tilings[number]) if number < len(tilings) else b""
