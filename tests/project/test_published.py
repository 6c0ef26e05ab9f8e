"""The manual's tables and chart say what the committed results say."""

import json
import re

import pytest

from benchmarks import chart, publish, results, tables
from benchmarks.models import MODELS
from benchmarks.subgraphs import SUBGRAPHS


def test_every_model_and_subgraph_has_results_with_its_rivals_from_one_card():
    found = results.load()
    assert found.keys() == tables.SHOWN >= {*MODELS, *SUBGRAPHS}
    assert publish.lacking(found) == []
    assert len(results.settings(found)) == 1


def test_the_tables_follow_the_results():
    page, found = tables.PAGE.read_text(), results.load()
    assert tables.rewritten(page, found) == page
    found["flux"][results.STOCK]["us"], found["flux"][results.OURS]["us"] = 30e3, 20e3
    assert "| `flux` | 30.0 | 20.0 | 1.50 (1.07) |" in tables.rewritten(page, found)


def test_the_chart_follows_the_results():
    texts, found = re.findall(r">([^<>]+)</text>", chart.CHART.read_text()), chart.models(results.load())
    assert [text for text in texts if text in MODELS] == list(found) != []
    assert [text for text in texts if "\N{MULTIPLICATION SIGN}" in text] == list(map(chart.label, found.values()))


@pytest.mark.parametrize(
    ("gpu", "interval", "remark"),
    [
        (90, (1.01, 1.2), ""),
        (90, (0.99, 1.2), "a tie"),
        (50, (1.01, 1.2), "bound by the host"),
        (90, (0.9, 0.99), "slower"),
    ],
)
def test_the_chart_tells_a_gain_from_a_tie_and_a_loss(gpu, interval, remark):
    rows = {results.STOCK: {"us": 100}, results.OURS: {"gpu_us": gpu, "us": 90, "interval": interval}}
    assert chart.label(rows).partition(", ")[2] == remark


@pytest.mark.parametrize(
    ("backend", "row", "message"),
    [
        ("inductor@tuned", {"failed": "..."}, "no time for gate_add under inductor@tuned"),
        ("floor", {}, "no time for gate_add under floor"),
        ("eager", {"us": 1.0, "card": "NVIDIA H200", "torch": "2.1.0"}, "torch 2.1.0"),
        ("eager", {"us": 1.0, "card": "NVIDIA A100", "torch": "2.11.0"}, "would mix NVIDIA A100"),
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
