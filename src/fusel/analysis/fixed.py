"""Which values are the same on every call, because they are made from weights alone.

A *weight* is a large constant, which is a `weight` instruction by the time passes see it, or one of the
module's `fixed_parameters`. Ordinary constants and iotas may take part, but make nothing fixed on their own.
The unchanging state of a loop and the operands of a branch are fixed if what they were given is. So is the
parameter of shared layers, though each has its own value.

`passes/prologue.py` computes fixed values once, when the program is loaded, but keeps only those that are no
larger than what they are made from. A backend's own pass wraps a value in `keep` to have exactly that value
stored, whatever its size and type: panels with their padding, or transformed filters.
"""

from fusel.analysis.purity import is_pure
from fusel.analysis.trip_count import is_invariant, is_transparent, state_index
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.layers import LAYER, Layer, layer_calls
from fusel.hlo.module import Computation, Instruction, Module

Sources = dict[Instruction, tuple[Instruction, ...]]

_PLUMBING = (ops.PARAMETER, ops.TUPLE, ops.AFTER_ALL, ops.CONDITIONAL, LAYER)


def fixed_values(module: Module) -> set[Instruction]:
    """In the entry, and in the loops and branches that it runs. The module is in the form PREPARE leaves."""
    return FixedValues(module).fixed


def keep(b: Builder, x: Instruction) -> Instruction:
    """`x`, to be stored by the prologue as it is. The mark does nothing to a value that is not fixed."""
    return b.emit(ops.OPT_BARRIER, x)


def is_kept(x: Instruction) -> bool:
    """Core HLO has no barriers but these marks."""
    return x.op is ops.OPT_BARRIER


class FixedValues:
    def __init__(self, module: Module) -> None:
        self.fixed: set[Instruction] = set()
        # For all that is the same on every call, and in an order of evaluation, what it is made from: its
        # operands or, for an element of a callee's parameter, the caller's value. A shared layer has several.
        self.sources: Sources = {}
        self.homes: dict[Instruction, Computation] = {}
        self.layers: dict[Computation, list[Instruction[Layer]]] = {}  # Those that each is a part of.
        self._unprepared = module.unprepared_weights
        if not module.weights and not module.fixed_parameters:
            return
        declared = [x for x in module.entry.parameters if x.attrs.number in module.fixed_parameters]
        self.fixed.update(declared)
        self.sources = dict.fromkeys(declared, ())
        self._visit_from(module.entry, [])
        for layer, calls in layer_calls(module.entry).items():
            for x, given in zip(
                layer.parameters, zip(*[call.operands for call in calls], strict=True), strict=True
            ):
                if all(each in self.sources for each in given):
                    self.sources[x] = given
                    self.fixed.update([x] if self.fixed.issuperset(given) else [])
            self._visit_from(layer, calls)

    def _visit_from(self, start: Computation, layers: list[Instruction[Layer]]) -> None:
        pending: list[tuple[Computation, dict[int, Instruction]]] = [(start, {})]
        while pending:
            computation, given = pending.pop()
            self.layers[computation], order = layers, computation.post_order()
            self._visit(order, computation, given)
            pending += [each for x in order if x.called for each in _unchanging_operands(x)]

    def _visit(self, order: list[Instruction], home: Computation, given: dict[int, Instruction]) -> None:
        known = self.sources
        for x in order:
            index = state_index(x) if given else None
            sources = (given[index],) if index is not None and index in given else x.operands
            for source in sources:
                if source not in known:
                    break
            else:
                if self._may_be_fixed(x):
                    known[x], self.homes[x] = sources, home
                    if x.op is ops.WEIGHT or not self.fixed.isdisjoint(sources):
                        self.fixed.add(x)

    def _may_be_fixed(self, x: Instruction) -> bool:
        if x.op in _PLUMBING or x.control_predecessors or x.control_successors or not is_pure(x):
            return False
        return x.op is not ops.WEIGHT or x.attrs.weight not in self._unprepared


def _unchanging_operands(x: Instruction) -> list[tuple[Computation, dict[int, Instruction]]]:
    """Each computation that `x` runs, with the values that elements of its parameter always have."""
    if x.op is ops.WHILE:
        initial = x.operands[0].operands if is_transparent(x) else ()
        given = {k: value for k, value in enumerate(initial) if is_invariant(x, k)}
        return [(callee, given) for callee in x.called]
    if x.op is ops.CONDITIONAL:
        return [
            (branch, dict(enumerate(operand.operands)) if operand.op is ops.TUPLE else {})
            for branch, operand in zip(x.called, x.operands[1:], strict=True)
        ]
    return []
