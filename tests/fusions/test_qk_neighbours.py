"""What stands before, between and after a q/k norm and its rotation."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from benchmarks.subgraphs import half_split
from fuse_pass.options import Options
from tests.support.decoding import decode, into_a_layer, norm
from tests.support.graphs import rewritten
from tests.support.rotary import neighbours
from tests.support.rows import fused


def tables(*shape):
    return randn(*shape, 16), randn(*shape, 16)


def test_a_packed_projection_with_a_lora_branch(kernels):
    def fn(qkv, lora, w, cos, sin):
        q, k, v = qkv.view(2, 5, 7, 16).split([4, 2, 1], 2)
        return [half_split(norm(x, w), cos, sin) for x in (q + 0.5 * lora, k)], v

    result = fused(fn, randn(2, 5, 112), randn(2, 5, 4, 16), randn(16), *tables(5, 1), kernels=kernels)
    assert_expected_inline(
        result.text,
        """\
t0 = view(in0, [2, 5, 7, 16])
t1 = split_with_sizes(t0, [4, 2, 1], 2)
t2 = qk_norm_rope(in1, in0, in2, in3, in4):
    y0 = empty(bf16, [2, 5, 4, 16], [0, 1, 2, 3])
    y1 = empty(bf16, [2, 5, 2, 16], [0, 1, 2, 3])
    for i0, i1, h in rows(2, 5, 4):
        t0 = bf16(x1[i0, i1, 16 * h + j8] + bf16(x2[i0, i1, h, j8] * 0.5))
        t1 = bf16(x1[i0, i1, 16 * h + j8 + 8] + bf16(x2[i0, i1, h, j8 + 8] * 0.5))
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = bf16(x0[j8] * bf16(t0 * t2))
        t4 = bf16(x0[j8 + 8] * bf16(t1 * t2))
        y0[i0, i1, h, j8] = bf16(bf16(t3 * x3[i1, 0, j8]) + bf16(neg(t4) * x4[i1, 0, j8]))
        y0[i0, i1, h, j8 + 8] = bf16(bf16(t4 * x3[i1, 0, j8 + 8]) + bf16(t3 * x4[i1, 0, j8 + 8]))
    for i0, i1, h in rows(2, 5, 2):
        t0 = x1[i0, i1, 16 * h + j8 + 64]
        t1 = x1[i0, i1, 16 * h + j8 + 72]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = bf16(x0[j8] * bf16(t0 * t2))
        t4 = bf16(x0[j8 + 8] * bf16(t1 * t2))
        y1[i0, i1, h, j8] = bf16(bf16(t3 * x3[i1, 0, j8]) + bf16(neg(t4) * x4[i1, 0, j8]))
        y1[i0, i1, h, j8 + 8] = bf16(bf16(t4 * x3[i1, 0, j8 + 8]) + bf16(t3 * x4[i1, 0, j8 + 8]))
