"""Each schedule, at sizes that leave threads, warps and tiles partly empty."""

import re

import numpy as np
import pytest
from support.gpu.use import check_on_gpu, combiner, entry

import fusel
from fusel.backends.cuda.backend import CudaBackend
from fusel.compiler.compilation import Compilation
from fusel.errors import UnsupportedError
from fusel.report.stages import dump_stage

pytestmark = pytest.mark.usefixtures("gpu")


def ptx_of(text):
    return dump_stage(fusel.parse(text), "ptx")


def listed(numbers):
    return ",".join(map(str, numbers))


def test_a_long_loop_moves_sixteen_bytes_at_a_time_and_contracts_nothing():
    text = entry("""
      x = f32[20000] parameter(0)
      square = f32[20000] multiply(x, x)
      ROOT r = f32[20000] add(square, x)
    """)
    check_on_gpu(text, np.random.default_rng(0).standard_normal(20000, np.float32) * np.float32(1e-38))
    ptx = ptx_of(text)
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}
    assert set(re.findall(r"(?:add|mul|fma)\S*\.f32", ptx)) == {"mul.rn.f32", "add.rn.f32"}


@pytest.mark.parametrize("dtype", ["pred", "s8", "bf16", "f64"])
def test_a_slice_that_is_not_aligned_is_not_read_in_vectors(dtype):
    check_on_gpu(
        entry(f"x = {dtype}[20001] parameter(0)\nROOT r = {dtype}[20000] slice(x), slice={{[1:20001]}}")
    )


@pytest.mark.parametrize("op", ["shift-left", "shift-right-logical", "shift-right-arithmetic"])
def test_a_shift_reads_all_64_bits_of_its_count(op):
    counts = np.int64([0, 5, 63, 64, 2**32, 2**32 + 5, -(2**63), -1])
    body = f"x = s64[8] parameter(0)\nn = s64[8] parameter(1)\nROOT r = s64[8] {op}(x, n)"
    check_on_gpu(entry(body), np.full(8, -12345, np.int64), counts)


def test_a_concatenation_of_many_pieces_is_cut_at_its_edges():
    pieces = "\n".join(f"p{n} = s32[3,{50 * n + 1}] parameter({n})" for n in range(12))
    names = listed(f"p{n}" for n in range(12))
    check_on_gpu(entry(f"{pieces}\nROOT r = s32[3,3312] concatenate({names}), dimensions={{1}}"))


@pytest.mark.parametrize(("dtype", "rows", "columns"), [("f32", 64, 96), ("f64", 45, 70), ("s8", 17, 33)])
def test_a_transpose_goes_through_shared_memory(dtype, rows, columns):
    text = entry(f"""
      x = {dtype}[3,{rows},{columns}] parameter(0)
      ROOT r = {dtype}[3,{columns},{rows}] transpose(x), dimensions={{0,2,1}}
    """)
    check_on_gpu(text)
    assert "st.shared" in ptx_of(text)


@pytest.mark.parametrize(
    ("dtype", "op", "dims", "axes"),
    [
        ("f32", "add", (70, 1000), (1,)),
        ("f32", "add", (1000, 70), (0,)),
        ("f64", "maximum", (300, 13), (1,)),
        ("s64", "add", (501, 3), (0,)),
        ("s8", "minimum", (5, 33, 40), (0, 2)),
        ("f32", "add", (200_003,), (0,)),
    ],
)
def test_rows_and_columns_are_reduced_with_shuffles(dtype, op, dims, axes):
    kept = [dim for axis, dim in enumerate(dims) if axis not in axes]
    body = f"""
      x = {dtype}[{listed(dims)}] parameter(0)
      z = {dtype}[] parameter(1)
      ROOT r = {dtype}[{listed(kept)}] reduce(x, z), dimensions={{{listed(axes)}}}, to_apply={op}
    """
    check_on_gpu(text := entry(body, combiner(op, dtype)))
    assert "shfl.sync.bfly" in ptx_of(text)


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_gives_the_first_nan_or_the_first_of_equals(axis):
    jnp = pytest.importorskip("jax.numpy")
    x = np.random.default_rng(0).integers(0, 4, (300, 700)).astype(np.float32)
    x[7, [650, 100]] = x[[290, 40], 9] = np.nan
    found = fusel.jit(lambda x: jnp.argmax(x, axis), device="cuda")(x)
    np.testing.assert_array_equal(found, np.argmax(x, axis))


