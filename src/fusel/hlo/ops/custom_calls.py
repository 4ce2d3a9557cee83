"""The custom calls that fusel knows, and their reference semantics.

A target is looked up here and nowhere else: a name from the program never reaches a symbol table.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from fusel.errors import ExecutionError, UnsupportedError, VerifyError
from fusel.hlo.attributes import Comparison, CustomCall, Sort
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.definition import Evaluator, Value
from fusel.hlo.ops.lapack import PREFIXES, read_call
from fusel.hlo.ops.lapack_references import evaluate_lapack, solve_perturbed
from fusel.hlo.shape import Shape, TupleShape

Config = dict[str, int | float | bool | str]
Call = Instruction[CustomCall]

GROUP_STEP_TARGET = "fusel.group_step"  # What communication is lowered to; the group's runtime answers it.
FOREIGN_TARGET = "fusel.foreign_call"  # What a front end makes of a call of somebody else's native code.
HOST_CALLBACK_TARGETS = (
    FOREIGN_TARGET,
    "xla_ffi_python_cpu_callback",
    "xla_ffi_partitioned_python_cpu_callback",
    GROUP_STEP_TARGET,
)
# Annotations of placement and layout, which return their operands on one device.
MARKER_TARGETS = (
    "Sharding",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "InspectSharding",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
    "xla.sdy.PropagationBarrier",
    "xla.sdy.InspectSharding",
    "annotate_device_placement",
    "LayoutConstraint",
    "MoveToHost",
    "MoveToDevice",
    "Pin",
    "Unpin",
)
# Calls whose results hold no information, if there are any. Fusel makes them zero.
BLANK_TARGET = "AllocateBuffer"
BLANK_TARGETS = (BLANK_TARGET, "CreateBuffer", "dce_sink", "xla.sdy.ShardingGroup")
APPROXIMATE_TOP_K_TARGETS = ("ApproxTopK", "PartialReduce")
PIVOT_TARGETS = ("cu_lu_pivots_to_permutation", "hip_lu_pivots_to_permutation")


def is_host_callback(instruction: Instruction) -> bool:
    attrs = instruction.attrs
    return isinstance(attrs, CustomCall) and attrs.custom_call_target in HOST_CALLBACK_TARGETS


def callback_index(call: Call) -> int:
    index = read_config(call.attrs).get("index")
    if not isinstance(index, int):
        raise VerifyError(f"the host callback {call.name} has no index in its backend_config")
    return index


def overwritten_operands(call: Call) -> dict[int, int]:
    """For each result that a foreign call makes in place, its operand. The config says `result0 = 2`."""
    config = read_config(call.attrs) if call.attrs.custom_call_target == FOREIGN_TARGET else {}
    given = [leaf for operand in call.operands for leaf in operand.shape.leaves]
    found = {}
    for number, shape in enumerate(call.shape.leaves):
        if (operand := config.get(f"result{number}")) is not None:
            if not isinstance(operand, int) or given[operand : operand + 1] != [shape] or operand < 0:
                raise VerifyError(f"{call.name} cannot make result {number} in place of operand {operand}")
            found[number] = operand
    return found


def is_known_target(target: str) -> bool:
    return target in _REFERENCES or target in HOST_CALLBACK_TARGETS or target.startswith("lapack_")


def is_lapack_call(instruction: Instruction) -> bool:
    attrs = instruction.attrs
    return isinstance(attrs, CustomCall) and attrs.custom_call_target.startswith("lapack_")


def is_blank(instruction: Instruction) -> bool:
    """Whether it makes an array whose values do not matter."""
    return isinstance(instruction.attrs, CustomCall) and instruction.attrs.custom_call_target == BLANK_TARGET


def evaluate_custom_call(evaluator: Evaluator, instruction: Call, *values: Value) -> Value:
    target = instruction.attrs.custom_call_target
    if is_host_callback(instruction):
        raise UnsupportedError(
            f"custom call '{target}' calls a Python function, which the program's text does not hold;"
            " run the function through fusel.jit"
        )
    reference = _lapack if is_lapack_call(instruction) else _REFERENCES.get(target)
    if reference is None:
        raise UnsupportedError(f"the custom call target '{target}' is unknown")
    check_signature(instruction)
    return reference(evaluator, instruction, *values)


# The configuration.

_CONFIG_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^"\[\]{}<>(),]+|.', re.DOTALL)
_CONFIG_ENTRY = re.compile(r'\s*(?:"([^"]*)"|([\w.$-]+))\s*(?:[=:]\s*(.*?))?\s*', re.DOTALL)
_CONFIG_NUMBER = re.compile(r"(0x[0-9A-Fa-f]{1,16}|[-+]?\d{1,40}(\.\d*)?([eE][-+]?\d+)?)(?:\s*:\s*(\w+))?")


def read_config(attrs: CustomCall) -> Config:
    """The entries of a `backend_config` like `{uplo = 76 : ui8}`, or of one in JSON.

    A value that is not a number, a boolean or a string is kept as its text. Anything but a dictionary is
    opaque and has no entries.
    """
    text = attrs.backend_config.strip()
    config: Config = {}
    if text.startswith("{") and text.endswith("}"):
        for entry in _split_entries(text[1:-1]):
            match = _CONFIG_ENTRY.fullmatch(entry.strip())
            if match is None:
                raise VerifyError(f"cannot read '{entry}' in the config of '{attrs.custom_call_target}'")
            config[match[1] or match[2]] = True if match[3] is None else _read_value(match[3])
    return config


def _split_entries(text: str) -> Iterator[str]:
    depth = start = 0
    for token in _CONFIG_TOKEN.finditer(text):
        depth += (token[0] in "[{<(") - (token[0] in "]}>)")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()]
            start = token.end()
    if text[start:].strip():
        yield text[start:]


def _read_value(text: str) -> int | float | bool | str:
    if text in ("true", "false"):
        return text == "true"
    number = _CONFIG_NUMBER.fullmatch(text)
    if number is None:
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
    digits, fraction, exponent, type_name = number.groups()
    if not digits.startswith("0x"):
        return float(digits) if fraction or exponent or type_name in ("f32", "f64") else int(digits)
    bits = int(digits, 16)  # MLIR prints infinities and NaN as their bits.
    if type_name == "f64":
        return float(struct.unpack("<d", struct.pack("<Q", bits))[0])
    if type_name == "f32":
        return float(struct.unpack("<f", struct.pack("<I", bits & 0xFFFFFFFF))[0])
    return bits


# Signatures. A custom call declares its own result, so nothing else has checked these.


def check_signature(instruction: Call) -> None:
    """Refuse a call, other than to the host, whose types do not fit its target."""
    target = instruction.attrs.custom_call_target
    operands = [leaf for operand in instruction.operands for leaf in operand.shape.leaves]
    results = list(instruction.shape.leaves)
    if target in MARKER_TARGETS:
        if results and operands != results:
            raise UnsupportedError(
                f"custom call '{target}' changes its operand's shape: the program is split over devices"
            )
        return
    if is_lapack_call(instruction):
        read_call(instruction, read_config(instruction.attrs))
    fits = _SIGNATURES.get(target)
    if fits is None:
        return
    flat = all(isinstance(operand.shape, Shape) for operand in instruction.operands)
    if not flat or not fits(instruction, operands, results):
        given = TupleShape(tuple(operand.shape for operand in instruction.operands))
        raise VerifyError(f"custom call '{target}' cannot take {given} and give {instruction.shape}")


def _fits_special_function(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    return len(operands) == 1 and operands == results and operands[0].dtype.is_float


def _fits_assertion(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    return operands[:1] == [Shape(DType.PRED)] and not results


def _fits_top_k(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    if len(operands) != 1 or len(results) != 2 or not operands[0].rank or not results[0].rank:
        return False
    x, k = operands[0], results[0].dims[-1]
    dims = (*x.dims[:-1], k)
    ordered = x.dtype.is_float or x.dtype.is_integer
    return ordered and k <= x.dims[-1] and results == [Shape(x.dtype, dims), Shape(DType.S32, dims)]


def _fits_approximate_top_k(call: Call, operands: list[Shape], results: list[Shape]) -> bool:
    axis = read_config(call.attrs).get("reduction_dim")
    if not results or len(operands) != 2 * len(results) or len(call.called) != 1:
        return False
    dims = operands[0].dims
    if not isinstance(axis, int) or not 0 <= axis < len(dims) == results[0].rank:
        return False
    k = results[0].dims[axis]
    inputs, comparator = operands[: len(results)], call.called[0]
    return (
        k <= dims[axis]
        and all(x.dims == dims for x in inputs)
        and results == [x.with_dims((*dims[:axis], k, *dims[axis + 1 :])) for x in inputs]
        and [p.shape for p in comparator.parameters] == [Shape(x.dtype) for x in inputs for _ in "ab"]
        and comparator.root.shape == Shape(DType.PRED)
    )


def _fits_sparse_product(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    if len(operands) != 4 or len(results) != 1:
        return False
    data, row_starts, columns, dense = operands
    return (
        data.rank == row_starts.rank == 1
        and columns.dims == data.dims
        and row_starts.dtype.is_integer
        and columns.dtype.is_integer
        and dense.rank in (1, 2)
        and dense.dtype is data.dtype
        and results[0] == data.with_dims((row_starts.dims[0] - 1, *dense.dims[1:]))
    )


def _fits_tridiagonal_solve(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    if len(results) != 1 or results[0].rank < 2 or results[0].dtype not in PREFIXES:
        return False
    return operands == [results[0].with_dims(results[0].dims[:-1])] * 3 + results


def _fits_pivots(_: Call, operands: list[Shape], results: list[Shape]) -> bool:
    if len(operands) != 1 or len(results) != 1:
        return False
    pivots, permutation = operands[0], results[0]
    return (
        pivots.dtype is permutation.dtype is DType.S32
        and 0 < pivots.rank == permutation.rank
        and pivots.dims[:-1] == permutation.dims[:-1]
        and pivots.dims[-1] <= permutation.dims[-1]
    )


_SIGNATURES: dict[str, Callable[[Call, list[Shape], list[Shape]], bool]] = {
    "cpu_lgamma_ffi": _fits_special_function,
    "cpu_digamma_ffi": _fits_special_function,
    "shape_assertion": _fits_assertion,
    "TopK": _fits_top_k,
    "tridiagonal_solve_perturbed_ffi": _fits_tridiagonal_solve,
    "cpu_csr_sparse_dense_ffi": _fits_sparse_product,
    **dict.fromkeys(APPROXIMATE_TOP_K_TARGETS, _fits_approximate_top_k),
    **dict.fromkeys(PIVOT_TARGETS, _fits_pivots),
}


# The references.


def _nest_like_result(call: Call, *values: Value) -> Value:
    """The arrays in `values`, nested as the call's result is."""

    def leaves(value: Value) -> list[Array]:
        return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple) else [value]

    def nest(shape: Shape | TupleShape) -> Value:
        return next(arrays) if isinstance(shape, Shape) else tuple(map(nest, shape.elements))

    arrays = iter(leaves(values))
    return nest(call.shape)


