import numpy as np
import pytest
from support.kernels import compile_root, target_with

from fusel.backends.cpu.routines.top_k import topk_kernel
from fusel.hlo.dtype import DTYPES_BY_TEXT
from fusel.hlo.interpreter import evaluate
from fusel.hlo.text.parser import parse_hlo


def awkward_rows(dtype, length):
    """Random bits (so NaNs of both signs), both sorted orders, heavy ties, constants, and one busy lane."""
    random = np.random.default_rng(length)
    noise = np.frombuffer(random.bytes(length * dtype.itemsize), dtype)
    if dtype == np.bool_:
        noise = noise.view(np.uint8) > 127
    ordered = np.sort(np.where(noise == noise, noise, noise.dtype.type(0)))
    ties = random.choice(noise[:3], length)
    extremes = [np.full(length, value) for value in (ordered[0], ordered[-1])]
    one_lane = [np.where(np.arange(length) % 16 == 3, row, row[0]) for row in (ordered, ordered[::-1])]
    return np.stack([noise, ordered, ordered[::-1], ties, *extremes, np.zeros(length, dtype), *one_lane])


def check_topk(type, length, k, largest=True, vector_bytes=32):
    x = awkward_rows(DTYPES_BY_TEXT[type].numpy, length)
    text = f"""HloModule m
    ENTRY e {{
      x = {type}[9,{length}] parameter(0)
      ROOT y = ({type}[9,{k}], s32[9,{k}]) topk(x), k={k}, largest={str(largest).lower()}
    }}"""
    values, indices = compile_root(topk_kernel, text, target_with(vector_bytes))(x)
    expected_values, expected_indices = evaluate(parse_hlo(text), x)
    np.testing.assert_array_equal(indices, expected_indices)
    assert values.tobytes() == expected_values.tobytes()


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (8, 2), (65, 1), (1001, 5), (5003, 300), (700, 700)])
def test_any_size_matches_the_interpreter(length, k, vector_bytes):
    check_topk("f32", length, k, vector_bytes=vector_bytes)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("type", ["f32", "f64", "s8", "u16", "s32", "u32", "s64", "u64"])
def test_any_type_matches_the_interpreter(type, largest):
    check_topk(type, 3001, 70, largest)


def test_the_parts_of_a_long_row_keep_ties_in_order():
    check_topk("f32", 270_001, 9)
