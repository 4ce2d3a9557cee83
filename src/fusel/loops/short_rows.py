"""Writes short rows, such as complex numbers or points in space, from a vector for each component.

A loop for each component would store its lanes one by one, and compute again what the components share.
"""

from collections.abc import Sequence

from fusel.index.expr import constant
from fusel.loops import ir
from fusel.loops.transform import merge_axes, substitute
from fusel.native.builder import Builder
from fusel.native.value import Value

_SHORTEST_VECTOR = 4


def store_whole_rows(stage: ir.Stage, lanes: int) -> ir.Stage:
    """The stage without its last axis, if the stores run along that and it is short beside `lanes`."""
    if stage.reduction or stage.is_scatter or not any(1 < axis.extent <= lanes // 2 for axis in stage.axes):
        return stage
    merged = merge_axes(stage)
    if len(merged.axes) < 2:
        return stage
    *_, rows, last = merged.axes
    length, stores = last.extent, [store for store in merged.stores if not isinstance(store, ir.Prefetch)]
    if length > lanes // 2 or rows.extent < max(_SHORTEST_VECTOR, 2 * length):
        return stage
    if any(store.stride(rows) != length or store.expr % length != last.expr for store in stores):
        return stage
    columns = [substitute(merged, {last: constant(n)}, {last: []}) for n in range(length)]
    whole = [
        first
        if isinstance(first, ir.Prefetch)
        else ir.RowStore(first, [column.stores[number].operands[0] for column in columns])
        for number, first in enumerate(columns[0].stores)
    ]
    return ir.Stage(columns[0].axes, tuple(whole))


def interleave(f: Builder, components: Sequence[Value], lanes: int) -> list[Value]:
    """Vectors of up to `lanes` that hold the first lane of each component, then the second, and so on."""
    count, length = len(components), components[0].type.lanes
    pieces = []
    for start in range(0, count * length, lanes):
        wanted = [divmod(place, count) for place in range(start, min(start + lanes, count * length))]
        if length == 1:
            pieces.append(f.pack([components[number] for _, number in wanted]))
            continue
        piece = None
        for pair in range(0, count, 2):
            picks = [row + length * (number == pair + 1) for row, number in wanted]
            part = f.shuffle(components[pair], components[min(pair + 1, count - 1)], picks)
            blend = [lane + len(wanted) * (number >= pair) for lane, (_, number) in enumerate(wanted)]
            piece = part if piece is None else f.shuffle(piece, part, blend)
        assert piece is not None
        pieces.append(piece)
    return pieces
