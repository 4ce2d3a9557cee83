"""What a device of a group may ask of the others, or of the host.

A device's program takes a step through the ABI's host-call hook, which gets the step's operands and then its
results. No step keeps a buffer beyond its own call, so buffer assignment needs to know nothing about them.
`link` numbers a channel or collective alike on all devices; its steps are matched by counting.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fusel.hlo.shape import AnyShape
from fusel.runtime.image import HostCall


@dataclass(frozen=True)
class Step:
    name: str  # Its instruction and place, for messages.


@dataclass(frozen=True)
class Number(Step):
    """Yields a `u32` that differs between devices, so that they can share their code."""

    value: int


@dataclass(frozen=True)
class ChannelStep(Step):
    link: int
    peer: int
    byte_sizes: tuple[int, ...]  # Of the arrays in a message.


class Post(ChannelStep):
    """Allows the peer one more message."""


class Send(ChannelStep):
    """Waits until the message is allowed, and hands it over."""


class Receive(ChannelStep):
    """Waits for the message that was allowed."""


class Piece(NamedTuple):
    peer: int
    number: int  # Among the equal pieces of the sender's operand.


@dataclass(frozen=True)
class Exchange(Step):
    """Fills the result with pieces of devices' operands, in order. With no `sources` it is one of zeros."""

    link: int
    piece_bytes: int
    sources: tuple[Piece, ...]
    targets: tuple[Piece, ...]  # What is taken from this device's operand, and by whom.


@dataclass(frozen=True)
class HostStep(Step):
    """One that only Python can answer."""


@dataclass(frozen=True)
class HostTransfer(HostStep):
    channel: int | None  # None for infeed and outfeed.
    shape: AnyShape
    is_incoming: bool


@dataclass(frozen=True)
class HostCallback(HostStep):
    """A call of a Python function, which a module's text does not hold."""

    call: HostCall
    only_on: int | None  # The one device that makes it, unless all do.


def describe_wait(step: Step, peer: int) -> str:
    if isinstance(step, Send):
        return f"waits at {step.name} for device {peer} to post the recv"
    return f"waits at {step.name} for device {peer} to {'send' if isinstance(step, Receive) else 'take part'}"
