"""Time a program on both sides of each limit inside an optimisation.

    python benchmarks/limits.py [PATTERN]

A step is the time for each unit of work just past the limit, over that just within it; far from 1 it is a
cliff. Times are the least CPU time of one thread.
"""

import os
import re
import sys
import time
from functools import partial

os.environ.update(JAX_PLATFORMS="cpu", FUSEL_CACHE="0", OPENBLAS_NUM_THREADS="1")

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusel

ROUNDS, SECONDS = 3, 0.02
LIMITS = []


def limit(name, within, past, power=1):
    """The decorated function makes a program of a size, whose work grows with that power of it."""

    def register(build):
        LIMITS.append((name, build, (within, past), power))
        return build

    return register


def normal(*dims):
    return np.random.default_rng(0).standard_normal(dims, np.float32)


def places(below, *dims):
    return np.random.default_rng(0).integers(0, below, dims, np.int32)


def repeat(step, trips):
    return lambda state, *rest: lax.fori_loop(0, trips, lambda i, s: step(s, i, *rest), state)


@limit("Trips of an unrolled loop", 8, 9)
def short_loop(n):
    return repeat(lambda x, i: x * 0.5 + 1, n), normal(1 << 18)


@limit("Operations of a branch that is a select", 4, 5, 0)
def branches(n):
    def branch(x):
        for _ in range(n):
            x = x * 0.5
        return x

    return (
        repeat(lambda x, i, p: lax.cond(p[i] > 0, branch, jnp.negative, x + 1), 9999),
        normal(4),
        normal(9999),
    )


@limit("Elements of a state in registers", 128, 144)
def small_state(n):
    return repeat(lambda x, i: jnp.sqrt(x * x + 1) - x[::-1], 9999), normal(n)


@limit("Rows of a scan's product that is batched", 256, 257)
def scanned_rows(n):
    return (
        (lambda xs, w: lax.scan(lambda h, x: (h * (x @ w),) * 2, xs[0], xs)[1]),
        normal(12, n, 256),
        normal(256, 256),
    )


@limit("Rows, if its matrix is small", 31, 32)
def scanned_rows_of_small_matrix(n):
    return scanned_rows(n)[0], normal(100, n, 32), normal(32, 32)


@limit("Side of its matrix", 8, 7, 2)
def scanned_matrix(n):
    return (
        (lambda xs, w: lax.scan(lambda h, x: (h * 0.5 + x @ w,) * 2, xs[0], xs)[1]),
        normal(4000, n),
        normal(n, n),
    )


@limit("Rows of two patches, of 256", 85, 86, 0)
def patch(n):
    def step(s, i, u):
        return s + sum(lax.dynamic_update_slice(jnp.zeros_like(s), u, (row, 0)) for row in (i, i + 9))

    return (lambda u: repeat(step, 100)(jnp.zeros((256, 128)), u)), normal(n, 128)


@limit("Width of the components of a row", 7, 8)
def components(n):
    return repeat(lambda y, i: y + jnp.concatenate([y[:, n:], -y[:, :n]], 1) / 64, 30), normal(2000, 2 * n)


@limit("Length of a row that is interleaved", 8, 9)
@limit("Length of a row that is stored whole", 64, 65)
def stacked(n):
    return (lambda x: jnp.stack([x + k for k in range(n)], 1)), normal(5000)


@limit("Stride of a load by shuffles", 8, 9, 0)
def strided(n):
    return (lambda x: x[::n] + 1), normal(30_000 * n)


@limit("Terms of a sum that is written out", 4, 5)
def short_sum(n):
    return (lambda x: (x * x).sum(1) + 1), normal(30_000, n)


@limit("Terms of a product that is written out", 4, 5)
def tiny_product(n):
    return (lambda w, x: jnp.abs(w @ x) + 1), normal(3, n), normal(n, 30_000)


@limit("Terms of a window that is written out", 9, 10)
def window(n):
    return (lambda x: lax.reduce_window(x, 0.0, lax.add, (n,), (1,), "VALID") * 2), normal(100_000)


@limit("Terms of a sum in one block", 131_071, 131_072)
def long_sum(n):
    return jnp.sum, normal(n)


@limit("Pieces of a concatenation that is inlined", 4, 5)
@limit("Pieces of one concatenation", 64, 65)
def pieces(n):
    return (lambda x: jnp.concatenate([x * k for k in range(n)]) + 1), normal(
        200_000 // 64 if n > 9 else 30_000
    )


