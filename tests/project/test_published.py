"""The manual's tables and chart say what the committed results say."""

import json
import re

import pytest

from benchmarks import chart, publish, results, tables
from benchmarks.models import MODELS
from benchmarks.subgraphs import SUBGRAPHS


def test_every_model_and_subgraph_has_results_with_its_rivals_and_a_row_or_is_listed_as_unmeasured():
    found = results.load()
    unmeasured = re.findall(r"`(\w+)`", tables.PAGE.read_text().split(tables.UNMEASURED)[1].partition(".")[0])
    assert sorted([*found, *unmeasured]) == sorted([*MODELS, *SUBGRAPHS]) == sorted(tables.SHOWN)
    assert publish.lacking(found) == []


def test_the_tables_follow_the_results():
    page, found = tables.PAGE.read_text(), results.load()
    assert tables.rewritten(page, found) == page
    found["flux"][results.STOCK]["gpu_us"], found["flux"][results.OURS]["gpu_us"] = 30e3, 20e3
    assert "| 30.0 → 20.0 | 1.50\N{MULTIPLICATION SIGN} (1.025) |" in tables.rewritten(page, found)


def test_the_chart_follows_the_results():
    texts, found = re.findall(r">([^<>]+)</text>", chart.CHART.read_text()), chart.models(results.load())
    assert [text for text in texts if text in MODELS] == list(found) != []
    assert [text for text in texts if "\N{MULTIPLICATION SIGN}" in text] == list(map(chart.label, found.values()))


@pytest.mark.parametrize(
    ("gpu", "clock", "remark"),
    [
        (90, 90, ""),
        (99, 101, "a tie"),
        (90, 100, "a tie on the clock"),
        (60, 99, "bound by the host"),
        (60, 105, "slower"),
        (105, 100, "slower"),
    ],
)
def test_the_chart_tells_a_gain_from_a_tie_and_a_loss(gpu, clock, remark):
    rows = {results.STOCK: {"gpu_us": 100, "us": 100}, results.OURS: {"gpu_us": gpu, "us": clock}}
    assert chart.label(rows).partition(": ")[2] == remark


@pytest.mark.parametrize(
    ("backend", "row", "message"),
    [
        ("inductor@tuned", {"failed": "..."}, "no time for gate_add under inductor@tuned"),
        ("floor", {}, "no time for gate_add under floor"),
        ("eager", {"us": 1.0, "card": "NVIDIA H200", "torch": "2.1.0"}, "would mix torch 2.1.0"),
    ],
)
def test_results_that_do_not_fit_are_not_published(backend, row, message, tmp_path, monkeypatch, capsys):
    given = tmp_path / "given.json"
    given.write_text(json.dumps({"gate_add": results.load()["gate_add"] | {backend: row}}))
    for module, name in ((results, "FILE"), (chart, "CHART"), (tables, "PAGE")):
        monkeypatch.setattr(module, name, tmp_path / name)
    monkeypatch.setattr("sys.argv", ["publish", str(given)])
    with pytest.raises(SystemExit):
        publish.main()
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [given]
