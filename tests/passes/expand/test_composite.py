import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiled import whole
from support.expansion import binary, check_close, check_exact, expand, program

import fusel
from fusel.errors import UnsupportedError


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-6), ("f64", 1e-14), ("bf16", 1e-2)])
def test_batch_normalisation_and_its_gradient_agree(dtype, tolerance):
    body = """
      x = T[4,3,5] parameter(0)
      gradient = T[4,3,5] parameter(1)
      scale = T[3] parameter(2)
      mean = T[3] parameter(3)
      variance = T[3] constant({1, 0.5, 3})
      a = T[4,3,5] batch-norm-inference(x, scale, mean, mean, variance), epsilon=0.01, feature_index=1
      b = (T[4,3,5], T[3], T[3]) batch-norm-training(x, scale, mean), epsilon=0.01, feature_index=1
      c = (T[4,3,5], T[3], T[3]) batch-norm-grad(x, scale, mean, variance, gradient), epsilon=0.01,
            feature_index=1
      ROOT all = (T[4,3,5], (T[4,3,5], T[3], T[3]), (T[4,3,5], T[3], T[3])) tuple(a, b, c)"""
    check_close(program(body.replace("T[", f"{dtype}[")), tolerance=tolerance)


@pytest.mark.parametrize("length", [0, 5])
@pytest.mark.parametrize("is_reverse", ["true", "false"])
def test_a_scan_becomes_a_loop(length, is_reverse):
    step = """step {
      x = s32[2] parameter(0)
      carry = s32[2] parameter(1)
      next = s32[2] subtract(x, carry)
      ROOT r = (s32[2], s32[2]) tuple(carry, next)
    }"""
    body = f"""
      x = s32[2,{length}] parameter(0)
      c = s32[2] parameter(1)
      ROOT r = (s32[2,{length}], s32[2]) scan(x, c), dimensions={{1}}, num_carries=1, is_reverse={is_reverse},
            to_apply=step"""
    check_exact(program(body, step))


@pytest.mark.parametrize(
    ("rhs", "result", "numbers"),
    [
        ("[3,2,6,4]", "[2,7,4]", "1} rhs_contracting_dims={2} lhs_ragged_dims={1} rhs_group_dims={0}"),
        ("[2,6,4]", "[3,2,7,4]", "0} rhs_contracting_dims={1} lhs_ragged_dims={2}"),
        ("[2,6,4]", "[2,7,4]", "0} rhs_contracting_dims={1} lhs_ragged_dims={0}"),
    ],
    ids=["free", "contracting", "batch"],
)
def test_a_ragged_dot_multiplies_group_by_group(rhs, result, numbers):
    sizes = np.array([[2, 0, 3], [1, 4, 1]], np.int32)[0 if numbers.endswith("ragged_dims={0}") else ...]
    body = f"""
      sizes = s32{list(sizes.shape)} parameter(0)
      x = bf16[2,7,6] parameter(1)
      y = bf16{rhs} parameter(2)
      ROOT r = f32{result} ragged-dot(x, y, sizes), lhs_batch_dims={{0}}, lhs_contracting_dims={{2}},
            rhs_batch_dims={{{numbers.replace(" ", ", ")}"""
    check_exact(program(body), sizes)


def test_collectives_of_one_device_return_its_own_data():
    body = """
      x = f32[4] parameter(0)
      id = u32[] replica-id()
      a = f32[4] all-reduce(x), replica_groups={{0}}, to_apply=add
      reducing = f32[4] all-reduce-start(a), replica_groups={}, to_apply=add
      b = f32[4] all-reduce-done(reducing)
      gathering = (f32[4], f32[4]) all-gather-start(b), replica_groups={}, dimensions={0}
      c = f32[4] all-gather-done(gathering)
      d = f32[4] collective-permute(c), source_target_pairs={{0,0}}
      e = f32[4] collective-permute(c), source_target_pairs={}
      ROOT all = (u32[], f32[4], f32[4]) tuple(id, d, e)"""
    check_exact(program(body, binary("add", "f32", "f32[] add(a, b)")))


def test_a_collective_that_needs_a_peer_is_refused():
    body = "x = f32[4] parameter(0)\nROOT r = f32[8] all-gather(x), replica_groups={{0,1}}, dimensions={0}"
    with pytest.raises(UnsupportedError, match="all-gather without a peer"):
        expand(program(body))


@pytest.mark.parametrize("sizes", [[7, 0, 30, 2], [0, 0, 0, 40], [9, 9, 9, 9], [25, 25, 25, 25]])
def test_a_ragged_dot_and_its_gradients_keep_to_their_groups(sizes):
    def experts(x, weights, sizes):
        y, pull_back = jax.vjp(lambda x, weights: jax.lax.ragged_dot(x, weights, sizes), x, weights)
        return y, *pull_back(jnp.ones_like(y))

    x, weights = whole(40, 6), whole(4, 6, 5)
    weights[1, 0, 0] = np.inf
    expected = np.zeros((40, 5), np.float32), np.zeros_like(x), np.zeros_like(weights)
    with np.errstate(invalid="ignore"):
        for group, rows in enumerate(np.split(np.arange(40), np.cumsum(sizes))[:4]):
            expected[0][rows] = (x[rows, :, None] * weights[group]).sum(1)
            expected[1][rows], expected[2][group] = weights[group].sum(1), x[rows].sum(0)[:, None]
    function, arguments = fusel.jit(experts), (x, weights, np.array(sizes, np.int32))
    assert "ragged-dot(" in str(function.lower(*arguments))
    for result, wanted in zip(function(*arguments), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
