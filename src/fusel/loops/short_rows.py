"""Writes short rows, such as complex numbers or points in space, from a vector for each component.

A loop for each component would store its lanes one by one, and compute again what the components share.
"""

from collections.abc import Iterator, Sequence

from fusel.index.expr import constant
from fusel.loops import ir
from fusel.loops.sizes import power_of_two_floor
from fusel.loops.transform import edges, merge_axes, substitute
from fusel.native.builder import Builder
from fusel.native.value import Value

LONGEST_INTERLEAVED = 8  # Longer rows are transposed a square at a time, in fewer shuffles.
_LONGEST_ROW = 64
_FEWEST_ROWS = 4


def with_whole_rows(stage: ir.Stage) -> ir.Stage | None:
    """The stage without its last axis, if the stores run along that and it is short or in many pieces."""
    if stage.reduction or stage.is_scatter or len(stage.axes) < 2 or stage.point_count < 2 * _FEWEST_ROWS:
        return None
    merged = merge_axes(stage)
    if len(merged.axes) < 2:
        return None
    *_, rows, last = merged.axes
    length, stores = last.extent, [store for store in merged.stores if not isinstance(store, ir.Prefetch)]
    if length > _LONGEST_ROW or rows.extent < max(_FEWEST_ROWS, min(2 * length, 16)):
        return None
    if length > LONGEST_INTERLEAVED and 4 * len(edges(merged).get(last, ())) < length:
        return None
    if any(store.stride(rows) != length or store.expr % length != last.expr for store in stores):
        return None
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


def row_pieces(f: Builder, components: Sequence[Value]) -> Iterator[tuple[int, int, Value]]:
    """Parts of the rows, each with its lane and its first column."""
    lanes, count = components[0].type.lanes, len(components)
    side = min(lanes & -lanes, power_of_two_floor(count))
    for column in (min(column, count - side) for column in range(0, count, side)):
        for first in range(0, lanes, side):
            square = [
                f.shuffle(x, None, range(first, first + side)) for x in components[column : column + side]
            ]
            yield from ((first + lane, column, row) for lane, row in enumerate(f.transpose(square)))
