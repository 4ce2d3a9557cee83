"""Products of bf16 and short integers, with each dot instruction: the real one, or its portable stand-in."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled
from support.exports import needs_qemu, run_export

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import choose_cpu
from fusel.compiler.compilation import Compilation
from fusel.hlo.tolerance import mismatch
from fusel.native import dot_instructions as dots

BF16 = ml_dtypes.bfloat16
CASES = {
    "vdpbf16ps": (dots.VDPBF16PS, BF16, BF16),
    "bfdot": (dots.BFDOT, BF16, BF16),
    "vpdpbusd": (dots.VPDPBUSD, np.uint8, np.int8),
    "vpdpbusd_signed": (dots.VPDPBUSD, np.int8, np.int8),
    "vpdpbusd_unsigned": (dots.VPDPBUSD, np.uint8, np.uint8),
    "vpmaddwd": (dots.VPMADDWD, np.int8, np.uint8),
    "vpmaddwd_short": (dots.VPMADDWD, np.int16, np.int16),
    "sdot": (dots.SDOT, np.uint8, np.int8),
    "udot": (dots.UDOT, np.uint8, np.uint8),
}


def factor(dtype, *dims):
    """Whole numbers, whose sums are exact in any order. Integers are often at the ends of their range."""
    rng = np.random.default_rng(dims)
    if dtype is BF16:
        return rng.integers(-9, 10, dims).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(2 * low - high // 2, 2 * high, dims).clip(low, high).astype(dtype)


def total_type(dtype):
    return np.float32 if dtype is BF16 else np.int32


@pytest.mark.parametrize("case", CASES)
def test_dots_are_exact_in_any_layout(case):
    instruction, left, right = CASES[case]
    forms = [
        ("mk,kn->mn", (23, 40), (40, 85)),
        ("mk,nk->mn", (9, 35), (19, 35)),
        ("km,kn->mn", (18, 7), (18, 33)),
        ("k,nk->n", (203,), (5, 203)),
        ("bmjk,bjkn->bmn", (2, 5, 3, 6), (2, 3, 6, 3)),
        ("k,k->", (9,), (9,)),
    ]

    def products(xs, ys):
        return [
            jnp.einsum(form[0], x, y, preferred_element_type=total_type(left))
            for form, x, y in zip(forms, xs, ys, strict=True)
        ]

    xs, ys = [factor(left, *x) for _, x, _ in forms], [factor(right, *y) for _, _, y in forms]
    Compiled(products, xs, ys, dot_instructions=(instruction,)).check()


def convolution_text(left, right, total, channels, groups):
    return f"""ENTRY main {{
      x = {left}[2,9,8,{channels * groups}] parameter(0)
      k = {right}[3,3,{channels},{18 * groups}] parameter(1)
      ROOT y = {total}[2,5,8,{18 * groups}] convolution(x, k), window={{size=3x3 stride=2x1 pad=1_1x1_1}},
          dim_labels=b01f_01io->b01f, feature_group_count={groups}
    }}"""


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 1), (4, 2), (1, 3)])
@pytest.mark.parametrize("case", ["vdpbf16ps", "vpdpbusd_signed", "vpmaddwd"])
def test_convolutions_are_exact(case, channels, groups):
    instruction, left, right = CASES[case]
    names = {BF16: "bf16", np.int8: "s8", np.uint8: "u8", np.float32: "f32", np.int32: "s32"}
    text = convolution_text(names[left], names[right], names[total_type(left)], channels, groups)
    x, k = factor(left, 2, 9, 8, channels * groups), factor(right, 3, 3, channels, 18 * groups)
    Compiled(text, x, k, dot_instructions=(instruction,)).check()


def test_gathered_factors_keep_their_own_rows():
    def product(x, y, rows):
        return jnp.matmul(x[:, rows], y[rows], preferred_element_type=np.float32)

    rows = np.random.default_rng(0).integers(0, 30, 12, np.int32)
    Compiled(product, factor(BF16, 1, 30), factor(BF16, 30, 3), rows, dot_instructions=(dots.BFDOT,)).check()


def assembly(cpu, dtype, **options):
    def product(x, y):
        return lax.dot(x, y, preferred_element_type=total_type(dtype), **options)

    module = fusel.parse(jax.jit(product).lower(factor(dtype, 8, 32), factor(dtype, 32, 35)).as_text())
    machine = choose_cpu("aarch64" if cpu.startswith("neoverse") else "x86_64", cpu)
    return Compilation(fusel.parse(str(module)), CpuBackend(), machine).code().listing("asm")


@pytest.mark.parametrize(
    ("cpu", "dtype", "name"),
    [
        ("znver4", BF16, "vdpbf16ps"),
        ("icelake-server", np.int8, "vpdpbusd"),
        ("alderlake", np.int8, "vpdpbusd"),
        ("haswell", np.int8, "vpmaddwd"),
        ("x86-64", np.int8, "pmaddwd"),
        ("neoverse-n1", np.int8, "sdot"),
        ("neoverse-v1", BF16, "bfdot"),
    ],
)
def test_each_cpu_gets_its_instruction(cpu, dtype, name):
    assert name in assembly(cpu, dtype)


@needs_qemu
def test_arms_instructions_are_exact_under_qemu(tmp_path):
    def products(*factors):
        pairs = zip(factors[::2], factors[1::2], strict=True)
        return [lax.dot(x, y, preferred_element_type=total_type(x.dtype.type)) for x, y in pairs]

    types = [(BF16, BF16), (np.int8, np.int8), (np.uint8, np.uint8), (np.uint8, np.int8)]
    factors = [each for left, right in types for each in (factor(left, 11, 38), factor(right, 38, 23))]
    module = fusel.jit(products).lower(*factors)
    expected = fusel.evaluate(module, *factors)
    export = fusel.export(module, tmp_path, "products", target="aarch64-linux-gnu", cpu="neoverse-v1")
    assert (
        mismatch(tuple(run_export(export, factors, expected, is_aarch64=True)), expected, exact=True) is None
    )


def test_the_highest_precision_keeps_subnormals():
    assert "vdpbf16ps" not in assembly("znver4", BF16, precision="highest")
    x, y = np.full((4, 16), 2.0**-130, BF16), np.full((16, 20), 2.0**100, BF16)
    result = Compiled(lambda x, y: lax.dot(x, y, precision="highest"), x, y).check().run()
    assert (result == 2.0**-26).all()


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, BF16])
def test_quantised_weights_are_never_widened_to_memory(dtype, rows):
    def dense(x, weights, scales):
        return x @ (weights.astype(np.float32) * scales).reshape(512, 600)

    weights = np.random.default_rng(0).integers(-8, 8, (16, 32, 600)).astype(dtype)
    scales = np.random.default_rng(1).integers(1, 3, (16, 1, 600)).astype(np.float32)
    compiled = Compiled(dense, factor(BF16, rows, 512).astype(np.float32), weights, scales).check()
    assert compiled.arena_bytes == 0
    assert compiled.image.interface.local_bytes < weights.size