return t2, t2.1, t1.2""",
    )


def streams(text, image, w, cos, sin, join_first):
    if join_first:
        return neighbours(torch.cat([norm(text, w[0]), norm(image, w[1])], 1), cos, sin)
    count = text.shape[1]
    parts = ((text, w[0], slice(count)), (image, w[1], slice(count, None)))
    return torch.cat([neighbours(norm(x, own), cos[at], sin[at]) for x, own, at in parts], 1)


@pytest.mark.slow
@pytest.mark.parametrize("join_first", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
def test_joined_streams(join_first, dynamic, kernels):
    args = (randn(2, 3, 4, 16), randn(2, 7, 4, 16), randn(2, 16), *tables(10, 1))
    result = fused(lambda *given: streams(*given, join_first), *args, dynamic=dynamic, kernels=kernels)
    assert result.work == ["qk_norm_rope"]
    assert result.report.fused == {"qk_norm_rope": 2}


def assigned_tokens(x, w, cos, sin):
    x = norm(x, w).transpose(1, 2)
    x[:, :, 3:] = neighbours(x[:, :, 3:], cos, sin)
    return x


def joined_tokens(x, w, cos, sin):
    x = norm(x, w).transpose(1, 2)
    return torch.cat([neighbours(x[:, :, :-3], cos, sin), x[:, :, -3:]], 2)


def repeated_keys(x, w, cos, sin):
    k = half_split(norm(x, w).transpose(1, 2)[:, :, 3:], cos, sin)
    return k[:, :, None].expand(2, 4, 3, 5, 16).reshape(2, 12, 5, 16)


def dynamic_cache(x, w, cos, sin):
    return torch.cat([x[:, :3].transpose(1, 2), half_split(norm(x[:, 3:], w).transpose(1, 2), cos, sin)], 2)


def module_per_head(x, w, cos, sin):
    heads = [F.layer_norm(head, (16,), w + place) for place, head in enumerate(x[:, 3:].transpose(1, 2).split(1, 1))]
    return half_split(torch.cat(heads, 1), cos, sin)


@pytest.mark.parametrize("fn", [assigned_tokens, joined_tokens, repeated_keys, dynamic_cache, module_per_head])
def test_no_copy_is_left(fn, kernels):
    assert fused(fn, randn(2, 8, 4, 16), randn(16), *tables(5), kernels=kernels).work == ["qk_norm_rope"]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_tables_gathered_by_position(dtype, kernels):
    def fn(x, w, table, positions):
        return half_split(norm(x, w), *(part.tile(2)[:, None] for part in table[positions].chunk(2, -1)))

    positions = torch.tensor([8, 0, -1, 3, 3], dtype=dtype)
    result = fused(fn, randn(5, 4, 16), randn(16), randn(9, 16), positions, kernels=kernels)
    assert result.work == ["qk_norm_rope"]


def test_q_k_and_v_with_a_static_cache_are_one_op(kernels):
    args = (*(randn(2, 3, heads, 16) for heads in (4, 2, 2)), randn(16), *tables(3))
    result = fused(decode, *args, randn(2, 2, 9, 16), randn(2, 2, 9, 16), torch.tensor(5), kernels=kernels)
    assert_expected_inline(
        result.text,
        """\
t0 = empty_strided([2, 4, 3, 16], [192, 16, 64, 1], dtype=torch.bfloat16)
t1 = qk_norm_rope(in2, in3, in4, in5, in6, in7, in8) into [t0, in0, in1]:
    for i0, i1, h in rows(2, 3, 4):
        t0 = x1[i0, i1, h, j8]
        t1 = x1[i0, i1, h, j8 + 8]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = bf16(x0[j8] * bf16(t0 * t2))
        t4 = bf16(x0[j8 + 8] * bf16(t1 * t2))
        y0[i0, h, i1, j8] = bf16(bf16(t3 * x2[i1, j8]) + bf16(neg(t4) * x3[i1, j8]))
        y0[i0, h, i1, j8 + 8] = bf16(bf16(t4 * x2[i1, j8 + 8]) + bf16(t3 * x3[i1, j8 + 8]))
    for i0, i1, h in rows(2, 3, 2):
        t0 = x4[i0, i1, h, j8]
        t1 = x4[i0, i1, h, j8 + 8]
        t2 = rsqrt((sum(t0 * t0, j8) + sum(t1 * t1, j8)) / 16.0 + 1e-06)
        t3 = bf16(x0[j8] * bf16(t0 * t2))
        t4 = bf16(x0[j8 + 8] * bf16(t1 * t2))
        y1[i0, h, wrap(i1 + x5[()], 9), j8] = bf16(bf16(t3 * x2[i1, j8]) + bf16(neg(t4) * x3[i1, j8]))
        y1[i0, h, wrap(i1 + x5[()], 9), j8 + 8] = bf16(bf16(t4 * x2[i1, j8 + 8]) + bf16(t3 * x3[i1, j8 + 8]))
    for i0, i1, h in rows(2, 3, 2):
        y2[i0, h, wrap(i1 + x5[()], 9), j16] = x6[i0, i1, h, j16]