def _marker(_: Evaluator, call: Call, *values: Value) -> Value:
    return _nest_like_result(call, *values)


def _blank(_: Evaluator, call: Call, *values: Value) -> Value:
    return _nest_like_result(call, *(np.zeros(leaf.dims, leaf.dtype.numpy) for leaf in call.shape.leaves))


def _shape_assertion(_: Evaluator, call: Call, holds: Array, *sizes: Array) -> Value:
    if not holds:
        message = read_config(call.attrs).get("error_message", "the arguments' shapes do not fit")
        raise ExecutionError(f"a shape assertion failed: {message}")
    return _nest_like_result(call)


def _lapack(_: Evaluator, call: Call, *operands: Any) -> Value:
    return _nest_like_result(call, *evaluate_lapack(read_call(call, read_config(call.attrs)), operands))


def _lgamma(_: Evaluator, call: Call, x: Array) -> Value:
    from scipy.special import gammaln

    wide = x.astype(np.float64)
    # SciPy gives -inf at -inf, and overflows on the way to the logarithm of a subnormal.
    result = np.where(np.abs(wide) < 1e-300, -np.log(np.abs(wide)), gammaln(wide))
    return _nest_like_result(call, np.where(np.isinf(wide), np.inf, result).astype(x.dtype))


def _digamma(_: Evaluator, call: Call, x: Array) -> Value:
    from scipy.special import digamma

    return _nest_like_result(call, np.asarray(digamma(x.astype(np.float64))).astype(x.dtype))