@limit("Rows of an update in place, of 200", 139, 141, 0)
def stencil(n):
    return repeat(lambda u, i: u.at[1 : n + 1].set((u[:n] + u[2 : n + 2]) / 2), 20), normal(200, 256)


@limit("Operations of one stage", 780, 900)
def chain(n):
    def run(x):
        for _ in range(n // 2):
            x = lax.mul(lax.abs(x), np.float32(0.999))
        return x

    return run, normal(20_000)


@limit("Side of an unrolled pooling gradient", 8, 9, 0)
def pooling(n):
    sizes = (n, n, 1)
    return jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, sizes, sizes, "VALID").sum()), normal(
        72, 72, 32
    )


@limit("Stride of a transposed convolution", 4, 5, 0)
def transposed(n):
    return (
        (lambda x, w: lax.conv_transpose(x, w, (n, n), "VALID")),
        normal(1, 100 // n, 100 // n, 32),
        normal(n, n, 32, 16),
    )


@limit("Entries of a table in registers", 480, 481, 0)
def table(n):
    return (lambda x, i: x[i]), normal(n), places(n, 100_000)


@limit("Width of a scattered row that is prepared", 8, 9, 0)
def scattered(n):
    return (lambda i, x: jnp.zeros((9999, n)).at[i].add(x * x)), places(9999, 20_000), normal(20_000, n)


@limit("Keys that are sorted by rank", 256, 257)
def sort(n):
    return jnp.sort, normal(200, n)


@limit("End of a sort that is a top-k, of 2048", 401, 402, 0)
def head(n):
    return (lambda x: jnp.sort(x)[:, :n]), normal(30, 2048)


@limit("Length of a prefix scan from one carry", 8192, 8200)
def prefix(n):
    return (lambda x: x.cumsum(1)), normal(16, n)


@limit("Prime of an FFT that is unrolled", 7 * 64, 11 * 64)
@limit("Prime of an FFT without a convolution", 107 * 8, 139 * 8)
@limit("Prime of an FFT without a chirp", 2039, 2063)
@limit("Length of an FFT across lanes", 4096, 4320)
def fft(n):
    return jnp.fft.fft, normal(32, n).astype(np.complex64)


@limit("Order of a solve in registers", 8, 9, 2)
@limit("Order of a generated solve", 48, 49, 2)
def solve(n):
    return (
        repeat(lambda x, i, a: jnp.linalg.solve(a + x, x), 100),
        normal(n),
        normal(n, n) + 20 * np.eye(n, dtype="f4"),
    )


@limit("Order of a Cholesky factor that is held by rows", 48, 49, 3)
def cholesky(n):
    return repeat(lambda a, i: a + jnp.linalg.cholesky(a) / 64, 30), 20 * np.eye(n, dtype="f4")


@limit("Systems of a solve in strips", 2, 1, 0)
@limit("Systems that fill a solve's vectors", 16, 15)
def strips(n):
    solve = partial(lax.linalg.triangular_solve, left_side=True)
    return solve, normal(500, 500) / 500 + np.eye(500, dtype="f4"), normal(500, n)


@limit("Length of an FFT's columns that stay in place", 2048, 2160)
def long_columns(n):
    return jnp.fft.fft2, normal(n, 128).view("c8")


@limit("Number of those columns", 8, 7)
def few_columns(n):
    return jnp.fft.fft2, normal(100, 64, 2 * n).view("c8")


@limit("Elements of a state's column that is stored as a row", 320, 319)
def column_state(n):
    return repeat(lambda v, i: v.at[:, i + 1].set(jnp.sign(v @ (v[:, i] @ v))), 150), normal(n, 160)


@limit("Columns of a loop's tall matrix that is turned", 31, 33)
def tall_matrix(n):
    return repeat(lambda s, i, x, r: jnp.tanh((r + s[0]) @ x), 50), normal(n), normal(1000, n), normal(1000)


@limit("Order of eigenvectors across a batch", 128, 129, 3)
def eigenvectors(n):
    return jnp.linalg.eigh, normal(16, n, n)


@limit("Members of a batch for eigenvectors", 8, 7)
def few_eigenvectors(n):
    return repeat(lambda a, i: a + jnp.linalg.eigh(a)[1], 50), normal(n, 4, 4)


@limit("Order of a QR across a batch of 8", 224, 225, 3)
def qr(n, count=8):
    return (lambda a: jnp.linalg.qr(a, "r")), normal(count, n, n)


@limit("Order of a QR across a batch of 32", 256, 257, 3)
def many_qr(n):
    return qr(n, 32)


@limit("Operations of trips that are joined", 4, 5)
def brief_trips(n):
    def step(x, _):
        for k in range(n):
            x = x + 1 if k % 2 else x * 0.5
        return x

    return repeat(step, 64), normal(1 << 16)


@limit("Terms of a loop's matrix that is turned", 192, 208, 2)
def turned(n):
    return repeat(lambda h, i, w: jnp.tanh(w @ h), 300), normal(n), normal(n, n)


@limit("Rows of a product whose columns are joined", 62, 61)
def columns(n):
    return partial(jnp.einsum, "ik,jkl->ijl"), normal(n, 200), normal(12, 200, 40)


@limit("Points of a stage without vectors", 4, 5, 0)
@limit("Points of a strided stage that is unrolled", 16, 18, 0)
def few_points(n):
    return repeat(lambda x, i: (x * 0.5).at[:n].add(x[::3][:n]), 9999), normal(3 * n)


@limit("Trips from which a tiny product is unrolled", 100, 99)
def often(n):
    return repeat(lambda x, i, w: jnp.abs(x @ w) - 1, n), normal(6, 6), normal(6, 6) / 9


@limit("Side of a tiny product that is unrolled", 8, 9, 3)
def tiny_side(n):
    return repeat(lambda x, i, w: jnp.abs(x @ w) - 1, 3000), normal(n, n), normal(n, n) / 9


@limit("Innermost terms of a sum that are unrolled", 8, 9)
def inner_terms(n):
    return (lambda x, w: lax.conv(x, w, (1,), "VALID")), normal(1, 4, 20_000), normal(1, 4, n)


@limit("Operations of a stage with four vectors at once", 36, 42)
def wide_chain(n):
    return chain(n)


@limit("Terms of a sum in one sweep", 128, 129)
def sum_sweep(n):
    return (lambda x: x.sum(0)), normal(n, 64)


@limit("Terms of a product in one sweep", 1024, 1040)
def product_sweep(n):
    return jnp.matmul, normal(64, n), normal(n, 32)


@limit("Rows that are read side by side", 16, 17)
def streams(n):
    return (lambda x: x.sum(0)), normal(n, 10_000)


@limit("Rows of a product that packs a strided factor", 4, 3)
def strided_factor(n):
    return (lambda x, w: x @ w[:, ::2]), normal(n, 256), normal(256, 512)


@limit("Rows of a product that packs a spread factor", 16, 15)
def spread_factor(n):
    return jnp.matmul, normal(n, 256), normal(256, 512)


@limit("Length of rows that share sets of the cache", 1008, 1024)
def aliased_rows(n):
    return jnp.matmul, normal(112, n), normal(n, 32)


@limit("Rows of a kernel that is cut into tiles", 64, 56)
@limit("Rows of stages that are joined", 40, 32)
def softmax(n):
    return jax.nn.softmax, normal(n, 256)


@limit("Stages of one kernel", 12, 13)
def many_stages(n):
    def run(x):
        for _ in range(n):
            x = jnp.abs(x - x.mean(1, keepdims=True))
        return x

    return run, normal(2000, 512)


@limit("KiB of an array whose readers are joined", 256, 255)
def siblings(n):
    return (lambda x: (x.max(1), x.sum(1))), normal(n, 256)


def least_seconds(program, arguments):
    times = []
    while sum(times) < SECONDS:
        start = time.thread_time()
        program(*arguments)
        times.append(time.thread_time() - start)
    return min(times)


def main():
    print("| Limit | Within | Past | Step |\n|---|--:|--:|--:|")
    for name, build, sizes, power in LIMITS:
        if re.search("|".join(sys.argv[1:]), name):
            cases = [
                (fusel.compile(jax.jit(f).lower(*xs).as_text(), threads=1), xs)
                for f, *xs in map(build, sizes)
            ]
            within, past = np.min([[least_seconds(*case) for case in cases] for _ in range(ROUNDS)], 0)
            step = past / within * (sizes[0] / sizes[1]) ** power
            print(f"| {name} | {sizes[0]:,} | {sizes[1]:,} | {step:.2f} |", flush=True)


if __name__ == "__main__":
    main()
