"""When each node runs: a formula over the outcomes of Switches.

Nodes with equal formulas are live together. Formulas that are equivalent may still come out different,
which only costs a merge.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from fusel.tf import operations
from fusel.tf.graph import Function, Node, Tensor
from fusel.tf.ordering import Frame, is_back_edge


class Outcome(NamedTuple):
    """That `subject` took one of its values. A `case_count` of 0 makes it an unknown."""

    subject: Hashable
    case: int = 0
    case_count: int = 0


Formula = frozenset[Outcome]  # All of these hold.
ALWAYS: Formula = frozenset()


class _Recurrence(NamedTuple):
    """The Merges of one loop that start together, and are assumed to continue together."""

    frame: Frame
    start: Formula


def liveness(function: Function, frames: Mapping[str, Frame]) -> dict[str, Formula]:
    """For each node, in their order.

    Assumes first that loops are regular, then without those that proved not to be, then without any.
    """
    if not any(
        node.op in operations.V1_CONTROL_FLOW or node.op == "_Recv" for node in function.nodes.values()
    ):
        return dict.fromkeys(function.nodes, ALWAYS)
    trusted = set(frames.values())
    for _ in range(2):
        analysis = _Analysis(function, frames, trusted)
        if not (broken := analysis.broken_frames()):
            return analysis.formulas
        trusted -= broken
    return _Analysis(function, frames, set()).formulas


def describe_difference(first: Formula, second: Formula) -> str:
    predicates = sorted(str(outcome.subject) for outcome in first ^ second if outcome.case_count)
    return f"one may be dead while the other is live{f', depending on {predicates[0]}' if predicates else ''}"


class _Analysis:
    def __init__(self, function: Function, frames: Mapping[str, Frame], trusted: set[Frame]) -> None:
        self.formulas: dict[str, Formula] = {}
        self._nodes = function.nodes
        self._frames = frames
        self._trusted = trusted
        self._interned: dict[Formula, Formula] = {}
        self._back_edges: dict[_Recurrence, list[Tensor]] = defaultdict(list)
        self._continuations: dict[_Recurrence, set[Formula]] = defaultdict(set)
        for node in function.nodes.values():
            formula = self._formula(node)
            self.formulas[node.name] = self._interned.setdefault(formula, formula)

    def broken_frames(self) -> set[Frame]:
        """Where the Merges of a recurrence do not all continue under the one formula that its Exits imply."""
        broken = set()
        for loop, edges in self._back_edges.items():
            found = self._continuations[loop] | {self._edge(tensor) for tensor in edges}
            if len(found) > 1 or not found.pop() >= loop.start | {Outcome(loop)}:
                broken.add(loop.frame)
        return broken

    def _formula(self, node: Node) -> Formula:
        if node.op in operations.MERGE:
            return self._merge(node)
        if node.op == "ControlTrigger":
            return frozenset([Outcome(node.name)]) if self._frames[node.name] else ALWAYS
        formula = ALWAYS
        for part in (*map(self._edge, node.inputs), *(self.formulas[name] for name in node.control_inputs)):
            if part is not formula:
                formula = formula | part if formula else part
        if node.op in operations.ENTER and not node.attrs.get("is_constant"):
            return formula | {_first_iteration(self._frames[node.name])}
        if node.op in operations.EXIT:
            return self._exit(node, formula)
        return formula | {Outcome(node.name)} if node.op == "_Recv" else formula

    def _edge(self, tensor: Tensor) -> Formula:
        node, formula = self._nodes[tensor.node], self.formulas[tensor.node]
        if node.op not in operations.SWITCH or len(node.inputs) != 2:
            return formula
        count = node.attrs.get("num_outs", 0) if node.op == "_SwitchN" else 2
        return formula | {Outcome(self._predicate(node), tensor.port, count)}

    def _predicate(self, switch: Node) -> Hashable:
        tensor = switch.inputs[1]
        while (source := self._nodes[tensor.node]).op in ("Identity", "LoopCond") and source.inputs:
            tensor = source.inputs[0]
        # A ref variable may change between two Switches that read it.
        return switch.name if operations.has_ref_output(source) else tensor

    def _merge(self, node: Node) -> Formula:
        back = [tensor for tensor in node.inputs if is_back_edge(self._nodes[tensor.node], node)]
        forward = [self._edge(tensor) for tensor in node.inputs if tensor not in back]
        if not back:
            return _any_of(forward)
        frame = self._frames[node.name]
        first = _first_iteration(frame)
        if frame not in self._trusted or len(forward) != 1 or first not in forward[0]:
            return frozenset([Outcome(node.name)])
        loop = _Recurrence(frame, forward[0] - {first})
        self._back_edges[loop] += back
        return loop.start | {Outcome(loop)}

    def _exit(self, node: Node, formula: Formula) -> Formula:
        """A loop that leaves just when it does not continue leaves once, if it starts at all."""
        frame = self._frames[node.predecessors[0]]
        for outcome in formula:
            loop = outcome.subject
            if isinstance(loop, _Recurrence) and loop.frame == frame:
                running = loop.start | {outcome}
                match list(formula - running):
                    case [Outcome(subject, case, 2)] if formula > running:
                        self._continuations[loop].add(running | {Outcome(subject, 1 - case, 2)})
                        return loop.start
        return frozenset([Outcome(("exit", frame, formula))])


def _first_iteration(frame: Frame) -> Outcome:
    return Outcome(("first", frame))


def _any_of(formulas: Iterable[Formula]) -> Formula:
    terms = set(formulas)
    common = frozenset.intersection(*terms) if terms else ALWAYS
    terms = {term - common for term in terms}
    while complete := _complete_cases(terms):
        terms = {term for term in terms | complete if not any(term > other for other in complete)}
    return common if ALWAYS in terms else common | {Outcome(frozenset(terms))}


def _complete_cases(terms: set[Formula]) -> set[Formula]:
    """Each new f such that `f and p = i` is among the terms for every i."""
    cases: dict[tuple[Formula, Hashable, int], set[int]] = defaultdict(set)
    for term in terms:
        for outcome in term:
            if outcome.case < outcome.case_count:
                cases[term - {outcome}, outcome.subject, outcome.case_count].add(outcome.case)
    return {rest for (rest, _, count), seen in cases.items() if len(seen) == count} - terms
