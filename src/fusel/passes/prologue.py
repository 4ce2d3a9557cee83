"""Splits off the work on weights alone, as a program that is run once, when the main one is loaded.

The main program reads each result as a new weight. Nothing is widened or expanded unless a backend asked
for it with `keep`: a value is stored only if it is no larger than what it is made from.
"""

from dataclasses import dataclass

from fusel.analysis.fixed import FixedValues, is_kept
from fusel.hlo import ops
from fusel.hlo.attributes import Parameter, Weight
from fusel.hlo.build.builder import Builder
from fusel.hlo.layers import LAYER
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.hlo.shape import Shape
from fusel.passes.control.conditionals import shrink_conditional
from fusel.passes.control.loop_state import forward_invariant, shrink_state
from fusel.passes.flatten import forward_element
from fusel.passes.rewrite import RuleSet, apply_rules, rule

# These cost nothing where they are read, so storing them would only hold a weight twice.
_VIEWS = (ops.WEIGHT, ops.PARAMETER, ops.RESHAPE, ops.BROADCAST, ops.SLICE, ops.BITCAST, ops.BITCAST_CONVERT)
_SELECTIONS = (ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER)
_STORED = (ops.WEIGHT, ops.PARAMETER, ops.CONSTANT)
_NEGLIGIBLE_BYTES = 64

_Value = tuple[Instruction, Instruction | None]  # In a shared layer, with the call that it is for.


@dataclass(frozen=True)
class Split:
    """The result of `module` is a tuple of new weights, which are numbered after those that were there."""

    module: Module
    reads: tuple[Weight | Parameter, ...]  # For each of its parameters, what the main program calls it.


@rule(ops.OPT_BARRIER)
def _drop_mark(b: Builder, mark: Instruction) -> Instruction:
    return mark.operands[0]


_DROP_MARKS = RuleSet([_drop_mark])
# Loops and branches let go of the originals. No rule here looks at arithmetic, so none can undo packing.
_TIDY = RuleSet([_drop_mark, forward_element, forward_invariant, shrink_state, shrink_conditional])


def split_prologue(module: Module) -> Split | None:
    """Changes `module`, which is core HLO but for the marks of `keep`, into the main program."""
    values = FixedValues(module)
    stored = _worth_storing(values)
    if not stored:
        if any(is_kept(x) for computation in module.computations() for x in computation.instructions):
            apply_rules(module, _DROP_MARKS)
        return None
    split, numbers = _outline(module, values, stored)
    for count, x in enumerate(stored):
        home = values.homes[x]
        for call in values.layers[home]:  # Each puts its own number in the place of a negative one.
            call.attrs.weights[~count] = numbers[x, call]
        attrs = Weight(~count if values.layers[home] else numbers[x, None])
        home.replace_uses(x, home.add(Instruction(ops.WEIGHT, x.shape, attrs=attrs, metadata=x.metadata)))
    while apply_rules(module, _TIDY):
        pass
    return split


def _worth_storing(values: FixedValues) -> list[Instruction]:
    sources, made_from = values.sources, _source_bytes(values)
    laid_out: set[Instruction] = set()  # Kept, or the view by which the main program reads what is.
    for x in sources:
        if is_kept(x) or not laid_out.isdisjoint(x.operands):
            laid_out.add(x)

    def pays(x: Instruction) -> bool:
        if x not in values.fixed or not isinstance(x.shape, Shape) or sources[x] != x.operands:
            return False
        return is_kept(x) or (
            x.op not in _VIEWS
            and x not in laid_out
            and x.shape.byte_size <= max(made_from[x], _NEGLIGIBLE_BYTES)
        )

    roots = {home.root for home in values.homes.values()}

    def is_reader(user: Instruction, x: Instruction) -> bool:
        """A layer only hands a fixed value on to its own instructions."""
        if user.op is not LAYER:
            return user not in sources
        pairs = zip(user.operands, user.called[0].parameters, strict=True)
        return any(operand is x and parameter not in sources for operand, parameter in pairs)

    read_by_the_rest = [x for x in sources if x in roots or any(is_reader(user, x) for user in x.users)]
    return [x for x in post_order(read_by_the_rest, lambda x: () if pays(x) else sources[x]) if pays(x)]


def _source_bytes(values: FixedValues) -> dict[Instruction, float]:
    """For each value, the fewest bytes that it can be made from without much work."""
    found: dict[Instruction, float] = {}
    for x, sources in values.sources.items():
        size = x.shape.byte_size
        if x.op in _STORED:
            found[x] = size
        elif x.op in _SELECTIONS:  # A part of a widened weight is widened too.
            found[x] = found[sources[0]] * size / max(sources[0].shape.byte_size, size, 1)
        else:
            found[x] = size if is_kept(x) else min(size, sum(found[each] for each in dict.fromkeys(sources)))
    return found


def _outline(
    module: Module, values: FixedValues, stored: list[Instruction]
) -> tuple[Split, dict[_Value, int]]:
    """The prologue, and the number of the weight that each stored value is. Equal values are one result."""
    b = Builder(Computation("prologue"))
    twins: dict[_Value, Instruction] = {}
    reads: dict[Weight | Parameter, Instruction] = {}
    built: dict[object, Instruction] = {}

    def sources(value: _Value) -> list[_Value]:
        x, call = value
        if call and x.op is ops.PARAMETER:
            return [(call.operands[x.attrs.number], None)]
        return [(source, call) for source in values.sources[x]]

    wanted: list[_Value] = []
    for x in stored:
        calls = values.layers[values.homes[x]]
        wanted += [(x, call) for call in calls] if calls else [(x, None)]
    for value in post_order(wanted, sources):
        x, operands = value[0], tuple([twins[source] for source in sources(value)])
        if is_kept(x) or values.sources[x] != x.operands:
            twins[value] = operands[0]
        elif x.op is ops.WEIGHT or x.op is ops.PARAMETER:
            if x.attrs not in reads:
                reads[x.attrs] = b.parameter(len(reads), x.shape)
            twins[value] = reads[x.attrs]
        else:
            key = (x.op, x.shape, x.attrs, x.called, operands)
            if key not in built:
                built[key] = b.computation.add(x.clone(operands))
            twins[value] = built[key]
    results = dict.fromkeys(twins[value] for value in wanted)
    numbers = {twin: number for number, twin in enumerate(results, len(module.weights))}
    b.computation.root = b.pack(list(results))
    prologue = Module(f"{module.name}.prologue", b.computation).clone()  # It shared its reducers.
    return Split(prologue, tuple(reads)), {value: numbers[twins[value]] for value in wanted}
