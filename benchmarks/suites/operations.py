"""Single operations and short idioms, to find where fusel is slower than XLA.

Sizes are drawn near the written ones from `OPERATIONS_SEED` (0 by default), so no shape can be tuned for.
"""

import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, signal, special

from suites.registry import Suite

SUITE = Suite("operations", "Single operations")
F32, F64, BF16, F16, C64, C128 = np.float32, np.float64, jnp.bfloat16, np.float16, np.complex64, np.complex128


class Draw:
    """The sizes and arrays of one case."""

    def __init__(self, name):
        seed = int(os.environ.get("OPERATIONS_SEED", "0"))
        self.rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        self.sizes = {}

    def size(self, n):
        """Sizes from 20 on move by up to a fifth, and equal sizes stay equal. A negative size is exact."""
        if n < 20:
            return abs(n)
        return self.sizes.setdefault(n, int(n * self.rng.uniform(0.8, 1.2)))

    def __call__(self, *shape, dtype=F32):
        shape = [self.size(n) for n in shape]
        if np.dtype(dtype).kind in "iub":
            return self.rng.integers(0 if np.dtype(dtype).kind != "i" else -100, 100, shape).astype(dtype)
        x = self.rng.standard_normal(shape)
        return (x + 1j * self.rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)

    def index(self, below, *shape):
        return self.rng.integers(0, self.size(below), [self.size(n) for n in shape], np.int32)

    def positive(self, *shape, dtype=F32):
        return np.abs(self(*shape, dtype=dtype)) + dtype(0.1)

    def definite(self, *shape, dtype=F32):
        a = self(*shape, shape[-1], dtype=dtype)
        return (a @ a.conj().swapaxes(-1, -2) / a.shape[-1] + np.eye(a.shape[-1])).astype(dtype)


def case(family, name, function, arguments, tolerance=None):
    """`arguments` takes a `Draw`. A name that ends in a 64-bit type runs in 64-bit mode."""

    @SUITE.workload(family, name, x64=name.endswith(("f64", "s64", "c128")), tolerance=tolerance)
    def build():
        drawn = arguments(Draw(name))
        return function, drawn if isinstance(drawn, tuple) else (drawn,)


# Products.


def product(name, spec, a, b, dtype=F32, result=None):
    def contract(x, y):
        return jnp.einsum(spec, x, y, preferred_element_type=result)

    case("product", name, contract, lambda draw: (draw(*a, dtype=dtype), draw(*b, dtype=dtype)))


for label, dtype in {"f32": F32, "f64": F64, "bf16": BF16, "f16": F16, "c64": C64, "c128": C128}.items():
    product(f"square_{label}", "ik,kj->ij", (500, 500), (500, 500), dtype)
