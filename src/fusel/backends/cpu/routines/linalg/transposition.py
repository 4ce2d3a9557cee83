"""Copies a matrix between row-major and Fortran order."""

from fusel.loops.sizes import power_of_two_floor
from fusel.loops.steps import overlapping_loop
from fusel.native.builder import Builder
from fusel.native.types import F32, F64, POINTER
from fusel.native.value import Value

_LONGEST_SIDE = 8
_BAND_BYTES = 256  # So much of each row of the destination is written at a time.


def transpose(
    f: Builder, destination: Value, source: Value, rows: int, columns: int, element_bytes: int
) -> None:
    """`source` is `rows` by `columns`, and does not overlap `destination`."""
    if min(rows, columns) <= 1:
        f.copy(destination, source, rows * columns * element_bytes)
        return
    key = ("transpose", rows, columns, element_bytes)
    name = f.unit.shared_function(key, (POINTER, POINTER), None, lambda g: _write(g, *key[1:]))
    f.call(name, None, destination, source)


def _write(f: Builder, rows: int, columns: int, element_bytes: int) -> None:
    """Square tiles are turned in registers. Those at the edges move back, and overlap their neighbours."""
    destination, source = f.parameters
    if element_bytes > F64.element_bytes:
        side, tile_row = 1, F64.vector(2)
    else:
        side = power_of_two_floor(
            min(rows, columns, _LONGEST_SIDE, f.unit.target.vector_bytes // element_bytes)
        )
        tile_row = (F32 if element_bytes == F32.element_bytes else F64).vector(side)
    band = min(rows, _BAND_BYTES // element_bytes)
    with (
        overlapping_loop(f, 0, rows, band) as top,
        overlapping_loop(f, 0, columns, side) as column,
        overlapping_loop(f, 0, band, side) as down,
    ):
        row = top + down
        read = f.address(source, (row * columns + column) * element_bytes)
        written = f.address(destination, (column * rows + row) * element_bytes)
        tile = [f.load(tile_row, f.address(read, n * columns * element_bytes)) for n in range(side)]
        for n, vector in enumerate(f.transpose(tile) if side > 1 else tile):
            f.store(vector, f.address(written, n * rows * element_bytes))
