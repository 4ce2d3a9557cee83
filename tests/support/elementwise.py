"""Run one elementwise operation as generated code, and measure the error of the elementary functions."""

import math

import numpy as np
from support.native import compile_function

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation
from fusel.hlo.shape import Shape
from fusel.loops.elements import element_constant, from_storage, storage_type, to_storage
from fusel.loops.elementwise import emit_elementwise
from fusel.native.types import S64


def scalar_instruction(op, dtypes, attrs=None, result=None):
    b = Builder(Computation("scalar"))
    operands = [b.parameter(number, Shape(dtype)) for number, dtype in enumerate(dtypes)]
    return b.emit(op, *operands, attrs=attrs, shape=Shape(result or dtypes[0]))


def write_loop(f, instruction, lanes, count, result, pointers, constants=None):
    """Apply `instruction` to `count` elements; `constants` replaces operands, by position."""
    with f.loop(0, count, lanes) as i:
        operands = []
        for position, (operand, pointer) in enumerate(zip(instruction.operands, pointers, strict=True)):
            dtype = operand.array.dtype
            if constants and position in constants:
                operands.append(element_constant(f, constants[position]))
            else:
                operands.append(from_storage(f.load(storage_type(dtype).vector(lanes), pointer, i), dtype))
        f.store(to_storage(emit_elementwise(f, instruction, operands)), result, i)


def compile_instruction(instruction, lanes=8, constants=None, target=None):
    """A function of flat arrays of one length."""

    def write(f, count, result, *pointers):
        write_loop(f, instruction, lanes, f.load(S64, count), result, pointers, constants)

    native = compile_function(write, 2 + len(instruction.operands), target)

    def run(*arrays):
        size = arrays[0].size
        padded = -(-size // lanes) * lanes
        result = np.empty(padded, instruction.array.dtype.numpy)
        native(np.array(padded, np.int64), result, *(np.resize(array, padded) for array in arrays))
        return result[:size]

    return run


def compile_op(op, dtype, **options):
    return compile_instruction(scalar_instruction(op, [dtype] * op.arity), **options)


def _erf(x):
    """By a series of positive terms, since SciPy has no long double version."""
    x = np.clip(x, -7, 7)
    if x.dtype == np.float64:
        from scipy import special

        return special.erf(x)
    total, twice_square = np.ones_like(x), 2 * x * x
    for k in range(301, 1, -2):
        total = 1 + total * twice_square / k
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


# Each takes and gives a type wider than the one under test.
REFERENCES = {
    ops.EXPONENTIAL: np.exp,
    ops.EXP2: np.exp2,
    ops.EXPONENTIAL_MINUS_ONE: np.expm1,
    ops.LOG: np.log,
    ops.LOG2: np.log2,
    ops.LOG_PLUS_ONE: np.log1p,
    ops.POWER: np.power,
    ops.RSQRT: lambda x: 1 / np.sqrt(x),
    ops.CBRT: np.cbrt,
    ops.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    ops.ERF: _erf,
    ops.SINE: np.sin,
    ops.COSINE: np.cos,
    ops.TAN: np.tan,
    ops.ASIN: np.arcsin,
    ops.ACOS: np.arccos,
    ops.ATAN2: np.arctan2,
    ops.SINH: np.sinh,
    ops.COSH: np.cosh,
    ops.TANH: np.tanh,
    ops.ASINH: np.arcsinh,
    ops.ACOSH: np.arccosh,
    ops.ATANH: np.arctanh,
}
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > 60


def special_floats(dtype):
    info = np.finfo(dtype.numpy)
    sizes = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        info.max,
        math.inf,
        math.nan,
        0.5,
        1,
        1.5,
        2,
        3,
    ]
    sizes += [1 - info.epsneg, 1 + info.eps, 2 / info.eps - 1, 2 / info.eps]
    sizes = np.array(sizes, dtype.numpy)
    return np.concatenate([sizes, -sizes])


def _sample_floats(dtype, count, random):
    """Any bits at all, ordinary sizes, and the places where functions are hard, in equal shares."""
    share, info = count // 8, np.finfo(dtype.numpy)
    bits = random.integers(0, 1 << dtype.bits, 2 * share, f"u{dtype.byte_size}")
    signs = random.choice([-1, 1], share)
    parts = [
        bits.view(dtype.numpy),
        random.uniform(-1.2, 1.2, share),
        random.uniform(-8, 8, share),
        random.uniform(-1.2, 1.2, share) * info.maxexp,
        signs * 2 ** random.uniform(-32, 34, share),
        signs * (1 + random.uniform(-1, 1, share) * 2 ** random.uniform(-info.nmant, 0, share)),
        signs * np.rint(2 ** random.uniform(0, 34, share)) * (math.pi / 2),
    ]
    return np.concatenate([part.astype(dtype.numpy) for part in parts])


def sample_operands(op, dtype, count, random):
    with np.errstate(all="ignore"):
        operands = [random.permutation(_sample_floats(dtype, count, random)) for _ in range(op.arity)]
        if op is ops.POWER:  # Half of the pairs are made to span the results that are neither 0 nor infinite.
            x, y = operands
            x[::2] = np.abs(x[::2])
            y[::2] = random.uniform(-1.2, 1.01, x[::2].size) * np.finfo(x.dtype).maxexp / np.log2(x[::2])
    return operands


def ulp_errors(op, result, *operands):
    """In units of the last place of the true value; infinite for a wrong NaN, infinity or sign of zero."""
    info, wide = np.finfo(result.dtype), np.float64 if result.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        # A signalling NaN is made quiet, as C's pow tells them apart.
        true = REFERENCES[op](*(operand.astype(wide) * 1 for operand in operands))
        rounded = true.astype(result.dtype)
        exponent = np.frexp(np.clip(np.abs(true), info.smallest_normal, info.max))[1]
        errors = np.abs(result.astype(wide) - true) / np.ldexp(wide(1), exponent - 1 - info.nmant)
        errors[(result == rounded) & np.isinf(result)] = 0
        errors[np.isnan(errors) | (np.signbit(result) != np.signbit(rounded))] = np.inf
        errors[np.isnan(result) & np.isnan(true)] = 0
    return errors.astype(np.float64)
