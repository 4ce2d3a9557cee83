"""Whole models against what TensorFlow computed; tools/record_tensorflow_models.py made them."""

import json

import numpy as np
import pytest
from support.tensorflow_graphs import MODELS, unpack

import fusel.tf
from fusel.tf.execution import clusters

pytestmark = pytest.mark.filterwarnings("error")  # A cluster that fails to compile warns.


def replay(folder, jit_level):
    path = next(path for name in ("saved_model", "graph.pb") if (path := folder / name).exists())
    session, arrays = fusel.tf.Session(fusel.tf.load(path), jit_level), np.load(folder / "arrays.npz")
    for number, step in enumerate(json.loads((folder / "steps.json").read_text())):
        results = session.run(step["fetches"], {name: arrays[f"{number}/{name}"] for name in step["feeds"]})
        for name, result in zip(step["fetches"], results, strict=True):
            expected = arrays.get(f"{number}/{name}")
            if expected is None:
                assert result is None
            elif expected.dtype.kind == "S":
                assert result.tolist() == expected.tolist()
            else:
                np.testing.assert_allclose(result, expected, 2e-5, 2e-6, err_msg=name, strict=True)
    return session


@pytest.mark.parametrize("jit_level", [-1, 2])
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in MODELS.glob("*.zip") if path.stem not in ("composite", "from_jax"))
)
def test_a_model_computes_what_tensorflow_did(name, jit_level, tmp_path):
    summary = replay(unpack(name, tmp_path), jit_level).summary()
    if "recurrent" in name and jit_level == 2:  # Functional loops that read variables, or frozen v1 loops.
        assert len(summary.clusters) == 1
        assert set(summary.unclustered_op_histogram) <= {"VarHandleOp", "_Arg", "_Retval", "NoOp"}


def test_sparse_and_ragged_signatures_have_a_key_for_each_part(tmp_path):
    graph = fusel.tf.load(unpack("composite", tmp_path) / "saved_model")
    signature = graph.signatures["serving_default"]
    given = {
        "sparse/indices": [[0, 1]],
        "sparse/values": [3],
        "sparse/dense_shape": [2, 2],
        "ragged/values": [1, 2],
        "ragged/row_splits_0": [0, 0, 2],
    }
    results = fusel.tf.Session(graph).run(
        signature.outputs, {signature.inputs[key]: x for key, x in given.items()}
    )
    assert {key: x.tolist() for key, x in results.items()} == {
        "scaled/indices": [[0, 1]],
        "scaled/values": [6],
        "scaled/dense_shape": [2, 2],
        "shifted/values": [11, 12],
        "shifted/row_splits_0": [0, 0, 2],
    }


def test_a_jax_program_joins_its_cluster_and_serves_new_sizes_with_one_program(tmp_path, monkeypatch):
    modules, compile_module = [], clusters.compile_module
    monkeypatch.setattr(
        clusters, "compile_module", lambda m, **k: modules.append(m) or compile_module(m, **k)
    )
    [cluster] = replay(unpack("from_jax", tmp_path), 2).summary().clusters
    assert cluster.op_histogram == {"StatefulPartitionedCall": 1}
    # The first shape, the called function at the second, and one program for the rest.
    assert len(modules) == 3
