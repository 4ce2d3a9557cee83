import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.compiled import normal
from support.exports import STRICT_C, needs_gcc

import fusel
from fusel.native.target import host_target

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_training_lowers_the_loss_as_it_does_under_xla(capsys):
    theirs, ours = re.findall(r"loss (\S+) -> (\S+)", output_of("train_mlp.py", capsys))
    assert ours[0] == theirs[0]
    assert float(ours[1]) < 0.05
    assert abs(float(ours[1]) - float(theirs[1])) < 0.005


def test_the_pendulum_keeps_its_energy(capsys):
    assert "energy -0.540 -> -0.540" in output_of("pendulum.py", capsys)


def test_softmax_gives_the_proportions(capsys):
    assert output_of("run_hlo.py", capsys).count("[0.1 0.2 0.3 0.4] [0.25 0.25 0.25 0.25]") == 2


def test_data_parallel_training_matches_one_device(capsys):
    assert "the weights match" in output_of("data_parallel.py", capsys)


def test_the_pipeline_matches_one_device(capsys):
    assert "match the result on one" in output_of("pipeline.py", capsys)


@needs_gcc
@pytest.mark.skipif(host_target().is_x86 and not host_target().has("avx2"), reason="needs x86-64-v3")
def test_the_sentence_encoder_gives_c_what_it_gives_python(tmp_path):
    """With the embeddings alone, which are random."""
    folder, pieces = EXAMPLES / "sentence_encoder", ["[UNK]", "[CLS]", "[SEP]", "cat", "##s", "!"]
    example = runpy.run_path(str(folder / "export.py"))
    sizes = {"word": len(pieces), "position": 256, "token_type": 2}
    weights = {f"embeddings.{name}_embeddings.weight": normal(size, 32) for name, size in sizes.items()}
    weights |= {f"embeddings.LayerNorm.{name}": normal(32, seed=len(name)) for name in ("weight", "bias")}
    command = ["gcc", *STRICT_C, "-I.", folder / "similar.c", example["export"](weights, tmp_path), "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    printed = subprocess.check_output(["./a.out", "vocab.txt", "Cats!", "dog " * 20], cwd=tmp_path).split()
    encode = fusel.jit(lambda ids, count: example["encode"](weights, ids, count))
    first, other = (
        encode(np.int32(ids + [0] * (22 - len(ids))), len(ids))
        for ids in ([1, 3, 4, 5, 2], [1, *[0] * 20, 2])
    )
    assert (float(printed[0]), printed[1]) == (pytest.approx(np.dot(first, other), abs=1e-3), b"22")
