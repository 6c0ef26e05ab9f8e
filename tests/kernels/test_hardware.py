"""The table of cards, and what happens off it."""

import pytest
import torch

from benchmarks.models import randn
from benchmarks.subgraphs import rms
from fuse_kernels import hardware, resolve_h3_vae_operators
from fuse_pass.options import Options
from tests.support.graphs import rewritten
from tests.support.snippets import ROOT

CUDA = torch.device("cuda", 0)


def reason(**options):
    (site,) = rewritten(rms, randn(4096, 1024), options=Options(**options), fake_gpu=True).report.sites
    return site.reason if site.outcome == "left" else None


def test_the_manual_has_the_same_table():
    rows = [line.split(" | ") for line in (ROOT / "docs/hardware.md").read_text().splitlines() if line[2:3].isdigit()]
    rows = [[row[0][2:], *row[3:7], row[7][:-2]] for row in rows if row[0].startswith("|")]
    assert rows == [
        [
            "{}.{}".format(*card.capability),
            f"{card.shared_memory // 1024} KiB",
            *("yes" if flag else "no" for flag in (card.fp8, card.early_launch)),
            f"on an {card.measured_on}" if card.measured_on else "no",
            f"under torch {', '.join(card.exact_under)}" if card.exact_under else "no",
        ]
        for card in hardware.CARDS
    ]


def test_an_older_card_is_left_with_a_reason(card_of):
    card_of((7, 5))
    assert "compute capability 7.5 is below 8.0" in reason()


def test_rocm_is_left_with_a_reason(card_of, monkeypatch):
    card_of((9, 0))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "not built for ROCm" in hardware.unsupported(CUDA)
    assert resolve_h3_vae_operators(CUDA) is None


@pytest.mark.parametrize(("capability", "fp8", "early"), [((8, 7), False, False), ((9, 1), True, True)])
def test_a_card_with_no_row_runs_the_kernels_and_has_nothing_measured(card_of, capability, fp8, early):
    card_of(capability)
    assert hardware.card(CUDA) == hardware.Card(capability, fp8, early, hardware.SHARED_MEMORY)
    assert reason() is None
    assert "not established on compute capability {}.{}".format(*capability) in reason(exact=True)


def test_one_new_row_makes_a_card_exact_under_that_release_alone(card_of, monkeypatch):
    card_of((13, 0))
    monkeypatch.setattr(
        hardware, "CARDS", (*hardware.CARDS, hardware.Card((13, 0), True, True, 2**17, "new", ("7.1",)))
    )
    assert "not established" in hardware.inexact(CUDA)
    monkeypatch.setattr(torch, "__version__", "7.1.2+cu999")
    assert hardware.inexact(CUDA) is None
