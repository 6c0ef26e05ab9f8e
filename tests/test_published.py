"""The manual's tables and chart say what the committed results say."""

import json
import re

import pytest

from benchmarks import chart, publish, results, tables
from benchmarks.models import MODELS
from benchmarks.subgraphs import SUBGRAPHS


def test_every_model_and_subgraph_has_results_with_its_rivals_and_a_row():
    found = results.load()
    assert found.keys() == MODELS.keys() | SUBGRAPHS.keys() == tables.SHOWN
    assert [each for name, rows in found.items() for each in publish.lacking(name, rows)] == []


def test_the_tables_follow_the_results():
    page, found = tables.PAGE.read_text(), results.load()
    assert tables.rewritten(page, found) == page
    found["flux"][results.STOCK]["gpu_us"], found["flux"][results.OURS]["gpu_us"] = 30e3, 20e3
    assert "| 30.0 → 20.0 | 1.50\N{MULTIPLICATION SIGN} (1.025) |" in tables.rewritten(page, found)


def test_the_chart_follows_the_results():
    texts, found = re.findall(r">([^<>]+)</text>", chart.CHART.read_text()), chart.speedups()
    assert [text for text in texts if text in MODELS] == list(found) != []
    assert [text for text in texts if "\N{MULTIPLICATION SIGN}" in text] == [
        chart.label(*pair) for pair in found.values()
    ]


def test_a_failed_run_is_not_published(tmp_path, monkeypatch, capsys):
    failed, before = tmp_path / "results.json", results.FILE.read_text()
    failed.write_text(json.dumps({"gate_add": results.load()["gate_add"] | {"inductor@tuned": {"failed": "..."}}}))
    monkeypatch.setattr(results, "FILE", tmp_path / "kept.json")
    results.FILE.write_text(before)
    monkeypatch.setattr("sys.argv", ["publish", str(failed)])
    with pytest.raises(SystemExit):
        publish.main()
    assert "no time for gate_add under inductor@tuned" in capsys.readouterr().err
    assert results.FILE.read_text() == before
