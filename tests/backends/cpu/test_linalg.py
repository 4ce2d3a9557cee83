"""Every LAPACK call that JAX emits, in the interpreter and as a kernel, against XLA."""

import ctypes
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax._src.lax import linalg as primitives
from jax.lax import linalg
from jaxlib import lapack as jaxlib_lapack
from support.kernels import CompiledKernel, target_with

import fusel
from fusel.backends.cpu.routines.table import routine_for
from fusel.errors import UnsupportedError
from fusel.hlo.interpreter import evaluate
from fusel.hlo.ops.custom_calls import is_lapack_call
from fusel.hlo.ops.lapack import TARGETS
from fusel.hlo.text.parser import parse_hlo
from fusel.native.target import host_target
from fusel.runtime.imports import lapack_table

TYPES = [np.float32, np.float64, np.complex64, np.complex128]


@pytest.fixture(autouse=True)
def _double_precision():
    with jax.enable_x64(True):
        yield


def compile_kernel(instruction, target=None):
    target = target or host_target()
    kernel = routine_for(instruction)(instruction, target)
    return CompiledKernel(kernel, instruction, target, lambda name: lapack_table([name])[0])


def normal(dtype, *dims):
    rng = np.random.default_rng(sum(dims))
    x = rng.normal(size=dims) + 1j * rng.normal(size=dims)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def dominant(dtype, *dims):
    """Either triangle is well conditioned, and is that of a positive matrix; the two differ."""
    n = dims[-1]
    return (normal(dtype, *dims) * (1 - np.eye(n)) / (3 * max(n, 1)) + 2 * np.eye(n)).astype(dtype)


