"""Proves that the members of a batch go through a whole loop without needing each other.

A value is *cut* if it follows from state that holds the batch, and whole if every member sees the same.
"""

from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.parallel.axes import Axes, Batch
from fusel.passes.parallel.settling import find_vote, settled_elements
from fusel.passes.parallel.slots import changing_elements

Part = tuple[
    Instruction, int | None
]  # The part of a value that some members have along an axis, or all of it.


class CoupledError(Exception):
    """Says where members need each other."""


class Cuts:
    """The axes that hold a batch in a loop and all that it runs, given some in its `state`."""

    def __init__(self, loop: Instruction, batch: Batch, state: Axes) -> None:
        self.batch = batch
        self.axes: dict[Instruction, Axes] = {}  # Of each array of an instruction, unless all are whole.
        self.votes: set[Instruction] = set()  # By which members decide whether a loop goes on.
        self._enter_loop(loop, state)

    def of(self, x: Instruction) -> Axes:
        return self.axes.get(x) or (None,) * len(x.shape.leaves)

    def _enter_loop(self, loop: Instruction, first: Axes) -> list[Part]:
        """Cut the state until every trip keeps it so. Returns the parts that this needs from outside."""
        condition, body = loop.called
        state, vote = list(first), find_vote(loop)
        self.votes.update([vote] if vote else [])
        while True:
            wanted = self._enter(condition, tuple(state)) + self._enter(body, tuple(state))
            before = state.copy()
            for k, following in enumerate(body.root.operands):
                (axis,) = self.of(following)
                if state[k] is None:
                    state[k] = axis
                elif axis is None:
                    wanted += _reached([(following, state[k])], self)
                elif axis != state[k]:
                    raise CoupledError(f"{following.name} moves the batch to another axis")
            for k, axis in wanted:
                if state[k] is None and not is_invariant(loop, k):
                    state[k] = axis
            if state == before:
                break
        self.axes[loop] = tuple(state)
        if vote and vote.operands[0] in self.axes:
            self._check_vote(loop, vote)
        initial = loop.operands[0].operands
        return [(initial[k], axis) for k, axis in (*enumerate(state), *wanted) if axis is not None]

    def _check_vote(self, loop: Instruction, vote: Instruction) -> None:
        state, changing = self.axes[loop], changing_elements(loop)
        whole = {k for k in changing if state[k] is None}
        read = {state_index(x) for x in post_order([vote], lambda x: x.operands)}
        if not whole.isdisjoint(read | {user.attrs.index for user in loop.users}):
            raise CoupledError("the number of trips of the slowest member is used")
        if not settled_elements(loop, vote) >= {*changing} - whole:
            raise CoupledError("members that are done still change")

    def _enter(self, computation: Computation, given: Axes) -> list[tuple[int, int]]:
        """Returns the elements of the parameter that are whole, but of which only a part is needed."""
        wanted: list[Part] = []
        for x in computation.post_order():
            if x.op is ops.PARAMETER:
                self.axes[x] = given
            elif not any(operand in self.axes for operand in x.operands) or x in self.votes:
                continue
            elif x.op is ops.GET_TUPLE_ELEMENT:
                self._note(x, (self.axes[x.operands[0]][x.attrs.index],))
            elif x.op is ops.TUPLE:
                self._note(x, tuple(axis for operand in x.operands for axis in self.of(operand)))
            elif x.op is ops.WHILE:
                wanted += self._enter_loop(x, self.of(x.operands[0]))
            elif x.op is ops.CONDITIONAL:
                wanted += self._enter_branches(x)
            else:
                wanted += self._follow(x)
        return _reached(wanted, self)

    def _note(self, x: Instruction, axes: Axes) -> None:
        if any(axis is not None for axis in axes):
            self.axes[x] = axes

    def _enter_branches(self, conditional: Instruction) -> list[Part]:
        wanted: list[Part] = []
        results = [*self.of(conditional)]
        for branch, operand in zip(conditional.called, conditional.operands[1:], strict=True):
            wanted += [(operand.operands[k], axis) for k, axis in self._enter(branch, self.of(operand))]
            for n, axis in enumerate(self.of(branch.root)):
                if axis is not None and results[n] not in (None, axis):
                    raise CoupledError(f"the branches of {conditional.name} have the batch on different axes")
                results[n] = results[n] if axis is None else axis
        self.axes[conditional] = tuple(results)
        return wanted

    def _follow(self, x: Instruction) -> list[Part]:
        known = [self.of(operand)[0] for operand in x.operands]
        for axis in range(x.shape.leaves[0].rank):
            needed = self.batch.operand_axes(x, axis)
            if needed and all(cut in (None, need) for cut, need in zip(known, needed, strict=True)):
                if self.axes.setdefault(x, (axis,) * len(x.shape.leaves))[0] != axis:
                    break
                return list(zip(x.operands, needed, strict=True))
        raise CoupledError(f"{x.name} combines the members")


def _reached(wanted: list[Part], cuts: Cuts) -> list[tuple[int, int]]:
    """The parts of whole elements of the parameter from which these parts could be made."""

    def sources(part: Part) -> list[Part]:
        x, axis = part
        if axis is None or x in cuts.axes or state_index(x) is not None:
            return []
        if x.op is ops.GET_TUPLE_ELEMENT:
            return [] if x.operands[0].op in CONTROL_FLOW else [(x.operands[0], axis)]
        return list(zip(x.operands, cuts.batch.operand_axes(x, axis) or (), strict=False))

    parts = post_order(wanted, sources)
    return [
        (k, axis)
        for x, axis in parts
        if axis is not None and x not in cuts.axes and (k := state_index(x)) is not None
    ]
