"""The benchmark workloads and random programs, from HLO through PTX and the executor."""

import re
import shutil
import subprocess

import pytest
from support.gpu.workloads import builders, lowered
from support.random_programs.effects import Host
from support.random_programs.generate import generate

import fusel
from fusel.compiler.driver import compile_module
from fusel.errors import UnsupportedError
from fusel.hlo.tolerance import mismatch
from fusel.report.stages import dump_stage

WORKLOADS = list(builders(is_reduced=True))


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_reduced_workload_agrees_with_the_interpreter(name, gpu):
    module, arguments = lowered(name, is_reduced=True)
    assert (
        mismatch(fusel.compile(module, device="cuda")(*arguments), fusel.evaluate(module, *arguments)) is None
    )


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_assembles_without_spills(name, tmp_path):
    (source := tmp_path / "kernels.ptx").write_text(dump_stage(lowered(name, is_reduced=False)[0], "ptx"))
    for architecture in ("sm_80", "sm_90"):
        command = [
            "ptxas",
            "--verbose",
            f"--gpu-name={architecture}",
            source,
            "-o",
            tmp_path / "kernels.cubin",
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        spills = re.findall(r"(\d+) bytes spill", report)
        assert len(spills) >= 2 * source.read_text().count(".entry")
        assert set(spills) <= {"0"}


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_agrees_with_the_interpreter(seed, gpu):
    case = generate(seed)
    module, reference, host = fusel.parse(case.text), Host(), Host()
    try:
        program = compile_module(module, "cuda", callbacks=host.callbacks)
    except UnsupportedError as error:
        if "needs LAPACK" not in str(error):
            raise
        pytest.skip(str(error))
    exact, inexact = program(*case.arguments)
    expected = reference.interpret(module, *case.arguments)
    assert host.log == reference.log
    assert mismatch(exact, expected[0], exact=True) is None
    assert mismatch(inexact, expected[1]) is None
