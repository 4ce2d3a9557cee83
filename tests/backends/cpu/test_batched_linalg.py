"""QR, eigendecomposition and SVD with a member of the batch in each lane."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal


def hard_matrices(m, n, dtype):
    """Ordinary ones, and those that stall or overflow a careless iteration."""
    random, limits = np.random.default_rng([m, n]), np.finfo(dtype)
    a, eye = random.standard_normal((m, n)), np.eye(m, n)
    grading = np.logspace(0, np.log10(limits.eps) * 1.5, n)
    holes = np.diag(np.arange(m) % 2.0) @ eye + np.eye(m, n, 1)
    kinds = [a, 0 * a, eye, np.ones((m, n)), np.outer(a[:, 0], a[0]), a * grading, a * grading[::-1], holes]
    kinds += [
        np.eye(m, n, 1),
        eye[::-1],
        eye + 1e-6 * a,
        a * (a > 1),
        a * (limits.max / 1e3),
        a * limits.tiny * 1e3,
    ]
    return np.array([*kinds, *random.standard_normal((21, m, n))], dtype)


def run(function, *arguments, **options):
    with jax.enable_x64():
        compiled = Compiled(function, *arguments, **options)
    assert not compiled.image.interface.lapack_routines
    return compiled.run()


def assert_near(actual, expected, scale, dtype):
    scale = np.maximum(np.abs(scale).max((1, 2)), np.finfo(dtype).tiny).reshape(-1, *[1] * (actual.ndim - 1))
    np.testing.assert_allclose(
        actual / scale, expected / scale, 0, 16 * actual.shape[1] * np.finfo(dtype).eps
    )


def assert_orthonormal(columns):
    products = columns.mT @ columns
    assert_near(products, np.eye(columns.shape[2])[None], np.ones_like(columns), columns.dtype)


@pytest.mark.parametrize(
    ("n", "dtype", "width"), [(2, "f4", None), (3, "f8", 16), (21, "f4", 32), (128, "f4", None)]
)
def test_eigenvectors_rebuild_the_matrix(n, dtype, width):
    a = hard_matrices(n, n, dtype)
    values, vectors = run(lambda a: jnp.linalg.eigh(a, "U", False), a, vector_bytes=width)
    a = np.triu(a) + np.triu(a, 1).mT
    assert_near(values, np.linalg.eigvalsh(a.astype(float)), a, dtype)
    assert_near(vectors * values[:, None] @ vectors.mT, a, a, dtype)
    assert_orthonormal(vectors)


@pytest.mark.parametrize(("m", "n", "dtype"), [(3, 3, "f4"), (2, 5, "f8"), (19, 16, "f4"), (96, 70, "f8")])
def test_singular_vectors_rebuild_the_matrix(m, n, dtype):
    a = hard_matrices(m, n, dtype)
    u, s, vt = run(lambda a: jnp.linalg.svd(a, full_matrices=False), a)
    assert_near(s, np.linalg.svdvals(a.astype(float)), a, dtype)
    assert_near(u * s[:, None] @ vt, a, a, dtype)
    assert_orthonormal(u)
    assert_orthonormal(vt.mT)


@pytest.mark.parametrize(("m", "n", "dtype", "mode"), [(3, 7, "f8", "reduced"), (13, 9, "f4", "complete")])
def test_qr_has_the_signs_of_lapack(m, n, dtype, mode):
    a = hard_matrices(m, n, dtype)
    q, r = run(lambda a: jnp.linalg.qr(a, mode), a)
    assert_near(q @ r, a, a, dtype)
    assert_orthonormal(q)
    assert_near(r[-9:], np.linalg.qr(a[-9:], mode).R, 10 * a[-9:], dtype)


def test_the_interpreter_gives_the_same_signs_and_failures():
    a = normal(9, 3, 3)
    a[4, 2, 1] = np.inf
    compiled = Compiled(lambda a: (jnp.linalg.eigh(a), jnp.linalg.svd(a)), a).check(exact=False)
    assert all(np.isnan(x[4]).all() and np.isfinite(x[5]).all() for x in compiled.run())


def test_vectors_that_nobody_uses_are_not_computed():
    # For one matrix they would come from LAPACK.
    a = normal(4, 4, dtype=float)
    values, sizes = run(lambda a: (jnp.linalg.eigh(a + a.T)[0], jnp.linalg.svd(a)[1]), a)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(a + a.T))
    np.testing.assert_allclose(sizes, np.linalg.svdvals(a))


def test_elimination_pivots_and_fails_as_lapack_does():
    def factor(a, bands):
        solved = lax.linalg.tridiagonal_solve(*bands, a)
        return (
            lax.linalg.lu(a[:, :, :5])[:2],
            lax.linalg.lu(a[:, :4])[:2],
            jnp.linalg.cholesky(a @ a.mT - 0.01),
            solved,
        )

    a = normal(19, 7, 7, dtype=float)
    a[3, :, 1] = 0
    with jax.enable_x64():
        compiled = Compiled(factor, a, tuple(normal(3, 19, 7, dtype=float))).check(exact=False)
    assert not compiled.image.interface.lapack_routines
