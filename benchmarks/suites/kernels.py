"""Kernels: short programs in four families, each bound by one thing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from suites.arrays import integers, normal, raw_key, weights
from suites.registry import Suite

SUITE = Suite("kernels", "Kernels", shows_floor=True)


def normalize(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def rk4_step(field, y, dt):
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    k4 = field(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


# Loops: long sequences of small steps.


@SUITE.workload("loops")
def ode_rk4():
    def run(y0, mu):
        def field(y):
            return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0], y[0] - y[2]])

        return lax.scan(lambda y, _: (rk4_step(field, y, 5e-4), y), y0, length=20_000)

    return run, (np.float32([1, 0, 0]), np.float32(1.5))


@SUITE.workload("loops")
def neural_ode_grad():
    def loss(params, y0):
        def field(y):
            return jnp.tanh(y @ params[0]) @ params[1] - y

        _, path = lax.scan(lambda y, _: (rk4_step(field, y, 1e-2), y), y0, length=500)
        return jnp.mean(path**2)

    return jax.value_and_grad(loss), ((weights(8, 32), weights(32, 8)), normal(8))


@SUITE.workload("loops")
def kalman_filter():
    def run(a, h, observations):
        def step(state, z):
            x, p = state
            x, p = a @ x, a @ p @ a.T + 0.1 * jnp.eye(6)
            gain = jnp.linalg.solve(h @ p @ h.T + jnp.eye(3), h @ p).T
            x = x + gain @ (z - h @ x)
            return (x, p - gain @ h @ p), x

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), observations)[1]

    return run, (0.5 * weights(6, 6), normal(3, 6), normal(3000, 3))


@SUITE.workload("loops")
def hmm_forward():
    def run(transition, emission, symbols):
        def step(alpha, symbol):
            alpha = jax.nn.logsumexp(alpha[:, None] + transition, 0) + emission[symbol]
            return alpha - alpha.max(), alpha.max()

        return lax.scan(step, jnp.zeros(16), symbols)[1]

    return run, (normal(16, 16), normal(50, 16), integers(50, 5000))


@SUITE.workload("loops")
def lstm_sequence():
    def run(w, u, xs):
        def step(state, x):
            h, c = state
            i, f, g, o = jnp.split(x @ w + h @ u, 4)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return lax.scan(step, (jnp.zeros(64), jnp.zeros(64)), xs)[1]

    return run, (weights(32, 256), weights(64, 256), normal(2000, 32))


@SUITE.workload("loops")
def langevin_sampler():
    def run(features, labels, key):
        def energy(w):
            logits = features @ w
            return jnp.sum(jax.nn.softplus(logits) - labels * logits) + w @ w / 2

        def step(w, key):
            w = w - 1e-3 * jax.grad(energy)(w) + 0.045 * jax.random.normal(key, w.shape)
            return w, w

        return lax.scan(step, jnp.zeros(10), jax.random.split(key, 2000))[1]

    return run, (normal(200, 10), integers(2, 200).astype(np.float32), raw_key(7))


@SUITE.workload("loops")
def edit_distance():
    def run(a, b):
        def next_row(row, letter):
            def cell(left, cells):
                up, diagonal, other = cells
                best = jnp.minimum(jnp.minimum(left, up) + 1, diagonal + (letter != other))
                return best, best

            _, rest = lax.scan(cell, row[0] + 1, (row[1:], row[:-1], b))
            return jnp.concatenate([row[:1] + 1, rest]), None

        return lax.scan(next_row, jnp.arange(b.size + 1), a)[0][-1]

    return run, (integers(4, 600), integers(4, 700))


@SUITE.workload("loops")
def q_learning():
    def run(table, successor, reward, actions):
        def step(carry, action):
            table, state = carry
            after = successor[state, action]
            target = lax.switch(
                after % 3,
                [
                    lambda: reward[state],
                    lambda: reward[state] + 0.9 * table[after].max(),
                    lambda: 0.5 * table[after].mean(),
                ],
            )
            return (table.at[state, action].add(0.1 * (target - table[state, action])), after), None

        return lax.scan(step, (table, 0), actions)[0][0]

    return run, (normal(4096, 8), integers(4096, 4096, 8), normal(4096), integers(8, 20_000))


# Fusion: bound by memory or by elementary functions.


@SUITE.workload("fusion")
def bias_gelu():
    return lambda x, b: jax.nn.gelu(x + b), (normal(2048, 2048), normal(2048))


@SUITE.workload("fusion")
def layer_norm_grad():
    def run(x, gain, cotangent):
        y, pullback = jax.vjp(lambda x, gain: normalize(x) * gain, x, gain)
        return y, pullback(cotangent)

    return run, (normal(4096, 768), normal(768), normal(4096, 768, seed=1))


@SUITE.workload("fusion")
def softmax():
    return jax.nn.softmax, (normal(4096, 1024),)


@SUITE.workload("fusion")
def adam_update():
    def run(p, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v

    n = 2_000_000
    return run, (normal(n), normal(n, seed=1), normal(n, seed=2), normal(n, seed=3) ** 2)


@SUITE.workload("fusion")
def black_scholes():
    def run(spot, strike, years):
        spread = 0.3 * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.065 * years) / spread
        cdf = jax.scipy.stats.norm.cdf
        return spot * cdf(d1) - strike * jnp.exp(-0.02 * years) * cdf(d1 - spread)

    return run, tuple(np.exp(normal(1_000_000, scale=0.3, seed=s)) for s in range(3))


@SUITE.workload("fusion")
def heat_stencil():
    def step(_, u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(0.2 * (around + u[1:-1, 1:-1]))

    return lambda u: lax.fori_loop(0, 50, step, u), (normal(512, 512),)


@SUITE.workload("fusion")
def nbody_forces():
    def run(position, mass):
        delta = position[None] - position[:, None]
        inverse = lax.rsqrt((delta**2).sum(-1) + 0.01)
        return (delta * (mass * inverse**3)[..., None]).sum(1)

    return run, (normal(1500, 3), normal(1500) ** 2)


@SUITE.workload("fusion")
def random_normal():
    return lambda key: jax.random.normal(key, (1_000_000,)), (raw_key(3),)


# Dense: bound by multiply-adds.


@SUITE.workload("dense")
def matmul():
    return jnp.matmul, (normal(1024, 1024), weights(1024, 1024, seed=1))


@SUITE.workload("dense")
def small_batched_matmul():
    return jnp.matmul, (normal(20_000, 6, 6), normal(20_000, 6, 6, seed=1))


@SUITE.workload("dense")
def mlp_train_step():
    def loss(params, x, labels):
        for w in params[:-1]:
            x = jnp.tanh(x @ w)
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ params[-1]), labels, 1).mean()

    def run(params, x, labels):
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        return value, [w - 0.1 * g for w, g in zip(params, grads, strict=True)]

    params = [weights(784, 512), weights(512, 512), weights(512, 10)]
    return run, (params, normal(128, 784), integers(10, 128, 1))


def causal_attention(q, k, v):
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    visible = jnp.tril(jnp.ones(scores.shape[1:], bool))
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(visible, scores, -1e9)), v)


@SUITE.workload("dense")
def attention():
    return causal_attention, tuple(normal(1024, 8, 64, seed=s) for s in range(3))


def transformer_layers(count, width):
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [[weights(*shape, seed=layer) for shape in shapes] for layer in range(count)]


@SUITE.workload("dense")
def transformer_train_step():
    def loss(layers, x):
        for qkv, out, up, down in layers:
            q, k, v = (normalize(x) @ qkv).reshape(len(x), 3, 4, -1).swapaxes(0, 1)
            x = x + causal_attention(q, k, v).reshape(x.shape) @ out
            x = x + jax.nn.gelu(normalize(x) @ up) @ down
        return jnp.mean(x**2)

    return jax.value_and_grad(loss), (transformer_layers(4, 256), normal(128, 256))


@SUITE.workload("dense")
def transformer_decode():
    def run(layers, cache, x, position):
        for index, (qkv, out, up, down) in enumerate(layers):
            q, k, v = (normalize(x) @ qkv).reshape(3, 6, 64)
            cache = cache.at[index, :, position].set(jnp.stack([k, v]))
            scores = jnp.einsum("hd,khd->hk", q, cache[index, 0]) / 8
            scores = jnp.where(jnp.arange(256) <= position, scores, -1e9)
            x = x + jnp.einsum("hk,khd->hd", jax.nn.softmax(scores), cache[index, 1]).ravel() @ out
            x = x + jax.nn.gelu(normalize(x) @ up) @ down
        return x, cache

    return run, (transformer_layers(6, 384), normal(6, 2, 256, 6, 64), normal(384), np.int32(100))


def convolve(x, kernel, stride=1):
    layout = ("NHWC", "HWIO", "NHWC")
    groups = x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


@SUITE.workload("dense")
def convnet_inference():
    def run(blocks, x):
        for full, depthwise, pointwise in blocks:
            y = jax.nn.relu(convolve(jax.nn.relu(convolve(x, full)), depthwise))
            x = x + convolve(y, pointwise)
        return x.mean((1, 2))

    shapes = [(3, 3, 64, 64), (3, 3, 1, 64), (1, 1, 64, 64)]
    return run, ([[weights(*s, seed=b) for s in shapes] for b in range(4)], normal(2, 56, 56, 64))


@SUITE.workload("dense")
def convnet_train_step():
    def loss(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(convolve(x, kernel))
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        return jnp.mean(x**2)

    kernels = [weights(3, 3, 3, 32), weights(3, 3, 32, 64), weights(3, 3, 64, 64)]
    return jax.value_and_grad(loss), (kernels, normal(32, 32, 32, 3))


# Movement: sorting, indexing and reordering.


@SUITE.workload("movement")
def argsort():
    return jnp.argsort, (normal(300_000),)


@SUITE.workload("movement")
def top_k():
    return lambda x: lax.top_k(x, 40), (normal(64, 50_000),)


@SUITE.workload("movement")
def cumulative_sum():
    return lambda x: jnp.cumsum(x, 1), (normal(256, 8192),)


@SUITE.workload("movement")
def embedding_bag():
    return lambda table, ids: table[ids].sum(1), (normal(50_000, 64), integers(50_000, 2048, 32))


@SUITE.workload("movement")
def message_passing():
    def run(nodes, senders, receivers, strength):
        return jax.ops.segment_sum(nodes[senders] * strength[:, None], receivers, len(nodes))

    edges = [integers(10_000, 200_000, seed=s) for s in range(2)]
    return run, (normal(10_000, 32), *edges, normal(200_000))


@SUITE.workload("movement")
def transpose():
    return lambda x: x.transpose(0, 3, 1, 2), (normal(16, 56, 56, 96),)


@SUITE.workload("movement")
def max_pool_grad():
    def loss(x):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return jnp.sum(pooled**2)

    return jax.grad(loss), (normal(8, 64, 64, 32),)


@SUITE.workload("movement")
def spectrogram():
    def run(signal):
        frames = signal[jnp.arange(2000)[:, None] * 128 + jnp.arange(512)]
        return jnp.abs(jnp.fft.rfft(frames * jnp.hanning(512))) ** 2

    return run, (normal(2000 * 128 + 512),)
