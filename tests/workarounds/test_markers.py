"""A cache that holds a marker at first and a tensor later, which Dynamo cannot compare before torch 2.13."""

import pytest
import torch
import torch.nn.functional as F

import fuse_pass

BREAKS = torch.__version__ < "2.13"


def step(x, cached, marker):
    y = x.sin()
    return F.silu(F.group_norm(y if cached == marker else y + cached, 2))


def frames(x, marker):
    cached = marker
    for frame in x:
        cached = step(frame, cached, marker)
    return cached


@pytest.mark.parametrize("marker", ["first", None])
def test_a_function_that_was_whole_stays_whole(marker):
    x = torch.randn(2, 4, 5)
    compiled = torch.compile(step, backend="fuse_pass", fullgraph=True)
    for cached in (marker, torch.randn(2, 4, 5)):
        torch.testing.assert_close(compiled(x, cached, marker), step(x, cached, marker))


def test_the_loop_around_it_is_traced_as_for_any_backend():
    assert not fuse_pass.explain(frames, torch.randn(1, 2, 4, 5), "first").graph_breaks
    report = fuse_pass.explain(frames, torch.randn(5, 2, 4, 5), "first")
    assert report.found["norm_act"] == (2 if BREAKS else 5)
    assert [each.eager for each in report.graph_breaks] == [True] * BREAKS


def test_compare_measures_what_the_backend_does_alone():
    x = torch.randn(3, 2, 4, 5)
    with torch.no_grad():
        alone, comparison = fuse_pass.explain(frames, x, "first"), fuse_pass.compare(frames, x, "first")
    assert (comparison.report.found, comparison.report.graph_breaks) == (alone.found, alone.graph_breaks)


@pytest.mark.skipif(not BREAKS, reason="every backend traces the comparison")
def test_another_backend_is_traced_as_before():
    x = torch.randn(2, 4, 5)
    fuse_pass.explain(step, x, "first", "first")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="non-Tensor"):
        torch.compile(step, backend="eager", fullgraph=True)(x, x + 1, "first")


def test_other_comparisons_keep_their_meaning():
    def fn(x, other):
        return torch.as_tensor(x == other) * x

    x, compiled = torch.tensor([1.0, 2.0]), torch.compile(fn, backend="fuse_pass")
    for other in (torch.tensor([1.0, 3.0]), 2, "2", None):
        assert torch.equal(compiled(x, other), fn(x, other))
