"""The definition of core HLO, which is all that code generation accepts.

- Every array is row-major, and `bitcast` reads the same bytes as another type and dims.
- Arithmetic is in pred, integers of 8 to 64 bits, f32 and f64. Narrow types are only stored, moved,
  selected and converted; so a scatter may update a narrow array, with a combiner that converts.
- A complex array is an opaque buffer, for FFTs, linear algebra and custom calls, or for the caller.
- Elementwise operands have the result's dims, and a broadcast keeps its operand's axes in order.
- The factors of a dot or convolution have the result's type; or else they are bf16 and it is f32, or they are
  s8, u8 or s16 and it is s32.
- An FFT is over the last axis only, unless its other axes are short and the last is not.
- An `rng` draws the seed of a run.
- Reducers, combiners and comparators hold only elementwise operations on scalars.
- A custom call goes to LAPACK or to the host.
"""

from collections.abc import Callable, Iterator

from fusel.errors import UnsupportedError
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.layers import LAYER
from fusel.hlo.module import Instruction, Module
from fusel.hlo.ops.custom_calls import is_host_callback, is_lapack_call
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Shape
from fusel.passes.expand.complex_numbers import is_complex
from fusel.passes.expand.layouts import has_layout
from fusel.passes.expand.narrow import STORAGE_OPS, index_operands, is_narrow, narrow_sort_keys
from fusel.passes.expand.plain_forms import core_product_types, is_plain_transform
from fusel.passes.expand.random_numbers import is_seed
from fusel.passes.inline import is_elementwise

_INPUTS = (ops.PARAMETER, ops.CONSTANT, ops.WEIGHT)
_STRUCTURE = (*_INPUTS, ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.BITCAST, ops.CUSTOM_CALL)
_INDEXING = (ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER, ops.SCATTER)
_LINEAR_ALGEBRA = (ops.FFT, ops.CHOLESKY, ops.TRIANGULAR_SOLVE)
_MOVEMENT = (ops.COPY, ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE, ops.PAD)
_CARRYING = (ops.CONCATENATE, ops.WHILE, ops.CONDITIONAL, LAYER, ops.SORT)
_COMPUTING = (ops.IOTA, ops.TOPK, ops.REDUCE, ops.REDUCE_WINDOW, ops.DOT, ops.CONVOLUTION)
_NEVER_CORE = (ops.REAL, ops.IMAG, ops.COMPLEX, ops.STOCHASTIC_CONVERT)
_ELEMENTWISE = tuple(op for op in ops.OPS.values() if op.is_elementwise and op not in _NEVER_CORE)

_TAKE_COMPLEX = frozenset((*_STRUCTURE, *_LINEAR_ALGEBRA))
_TAKE_NARROW = frozenset((*_STRUCTURE, *_INDEXING, *_MOVEMENT, *_CARRYING, *STORAGE_OPS))
_CORE_OPS = frozenset((*_TAKE_COMPLEX, *_TAKE_NARROW, *_COMPUTING, *_ELEMENTWISE, ops.AFTER_ALL, ops.RNG))
_PLAIN_TYPES = frozenset(dtype for dtype in DType if not dtype.is_narrow and not dtype.is_complex)

# What else an operation has to satisfy, and what to call a failure.
_FORMS: dict[OpDef, tuple[Callable[[Instruction], bool], str]] = {
    ops.BROADCAST: (lambda x: list(x.attrs.dimensions) == sorted(x.attrs.dimensions), "with unsorted axes"),
    ops.BITCAST_CONVERT: (lambda x: x.array.dims == x.operands[0].array.dims, "between widths"),
    ops.RNG: (is_seed, "in compiled code"),
    ops.FFT: (is_plain_transform, "over these axes"),
    ops.CUSTOM_CALL: (lambda x: is_host_callback(x) or is_lapack_call(x), "with this target"),
    **dict.fromkeys(
        (ops.SELECT, ops.CLAMP),
        (
            lambda x: x.operands[0].array.dims == x.operands[2].array.dims == x.array.dims,
            "with a scalar operand",
        ),
    ),
    **dict.fromkeys(
        (ops.DOT, ops.CONVOLUTION),
        (
            lambda x: tuple(y.array.dtype for y in (*x.operands, x)) == core_product_types(x),
            "on these types",
        ),
    ),
    **dict.fromkeys(
        (ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER, ops.SORT),
        (lambda x: is_elementwise(x.called[0]), "with a computation that is not elementwise"),
    ),
}


def is_core(module: Module) -> bool:
    return next(_obstacles(module), None) is None


def check_core(module: Module) -> None:
    """Refuse a module that code generation cannot take, naming an operation that is the cause."""
    # An unknown operation comes first: its operands and users may be left over only because of it.
    found = min(
        _obstacles(module),
        key=lambda pair: pair[0].op is not ops.CUSTOM_CALL and pair[0].op in _CORE_OPS,
        default=None,
    )
    if found is None:
        return
    x, detail = found
    if x.op is ops.CUSTOM_CALL:
        fault = f"the custom call target '{x.attrs.custom_call_target}' is unknown"
    else:
        fault = f"{x.op.name} {detail} is not supported"
    source = x.metadata
    place = f" at {source.source_file}:{source.source_line}" if source and source.source_file else ""
    raise UnsupportedError(f"cannot compile {x.name}{place}: {fault}")


def _obstacles(module: Module) -> Iterator[tuple[Instruction, str]]:
    """The instructions that are not core, each with the reason. Quick where all types are plain."""
    for computation in module.computations():
        unusual: dict[Instruction, None] = {}
        for x in computation.instructions:
            op, shape = x.op, x.shape
            if op not in _CORE_OPS:
                yield x, "without a peer" if op.has_effect else "in compiled code"
            elif op in _FORMS and not _FORMS[op][0](x):
                yield x, _FORMS[op][1]
            for leaf in (shape,) if isinstance(shape, Shape) else shape.leaves:
                if leaf.layout is not None or leaf.dtype not in _PLAIN_TYPES:
                    unusual[x] = None
                    unusual.update(x.users)
                    break
        yield from ((x, reason) for x in unusual if (reason := _type_obstacle(x)))


def _type_obstacle(x: Instruction) -> str | None:
    shapes = [x.shape, *(operand.shape for operand in x.operands)]
    if has_layout(x.shape):
        return "with a layout"
    if x.op not in _TAKE_COMPLEX and any(map(is_complex, shapes)):
        return "on complex numbers"
    if x.op in _INDEXING:
        shapes = [x.operands[number].shape for number in index_operands(x)]
    elif x.op is ops.SORT:
        shapes = [x.operands[number].shape for number in narrow_sort_keys(x)]
    elif x.op in _TAKE_NARROW or x.op in (ops.DOT, ops.CONVOLUTION):
        return None
    return next((f"on {shape}" for shape in shapes if is_narrow(shape)), None)
