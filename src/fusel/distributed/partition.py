"""Turns what `shard_map` or `pmap` lowers to into a program that every partition can run.

A partition computes all that lies outside `shard_map` for itself, on whole arrays. It slices out its shard on
the way in, and gathers everyone's on the way out. A shard that goes on as it is dealt is never made whole.
"""

from collections.abc import Sequence

import numpy as np

from fusel.distributed.places import sharded_device
from fusel.distributed.topology import declared_count
from fusel.errors import FuselError, UnsupportedError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.meshes import JOIN_TARGET, SPLIT_TARGET, marker_tilings, named_meshes
from fusel.hlo.module import Computation, Donation, Instruction, Module
from fusel.hlo.ops.custom_calls import is_host_callback
from fusel.hlo.shape import Shape
from fusel.hlo.tiling import Tiling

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
    sizes = {tiling.devices.size for _, x in markers for tiling in marker_tilings(x.attrs, meshes)} - {1}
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
    """A copy in which slices and all-gathers stand for the markers. It takes and returns whole arrays."""
    partitioner = _Partitioner(module, manual_partitions(module))
    partitioner.replace_markers()
    return partitioner.finish()


def partition_shards(
    module: Module, count: int, inputs: Sequence[Tiling], outputs: Sequence[Tiling], may_gather: bool
) -> Module:
    """The same, for partitions that each take and return their own shards, as a tuple.

    Unless it `may_gather` them, a program that computes on sharded arguments outside `shard_map` is refused.
    """
    partitioner = _Partitioner(module, count)
    entry = partitioner.module.entry
    b, wholes = Builder(entry), []
    for old, tiling in zip(entry.parameters, inputs, strict=True):
        shard = b.parameter(old.attrs.number, tiling.shard(old.array))
        entry.replace_uses(old, whole := partitioner.whole(b, shard, tiling))
        entry.remove(old)
        wholes += [] if whole is shard else [whole]
    partitioner.replace_markers()
    results = zip(b.unpack(entry.root), outputs, strict=True)
    entry.root = b.pack([partitioner.shard(b, result, tiling) for result, tiling in results])
    partitioner.module.donations = tuple(Donation(donation.parameter) for donation in module.donations)
    partitioned = partitioner.finish()
    for user in () if may_gather else (user for whole in wholes for user in whole.users):
        if user not in partitioner.written and user is not entry.root:
            raise UnsupportedError(
                f"{module.name} applies {user.op.name} to an array that is sharded across processes, which "
                "needs an automatic partitioner; fusel has none, so write that part with shard_map or pmap"
            )
    return partitioned


