"""A slow line and a NaN are planted, and each has to be the first line named."""

import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from support.pages import blocks, diamond, tables

import fusel
from fusel.cli import main
from fusel.hlo.places import FileNames
from fusel.report.script_page import script_page
from fusel.report.summary import Summary

X = np.linspace(1, 2, 3, dtype=np.float32)


def line_of(mark):
    """The place in this file that ends with the mark as its comment."""
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))
    return f"test_profile.py:{number}"


def slowest(function, *arguments):
    with fusel.profile() as profile:
        function(*arguments)
    return str(profile).splitlines()[1].split()[0]


def nan_report(function, *arguments):
    with pytest.raises(fusel.FuselError) as caught, fusel.profile(nan=True):
        function(*arguments)
    return str(caught.value)


def test_a_script_runs_unchanged_and_keeps_its_status(tmp_path):
    (tmp_path / "helper.py").write_text(
        "import jax.numpy as jnp\nwave = lambda x: jnp.sin(x[:, None] * x).sum()"
    )
    (tmp_path / "script.py").write_text("""import sys, jax, jax.numpy as jnp, numpy as np, helper
@jax.jit
def f(x):
    return helper.wave(x + 1)
x = np.linspace(-1, 1, 8000, dtype="f4")
f(x), f(x[1:])
print(__name__, sys.argv[1:], jnp.where(x[:1] > 0, jnp.log(x[:1]), 7))
sys.exit(3)""")
    command = [sys.executable, "-m", "fusel", "profile", "--nan", "-o", "page.html", "script.py", "-o"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    own, _, _, first, *_ = done.stdout.splitlines()
    assert (done.returncode, own, first.split()[0]) == (3, "__main__ ['-o'] [7.]", "helper.py:2"), done.stderr
    assert "x was f32[8000] and is f32[7999]" in done.stdout
    assert "jnp.sin(x[:, None] * x)" in (tmp_path / "page.html").read_text()


def test_a_flax_model_is_cited_by_the_users_lines():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(1024, use_bias=False)(x)
            x = nn.Dense(1024, use_bias=False)(x)  # wide
            return jnp.linalg.norm(x[:, :2].sum(0) + x.max())  # norm

    sizes = {"Dense_0": (2, 1024), "Dense_1": (1024, 1024)}
    parameters = {"params": {name: {"kernel": np.ones(dims, np.float32)} for name, dims in sizes.items()}}
    run = fusel.jit(jax.grad(Net().apply))
    assert slowest(run, parameters, np.ones((512, 2), np.float32)) == line_of("wide")
    assert nan_report(run, parameters, np.zeros((1, 2), np.float32)).startswith(f"{line_of('norm')}: ")


def test_a_diffrax_solve_is_cited_by_the_lines_of_its_field():
    diffrax = pytest.importorskip("diffrax")

    def field(t, y, grid):
        pull = jnp.sqrt(y * y)  # root
        return jnp.sin(y[:, None] * grid).mean(axis=1) - pull  # forcing

    def solve(y, grid):
        term, adjoint = diffrax.ODETerm(field), diffrax.ForwardMode()
        return diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 1, 0.25, y, grid, adjoint=adjoint, max_steps=4
        ).ys

    slope = fusel.jit(lambda y, grid: jax.jvp(lambda y: solve(y, grid), (y,), (y * 0,))[1])
    grid = np.linspace(0, 1, 1_000_000, dtype=np.float32)
    assert slowest(slope, X, grid) == line_of("forcing")
    report = nan_report(slope, X - 1, grid[:8])
    assert report.startswith(f"{line_of('root')}: ") and "trip:      0," in report


def test_the_nan_that_survives_is_named_with_its_index_operands_and_trip():
    def f(x):
        masked = jnp.where(x > 1.2, jnp.log(x - 1.2), 0)

        def step(_, i):
            return None, jnp.where(x > 1.7, jnp.sqrt(3 - i - x), 0)  # survives

        return masked + jax.lax.scan(step, None, jnp.arange(4.0))[1].sum(0)

    lines = nan_report(fusel.jit(f), X).splitlines()
    assert lines[0] == f"{line_of('survives')}: error: a NaN is made"
    assert lines[2].startswith("  operation: sqrt")
    assert lines[3:5] == ["  index:     [2] of f32[3]", "  operands:  -1.0"]
    assert lines[5].startswith("  trip:      2,")


