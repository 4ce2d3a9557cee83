"""Each collective as exchanges of bytes, with ordinary HLO around them.

A reduction combines its operands in the order of the group, whoever computes it. So the result has the same
bits on every device, for any size and over any transport.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

from fusel.distributed.operations import collective_kind
from fusel.distributed.running.steps import Piece
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims

# From a device's group and its own number: the pieces that it reads, and those that are read from it.
Pattern = Callable[[Dims, int], tuple[Sequence[Piece], Sequence[Piece]]]

_MOST_GATHERED_BYTES = 64 << 10  # Up to here, reducing everything everywhere beats a second exchange.


class Peers(Protocol):
    """The devices that meet at one collective."""

    @property
    def size(self) -> int: ...

    def exchange(self, x: Instruction, dims: Dims, piece_count: int, pattern: Pattern) -> Instruction:
        """An array of `dims` made of the others' pieces, where `x` is cut into `piece_count`."""

    def position(self) -> Instruction:
        """This device's, in its group."""

    def permute(self, x: Instruction) -> Instruction: ...


def _everyone(group: Dims, _: int) -> tuple[list[Piece], list[Piece]]:
    pieces = [Piece(peer, 0) for peer in group]
    return pieces, pieces


def _dealt(group: Dims, device: int) -> tuple[list[Piece], list[Piece]]:
    position = group.index(device)
    return [Piece(peer, position) for peer in group], [Piece(peer, n) for n, peer in enumerate(group)]


def _partner(group: Dims, device: int) -> tuple[list[Piece], list[Piece]]:
    return _everyone(tuple(peer for peer in group if peer != device), device)


def _from_first(group: Dims, device: int) -> tuple[list[Piece], list[Piece]]:
    readers = group if group[:1] == (device,) else ()
    return [Piece(root, 0) for root in group[:1]], [Piece(peer, 0) for peer in readers]


def expand_collective(
    b: Builder, x: Instruction, operands: Sequence[Instruction], peers: Peers
) -> list[Instruction]:
    """One result for each operand."""
    kind, expander = collective_kind(x), _Expander(b, peers)
    if kind is ops.COLLECTIVE_PERMUTE:
        return [peers.permute(operands[0])]
    if kind is ops.COLLECTIVE_BROADCAST:
        return [peers.exchange(each, each.array.dims, 1, _from_first) for each in operands]
    if peers.size == 1:
        return list(operands)
    if kind is ops.ALL_REDUCE:
        return [expander.all_reduce(each, x.called[0]) for each in operands]
    if not x.attrs.dimensions:  # An all-to-all with one operand for each device.
        stacked = b.concatenate([b.reshape(each, (1, *each.array.dims)) for each in operands], 0)
        return expander.rows(expander.deal(stacked))
    [axis] = x.attrs.dimensions
    if kind is ops.ALL_GATHER:
        return [expander.join(expander.gather(each), axis) for each in operands]
    dealt = [expander.deal(expander.split(each, axis)) for each in operands]
    if kind is ops.ALL_TO_ALL:
        return [expander.join(each, axis) for each in dealt]
    return [expander.fold(expander.rows(each), x.called[0]) for each in dealt]


class _Expander:
    """A stack is an array with one row for each device of the group."""

    def __init__(self, b: Builder, peers: Peers) -> None:
        self.b = b
        self.peers = peers

    def gather(self, x: Instruction) -> Instruction:
        return self.peers.exchange(x, (self.peers.size, *x.array.dims), 1, _everyone)

    def deal(self, stack: Instruction) -> Instruction:
        return self.peers.exchange(stack, stack.array.dims, self.peers.size, _dealt)

    def split(self, x: Instruction, axis: int) -> Instruction:
        dims, size = x.array.dims, self.peers.size
        cut = self.b.reshape(x, (*dims[:axis], size, dims[axis] // size, *dims[axis + 1 :]))
        return self.b.transpose(cut, [axis, *(other for other in range(len(dims) + 1) if other != axis)])

    def join(self, stack: Instruction, axis: int) -> Instruction:
        size, *dims = stack.array.dims
        dims[axis] *= size
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)]
        return self.b.reshape(self.b.transpose(stack, order), dims)

    def rows(self, stack: Instruction) -> list[Instruction]:
        size, *dims = stack.array.dims
        return [self.b.reshape(self.b.slice_axis(stack, 0, row, row + 1), dims) for row in range(size)]

    def fold(self, arrays: Sequence[Instruction], reducer: Computation) -> Instruction:
        axes = at.Dimensions(tuple(range(arrays[0].array.rank)))
        return reduce(lambda x, y: self.b.emit(ops.MAP, x, y, attrs=axes, called=[reducer]), arrays)

    def all_reduce(self, x: Instruction, reducer: Computation) -> Instruction:
        b, shape, size = self.b, x.array, self.peers.size
        if shape.byte_size * size <= _MOST_GATHERED_BYTES:
            return self.fold(self.rows(self.gather(x)), reducer)
        if size == 2:  # One swap moves no more than the two exchanges below, and copies nothing of our own.
            other, position = self.peers.exchange(x, shape.dims, 1, _partner), self.peers.position()
            is_first = b.broadcast(
                b.compare(position, at.Direction.EQ, b.full(position.array, 0)), shape.dims
            )
            return self.fold([b.select(is_first, x, other), b.select(is_first, other, x)], reducer)
        # Each device reduces one piece, and then all gather the pieces.
        count = shape.element_count
        padded = b.pad(b.reshape(x, (count,)), b.full(shape.with_dims(()), 0), (0,), (-count % size,))
        piece = self.fold(self.rows(self.deal(self.split(padded, 0))), reducer)
        return b.reshape(b.slice_axis(self.join(self.gather(piece), 0), 0, 0, count), shape.dims)
