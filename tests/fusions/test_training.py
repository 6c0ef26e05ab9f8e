"""In a graph with gradients, attention is rewritten with its backward pass, and what needs no gradient is fused."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import checkpoint

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import rms
from fuse_kernels import hardware
from fuse_pass._torch.decompositions import Table
from fuse_pass.options import Options
from fuse_pass.passes import driver
from tests.support.attending import CAUSAL, REPEATS, places, sdpa
from tests.support.attention import padded, qkv
from tests.support.checking import F32, Trap, check, compare

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def trained(fn, *args, force=True):
    """Check values and gradients. Return the report, and each attention call's key heads and whether it has a mask."""
    seen, options = [], Options(force=force)

    def partition(module, inputs, **others):
        seen.append(driver.run(module.graph, options, training=True))
        calls = [node for node in module.graph.nodes if node.target in (FORWARD, BACKWARD)]
        keys = [node.args[1 + (node.target is BACKWARD)].meta["val"].shape[1] for node in calls]
        seen.append([(heads, "attn_mask" in node.kwargs) for heads, node in zip(keys, calls, strict=True)])
        module.recompile()
        return default_partition(module, inputs, **others)

    table = Table(options.kept_whole)
    backend = aot_autograd(fw_compiler=lambda module, _: module, partition_fn=partition, decompositions=table)
    check(Trap(fn, [args], grad=True), backend)
    return seen


def learning(*tensors):
    return tuple(x.requires_grad_() for x in tensors)


def causal(q, k, v, repeat=REPEATS["expand"]):
    return sdpa(q, repeat(k, 3), repeat(v, 3), CAUSAL["packed"](*places(q, k)))


def test_both_passes_lose_the_repeat_and_the_mask():
    report, calls = trained(causal, *learning(*qkv(2, 6, 2, 20, 20, dtype=F32)))
    assert [site.absorbed for site in report.sites] == ["grouped heads + causal mask"]
    assert calls == [(2, False), (2, False)]


def test_a_mask_from_data_stays_in_both():
    def fn(q, k, v, mask):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    q, k, v = qkv(2, 4, 2, 1, 200, dtype=F32)
    assert trained(fn, q, *learning(k), v, padded(2, 1, 200))[1] == [(2, True), (2, True)]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_the_graph", [False, True])
def test_a_cache_may_be_overwritten_before_the_backward_pass(in_the_graph, where):
    def step(q, keys, values):
        result = causal(q, keys, values)
        keys[:, :, : 10 * in_the_graph] = 3
        return result

    def gradient(fn):
        torch.manual_seed(0)
        q, keys, values = (x.to(where) for x in qkv(1, 6, 2, 20, 20))
        result = fn(*learning(q), keys, values)
        values.zero_()
        return torch.autograd.grad(result, q, torch.ones_like(result))[0]

    with fuse_pass.record() as report:
        got = gradient(torch.compile(step, backend=fuse_pass.FusedBackend(force=True)))
    compare("gradient", got, gradient(step), 0.05)
    assert report.fused == {"attention": 1}


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


def test_a_backward_function_behind_the_repeat_still_gets_each_heads_gradient():
    def fn(q, k, v):
        return causal(q, k, v, lambda x, n: ClipsGradient.apply(x.repeat_interleave(n, 1)))

    assert trained(fn, *learning(*qkv(1, 6, 2, 20, 20, dtype=F32)))[1][-1] == (6, False)


@pytest.mark.many
@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.once
def test_the_whole_backend_gives_eagers_gradients_under_checkpointing(name):
    def fn(q, k, v):
        return checkpoint(causal, q, k, v, REPEATS[name], use_reentrant=False)

    with fuse_pass.record() as report:
        args = learning(*qkv(1, 6, 2, 20, 20, dtype=F32))
        check(Trap(fn, [args], grad=True), fuse_pass.FusedBackend(force=True))
    assert report.fused == {"attention": 1}


def test_only_what_needs_no_gradient_is_fused_by_default(monkeypatch):
    """The first norm has frozen inputs, and the second is computed without gradients. The third is checkpointed."""

    def fn(x, frozen, weight):
        y = F.linear(rms(x) * frozen, weight)
        with torch.no_grad():
            target = F.linear(rms(y) * frozen, weight)
        recomputed = checkpoint(lambda x: F.linear(rms(x) * frozen, weight), x + 1, use_reentrant=False)
        return F.linear(rms(y + 1) * frozen, weight) - target + recomputed

    decide = driver.decide
    monkeypatch.setattr(hardware, "unsupported", lambda _: "no GPU")
    monkeypatch.setattr(driver, "decide", lambda cost, name, _, backward: decide(cost, name, not backward, backward))
    x, frozen, weight = (randn(*shape, dtype=F32) for shape in ((20, 64), (64,), (64, 64)))
    report, _ = trained(fn, x, frozen, *learning(weight / 8), force=False)
    assert [site.outcome for site in report.sites] == ["fused", "fused", "left", "left"]
    assert "gradients are wanted" in report.sites[2].reason
