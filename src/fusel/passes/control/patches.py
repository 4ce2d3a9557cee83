"""Arrays that are +0 but for a few patches, as the gradient of an indexed read is.

A patch is named by the instruction that writes it: a dynamic update, a pad or a scatter.
"""

import math
from collections.abc import Sequence

from fusel.analysis.constants import number_of
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.indexing import overwrite
from fusel.hlo.build.operand import scalar_function
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.shape import Shape

_SCATTERED_PASSES, _SHORTEST_RUN = 2, 16  # A scattered patch costs this many times as much, in whole vectors.
_FEWEST_BYTES = 1024


def is_zero(x: Instruction) -> bool:
    value = number_of(x)
    return value == 0 and not x.array.dtype.is_complex and math.copysign(1, value) > 0


def is_update(x: Instruction) -> bool:
    """Whether `x` is its first operand with one patch rewritten."""
    return x.op is ops.DYNAMIC_UPDATE_SLICE or (x.op is ops.SCATTER and len(x.operands) == 3)


def addends(x: Instruction) -> Sequence[Instruction]:
    """The two terms of a sum, which for a narrow type is computed in a wider one; otherwise nothing."""
    if x.op is ops.CONVERT and x.array.dtype.is_narrow and x.operands[0].op is ops.ADD:
        wide = x.operands[0].operands
        is_widened = all(term.op is ops.CONVERT and term.operands[0].shape == x.shape for term in wide)
        return [term.operands[0] for term in wide] if is_widened else ()
    return x.operands if x.op is ops.ADD else ()


def patches_of(x: Instruction) -> list[Instruction] | None:
    """The patches outside which `x` is +0, if they cost less than all of it."""
    if not is_small_part(0, x):
        return None
    found = []
    for part in post_order([x], lambda part: part.operands[:1] if is_update(part) else addends(part)):
        is_padding = part.op is ops.PAD and is_zero(part.operands[1]) and _only_surrounds(part.attrs)
        if part.control_predecessors or part.control_successors:
            return None
        if is_padding or is_update(part):
            found.append(part)
        elif not (is_zero(part) or addends(part)):
            return None
    passes = 1.5 if len(found) > 1 else 1  # Several are summed in a spare array first.
    return found if is_small_part(passes * sum(map(_cost, found)), x) else None


def is_small_part(element_count: float, whole: Instruction) -> bool:
    shape = whole.array
    return shape.byte_size >= _FEWEST_BYTES and element_count < shape.element_count


def _cost(patch: Instruction) -> int:
    """In elements of a pass over the whole."""
    shape = content(patch).array
    if patch.op is not ops.SCATTER:
        return shape.element_count
    run = math.prod(shape.dims[axis] for axis in patch.attrs.update_window_dims)
    return _SCATTERED_PASSES * shape.element_count * max(1, _SHORTEST_RUN // max(1, run))


def _only_surrounds(padding: at.Padding) -> bool:
    return not any(padding.interior) and min(padding.low + padding.high, default=0) >= 0


def content(patch: Instruction) -> Instruction:
    return patch.operands[0 if patch.op is ops.PAD else 2 if patch.op is ops.SCATTER else 1]


def starts_of(b: Builder, patch: Instruction) -> Sequence[Instruction]:
    if patch.op is ops.PAD:
        return [b.full(Shape(DType.S64), low) for low in patch.attrs.low]
    return patch.operands[2:]


def read_patch(b: Builder, x: Instruction, patch: Instruction) -> Instruction:
    """What `x` holds where the patch lies."""
    sizes = content(patch).array.dims
    if patch.op is not ops.SCATTER:
        return b.emit(ops.DYNAMIC_SLICE, x, *starts_of(b, patch), attrs=at.DynamicSlice(sizes))
    scatter: at.Scatter = patch.attrs
    window = (sizes[axis] for axis in scatter.update_window_dims)
    unit_axes = scatter.inserted_window_dims + scatter.input_batching_dims
    gather = at.Gather(
        scatter.update_window_dims,
        scatter.inserted_window_dims,
        scatter.scatter_dims_to_operand_dims,
        scatter.index_vector_dim,
        tuple(1 if axis in unit_axes else next(window) for axis in range(x.array.rank)),
        scatter.input_batching_dims,
        scatter.scatter_indices_batching_dims,
    )
    return b.emit(ops.GATHER, x, patch.operands[1], attrs=gather)


def write_patch(b: Builder, x: Instruction, patch: Instruction, value: Instruction) -> Instruction:
    """The reverse of `read_patch`. What that read from beyond the array's ends is dropped."""
    if patch.op is not ops.SCATTER:
        return b.emit(ops.DYNAMIC_UPDATE_SLICE, x, value, *starts_of(b, patch))
    called = [scalar_function([x.array.dtype] * 2, overwrite)]
    return b.emit(ops.SCATTER, x, patch.operands[1], value, attrs=patch.attrs, called=called)
