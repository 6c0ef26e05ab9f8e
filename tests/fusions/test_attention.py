"""The family attention: which spellings it finds, what it makes of them, and what it leaves."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from fuse_pass.rewrite.attention.wide_heads import in_parts
from tests.support.attending import (
    CAUSAL,
    EMPTY,
    OTHER_REPEATS,
    REPEATS,
    UNPROVEN,
    generate,
    grouped,
    places,
    sdpa,
    typed,
    written_out,
)
from tests.support.attention import band, filled, only_kernels, padded, qkv
from tests.support.checking import F32, Trap, check, compare
from tests.support.graphs import FORCE, rewriting, rewritten

repeat = REPEATS["expand"]


def outcomes(result):
    sites = [site for site in result.report.sites if site.family == "attention"]
    return [site.absorbed if site.outcome == "fused" else site.reason for site in sites]


def test_a_prompt_asks_its_library_for_groups_and_a_causal_flag():
    result = rewritten(lambda q, k, v: grouped(q, k, v, CAUSAL["packed"](*places(q, k))), *qkv(2, 4, 2, 20, 20))
    assert_expected_inline(
        result.text,
        """\
t0 = _scaled_dot_product_flash_attention_for_cpu(in0, in1, in2, 0.0, True)
return t0""",
    )


@pytest.mark.many
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", REPEATS)
def test_a_repeat_is_never_written(name, dynamic):
    def fn(q, k, v):
        return sdpa(q, REPEATS[name](k, 3), REPEATS[name](v, 3))

    args = qkv(3, 6, 2, 20, 30, 16)
    for x in args if dynamic else ():
        torch._dynamo.mark_dynamic(x, [0, 2])
    backend, result = rewriting()
    compare("result", torch.compile(fn, backend=backend)(*args), fn(*args), 1e-6)
    assert (outcomes(result), result.work) == (["grouped heads"], ["_scaled_dot_product_flash_attention_for_cpu"])


def test_a_cast_and_a_slice_behind_the_repeat_move_in_front_of_it():
    def fn(q, k, v):
        return sdpa(q, *(repeat(x, 2)[:, :, 8:28].to(q.dtype) for x in (k, v)))

    q, k, v = qkv(1, 4, 2, 20, 32)
    assert_expected_inline(
        rewritten(fn, q, k.float(), v.float()).text,
        """\
t0 = slice(in0, 2, 8, 28)
t1 = convert_element_type(t0, torch.bfloat16)
t2 = slice(in1, 2, 8, 28)
t3 = convert_element_type(t2, torch.bfloat16)
t4 = _scaled_dot_product_flash_attention_for_cpu(in2, t1, t3, 0.0, False)
return t4""",
    )


@pytest.mark.parametrize("name", OTHER_REPEATS)
def test_heads_that_the_library_would_group_otherwise_stay(name):
    result = rewritten(lambda q, k, v: sdpa(q, *(OTHER_REPEATS[name](x, 2) for x in (k, v))), *qkv(1, 4, 2, 20, 20))
    assert not result.report.fused


def test_k_and_v_that_are_repeated_differently_stay():
    result = rewritten(lambda q, k, v: sdpa(q, repeat(k, 2), v.repeat(1, 2, 1, 1)), *qkv(1, 4, 2, 20, 20))
    assert not result.report.fused


@pytest.mark.many
@pytest.mark.parametrize("name", CAUSAL | EMPTY | UNPROVEN)
def test_a_mask_goes_only_if_the_graph_proves_its_meaning(name):
    rule = (CAUSAL | EMPTY | UNPROVEN)[name]
    result = rewritten(lambda q, k, v: sdpa(q, k, v, typed(rule(*places(q, k)), q)), *qkv(1, 2, 2, 20, 20))
    assert outcomes(result) == ["causal mask" if name in CAUSAL else "empty mask" if name in EMPTY else "mask"]
    assert name in UNPROVEN or len(result.work) == 1


@pytest.mark.many
@pytest.mark.parametrize("name", CAUSAL | EMPTY)
def test_a_proof_holds_for_symbolic_lengths(name):
    def fn(x):
        return sdpa(x, x, x, typed((CAUSAL | EMPTY)[name](*places(x, x)), x))

    backend, result = rewriting()
    compiled = torch.compile(fn, backend=backend)
    for turn, length in enumerate((20, 3, 70)):
        torch._dynamo.mark_dynamic(x := randn(1, 2, length, 16), 2)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            compare("result", compiled(x), fn(x), 0.02)
    assert outcomes(result) == ["causal mask" if name in CAUSAL else "empty mask"]


def test_a_window_that_only_the_first_length_makes_causal_is_kept():
    def fn(x):
        i, j = places(x, x)
        return sdpa(x, x, x, (j <= i) & (i - j < 32))

    backend, result = rewriting()
    compiled = torch.compile(fn, backend=backend)
    for length in (20, 70):
        torch._dynamo.mark_dynamic(x := randn(1, 2, length, 16), 2)
        compare("result", compiled(x), fn(x), 0.03)
    assert outcomes(result) == ["mask"]


def test_layers_share_one_summary_of_a_mask():
    def fn(q, k, v, mask):
        return grouped(grouped(q, k, v, mask), v, k, mask)

    assert_expected_inline(
        rewritten(fn, *qkv(2, 4, 2, 1, 200), filled(200, 10, 150)).text,
        """\
