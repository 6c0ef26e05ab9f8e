"""The indexer's direct functions, against their formulas."""

import pytest
import torch

from fuse_kernels import fused_k_indexer_norm_rope, fused_k_indexer_norm_rope_store
from tests.support.direct import PAGES, arguments, for_keys
from tests.support.rotary import BF16, F16, F32
from tests.support.rows import assert_same
from tests.support.serving import FP8, U8, neighbours


def keys(k_input, weight, bias, eps, cos_sin_cache, positions):
    k, turned = torch.layer_norm(k_input.float(), weight.shape, weight, bias, eps), cos_sin_cache.shape[1]
    return torch.cat([neighbours(k[:, :turned], *cos_sin_cache[positions].chunk(2, -1)), k[:, turned:]], -1)


def expected(given):
    """The pool that the cache is a slice of, after the store. The scales come from our own keys, bit for bit."""
    k, size = fused_k_indexer_norm_rope(**for_keys(given)).float().cpu(), given["page_size"]
    pool, width = given["cache"]._base.cpu().clone(), k.shape[1]
    scales = k.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448
    values = (k * (1 / scales)).clamp(-448, 448).to(FP8)
    for slot, value, scale in zip(given["out_cache_loc"].tolist(), values.view(U8), scales.view(U8), strict=True):
        if 0 <= slot < PAGES * size:
            page, offset = pool[slot // size, 1], slot % size
            page[width * offset :][:width], page[width * size + 4 * offset :][:4] = value, scale
    return pool


def assert_stored(given, want):
    assert (given["cache"]._base.cpu() != want).sum() <= 1  # the two kernels may add in different orders


@pytest.mark.parametrize(("width", "turned", "dtype"), [(128, 64, BF16), (48, 48, F16), (20, 6, F32)])
def test_keys(width, turned, dtype, calls):
    given = for_keys(arguments([0] * 7, 8, width, turned, dtype))
    assert_same(fused_k_indexer_norm_rope(**given), keys(**given).to(dtype))
    assert len(calls) == 1


@pytest.mark.parametrize(("page_size", "width", "turned"), [(1, 128, 64), (64, 128, 64), (4, 24, 24)])
def test_store(page_size, width, turned, calls):
    given = arguments([PAGES * page_size - 1, 0, 2, page_size], page_size, width, turned)
    want = expected(given)
    assert not torch.equal(given["cache"]._base.cpu(), want)
    assert fused_k_indexer_norm_rope_store(**given) is None
    assert_stored(given, want)


def test_padding_and_slots_past_the_end_are_skipped(calls):
    given = arguments([-1, 7, 40, -(2**40), 2**40 + 3, -8])
    want = expected(given)
    fused_k_indexer_norm_rope_store(**given)
    assert_stored(given, want)


def test_a_key_of_zeros_gets_the_smallest_scale(calls):
    given = arguments([0]) | {"weight": torch.zeros(128), "bias": torch.zeros(128)}
    fused_k_indexer_norm_rope_store(**given)
    assert not given["cache"][0, :128].view(FP8).float().any()
    assert given["cache"][0, 8 * 128 :].view(F32)[0].item() == pytest.approx(1e-4 / 448)


def test_no_tokens_and_no_pages(calls):
    given = arguments([])
    assert fused_k_indexer_norm_rope(**for_keys(given)).shape == (0, 128)
    fused_k_indexer_norm_rope_store(**given)
    fused_k_indexer_norm_rope_store(**arguments([1]) | {"cache": given["cache"][:0]})
    assert not any(call.plan(132).launches for call in calls)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("k_input", lambda k: k[None], "k_input must have the shape"),
        ("k_input", lambda k: k.double(), "k_input must be"),
        ("k_input", lambda k: k.clone().requires_grad_(), "k_input cannot need a gradient"),
        ("weight", lambda w: w.bfloat16(), "weight must be torch.float32"),
        ("bias", lambda b: b[1:], "bias must have"),
        ("cos_sin_cache", lambda t: t.tile(3), "even width from 2 to 128"),
        ("positions", lambda p: p[1:], "positions must have"),
        ("cache", lambda c: c.view(FP8), "cache must be torch.uint8"),
        ("cache", lambda c: c[:, 4:], "cache must have rows of 1056 bytes for page_size 8"),
        ("cache", lambda c: c.to("meta"), "cache is on meta"),
        ("cache", lambda c: c[:1].expand(3, -1), "cache must not share"),
        ("out_cache_loc", lambda s: s.float(), "out_cache_loc must be"),
        ("out_cache_loc", lambda s: s[1:], "out_cache_loc must have"),
        ("page_size", lambda _: 12, "page_size must be a power of two"),
        ("page_size", lambda _: 0, "page_size must be a power of two"),
        ("eps", lambda _: float("nan"), "eps must be"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(name, change, message, device):
    given = arguments([3, 4])
    before = given["cache"].clone()
    with pytest.raises(ValueError, match=message):
        fused_k_indexer_norm_rope_store(**given | {name: change(given[name])})
    assert torch.equal(given["cache"], before)


@pytest.mark.parametrize("backend", ["inductor", "fuse_pass"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_compile_into_a_layer_of_a_pool(backend, device):
    def fn(pool, given):
        fused_k_indexer_norm_rope_store(cache=pool[:, 1], page_size=8, eps=0.01, **given)
        return fused_k_indexer_norm_rope(eps=0.01, **for_keys(given))

    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
    for turn, slots in enumerate(([3, -1, 20], [5, 6, 7, 39, 0, 1, 2])):
        with torch.device(device):
            given = arguments(slots)
        want, others = expected(given), {n: t for n, t in given.items() if n not in ("cache", "page_size", "eps")}
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = compiled(given["cache"]._base, others)
        assert_stored(given, want)
        assert_same(got, keys(**for_keys(given)).to(BF16))


@pytest.mark.gpu
def test_both_capture_in_a_cuda_graph():
    with torch.device("cuda"):
        given = arguments([3, -1, 20])
    fused_k_indexer_norm_rope_store(**given)
    fused_k_indexer_norm_rope(**for_keys(given))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fused_k_indexer_norm_rope_store(**given)
        got = fused_k_indexer_norm_rope(**for_keys(given))
    given["k_input"].normal_()
    given["out_cache_loc"] += 1
    want = expected(given)
    graph.replay()
    assert_stored(given, want)
    assert_same(got, keys(**for_keys(given)).to(BF16))


@pytest.mark.gpu
def test_the_last_slots_of_a_cache_of_over_4_gib():
    with torch.device("cuda"):
        given, large = arguments([0, 63, 64, 319], 64), torch.zeros(2**19 + 2**16, 64 * 132, dtype=U8)
    given["cache"].zero_()
    fused_k_indexer_norm_rope_store(**given)
    slots = given["out_cache_loc"] + (len(large) - PAGES) * 64
    fused_k_indexer_norm_rope_store(**given | {"cache": large, "out_cache_loc": slots})
    assert torch.equal(large[-PAGES:], given["cache"])
    assert not any(part.any() for part in large[:-PAGES].split(2**16))
