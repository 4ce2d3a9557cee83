"""Stores fixed weights as the panels that a product would otherwise pack on every call.

The product itself is left as it is. It reads the panels through a view that has the weights' old shape, and
which folds into its addresses. Weights that are widened on the way stay narrow.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from fusel.analysis.fixed import fixed_values, is_kept, keep
from fusel.backends.cpu.costs import StageCosts, VectorCosts
from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.schedule import best_block, choose_schedule
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.products import PRODUCTS, Factor, factors_of, is_grouped
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction, Module, remove_if_dead
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Shape
from fusel.loops import ir
from fusel.loops.lower import result_buffers
from fusel.loops.roots import reduction_stage
from fusel.loops.semantics import Request, address_in, answer
from fusel.loops.sizes import ceiling
from fusel.loops.transform import merge_axes
from fusel.loops.words import in_words

_LONGEST_WIDENING = 8  # Instructions between the stored weights and the product.
_STORED = (ops.WEIGHT, ops.PARAMETER)
_NEAR_PEAK = 1.5  # Instructions for each multiply-add, which no other vector axis would improve on.
_KEEPING_UP = 1.25  # The price of a block that waits for its accumulators is that much too high.


def pack_weights(module: Module, cpu: Cpu, shared: dict[Hashable, int | None] | None = None) -> bool:
    """Programs that are given one `shared` dict pack a weight as the first of them does."""
    fixed, changed = fixed_values(module), False
    widths: dict[Hashable, int | None] = {} if shared is None else shared
    for computation in module.computations() if fixed else ():
        for product in [x for x in computation.instructions if x.op in PRODUCTS and x not in fixed]:
            side = next((side for side in (1, 0) if product.operands[side] in fixed), None)
            if side is not None and (width := _agreed_width(product, side, cpu, widths, shared is not None)):
                old = product.operands[side]
                _pack(Builder(computation, product.metadata), product, side, width)
                remove_if_dead(computation, old)
                changed = True
    return changed


def _agreed_width(
    product: Instruction, side: int, cpu: Cpu, widths: dict[Hashable, int | None], is_for_any_input: bool
) -> int | None:
    factor, geometry = factors_of(product)[side], product.op is ops.CONVOLUTION and (product.attrs, side)
    key: Hashable = factor.value.shape, factor.summed, factor.free, product.array.dtype, geometry
    if not is_for_any_input or not product.array.element_count:
        key = key, side, product.attrs, product.operands[1 - side].shape, len(set(product.operands))
    if key not in widths:
        widths[key] = _panel_width(product, side, cpu)
    return widths[key]


def _panel_width(product: Instruction, side: int, cpu: Cpu) -> int | None:
    """That of the best register block, unless the weights are better read along another axis."""
    factor = factors_of(product)[side]
    is_plain = product.op is ops.DOT or (side == 1 and all(a.lhs_dilate == 1 for a in product.attrs.window))
    if not is_plain or is_grouped(product) or not factor.free or not product.array.element_count:
        return None
    if factor.value.array.dims[factor.free[-1]] * product.array.dtype.byte_size < cpu.vector_bytes:
        return None
    buffers = [result_buffers(x)[0] for x in product.operands]

    def load(request: Request) -> ir.Node:
        operand, index = request
        return ir.Load(buffers[product.operands.index(operand)], address_in(operand.array, index))

    stage = answer(reduction_stage(product, result_buffers(product)), load)
    column = stage.axes[factor.in_result[-1]]
    stage = in_words(merge_axes(stage, apart=column), cpu)
    if not stage.reduced or not stage.reduction:
        return None
    weights = next(term for term in stage.reduction.terms if column in term.variables)
    option = VectorCosts(StageCosts(stage, weights), column, cpu)
    option.fixed -= option.packing
    best, byte_size = best_block(option, repeats=1), factor.value.array.byte_size
    waits_for_weights = byte_size > cpu.trusted_bytes[1] and option.costs.reuse(weights) == 1
    if not waits_for_weights and best.cost <= _NEAR_PEAK * stage.point_count / option.lanes:
        return best.block[column]
    unpacked = choose_schedule(stage, cpu, repeats=1)
    pays = unpacked.vector is column or best.cost / cpu.issue_width < unpacked.cycles
    if waits_for_weights:
        is_streamed = unpacked.vector in stage.reduced and not unpacked.packed
        if is_streamed and byte_size > cpu.cache_bytes[-1] and factor.value.op in _STORED:
            return None  # It reads them in order already, and an embedding would be held twice.
        option.panel_width = 2 * option.lanes  # A panel is its least task, and narrow ones keep up as well.
        narrow = best_block(option, repeats=1)
        keeps_up = narrow.cost / cpu.issue_width <= _KEEPING_UP * byte_size * cpu.byte_cycles[2]
        best = narrow if keeps_up else best
    return best.block[column] if pays else None


def _pack(b: Builder, product: Instruction, side: int, width: int) -> None:
    factor = factors_of(product)[side]
    summed = factor.summed
    if product.op is ops.CONVOLUTION:  # Its loops follow the image's axes.
        attrs = product.attrs
        order = [*(axis for _, axis in sorted(zip(attrs.lhs[1:], attrs.rhs[1:], strict=True))), attrs.rhs[0]]
        product.attrs = replace(attrs, rhs=tuple(map(order.index, attrs.rhs)))
        summed = tuple(range(len(order) - 1))
        factor = Factor(b.transpose(factor.value, order), product.attrs.rhs[1:2], (len(summed),), ())
    x, column = factor.value, factor.free[-1]
    group = product.array.dtype.byte_size // x.array.dtype.byte_size
    word = next((axis for axis in reversed(factor.summed) if x.array.dims[axis] % group == 0), None)
    packed = _under_widening(b, x, column, summed, width, (word, group) if word is not None else None)
    product.set_operands([packed if n == side else each for n, each in enumerate(product.operands)])


def _under_widening(
    b: Builder, x: Instruction, column: int, summed: Sequence[int], width: int, word: tuple[int, int] | None
) -> Instruction:
    """`x` again, from panels of the narrowest array that it is made from."""
    chain = [x.operands[0] if is_kept(x) else x]
    while len(chain) <= _LONGEST_WIDENING and (source := _only_source(chain[-1])):
        chain.append(source)
    last = min(range(len(chain)), key=lambda number: chain[number].array.dtype.byte_size)
    for step in chain[:last]:
        dims, before = step.array.dims, step.operands[0].array.dims
        if step.op is ops.TRANSPOSE:
            moved = step.attrs.dimensions
            column, summed, word = (
                moved[column],
                [moved[a] for a in summed],
                word and (moved[word[0]], word[1]),
            )
        elif step.op is ops.RESHAPE:
            place = math.prod(dims[:column]), dims[column]
            same = [a for a, size in enumerate(before) if (math.prod(before[:a]), size) == place]
            if not same:
                return x
            column, summed, word = same[0], other_axes(len(before), (same[0],)), None
    value = _in_panels(b, chain[last], column, summed, width, word)
    for step, source in zip(reversed(chain[:last]), reversed(chain[1 : last + 1]), strict=True):
        value = b.computation.add(step.clone([value if each is source else each for each in step.operands]))
    return value


def _only_source(x: Instruction) -> Instruction | None:
    """The one large operand of an instruction that only moves, converts or scales it."""
    large = [each for each in x.operands if each.op is not ops.BROADCAST]
    may_pass = x.op.is_elementwise or x.op in (ops.RESHAPE, ops.TRANSPOSE)
    return large[0] if may_pass and len(large) == 1 else None


def _in_panels(
    b: Builder, x: Instruction, column: int, summed: Sequence[int], width: int, word: tuple[int, int] | None
) -> Instruction:
    """A view of x, stored as [other axes, panel, summed axes, column in the panel, place in a word]."""
    dims = x.array.dims
    high = [-size % width * (axis == column) for axis, size in enumerate(dims)]
    zero = b.convert(b.full(Shape(DType.U8), 0), x.array.dtype)
    padded = b.pad(x, zero, [0] * len(dims), high)
    inner = {column: width} | dict([word] if word else [])
    halves = [
        n for axis, size in enumerate(dims) for n in (ceiling(size, inner.get(axis, 1)), inner.get(axis, 1))
    ]
    outer = [*other_axes(len(dims), (column, *summed)), column, *summed]
    order = [
        *(2 * axis for axis in outer),
        *(2 * axis + 1 for axis in [*other_axes(len(dims), tuple(inner)), *inner]),
    ]
    panels = keep(b, b.transpose(b.reshape(padded, halves), order))
    view = b.reshape(
        b.transpose(panels, [order.index(axis) for axis in range(len(order))]), padded.array.dims
    )
    return b.slice(view, [0] * len(dims), dims)
