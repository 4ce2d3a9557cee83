"""JAX's meshes of devices, and the two custom calls that mark where `shard_map` splits and joins arrays.

Both are written in Shardy's syntax, which HLO text carries in `frontend_attributes`.
"""

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusel.errors import LimitError, ParseError, UnsupportedError
from fusel.hlo import limits
from fusel.hlo.attributes import CustomCall
from fusel.hlo.module import Module
from fusel.hlo.shape import Dims
from fusel.hlo.text.lexical import quote
from fusel.hlo.tiling import Tiling

SPLIT_TARGET, JOIN_TARGET = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"

_NAME = r'"([^"]*+)"'
_AXIS = re.compile(rf"{_NAME}(?::\(([1-9][0-9]{{0,8}})\)([1-9][0-9]{{0,8}}))?+")
_MESH = r"<\[[^\]]*+\](?:,\s*+device_ids\s*+=\s*+\[[^\]]*+\])?+>"
_MESH_PARTS = re.compile(r"<\[([^\]]*+)\](?:,\s*+device_ids\s*+=\s*+\[([^\]]*+)\])?+>")
_NAMED_MESH = re.compile(rf"([\w$.]++)\s*+=\s*+#sdy\.mesh({_MESH})")
_SHARDING = re.compile(rf"<(?:@([\w$.]++)|mesh({_MESH})),\s*+\[([^\]]*+)\]([^>]*+)>")


@dataclass(frozen=True)
class Mesh:
    names: tuple[str, ...]
    sizes: Dims
    devices: Dims  # Row-major over the axes.
    only_device: int | None = None  # Of a mesh without axes that stands for one device among others.

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.sizes[self._position(axis)] for axis in axes)

    def groups(self, axes: Sequence[str]) -> tuple[Dims, ...]:
        """The devices that differ only along `axes`, each group counted with the first axis slowest."""
        chosen = list(map(self._position, axes))
        if len(set(chosen)) < len(chosen):
            raise ParseError(f"the mesh axes {', '.join(axes)} are not distinct")
        order = [axis for axis in range(len(self.sizes)) if axis not in chosen] + chosen
        grid = np.reshape(self.devices, self.sizes).transpose(order).reshape(-1, self.size(axes))
        return tuple(map(tuple, grid.tolist()))

    def _position(self, axis: str) -> int:
        if axis not in self.names:
            raise ParseError(f"the mesh has no axis '{axis}'")
        return self.names.index(axis)

    def __str__(self) -> str:
        axes = ", ".join(f'"{name}"={size}' for name, size in zip(self.names, self.sizes, strict=True))
        is_plain = self.devices == tuple(range(len(self.devices)))
        return f"<[{axes}]>" if is_plain else f"<[{axes}], device_ids={list(self.devices)}>"


def parse_mesh(text: str) -> Mesh:
    """Read the `<["x"=2, "y"=2]>` in `text`, which may list its `device_ids` too."""
    found = _MESH_PARTS.search(text)
    if found is None:
        raise ParseError(f'expected a mesh such as <["x"=2]>, found {text}')
    axes = re.findall(rf"{_NAME}\s*+=\s*+([0-9]{{1,18}})", found[1])
    sizes = tuple(int(size) for _, size in axes)
    count = math.prod(sizes)
    limits.check_dims(sizes)
    if count > limits.MAX_DEVICES:
        raise LimitError(f"a mesh has more devices than the limit of {limits.MAX_DEVICES:,}")
    listed = tuple(map(int, re.findall("[0-9]{1,18}", found[2] or "")))
    if not axes:
        return Mesh((), (), (0,), listed[0] if listed else None)
    if not count or (listed and sorted(listed) != list(range(count))):
        raise ParseError(f"the mesh {found[0]} must hold each device from 0 upwards once")
    return Mesh(tuple(name for name, _ in axes), sizes, listed or tuple(range(count)))


def named_meshes(module: Module) -> dict[str, Mesh]:
    text = module.header.get("frontend_attributes", "").replace("\\", "")
    return {name: parse_mesh(mesh) for name, mesh in _NAMED_MESH.findall(text)}


def find_mesh(meshes: Mapping[str, Mesh], name: str) -> Mesh:
    if name not in meshes:
        raise ParseError(f"there is no mesh '@{name}'")
    return meshes[name]


def marker(target: str, shardings: str, manual_axes: str, meshes: Mapping[str, Mesh]) -> CustomCall:
    """The attributes of one of the two calls, from Shardy's own. Meshes are written out in place."""
    listed = ", ".join(
        f"<mesh{find_mesh(meshes, name) if name else mesh}, [{dims}]{rest}>"
        for name, mesh, dims, rest in _SHARDING.findall(shardings)
    )
    axes = ", ".join(f'"{axis}"' for axis in re.findall(_NAME, manual_axes))
    side = "in" if target == SPLIT_TARGET else "out"
    entries = {
        f"xla.sdy.{side}_shardings": f"#sdy.sharding_per_value<[{listed}]>",
        "xla.sdy.manual_axes": f"#sdy<manual_axes{{{axes}}}>",
    }
    text = ",".join(f"{key}={quote(value)}" for key, value in entries.items())
    return CustomCall(target, custom_call_has_side_effect=True, frontend_attributes=f"{{{text}}}")


def marker_tilings(attrs: CustomCall, meshes: Mapping[str, Mesh]) -> list[Tiling]:
    """One for each array of a marker. Axes that are left to automatic sharding divide nothing."""
    text = attrs.frontend_attributes.replace("\\", "")
    listed = re.search(r"manual_axes\{([^}]*+)\}", text)
    return read_tilings(text, meshes, re.findall(_NAME, listed[1]) if listed else [])


def read_tilings(text: str, meshes: Mapping[str, Mesh], only: Container[str] | None = None) -> list[Tiling]:
    """One for each sharding in `text`, such as `<@mesh, [{"x"}, {}]>`. It heeds `only` those mesh axes."""
    tilings = []
    for name, mesh, dims, rest in _SHARDING.findall(text):
        unreduced = re.search(r"unreduced\s*+=\s*+(\w*+)\{([^}]*+)\}", rest)
        if unreduced and unreduced[1] not in ("", "sum"):
            raise UnsupportedError(f"an array that is unreduced by {unreduced[1]} is not supported")
        lists = [*re.findall(r"\{([^}]*+)\}", dims), unreduced[2] if unreduced else ""]
        axes = [[axis for axis in _AXIS.findall(each) if only is None or axis[0] in only] for each in lists]
        tilings.append(_tiling(find_mesh(meshes, name) if name else parse_mesh(mesh), axes))
    return tilings


def _tiling(mesh: Mesh, axes: Sequence[Sequence[tuple[str, str, str]]]) -> Tiling:
    """`"x":(2)4` is the part of the axis x that has 4 places and follows a part with 2."""
    count = len(mesh.devices)
    coordinates = dict(zip(mesh.names, np.indices(mesh.sizes).reshape(len(mesh.sizes), count), strict=True))
    pieces, counts = np.zeros(count, np.int64), []
    for listed in axes:
        counts.append(1)
        for name, before, part in listed:
            whole = mesh.size([name])
            size = int(part or whole)
            pieces = pieces * size + coordinates[name] // max(1, whole // (int(before or 1) * size)) % size
            counts[-1] *= size
    total = math.prod(counts)
    if total > count or (np.bincount(pieces, minlength=total) * total != count).any():
        raise ParseError(f"the axes of a sharding must be distinct parts of the mesh {mesh}")
    return Tiling(np.array(mesh.devices)[np.argsort(pieces, kind="stable")].reshape(*counts, -1))
