import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from fusel.hlo.dtype import DType
from fusel.hlo.interpreter import evaluate
from fusel.stablehlo.reader import parse_stablehlo
from fusel.stablehlo.syntax.element_types import ELEMENT_TYPES

INF, NAN = np.inf, np.nan


def apply(name, *arrays, result=None):
    element = next(text for text, dtype in ELEMENT_TYPES.items() if dtype is DType.of(arrays[0].dtype))
    kind, result = (f"tensor<{arrays[0].size}x{text}>" for text in (element, result or element))
    names = [f"%a{i}" for i in range(len(arrays))]
    text = f"""func.func @main({", ".join(f"{a}: {kind}" for a in names)}) -> {result} {{
        %r = chlo.{name} {", ".join(names)} : {", ".join([kind] * len(names))} -> {result}
        return %r : {result} }}"""
    return evaluate(parse_stablehlo(text), *arrays)


def assert_close(actual, expected, epsilons):
    info = np.finfo(actual.dtype)
    np.testing.assert_allclose(
        actual, expected, float(epsilons * info.eps), float(4 * info.smallest_subnormal)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "reference", "points"),
    [
        ("erfc", np.vectorize(math.erfc), [np.linspace(-6, 28, 3001), [0, 1e-30, INF, -INF, NAN]]),
        ("erf_inv", special.erfinv, [np.linspace(-1, 1, 2001), 1 - 0.5 ** np.arange(54), [1e-30, 2, NAN]]),
        ("bessel_i1e", special.i1e, [np.linspace(-40, 40, 2001), np.logspace(-30, 38, 200), [INF, NAN]]),
        ("atan", np.arctan, [np.linspace(-9, 9, 101), [INF]]),
        ("lgamma", special.gammaln, [np.linspace(3, 9, 11)]),
        ("digamma", special.digamma, [np.linspace(3, 9, 11)]),
    ],
)
def test_a_function_is_accurate_over_its_range(name, reference, points, dtype):
    x = np.concatenate(points).astype(dtype)
    assert_close(apply(name, x), reference(x.astype(np.float64)), epsilons=8)


def test_zeta_is_accurate_on_both_sides_of_zero():
    s, q = (a.ravel() for a in np.meshgrid([2.0, 3, 8, 31], [-30.25, -2.75, 0.001, 0.5, 1, 9, 1e4, 1e7]))
    assert_close(apply("zeta", s, q), special.zeta(s, q), epsilons=16)


def test_zeta_knows_its_poles_and_its_domain():
    s, q = np.array([[1, 0.5, 2.5, 2, 3, INF], [2, 2, -0.5, -1, -1, 1]])
    np.testing.assert_array_equal(apply("zeta", s, q), [INF, NAN, NAN, INF, NAN, 1])


def test_polygamma_is_accurate():
    n, x = (a.ravel() for a in np.meshgrid([0.0, 1, 2, 7], [-3.25, 0.125, 4, 100]))
    assert_close(apply("polygamma", n, x), special.polygamma(n, x), epsilons=16)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_next_after_steps_as_numpy_does(dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    values = np.array([0.0, -0.0, tiny, -tiny, 1, -1, INF, -INF], dtype)
    x, y = (a.ravel() for a in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = np.where(x == y, y, np.nextafter(x, y))
    assert apply("next_after", x, y).tobytes() == expected.tobytes()


def test_infinities_are_told_apart():
    x = np.array([INF, -INF, NAN, 1], np.float16)
    found = [apply(name, x, result="i1").tolist() for name in ("is_inf", "is_pos_inf", "is_neg_inf")]
    assert found == [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0]]


def test_atan_takes_complex_numbers():
    z = np.array([1 + 2j, -3 + 0.5j, 1e-9j], np.complex128)
    assert_close(apply("atan", z), np.arctan(z), epsilons=8)
