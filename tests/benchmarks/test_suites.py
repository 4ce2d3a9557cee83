"""The benchmark suites register their workloads, and the figures that sum them up are right."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import chart
import numpy as np
import peers
import pytest
import results
import run
import tables
from results import Figures, Row
from suites import SUITES
from suites.registry import MissingLibraryError
from timing import check


def row(suite, label, run=1, compiling=1, temporaries=(0, 0), **others):
    xla, fusel = Figures(run * 0.5, compiling * 0.25, temporaries[0]), Figures(0.5, 0.25, temporaries[1])
    return Row(suite, label, "a machine", xla, fusel, **others)


ROWS = [
    row("kernels", "a/first", run=0.5, compiling=1, temporaries=(0, 0), floor_seconds=0.125),
    row("kernels", "a/second", run=2, compiling=3, temporaries=(3 << 20, 1 << 20), floor_seconds=0.125),
    row("kernels", "a/third", run=64, compiling=9, temporaries=(1 << 30, 0), floor_seconds=0.125),
    Row("kernels", "a/wrong", "a machine", failure="integers differ"),
    row("parallel", "b/spread", run=3, one_thread_seconds=0.75),
    row("networks", "c/whole", run=1.25),
    Row("libraries", "d/absent", "a machine", missing_library="mujoco"),
]


def test_every_suite_registers_its_workloads():
    counts = {name: len(suite.workloads) for name, suite in SUITES.items()}
    assert counts == {"networks": 16, "libraries": 17, "kernels": 32, "operations": 148, "parallel": 10}


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(MissingLibraryError, match=r"^blackjax$"):
        SUITES["libraries"].workloads["blackjax_nuts"].build()


def test_the_seed_moves_the_sizes_of_operations(monkeypatch):
    def shapes(seed):
        monkeypatch.setenv("OPERATIONS_SEED", seed)
        return [x.shape for x in SUITES["operations"].workloads["square_f32"].build().arguments]

    assert shapes("0") == shapes("0") != shapes("1")


def test_the_summary_counts_only_what_was_measured():
    lines = tables.summary(ROWS).splitlines()
    assert [line for line in lines if line.startswith("| ")][1:] == [
        "| Networks | 1 | **1.25** | 1.25 | 1.25 | 1.00 | 1.00 |",
        "| Kernels | 3 | **4.00** | 2.00 | 0.50 | 3.00 | 3.00 |",
        "| Parallel programs | 1 | **3.00** | 3.00 | 3.00 | 1.00 | 1.00 |",
        "| Parallel programs, beside fusel on one thread | 1 | **1.50** | 1.50 | 1.50 |  |  |",
    ]
    assert "Skipped: d/absent (needs mujoco)." in lines
    assert "FAILED, and left out of the figures: a/wrong." in lines


def test_each_figure_has_a_column():
    for each in filter(lambda row: row.is_measured, ROWS):
        rule = tables.suite_header(SUITES[each.suite]).splitlines()[-1]
        assert tables.suite_line(each).count("|") == rule.count("|")


def test_the_ratio_to_the_peers_is_that_to_the_faster_one():
    rows = [(1, {"ONNX Runtime": 8, "OpenVINO": 4}), (2, {"ONNX Runtime": 1}), (1, {"OpenVINO": 4})]
    assert peers.summary(rows).splitlines()[2:] == [
        "| The faster peer | 3 | **2.00** | 4.00 | 0.50 |",
        "| ONNX Runtime | 2 | **2.00** | 4.25 | 0.50 |",
        "| OpenVINO | 2 | **4.00** | 4.00 | 4.00 |",
    ]


def test_saved_rows_give_the_same_summary_and_a_later_file_wins(tmp_path, monkeypatch, capsys):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    results.save([replace(ROWS[0], xla=ROWS[2].xla), *ROWS[1:]], first)
    results.save(ROWS[:1], second)
    monkeypatch.setattr(sys, "argv", ["run.py", "--load", str(first), str(second)])
    assert run.main() == 1
    assert capsys.readouterr().out.endswith(tables.summary(ROWS) + "\n")


def test_the_chart_leads_with_whole_programs():
    texts = [element.text for element in ElementTree.fromstring(chart.draw(ROWS))]
    assert texts.index("c/whole") < texts.index("Kernels (3)")
    assert "a/first" not in texts


@pytest.mark.parametrize(
    "result, reference",
    [
        (np.int32([1, 2]), np.int32([1, 3])),
        (np.float64([1]), np.float32([1])),
        (np.float32([1, np.nan]), np.float32([1, 2])),
        (np.float32([1, 2]), np.float32([1, np.inf])),
        (np.float64([1 + 1e-7]), np.float64([1])),
        (np.float32([1.001] + [1] * 10_000), np.ones(10_001, np.float32)),
    ],
)
def test_a_wrong_result_is_refused(result, reference):
    check(reference, reference)
    with pytest.raises(AssertionError):
        check(result, reference)
