"""The stages of a fusion, and the arrays that pass between them.

A fusion is one stage, or holds several one-stage fusions and says in its `backend_config` which axes they
share.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusel.hlo import ops
from fusel.hlo.attributes import Fusion
from fusel.hlo.module import Instruction
from fusel.loops import ir
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.lower import Lowered, lower
from fusel.native.value import Value

ArrayKey = tuple[Instruction, int]


class Member(NamedTuple):
    """A stage of a group. Equal keys in `operands` and `results` name the same array."""

    lowered: Lowered
    operands: tuple[Hashable, ...]
    results: tuple[Hashable, ...]
    axes: tuple[int, ...]  # The position among the stage's axes of each of the group's tile axes.

    def arrays(self) -> Iterator[tuple[Hashable, ir.Buffer]]:
        return zip(self.operands + self.results, self.lowered.operands + self.lowered.results, strict=True)


def tiled_attributes(axes: Sequence[Sequence[int]]) -> Fusion:
    """For a fusion whose stages, in the order they were added, share these axes."""
    return Fusion("kCustom", json.dumps({"tile_axes": axes}))


def array_key(instruction: Instruction) -> ArrayKey:
    """The instruction that makes this array's bytes, and which of its results they are."""
    while instruction.op is ops.RESHAPE:
        instruction = instruction.operands[0]
    if instruction.op is ops.GET_TUPLE_ELEMENT:
        return instruction.operands[0], instruction.attrs.index
    return instruction, 0


def as_member(stage: Instruction, axes: Sequence[int]) -> Member:
    results = tuple((stage, number) for number in range(len(stage.shape.leaves)))
    return Member(lower(stage.called[0]), tuple(map(array_key, stage.operands)), results, tuple(axes))


class FusedStages(ABC):
    """A fusion instruction as stages over named arrays."""

    def __init__(self, fusion: Instruction[Fusion]) -> None:
        computation = fusion.called[0]
        self._operands: Sequence[Hashable]
        self._results: Sequence[Hashable]
        if fusion.attrs.backend_config:
            stages = [instruction for instruction in computation.instructions if instruction.op is ops.FUSION]
            axes = json.loads(fusion.attrs.backend_config)["tile_axes"]
            self._members = list(map(as_member, stages, axes))
            self._operands = list(map(array_key, computation.parameters))
            root = computation.root
            self._results = list(map(array_key, root.operands if root.op is ops.TUPLE else [root]))
        else:
            lowered = lower(computation)
            self._operands, self._results = lowered.operands, lowered.results
            self._members = [Member(lowered, lowered.operands, lowered.results, ())]
        self._private = {key for member in self._members for key in member.results} - set(self._results)

    def overwritten(self) -> tuple[int, ...]:
        """For each leading result, the operand that it is an in-place update of."""
        return self._members[0].lowered.overwritten

    def may_share(self, operand: int, result: int) -> bool:
        """Whether the result may be written over the operand."""
        source, written = self._operands[operand], self._results[result]
        readers = [member for member in self._members if source in member.operands]
        if len(readers) != 1 or written not in readers[0].results:
            return not readers
        (member,) = readers
        numbers = (number for number, key in enumerate(member.operands) if key == source)
        return all(member.lowered.may_share(number, member.results.index(written)) for number in numbers)

    @property
    def has_product(self) -> bool:
        return any(member.lowered.stage.is_product for member in self._members)

    @abstractmethod
    def kernel(self, repeats: float) -> Kernel:
        """`repeats` is how often it is expected to run in one call."""

    def _pointers(self, frame: Frame) -> dict[Hashable, Value]:
        return dict(zip([*self._operands, *self._results], [*frame.operands, *frame.results], strict=True))