product("square_s8", "ik,kj->ij", (500, 500), (500, 500), np.int8, np.int32)
product("square_bf16_wide", "ik,kj->ij", (500, 500), (500, 500), BF16, F32)
product("large", "ik,kj->ij", (1500, 1500), (1500, 1500))
product("power_of_two", "ik,jk->ij", (-512, -2048), (-1024, -2048))
product("left_transposed", "ki,kj->ij", (2000, 300), (2000, 400))
product("tall", "ik,kj->ij", (50_000, 24), (24, 30))
product("deep", "ki,kj->ij", (100_000, 12), (100_000, 10))
product("few_rows", "ik,kj->ij", (4, 2000), (2000, 3000))
product("few_rows_transposed", "ik,jk->ij", (8, 2000), (3000, 2000))
product("vector", "ik,k->i", (3000, 2000), (2000,))
product("vector_bf16", "k,kj->j", (2000,), (2000, 3000), BF16)
product("batched_mid", "bik,bkj->bij", (300, 32, 32), (300, 32, 32))
product("batch_last", "ikb,kjb->ijb", (6, 6, 20_000), (6, 6, 20_000))
product("tensor_network_f64", "abcd,cedf->abef", (24, 25, 26, 27), (26, 22, 27, 23), F64)
product("qubit_gate_c64", "abcd,xcydz->xaybz", (2, 2, 2, 2), (-64, 2, -64, 2, -32), C64)
product("short_batch_last", "nxc,mxc->nmx", (60, 256, 3), (120, 256, 3))
product("few_rows_s8", "ik,kj->ij", (8, 768), (768, 3072), np.int8, np.int32)
case(
    "product",
    "experts",
    lambda x, w: lax.ragged_dot(x, w, jnp.full(8, len(x) // 8)),
    lambda draw: (draw(256, 512), draw(8, 512, 1024)),
)
case(
    "product",
    "causal_attention",
    lambda *x: jax.nn.dot_product_attention(*x, is_causal=True),
    lambda draw: tuple(draw(1, 1024, 4, -64) for _ in "qkv"),
)
case(
    "product",
    "weights_s8",
    lambda x, w, s: x @ (w.astype(F32) * s),
    lambda draw: (draw(2, 2000), draw(2000, 3000, dtype=np.int8), draw(3000)),
)
case(
    "product",
    "distances",
    lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(1),
    lambda draw: (draw(5000, 64), draw(100, 64)),
)


# Convolutions.


def convolution(name, x, w, form=("NHWC", "HWIO", "NHWC"), stride=1, dtype=F32, backward=False, **options):
    strides = (stride,) * (len(x) - 2)

    def forward(x, w):
        return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=form, **options)

    gradient = jax.grad(lambda x, w: (forward(x, w) ** 2).sum(), (0, 1))
    case(
        "convolution",
        name,
        gradient if backward else forward,
        lambda draw: (draw(*x, dtype=dtype), draw(*w, dtype=dtype)),
    )


CHANNELS_FIRST = ("NCHW", "OIHW", "NCHW")
convolution("three_by_three", (1, 56, 56, -64), (3, 3, -64, -64))
convolution("three_by_three_bf16", (1, 56, 56, -64), (3, 3, -64, -64), dtype=BF16)
convolution("many_channels", (1, 7, 7, -512), (3, 3, -512, -512))
convolution("channels_first", (1, -64, 56, 56), (-64, -64, 3, 3), CHANNELS_FIRST)
convolution("channels_first_deep", (2, -256, 14, 14), (-256, -256, 3, 3), CHANNELS_FIRST)
convolution("stem", (1, 224, 224, 3), (7, 7, 3, -64), stride=2)
convolution("pointwise", (4, 28, 28, -128), (1, 1, -128, -512))
convolution("grouped", (2, 28, 28, -128), (3, 3, 4, -128), feature_group_count=32)
convolution("depthwise_seven", (2, 56, 56, -96), (7, 7, 1, -96), feature_group_count=96)
convolution("volume", (1, 24, 24, 24, 16), (3, 3, 3, 16, 16), ("NDHWC", "DHWIO", "NDHWC"))
convolution("audio", (2, 3000, -80), (3, -80, -128), ("NWC", "WIO", "NWC"))
convolution("backward", (8, 28, 28, -64), (3, 3, -64, -64), backward=True)
convolution("backward_strided_first", (8, -32, 32, 32), (-64, -32, 3, 3), CHANNELS_FIRST, 2, backward=True)
convolution("backward_patches", (2, -128, -128, 3), (8, 8, 3, 96), stride=8, backward=True)
convolution(
    "three_by_three_s8", (1, 28, 28, -128), (3, 3, -128, -128), dtype=np.int8, preferred_element_type=np.int32
)
case(
    "convolution",
    "upsample_audio",
    lambda x, w: lax.conv_transpose(x, w, (32,), "SAME"),
    lambda draw: (draw(1, 200, 64), draw(-64, 64, 32)),
)
case(
    "convolution",
    "long_filter",
    lambda x, w: jnp.convolve(x, w, "same"),
    lambda draw: (draw(100_000), draw(300)),
)
case(
    "convolution",
    "image_filter",
    lambda x, w: signal.convolve2d(x, w, "same"),
    lambda draw: (draw(500, 500), draw(11, 11)),
)
case(
    "convolution",
    "resize",
    lambda x: jax.image.resize(x, (4, 224, 224, 3), "bilinear"),
    lambda draw: draw(4, 300, 400, 3),
)

# Elementwise functions.

for name, function in {
    "sin": jnp.sin,
    "power": lambda x: x ** (x / 3),
    "erfinv": lambda x: special.erfinv(x / 9),
    "gammaln": special.gammaln,
    "digamma": special.digamma,
    "atan2": lambda x: jnp.arctan2(x, 1 - x),
    "softplus": jax.nn.softplus,
}.items():
    case("elementwise", name, function, lambda draw: draw.positive(500_000))
    case("elementwise", f"{name}_f64", function, lambda draw: draw.positive(300_000, dtype=F64))
case(
    "elementwise",
    "incomplete_gamma",
    special.gammainc,
    lambda draw: (draw.positive(20_000), draw.positive(20_000)),
)
case(
    "elementwise",
    "complex_exp_c128",
    lambda z: jnp.exp(z) * z / (z + 9),
    lambda draw: draw(200_000, dtype=C128),
)
case("elementwise", "chain_bf16", lambda x: jax.nn.silu(x) * x + 1, lambda draw: draw(1_000_000, dtype=BF16))
case("elementwise", "chain_f16", lambda x: jax.nn.silu(x) * x + 1, lambda draw: draw(1_000_000, dtype=F16))
case(
    "elementwise",
    "polynomial",
    lambda x: jnp.polyval(1 / np.arange(1, 17, dtype=F32), x / 9),
    lambda draw: draw(200_000),
)
case(
    "elementwise",
    "divide_integers",
    lambda x, y: x // (y | 1) + x % 7,
    lambda draw: (draw(500_000, dtype=np.int32),) * 2,
)
case("elementwise", "divide_s64", lambda x: x // 7 + x % 13, lambda draw: draw(500_000, dtype=np.int64))
case(
    "elementwise",
    "image_bytes",
    lambda x: (x.astype(F32) / 256 - 0.5).transpose(0, 3, 1, 2),
    lambda draw: draw(8, 224, 224, 3, dtype=np.uint8),
)
case(
    "elementwise",
    "cross_products",
    lambda x, y: jnp.cross(x, y) / jnp.linalg.norm(x, axis=1, keepdims=True),
    lambda draw: (draw(200_000, 3), draw(200_000, 3)),
)

# Reductions and scans.

case("reduction", "everything", jnp.sum, lambda draw: draw.positive(5_000_000))
case("reduction", "columns", lambda x: x.sum(0), lambda draw: draw(3000, 1500))
case("reduction", "short_rows", lambda x: x.max(1), lambda draw: draw(500_000, 5))
case("reduction", "narrow_columns", lambda x: x.sum(0), lambda draw: draw.positive(500_000, 3))
case("reduction", "middle", lambda x: x.var(1), lambda draw: draw(100, 200, 100))
case("reduction", "argmax_columns", lambda x: x.argmax(0), lambda draw: draw(2000, 1000))
case("reduction", "any_bool", lambda x: (x > 3).any(1), lambda draw: draw(3000, 1000))
case(
    "reduction",
    "rms_norm_bf16",
    lambda x: x * lax.rsqrt((x.astype(F32) ** 2).mean(1, keepdims=True)).astype(BF16),
    lambda draw: draw(1000, 1024, dtype=BF16),
)
case(
    "reduction",
    "cross_entropy",
    jax.grad(lambda x, y: -jnp.take_along_axis(jax.nn.log_softmax(x), y, 1).sum()),
    lambda draw: (draw(64, 50_000), draw.index(50_000, 64, 1)),
)
case(
    "reduction",
    "all_pairs_c64",
    lambda a, b: ((a[:, None] - b - 20) ** -2).sum(0),
    lambda draw: (draw(8000, dtype=C64), draw(256, dtype=C64)),
)
case(
    "reduction",
    "average_pool",
    lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME"),
    lambda draw: draw(4, 56, 56, 64),
)
case(
    "reduction",
    "moving_maximum",
    lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (101,), (1,), "VALID"),
    lambda draw: draw(200_000),
)
case("reduction", "cumsum_columns", lambda x: x.cumsum(0), lambda draw: draw(2000, 500))
case("reduction", "cumlogsumexp", lambda x: lax.cumlogsumexp(x, 1), lambda draw: draw(100, 2000))
case(
    "reduction",
    "linear_recurrence",
    lambda a, b: lax.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (jnp.tanh(a), b))[1],
    lambda draw: (draw(4000, 64), draw(4000, 64)),
)