@pytest.mark.parametrize("dims", [(4096, 1024), (100, 777), (3, 50, 10)])
def test_softmax_and_normalisation_are_one_kernel_each(dims):
    jax = pytest.importorskip("jax")
    x = np.random.default_rng(0).standard_normal(dims, np.float32)
    for function in (jax.nn.softmax, jax.nn.standardize):
        module = fusel.jit(function).lower(x)
        assert len(Compilation(module, CudaBackend()).thunks.thunks.thunks) == 1
        if x.size < 100_000:
            check_on_gpu(str(module), x, exact=False)


@pytest.mark.parametrize(
    ("dtype", "dims", "axis", "is_reversed"),
    [
        ("f32", (3, 2500), 1, False),
        ("s64", (2, 1100, 3), 1, True),
        ("f32", (40, 50), 0, True),
        ("s8", (99,), 0, False),
    ],
)
def test_a_prefix_sum_carries_across_threads_warps_and_blocks(dtype, dims, axis, is_reversed):
    length, shape = dims[axis], f"{dtype}[{listed(dims)}]"
    size = "x".join(str(length if n == axis else 1) for n in range(len(dims)))
    padding = f"0_{length - 1}" if is_reversed else f"{length - 1}_0"
    pad = "x".join(padding if n == axis else "0_0" for n in range(len(dims)))
    body = f"""
      x = {shape} parameter(0)
      z = {dtype}[] constant(0)
      ROOT r = {shape} reduce-window(x, z), window={{size={size} pad={pad}}}, to_apply=add
    """
    check_on_gpu(entry(body, combiner("add", dtype)))


def sorting(dims, axis):
    less = """less {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      i = s32[] parameter(2)
      j = s32[] parameter(3)
      ROOT r = pred[] compare(a, b), direction=LT
    }"""
    body = f"""
      x = f32[{listed(dims)}] parameter(0)
      i = s32[{listed(dims)}] iota(), iota_dimension={axis}
      ROOT r = (f32[{listed(dims)}], s32[{listed(dims)}]) sort(x, i), dimensions={{{axis}}}, to_apply=less
    """
    return entry(body, less)


@pytest.mark.parametrize(("dims", "axis"), [((9001,), 0), ((2, 2049, 2), 1), ((40, 7), 1)])
def test_a_sort_is_stable(dims, axis):
    check_on_gpu(sorting(dims, axis))


def test_a_comparator_that_is_no_order_still_gives_a_permutation():
    x = np.random.default_rng(0).choice(np.float32([1, 2, 3, np.nan]), 3000)
    values, positions = fusel.compile(sorting((3000,), 0), device="cuda")(x)
    np.testing.assert_array_equal(np.sort(positions), np.arange(3000))
    np.testing.assert_array_equal(values, x[positions])


@pytest.mark.parametrize(("k", "largest"), [(5, "true"), (1500, "false")])
def test_top_k_prefers_the_lower_index(k, largest):
    x = np.random.default_rng(0).choice(
        np.float32([-1, -0.0, 0, 2, np.nan]), (2, 4500), p=[0.1, 0.4, 0.4, 0.0995, 0.0005]
    )
    body = (
        f"x = f32[2,4500] parameter(0)\nROOT r = (f32[2,{k}], s32[2,{k}]) topk(x), k={k}, largest={largest}"
    )
    check_on_gpu(entry(body), x)