class _Partitioner:
    def __init__(self, module: Module, count: int) -> None:
        from fusel.passes.inline import inline_calls

        self.module = module.clone()
        self.module.header["num_partitions"] = str(count)
        self.written: set[Instruction] = set()  # Our slices and collectives, which go if nothing needs them.
        self._count = count
        self._shards: dict[Instruction, tuple[Instruction, Tiling]] = {}  # What each whole was made from.
        inline_calls(self.module)
        self._tidy()

    def _tidy(self) -> None:
        from fusel.passes.flatten import forward_element
        from fusel.passes.rewrite import RuleSet, apply_rules

        apply_rules(self.module, RuleSet([forward_element]))
        for computation in self.module.computations():
            for x in reversed(computation.post_order()):
                if not (x.users or x is computation.root or x.op is ops.PARAMETER) and (
                    x in self.written or not x.has_effect
                ):
                    computation.remove(x)

    def finish(self) -> Module:
        self._tidy()
        return self.module

    def replace_markers(self) -> None:
        meshes = named_meshes(self.module)
        for computation in self.module.computations():
            for x in computation.post_order():
                b = Builder(computation, x.metadata)
                if x.op is ops.CUSTOM_CALL and x.attrs.custom_call_target in (SPLIT_TARGET, JOIN_TARGET):
                    try:
                        results = self._convert(b, x, marker_tilings(x.attrs, meshes))
                    except FuselError as error:
                        raise type(error)(f"in the shard_map at {x.name}: {error}") from None
                elif is_host_callback(x) and (caller := sharded_device(x)) is not None:
                    made = b.unpack(computation.add(x.clone(x.operands)))
                    results = [self._from(b, caller, each) for each in made]
                else:
                    continue
                for user in [user for user in x.users if user.op is ops.GET_TUPLE_ELEMENT]:
                    computation.replace_uses(user, results[user.attrs.index])
                computation.replace_uses(x, results[0] if isinstance(x.shape, Shape) else b.pack(results))
                computation.remove(x)

    def _convert(self, b: Builder, marker: Instruction, tilings: Sequence[Tiling]) -> list[Instruction]:
        given = [array for operand in marker.operands for array in b.unpack(operand)]
        if not len(given) == len(tilings) == len(marker.shape.leaves):
            raise VerifyError("it needs one sharding and one result for each operand")
        is_split, results = marker.attrs.custom_call_target == SPLIT_TARGET, []
        for x, tiling, shape in zip(given, tilings, marker.shape.leaves, strict=True):
            whole, shard = (x.array, shape) if is_split else (shape, x.array)
            if tiling.shard(whole) != shard:
                raise VerifyError(f"{whole} is not {list(tiling.counts)} pieces of {shard}")
            results.append((self.shard if is_split else self.whole)(b, x, tiling))
        return results

    def _note(self, x: Instruction) -> Instruction:
        self.written.add(x)
        return x

    def _from(self, b: Builder, device: int, x: Instruction) -> Instruction:
        """One device's value, on all."""
        group = (device, *(other for other in range(self._count) if other != device))
        attrs = at.Collective(1, (group,))
        return self._note(b.emit(ops.COLLECTIVE_BROADCAST, x, attrs=attrs)) if x.shape.byte_size else x

    def shard(self, b: Builder, whole: Instruction, tiling: Tiling) -> Instruction:
        if tiling.is_replicated:
            return whole
        if whole in self._shards and self._shards[whole][1].deals_like(tiling):
            return self._shards[whole][0]
        own, shape = self._note(b.emit(ops.PARTITION_ID)), tiling.shard(whole.array)
        *starts, term = (
            b.reshape(b.emit(ops.DYNAMIC_SLICE, b.constant(column), own, attrs=at.DynamicSlice((1,))), ())
            for column in np.ascontiguousarray((tiling.places * (*shape.dims, 1)).T)
        )
        shard = self._note(b.emit(ops.DYNAMIC_SLICE, whole, *starts, attrs=at.DynamicSlice(shape.dims)))
        if tiling.terms == 1:
            return shard
        is_first = b.broadcast(b.compare(term, at.Direction.EQ, b.full(term.array, 0)), shape.dims)
        return b.select(is_first, shard, b.full(shape, 0))

    def whole(self, b: Builder, shard: Instruction, tiling: Tiling) -> Instruction:
        x = shard
        if tiling.terms > 1:
            add = build_computation(
                "add", [x.array.with_dims(())] * 2, lambda b, *pair: b.emit(ops.ADD, *pair)
            )
            attrs = at.Collective(1, tiling.groups(-2), True)
            x = self._note(b.emit(ops.ALL_REDUCE, x, attrs=attrs, called=[add], shape=x.shape))
        for axis, count in enumerate(tiling.counts):
            if count > 1:
                dims = tuple(size * count if n == axis else size for n, size in enumerate(x.array.dims))
                attrs = at.Collective(1, tiling.groups(axis), True, (axis,))
                x = self._note(b.emit(ops.ALL_GATHER, x, attrs=attrs, shape=x.array.with_dims(dims)))
                x.name = "gather_results"  # A report of a wait shows it, and the user never wrote it.
        if x is not shard:
            self._shards[x] = shard, tiling
        return x
