import math

import numpy as np
import pytest

from fusel.errors import VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DTYPES_BY_TEXT, DType
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Computation
from fusel.hlo.shape import Shape
from fusel.hlo.tolerance import mismatch

pytestmark = pytest.mark.filterwarnings("error")
NAN, INF = math.nan, math.inf


def array(text, values):
    return np.array(values, DTYPES_BY_TEXT[text].numpy)


def apply(name, *values, result=DType.S32, attrs=None):
    builder = Builder(Computation("test"))
    instruction = builder.emit(
        ops.OPS[name], *map(builder.constant, values), attrs=attrs, shape=Shape(result)
    )
    value = evaluate_instruction(instruction, values)
    assert isinstance(value, np.ndarray)
    assert Shape(DType.of(value.dtype), value.shape) == instruction.shape
    return value


@pytest.mark.parametrize(
    ("name", "dtype", "operands", "expected"),
    [
        ("divide", "s32", [[-(2**31), 7, -7, 7], [-1, 0, 2, -2]], [-(2**31), -1, -3, -3]),
        ("divide", "u4", [[7, 9], [0, 2]], [15, 4]),
        ("divide", "s4", [[-8], [-1]], [-8]),
        ("remainder", "s64", [[-(2**63), 7, -7], [-1, 0, 2]], [0, 7, -1]),
        ("power", "s8", [[2, 1, -1, -1, 0, 3], [-1, -5, -3, -2, 0, 5]], [0, 1, -1, 1, 1, -13]),
        ("shift-left", "s32", [[-8, 5, 1], [32, -1, 31]], [0, 0, -(2**31)]),
        ("shift-right-logical", "s4", [[-8, -8], [1, 4]], [4, 0]),
        ("shift-right-arithmetic", "u4", [[8, 8, 7], [1, 9, 9]], [12, 15, 0]),
        ("count-leading-zeros", "s64", [[0, 1, -1, 2**53 - 1]], [64, 63, 0, 11]),
        ("popcnt", "s4", [[-1, 5]], [4, 2]),
        ("mulhi", "s64", [[-(2**62), -1], [8, 1]], [-2, -1]),
        ("mulhi", "u32", [[2**32 - 1], [2**32 - 1]], [2**32 - 2]),
        (
            "maximum",
            "f32",
            [[-0.0, 0.0, NAN, 1, -0.0], [0.0, -0.0, 1, NAN, -0.0]],
            [0.0, 0.0, NAN, NAN, -0.0],
        ),
        ("minimum", "bf16", [[-0.0, 0.0, NAN, 1], [0.0, -0.0, 1, NAN]], [-0.0, -0.0, NAN, NAN]),
        ("sign", "f32", [[-0.0, NAN, -3]], [-0.0, NAN, -1]),
        ("round-nearest-afz", "f32", [[0.49999997, -2.5, -0.2, INF]], [0, -3, -0.0, INF]),
        ("add", "bf16", [[256, 256], [1, 3]], [256, 260]),
        ("add", "pred", [[True, False], [True, False]], [True, False]),
        # The product is a tie of f32, which the tiny addend breaks.
        ("fma", "f32", [[1 + 2**-12], [1 + 2**-12], [2**-80]], [1 + 2**-11 + 2**-23]),
        (
            "fma",
            "f64",
            [[1 + 2**-30, 1e308, 1e308], [1 - 2**-30, 10, 10], [-1, -INF, 0]],
            [-(2**-60), -INF, INF],
        ),
        ("log-plus-one", "c128", [[1e-30 + 0j]], [1e-30 + 0j]),
    ],
)
def test_edge_cases_have_their_defined_values(name, dtype, operands, expected):
    result = apply(name, *(array(dtype, values) for values in operands))
    assert mismatch(result, array(dtype, expected), exact=True) is None


@pytest.mark.parametrize(
    ("source", "values", "target", "expected"),
    [
        ("f64", [1 + 2**-8 + 2**-40, 1e300], "bf16", [1 + 2**-7, INF]),
        ("s64", [2**60 + 2**52 + 1, -(2**60 + 2**52 + 1)], "bf16", [2.0**60 + 2**53, -(2.0**60 + 2**53)]),
        ("u64", [2**63 + 2**39 + 1], "f32", [2.0**63 + 2**40]),
        ("f32", [NAN, INF, -INF, 2.0**63, -1.9], "s64", [0, 2**63 - 1, -(2**63), 2**63 - 1, -1]),
        ("f16", [-1, 100, 3.9], "u4", [0, 15, 3]),
        ("s32", [9, -9], "s4", [-7, 7]),
        ("c64", [1j, 0], "pred", [True, False]),
    ],
)
def test_conversions_round_once_saturate_or_wrap(source, values, target, expected):
    result = apply("convert", array(source, values), result=DTYPES_BY_TEXT[target])
    assert mismatch(result, array(target, expected), exact=True) is None


def test_the_total_order_separates_zeros_and_places_nans():
    x = array("f32", [-NAN, -INF, -1, -0.0, 0.0, 1, INF, NAN])
    assert apply("compare", x[:-1], x[1:], attrs=at.Comparison(at.Direction.LT, total_order=True)).all()


def test_reduce_precision_rounds_overflows_and_flushes():
    x = array("f32", [1 + 2**-11, 1 + 3 * 2**-11, 65520, -(2**-15), NAN])
    result = apply("reduce-precision", x, attrs=at.ReducePrecision(5, 10))
    assert mismatch(result, array("f32", [1, 1 + 2**-9, INF, -0.0, NAN]), exact=True) is None


def test_stochastic_convert_rounds_up_when_the_random_bits_are_below_the_fraction():
    x, random = array("f32", [1.25, 1.25, -1.25, 1e20]), array("u32", [2**30 - 1, 2**30, 0, 0])
    assert apply("stochastic-convert", x, random).tolist() == [2, 1, -2, 2**31 - 1]


def test_bitcast_convert_puts_the_low_bits_first():
    parts = apply("bitcast-convert", array("u16", 0x4321), result=DType.U4)
    assert parts.tolist() == [1, 2, 3, 4]
    assert apply("bitcast-convert", parts, result=DType.U16) == 0x4321


@pytest.mark.parametrize(
    "op", [op for op in ops.OPS.values() if op.is_elementwise and not op.attrs], ids=repr
)
def test_a_scalar_gets_the_value_that_it_gets_in_an_array(op):
    accepted = 0
    for dtype in list(DType)[:-1]:
        operands = [np.array([1, k % 2, 1]).astype(dtype.numpy) for k in range(op.arity)]
        if op is ops.STOCHASTIC_CONVERT:
            operands[1] = operands[1].view(f"u{min(8, dtype.byte_size)}")
        try:
            whole = apply(op.name, *operands, result=DType.S32 if op is ops.STOCHASTIC_CONVERT else dtype)
        except VerifyError:
            continue
        scalar = apply(op.name, *(x[1, ...] for x in operands), result=DType.of(whole.dtype))
        assert mismatch(scalar, whole[1, ...], exact=True) is None
        accepted += 1
    assert accepted
