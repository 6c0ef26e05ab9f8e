"""Which attentions the default policy rewrites, and inputs on which those rewrites could go wrong."""

import pytest
import torch
import torch.nn.functional as F

import fuse_pass
from benchmarks.models import randn
from fuse_pass.options import Options
from tests.support.attending import CAUSAL, grouped, places, sdpa, written_out
from tests.support.attention import LEAST, band, filled, padded, qkv
from tests.support.checking import F16, F32, Trap, check
from tests.support.graphs import rewritten


def beside_a_projection(q, k, v):
    return sdpa(q, k, v), F.linear(q.repeat(16, 1, 1, 1), q[0, 0, :512])


# Each has a function, the arguments of `qkv`, a mask, and what an H100 does.
POLICY = {
    "decoding": (grouped, (8, 8, 2, 1, 1000), lambda: filled(1000, *range(1, 1000, 125)), "decoding + grouped heads + mask"),
    "decoding_unmasked": (grouped, (2, 8, 2, 1, 1000), None, "grouped heads"),
    "decoding_fp32": (grouped, (2, 8, 2, 1, 1000, 64, 64, F32), None, "decoding + grouped heads"),
    "decoding_few_keys": (sdpa, (2, 2, 2, 8, 16), lambda: band(8, 16), "so few keys"),
    "padded_prompt": (grouped, (2, 4, 2, 600, 600), lambda: padded(2, 600, 600), "grouped heads + mask"),
    "short_prompt": (grouped, (2, 4, 2, 100, 100), lambda: band(100, 100), "grouped heads"),
    "bias_by_head": (sdpa, (1, 2, 2, 512, 512), lambda: randn(1, 2, 512, 512), "differs by head"),
    "prompt_fp32": (grouped, (1, 4, 2, 512, 512, 64, 64, F32), lambda: band(512, 512), "in fp32"),
    "dropout": (lambda *args: grouped(*args, dropout_p=1e-9), (1, 4, 2, 20, 20), None, "dropout"),
    "wide": (beside_a_projection, (1, 1, 1, 2048, 2048, 512), None, "wide heads"),
    "wide_and_odd": (beside_a_projection, (1, 1, 1, 2048, 2047, 512), None, "no multiple of 8"),
    "wide_alone": (sdpa, (1, 1, 1, 2048, 2048, 512), None, "would raise the peak memory"),
}  # fmt: skip


def example(name):
    fn, sizes, mask, _ = POLICY[name]
    return fn, (*qkv(*sizes), *([mask()] if mask else []))


def as_expected(name, report):
    (site,) = (site for site in report.sites if site.family == "attention")
    return site.absorbed == POLICY[name][-1] if site.outcome == "fused" else POLICY[name][-1] in site.reason


def decided(name):
    fn, args = example(name)
    return as_expected(name, rewritten(fn, *args, options=Options(), fake_gpu=True).report)


@pytest.mark.parametrize("name", POLICY)
def test_the_default_policy(name, pretending):
    assert pretending(decided, name)


def wide_with_a_symbolic_batch(fn, tokens):
    with torch.device("meta"):
        args = qkv(2, 1, 1, tokens, tokens, 512)
    for x in args:
        torch._dynamo.mark_dynamic(x, 0)
    (site,) = rewritten(fn, *args, options=Options(), fake_gpu=True).report.sites
    return f"{site.outcome} {site.reason}"


@pytest.mark.parametrize(
    ("fn", "tokens", "expected"),
    [
        (beside_a_projection, 2048, "fused"),
        (beside_a_projection, 600, "under 1024 tokens"),
        (beside_a_projection, 2047, "no multiple of 8"),
        (sdpa, 2048, "peak memory"),
    ],
)
def test_symbolic_wide_heads_are_left_if_no_call_would_gain(fn, tokens, expected, pretending):
    assert expected in pretending(wide_with_a_symbolic_batch, fn, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("name", POLICY)
def test_the_default_policy_on_a_gpu(name):
    with torch.device("cuda"):
        fn, args = example(name)
    with fuse_pass.record() as report:
        check(Trap(fn, [args], tolerance=1e-4 if args[0].dtype == F32 else 0.06), fuse_pass.fused_backend)
    assert torch.cuda.get_device_capability() != (9, 0) or as_expected(name, report)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
@pytest.mark.parametrize("grad", [False, True])
def test_each_library_takes_its_rewritten_call(backend, grad):
    def fn(q, k, v):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return grouped(q, k, v, CAUSAL["packed"](*places(q, k)))

    args = tuple(x.cuda().requires_grad_(grad) for x in qkv(2, 4, 2, 203, 203))
    with fuse_pass.record() as report:
        check(Trap(fn, [args], grad=grad, tolerance=0.06), fuse_pass.fused_backend)
    groups = backend == "CUDNN_ATTENTION" or not grad
    assert [site.absorbed for site in report.sites] == ["grouped heads + " * groups + "causal mask"]


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_mask_at_each_replay():
    q, k, v = (x.cuda() for x in qkv(2, 8, 2, 1, 2000))
    compiled = torch.compile(grouped, backend=fuse_pass.fused_backend, mode="reduce-overhead")
    for lengths in [(1, 5), (70, 2000), (900, 3), (1999, 640), (2, 2)]:
        mask = filled(2000, *lengths).cuda()
        torch.testing.assert_close(compiled(q, k, v, mask), grouped(q, k, v, mask), atol=0.02, rtol=0.02)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def later_chunk():
    """Its diagonal ends at the last key, where that of `is_causal` starts at the first."""

    def attend(q, k, v):
        i, j = places(q, k)
        return grouped(q, k, v, j - len(j) <= i - len(i))

    return Trap(attend, [qkv(1, 4, 2, 520, 900)])


def mask_that_changes():
    masks = [band(520, 520), band(520, 520).mT.contiguous(), band(520, 520, 3)]
    return Trap(grouped, [(*qkv(1, 4, 2, 520, 520), mask) for mask in masks], one_graph=True)


def scattered_slots():
    slots = torch.arange(1100)
    mask = torch.stack([slots == 1099, slots % 97 == 0, (slots < 4) | (slots > 900)]).view(3, 1, 1, -1)
    return Trap(grouped, [(*qkv(3, 6, 2, 1, 1100), mask)])


def rows_of_padding_under_a_finite_fill():
    """They are the mean of all values, those in hidden blocks included."""
    q, k, v = qkv(3, 4, 2, 520, 520)
    return Trap(lambda *args: grouped(*args, written_out, fill=LEAST), [(q, k, v + 2, padded(3, 520, 520))])


def scores_beyond_fp16():
    q, k, v = qkv(1, 1, 1, 64, 64, 512, dtype=F16)
    return Trap(sdpa, [(16 * q + 100, 16 * k + 100, v)], tolerance=0.1)


@pytest.mark.many
@pytest.mark.parametrize(
    "build", [later_chunk, mask_that_changes, scattered_slots, rows_of_padding_under_a_finite_fill, scores_beyond_fp16]
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_trap(build, where):
    with torch.device(where):
        trap = build()
    trap.tolerance = trap.tolerance or 0.06
    with fuse_pass.record() as report:
        check(trap, fuse_pass.FusedBackend(force=True))
    assert report.fused == {"attention": 1}
