"""Gives each layer its own copy of the stages that it shared, so that kernels may span two layers."""

from collections.abc import Hashable, Sequence

from fusel.hlo import ops
from fusel.hlo.attributes import Weight
from fusel.hlo.layers import Layer, layer_calls
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.passes.fusion.outline import Reasons
from fusel.passes.inline import CONTROL_FLOW

Copies = dict[Instruction, Instruction]


def inline_layers(module: Module, reasons: Reasons) -> bool:
    entry, calls = module.entry, layer_calls(module.entry)
    for layer, callers in calls.items():
        order, earlier = layer.post_order(), dict[Hashable, Instruction]()
        for call in callers:
            copies = dict(zip(layer.parameters, call.operands, strict=True))
            _Copier(call.attrs, reasons).copy(order, entry, copies, earlier)
            root = copies[layer.root]
            for element in list(call.users):
                entry.replace_uses(element, root.operands[element.attrs.index])
                remove_if_dead(entry, element)
            remove_if_dead(entry, root)
    if calls:
        entry.sort()
    return bool(calls)


class _Copier:
    def __init__(self, layer: Layer, reasons: Reasons) -> None:
        self.labels, self.weights, self.reasons = layer.labels, layer.weights, reasons

    def copy(
        self,
        order: Sequence[Instruction],
        target: Computation,
        copies: Copies,
        earlier: dict[Hashable, Instruction],
    ) -> None:
        """What an `earlier` layer made from the same operands, such as a mask, serves this one too."""
        for x in order:
            if x in copies:
                continue
            operands = [copies[operand] for operand in x.operands]
            is_own = (
                x.op is ops.WEIGHT or x.op in CONTROL_FLOW or x.control_predecessors or x.control_successors
            )
            if not is_own and (known := earlier.get((x, *operands))) in target.instructions:
                copies[x] = known
                continue
            copy = copies[x] = earlier[x, *operands] = target.add(x.clone(operands))
            for predecessor in x.control_predecessors:
                copy.run_after(copies[predecessor])
            self._relabel(x, copy)

    def _relabel(self, x: Instruction, copy: Instruction) -> None:
        copy.name = self.labels.get(x.name, x.name)
        copy.metadata = x.metadata and self.labels.get(x.metadata, x.metadata)
        if x in self.reasons:
            self.reasons[copy] = [line.replace(f"{x.name} is", f"{copy.name} is") for line in self.reasons[x]]
        if x.op is ops.WEIGHT:
            copy.attrs = Weight(self.weights.get(x.attrs.weight, x.attrs.weight))
        elif x.op in CONTROL_FLOW:
            copy.called = tuple(map(self._own, x.called))

    def _own(self, computation: Computation) -> Computation:
        twin, copies = Computation(self.labels.get(computation.name, computation.name)), Copies()
        self.copy(computation.post_order(), twin, copies, {})
        twin.root = copies[computation.root]
        return twin
