"""Reads how JAX's module deals its parameters and results out to several devices."""

from collections.abc import Mapping
from typing import Any

from jaxlib.mlir import passmanager

from fusel.hlo.meshes import Mesh, parse_mesh, read_tilings
from fusel.hlo.shape import Shape
from fusel.hlo.tiling import Tiling
from fusel.jax import private


def is_open(marks: Mapping[str, Any]) -> bool:
    return "mhlo.sharding" not in marks and "?" in str(marks.get("sdy.sharding", "?"))


def propagated(operation: Any) -> Any:
    """A copy of the module, in which Shardy has settled what JAX left open."""
    with operation.context:
        twin = operation.clone(ip=False)
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(twin)
    return twin


def declared_meshes(operation: Any) -> dict[str, Mesh]:
    return {
        each.attributes["sym_name"].value: parse_mesh(str(each.attributes["mesh"]))
        for each in operation.regions[0].blocks[0]
        if each.operation.name == "sdy.mesh"
    }


def tiling_of(shape: Shape, marks: Mapping[str, Any], meshes: Mapping[str, Mesh], partitions: int) -> Tiling:
    found: list[Tiling] = []
    if partitions > 1 and "sdy.sharding" in marks:
        found = read_tilings(str(marks["sdy.sharding"]), meshes)
    elif partitions > 1 and "mhlo.sharding" in marks:
        found = list(map(Tiling, private.tile_assignment(marks["mhlo.sharding"].value)))
    if found and found[0].devices.size == partitions and not found[0].is_replicated:
        return found[0]
    return Tiling.replicated(shape.rank, partitions)