# Indexing, sorting and reordering.

case(
    "movement",
    "gather_scalars",
    lambda x, i: x[i],
    lambda draw: (draw(1_000_000), draw.index(1_000_000, 500_000)),
)
case(
    "movement", "gather_columns", lambda x, i: x[:, i], lambda draw: (draw(500, 4000), draw.index(4000, 2000))
)
case(
    "movement",
    "scatter_rows",
    lambda x, i: jnp.zeros((5000, x.shape[1])).at[i].add(x),
    lambda draw: (draw(20_000, 64), draw.index(4000, 20_000)),
)
case(
    "movement",
    "scatter_points",
    lambda i, j, w: jnp.zeros((600, 600)).at[i, j].add(w),
    lambda draw: (draw.index(500, 300_000), draw.index(500, 300_000), draw(300_000)),
)
case(
    "movement",
    "scatter_batched",
    jax.vmap(lambda i, w: jnp.zeros(120).at[i].max(w)),
    lambda draw: (draw.index(100, 500, 700), draw(500, 700)),
)
case("movement", "histogram", lambda x: jnp.histogram(x, 128, (-4, 4))[0], lambda draw: draw(500_000))
case(
    "movement",
    "scatter_computed",
    lambda x: jnp.zeros(64).at[(x * 8 + 32).astype(int)].add(jnp.exp(jnp.sin(x))),
    lambda draw: draw(500_000),
)
case(
    "movement",
    "sparse_product_f64",
    lambda v, r, c, x: jnp.zeros_like(x).at[r].add(v * x[c]),
    lambda draw: (
        draw(200_000, dtype=F64),
        np.sort(draw.index(30_000, 200_000)),
        draw.index(30_000, 200_000),
        draw(30_000, dtype=F64),
    ),
)
case(
    "movement",
    "searchsorted",
    lambda x, y: jnp.searchsorted(jnp.abs(x).cumsum().round(), y * 9000 // 1 + 0.5),
    lambda draw: (draw(30_000).round(), draw.positive(100_000)),
)
case(
    "movement",
    "interpolate",
    lambda x, y: jnp.interp(x, jnp.arange(len(y)) / 256 - 2, y),
    lambda draw: (draw(200_000), draw(1000)),
)
case("movement", "sort_long_f64", jnp.sort, lambda draw: draw(300_000, dtype=F64))
case("movement", "sort_short_rows", lambda x: jnp.sort(x, 1), lambda draw: draw(30_000, 9))
case("movement", "sort_columns", lambda x: jnp.argsort(x, 0), lambda draw: draw(300, 500))
case(
    "movement",
    "quantiles",
    lambda x: jnp.quantile(x, jnp.array([0.25, 0.5]), 1),
    lambda draw: draw(200, 1000),
)
case(
    "movement",
    "lexsort",
    lambda a, b: jnp.lexsort((a, b)),
    lambda draw: (draw(100_000), draw(100_000, dtype=np.int32)),
)
case(
    "movement",
    "unique",
    lambda i: jnp.unique(i, size=1000, return_counts=True),
    lambda draw: draw.index(800, 200_000),
)
case("movement", "nonzero", lambda x: jnp.nonzero(x > 1, size=100_000), lambda draw: draw(700, 700))
case("movement", "permute_five", lambda x: x.transpose(3, 0, 4, 2, 1), lambda draw: draw(12, 20, 14, 22, 18))
case(
    "movement",
    "interleave",
    lambda x, y: jnp.stack([x, y, x], -1),
    lambda draw: (draw(700, 900), draw(700, 900)),
)
case("movement", "reflect_pad", lambda x: jnp.pad(x, 3, "reflect"), lambda draw: draw(100, 110, 120))
case(
    "movement",
    "patches",
    lambda x: lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME"),
    lambda draw: draw(4, 16, 56, 56),
)

# Fourier transforms.

case("fourier", "power_of_two_c64", jnp.fft.fft, lambda draw: draw(-(2**18), dtype=C64))
case("fourier", "prime_c64", jnp.fft.fft, lambda draw: draw(8, -10_007, dtype=C64))
case("fourier", "any_length_c128", jnp.fft.fft, lambda draw: draw(100, 1000, dtype=C128))
case(
    "fourier",
    "plane_f64",
    lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2),
    lambda draw: draw(-384, -384, dtype=F64),
)
case(
    "fourier",
    "plane_c128",
    lambda z: jnp.fft.ifft2(jnp.fft.fft2(z) * 1j),
    lambda draw: draw(-256, -256, dtype=C128),
)
case("fourier", "volume_real", jnp.fft.rfftn, lambda draw: draw(-60, -64, -72))
case("fourier", "columns_c64", lambda x: jnp.fft.fft(x, axis=0), lambda draw: draw(-512, 500, dtype=C64))

