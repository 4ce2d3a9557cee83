"""What talks to what in a group of modules: channels, collectives across modules, and companions.

Companions are the loops, conditionals or calls whose computations talk to each other, and so must run side by
side. Host transfers take no part in any of this. A `Structure` exists only for a group that is well formed.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fusel.distributed.operations import CHANNEL_OPS, COLLECTIVES, collective_kind
from fusel.distributed.places import Level, Places, sharded_device
from fusel.errors import ArgumentError, VerifyError
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import AnyShape, TupleShape

Members = tuple[Instruction, ...]

_COMMUTATIVE = (ops.ADD, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM, ops.AND, ops.OR, ops.XOR)


class Channel(NamedTuple):
    send: Instruction
    send_done: Instruction
    recv: Instruction
    recv_done: Instruction


def payload(x: Instruction) -> AnyShape:
    """What a send, a recv, a recv-done or an infeed carries."""
    assert isinstance(x.shape, TupleShape)
    return x.shape.elements[0]


class Structure:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.places = Places(modules)
        self.channels: dict[int, Channel] = {}
        self.collective_groups: dict[int, Members] = {}  # By channel id.
        self.collectives: list[Instruction] = []  # Those within one module too.
        self._together: dict[Instruction, Members] = {}
        self._companions: dict[Instruction, list[Instruction]] = {}
        self._expressions: dict[Hashable, int] = {}  # Of computations too, once they are known.
        ends: dict[int, list[Instruction]] = {}
        members: dict[int, list[Instruction]] = {}
        for computation in self.places.module_of:
            for x in computation.instructions:
                if x.op in COLLECTIVES:
                    self.collectives.append(x)
                    # In a lone module collectives match by instruction, since JAX gives them all one id.
                    if x.attrs.channel_id and (len(modules) > 1 or sharded_device(x) is not None):
                        members.setdefault(x.attrs.channel_id, []).append(x)
                elif x.op in CHANNEL_OPS and not x.attrs.is_host_transfer:
                    ends.setdefault(x.attrs.channel_id, []).append(x)
        for number, found in ends.items():
            if number in members:
                raise VerifyError(
                    f"channel {number} cannot serve both {self._list([found[0], members[number][0]])}"
                )
            self._add_channel(number, found)
        for number, found in members.items():
            self._add_collective(number, found)
        for x, companions in self._companions.items():
            if x not in self._together:
                self._gather(sorted(companions, key=self.places.device), "must run side by side")

    def together(self, x: Instruction) -> Members:
        """The companions of an instruction or the members of its collective, itself among them."""
        return self._together.get(x) or (x,)

    def channel_of(self, x: Instruction) -> Channel | None:
        is_between_devices = x.op in CHANNEL_OPS and not x.attrs.is_host_transfer
        return self.channels[x.attrs.channel_id] if is_between_devices else None

    def peer_computation(self, x: Instruction) -> Computation:
        """The computation at the other end of an instruction's channel."""
        channel = self.channel_of(x)
        if channel is None:
            raise ArgumentError(f"{self.places[x]} is no part of a channel between devices")
        return self.places.computation(channel.recv if x in channel[:2] else channel.send)

    @property
    def largest_channel_id(self) -> int:
        return max([0, *self.channels, *(x.attrs.channel_id for x in self.collectives)])

    def _list(self, instructions: Sequence[Instruction]) -> str:
        return " and ".join(str(self.places[x]) for x in instructions)

    def _add_channel(self, number: int, found: Sequence[Instruction]) -> None:
        if not number:
            raise VerifyError(f"{self.places[found[0]]} needs a channel_id")
        starts = [x for x in found if x.op in (ops.SEND, ops.RECV)]
        by_op = {op: [x for x in found if x.op is op] for op in CHANNEL_OPS}
        for op, each in by_op.items():
            if not each:
                raise VerifyError(f"channel {number} has no {op.name} to go with {self._list(starts)}")
            if len(each) > 1:
                raise VerifyError(f"channel {number} has more than one {op.name}: {self._list(each)}")
        channel = self.channels[number] = Channel(*(each[0] for each in by_op.values()))
        send, recv, device = channel.send, channel.recv, self.places.device
        for start, done in (channel[:2], channel[2:]):
            if device(start) != device(done):
                raise VerifyError(f"on channel {number}, {self._list((start, done))} must share a device")
        if device(send) == device(recv):
            raise VerifyError(f"both ends of channel {number} are on one device: {self._list((send, recv))}")
        if payload(send) != payload(recv):
            raise VerifyError(
                f"on channel {number}, {self.places[send]} sends {payload(send)}, "
                f"but {self.places[recv]} receives {payload(recv)}"
            )
        self._join_surroundings(number, (send, recv))

    def _add_collective(self, number: int, found: Sequence[Instruction]) -> None:
        first = found[0]
        traits = [self._traits(x) for x in found]
        for x, own in zip(found, traits, strict=True):
            for trait, value in own.items():
                if value != traits[0][trait]:
                    raise VerifyError(f"on channel {number}, {self._list((first, x))} differ in {trait}")
        self.collective_groups[number] = self._gather(found, f"share channel {number}")
        self._join_surroundings(number, found)

    def _traits(self, x: Instruction) -> dict[str, object]:
        return {
            "kind": collective_kind(x),
            "shape": ([operand.shape for operand in x.operands], getattr(x.attrs, "dimensions", ())),
            "reducer": list(map(self._expression, x.called)),
        }

    def _expression(self, computation: Computation) -> int:
        """A number that equal computations share, whatever their names and their order in the text."""
        if computation in self._expressions:
            return self._expressions[computation]
        numbers: dict[Instruction, int] = {}
        for x in computation.post_order():
            operands = [numbers[operand] for operand in x.operands]
            if x.op in _COMMUTATIVE:
                operands.sort()
            key = (x.op, x.shape, x.attrs, tuple(operands), tuple(map(self._expression, x.called)))
            numbers[x] = self._expressions.setdefault(key, len(self._expressions))
        return self._expressions.setdefault(computation, numbers[computation.root])

    def _gather(self, found: Sequence[Instruction], why: str) -> Members:
        by_device: dict[int, Instruction] = {}
        for x in found:
            if (other := by_device.setdefault(self.places.device(x), x)) is not x:
                raise VerifyError(f"{self._list((other, x))} {why}, but are on one device")
        members = tuple(found)
        self._together.update(dict.fromkeys(members, members))
        return members

    def _join_surroundings(self, number: int, ends: Sequence[Instruction]) -> None:
        first = self.places.nesting(ends[0])
        for end in ends[1:]:
            path = self.places.nesting(end)
            if _within(path) != _within(first):
                raise VerifyError(
                    f"on channel {number}, {self.places[ends[0]]} is in {_within(first)}, "
                    f"but {self.places[end]} is in {_within(path)}"
                )
            for ours, theirs in zip(first, path, strict=True):
                self._make_companions(ours.caller, theirs.caller)

    def _make_companions(self, x: Instruction, y: Instruction) -> None:
        sets = (self._companions.setdefault(each, [each]) for each in (x, y))
        smaller, larger = sorted(sets, key=len)
        if smaller is not larger:
            larger += smaller
            self._companions.update(dict.fromkeys(smaller, larger))


def _within(path: Sequence[Level]) -> str:
    return " in ".join(map(str, reversed(path))) or "the entry"
