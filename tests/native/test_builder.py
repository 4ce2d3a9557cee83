from dataclasses import replace

import numpy as np
import pytest
from support.native import compile_function

from fusel.native.target import host_target
from fusel.native.types import F32, F64, POINTER, S32, S64, U8, U16
from fusel.native.unit import Unit


def test_a_loop_accumulates_in_a_variable():
    def write(f, x, out):
        total = f.variable(f.constant(F32.vector(4), 0))
        with f.loop(0, 12, 4) as i:
            total.set(total.get() + f.load(F32.vector(4), x, i) * 2)
        f.store(total.get(), out)

    x, out = np.arange(12, dtype=np.float32), np.zeros(4, np.float32)
    compile_function(write, 2)(x, out)
    assert out.tolist() == (2 * x.reshape(3, 4).sum(0)).tolist()


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_address_with_a_stride_of_its_own_is_stepped(is_shared):
    texts = []

    def write(f, x, out, strides):
        stride = f.load(S64, strides)
        with f.repeat(2) as row, f.repeat(3) as i:
            place = i * stride if is_shared else i * 2
            f.store(f.load(F32, f.address(x, row, F32), i * stride), f.address(out, row, F32), place)
        texts.append(f.body_text())

    x, out = np.arange(12, dtype=np.float32), np.zeros(12, np.float32)
    compile_function(write, 3)(x, out, np.array([4]))
    assert out.reshape(-1, 4 if is_shared else 2)[:3, :2].tolist() == [[0, 1], [4, 5], [8, 9]]
    assert texts[0].count("phi ptr") == (0 if is_shared else 2)


def test_invariants_are_hoisted_and_written_once():
    f = Unit(host_target()).define("f", [POINTER, S64])
    pointer, n = f.parameters
    with f.loop(0, 8) as i:
        f.store(n * 3 + i, pointer, n * 3)
    text = f.body_text()
    assert text.count("mul i64") == 1
    assert text.index("mul i64") < text.index("phi")


def test_nothing_is_hoisted_out_of_a_branch():
    f = Unit(host_target()).define("f", [POINTER, S64])
    pointer, n = f.parameters
    with f.when(n.ne(0)):
        f.store(100 / n, pointer)
    text = f.body_text()
    assert text.index("sdiv") > text.index("br i1")


@pytest.mark.parametrize(("index", "taken"), [(0, 0), (1, 1), (2, 2), (7, 2), (-1, 2)])
def test_a_switch_out_of_range_takes_the_last_case(index, taken):
    def write(f, x):
        for case in f.cases(f.load(S32, x), 3):
            f.store(f.constant(S32, case), x)

    x = np.array([index], np.int32)
    compile_function(write, 1)(x)
    assert x[0] == taken


@pytest.mark.parametrize(("element", "dtype"), [(F32, "f4"), (F64, "f8"), (U16, "u2"), (U8, "u1")])
@pytest.mark.parametrize("side", [2, 4, 8, 16])
def test_transpose_exchanges_rows_and_lanes(element, dtype, side):
    def write(f, x, out):
        rows = [f.load(element.vector(side), x, row * side) for row in range(side)]
        for number, column in enumerate(f.transpose(rows)):
            f.store(column, out, number * side)

    x = np.arange(side * side).astype(dtype).reshape(side, side)
    out = np.zeros_like(x)
    compile_function(write, 2)(x, out)
    assert np.array_equal(out, x.T)


@pytest.mark.parametrize("lacks", ["", "+avx512vbmi"])
@pytest.mark.parametrize(("count", "length"), [(64, 64), (48, 64), (64, 40), (128, 128)])
def test_bytes_that_repeat_across_a_wide_vector_are_shuffled(count, length, lacks):
    """LLVM does not finish these for AVX-512, if it is given them as they are."""
    masks = [[min(n, 47) for n in range(length)], [n // 3 + count - 5 for n in range(length)]]

    def write(f, x, out):
        halves = [f.load(U8.vector(count), x, start) + 1 for start in (0, count)]
        for row, mask in enumerate(masks):
            f.store(f.shuffle(*halves, mask), out, row * length)
            f.store(f.shuffle(*(half > 40 for half in halves), mask).to(U8), out, (row + 2) * length)

    target = replace(host_target(), features=host_target().features.replace(f"{lacks},", ","))
    x, out = np.arange(2 * count, dtype=np.uint8), np.zeros((2, 2, length), np.uint8)
    compile_function(write, 2, target if lacks else None)(x, out)
    assert out.tolist() == [(x + 1)[masks].tolist(), (x + 1 > 40)[masks].tolist()]
