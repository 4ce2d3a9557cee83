"""The memory that the threads of one run share, and each step written as actions on it.

Every end of a link has a counter. A channel passes its messages through a mailbox, which posting a receive
declares empty. In an exchange a device publishes its operand, reads the others' in place, and leaves once all
its readers have finished.
"""

import ctypes
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from fusel.distributed.running.actions import ACTION_WORDS, Action, DeviceState
from fusel.distributed.running.device import Device
from fusel.distributed.running.steps import ChannelStep, Exchange, Number, Post, Send, Step, describe_wait
from fusel.hlo.dtype import Array
from fusel.runtime.lowlevel.foreign import LINE_WORDS, WORD_BYTES

_LINE_BYTES = LINE_WORDS * WORD_BYTES
_Row = tuple[int, ...]  # An action's words. A WAIT has its peer as one more, for messages.


def _word(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


class Wiring:
    """It serves one run at a time, and any number in turn as long as they succeed."""

    def __init__(self, devices: Sequence[Device], host_hook: int) -> None:
        self._host_hook = host_hook
        self._blocks: dict[Hashable, tuple[int, Array]] = {}
        self.cancel = self._block("cancel")
        self._null = self._block("null")  # A cell from which an offset is an address.
        self._tables = [self._table(device) for device in devices]
        self.states = [self._block(("state", device.number)) for device in devices]
        for state, (_, starts, _) in zip(self.states, self._tables, strict=True):
            _word(state + WORD_BYTES * DeviceState.STEPS).value = starts.ctypes.data

    def stop(self) -> None:
        ctypes.c_int32.from_address(self.cancel).value = 1

    def waits(self) -> list[tuple[int, int]]:
        """For each device, the wait that it is in, which is 0 for none, and the number of that wait."""
        return [
            (
                _word(state + WORD_BYTES * DeviceState.WAITING).value,
                _word(state + WORD_BYTES * DeviceState.WAITS).value,
            )
            for state in self.states
        ]

    def unmet(self, device: int, wait: int) -> str | None:
        """What a wait is for, unless that has happened."""
        actions, _, owners = self._tables[device]
        row = (wait - actions.ctypes.data) // actions.strides[0]
        _, theirs, ours, lead, peer, _ = actions[row].tolist()
        return describe_wait(owners[row], peer) if _word(theirs).value < _word(ours).value + lead else None

    def _block(self, key: Hashable, byte_size: int = _LINE_BYTES) -> int:
        """Zeroed memory that shares no cache line."""
        if key not in self._blocks:
            memory = np.zeros(byte_size + 2 * _LINE_BYTES, np.uint8)
            self._blocks[key] = memory.ctypes.data + -memory.ctypes.data % _LINE_BYTES, memory
        return self._blocks[key][0]

    def _table(self, device: Device) -> tuple[Array, Array, list[Step]]:
        """The actions, the address of each step's first, and the step of each."""
        rows: list[_Row] = []
        firsts, owners = [], []
        for step in device.steps:
            own = [*self._actions(step, device.number), (Action.END,)]
            firsts.append(len(rows))
            rows += ((*row, *[0] * (ACTION_WORDS - len(row))) for row in own)
            owners += [step] * len(own)
        actions = np.array(rows, np.int64).reshape(-1, ACTION_WORDS)
        return actions, actions.ctypes.data + np.array(firsts, np.int64) * ACTION_WORDS * WORD_BYTES, owners

    def _actions(self, step: Step, device: int) -> Iterator[_Row]:
        if isinstance(step, ChannelStep):
            yield from self._channel(step, device)
        elif isinstance(step, Exchange):
            yield from self._exchange(step, device)
        elif isinstance(step, Number):
            constant = self._block(("number", step.value))
            ctypes.c_uint32.from_address(constant).value = step.value
            yield Action.COPY, ~0, 0, self._null, constant, 4
        else:
            yield Action.CALL, self._host_hook

    def _channel(self, step: ChannelStep, device: int) -> Iterator[_Row]:
        receiver = step.peer if isinstance(step, Send) else device
        posted, sent = (self._block((name, step.link, receiver)) for name in ("posted", "sent"))
        mailbox = self._block(("mailbox", step.link, receiver), sum(step.byte_sizes))
        arrays = list(
            enumerate(zip(accumulate(step.byte_sizes, initial=mailbox), step.byte_sizes, strict=False))
        )
        if isinstance(step, Post):
            yield Action.SIGNAL, posted
        elif isinstance(step, Send):
            yield Action.WAIT, posted, sent, 1, step.peer
            yield from ((Action.COPY, self._null, slot, ~n, 0, size) for n, (slot, size) in arrays)
            yield Action.SIGNAL, sent
        else:
            yield Action.WAIT, sent, posted, 0, step.peer
            yield from ((Action.COPY, ~n, 0, self._null, slot, size) for n, (slot, size) in arrays)

    def _exchange(self, step: Exchange, device: int) -> Iterator[_Row]:
        """The word after a device's counter is the cell of its operand."""

        def counter(owner: int) -> int:
            return self._block(("counter", step.link, owner))

        ours, size = counter(device), step.piece_bytes
        yield Action.PUBLISH, ours + WORD_BYTES
        yield Action.SIGNAL, ours
        if not step.sources:
            yield Action.COPY, ~1, 0, self._null, self._block(("zeros", size), size), size
        # Our own piece comes first, which gives the others time to arrive.
        for position, (peer, number) in sorted(
            enumerate(step.sources), key=lambda pair: pair[1].peer != device
        ):
            yield Action.WAIT, counter(peer), ours, 0, peer
            yield Action.COPY, ~1, position * size, counter(peer) + WORD_BYTES, number * size, size
        yield Action.SIGNAL, ours
        yield from ((Action.WAIT, counter(peer), ours, 0, peer) for peer, _ in step.targets)
