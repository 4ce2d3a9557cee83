"""Loading models, refusing damaged ones, and the two commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.tensorflow_graphs import Sketch, unpack

import fusel.tf
from fusel.cli import main
from fusel.errors import FuselError
from fusel.tf.loading.models import _restore_originals

ROOT = Path(__file__).parents[2]
TEXT = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: -1 } dim { size: 3 } } } } }
node { name: "c" op: "Const" experimental_debug_info { original_node_names: "c" }
       attr { key: "dtype" value { type: DT_FLOAT } } attr { key: "value" value {
       tensor { dtype: DT_FLOAT tensor_shape { dim { size: 3 } } float_val: 1 float_val: 2 } } } }
node { name: "a" op: "Mul" input: "x" input: "c" }
node { name: "b" op: "Neg" input: "a" }
node { name: "axis" op: "Const" attr { key: "dtype" value { type: DT_INT32 } }
       attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 1 } } } }
node { name: "sum" op: "Sum" input: "b:0" input: "axis" }
node { name: "abs" op: "Abs" input: "sum" }
node { name: "y" op: "AsString" input: "abs" attr { key: "precision" value { i: 1 } } }
versions { producer: 2000 }
"""


@pytest.fixture
def text_model(tmp_path):
    (tmp_path / "model.pbtxt").write_text(TEXT)
    return tmp_path / "model.pbtxt"


def invoke(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_short_list_of_values_repeats_its_last(text_model):
    assert fusel.tf.load(text_model).nodes["c"].attrs["value"].tolist() == [1, 2, 2]


@pytest.mark.parametrize(("name", "content", "message"), [
    ("model.keras", b"PK\x03\x04", r"Keras archive.*\.export\("),
    ("weights.bin", b"\x89HDF\r\n\x1a\n", "Keras archive"),
    ("empty.pb", b"", "holds no nodes"),
    ("cut.pb", b"\x0a\x20\x0a\x01x", "truncated"),
    ("cut.pbtxt", TEXT[:100].encode(), "text form"),
    ("twice.pbtxt", 2 * b'node { name: "x" op: "NoOp" }', "two nodes are named 'x'"),
    ("loose.pbtxt", b'node { name: "x" op: "Neg" input: "w:1" }', "takes 'w', which is not in the graph"),
    ("long.pbtxt", TEXT.replace("size: 3 } } float", "size: 1 } } float").encode(), "lists 2 values"),
])  # fmt: skip
def test_a_bad_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FuselError, match=message):
        fusel.tf.load(tmp_path / name)


def flipped(content):
    return content[:9] + bytes([content[9] ^ 1]) + content[10:]


@pytest.mark.parametrize(("name", "damage", "message"), [
    ("variables/variables.data-00000-of-00001", flipped, "checksum of '.*' does not match"),
    ("variables/variables.data-00000-of-00001", lambda content: content[:20], "truncated"),
    ("variables/variables.index", flipped, "checksum of a block"),
    ("variables/variables.index", lambda content: content[:-3], "truncated"),
    ("variables/variables.index", None, "copy the checkpoint"),
    ("saved_model.pb", lambda content: content[:999], "truncated"),
    ("saved_model.pb", None, "not a SavedModel"),
])  # fmt: skip
def test_a_damaged_saved_model_is_refused(name, damage, message, tmp_path):
    file = unpack("text", tmp_path) / "saved_model" / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(FuselError, match=message):
        fusel.tf.load(tmp_path / "saved_model")


def test_a_graph_with_changed_bytes_runs_or_is_refused(tmp_path):
    content, generator = (unpack("lists", tmp_path) / "graph.pb").read_bytes(), np.random.default_rng(0)
    step, refused = json.loads((tmp_path / "steps.json").read_text())[0], 0
    for _ in range(60):
        changed = bytearray(content)
        changed[generator.integers(len(content))] ^= 1 << generator.integers(4)
        (tmp_path / "graph.pb").write_bytes(changed)
        try:
            fusel.tf.Session(fusel.tf.load(tmp_path / "graph.pb"), -1).run(
                step["fetches"], {"x": np.eye(4, 2)}
            )
        except FuselError:
            refused += 1
    assert 0 < refused < 60


