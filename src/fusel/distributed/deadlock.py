"""The report of a cycle of waits, as text and as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from fusel.distributed.operations import COLLECTIVES
from fusel.distributed.places import Place
from fusel.distributed.structure import Members, Structure
from fusel.errors import VerifyError
from fusel.hlo import ops
from fusel.hlo.module import Instruction

_LONGEST_LOCAL_RUN = 6  # Of steps within one device; the middle of a longer one is only counted.


@dataclass(frozen=True)
class Wait:
    """One step of a cycle: `waiter` cannot start before `awaited`, which is a member of the next step."""

    members: tuple[Place, ...]  # One instruction, or all that run as one.
    waiter: Place
    awaited: Place
    reason: str

    @property
    def is_local(self) -> bool:
        return len(self.members) == 1 and not self.waiter.instruction.op.has_effect


class DeadlockError(VerifyError):
    """Each step of `cycle` waits for the next, and the last for the first."""

    cycle: tuple[Wait, ...] = ()


def deadlock(structure: Structure, edges: Sequence[tuple[Instruction, Instruction]]) -> DeadlockError:
    """`edges` has a waiter and what it waits for, for each node of the cycle in turn."""
    place = structure.places.__getitem__
    cycle = tuple(
        Wait(tuple(map(place, structure.together(x))), place(x), place(awaited), _reason(x, awaited))
        for x, awaited in edges
    )
    lines = ["deadlock: each of these waits for the next"]
    for is_local, steps in groupby(cycle, lambda wait: wait.is_local):
        run = list(steps)
        if is_local and len(run) > _LONGEST_LOCAL_RUN:
            lines += [*map(_line, run[:2]), f"  ... {len(run) - 4:,} more", *map(_line, run[-2:])]
        else:
            lines += map(_line, run)
    lines.append(f"  {cycle[0].waiter.instruction.name} again")
    error = DeadlockError("\n".join(lines))
    error.cycle = cycle
    return error


def _reason(x: Instruction, awaited: Instruction) -> str:
    if awaited in x.operands:
        return f"needs its operand {awaited.name}"
    if awaited in x.control_predecessors:
        return f"follows {awaited.name} by a control edge"
    if x.op is ops.SEND:
        return f"cannot send on channel {x.attrs.channel_id} until {awaited.name} is posted"
    return f"gets its data on channel {x.attrs.channel_id} from {awaited.name}"


def _line(wait: Wait) -> str:
    others = [member for member in wait.members if member != wait.waiter]
    members: Members = tuple(member.instruction for member in wait.members)
    bond = "runs as one with" if members[0].op in COLLECTIVES else "runs side by side with"
    tail = f", and {bond} {', '.join(map(str, others))}" if others else ""
    return f"  {wait.waiter} {wait.reason}{tail}"