t2 = copy_(in0, t1.2)
t3 = copy_(in1, t1.3)
return t1.1""",
    )


def into_a_slice(cache, k, at):
    cache[1, :, 2:5] = k


def through_a_view(cache, k, at):
    cache.view(2, 2, 9, 64)[0, :, at] = k.flatten(2)


def read_before_and_after(cache, k, at):
    before = cache.sum(2)
    cache[0, :, at] = k
    return before, cache.sum(2), k @ k.mT


@pytest.mark.parametrize("write", [into_a_slice, into_a_layer, through_a_view, read_before_and_after])
def test_cache_writes(write, kernels):
    def fn(k, w, cos, sin, cache, at):
        return write(cache, half_split(norm(k, w), cos, sin), at) or ()

    args = (randn(2, 3, 4, 16), randn(16), *tables(3, 1), randn(2, 2, 9, 4, 16), torch.tensor([7, -1, 0]))
    result = fused(fn, *args, kernels=kernels)
    assert [site.reason for site in result.report.sites] == ["forced: norm + rotation + cache write"]
    assert not {"index_put", "slice_scatter", "select_scatter"} & set(result.calls)


def test_an_accumulating_write_stays():
    def fn(k, w, cos, sin, cache, at):
        return cache.index_put_((at,), half_split(norm(k, w), cos, sin), accumulate=True)

    result = fused(fn, randn(3, 4, 16), randn(16), *tables(3, 1), randn(9, 4, 16), torch.tensor([7, 1, 0]))
    assert result.work == ["qk_norm_rope", "index_put", "copy_"]


@pytest.mark.parametrize("strides", [(0, 16, 1), (32, 16, 1)])
def test_a_scatter_into_a_tensor_that_overlaps_itself_stays(strides):
    def fn(k, w, cos, sin, fill, at):
        return fill.index_copy(0, at, half_split(norm(k, w), cos, sin))

    fill = randn(9, 4, 16).as_strided((9, 4, 16), strides)
    result = fused(fn, randn(3, 4, 16), randn(16), *tables(3, 1), fill, torch.tensor([7, 1, 0]))
    assert result.work == ["qk_norm_rope", "index_put"]


def test_a_key_that_is_rotated_in_its_own_cache():
    def fn(cache, cos, sin):
        cache[2:5] = half_split(cache[1:4], cos, sin)
        return ()

    assert fused(fn, randn(9, 4, 16), *tables(3, 1)).report.fused == {"qk_norm_rope": 1}


def test_a_norm_with_no_rotation_in_front_of_attention():
    def fn(text, image, w):
        q, k, v = (
            torch.cat([f(text[i], w[i]), f(image[i], w[i])], 2) for i, f in enumerate((norm, norm, lambda x, _: x))
        )
        return F.scaled_dot_product_attention(q, k, v)

    result = fused(fn, randn(3, 1, 2, 4, 16), randn(3, 1, 2, 6, 16), randn(3, 16), identical=0)
    assert result.report.fused == {"qk_norm_rope": 4}
    assert result.calls.count("qk_norm_rope") == 1
    assert "cat" not in result.calls


def test_k_that_needs_q_is_a_second_op():
    def fn(x, w, mix, cos, sin):
        return half_split(norm(half_split(norm(x, w), cos, sin) @ mix, w), cos, sin)

    result = fused(fn, randn(5, 4, 16), randn(16), randn(16, 16), *tables(5, 1))
    assert result.calls.count("qk_norm_rope") == 2


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (lambda x: x, lambda x: x, "a GPU would fuse it"),
        (torch.sin, lambda x: x, "fuses it with the operation before it"),
        (lambda x: x, torch.sin, "fuses it with the operation after it"),
        (lambda x: x.mT, lambda x: x, "rows do not lie along memory"),
    ],
)
def test_the_policy(before, after, reason):
    def fn(x, w, cos, sin):
        return after(half_split(norm(before(x), w), cos, sin))

    site, *_ = rewritten(fn, randn(5, 16, 16), randn(16), *tables(5, 1), options=Options()).report.sites
    assert reason in site.reason
