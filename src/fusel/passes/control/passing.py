"""What loops and conditionals have in common: values passed to a computation in one flat tuple."""

from collections.abc import Iterable

from fusel.analysis.trip_count import state_index
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction


class Demand:
    """The elements of its parameter that a computation reads, for its effects and the results asked for."""

    def __init__(self, computation: Computation) -> None:
        self._reached: set[Instruction] = set()
        self.for_effects = self.add(
            each
            for each in computation.instructions
            if (each.op.has_effect or each.called or each.op is ops.CUSTOM_CALL) and each.has_effect
        )

    def add(self, results: Iterable[Instruction]) -> list[int]:
        """The elements that these need, but for some that were returned before."""
        indices = []
        pending = list(results)
        while pending:
            x = pending.pop()
            if x not in self._reached:
                self._reached.add(x)
                if (index := state_index(x)) is None:
                    pending += x.operands
                else:
                    indices.append(index)
        return indices


def used_elements(x: Instruction) -> list[int]:
    return [user.attrs.index for user in x.users]


def is_token(x: Instruction) -> bool:
    return x.array.dtype is DType.TOKEN


def seed_of(x: Instruction) -> Instruction | None:
    """What has to be passed for `regrow` to make `x` again: nothing, a scalar, or `x` itself."""
    if x.op is ops.BROADCAST and (x.operands[0].op is ops.IOTA or not x.attrs.dimensions):
        x = x.operands[0]
    return None if x.op is ops.CONSTANT or x.op is ops.IOTA else x


def regrow(b: Builder, x: Instruction, seed: Instruction | None) -> Instruction:
    """Make `x` in another computation, where `seed` stands for `seed_of(x)`."""
    if seed is not None and seed.shape == x.shape:
        return seed
    return b.computation.add(x.clone([regrow(b, operand, seed) for operand in x.operands]))


def placeholder(b: Builder, x: Instruction) -> Instruction:
    """Stands for a value that only dead code reads."""
    return b.emit(ops.AFTER_ALL) if is_token(x) else b.full(x.array, 0)
