"""Matrix products and Einsum. Each becomes one dot, with no operand broadcast for it."""

import math
import re
from collections.abc import Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.formula import where
from fusel.hlo.build.operand import Operand, broadcast_dims, require, stack
from fusel.hlo.dtype import DType
from fusel.tf.lowerings.definition import Lowering
from fusel.tf.lowerings.site import Site

# The name of each axis: a letter, or for one that broadcasts its distance from the last of those.
Labels = list[str | int]
_SUBSCRIPTS = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_SUBSCRIPTS}(,{_SUBSCRIPTS})?->{_SUBSCRIPTS}")


def _labels(subscripts: str, broadcast_rank: int) -> Labels:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *reversed(range(broadcast_rank if ellipsis else 0)), *after]


def _on_diagonal(x: Operand, labels: Labels) -> Operand:
    """Zero wherever axes with the same label disagree."""
    for axis, label in enumerate(labels):
        if labels.index(label) < axis:
            x = where(x.positions(axis).equals(x.positions(labels.index(label))), x, 0)
    return x


def _reduce_to(x: Operand, labels: Labels, needed: Labels) -> tuple[Operand, Labels]:
    """Take diagonals, and sum over the axes that nothing else needs."""
    kept = [label for label in dict.fromkeys(labels) if label in needed]
    dropped = [axis for axis, label in enumerate(labels) if label not in kept or labels.index(label) < axis]
    return _on_diagonal(x, labels).sum(dropped), kept


def _dot(
    s: Site, x: Operand, left: Labels, y: Operand, right: Labels, output: Labels
) -> tuple[Operand, Labels]:
    x, left = _reduce_to(x, left, right + output)
    y, right = _reduce_to(y, right, left + output)
    batch = [label for label in left if label in right and label in output]
    summed = [label for label in left if label not in output]
    p, q, u, v = (tuple(map(side.index, group)) for group in (summed, batch) for side in (left, right))
    attrs = at.Dot(p, q, u, v)
    return s.operation(ops.DOT, x, y, attrs=attrs), batch + [
        x for x in left + right if x not in batch + summed
    ]


def _contract(s: Site, equation: str, operands: Sequence[Operand]) -> Operand:
    inputs, result = equation.split("->")
    labelled = []
    for x, subscripts in zip(operands, inputs.split(","), strict=True):
        labels = _labels(subscripts, x.rank - len(subscripts.replace("...", "")))
        require(len(labels) == x.rank, f"the subscripts '{subscripts}' do not fit {x}")
        labelled.append((x, list(zip(labels, x.dims, strict=True))))
    shared = broadcast_dims(
        *(tuple(n for label, n in axes if isinstance(label, int)) for _, axes in labelled)
    )
    require("..." in result or not shared, "the axes of the ellipsis are missing from the output")
    sizes: dict[str | int, int] = dict(enumerate(reversed(shared)))
    factors = []
    for x, axes in labelled:
        axes = [(label, n) for label, n in axes if isinstance(label, str) or n == sizes[label]]
        for label, size in axes:
            require(
                sizes.setdefault(label, size) == size,
                f"the axis '{label}' of '{equation}' has the sizes {sizes[label]} and {size}",
            )
        factors.append((x.reshape(size for _, size in axes), [label for label, _ in axes]))
    output = _labels(result, len(shared))
    require(set(output) <= set(sizes), f"the output of '{equation}' has a label that no input has")
    product, labels = (
        _dot(s, *factors[0], *factors[1], output) if factors[1:] else _reduce_to(*factors[0], output)
    )
    distinct = list(dict.fromkeys(output))
    product = product.transpose(map(labels.index, distinct))
    return _on_diagonal(
        product.spread([sizes[label] for label in output], map(output.index, distinct)), output
    )


def _einsum(s: Site, *operands: Operand) -> Operand:
    equation = s.attr("equation", bytes).decode(errors="replace").replace(" ", "")
    fits = _EQUATION.fullmatch(equation) and equation.count(",") + 1 == len(operands)
    require(fits, f"{equation!r} is not an equation for {len(operands)} inputs")
    return _contract(s, equation, operands)


def _multiply(s: Site, x: Operand, y: Operand, flip_x: bool, flip_y: bool) -> Operand:
    left, right = (z.of_rank(2, math.inf).dims[-2:] for z in (x, y))
    require(left[not flip_x] == right[flip_y], f"the matrices of {x} and {y} cannot be multiplied")
    return _contract(s, f"...{'ki' if flip_x else 'ik'},...{'jk' if flip_y else 'kj'}->...ij", [x, y])


def _matrix_product(s: Site, x: Operand, y: Operand) -> Operand:
    return _multiply(s, x.of_rank(2), y.of_rank(2), s.flag("transpose_a"), s.flag("transpose_b"))


def _batch_product(s: Site, x: Operand, y: Operand) -> Operand:
    flip_x, flip_y = s.flag("adj_x"), s.flag("adj_y")
    return _multiply(s, x.conjugate() if flip_x else x, y.conjugate() if flip_y else y, flip_x, flip_y)


def _mixed_batch_product(s: Site, x: Operand, y: Operand) -> Operand:
    dtype = s.attr("Tout", DType)
    return _batch_product(s, x.to(dtype), y.to(dtype))


def _cross(s: Site, x: Operand, y: Operand) -> Operand:
    require(x.dims[-1:] == (3,), f"the last axis of {x} must have size 3")
    (a, b, c), (d, e, f) = x.unstack(x.rank - 1), y.of_dims(x.dims).unstack(x.rank - 1)
    return stack([b * f - c * e, c * d - a * f, a * e - b * d], x.rank - 1)


_NOT_ADJOINT = {"adj_x": False, "adj_y": False}

LOWERINGS = {
    "BatchMatMul": Lowering(_batch_product, defaults=_NOT_ADJOINT),
    "BatchMatMulV2": Lowering(_batch_product, defaults=_NOT_ADJOINT),
    "BatchMatMulV3": Lowering(_mixed_batch_product, defaults=_NOT_ADJOINT),
    "Cross": Lowering(_cross),
    **dict.fromkeys(("Einsum", "XlaEinsum"), Lowering(_einsum)),
    "SparseMatMul": Lowering(
        lambda s, x, y: _matrix_product(s, x.to(DType.F32), y.to(DType.F32)),
        defaults={"transpose_a": False, "transpose_b": False},
    ),
    "MatMul": Lowering(_matrix_product, defaults={"transpose_a": False, "transpose_b": False}),
}
