"""Several programs, or several copies of one, that run side by side."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fusel.distributed.ordering import Ordering
from fusel.distributed.plan import GroupPlan
from fusel.distributed.reachability import Reachability
from fusel.distributed.structure import Members, Structure
from fusel.errors import ArgumentError
from fusel.forks import cached_property
from fusel.hlo.module import Instruction, Module

if TYPE_CHECKING:
    from fusel.distributed.program import GroupProgram


class Group:
    def __init__(self, modules: Iterable[Module], replicas: int | None = None) -> None:
        distinct: dict[Module, None] = {}
        for module in modules:
            distinct[module.clone() if module in distinct else module] = None
        if not distinct:
            raise ArgumentError("a group needs at least one module")
        self.modules = tuple(distinct)
        self._replicas = replicas

    def verify(self) -> None:
        """Raise if channels or collectives do not fit together, or if instructions wait for each other."""
        GroupPlan(self.modules, self._replicas)

    def run(
        self,
        arguments_per_device: Sequence[Sequence[Any]] | None = None,
        *,
        from_host: Callable[[int, int | None], Any] | None = None,
        to_host: Callable[[int, int | None, Any], object] | None = None,
        mpi: bool = False,
    ) -> list[Any]:
        """Each device's result. The first run verifies and compiles the group, and later ones reuse that."""
        from fusel.distributed.running.device import Host

        for name, function in (("from_host", from_host), ("to_host", to_host)):
            if function is not None and not callable(function):
                raise ArgumentError(f"{name} must be a function, not {type(function).__name__}")
        return self._program.run(arguments_per_device, Host(from_host, to_host), mpi=mpi)

    def find(self, module: int, name: str) -> Instruction:
        """The instruction with this name in one of the modules, in its entry if there are several."""
        if module not in range(len(self.modules)):
            raise ArgumentError(f"the modules are numbered 0 to {len(self.modules) - 1}, not {module!r}")
        for computation in reversed(self.modules[module].computations()):
            for x in computation.instructions:
                if x.name == name:
                    return x
        raise ArgumentError(f"module {module} has no instruction named {name!r}")

    def predecessors(self, instruction: Instruction) -> list[Instruction]:
        """What must run directly before an instruction, on any device."""
        return self._ordering.predecessors(instruction)

    def successors(self, instruction: Instruction) -> list[Instruction]:
        """What directly waits for an instruction, on any device."""
        return self._ordering.successors(instruction)

    def roots(self) -> list[Instruction]:
        """The instructions that nothing waits for."""
        return self._ordering.roots()

    def visit(
        self,
        callback: Callable[[Members], object],
        roots: Iterable[Instruction] | None = None,
        visited: set[Instruction] | None = None,
    ) -> None:
        """Call back with each tuple of instructions that run as one, after all that they wait for.

        `roots` limits that to what they need. Visits that share a set `visited` repeat nothing.
        """
        if not callable(callback):
            raise ArgumentError(f"callback must be a function, not {type(callback).__name__}")
        places = self._ordering.structure.places
        starts = list(places.instructions() if roots is None else roots)
        for start in starts:
            places.computation(start)  # Refuses a stranger.
        self._ordering.visit(callback, starts, visited)

    def reachability(self) -> Reachability:
        return Reachability(self._ordering)

    @cached_property
    def _ordering(self) -> Ordering:
        return Ordering(Structure(self.modules))

    @cached_property
    def _program(self) -> GroupProgram:
        from fusel.distributed.program import GroupProgram

        plan = GroupPlan(self.modules, self._replicas)
        if plan.notice:
            warnings.warn(plan.notice, stacklevel=4)
        return GroupProgram(plan)
