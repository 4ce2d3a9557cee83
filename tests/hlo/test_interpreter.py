import numpy as np
import pytest

from fusel.errors import UnsupportedError
from fusel.hlo import ops
from fusel.hlo.build.builder import build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.interpreter import evaluate
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape
from fusel.hlo.text.parser import parse_hlo
from fusel.hlo.verifier import verify

pytestmark = pytest.mark.filterwarnings("error")


def run(body, *arguments, callee=""):
    callee = callee and f"f {{\n{callee}\n}}"
    return evaluate(parse_hlo(f"HloModule test\n{callee}\nENTRY main {{\n{body}\n}}"), *arguments)


def binary(dtype, *lines):
    return "\n".join([f"a = {dtype}[] parameter(0)", f"b = {dtype}[] parameter(1)", *lines])


def test_results_share_no_memory():
    x = np.arange(3, dtype=np.int32)
    first, second = run("x = s32[3] parameter(0)\n r = (s32[3], s32[3]) tuple(x, x)", x)
    first += 1
    assert x.tolist() == second.tolist() == [0, 1, 2]


def test_a_long_chain_needs_no_recursion():
    def chain(builder, x):
        for _ in range(5001):
            x = builder.emit(ops.NEGATE, x)
        return x

    module = Module("chain", build_computation("main", [Shape(DType.S32)], chain))
    verify(module)
    assert evaluate(module, 3) == -3


def test_bitcast_follows_the_layouts():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert run("x = s32[2,3]{0,1} parameter(0)\n r = s32[3,2]{1,0} bitcast(x)", x).tolist() == x.T.tolist()
    assert run("x = s32[2,3]{1,0} parameter(0)\n r = s32[3,2]{0,1} bitcast(x)", x).tolist() == x.T.tolist()


def test_a_broadcast_may_permute_its_axes():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    result = run("x = s32[2,3] parameter(0)\n r = s32[3,1,2] broadcast(x), dimensions={2,0}", x)
    assert result[:, 0].tolist() == x.T.tolist()


def test_a_sum_is_rounded_once():
    body = "x = bf16[] constant(1)\n y = bf16[1024] broadcast(x), dimensions={}\n z = bf16[] constant(0)\n"
    body += "r = bf16[] reduce(y, z), dimensions={0}, to_apply=f"
    assert run(body, callee=binary("bf16", "r = bf16[] add(a, b)")) == 1024


def test_a_prefix_sum_over_a_long_window_is_right():
    x = np.arange(100_000, dtype=np.int64)
    body = "x = s64[100000] parameter(0)\n z = s64[] constant(0)\n"
    body += "r = s64[100000] reduce-window(x, z), window={size=100000 pad=99999_0}, to_apply=f"
    assert (run(body, x, callee=binary("s64", "r = s64[] add(a, b)")) == x.cumsum()).all()


def test_a_combiner_that_is_not_elementwise_is_run_on_each_element():
    callee = binary(
        "s32",
        "v = s32[2] broadcast(b), dimensions={}",
        "d = s32[] dot(v, v), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "r = s32[] add(a, d)",
    )
    body = "x = s32[2,2] constant({{1,2},{3,4}})\n z = s32[] constant(1)\n"
    assert run(body + "r = s32[2] reduce(x, z), dimensions={1}, to_apply=f", callee=callee).tolist() == [
        11,
        51,
    ]


@pytest.mark.parametrize("length", [0, 1, 2, 13, 64])
def test_sort_follows_any_comparator_and_is_stable(length):
    callee = binary(
        "s32", "p = s32[] popcnt(a)", "q = s32[] popcnt(b)", "r = pred[] compare(p, q), direction=LT"
    )
    x = np.random.default_rng(0).integers(0, 99, length, np.int32)
    body = f"x = s32[{length}] parameter(0)\n r = s32[{length}] sort(x), dimensions={{0}}, to_apply=f"
    assert run(body, x, callee=callee).tolist() == sorted(x.tolist(), key=int.bit_count)


def test_scatter_applies_repeats_in_order_and_drops_a_window_that_sticks_out():
    body = """
      x = s32[4] constant({0,0,0,0})
      at = u64[4] constant({1,3,0,18446744073709551615})
      new = s32[4,2] constant({{1,2},{3,4},{5,6},{7,8}})
      r = s32[4] scatter(x, at, new), update_window_dims={1}, inserted_window_dims={},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=f"""
    assert run(body, callee=binary("s32")).tolist() == [5, 6, 2, 0]


def test_cholesky_reads_one_triangle_and_gives_nan_for_a_matrix_that_is_not_positive():
    result = run("x = f32[2,2,2] constant({{{4,2},{9,10}},{{1,2},{2,1}}})\n r = f32[2,2,2] cholesky(x)")
    assert result[0].tolist() == [[2, 1], [0, 3]]
    assert np.isnan(result[1]).all()


def test_a_reverse_scan_carries_from_the_end():
    body = "x = s32[3] constant({1,2,3})\n z = s32[] constant(10)\n"
    body += "r = (s32[3], s32[]) scan(x, z), dimensions={0}, num_carries=1, is_reverse=true, to_apply=f"
    seen, total = run(body, callee=binary("s32", "s = s32[] add(a, b)", "r = (s32[], s32[]) tuple(b, s)"))
    assert (seen.tolist(), total) == ([15, 13, 10], 16)


def test_batch_norm_training_normalises_each_feature():
    result, mean, variance = run("""
      x = f32[2,2] constant({{1,3},{0,8}})
      scale = f32[2] constant({1,2})
      r = (f32[2,2], f32[2], f32[2]) batch-norm-training(x, scale, scale), epsilon=0, feature_index=0""")
    assert (result.tolist(), mean.tolist(), variance.tolist()) == ([[0, 2], [0, 4]], [2, 4], [1, 16])


@pytest.mark.parametrize("dtype", ["s4", "u64", "bf16"])
def test_uniform_numbers_stay_below_their_limit(dtype):
    result = run(binary(dtype, f"r = {dtype}[999] rng(a, b), distribution=rng_uniform"), 2, 5).astype(float)
    assert set(np.floor(result)) == {2, 3, 4}


def test_collectives_of_one_device_return_their_operand():
    body = """
      x = s32[2] constant({1,2})
      a = s32[2] all-reduce(x), replica_groups={{0}}, to_apply=f
      b = (s32[2], s32[2]) all-gather-start(a), replica_groups={}, dimensions={0}
      c = s32[2] all-gather-done(b)
      d = (s32[2], s32[2]) collective-permute-start(c), source_target_pairs={{0,0}}
      e = s32[2] collective-permute-done(d)"""
    assert run(body, callee=binary("s32", "r = s32[] add(a, b)")).tolist() == [1, 2]


def test_a_collective_that_needs_a_peer_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="all-gather r needs a peer"):
        run("x = s32[1] constant({1})\n r = s32[2] all-gather(x), replica_groups={{0,1}}, dimensions={0}")
