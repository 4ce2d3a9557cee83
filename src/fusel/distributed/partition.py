"""Turns what `shard_map` or `pmap` lowers to into a program that every partition can run.

Each partition gets the whole arguments and computes all that lies outside `shard_map` for itself. On the way
in it slices out its own shard, and on the way out it gathers everyone's, so each ends with the whole result.
"""

import numpy as np

from fusel.distributed.topology import declared_count
from fusel.errors import FuselError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.meshes import JOIN_TARGET, SPLIT_TARGET, Split, named_meshes, read_splits
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import Shape

AUTOMATIC_NOTICE = "the program is sharded automatically, which fusel does not do, so it runs on one device"


def _markers(module: Module) -> list[tuple[Computation, Instruction]]:
    return [
        (computation, x)
        for computation in module.computations()
        for x in computation.instructions
        if x.op is ops.CUSTOM_CALL and x.attrs.custom_call_target in (SPLIT_TARGET, JOIN_TARGET)
    ]


def manual_partitions(module: Module) -> int:
    """The size of the mesh that the module's `shard_map`s run on, or 1 if it has none."""
    markers = _markers(module)
    meshes = named_meshes(module) if markers else {}
    sizes = {len(split.mesh.devices) for _, x in markers for split in read_splits(x.attrs, meshes)} - {1}
    if len(sizes) > 1:
        raise VerifyError(f"the meshes of {module.name} differ in size: {sorted(sizes)}")
    return max(sizes, default=1)


def is_sharded(module: Module) -> bool:
    """Whether the module asks for several partitions, by whatever means."""
    return (
        declared_count(module, "num_partitions") > 1
        or any(len(mesh.devices) > 1 for mesh in named_meshes(module).values())
        or any("devices=" in (x.sharding or "") for x in module.entry.instructions)
    )


def may_be_sharded(text: str | bytes) -> bool:
    """A look at a program's text that costs far less than parsing it."""
    words = ("mesh", "devices=", "num_partitions=")
    return any(word in text if isinstance(text, str) else word.encode() in text for word in words)


def partition(module: Module) -> Module:
    """A copy in which slices and all-gathers stand for the markers."""
    twin, meshes = module.clone(), named_meshes(module)
    twin.header["num_partitions"] = str(manual_partitions(module))
    for computation, x in _markers(twin):
        b, splits, shapes = Builder(computation, x.metadata), read_splits(x.attrs, meshes), x.shape.leaves
        given = [array for operand in x.operands for array in b.unpack(operand)]
        try:
            if not len(given) == len(splits) == len(shapes):
                raise VerifyError("it needs one sharding and one result for each operand")
            convert = _own_shard if x.attrs.custom_call_target == SPLIT_TARGET else _whole
            results = [convert(b, *each) for each in zip(given, splits, shapes, strict=True)]
        except FuselError as error:
            raise type(error)(f"in the shard_map at {x.name}: {error}") from None
        computation.replace_uses(x, results[0] if isinstance(x.shape, Shape) else b.pack(results))
        computation.remove(x)
    return twin


def _counts(split: Split, shard: Shape, whole: Shape) -> list[int]:
    """Into how many pieces each axis is cut."""
    counts = list(map(split.mesh.size, split.axes))
    if len(counts) != shard.rank or whole != shard.with_dims(tuple(map(int.__mul__, counts, shard.dims))):
        raise VerifyError(f"{whole} is not {counts} pieces of {shard}")
    return counts


def _own_shard(b: Builder, whole: Instruction, split: Split, shard: Shape) -> Instruction:
    _counts(split, shard, whole.array)
    if shard == whole.shape:
        return whole
    own, starts = b.emit(ops.PARTITION_ID), []
    for axes, size in zip(split.axes, shard.dims, strict=True):
        by_device = np.zeros(len(split.mesh.devices), np.int64)
        by_device[np.array(split.mesh.groups(axes))] = np.arange(split.mesh.size(axes)) * size
        start = b.emit(ops.DYNAMIC_SLICE, b.constant(by_device), own, attrs=at.DynamicSlice((1,)))
        starts.append(b.reshape(start, ()))
    return b.emit(ops.DYNAMIC_SLICE, whole, *starts, attrs=at.DynamicSlice(shard.dims))


def _whole(b: Builder, shard: Instruction, split: Split, whole: Shape) -> Instruction:
    piece = shard.array
    for axis, count in enumerate(_counts(split, piece, whole)):
        if count > 1:
            piece = piece.with_dims((*whole.dims[: axis + 1], *piece.dims[axis + 1 :]))
            attrs = at.Collective(1, split.mesh.groups(split.axes[axis]), True, (axis,))
            shard = b.emit(ops.ALL_GATHER, shard, attrs=attrs, shape=piece)
            shard.name = "gather_results"  # A report of a wait shows it, and the user never wrote it.
    return shard
