"""The kernels of attention against their references, and those against PyTorch."""

import dataclasses
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fuse_kernels.ops.attention.visible_blocks import VisibleBlocks
from fuse_kernels.ops.attention.wide import Softmax, wide_attention
from tests.support.attention import ATTENTIONS, LEAST, attention, band, filled, padded, qkv, summary_of
from tests.support.checking import TOLERANCE, compare

EACH = pytest.mark.parametrize("name", ATTENTIONS)


def check(op, multiprocessors):
    if op.mask is not None:
        assert torch.equal(summary_of(op).run_kernels(multiprocessors)[0], op.blocks)
    compare("result", op.run_kernels(multiprocessors)[0], op.run_reference()[0], TOLERANCE[op.q.dtype])


@pytest.mark.many
@EACH
@pytest.mark.parametrize("multiprocessors", [1, 132], ids=["whole", "split"])
@pytest.mark.once
def test_the_kernels_match_the_reference(name, multiprocessors, kernel_device):
    check(ATTENTIONS[name](), multiprocessors)


@pytest.mark.many
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_masks(seed, kernel_device):
    choose = random.Random(seed).choice
    batch, key_heads, group, queries = choose([1, 2]), choose([1, 2]), choose([1, 3]), choose([1, 5, 16, 17, 90])
    keys, width = choose([1, 63, 64, 65, 257]), choose([8, 48, 64])
    shape = [choose([1, size]) for size in (batch, key_heads * group, queries)]
    runs = (torch.rand(*shape, math.ceil(keys / 50)) < choose([0.2, 0.9])).repeat_interleave(50, 3)[..., :keys]
    fill = choose([-math.inf, LEAST])
    mask = choose([runs, runs.mT.contiguous().mT, torch.where(runs, choose([0.0, 1.5]), fill)])
    check(attention(*qkv(batch, key_heads * group, key_heads, queries, keys, width), mask, fill=fill), choose([1, 132]))


@pytest.mark.parametrize("name", ["decoding", "decoding_nothing_seen", "decoding_slopes", "prompt_padded"])
def test_the_reference_is_pytorchs_attention(name):
    op = ATTENTIONS[name]()
    mask = op.mask.float() if op.mask.is_floating_point() else op.mask
    want = F.scaled_dot_product_attention(op.q.float(), op.k.float(), op.v.float(), mask, enable_gqa=True)
    torch.testing.assert_close(op.reference()[0], want)


def test_the_lists_of_a_window():
    (lists,) = VisibleBlocks(band(64, 70, 40), -math.inf, 16, 16).run_reference()
    assert lists[0].tolist() == [
        [0, 2, 0, 0, 0, 1, 0],
        [1, 2, 0, 0, 0, 2, 1],
        [1, 3, 1, 0, 3, 2, 0],
        [1, 4, 2, 4, 3, 1, 0],
    ]


@pytest.mark.parametrize("queries", [1, 130])
def test_a_hidden_block_is_never_read(queries, kernel_device):
    op = attention(*qkv(2, 2, 1, queries, 512), filled(512, 100, 256))
    (want,) = op.run_kernels(132)
    for cache in (op.k, op.v):
        cache[0, :, 128:], cache[1, :, 256:] = math.nan, math.nan
    assert torch.equal(op.run_kernels(132)[0], want)


@pytest.mark.parametrize("place", ["q", "k", "v", "mask"])
def test_a_nan_that_is_seen_stays(place, kernel_device):
    op = attention(*qkv(1, 2, 2, 1, 200), torch.zeros(1, 2, 1, 200))
    getattr(op, place)[0, 1, -1, 7] = math.nan
    op = attention(op.q, op.k, op.v, op.mask)
    assert op.run_reference()[0].isnan().any()
    check(op, 132)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: {"k": op.k.float()}, "one dtype"),
        (lambda op: {"v": op.v[:, :, 1:]}, "do not fit each other"),
        (lambda op: {"mask": op.mask[..., 1:]}, "have all their keys"),
        (lambda op: {"blocks": None}, "the mask's summary"),
        (lambda op: {"sinks": op.q}, "one score for each row"),
        (lambda op: {"score": "s + x0[0]"}, "not a pointwise function"),
    ],
)
def test_bad_arguments_are_named(change, message):
    op = attention(*qkv(2, 2, 1, 4, 40), padded(2, 4, 40))
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(op, **change(op))()


@pytest.mark.parametrize(
    ("keys", "scale", "bf16"),
    [(1, 1.0, True), (37, -0.3, False), (4096, 0.05, True), (9000, 40.0, False), (300, 1234567.0, True)],
)
def test_the_softmax_matches_the_reference(keys, scale, bf16, kernel_device):
    scores = 20 * torch.randn(2, 3, keys)
    scores[0, 0, -1], scores[0, 1, : keys // 2] = torch.nan, -torch.inf * scale
    op = Softmax(scores, scale, bf16)
    torch.testing.assert_close(op.run_kernels(132)[0], op.run_reference()[0], atol=1e-6, rtol=0.01, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "room", "parts"), [(2056, 2**30, 1), (2056, 2**24 + 2**22, 3), (2056, 2**20, 0), (2055, 2**30, 0)]
)
@pytest.mark.parametrize(("batch", "heads"), [(1, 2), (2, 1)])
def test_wide_heads_count_their_parts_at_each_call(batch, heads, tokens, room, parts):
    with torch.device("cuda"):
        q, k, v = qkv(batch, heads, heads, tokens, tokens, 320)
    with mock.patch.object(Softmax, "run_kernels", autospec=True, side_effect=Softmax.run_kernels) as launched:
        got = wide_attention(q, k, v, 0.1, room)
    assert launched.call_count == parts and got.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(
        got.float(), F.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=0.1), atol=0.02, rtol=0.02
    )