t0 = visible_blocks(in0, -inf, 16, 64)
t1 = attention(in1, in2, in3, in0, t0, None, [], -inf, 0.125, [16, 64, 4, 3], [0, 1, 2, 3])
t2 = attention(t1, in3, in2, in0, t0, None, [], -inf, 0.125, [16, 64, 4, 3], [0, 1, 2, 3])
return t2""",
    )


def test_sinks_and_a_soft_cap():
    def fn(q, k, v, mask, sinks):
        return grouped(q, k, v, mask, written_out, cap=5.0, sinks=sinks).transpose(1, 2).flatten(2)

    result = rewritten(fn, *qkv(2, 4, 2, 40, 40), padded(2, 40, 40), randn(4))
    assert outcomes(result) == ["written out + grouped heads + mask + soft cap + sinks"]
    assert_expected_inline(
        result.text,
        """\
t0 = scalar_tensor(-3.3895313892515355e+38, dtype=torch.float32)
t1 = scalar_tensor(0, dtype=torch.float32)
t2 = where(in0, t1, t0)
t3 = convert_element_type(t2, torch.bfloat16)
t4 = visible_blocks(t3, -inf, 128, 64)
t5 = attention(in2, in3, in4, t3, t4, in1, [], -inf, 1.0, [128, 64, 4, 3], [0, 2, 1, 3], score='bf16(bf16(bf16(tanh(bf16(bf16(bf16(s) * 0.125) / 5.0))) * 5.0) + bias)', nan_if_empty=True)
t6 = permute(t5, [0, 2, 1, 3])
t7 = clone(t6, memory_format=torch.contiguous_format)
t8 = view(t7, [2, 40, 256])
return t8""",
    )


def in_three_axes(q, k, v, mask):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) / 8
    scores = torch.where(mask, scores, -math.inf).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


WRITTEN_OUT = {
    "added": written_out,
    "replaced": lambda *args: written_out(*args, fill=-1e9),
    "rows_of_nan": lambda *args: written_out(*args, fill=-math.inf),
    "subtracted": lambda q, k, v, mask: (q @ k.mT / 8 - 1e9 * (~mask).to(q)).softmax(-1) @ v,
    "rounded_fill": lambda q, k, v, mask: written_out(
        4 * q, k, v, torch.zeros_like(mask).to(q).masked_fill(~mask, -1e4)
    ),
    "three_axes": in_three_axes,
    "einsum": lambda q, k, v, mask: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q / 8, k) + mask.to(q).log()).softmax(-1), v
    ),
    "pytorchs_own": lambda q, k, v, mask: sdpa(q, k, v[..., :32], mask),  # It writes out values of another width.
}


@pytest.mark.many
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_written_out_attention_keeps_its_rows_that_see_nothing(name, queries):
    mask = padded(2, queries, 40) & (torch.arange(2) < queries).view(2, 1, 1, 1)
    result = rewritten(WRITTEN_OUT[name], *qkv(2, 2, 2, queries, 40), mask)
    assert result.report.fused["attention"] == 1
    assert "bmm" not in result.work


def test_a_dynamic_scale_is_read_at_each_call_and_no_length_is_guarded():
    def fn(q, k, v, mask, scale):
        torch._check(q.shape[1] == 2 and q.shape[3] == v.shape[3] == 16)
        return ((q @ k.mT * scale - 1e9 * (1 - mask)).softmax(-1) @ v).flatten(2)

    def arguments(length, scale):
        q, k, v = qkv(2, 2, 2, length, length, 16, dtype=F32)
        return q, k, v, band(length, length).float(), scale

    backend, result = rewriting()
    calls = [arguments(*each) for each in [(20, 0.3), (33, 0.1), (70, 0.2)]]
    check(Trap(fn, calls, compile_kwargs={"dynamic": True}, one_graph=True), backend)
    assert outcomes(result) == ["written out + mask"]


def around(change):
    return lambda q, k, v, other: change(q @ k.mT / 8, other) @ v


NEAR_MISSES = {
    "over_the_queries": (around(lambda s, _: s.softmax(-2)), None),
    "other_rows": (around(lambda s, _: s.view(4, 20, 10).softmax(-1).view(s.shape)), None),
    "no_softmax": (around(lambda s, _: s.sigmoid()), None),
    "scaled_weights": (around(lambda s, other: s.softmax(-1) * other), None),
    "first_column_dropped": (around(lambda s, other: torch.cat([s, other[..., :1]], -1).softmax(-1)[..., 1:]), None),
    "gated_scores": (around(lambda s, other: (s * other).softmax(-1)), "another tensor"),
    "scaled_behind_the_mask": (around(lambda s, other: ((s + other) * 0.5).softmax(-1)), "behind the mask"),
    "filled_with_zeros": (around(lambda s, other: s.masked_fill(other > 0, 0).softmax(-1)), "fills in"),
    "weights_returned": (lambda q, k, v, _: ((w := (q @ k.mT).softmax(-1)) @ v, w), "another user"),
    "nothing_to_gain": (lambda q, k, v, _: sdpa(q, k, v), "already asked in the best way"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    fn, reason = NEAR_MISSES[name]
    found = outcomes(rewritten(fn, *qkv(1, 2, 2, 20, 20, dtype=F32), randn(1, 2, 20, 20, dtype=F32)))
    assert [reason in each for each in found] == [True] * bool(reason)


def test_a_wide_head_becomes_two_products():
    assert_expected_inline(
        " ".join(rewritten(sdpa, *qkv(1, 1, 1, 8, 8, 512)).work),
        """convert_element_type convert_element_type bmm mul amax sub exp sum div convert_element_type bmm clone""",
    )


def test_a_wide_head_of_symbolic_sizes_compiles_once(device):
    def fn(x, w):
        return sdpa(x, x, x), F.linear(x.repeat(8, 1, 1, 1), w)

    backend, result = rewriting()
    compiled, w = torch.compile(fn, backend=backend), torch.randn(320, 320).bfloat16()
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (2048, 9, 1104) if device == "cuda" else (16, 9):
            x = (0.3 * torch.randn(1, 1, tokens, 320)).bfloat16()
            torch._dynamo.mark_dynamic(x, 2)
            torch.testing.assert_close(compiled(x, w)[0], fn(x, w)[0], atol=0.01, rtol=0.02)
    assert "wide_attention" in result.work


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_parts_of_a_wide_head(parts, masked, device):
    q, k, v = qkv(2, 2, 2, 44, 44, 320)
    bias = torch.where(padded(2, 44, 44), 0, -math.inf) if masked else None
    want = sdpa(*(x.cpu().float() for x in (q, k, v)), bias if bias is None else bias.cpu())
    torch.testing.assert_close(in_parts(q, k, v, bias, 320**-0.5, parts).cpu().float(), want, atol=0.02, rtol=0.02)


@pytest.mark.many
def test_a_random_attention_keeps_its_values(seed, kernels):
    fn, args, described = generate(seed)
    print(described)
    trap = Trap(fn, [tuple(arg.to(kernels) for arg in args)], tolerance=1e-3 if args[0].dtype == F32 else 0.08)
    with only_kernels():
        check(trap, rewriting(FORCE.updated(verify=seed % 2 == 0))[0])