def _top_k(evaluator: Evaluator, call: Call, x: Array) -> Value:
    from fusel.hlo import ops
    from fusel.hlo.attributes import TopK

    top_k = Instruction(ops.TOPK, call.shape, call.operands, TopK(call.shape.leaves[0].dims[-1]))
    return _nest_like_result(call, ops.TOPK.evaluate(evaluator, top_k, x))


def ranking(call: Call) -> Computation:
    """The comparator of an approximate top-k. A plain one places NaN and the two zeros as top-k does."""
    comparator = call.called[0].clone()
    root = comparator.root
    if isinstance(root.attrs, Comparison) and root.operands[0].array.dtype.is_float:
        root.attrs = Comparison(root.attrs.direction, total_order=True)
    return comparator


def _approximate_top_k(evaluator: Evaluator, call: Call, *values: Array) -> Value:
    """The exact answer, which meets every recall target."""
    from fusel.hlo import ops

    axis, results = int(read_config(call.attrs)["reduction_dim"]), call.shape.leaves
    inputs = call.operands[: len(results)]
    shape = TupleShape(tuple(x.shape for x in inputs)) if len(inputs) > 1 else inputs[0].shape
    sort = Instruction(ops.SORT, shape, inputs, Sort((axis,), is_stable=True), [ranking(call)])
    ordered = ops.SORT.evaluate(evaluator, sort, *values[: len(inputs)])
    arrays = cast(tuple[Array, ...], ordered if isinstance(ordered, tuple) else (ordered,))
    return _nest_like_result(call, *(x.take(np.arange(results[0].dims[axis]), axis) for x in arrays))


