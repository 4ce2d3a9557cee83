"""Top-k as a tournament of stable sorts, each of rows short enough for shared memory."""

from collections.abc import Sequence

from fusel.backends.cuda.kernels.sorts import LONGEST_TILE
from fusel.hlo import ops
from fusel.hlo.attributes import Comparison, Direction, Sort, TopK
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.passes.rewrite import rule


@rule(ops.TOPK)
def sort_for_top_k(b: Builder, top: Instruction[TopK]) -> Instruction:
    """topk(x) -> the start of sort(x, iota), where only the best k of each tile take part"""
    (x,), k = top.operands, top.attrs.k
    *batch, length = x.array.dims
    axis, key = len(batch), Shape(x.array.dtype)
    order = Comparison(Direction.GT if top.attrs.largest else Direction.LT, total_order=key.dtype.is_float)
    comparator = build_computation(
        "ranks_before",
        [key, key, Shape(DType.S32), Shape(DType.S32)],
        lambda b, p, q, *_: b.emit(ops.COMPARE, p, q, attrs=order),
    )

    def best(arrays: Sequence[Instruction]) -> list[Instruction]:
        last = arrays[0].array.rank - 1
        ranked = b.emit(ops.SORT, *arrays, attrs=Sort((last,), is_stable=True), called=[comparator])
        return [b.slice_axis(each, last, 0, k) for each in b.unpack(ranked)]

    arrays = [x, b.iota(x.array.with_dtype(DType.S32), axis)]
    while length > LONGEST_TILE >= 2 * k:
        tiles, left_over = divmod(length, LONGEST_TILE)
        whole = length - left_over
        winners = best(
            [b.reshape(b.slice_axis(each, axis, 0, whole), (*batch, tiles, LONGEST_TILE)) for each in arrays]
        )
        pieces = [[b.reshape(each, (*batch, tiles * k)) for each in winners]]
        if left_over:
            pieces.append([b.slice_axis(each, axis, whole, length) for each in arrays])
        arrays = [b.concatenate(both, axis) for both in zip(*pieces, strict=True)]
        length = tiles * k + left_over
    return b.pack(best(arrays))
