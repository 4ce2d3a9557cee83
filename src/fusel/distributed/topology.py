"""The devices of a group, and which of them meet in each collective.

Devices form a grid of replicas by partitions, numbered `replica * partitions + partition` as in XLA. Each of
several modules is one partition; a lone module runs on all of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from fusel.distributed.operations import COLLECTIVES, collective_kind
from fusel.distributed.structure import Structure
from fusel.errors import ArgumentError, LimitError, VerifyError
from fusel.hlo import limits, ops
from fusel.hlo.module import Instruction, Module
from fusel.hlo.shape import Dims


class _Ids(Enum):
    """What the numbers in a collective's groups stand for."""

    REPLICAS = "replica"  # Within each partition.
    WHOLE_REPLICAS = "whole replica"  # With all their partitions.
    PARTITIONS = "partition"  # Within each replica.
    DEVICES = "device"


def _ids(x: Instruction) -> _Ids:
    if not x.attrs.channel_id:
        return _Ids.REPLICAS
    if collective_kind(x) in (ops.ALL_TO_ALL, ops.COLLECTIVE_PERMUTE, ops.COLLECTIVE_BROADCAST):
        return _Ids.PARTITIONS
    return _Ids.DEVICES if x.attrs.use_global_device_ids else _Ids.WHOLE_REPLICAS


def _listed(x: Instruction) -> tuple[Dims, ...]:
    is_permute = collective_kind(x) is ops.COLLECTIVE_PERMUTE
    return tuple(filter(None, x.attrs.source_target_pairs if is_permute else x.attrs.replica_groups))


def declared_count(module: Module, key: str) -> int:
    """`replica_count` or `num_partitions`, from the module's first line."""
    text = module.header.get(key, "1")
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise VerifyError(f"{key} of {module.name} must be a whole number from 1, not {text}")
    return int(text)


def _instructions(module: Module) -> Iterator[Instruction]:
    return (x for computation in module.computations() for x in computation.instructions)


@dataclass(frozen=True)
class Topology:
    replicas: int
    partitions: int

    @property
    def device_count(self) -> int:
        return self.replicas * self.partitions

    def groups(self, structure: Structure, x: Instruction) -> list[Dims]:
        """The devices that meet at `x`, each group in order; for a permute, sources with their targets."""
        width, ids = self.partitions, _ids(x)
        holders: Sequence[int] = range(width)
        if len(structure.places.modules) > 1:
            holders = [structure.places.module_index(member) for member in structure.together(x)]
        present = [replica * width + partition for replica in range(self.replicas) for partition in holders]
        everyone = {_Ids.PARTITIONS: holders, _Ids.DEVICES: present}.get(ids, range(self.replicas))
        is_permute = collective_kind(x) is ops.COLLECTIVE_PERMUTE
        listed = _listed(x) or (() if is_permute else (tuple(everyone),))
        count = {_Ids.PARTITIONS: width, _Ids.DEVICES: self.device_count}.get(ids, self.replicas)
        for number in (number for group in listed for number in group if not 0 <= number < count):
            noun = ids.value.removeprefix("whole ")
            raise VerifyError(
                f"{structure.places[x]} names {noun} {number}, but the number of {noun}s is {count}"
            )
        if ids is _Ids.REPLICAS:
            groups = [tuple(r * width + p for r in group) for p in holders for group in listed]
        elif ids is _Ids.WHOLE_REPLICAS:
            groups = [tuple(r * width + p for r in group for p in holders) for group in listed]
        elif ids is _Ids.PARTITIONS:
            groups = [tuple(r * width + p for p in group) for r in range(self.replicas) for group in listed]
        else:
            groups = list(listed)
        known = set(present)
        groups = [group for group in groups if not known.isdisjoint(group)]
        _check_members(structure, x, groups, known)
        return groups

    def check(self, structure: Structure) -> None:
        """Refuse a collective that does not fit these devices."""
        expected: dict[Instruction, list[Dims]] = {}
        for x in structure.collectives:
            first = structure.together(x)[0]
            if first in expected and x.attrs == first.attrs and x.shape == first.shape:
                continue
            groups = self.groups(structure, x)
            if expected.setdefault(first, groups) != groups:
                raise VerifyError(
                    f"{structure.places[first]} and {structure.places[x]} group devices differently"
                )
            for size in sorted(set(map(len, groups))):
                if not _fits(x, size):
                    given = ", ".join(str(operand.shape) for operand in x.operands)
                    raise VerifyError(
                        f"{structure.places[x]} cannot turn {given} into {x.shape} in a group of {size}"
                    )


def _check_members(structure: Structure, x: Instruction, groups: Sequence[Dims], present: set[int]) -> None:
    named = [device for group in groups for device in group]
    kind, place = collective_kind(x), structure.places[x]
    if absent := set(named) - present:
        raise VerifyError(f"{place} needs device {min(absent)}, which has no {kind.name} on its channel")
    if kind is not ops.COLLECTIVE_PERMUTE and len(set(named)) < len(named):
        raise VerifyError(f"the replica_groups of {place} name a device twice")
    if kind not in (ops.COLLECTIVE_PERMUTE, ops.COLLECTIVE_BROADCAST) and len(named) < len(present):
        raise VerifyError(f"the replica_groups of {place} leave out device {min(present - set(named))}")


def _fits(x: Instruction, size: int) -> bool:
    kind, given = collective_kind(x), [operand.array for operand in x.operands]
    if kind is ops.ALL_TO_ALL:
        return given[0].dims[x.attrs.dimensions[0]] % size == 0 if x.attrs.dimensions else len(given) == size
    if kind not in (ops.ALL_GATHER, ops.REDUCE_SCATTER):
        return True
    [axis], results = x.attrs.dimensions, list(ops.collective_result(x).leaves)
    pieces, wholes = (given, results) if kind is ops.ALL_GATHER else (results, given)
    return all(
        piece.dims[axis] * size == whole.dims[axis] for piece, whole in zip(pieces, wholes, strict=True)
    )


def choose_topology(modules: Sequence[Module], replicas: int | None) -> Topology:
    """What the modules declare; a lone one that is silent gets the devices that its collectives name."""
    if replicas is not None and (not isinstance(replicas, int) or isinstance(replicas, bool) or replicas < 1):
        raise ArgumentError(f"replicas must be a whole number from 1, not {replicas!r}")
    declared = max(declared_count(module, "replica_count") for module in modules)
    if len(modules) > 1:
        topology = Topology(replicas or declared, len(modules))
    else:
        named = dict.fromkeys(_Ids, 1)
        has_partitions = False  # Without any trace of them, sharding is automatic and needs one device.
        for x in _instructions(modules[0]):
            if x.op in COLLECTIVES:
                named[_ids(x)] = max([named[_ids(x)], *(max(group) + 1 for group in _listed(x))])
            has_partitions |= x.op is ops.PARTITION_ID or (x.op in COLLECTIVES and bool(x.attrs.channel_id))
        count = replicas or (
            declared if declared > 1 else max(named[_Ids.REPLICAS], named[_Ids.WHOLE_REPLICAS])
        )
        partitions = declared_count(modules[0], "num_partitions") if has_partitions else 1
        if partitions == 1 and replicas is None:
            partitions = max(named[_Ids.PARTITIONS], named[_Ids.DEVICES] // count)
        topology = Topology(count, partitions)
    if topology.device_count > limits.MAX_DEVICES:
        raise LimitError(f"the group has more devices than the limit of {limits.MAX_DEVICES:,}")
    return topology
