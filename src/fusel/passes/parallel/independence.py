"""Proves that the members of a batch go through a whole loop without needing each other.

A value is *cut* if it follows from state that holds the batch, and whole if every member sees the same.
"""

from contextlib import suppress

from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.parallel.axes import Axes, Batch
from fusel.passes.parallel.settling import find_vote, settled_elements
from fusel.passes.parallel.slots import changing_elements

_MOST_ROUNDS = 16  # Each reads the whole loop, and may cut only one more element of its state.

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
        self._tried: set[tuple[Instruction, int]] = set()
        self._enter_loop(loop, state)

    def of(self, x: Instruction) -> Axes:
        return self.axes.get(x) or (None,) * len(x.shape.leaves)

    def _enter_loop(self, loop: Instruction, first: Axes) -> list[Part]:
        """Cut the state until every trip keeps it so. Returns the parts that this needs from outside."""
        condition, body = loop.called
        state, vote = list(first), find_vote(loop)
        self.votes.update([vote] if vote else [])
        for _ in range(_MOST_ROUNDS):
            tried = len(self._tried)
            wanted = self._enter(condition, tuple(state)) + self._enter(body, tuple(state))
            before = state.copy()
            for k, following in enumerate(body.root.operands):
                (axis,) = self.of(following)
                if state[k] is None:
                    state[k] = axis
                elif axis is None:
                    wanted += self._reached([(following, state[k])])
                elif axis != state[k]:
                    raise CoupledError(f"{following.name} moves the batch to another axis")
            for k, axis in wanted:
                if state[k] is None and not is_invariant(loop, k):
                    state[k] = axis
            if state == before and len(self._tried) == tried:
                break
        else:
            raise CoupledError("the batch passes through too long a chain of the state's elements")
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
            elif not any(each in self.axes for each in (x, *x.operands)) or x in self.votes:
                continue
            elif x.op is ops.GET_TUPLE_ELEMENT:
                self._note(x, (self.axes[x.operands[0]][x.attrs.index],))
            elif x.op is ops.TUPLE:
                self._note(x, tuple(axis for operand in x.operands for axis in self.of(operand)))
            elif x.op is ops.WHILE:
                wanted += self._enter_loop(x, self._merged(x, x.operands[0]))
            elif x.op is ops.CONDITIONAL:
                wanted += self._enter_branches(x)
            else:
                wanted += self._follow(x)
        return self._reached(wanted)

    def _note(self, x: Instruction, axes: Axes) -> None:
        if any(axis is not None for axis in axes):
            self.axes[x] = axes

    def _merged(self, control: Instruction, source: Instruction) -> Axes:
        """What is known of a loop or conditional, with what it gets from a tuple."""
        pairs = list(zip(self.of(control), self.of(source), strict=True))
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise CoupledError(f"{control.name} gets the batch on different axes")
        return tuple(given if own is None else own for own, given in pairs)

    def _enter_branches(self, conditional: Instruction) -> list[Part]:
        wanted: list[Part] = []
        for branch, operand in zip(conditional.called, conditional.operands[1:], strict=True):
            wanted += [(operand.operands[k], axis) for k, axis in self._enter(branch, self.of(operand))]
            self.axes[conditional] = self._merged(conditional, branch.root)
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

    def _reached(self, wanted: list[Part]) -> list[tuple[int, int]]:
        """The parts of whole elements of the parameter from which these parts could be made."""

        def sources(part: Part) -> list[Part]:
            x, axis = part
            if axis is None or x in self.axes or state_index(x) is not None:
                return []
            if x.op is not ops.GET_TUPLE_ELEMENT:
                return list(zip(x.operands, self.batch.operand_axes(x, axis) or (), strict=False))
            if x.operands[0].op is ops.WHILE:
                self._try_to_cut(x.operands[0], x.attrs.index, axis)
            return [] if x.operands[0].op in CONTROL_FLOW else [(x.operands[0], axis)]

        parts = [(x, axis) for x, axis in post_order(wanted, sources) if x not in self.axes]
        return [(k, axis) for x, axis in parts if axis is not None and (k := state_index(x)) is not None]

    def _try_to_cut(self, loop: Instruction, k: int, axis: int) -> None:
        """An inner loop may hold the batch although it is given nothing that is cut."""
        if (loop, k) not in self._tried and not is_invariant(loop, k):
            self._tried.add((loop, k))
            with suppress(CoupledError):
                state = tuple(axis if n == k else known for n, known in enumerate(self.of(loop)))
                self.axes[loop] = Cuts(loop, self.batch, state).of(loop)
