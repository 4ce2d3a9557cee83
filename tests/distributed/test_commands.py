"""`fusel run` and `fusel verify` on groups, with threads and with real MPI ranks on this host."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.collectives import EVERY_KIND, every_kind
from support.groups import RandomGroup, all_reduce, looping, module, recv, send
from support.mpi import launch, needs_mpi

from fusel.cli import main

PARAMETER = "p = f32[2] parameter(0)"
FILES = {
    "a.hlo": module(PARAMETER, send("s", 1, "p"), all_reduce("sum", 2, "p")),
    "b.hlo": module(
        PARAMETER, recv("r", 1), all_reduce("sum", 2, "p"), "out = f32[2] multiply(sum, r_value)"
    ),
    "late.hlo": module(all_reduce("sum", 2), recv("r", 1)).replace(
        "recv(t)", "recv(t), control-predecessors={sum}"
    ),
    "early.hlo": module(send("s", 1), all_reduce("sum", 2, extra=", control-predecessors={s}")),
    "three.hlo": looping(3, send("s", 5)),
    "two.hlo": looping(2, recv("r", 5)),
    "fed.hlo": module(
        "f = (f32[2], token[]) infeed(t)", "v = f32[2] get-tuple-element(f), index=0", send("s", 1, "v")
    ),
    "waiting.hlo": module(recv("r", 1)),
    "every.hlo": EVERY_KIND,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    np.save("x.npy", np.float32([1, 2]))
    np.save("y.npy", np.float32([10, 20]))
    np.savez("keyed.npz", device1_p=np.float32([10, 20]), device0_p=np.float32([1, 2]))


def fusel(command):
    return CliRunner().invoke(main, command.split())


def over_mpi(ranks, command, **environment):
    return launch(ranks, "-m", "fusel", "run", "--mpi", *command.split(), **environment)


def saved(path="out.npz"):
    with np.load(path) as archive:
        return {key: archive[key].tolist() for key in archive}


@pytest.mark.parametrize(
    ("files", "verdict", "words"),
    [
        ("a.hlo b.hlo", "ok", "no deadlock on 2 devices"),
        ("a.hlo b.hlo --replicas 3", "ok", "no deadlock on 6 devices"),
        ("a.hlo", "invalid", "channel 1 has no recv to go with s (device 0, a.hlo:8)"),
        ("early.hlo late.hlo", "deadlock", "r (device 1, late.hlo:8) follows sum by a control edge"),
    ],
)
def test_verify_gives_a_verdict(files, verdict, words):
    result = fusel(f"verify --json {files}")
    report = json.loads(result.stdout)
    assert (report["verdict"], result.exit_code) == (verdict, verdict != "ok")
    assert words in report["message"]
    assert fusel(f"run {files}").exit_code == result.exit_code


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [("-i x.npy -i y.npy", [11, 44]), ("-i keyed.npz", [11, 44]), ("-i x.npy", [2, 8])],
)
def test_inputs_go_to_devices_in_order_by_key_or_to_all(inputs, expected):
    result = fusel(f"run a.hlo b.hlo {inputs} -o out.npz --check")
    assert "agree" in result.stdout
    assert saved()["device1_output0"] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [("-i x.npy -i x.npy -i x.npy", "take 1 + 1 arrays"), ("--profile", "on one device")],
)
def test_a_wrong_call_is_status_2(options, words):
    result = fusel(f"run a.hlo b.hlo {options}")
    assert (result.exit_code, words in result.stderr) == (2, True)


@needs_mpi
def test_every_collective_gives_the_same_bits_over_mpi():
    xs = list(np.random.default_rng(0).standard_normal((4, 4, 6), np.float32))
    np.savez("xs.npz", *xs)
    result = over_mpi(4, "every.hlo --replicas 4 -i xs.npz -o out.npz")
    assert (result.returncode, result.stdout.count("device0_output0")) == (0, 1), result.stderr
    assert saved() == {
        f"device{device}_output{number}": np.asarray(value).tolist()
        for device in range(4)
        for number, value in enumerate(every_kind(xs, device))
    }


@needs_mpi
def test_mpi_for_one_thread_only_is_refused():
    result = over_mpi(1, "a.hlo", MPI4PY_RC_THREAD_LEVEL="funneled")
    assert "fusel needs the thread level 'serialized'" in result.stderr


@needs_mpi
def test_the_python_interface_gives_every_rank_all_results_even_after_a_failed_run():
    groups = [texts for seed in range(20) if len(texts := RandomGroup(seed, disorder=0).texts) == 2][:3]
    Path("groups.json").write_text(json.dumps(groups))
    script = """if True:
        import json, numpy, fusel
        from fusel.distributed.running import job
        job._MESSAGE_BYTES = 3  # Every array goes in parts, as one of 2 GiB has to.
        failing = fusel.ModuleGroup(map(fusel.load, ["fed.hlo", "waiting.hlo"]))
        try:
            failing.run(from_host=lambda *_: 1 / 0, mpi=True)
        except fusel.FuselError as error:
            print(error)
        for texts in json.load(open("groups.json")):
            group = fusel.ModuleGroup(texts)
            for _ in range(2):
                numpy.testing.assert_array_equal(group.run(mpi=True), group.run())
        print("same")
    """
    result = launch(2, "-c", script)
    assert result.stdout.count("device 0 failed: ZeroDivisionError") == 2
    assert (len(groups), result.stdout.count("same")) == (3, 2), result.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "files", "timeout", "status", "words"),
    [
        (2, "three.hlo two.hlo", "", 1, "device 0 waits at s (send on channel 5, three.hlo:"),
        (2, "three.hlo two.hlo", "0.3", 1, "s: it waits at s (send on channel 5"),
        (2, "waiting.hlo fed.hlo", "", 1, "device 1 failed: f (infeed"),
        (1, "a.hlo b.hlo", "", 2, "the group needs 2 MPI ranks, but the job has 1"),
    ],
)
def test_an_mpi_job_that_cannot_finish_ends_with_its_cause(ranks, files, timeout, status, words):
    result = over_mpi(ranks, files, FUSEL_MPI_TIMEOUT=timeout)
    assert (result.returncode, result.stderr.count(words)) == (status, 1), result.stderr
    assert "Traceback" not in result.stderr
