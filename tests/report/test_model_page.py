import pytest
from click.testing import CliRunner
from support.pages import diamond, facts, figures, pane_nodes, tables
from support.tensorflow_graphs import unpack

from fusel.cli import main
from fusel.cli.pages import explain_model


@pytest.fixture
def path(tmp_path):
    (tmp_path / "diamond.pbtxt").write_text(diamond())
    return str(tmp_path / "diamond.pbtxt")


def colours(page):
    groups = {}
    for name, node in pane_nodes(page, 0).items():
        if node.colour is not None:
            groups.setdefault(node.colour, []).append(name)
    return sorted(groups.values())


CLUSTERS = [["a0", "a1", "a2", "a3"], ["b0", "b1", "b2", "b3", "b4"]]


def test_each_cluster_has_a_colour_and_is_one_node_as_the_model_runs(path):
    page = explain_model(path, None, ())
    assert colours(page) == CLUSTERS
    units = pane_nodes(page, 1)
    assert {list(units)[number] for number in units["cluster_1"].inputs} == {"cluster_0", "unique"}


def test_a_node_that_stayed_out_and_the_clusters_beside_it_give_the_reason(path):
    page = explain_model(path, None, ())
    (reason,) = facts(pane_nodes(page, 0)["unique"])["Why it is in no cluster"]
    assert {"Node": "unique", "Operation": "Unique", "Function": "main", "Reason": reason} in tables(
        page, "Left out"
    )[0]
    assert facts(pane_nodes(page, 1)["cluster_1"])["Neighbours that stayed out"] == ["unique", reason]


def test_clusters_that_touch_say_why_they_are_apart(path):
    page = explain_model(path, None, ())
    (boundary,) = tables(page, "Clusters")[1]
    assert (boundary["From"], boundary["To"]) == ("a3", "b0") and "cycle" in boundary["Reason"]
    assert facts(pane_nodes(page, 1)["cluster_0"])["Why it is apart from cluster_1"] == [
        "b0",
        boundary["Reason"],
    ]


def test_the_page_opens_at_a_function_that_has_clusters(tmp_path):
    assert colours(explain_model(str(unpack("text", tmp_path) / "saved_model"), None, ()))


def test_a_fetch_leaves_out_what_it_does_not_need(path):
    assert colours(explain_model(path, None, ["a3:0"])) == CLUSTERS[:1]


def test_a_marked_graph_is_shown_as_it_is(path, tmp_path, monkeypatch):
    marked = str(tmp_path / "marked.pb")
    assert CliRunner().invoke(main, ["cluster", path, "-o", marked]).exit_code == 0
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_min_cluster_size=100")
    assert figures(explain_model(path, None, ()))["clusters"] == "0"
    assert colours(explain_model(marked, None, ())) == CLUSTERS


def test_an_output_is_named_by_its_tensor(tmp_path):
    (tmp_path / "graph.pbtxt").write_text(diamond())
    page = explain_model(str(tmp_path / "graph.pbtxt"), None, ["b4:0"])
    assert [node.name for graph in page.graphs for node in graph.nodes if node.op == "output"] == ["b4:0"] * 2