def assert_close(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = 2000 * np.finfo(got.dtype).eps if got.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def check_against_xla(function, *arguments, monkeypatch, target=None):
    """Interpret the lowered program with the references, then with kernels. Returns the targets called."""
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    module, expected = parse_hlo(lowered.as_text("hlo")), lowered.compile()(*arguments)
    assert_close(evaluate(module, *arguments), expected)
    called = set()

    def run_kernel(_, call, *operands):
        called.add(call.attrs.custom_call_target)
        results = compile_kernel(call, target)(*operands)
        return tuple(results) if len(results) > 1 else results[0]

    with monkeypatch.context() as patch:
        patch.setattr("fusel.hlo.ops.custom_calls._lapack", run_kernel)
        assert_close(evaluate(module, *arguments), expected)
    return called


@pytest.fixture
def check(monkeypatch):
    return partial(check_against_xla, monkeypatch=monkeypatch)


def matrices(*dims):
    return lambda t: [normal(t, *dims)]


cholesky = partial(linalg.cholesky, symmetrize_input=False)
eigh = partial(linalg.eigh, symmetrize_input=False)
svd_by_qr = partial(linalg.svd, algorithm=linalg.SvdAlgorithm.QR)

# For each routine, a function that calls it and its arguments for a type.
PROGRAMS = {
    "potrf": (cholesky, lambda t: [dominant(t, 2, 51, 51)]),
    "getrf": (linalg.lu, matrices(2, 51, 9)),
    "trsm": (linalg.triangular_solve, lambda t: [dominant(t, 2, 51, 51), normal(t, 2, 3, 51)]),
    "geqrf": (primitives.geqrf, matrices(2, 5, 9)),
    "geqp3": (primitives.geqp3, lambda t: [normal(t, 2, 6, 5), np.int32([[0, 0, 0, 0, 0], [0, 1, 0, 7, 0]])]),
    "orgqr": (linalg.householder_product, lambda t: [normal(t, 2, 7, 5), normal(t, 2, 3) / 4]),
    "ormqr": (linalg.ormqr, lambda t: [normal(t, 2, 7, 5), normal(t, 2, 3) / 4, normal(t, 2, 7, 2)]),
    "syevd": (eigh, matrices(2, 6, 6)),
    "gesdd": (linalg.svd, matrices(2, 6, 4)),
    "gesvd": (svd_by_qr, matrices(2, 4, 6)),
    "geev": (linalg.eig, matrices(2, 5, 5)),
    "gees": (linalg.schur, matrices(2, 5, 5)),
    "gehrd": (linalg.hessenberg, matrices(2, 5, 5)),
    "sytrd": (linalg.tridiagonal, matrices(2, 5, 5)),
    "gtsv": (linalg.tridiagonal_solve, lambda t: [*normal(t, 3, 2, 6), normal(t, 2, 6, 3)]),
}


def test_the_targets_are_those_that_jaxlib_registers():
    registered = {name for name, *_ in jaxlib_lapack.registrations()["cpu"]}
    assert set(TARGETS) == {name for name in registered if name.startswith("lapack_")}


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_agrees_with_xla(target, check):
    routine, dtype = TARGETS[target]
    function, arguments = PROGRAMS[routine]
    assert check(function, *arguments(dtype.numpy)) == {target}


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_each_mode_agrees_with_xla(dtype, check):
    def every_mode(square, tall, taus):
        return [
            eigh(square, lower=False),
            linalg.tridiagonal(square, lower=False),
            linalg.schur(square, compute_schur_vectors=False),
            linalg.eig(square, compute_left_eigenvectors=False),
            linalg.eig(square, compute_right_eigenvectors=False),
            linalg.ormqr(tall, taus, tall, transpose=True),
            linalg.ormqr(tall, taus, tall.T, left=False),
            *(
                svd(tall, full_matrices=is_full, compute_uv=has_vectors)
                for svd in (linalg.svd, svd_by_qr)
                for is_full, has_vectors in [(False, True), (False, False), (True, False)]
            ),
        ]

    check(every_mode, normal(dtype, 4, 4), normal(dtype, 9, 3), normal(dtype, 3) / 4)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("dims", [(1, 1), (0, 0), (0, 3, 3)])
def test_trivial_matrices_agree_with_xla(dtype, dims, check, capfd):
    functions = [
        cholesky,
        linalg.lu,
        linalg.qr,
        eigh,
        linalg.svd,
        linalg.eig,
        lambda a: linalg.triangular_solve(a, a),
    ]
    if dims[-1]:
        functions += [linalg.schur, linalg.hessenberg, linalg.tridiagonal]
        functions.append(lambda a: linalg.tridiagonal_solve(a[..., 0], a[..., 0], a[..., 0], a))
    check(lambda a: [function(a) for function in functions], dominant(dtype, *dims))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("dims", [(140, 130), (12, 200)])
def test_workspaces_suffice_for_blocked_algorithms(dtype, dims, check, capfd):
    def unique_parts(a):
        square = a[: min(dims), : min(dims)]
        (u, s, vt), (q, r, _) = linalg.svd(a, full_matrices=False), linalg.qr(a, pivoting=True)
        values, vectors = linalg.eig(square, compute_left_eigenvectors=False)
        residual = (square @ vectors - vectors * values) / 100
        return u * s @ vt, linalg.svd(a)[1], svd_by_qr(a)[1], q @ r, eigh(square)[1], residual

    check(unique_parts, normal(dtype, *dims))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("routine", ["syevd", "gesdd", "gesvd", "geev", "gees"])
def test_an_iteration_on_a_non_finite_matrix_fails_quietly(routine, poison, dtype, capfd):
    a = normal(dtype, 2, 30, 30)
    a[1, 4, 2] = poison
    module = parse_hlo(jax.jit(PROGRAMS[routine][0]).lower(a).as_text("hlo"))
    (call,) = (x for c in module.computations() for x in c.instructions if is_lapack_call(x))
    assert compile_kernel(call)(a)[-1].tolist() == [0, -1]
    for result in evaluate(module, a):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()
    assert capfd.readouterr() == ("", "")


def test_eigh_ignores_nan_in_the_other_triangle(check):
    a = normal(np.float64, 4, 4)
    a[1, 2] = np.nan
    check(lambda a: (eigh(a), eigh(a.T, lower=False)), a)


@pytest.mark.parametrize("n", [3, 12, 50])
def test_failed_factorisations_agree_with_xla(n, check):
    a = dominant(np.float32, 3, n, n)
    a[1, 1, 1], a[2, :, 1] = -1, 0
    check(lambda a: (cholesky(a), linalg.lu(a)), a)
    check(linalg.tridiagonal_solve, *np.zeros((3, n)), np.ones((n, 2)))


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize(
    "dims", [(2, 2), (3, 3), (700, 4, 4), (8, 8), (3, 7), (7, 1), (2, 9, 9), (32, 13), (10, 32)]
)
def test_small_lu_agrees_with_xla(dims, vector_bytes, check):
    check(
        linalg.lu,
        normal(np.float32 if vector_bytes == 16 else np.float64, *dims),
        target=target_with(vector_bytes),
    )


def one_operation(text):
    module = parse_hlo(text)
    return partial(evaluate, module), compile_kernel(module.entry.root)


@pytest.mark.parametrize("n", [4, 11])
def test_small_lu_takes_the_first_largest_pivot_and_reports_the_first_zero(n):
    reference, kernel = one_operation(f"""
        a = f64[{n},{n}] parameter(0)
        ROOT lu = (f64[{n},{n}], s32[{n}], s32[]) custom-call(a), custom_call_target="lapack_dgetrf_ffi" """)
    a = np.zeros((n, n))
    a[:3, 0] = 1, -2, 2
    _, pivots, info = results = kernel(a)
    assert (pivots[0], info) == (2, 2)
    assert_close(results, reference(a))


@pytest.mark.parametrize("lower", ["true", "false"])
@pytest.mark.parametrize(
    ("type", "dtype", "n"),
    [("f32", "f4", 1), ("f32", "f4", 5), ("f64", "f8", 19), ("f32", "f4", 49), ("c64", "c8", 3)],
)
def test_cholesky_clears_the_other_triangle_and_fails_as_nan(type, dtype, n, lower):
    shape = f"{type}[4,{n},{n}]"
    reference, kernel = one_operation(
        f"a = {shape} parameter(0)\nROOT c = {shape} cholesky(a), lower={lower}"
    )
    a = dominant(dtype, 4, n, n)
    a[1, 0, 0], a[2, 0, 0] = -1, np.nan
    a[3][(np.triu if lower == "true" else np.tril)(np.ones((n, n), bool)) & ~np.eye(n, dtype=bool)] = np.nan
    (factor,) = kernel(a)
    assert np.isnan(factor).all((1, 2)).tolist() == [False, True, True, False]
    assert_close(factor, reference(a))


@pytest.mark.parametrize("transposition", ["NO_TRANSPOSE", "ADJOINT"])
@pytest.mark.parametrize("lower", ["true", "false"])
@pytest.mark.parametrize("left", ["true", "false"])
@pytest.mark.parametrize(
    ("type", "dtype", "order", "systems", "unit"),
    [
        ("f32", "f4", 3, 21, "false"),
        ("f64", "f8", 11, 3, "true"),
        ("f32", "f4", 9, 1, "false"),
        ("f32", "f4", 49, 1, "false"),
        ("f64", "f8", 53, 43, "false"),
        ("f32", "f4", 50, 3, "true"),
        ("c64", "c8", 4, 3, "false"),
    ],
)
def test_triangular_solve_takes_every_mode(type, dtype, order, systems, unit, left, lower, transposition):
    m, n = (order, systems) if left == "true" else (systems, order)
    modes = f"left_side={left}, lower={lower}, unit_diagonal={unit}, transpose_a={transposition}"
    reference, kernel = one_operation(f"""
        a = {type}[2,{order},{order}] parameter(0)
        b = {type}[2,{m},{n}] parameter(1)
        ROOT x = {type}[2,{m},{n}] triangular-solve(a, b), {modes}""")
    a, b = dominant(dtype, 2, order, order), normal(dtype, 2, m, n)
    assert_close(kernel(a, b), reference(a, b))


@pytest.mark.parametrize(("dtype", "vector_bytes"), [("f4", 16), ("f8", 32), ("f4", 64)])
def test_large_triangles_are_solved_in_strips_of_any_width(dtype, vector_bytes, check):
    solve = partial(linalg.triangular_solve, unit_diagonal=True, left_side=vector_bytes == 32)
    a = dominant(dtype, 2, 49, 49)
    check(solve, a, normal(dtype, 2, 49, 49), target=target_with(vector_bytes))


@pytest.mark.parametrize(("dtype", "n", "vector_bytes"), [("f4", 347, 16), ("f8", 64, 32), ("f8", 480, 64)])
def test_a_large_cholesky_factor_is_found_in_bands(dtype, n, vector_bytes, check):
    check(cholesky, dominant(dtype, n, n), target=target_with(vector_bytes))


@pytest.mark.parametrize("uplo", "LU")
def test_a_large_cholesky_call_keeps_the_other_triangle_and_reports_the_first_failure(uplo):
    reference, kernel = one_operation(f"""
        a = f32[3,101,101] parameter(0)
        ROOT c = (f32[3,101,101], s32[3]) custom-call(a),
            custom_call_target="lapack_spotrf_ffi", backend_config={{uplo = {ord(uplo)} : ui8}}""")
    a = dominant("f4", 3, 101, 101)
    a[1, 47, 47], a[1, 99, 99], a[2, 100, 100] = -1, -1, 0
    factor, info = kernel(a)
    assert info.tolist() == [0, 48, 101]
    assert_close(factor[0], reference(a)[0][0])


def test_every_routine_runs_in_a_compiled_program():
    def run_all(arguments):
        return [function(*x) for (function, _), x in zip(PROGRAMS.values(), arguments, strict=True)]

    arguments = [make(np.float64) for _, make in PROGRAMS.values()]
    assert_close(fusel.jit(run_all)(arguments), jax.jit(run_all)(arguments))


@pytest.mark.parametrize(("dtype", "order"), [(np.float32, 1), (np.float64, 7), (np.complex64, 4)])
def test_a_perturbed_tridiagonal_solve_is_finite_on_a_singular_matrix(dtype, order):
    solve = partial(linalg.tridiagonal_solve, perturb_singular=True)
    diagonals, b = normal(dtype, 3, 2, order), normal(dtype, 2, order, 3) / 100
    diagonals[:, 1, -1] = 0
    expected = np.asarray(jax.jit(solve)(*diagonals, b))
    module = parse_hlo(jax.jit(solve).lower(*diagonals, b).as_text("hlo"))
    for x in (evaluate(module, *diagonals, b), np.asarray(fusel.jit(solve)(*diagonals, b))):
        assert_close(x[0], expected[0])
        assert np.isfinite(x).all()
        assert_close(x[1] / abs(x[1]).max(), expected[1] / abs(expected[1]).max())


def test_a_workspace_beyond_32_bits_is_refused():
    with pytest.raises(UnsupportedError, match="too large for ssyevd"):
        one_operation("""
            a = f32[40000,40000] parameter(0)
            ROOT e = (f32[40000,40000], f32[40000], s32[]) custom-call(a),
                custom_call_target="lapack_ssyevd_ffi", backend_config={mode = 86 : ui8, uplo = 76 : ui8}""")


def test_small_matrices_do_not_import_scipy():
    script = """
import sys, numpy, fusel
program = fusel.compile("a = f32[3,3] parameter(0)\\nROOT c = f32[3,3] cholesky(a)")
print(program(4 * numpy.eye(3, dtype="f4")).trace(), "scipy" in sys.modules)"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "6.0 False\n"
    )


@pytest.mark.parametrize(
    "function", [linalg.lu, partial(linalg.qr, pivoting=True), linalg.eigh, lambda a: cholesky(a + 0j)]
)
def test_a_lapack_with_64_bit_integers_gives_the_same(function, check, monkeypatch):
    """SciPy may be built so. NumPy's wheels are."""
    library = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    if not hasattr(library, "scipy_ilaver_64_"):
        pytest.skip("needs NumPy's own OpenBLAS")

    def table(names):
        return [ctypes.cast(library[f"scipy_{name}_64_"], ctypes.c_void_p).value for name in names]

    monkeypatch.setitem(globals(), "lapack_table", table)
    assert check(function, dominant(np.float64, 50, 50) + 3 * np.eye(50)[::-1] * (function is linalg.lu))
