"""JAX's own programs for four devices, unedited, against XLA's results for them."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import fusel
from fusel.cli import main
from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo.arguments import flatten

MANUAL = ["collectives", "gradient", "in_a_loop", "some_axes", "nested", "pmap"]


@pytest.fixture(scope="module")
def records():
    script = Path(__file__).parents[1] / "support" / "sharded_programs.py"
    return json.loads(
        subprocess.run([sys.executable, "-P", script], stdout=subprocess.PIPE, check=True).stdout
    )


def check(record, run):
    for result, expected in zip(flatten(run(np.float32(record["x"]))), record["results"], strict=True):
        np.testing.assert_allclose(result, np.float32(expected), rtol=1e-6, strict=True)


def test_each_form_is_split_run_and_reassembled(records):
    for name in MANUAL:
        record = records[name]
        check(record, fusel.compile(record["hlo"]))
        check(record, fusel.compile(record["stablehlo"]))
        printed = str(fusel.parse(record["generic"]))
        check(record, lambda x, printed=printed: fusel.evaluate(printed, x))

    group = fusel.ModuleGroup([records["pmap"]["hlo"]])
    check(records["pmap"], lambda x: group.run([[x]])[0])


def test_the_command_takes_and_saves_whole_arrays(records, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(records["gradient"]["stablehlo"])

    def run(x):
        np.save("x.npy", x)
        assert (
            CliRunner().invoke(main, ["run", "m.mlir", "-i", "x.npy", "-o", "out.npz", "--check"]).exit_code
            == 0
        )
        return np.load("out.npz")["output0"]

    check(records["gradient"], run)


def test_an_automatically_sharded_program_runs_on_one_device_with_a_notice(records):
    for form in ("hlo", "stablehlo"):
        text = records["automatic"][form]
        with pytest.warns(UserWarning, match="runs on one device"):
            check(records["automatic"], fusel.compile(text))
        result = CliRunner().invoke(main, ["run", "-"], text)
        assert "runs on one device" in result.stderr
        assert result.stdout.startswith("output0: f32[8]")


def test_a_partition_that_leaves_a_loop_early_is_reported_as_gathering_the_results():
    def uneven(x):
        return jax.lax.fori_loop(0, jax.lax.axis_index("i"), lambda _, x: jax.lax.psum(x, "i"), x)

    mesh, x = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), np.ones(2, np.float32)
    mapped = jax.shard_map(uneven, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"), check_vma=False)
    text = jax.jit(mapped).trace(x).lower(lowering_platforms=("cpu",)).as_text()
    with pytest.raises(fusel.FuselError, match=r"0 waits at gather_results .*\n.*1 waits at all-reduce"):
        fusel.compile(text)(x)


def test_what_cannot_be_done_with_a_partitioned_program_is_refused(records, tmp_path):
    text = records["pmap"]["hlo"]
    with pytest.raises(UnsupportedError, match="can only be called"):
        fusel.compile(text).save(tmp_path / "program")
    with pytest.raises(UnsupportedError, match="one of several modules"):
        fusel.ModuleGroup([text, text]).verify()
    with pytest.raises(VerifyError, match=r"f32\[4,8\] is not \[2, 1\] pieces of f32\[1,8\]"):
        fusel.compile(text.replace('"a"=4', '"a"=2'))