# Linear algebra.

for label, shape in {"tiny": (5000, 3), "small": (500, 12), "mid": (40, 48), "large": (500,)}.items():
    for name, function in {
        "cholesky": jnp.linalg.cholesky,
        "inverse": jnp.linalg.inv,
        "eigenvalues": jnp.linalg.eigvalsh,
        "singular_values": lambda a: jnp.linalg.svd(a, compute_uv=False),
        "qr": lambda a: jnp.abs(jnp.linalg.qr(a)[1]),
    }.items():
        case(
            "algebra",
            f"{name}_{label}_f64",
            function,
            lambda draw, shape=shape: draw.definite(*shape, dtype=F64),
        )
case(
    "algebra", "exponential_c128", lambda a: linalg.expm(1j * a), lambda draw: draw.definite(100, dtype=C128)
)
case(
    "algebra",
    "log_determinant_gradient",
    jax.grad(lambda a: jnp.linalg.slogdet(a)[1].sum()),
    lambda draw: draw.definite(64, 16),
)
case(
    "algebra",
    "tridiagonal",
    lambda a, b: lax.linalg.tridiagonal_solve(a.at[:, 0].set(0), a * a + 9, a.at[:, -1].set(0), b),
    lambda draw: (draw(200, 500), draw(200, 500, 1)),
)

