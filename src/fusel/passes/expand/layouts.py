"""Makes every array row-major. Only `bitcast` gives a layout meaning, so only it needs transposes."""

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Module
from fusel.hlo.ops.checks import pick
from fusel.hlo.shape import AnyShape, Shape, TupleShape
from fusel.passes.rewrite import newest, replace


def has_layout(shape: AnyShape) -> bool:
    return shape.layout is not None if isinstance(shape, Shape) else any(map(has_layout, shape.elements))


def drop_layouts(module: Module) -> bool:
    changed = False
    for computation in module.computations():
        present = computation.instructions
        if not any(x.op is ops.BITCAST or has_layout(x.shape) for x in present):
            continue
        orders = {
            x: (x.operands[0].array.major_to_minor, x.array.major_to_minor)
            for x in present
            if x.op is ops.BITCAST
        }
        for x in present:
            if has_layout(x.shape):
                x.shape, changed = _row_major(x.shape), True
        for bitcast, (operand_order, result_order) in orders.items():
            [x], shape = bitcast.operands, bitcast.array
            same_type = x.array.dtype is shape.dtype
            if not same_type and all(list(order) == sorted(order) for order in (operand_order, result_order)):
                continue
            b, count = Builder(computation, bitcast.metadata), len(present)
            memory, dims = b.transpose(x, operand_order), pick(shape.dims, result_order)
            stored = (
                b.reshape(memory, dims)
                if same_type
                else b.emit(ops.BITCAST, memory, shape=shape.with_dims(dims))
            )
            result = b.transpose(stored, sorted(range(shape.rank), key=result_order.__getitem__))
            replace(computation, bitcast, result, newest(computation, len(present) - count))
            changed = True
    return changed


def _row_major(shape: AnyShape) -> AnyShape:
    if isinstance(shape, Shape):
        return Shape(shape.dtype, shape.dims)
    return TupleShape(tuple(map(_row_major, shape.elements)))
