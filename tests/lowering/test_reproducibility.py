"""Torch's switches for results that repeat: deterministic algorithms and, in newer releases, `batch_invariant`."""

import contextlib

import pytest
import torch

import fuse_pass
from benchmarks.subgraphs import half_split, rms
from fuse_kernels import fused_k_indexer_norm_rope_store
from fuse_pass import FusedBackend
from tests.support.checking import Trap, check
from tests.support.direct import arguments
from tests.support.graphs import rewritten

HAS_BATCH_INVARIANT = hasattr(torch._inductor.config, "batch_invariant")


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def store(k, cos, sin, slots, keys):
    keys[slots] = half_split(rms(k), cos, sin)


def store_arguments(tokens):
    tables = torch.randn(tokens, 1, 32), torch.randn(tokens, 1, 32)
    return torch.randn(tokens, 8, 32), *tables, torch.arange(tokens) % 4, torch.randn(8, 8, 32)


def test_a_store_by_indices_is_left_to_aten_when_deterministic():
    with deterministic():
        assert rewritten(store, *store_arguments(16)).work == ["qk_norm_rope", "index_put", "copy_"]
    assert "index_put" not in rewritten(store, *store_arguments(4)).work


@pytest.mark.gpu
def test_repeated_slots_when_deterministic():
    args = tuple(arg.cuda() for arg in store_arguments(16384))
    check(Trap(store, [args] * 2, context=deterministic), "fuse_pass")


def test_the_last_token_of_a_slot_wins_in_a_direct_store_when_deterministic(calls):
    given = arguments([3, 7, 3, -1, 3, 7])
    want = given | {"cache": given["cache"].clone(), "out_cache_loc": torch.tensor([-1, -1, -1, -1, 3, 7])}
    fused_k_indexer_norm_rope_store(**want)
    with deterministic():
        fused_k_indexer_norm_rope_store(**given)
    assert calls[-1].inputs[-1].tolist() == want["out_cache_loc"].tolist()
    assert torch.equal(given["cache"], want["cache"])


@pytest.mark.skipif(not HAS_BATCH_INVARIANT, reason="this release has no such option")
def test_no_site_is_fused_when_batch_invariant():
    with torch.no_grad(), fuse_pass.record() as report:
        torch.compile(rms, backend=FusedBackend(force=True), options={"batch_invariant": True})(torch.randn(4, 64))
    (site,) = report.sites
    assert site.outcome == "left"
    assert site.reason.startswith("batch_invariant is set")
