"""Changes of a stage's loops that keep its meaning. All are substitutions of its variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from fusel.hlo.module import post_order
from fusel.index.expr import ZERO, Binding, Clamp, Expr, Quotient, Remainder, Variable, recombine
from fusel.loops import ir

Relocation = Callable[[Expr], Expr]
_MOST_SPLITS = 6
_WORD_ELEMENTS, _LEAST_LANES = 4, 4
_SHORT_RUN = 16  # Fewer contiguous elements than this make poor vectors.
_MOST_REGIONS = 32  # Beyond the pieces of a single concatenation, which add no code.
_COSTLY_PIECE = 8  # Nodes that are worth a loop of their own, rather than computing and discarding them.


def substitute(
    stage: ir.Stage,
    binding: Binding,
    axes: Mapping[Variable, Sequence[Variable]],
    relocations: Mapping[ir.Buffer, Relocation] | None = None,
    stand_ins: Mapping[ir.Node, ir.Node] | None = None,
) -> ir.Stage:
    """Bind variables, put `axes[old]` in the place of each old loop, and drop choices that bounds decide.

    A relocation maps a buffer's addresses before they are bound. A stand-in replaces a node as it is.
    """
    new = dict(stand_ins or {})

    def bound(node: ir.Node) -> Expr:
        expr = node.expr
        if relocations and isinstance(node, ir.Access) and node.buffer in relocations:
            expr = relocations[node.buffer](expr)
        return recombine(expr.substitute(binding)) if expr.terms else expr

    def live_operands(node: ir.Node) -> Sequence[ir.Node]:
        if node in new:
            return ()
        if isinstance(node, ir.Choose):
            test = tests[node] = bound(node)
            if test.low >= 0 or test.high < 0:
                return [node.operands[test.high < 0]]
        return node.operands

    tests: dict[ir.Node, Expr] = {}
    keeps_graph = not new and not stage.choices
    for node in stage.nodes if keeps_graph else post_order(stage.roots, live_operands):
        if node in new:
            continue
        if node not in tests:
            expr = node.expr if node.expr is ZERO and not relocations else bound(node)
        elif (expr := tests[node]).low >= 0 or expr.high < 0:
            new[node] = new[node.operands[expr.high < 0]]
            continue
        operands = tuple([new[operand] for operand in node.operands])
        new[node] = node if expr is node.expr and operands == node.operands else node.rebuilt(operands, expr)
    return with_nodes(stage, new, axes, keeps_graph)


def with_nodes(
    stage: ir.Stage,
    new: Mapping[ir.Node, ir.Node],
    axes: Mapping[Variable, Sequence[Variable]],
    keeps_graph: bool = False,
) -> ir.Stage:
    """`new` has a node for each of the stage's roots. If it `keeps_graph`, it has all, in order."""

    def loops(old: Sequence[Variable]) -> tuple[Variable, ...]:
        return tuple([part for axis in old for part in axes.get(axis, (axis,))])

    def nodes(old: Sequence[ir.Node]) -> tuple[Any, ...]:
        return tuple(map(new.__getitem__, old))

    if old := stage.reduction:
        reduction = ir.Reduction(
            old.reducer,
            nodes(old.terms),
            nodes(old.initial),
            nodes(old.results),
            old.instruction,
            old.in_order,
        )
    else:
        reduction = None
    result = ir.Stage(
        loops(stage.axes),
        nodes(stage.stores),
        loops(stage.reduced),
        reduction,
        nodes(stage.guards),
        stage.is_scatter,
    )
    if keeps_graph:
        vars(result).update(nodes=list(new.values()), choices=[])
    return result


def restrict(
    stage: ir.Stage,
    ranges: Mapping[Variable, tuple[Expr, int]],
    relocations: Mapping[ir.Buffer, Relocation] | None = None,
) -> ir.Stage:
    """The part of a stage where each given axis runs from a start for some length."""
    parts = {axis: Variable(length) for axis, (_, length) in ranges.items()}
    binding = {axis: start + parts[axis].expr for axis, (start, _) in ranges.items()}
    return substitute(stage, binding, {axis: [part] for axis, part in parts.items()}, relocations)