@pytest.mark.parametrize(
    ("dtype", "root", "count", "atomic"),
    [
        ("f32", "add(a, b)", 40, None),
        ("f32", "add(a, b)", 500, "cas"),
        ("f64", "maximum(a, b)", 500, "cas"),
        ("s32", "add(a, b)", 500, "add"),
        ("s8", "copy(b)", 500, "max"),
        ("f32", "subtract(b, a)", 500, None),
    ],
)
def test_updates_that_meet_in_a_scatter_combine_as_if_in_order(dtype, root, count, atomic):
    body = f"""
      x = {dtype}[7,5] parameter(0)
      i = s32[{count},1] parameter(1)
      u = {dtype}[{count},5] parameter(2)
      ROOT r = {dtype}[7,5] scatter(x, i, u), update_window_dims={{1}}, inserted_window_dims={{0}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine
    """
    check_on_gpu(text := entry(body, combiner("combine", dtype, root)))
    assert re.findall(r"atom\S*\.(cas|add|max)\.", ptx_of(text))[:1] == [atomic] * bool(atomic)


@pytest.mark.parametrize(
    ("dtype", "lhs", "rhs", "result", "numbers", "kernels"),
    [
        ("f32", "70,40", "40,50", "70,50", "lhs_contracting_dims={1}, rhs_contracting_dims={0}", 0),
        ("f64", "40,70", "50,40", "70,50", "lhs_contracting_dims={0}, rhs_contracting_dims={1}", 0),
        ("f32", "60,3,20", "50,3,20", "3,60,50",
         "lhs_batch_dims={1}, rhs_batch_dims={1}, lhs_contracting_dims={2}, rhs_contracting_dims={2}", 0),
        ("f32", "9,40,8", "40,50", "9,8,50", "lhs_contracting_dims={1}, rhs_contracting_dims={0}", 1),
    ],
)  # fmt: skip
def test_cublas_reads_operands_in_place_where_it_can(dtype, lhs, rhs, result, numbers, kernels):
    text = entry(f"""
      x = {dtype}[{lhs}] parameter(0)
      y = {dtype}[{rhs}] parameter(1)
      ROOT r = {dtype}[{result}] dot(x, y), {numbers}
    """)
    check_on_gpu(text)
    assert ptx_of(text).count(".entry") == kernels


@pytest.mark.parametrize(
    ("kind", "operand", "result", "length"),
    [
        ("FFT", "c64[3,60]", "c64[3,60]", 60),
        ("IFFT", "c128[26]", "c128[26]", 26),
        ("RFFT", "f32[2,872]", "c64[2,437]", 872),
        ("IRFFT", "c64[2,8]", "f32[2,15]", 15),
    ],
)
def test_an_fft_has_any_length_with_small_factors(kind, operand, result, length):
    body = f"x = {operand} parameter(0)\nROOT r = {result} fft(x), fft_type={kind}, fft_length={{{length}}}"
    check_on_gpu(entry(body), exact=False)


@pytest.mark.parametrize("order", [3, 20])
def test_a_small_cholesky_factorisation_runs_in_one_thread(order):
    a = np.random.default_rng(0).standard_normal((2, order, order), np.float32)
    shape = f"f32[2,{order},{order}]"
    body = f"x = {shape} parameter(0)\nROOT r = {shape} cholesky(x), lower=true"
    check_on_gpu(entry(body), a @ a.mT + order * np.eye(order, dtype=np.float32), exact=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = f32[64,64] parameter(0)\nROOT r = f32[64,64] cholesky(x)", "cholesky r for CUDA: .*spotrf"),
        (
            "x = c64[1031] parameter(0)\nROOT r = c64[1031] fft(x), fft_type=FFT, fft_length={1031}",
            "fft r for CUDA: its length has a prime factor above 1024",
        ),
        ('x = f32[] parameter(0)\nROOT r = f32[] custom-call(x), custom_call_target="fusel_gemm"', "unknown"),
    ],
)
def test_what_a_gpu_cannot_run_is_refused_by_name(body, message):
    with pytest.raises(UnsupportedError, match=message):
        fusel.compile(entry(body), device="cuda")
