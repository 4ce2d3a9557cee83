import numpy as np
import pytest
from support.kernels import compile_root, target_with

from fusel.backends.cpu.routines.prefix_scan import prefix_scan_kernel
from fusel.backends.cpu.routines.table import routine_for
from fusel.hlo.dtype import DTYPES_BY_TEXT
from fusel.hlo.text.parser import parse_hlo


def window_text(dims, axis, reverse):
    sizes = "x".join(str(size if n == axis else 1) for n, size in enumerate(dims))
    pad = f"0_{dims[axis] - 1}" if reverse else f"{dims[axis] - 1}_0"
    return f"window={{size={sizes} pad={'x'.join(pad if n == axis else '0_0' for n in range(len(dims)))}}}"


def scan_text(type, dims, axis, reverse=False, operation="add", initial=0):
    shape = f"{type}[{','.join(map(str, dims))}]"
    return f"""HloModule m
    join {{
      a = {type}[] parameter(0)
      b = {type}[] parameter(1)
      ROOT r = {type}[] {operation}(a, b)
    }}
    ENTRY e {{
      x = {shape} parameter(0)
      c = {type}[] constant({initial})
      ROOT y = {shape} reduce-window(x, c), {window_text(dims, axis, reverse)}, to_apply=join
    }}"""


def accumulate(function, x, axis, reverse):
    flip = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
    return flip(function.accumulate(flip(x), axis, x.dtype))


SHAPES = [((9, 2), 1), ((3, 7), 1), ((5, 1003), 1), ((100, 3), 0), ((2, 70, 1101), 1), ((500_001,), 0)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("type", "vector_bytes"), [("f32", 32), ("f64", 16), ("s32", 64), ("u8", 32)])
@pytest.mark.parametrize(("dims", "axis"), SHAPES)
def test_sums_of_small_integers_are_exact(dims, axis, type, vector_bytes, reverse):
    x = np.random.default_rng(0).integers(0, 9, dims).astype(DTYPES_BY_TEXT[type].numpy)
    kernel = compile_root(prefix_scan_kernel, scan_text(type, dims, axis, reverse), target_with(vector_bytes))
    np.testing.assert_array_equal(kernel(x, np.zeros((), x.dtype))[0], accumulate(np.add, x, axis, reverse))


@pytest.mark.parametrize(("dims", "axis"), SHAPES[2:])
def test_a_running_maximum_starts_from_its_initial_value_and_keeps_nan(dims, axis):
    x = np.random.default_rng(0).normal(size=dims).astype(np.float32)
    x.flat[x.size * 3 // 4] = np.nan
    [y] = compile_root(prefix_scan_kernel, scan_text("f32", dims, axis, False, "maximum", 1))(
        x, np.float32(1)
    )
    np.testing.assert_array_equal(y, np.maximum(1, accumulate(np.maximum, x, axis, False)))


@pytest.mark.parametrize("axis", [0, 1])
def test_predicates_are_scanned(axis):
    x = np.random.default_rng(0).random((45, 77)) < 0.02
    [y] = compile_root(prefix_scan_kernel, scan_text("pred", x.shape, axis, True, "or", "false"))(
        x, np.False_
    )
    np.testing.assert_array_equal(y, accumulate(np.logical_or, x, axis, True))


@pytest.mark.parametrize(("dims", "axis"), [((2_000_000,), 0), ((8, 200_000), 1), ((200_000, 4), 0)])
def test_the_error_of_a_long_sum_stays_small(dims, axis):
    x = np.full(dims, 0.1, np.float32)
    [y] = compile_root(prefix_scan_kernel, scan_text("f32", dims, axis))(x, np.float32(0))
    assert np.abs(y / np.cumsum(x, axis, np.float64) - 1).max() < 1e-5


def test_several_arrays_are_scanned_together():
    text = f"""HloModule m
    join {{
      a = s8[] parameter(0)
      b = f64[] parameter(1)
      c = s8[] parameter(2)
      d = f64[] parameter(3)
      low = s8[] minimum(a, c)
      sum = f64[] add(b, d)
      ROOT r = (s8[], f64[]) tuple(low, sum)
    }}
    ENTRY e {{
      x = s8[99] parameter(0)
      y = f64[99] parameter(1)
      i = s8[] constant(127)
      j = f64[] constant(0)
      ROOT z = (s8[99], f64[99]) reduce-window(x, y, i, j), {window_text((99,), 0, False)}, to_apply=join
    }}"""
    assert routine_for(parse_hlo(text).entry.root) is prefix_scan_kernel
    x, y = np.random.default_rng(0).integers(-99, 99, 99).astype(np.int8), np.arange(99.0)
    low, sums = compile_root(prefix_scan_kernel, text)(x, y, np.int8(127), np.float64(0))
    np.testing.assert_array_equal(low, np.minimum.accumulate(x))
    np.testing.assert_array_equal(sums, np.cumsum(y))


@pytest.mark.parametrize(
    ("text", "is_scan"),
    [
        (scan_text("f32", (4, 9), 1), True),
        (scan_text("f32", (4, 9), 0, True, "multiply", 1), True),
        (scan_text("f32", (4, 9), 1, False, "maximum", 5), True),
        (scan_text("f32", (4, 9), 1, initial=1), False),
        (scan_text("f32", (4, 9), 1).replace("8_0", "4_4"), False),
        (scan_text("f32", (4, 9), 1).replace("1x9", "1x8").replace("8_0", "7_0"), False),
    ],
)
def test_only_a_whole_prefix_with_a_repeatable_initial_value_is_a_scan(text, is_scan):
    assert (routine_for(parse_hlo(text).entry.root) is prefix_scan_kernel) == is_scan