def test_a_nan_that_is_given_or_discarded_is_no_fault_and_no_callback_runs_twice():
    seen = []

    @fusel.jit
    def f(x):
        jax.debug.callback(seen.append, x[0])
        return jnp.where(x > 1.2, jnp.log(x - 1.2), jnp.nan), x * 2

    with fusel.profile(nan=True):
        f(X), f(X * np.float32([1, 1, np.nan]))
    assert seen == [1, 1]


def test_a_failed_factorisation_makes_a_nan():
    def f(a):
        return jnp.linalg.cholesky(a)  # factor

    assert nan_report(fusel.jit(f), -np.eye(2, dtype=np.float32)).startswith(f"{line_of('factor')}: ")


def test_a_file_and_a_model_are_searched_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.hlo").write_text("x = f32[9] parameter(0)\ny = f32[9] log(x)\nROOT z = f32[9] negate(y)")
    (tmp_path / "m.pbtxt").write_text(diamond().replace('"Tanh"', '"Acosh"', 1).replace("Unique", "Neg"))
    np.save("x.npy", X - 2)
    for line, start in (("m.hlo", "m.hlo:2: error: a NaN"), ("m.pbtxt -i x.npy", "(a0)")):
        done = CliRunner().invoke(main, ["run", "--nan", *line.split()], catch_exceptions=False)
        assert done.exit_code == 1 and start in done.stderr, done.output


def test_functions_have_their_calls_and_what_changed_even_if_compiled_before(tmp_path):
    @fusel.jit(static_argnums=1)
    def scaled(x, factor):
        return jax.lax.while_loop(lambda y: y[0] < 1000, lambda y: y * factor, x)  # scale

    scaled(X, 2)
    earlier = fusel.compile("HloModule earlier\nENTRY e { x = f32[] parameter(0) }")
    with fusel.profile() as profile:
        results = [scaled(X, factor)[0] for factor in (2, 2, 3)]
        fusel.compile("x = f32[] parameter(0)").save(tmp_path / "saved")
        assert earlier(1.0) == 1
    assert "\nearlier " in str(profile)
    assert results == [1024, 1024, 2187] and scaled(X, 3)[0] == 2187
    assert fusel.load_executable(tmp_path / "saved")(5.0) == 5
    assert f"2 became 3 at {line_of('scale')}" in str(profile)
    summary = Summary(profile._watched[:2])
    page = script_page(summary)
    assert [tables(page, "Functions")[0][0][column] for column in ("Calls", "Compiles")] == ["3", "2"]
    assert any(line.time and "while_loop" in line.text for line in blocks(page, "Source")[1].lines)
    for each in summary.profiles.values():
        kernels = [entry.busy_nanoseconds for _, entry in each.walk() if not entry.children]
        assert sum(kernels) == each.root.busy_nanoseconds > 0
    assert max(entry.calls for _, entry in next(iter(summary.profiles.values())).walk()) == 22


def test_files_with_one_base_name_are_told_apart():
    names = FileNames(["/a/x/model.py", "/a/y/model.py", "/a/y/train.py", "model.py"])
    assert list(map(names.name, ["/a/x/model.py", "/a/y/train.py"])) == ["x/model.py", "train.py"]


@pytest.mark.parametrize("form", ["hlo", "stablehlo"])
def test_the_innermost_frame_outside_installed_packages_is_cited(form):
    library = {"jnp": jnp}
    exec(compile("wave = lambda x: jnp.sin(x)", "/env/site-packages/library.py", "exec"), library)

    def f(x):
        return library["wave"](x)  # caller

    cited = fusel.parse(jax.jit(f).lower(X).as_text(form, debug_info=True)).entry.root.metadata
    assert FileNames(()).cite(cited.place) == line_of("caller")
    assert cited.stack[0].path.endswith("library.py")


def test_a_sessions_time_goes_to_the_line_that_runs_it(tmp_path):
    (tmp_path / "m.pbtxt").write_text(diamond().replace("Unique", "Neg"))
    session = fusel.tf.Session(fusel.tf.load(tmp_path / "m.pbtxt"))

    def serve():
        return session.run("b4:0", {"x:0": np.ones(1000, np.float32)})  # session

    serve()
    assert slowest(serve) == line_of("session")
