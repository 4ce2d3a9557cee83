"""Where each instruction of a group is: its module, its device, and the control flow around it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusel.errors import ArgumentError, VerifyError
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module

_SINGLE_DEVICE = re.compile(r"\{\s*(?:\{\s*)*maximal\s+device=([0-9]{1,9})\b")


class Level(NamedTuple):
    """One step inwards: to the computation `caller.called[number]`."""

    caller: Instruction
    number: int

    def __str__(self) -> str:
        """Two levels read alike exactly if they are of one kind."""
        if self.caller.op is ops.WHILE:
            return "a while body" if self.number else "a while condition"
        return f"branch {self.number} of a conditional" if self.caller.op is ops.CONDITIONAL else "a call"


@dataclass(frozen=True)
class Place:
    """An instruction, with what a person needs to find it."""

    instruction: Instruction
    device: int
    module: str
    path: str

    @property
    def source(self) -> str:
        """The line of the program's text, then that of the code it was made from, where they are known."""
        x = self.instruction
        text = f"{self.path}:{x.line}" if self.path and x.line else self.path or f"module {self.module}"
        origin = x.metadata
        return (
            f"{text}, from {origin.source_file}:{origin.source_line}"
            if origin and origin.source_file
            else text
        )

    def __str__(self) -> str:
        return f"{self.instruction.name} (device {self.device}, {self.source})"


def sharded_device(x: Instruction) -> int | None:
    found = x.sharding and _SINGLE_DEVICE.match(x.sharding)
    return int(found[1]) if found else None


class Places:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.modules = modules
        self.module_of: dict[Computation, int] = {}  # Of every computation, callees first.
        self._home: dict[Instruction, Computation] = {}
        self._callers: dict[Computation, list[Level]] = {}
        for index, module in enumerate(modules):
            for computation in module.computations():
                self.module_of[computation] = index
                self._callers[computation] = []
                self._home.update(dict.fromkeys(computation.instructions, computation))
                for x in computation.instructions:
                    for number, callee in enumerate(x.called):
                        self._callers[callee].append(Level(x, number))

    def instructions(self) -> Iterable[Instruction]:
        return self._home

    def computation(self, x: Instruction) -> Computation:
        if not isinstance(x, Instruction) or x not in self._home:
            raise ArgumentError(f"expected an instruction of this group, not {x!r}")
        return self._home[x]

    def module_index(self, x: Instruction) -> int:
        return self.module_of[self.computation(x)]

    def device(self, x: Instruction) -> int:
        sharded = sharded_device(x)
        return self.module_index(x) if sharded is None else sharded

    def __getitem__(self, x: Instruction) -> Place:
        module = self.modules[self.module_index(x)]
        return Place(x, self.device(x), module.name, module.path)

    def nesting(self, x: Instruction) -> list[Level]:
        """The path from the entry to an instruction that communicates, which must be the only one."""
        path: list[Level] = []
        computation = self.computation(x)
        while callers := self._callers[computation]:
            caller = callers[0].caller
            if len(callers) > 1:
                raise VerifyError(
                    f"{self[x]} communicates from {computation.name}, which both {self[caller]} and "
                    f"{self[callers[1].caller]} call; give each a copy with channels of its own"
                )
            if caller.op not in (ops.WHILE, ops.CONDITIONAL, ops.CALL):
                raise VerifyError(
                    f"{self[x]} communicates from inside the {caller.op.name} {caller.name}; "
                    "only the entry, loops, branches and calls may"
                )
            path.append(callers[0])
            computation = self._home[caller]
        return path[::-1]