def test_run_takes_a_signature_with_named_inputs(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array(["cat", "dog"]))
    model = unpack("text", tmp_path) / "saved_model"
    invoke("run", model, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--check")
    assert np.load(tmp_path / "out.npz")["distinct"].tolist() == [b"cat", b"dog"]
    assert "it has serving_default" in invoke("run", model, "--signature", "train", status=2).stderr
    np.savez(tmp_path / "in.npz", words=np.array(["cat"]))
    assert "the model takes x" in invoke("run", model, "-i", tmp_path / "in.npz", status=2).stderr


def test_run_fetches_what_a_graph_leaves_unused_unless_told(text_model, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1, 3), np.float32))
    assert invoke("run", text_model, "-i", tmp_path / "x.npy").stdout == "y: string[1] = [b'5.0']\n"
    assert invoke("run", text_model, "--fetch", "sum").stdout.startswith("sum: f32[1] = ")


def test_cluster_gives_a_reason_for_every_other_node(text_model):
    report = json.loads(invoke("cluster", text_model, "--json").stdout)
    assert report["clustered_node_count"] == 6
    assert {node["op"]: node["reason"] for node in report["unclustered_nodes"]} == {
        "_Arg": "it is an input",
        "AsString": "HLO has no string type",
        "_Retval": "it is an output",
    }


@pytest.mark.parametrize("name", ["marked.pb", "marked.pbtxt"])
def test_a_marked_graph_is_written_and_then_summarised_as_it_is(name, text_model, tmp_path, monkeypatch):
    invoke("cluster", text_model, "-o", tmp_path / name)
    attrs = fusel.tf.load(tmp_path / name).nodes["sum"].attrs
    assert attrs == {
        "_XlaCluster": b"cluster_0",
        "_XlaCompileTimeConstantInputs": [b"reduction_indices"],
        "_XlaHasReferenceVars": False,
    }
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=-1")
    assert "cluster 0 size 6\n" in invoke("cluster", tmp_path / name).stdout


def test_the_debug_flag_dumps_the_marked_graph(text_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_clustering_debug --tf_xla_always_defer_compilation")
    monkeypatch.setenv("TF_DUMP_GRAPH_PREFIX", str(tmp_path))
    fusel.tf.Session(fusel.tf.load(text_model)).run("y:0", {"x": np.ones((1, 3))})
    [dump] = tmp_path.glob("mark_for_compilation*.pbtxt")
    assert "cluster_0" in dump.read_text()


def test_the_list_of_ops_in_the_docs_is_current():
    subprocess.run([sys.executable, ROOT / "tools" / "generate_tensorflow_doc.py", "--check"], check=True)


@pytest.mark.parametrize(("ending", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_text_graph_is_recognised_by_its_content(ending, encoding, tmp_path):
    lines = [
        "# Up to this version, an empty shape means any.",
        "versions { producer: 21 }",
        'node { name: "x" op: "Placeholder" attr { key: "shape" value { shape {} } } }  # Its input.',
        'node { name: "y" op: "Neg" input: "x" }',
    ]
    (path := tmp_path / "graph.h5").write_bytes(ending.join(lines).encode(encoding))
    assert fusel.tf.Session(fusel.tf.load(path)).run("y:0", {"x": [1.0, 2.0]}).tolist() == [-1, -2]


def test_a_keras_variable_is_restored_through_the_copy_that_was_saved_in_its_place():
    g = Sketch()
    original, copy = g.variable("kernel"), g.variable("Variable")
    read = g.op("ReadVariableOp", original)
    g.op("AssignVariableOp", copy, read)
    graph, restore = g.graph, g.op("AssignVariableOp", copy, g.const(5.0))
    graph.initializers.append((restore, {}))
    _restore_originals(graph, restore)
    assert fusel.tf.Session(graph).run(f"{read}:0") == 5


@pytest.mark.parametrize("name", ["MODEL.PBTXT", "graph.txt", "graph"])
def test_the_command_tells_a_text_graph_by_its_content(name, tmp_path):
    typed = 'attr { key: "dtype" value { type: DT_FLOAT } }'
    value = 'attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape { } float_val: 7 } } }'
    text = f'# A constant.\r\nnode {{ name: "c" op: "Const" {typed} {value} }}\r\n'
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    invoke("run", tmp_path / name, "--fetch", "c", "-o", tmp_path / "out.npz")
    assert list(np.load(tmp_path / "out.npz").values()) == [7]


def test_a_computation_named_node_is_hlo(tmp_path):
    (tmp_path / "program").write_text("node { ROOT c = f32[] constant(7) }")
    invoke("run", tmp_path / "program", "-o", tmp_path / "out.npz")
    assert list(np.load(tmp_path / "out.npz").values()) == [7]
