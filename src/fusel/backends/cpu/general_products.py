"""Gives the nests of matrix products one form, so that a network needs one function for each register block.

In that form a nest has one loop around its rows, and takes the distances between them as arguments. A long
one may also follow another sweep and fetches ahead, needed or not. A program with few products is spared it.
"""

from dataclasses import replace

from fusel.backends.cpu.schedule import Schedule
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.transform import substitute


def is_matrix_block(stage: ir.Stage, schedule: Schedule) -> bool:
    """Rows by vectors, one term at a time. Unrolled terms share loads, which takes known strides."""
    blocked = [axis for axis, size in schedule.block.items() if size > 1]
    is_plain = stage.is_product and not stage.stores and schedule.vector in blocked
    # Results that are stored lane by lane would then be fetched and loaded so too.
    is_dense = stage.reduction and schedule.vector and stage.reduction.results[0].stride(schedule.vector) == 1
    return is_plain and bool(is_dense) and len(blocked) == 2 and set(blocked).issubset(stage.axes)


def with_one_outer_loop(stage: ir.Stage, schedule: Schedule) -> tuple[ir.Stage, Schedule]:
    """If it has none, that is over its panels for one block of rows, and else has a single trip."""
    vector, block = schedule.vector, schedule.block
    if len(stage.axes) > 2 or vector is None:
        return stage, schedule
    (rows,), width = (axis for axis in stage.axes if axis is not vector), block[vector]
    if rows.extent > block[rows] or vector.extent == width or vector.extent % width:
        return replace(stage, axes=(Variable(1), *stage.axes)), schedule
    panels, columns = Variable(vector.extent // width), Variable(width)
    axes = {rows: [], vector: [panels, rows, columns]}
    stage = substitute(stage, {vector: panels.expr * width + columns.expr}, axes)
    return stage, replace(schedule, vector=columns, block={columns: width, rows: block[rows]})
