"""Equal layers share their passes, and keep their own weights, results and names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.compiler.compilation import Compilation
from fusel.hlo import ops
from fusel.hlo.layers import Layer, layer_calls
from fusel.passes.layers import sharing
from fusel.passes.simplify import PREPARE
from fusel.report.recording import Recording

X = whole(8, 48)
CONTRACTING = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def weights(count=4, width=48):
    return [(whole(width, 64, seed=n), whole(64, width, seed=n), whole(width)) for n in range(count)]


def block(x, up, down, bias, mask=True):
    hidden = jnp.where(mask, (x - x.max(1, keepdims=True)) @ up, 1) % 5
    return (x + hidden @ down + bias) % 7, hidden


def network(x, layers, step=block):
    for layer in layers:
        x, _ = step(x, *layer)
    return x


def stacks(function, *arguments):
    """How many layers share each computation."""
    module = fusel.parse(jax.jit(function).lower(*arguments).as_text())
    PREPARE(module)
    sharing.share_layers(module)
    return sorted(map(len, layer_calls(module.entry).values()))


def test_layers_share_one_computation_and_each_reads_its_own_arguments():
    assert stacks(network, X, weights()) == [4]
    Compiled(network, X, weights()).check()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 0, 1, 1), (0, 0, 0, 0)], ids=["own", "paired", "tied"])
def test_each_layer_has_its_own_weights_packed_once(order):
    layers = weights()
    compiled = Compiled(fusel.jit(lambda x: network(x, [layers[n] for n in order])).lower(X), X).check()
    assert len(compiled.compilation.split.module.entry.root.operands) == 2 * len(set(order))
    assert sum(each.ndim > 1 for each in compiled.image.interface.constants) == 2 * len(set(order))


def test_the_arguments_of_every_layer_are_taken_for_weights():
    x, layers = whole(8, 4096), weights(3, 4096)
    module = fusel.parse(jax.jit(network).lower(x, layers).as_text())
    module.immutable_parameters = frozenset(range(10))
    assert sorted(Compilation(module, CpuBackend()).unbound().fixed_parameters) == [1, 2, 4, 5, 7, 8]


def test_what_each_layer_returns_is_its_own_and_is_updated_in_place():
    def decode(x, layers, caches, position):
        x, new = (x * x + 1) % 5, []
        for (up, down, bias), cache in zip(layers, caches, strict=True):
            new.append(lax.dynamic_update_slice(cache, x @ up, (position, 0)))
            x = (x + (new[-1][:8] % 3) @ down + bias - x.sum(1, keepdims=True)) % 7
        return x, new

    arguments = X, weights(), [whole(200, 64, seed=n) for n in range(4)], np.int32(3)
    assert stacks(decode, *arguments) == [4]
    compiled = Compiled(jax.jit(decode, donate_argnums=2).lower(*arguments).as_text(), *arguments).check()
    assert len(compiled.image.interface.aliases) == 4


def test_what_all_layers_compute_alike_is_computed_once():
    def function(x, layers, angles):
        return network(x, layers, lambda x, *layer: block(x, *layer, jnp.sin(angles) > 0))

    arguments = X, weights(), whole(64)
    assert stacks(function, *arguments) == [4]
    entry = Compiled(function, *arguments).check().compilation.optimized.entry
    assert len(entry.parameters[-1].users) == 1


def attention(x, layers, bias):
    for query, key in layers:
        wide = x.astype(jnp.float32)
        y = (wide * lax.rsqrt((wide * wide).mean(1, keepdims=True))).astype(x.dtype)
        scores = jnp.einsum("qhd,khd->hqk", *((y @ w).reshape(-1, 4, 8) for w in (query, key)))
        x += jnp.einsum("hqk,kd->qd", jax.nn.softmax(scores + bias.astype(x.dtype)), y)
    return x


def compilation(function, *arguments):
    return Compilation(fusel.jit(function).lower(*arguments), CpuBackend())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_bias_that_all_layers_use_is_not_stored_for_them(dtype):
    def function(x, layers, slopes):
        places = jnp.arange(len(x), dtype=jnp.float32)
        return attention(x, layers, slopes[:, None, None] * (places - places[:, None]))

    layers = [[jax.ShapeDtypeStruct((32, 32), dtype)] * 2] * 4
    arguments = jax.ShapeDtypeStruct((16384, 32), dtype), layers, whole(4)
    assert stacks(function, *arguments) in ([3], [4])
    assert compilation(function, *arguments).thunks.interface.arena_bytes < 16384**2


def packed(function, *arguments):
    results = compilation(function, *arguments).split.module.entry.root.shape.leaves
    return [shape.dtype.text for shape in results]


def test_tied_weights_are_packed_once_and_stay_narrow():
    (up, down, bias), scale = weights(1)[0], whole(64)

    def tied(make):
        return lambda x: network(x, [(make(), down, bias)] * 4)

    assert sorted(packed(tied(lambda: jnp.asarray(up.astype(np.int8)) * scale), X)) == ["f32", "s8"]
    assert packed(tied(lambda: jnp.dot(up, whole(64, 64))), X) == ["f32", "f32"]


def test_a_layer_whose_weights_are_arguments_leaves_the_others_packed():
    *fixed, (up, down, bias) = weights(5)
    fixed = [(up, down, bias) for up, down, _ in fixed]
    assert len(packed(lambda x, up, down: network(x, [*fixed, (up, down, bias)]), X, up, down)) == 8


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_convolution_that_falls_back_does_so_with_its_own_filters(order, monkeypatch):
    shared = []
    monkeypatch.setattr(sharing, "Layer", lambda labels: shared.append(labels) or Layer(labels))

    def residual(x):
        for kernel in kernels:
            y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=(order, "HWIO", order))
            x = x + jax.nn.gelu(y - x) * jnp.tanh(jax.nn.gelu(y))
        return x

    kernels = [normal(3, 3, 64, 64, seed=n) / 24 for n in range(4)]
    image = normal(1, 32, 32, 64).transpose(["NHWC".index(axis) for axis in order]).copy()
    compiled = Compiled(fusel.jit(residual).lower(image), image).check(exact=False)
    assert len(shared) >= 3
    entry = compiled.compilation.optimized.entry
    assert sum(x.op is ops.CONDITIONAL for x in entry.instructions) == 4
    assert len({callee for x in entry.instructions if x.op is ops.CONDITIONAL for callee in x.called}) == 8


def test_layers_on_weights_alone_run_once_when_the_program_is_loaded():
    layers, prompt = weights(width=256), whole(8, 256)
    compiled = Compiled(fusel.jit(lambda x: x + network(jnp.asarray(prompt), layers)).lower(prompt), prompt)
    assert len(compiled.check().kernels) == 1


def test_layers_whose_results_have_different_layouts_are_told_apart():
    lines = ["x0 = f32[8,8] parameter(0)"]
    for n in range(1, 5):
        lines += [f"w{n} = f32[8,8] parameter({n})", f"t{n}.0 = f32[8,8] dot(x{n - 1}, w{n}), {CONTRACTING}"]
        lines += [f"t{n}.{k} = f32[8,8] negate(t{n}.{k - 1})" for k in range(1, 20)]
        lines += [f"x{n} = f32[8,8]{'{0,1}' * (n == 4)} maximum(t{n}.19, x{n - 1})"]
    Compiled(
        "\n".join([*lines, "ROOT y = f32[64] bitcast(x4)"]), *(whole(8, 8, seed=n) for n in range(5))
    ).check()


def scaled(x, layers):
    for number, layer in enumerate(layers):
        x, _ = block(x * (number + 2), *layer)
    return x


def with_all_hidden(x, layers):
    total = 0
    for layer in layers:
        x, hidden = block(x, *layer)
        total += hidden
    return x, total


@pytest.mark.parametrize(
    "function", [scaled, with_all_hidden, jax.grad(lambda *given: network(*given).sum(), 1)]
)
def test_layers_that_differ_or_feed_other_work_are_left_alone(function):
    assert stacks(function, X, weights()) == []


def test_a_report_names_each_layers_own_lines():
    def scoped(x, layers):
        for number, layer in enumerate(layers):
            with jax.named_scope(f"layer{number}"):
                x, _ = block(x, *layer)
        return x

    arguments = whole(512, 48), weights()
    recording = Recording(fusel.parse(jax.jit(scoped).lower(*arguments).as_text(debug_info=True)))
    assert next(each for each in recording.passes if each.name == "share_layers").has_changed
    kernels = [x for x in recording.optimized.entry.instructions if x.op is ops.FUSION]
    assert len({x.name for x in kernels}) == len(kernels)
    assert all(recording.reasons[x] for x in kernels)
    products = {y for x in kernels for y in recording.members(x.name) if y.op is ops.DOT}
    assert sorted(y.metadata.op_name.split("/")[1] for y in products) == [f"layer{n // 2}" for n in range(8)]
