import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole
from support.passes import find

from fusel.loops.lower import lower
from fusel.loops.transform import edges


def test_softmax_is_one_kernel():
    compiled = Compiled(jax.nn.softmax, normal(301, 515)).check(exact=False)
    assert (len(compiled.kernels), compiled.arena_bytes) == (1, 0)


def test_the_row_work_of_a_layer_norm_gradient_is_one_kernel():
    def gradient(x, gain, cotangent):
        def layer(x):
            return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain

        y, pullback = jax.vjp(layer, x)
        return y, pullback(cotangent)

    compiled = Compiled(gradient, normal(1000, 384), normal(384), normal(1000, 384, seed=1))
    assert len(compiled.check(exact=False).kernels) == 1


def test_attention_never_stores_its_scores():
    def attention(q, k, v):
        return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 6), v)

    compiled = Compiled(attention, *(normal(6, 700, 32, seed=seed) for seed in range(3))).check(exact=False)
    assert (len(compiled.kernels), compiled.arena_bytes) == (1, 0)


def test_results_that_share_work_come_from_one_loop():
    def step(p, g, m):
        m = 0.5 * m + g
        return p - m, m

    assert len(Compiled(step, whole(1001), whole(1001, seed=1), whole(1001, seed=2)).check().kernels) == 1


def test_a_chain_of_movements_folds_into_one_address():
    def shuffle(x):
        return jnp.pad(x.reshape(6, 35).T[::-1, 1:], 2).ravel()[3::2] * 2

    assert len(Compiled(shuffle, whole(5, 3, 14)).check().kernels) == 1


def test_chained_stencils_are_stored_and_compiled_once():
    def diffuse(u):
        for _ in range(12):
            u = (u + sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))) * 0.25
        return u

    kernels = Compiled(diffuse, normal(40, 50)).check().kernels
    assert len(kernels) == 12
    assert len({thunk.kernel for thunk in kernels[1:-1]}) == 1


def test_an_operand_that_is_padded_away_is_never_computed():
    text = """
      x = f32[3,5] parameter(0)
      square = f32[5,5] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}
      fill = f32[] constant(8)
      ROOT pad = f32[5,5] pad(square, fill), padding=0_0x-5_5
    """
    compiled = Compiled(f"ENTRY main {{{text}}}", whole(3, 5)).check()
    assert not any(thunk.is_matrix_product for thunk in compiled.kernels)


def test_a_long_chain_needs_no_recursion():
    lines = [f"v{n + 1} = s32[9] {'add' if n % 2 else 'xor'}(v{n}, v0)" for n in range(5000)]
    text = "ENTRY main {\nv0 = s32[9] parameter(0)\n" + "\n".join(lines) + "\n}"
    Compiled(text, np.arange(9, dtype=np.int32)).check()


def test_points_in_space_are_stepped_by_component():
    def rotate(points):
        def step(_, p):
            return p + jnp.stack([p[:, 1], -p[:, 0], p[:, 0] * p[:, 1]], 1) * 0.125

        return lax.fori_loop(0, 21, step, points)

    compiled = Compiled(rotate, normal(101, 3)).check()
    assert "f32[101,3]{0,1}" in str(compiled.compilation.optimized)


def stepped(step, *dims):
    """Whether a loop's state has a layout. The second argument does not change."""

    def run(y, c):
        return lax.fori_loop(0, 11, lambda _, y: y * 0.5 + step(y, c), y)

    module = Compiled(run, normal(*dims), normal(*dims, seed=1)).check(exact=False).compilation.optimized
    return any(x.array.layout for loop in find(module, "while") for x in loop.operands[0].operands)


@pytest.mark.parametrize(
    ("step", "dims", "is_planar"),
    [
        (lambda y, c: jnp.concatenate([y[:, 3:] * c[:, :3], -y[:, :3]], 1), (40, 6), True),
        (lambda y, c: jnp.stack([y[:, n - 1] * c[:, n] for n in range(12)], 1), (40, 12), True),
        (lambda y, c: jnp.stack([y[..., 1], c[..., 0]], -1), (70, 70, 2), True),
        (lambda y, c: jnp.tanh(y @ c.mT + y.sum(1, keepdims=True)), (16, 3, 3), True),
        (lambda y, c: c * y[:, :1], (40, 48), False),  # One column of long rows.
        (lambda y, c: jnp.concatenate([y[:, 16:], c[:, :16]], 1), (40, 32), False),
        (lambda y, c: jnp.stack([y[:, 1], c[:, 0]], 1), (4, 2), False),
    ],
)
def test_short_members_are_stored_by_component_however_they_are_taken_apart(step, dims, is_planar):
    assert stepped(step, *dims) == is_planar


def test_alternating_reshapes_and_transposes_do_not_multiply_the_index():
    def scramble(x):
        for _ in range(40):
            x = -x.transpose(2, 0, 1).reshape(x.shape)
        return x

    assert len(Compiled(scramble, whole(6, 10, 14)).check().kernels) > 1


def test_hundreds_of_pieces_are_joined_by_a_few_kernels():
    lines = [f"p{n} = f32[2] parameter({n})" for n in range(330)]
    joined = f"f32[660] concatenate({', '.join(f'p{n}' for n in range(330))}), dimensions={{0}}"
    text = "ENTRY main {\n" + "\n".join(lines) + f"\nROOT all = {joined}\n}}"
    kernels = Compiled(text, *(whole(2, seed=n) for n in range(330))).check().kernels
    assert len({thunk.kernel for thunk in kernels}) <= 3


def test_a_concatenation_of_many_pieces_is_not_stored_for_one_plain_user():
    compiled = Compiled(lambda x: -jnp.concatenate([x * k for k in range(5, 12)]), whole(100)).check()
    assert (len(compiled.kernels), compiled.arena_bytes) == (1, 0)


def test_concatenations_inside_one_another_get_loops_of_their_own():
    compiled = Compiled(lambda x: jnp.pad(x, 2, "reflect"), whole(50, 50, 50)).check()
    assert len(edges(lower(compiled.compilation.optimized.entry.root.called[0]).stage)) == 2


def test_layers_share_their_kernels_though_a_late_pass_builds_a_reducer_for_each():
    def layers(count):
        def run(x, *gates):
            for gate in gates:
                x = jnp.sort(x @ gate, axis=0)
            return x

        return Compiled(run, whole(64, 2), *(whole(2, 2, seed=n) for n in range(count))).check()

    assert len({x.kernel for x in layers(5).kernels}) == len({x.kernel for x in layers(2).kernels})


def test_stages_whose_results_are_only_skipped_are_dropped():
    def function(x):
        least, _ = lax.reduce(
            (x * x.min(1, keepdims=True), x), (9e9, 9e9), lambda p, q: tuple(map(lax.min, p, q)), [1]
        )
        spread = lax.pad(least[:, None] + x, 1.0, [(0, 0, 1), (0, 0, 0)])
        return spread[1::2]

    assert len(Compiled(function, whole(300, 200)).check().kernels) == 1