def split_axes(stage: ir.Stage) -> ir.Stage:
    """Replace an axis that a reshape divides by two loops, so that its addresses become linear."""
    for _ in range(_MOST_SPLITS):
        found = next(_divisions(stage), None)
        if found is None:
            break
        axis, size = found
        outer, inner = Variable(axis.extent // size), Variable(size)
        stage = substitute(stage, {axis: outer.expr * size + inner.expr}, {axis: [outer, inner]})
    long = [tuple(axis for axis in axes if axis.extent > 1) for axes in (stage.axes, stage.reduced)]
    return stage if long == [stage.axes, stage.reduced] else replace(stage, axes=long[0], reduced=long[1])


def _divisions(stage: ir.Stage) -> Iterator[tuple[Variable, int]]:
    for node in stage.nodes:
        if not node.expr.complexity:
            continue
        in_panels = [axis for axis in stage.axes if stage.is_product and panel_of(node.expr, axis)]
        for atom, _ in node.expr.terms:
            if isinstance(atom, Quotient | Remainder) and atom.operand.constant == 0:
                for axis, factor in atom.operand.terms:
                    size = atom.divisor // factor
                    is_loop = axis in stage.axes + stage.reduced and axis not in in_panels
                    if (
                        is_loop
                        and size * factor == atom.divisor
                        and 1 < size <= axis.high
                        and (axis.high + 1) % size == 0
                    ):
                        yield cast(Variable, axis), size


def merge_axes(stage: ir.Stage, apart: Variable | None = None) -> ir.Stage:
    """Make one loop of neighbours that every expression walks as one, and drop loops of one trip."""
    exprs = [node.expr for node in stage.nodes if node.expr.terms]

    def walk_as_one(outer: Variable, inner: Variable) -> bool:
        for expr in exprs:
            if (step := expr.stride(inner)) is None or expr.stride(outer) != step * inner.extent:
                return False
        return apart not in (outer, inner)

    binding: dict[Variable, Expr] = {}
    axes: dict[Variable, list[Variable]] = {}
    for loops in (stage.axes, stage.reduced):
        axes |= {axis: [] for axis in loops if axis.extent == 1}
        long = [axis for axis in loops if axis.extent > 1]
        extent = 1
        for axis, inner in zip(long, [*long[1:], None], strict=False):
            extent *= axis.extent
            if inner and walk_as_one(axis, inner):
                binding[axis], axes[axis] = ZERO, []
                continue
            if extent > axis.extent:
                axes[axis] = [Variable(extent)]
                binding[axis] = axes[axis][0].expr
            extent = 1
    return substitute(stage, binding, axes) if axes else stage


def edges(stage: ir.Stage) -> dict[Variable, list[int]]:
    """Where it pays to cut each axis, so that pads and concatenations need no test for each element."""
    choices = [node for node in stage.choices if len(node.expr.terms) == 1]
    if not choices:
        return {}
    weight: dict[ir.Node, int] = {}
    for node in stage.nodes:
        own = 3 if isinstance(node, ir.Choose) else 1  # With its test, and the clamps of its sides.
        weight[node] = min(_COSTLY_PIECE, own + sum(weight[operand] for operand in node.operands))
    found: dict[Variable, set[int]] = {axis: set() for axis in stage.axes}
    urgent = {axis for axis in stage.axes if any(_is_innermost(access, axis) for access in stage.accesses)}
    for choice in choices:
        ((axis, factor),), offset = choice.expr.terms, choice.expr.constant
        if isinstance(axis, Variable) and axis in found:
            found[axis].add(-(offset // factor) if factor > 0 else offset // -factor + 1)
            if min(weight[side] for side in choice.operands[:2]) >= _COSTLY_PIECE or len(found[axis]) > 2:
                urgent.add(axis)
    chosen: dict[Variable, list[int]] = {}
    regions = 1
    for axis in reversed(stage.axes):
        if found[axis] and axis in urgent and (regions == 1 or regions * len(found[axis]) < _MOST_REGIONS):
            chosen[axis] = sorted(found[axis])
            regions *= len(found[axis]) + 1
    return chosen


def cut_at_edges(stage: ir.Stage) -> Iterator[ir.Stage]:
    """The stage as regions, halving each time so that many pieces take near linear time."""
    pending = [(stage, {stage.axes.index(axis): cuts for axis, cuts in edges(stage).items()})]
    while pending:
        region, remaining = pending.pop()
        number = next((number for number, cuts in remaining.items() if cuts), None)
        if number is None or not region.choices:
            yield region
            continue
        axis, cuts = region.axes[number], remaining[number]
        half = len(cuts) // 2
        edge = cuts[half]
        after = restrict(region, {axis: (ZERO + edge, axis.extent - edge)})
        pending.append((after, remaining | {number: [cut - edge for cut in cuts[half + 1 :]]}))
        pending.append((restrict(region, {axis: (ZERO, edge)}), remaining | {number: cuts[:half]}))


class Panel(NamedTuple):
    width: int
    stride: int  # Within one.


def panel_of(address: Expr, axis: Variable) -> Panel | None:
    """How an array that is stored in panels of some columns lies along the axis of those columns.

    Such an axis stays one loop, as other stages have it. The divisions fold away in blocks of that width.
    """
    if address.complexity < 2:
        return None
    match [(atom, factor) for atom, factor in address.terms if axis in atom.variables]:
        case [(Quotient() as panel, _), (Remainder() as column, stride)] if 0 < stride <= _WORD_ELEMENTS:
            is_plain = panel.operand == column.operand == axis.expr and panel.divisor == column.divisor
            return Panel(column.divisor, stride) if is_plain and column.divisor % _LEAST_LANES == 0 else None
    return None


def stride_between_edges(access: ir.Access, axis: Variable) -> int | None:
    """The stride that an access will have once the axis is cut at its edges, and at those of its panels."""
    stride = access.stride(axis)
    if stride is None and access.expr.stride(axis) is None:
        if panel := panel_of(access.expr, axis):
            return panel.stride
        return _unclamped(access.expr, axis).stride(axis)
    return stride


def _unclamped(expr: Expr, axis: Variable) -> Expr:
    for atom, factor in expr.terms:
        if isinstance(atom, Clamp) and atom.variables == axis.variables:
            expr += (_unclamped(atom.operand, axis) - Expr(((atom, 1),), 0)) * factor
    return expr


def _is_innermost(access: ir.Access, axis: Variable) -> bool:
    return 0 < abs(stride_between_edges(access, axis) or 0) < _SHORT_RUN


def digit_stride(accesses: Sequence[ir.Access], axis: Variable) -> int | None:
    """The stride `s` for which `address // s % extent` is `axis` in all of `accesses`, if there is one.

    Different values of such an axis touch disjoint parts of the buffer, whatever its dimensions are called.
    """
    stride = accesses[0].expr.stride(axis) if accesses else None
    if stride is None or stride <= 0:
        return None
    return stride if all(_is_digit(access.expr, axis, stride) for access in accesses) else None


def _is_digit(address: Expr, axis: Variable, stride: int) -> bool:
    span = stride * axis.extent
    if (
        not address.complexity and address.stride(axis) == stride
    ):  # Mostly the other terms lie to either side.
        low = high = address.constant % span
        for atom, factor in address.terms:
            if factor % span and atom is not axis:
                low, high = low + min(0, factor) * atom.high, high + max(0, factor) * atom.high
        if low >= 0 and high < stride:
            return True
    return address // stride % axis.extent == axis.expr
