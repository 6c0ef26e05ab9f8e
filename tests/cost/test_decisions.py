"""Every decision of the default policy on the benchmark's workloads is pinned in `golden/`.

`EXPECTTEST_ACCEPT=1` rewrites the files. A difference needs an explanation, and a measurement if a site is newly fused.
"""

import os
from pathlib import Path

import pytest

from tests.support.decisions import GROUPS, decisions


def of_group(group):
    return [f"{name}: {line}" for name in GROUPS[group] for line in decisions(group, name) or ["no site"]]


@pytest.mark.parametrize(
    "group",
    [pytest.param(group, marks=[pytest.mark.slow, pytest.mark.once] * (group != "subgraphs")) for group in GROUPS],
)
def test_the_decisions_are_the_pinned_ones(group, pretending):
    golden, lines = Path(__file__).with_name("golden") / f"{group}.txt", pretending(of_group, group)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        golden.write_text("".join(line + "\n" for line in lines))
    assert lines == golden.read_text().splitlines()
