"""A verified group: its devices, and the order in which each runs its instructions.

All devices follow one order of the whole group, and an instruction waits only for what is earlier in it. So a
device that keeps its communication in that order cannot add a deadlock, whatever else is moved or fused.
"""

from collections.abc import Sequence

from fusel.distributed.operations import DEVICE_OPS, TRANSFERS
from fusel.distributed.ordering import Ordering
from fusel.distributed.partition import AUTOMATIC_NOTICE, is_sharded, manual_partitions, partition
from fusel.distributed.structure import Structure
from fusel.distributed.topology import Topology, choose_topology
from fusel.errors import ArgumentError, UnsupportedError
from fusel.forks import cached_property
from fusel.hlo import ops
from fusel.hlo.arguments import check_arguments
from fusel.hlo.dtype import Array
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import Dims


class GroupPlan:
    def __init__(
        self, modules: Sequence[Module], replicas: int | None = None, topology: Topology | None = None
    ) -> None:
        """Raises VerifyError for a group that is ill formed, and DeadlockError for one that has a cycle."""
        mapped = [module for module in modules if manual_partitions(module) > 1]
        if mapped and len(modules) > 1:
            raise UnsupportedError(
                f"{mapped[0].name} spans a mesh of its own, and cannot be one of several modules"
            )
        self.modules = [partition(mapped[0])] if mapped else list(modules)
        self.structure = Structure(self.modules)
        self.topology = topology or choose_topology(self.modules, replicas)
        self.topology.check(self.structure)
        self._order = Ordering(self.structure).verify()
        # The partitions of a `shard_map` all take the same arguments and give the same result.
        self.reporting_devices = range(
            0, self.topology.device_count, self.topology.partitions if mapped else 1
        )
        is_automatic = self.topology.partitions == 1 and is_sharded(modules[0])
        self.notice = AUTOMATIC_NOTICE if is_automatic else None
        self._groups: dict[Instruction, list[Dims]] = {}

    @property
    def is_solitary(self) -> bool:
        """Whether this is an ordinary program: one device, which talks neither to itself nor to the host."""
        instructions = self.structure.places.instructions()
        return self.topology.device_count == 1 and not any(x.op in TRANSFERS for x in instructions)

    def module_index(self, device: int) -> int:
        return device % len(self.modules)

    def module(self, device: int) -> Module:
        return self.modules[self.module_index(device)]

    def device_arguments(self, arguments: object, only: int | None = None) -> list[list[Array]]:
        """Each device's leaves, or `only` one's, from one list of arguments for each device that reports."""
        count, step = len(self.reporting_devices), self.reporting_devices.step
        lists = [()] * count if arguments is None else arguments
        if not isinstance(lists, list | tuple) or len(lists) != count:
            raise ArgumentError(f"expected a list that holds {count} list{'s' * (count > 1)} of arguments")
        leaves: list[list[Array]] = []
        for device, given in zip(self.reporting_devices, lists, strict=True):
            shapes = [parameter.shape for parameter in self.module(device).entry.parameters]
            try:
                if only is not None and only not in range(device, device + step):
                    shapes, given = [], ()
                elif not isinstance(given, list | tuple):
                    raise ArgumentError(f"expected a list of arguments, not {type(given).__name__}")
                leaves += [check_arguments(shapes, given)] * step
            except ArgumentError as error:
                raise ArgumentError(f"device {device}: {error}" if count > 1 else str(error)) from None
        return leaves

    def groups(self, x: Instruction) -> list[Dims]:
        if x not in self._groups:
            self._groups[x] = self.topology.groups(self.structure, x)
        return self._groups[x]

    def group(self, x: Instruction, device: int) -> Dims:
        """Those whom a device meets at a collective, itself among them; none if it takes no part."""
        return next((group for group in self.groups(x) if device in group), ())

    def peer(self, x: Instruction, device: int) -> int:
        """The device at the other end of a channel, which is of the same replica."""
        other = self.structure.places.module_of[self.structure.peer_computation(x)]
        return device - self.module_index(device) + other

    @cached_property
    def links(self) -> dict[Instruction, int]:
        """A number for each channel and collective, which its parts on all devices share."""
        structure = self.structure
        nodes = [*structure.channels.values(), *dict.fromkeys(map(structure.together, structure.collectives))]
        return {x: number for number, members in enumerate(nodes) for x in members}

    @cached_property
    def schedules(self) -> dict[Computation, list[Instruction]]:
        """The order within each computation that depends on its device, or calls one that does."""
        places = self.structure.places
        schedules: dict[Computation, list[Instruction]] = {}
        for computation in places.module_of:
            for x in computation.instructions:
                is_inside = any(callee in schedules for callee in x.called)
                if is_inside and x.op not in (ops.WHILE, ops.CONDITIONAL, ops.CALL, ops.FUSION):
                    raise UnsupportedError(f"{places[x]} applies a computation that depends on the device")
                if is_inside or x.op in DEVICE_OPS:
                    schedules[computation] = []
        for x in self._order:
            members = self.structure.together(x)
            if x is members[0] and len(set(map(places.module_index, members))) < len(members):
                listed = " and ".join(str(places[member]) for member in members)
                raise UnsupportedError(f"{listed} must run at once, so each needs a module of its own")
            if (schedule := schedules.get(places.computation(x))) is not None:
                schedule.append(x)
        return schedules