# Random numbers.

KEY = np.uint32([1, 2])
case(
    "random", "gamma", lambda k: jax.random.gamma(k, 2.5, (20_000,)).mean(), lambda draw: KEY, tolerance=1e-3
)
case(
    "random",
    "poisson",
    lambda k: jax.random.poisson(k, 20.0, (50_000,)).mean(),
    lambda draw: KEY,
    tolerance=1e-3,
)
case("random", "categorical", lambda k, x: jax.random.categorical(k, x), lambda draw: (KEY, draw(16, 50_000)))
case("random", "permutation", lambda k: jax.random.permutation(k, 200_000), lambda draw: KEY)
case(
    "random",
    "many_keys",
    lambda k: jax.vmap(lambda k: jax.random.normal(k, (3,)))(jax.random.split(k, 100_000)),
    lambda draw: KEY,
)
case(
    "random",
    "dropout",
    lambda k, x: jnp.where(jax.random.bernoulli(k, 0.9, x.shape), x, 0),
    lambda draw: (KEY, draw(1000, 1000)),
)


# Loops.


def recurrent(xs, w, u):
    def step(h, x):
        h = jnp.tanh(x @ w / 9 + h @ u / 19)
        return h, h

    return lax.scan(step, jnp.zeros((xs.shape[1], len(u))), xs)[1]


def escape_time(c):
    def is_inside(state):
        trips, z = state
        return (trips < 200) & (z * z < 4)

    def step(state):
        trips, z = state
        return trips + 1, z * z + c

    return lax.while_loop(is_inside, step, (0, c))[0]


def oscillator(y):
    return lax.fori_loop(0, 200, lambda _, y: y + 0.01 * jnp.stack([y[1], -jnp.sin(y[0]) - y[1] / 9]), y)


def conjugate_gradient(b):
    def laplacian(u):
        return 4.1 * u - sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))

    return jax.scipy.sparse.linalg.cg(laplacian, b, tol=0, maxiter=40)[0]


case(
    "loop", "recurrent_batched", recurrent, lambda draw: (draw(100, 16, 128), draw(128, 256), draw(256, 256))
)
case(
    "loop",
    "recurrent_backward",
    jax.grad(lambda w, u, x: recurrent(x, w, u).sum(), (0, 1)),
    lambda draw: (draw(64, 128), draw(128, 128), draw(100, 8, 64)),
)
case(
    "loop",
    "divergent_whiles",
    lambda c: jax.vmap(escape_time)(c / 4).mean(),
    lambda draw: draw(20_000),
    tolerance=1e-3,
)
case("loop", "ensemble", jax.vmap(oscillator), lambda draw: draw(5000, 2))
case(
    "loop",
    "independent_maps",
    lambda x: lax.map(lambda r: jnp.sort(jnp.tanh(r)).cumsum(), x),
    lambda draw: draw(500, 300),
)
case("loop", "conjugate_gradient_f64", conjugate_gradient, lambda draw: draw(200, 200, dtype=F64))
case(
    "loop",
    "switches",
    lambda i, x: lax.scan(lambda s, i: (lax.switch(i, [jnp.sin, jnp.cos, jnp.tanh], s), s[0]), x, i)[1],
    lambda draw: (draw.index(3, 5000), draw(16)),
)
