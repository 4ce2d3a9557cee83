import numpy as np
import pytest
from support.kernels import compile_root, target_with

from fusel.analysis.sort_keys import find_keys
from fusel.backends.cpu.routines.sort import sort_kernel
from fusel.hlo.dtype import DTYPES_BY_TEXT
from fusel.hlo.interpreter import evaluate
from fusel.hlo.text.parser import parse_hlo

ASCENDING = "ROOT r = pred[] compare(a0, b0), direction=LT"
AS_JAX = """
  zero = f32[] constant(0)
  nan = f32[] constant(nan)
  az = pred[] compare(a0, zero), direction=EQ
  an = pred[] compare(a0, a0), direction=NE
  a = f32[] select(az, zero, a0)
  x = f32[] select(an, nan, a)
  bz = pred[] compare(b0, zero), direction=EQ
  bn = pred[] compare(b0, b0), direction=NE
  b = f32[] select(bz, zero, b0)
  y = f32[] select(bn, nan, b)
  ROOT r = pred[] compare(x, y), direction=LT, order=TOTAL
"""
TWO_KEYS = """
  less = pred[] compare(b0, a0), direction=LT
  same = pred[] compare(a0, b0), direction=EQ
  rest = pred[] compare(a1, b1), direction=LT
  tie = pred[] and(same, rest)
  ROOT r = pred[] or(less, tie)
"""
NO_KEY = """
  less = pred[] compare(a0, b0), direction=GE
  ROOT r = pred[] not(less)
"""


def sort_text(types, dims, axis, body):
    shapes = [f"{type}[{','.join(map(str, dims))}]" for type in types]
    pairs = [
        f"{side}{n} = {t}[] parameter({2 * n + (side == 'b')})" for n, t in enumerate(types) for side in "ab"
    ]
    parameters = [f"x{n} = {shape} parameter({n})" for n, shape in enumerate(shapes)]
    result = f"({', '.join(shapes)})" if len(types) > 1 else shapes[0]
    operands = ", ".join(f"x{n}" for n in range(len(types)))
    root = f"ROOT y = {result} sort({operands}), dimensions={{{axis}}}, is_stable=true, to_apply=before"
    return "\n".join(["HloModule m", "before {", *pairs, body, "}", "ENTRY e {", *parameters, root, "}"])


def with_ties(type, dims, seed, has_nan):
    random, dtype = np.random.default_rng(seed), DTYPES_BY_TEXT[type].numpy
    pool = np.frombuffer(random.bytes((max(dims) // 3 + 2) * dtype.itemsize), dtype)
    if type == "pred":
        pool = np.array([False, True])
    elif dtype.kind == "f":
        pool = np.concatenate(
            [pool if has_nan else pool[~np.isnan(pool)], np.array([0.0, -0.0, np.inf], dtype)]
        )
    return random.choice(pool, dims)


def check_sort(types, dims, axis, body, vector_bytes=32):
    text = sort_text(types, dims, axis, body)
    arrays = [with_ties(type, dims, seed, "TOTAL" in body) for seed, type in enumerate(types)]
    actual = compile_root(sort_kernel, text, target_with(vector_bytes))(*arrays)
    expected = evaluate(parse_hlo(text), *arrays)
    for x, y in zip(actual, expected if len(types) > 1 else [expected], strict=True):
        assert x.tobytes() == y.tobytes()


SHAPES = [
    ((1,), 0),
    ((101, 3), 1),
    ((5, 37, 3), 1),
    ((3, 128), 1),
    ((1001, 2), 0),
    ((2, 5000), 1),
    ((49153,), 0),
]


@pytest.mark.parametrize(("dims", "axis"), SHAPES)
@pytest.mark.parametrize("body", [AS_JAX, NO_KEY], ids=["key", "no key"])
def test_any_shape_is_sorted_stably(dims, axis, body):
    check_sort(["f32", "s32"], dims, axis, body)


@pytest.mark.parametrize("length", [21, 700])
@pytest.mark.parametrize("type", ["pred", "s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64", "f32", "f64"])
def test_any_key_type_carries_a_narrow_payload(type, length):
    check_sort([type, "bf16"], (3, length), 1, ASCENDING.replace("LT", "GT" if length == 21 else "LT"))


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("dims", [(9, 50), (2, 900), (1, 40_000)])
def test_a_second_key_breaks_ties(dims, vector_bytes):
    check_sort(["s8", "f64", "s32"], dims, 1, TWO_KEYS, vector_bytes)


def test_keys_that_share_their_upper_digits_are_sorted():
    x = np.random.default_rng(0).integers(0, 100, 70_000).astype(np.int64)
    [y] = compile_root(sort_kernel, sort_text(["s64"], x.shape, 0, ASCENDING))(x)
    np.testing.assert_array_equal(y, np.sort(x))


@pytest.mark.parametrize(
    ("body", "descending"),
    [
        (AS_JAX, [False]),
        (TWO_KEYS, [True, False]),
        (NO_KEY, None),
        (ASCENDING.replace("b0", "b1"), None),
        (ASCENDING.replace("b0", "a0"), None),
        (AS_JAX.replace("select(bz, zero, b0)", "select(az, zero, b0)"), None),
        (TWO_KEYS.replace("compare(a0, b0), direction=EQ", "compare(a1, b1), direction=EQ"), None),
    ],
)
def test_only_mirrored_comparisons_are_keys(body, descending):
    keys = find_keys(parse_hlo(sort_text(["f32", "f32"], (4,), 0, body)).entry.root.called[0])
    assert (keys and [key.is_descending for key in keys]) == descending


@pytest.mark.parametrize("body", ["ROOT r = pred[] constant(true)", ASCENDING.replace("b0", "b1")])
def test_an_inconsistent_comparator_still_permutes(body):
    x, y = np.arange(777, dtype=np.int32), np.random.default_rng(0).permutation(777).astype(np.int32)
    first, second = compile_root(sort_kernel, sort_text(["s32", "s32"], x.shape, 0, body))(x, y)
    np.testing.assert_array_equal(np.sort(first), x)
    np.testing.assert_array_equal(second, y[first])