def _sparse_product(
    _: Evaluator, call: Call, data: Array, row_starts: Array, columns: Array, dense: Array
) -> Value:
    """A matrix in compressed sparse row form times a dense one. Columns out of range are clamped."""
    result = np.zeros(call.shape.leaves[0].dims, data.dtype)
    if len(dense):
        for row in range(len(result)):
            entries = slice(max(int(row_starts[row]), 0), max(int(row_starts[row + 1]), 0))
            result[row] = data[entries] @ dense.take(columns[entries].astype(np.int64), 0, mode="clip")
    return _nest_like_result(call, result)


def _pivots_to_permutation(_: Evaluator, call: Call, pivots: Array) -> Value:
    dims = call.shape.leaves[0].dims
    result = np.broadcast_to(np.arange(dims[-1], dtype=np.int32), dims).copy()
    for *batch, row in np.ndindex(pivots.shape):
        rows, pivot = result[tuple(batch)], pivots[(*batch, row)]
        if 0 <= pivot < len(rows):
            rows[row], rows[pivot] = rows[pivot], rows[row]
    return _nest_like_result(call, result)


_REFERENCES: dict[str, Callable[..., Value]] = {
    "cpu_lgamma_ffi": _lgamma,
    "cpu_digamma_ffi": _digamma,
    "shape_assertion": _shape_assertion,
    "TopK": _top_k,
    "tridiagonal_solve_perturbed_ffi": lambda _, call, *x: _nest_like_result(call, solve_perturbed(*x)),
    "cpu_csr_sparse_dense_ffi": _sparse_product,
    **dict.fromkeys(MARKER_TARGETS, _marker),
    **dict.fromkeys(BLANK_TARGETS, _blank),
    **dict.fromkeys(APPROXIMATE_TOP_K_TARGETS, _approximate_top_k),
    **dict.fromkeys(PIVOT_TARGETS, _pivots_to_permutation),
}
