"""Every kernel against its op's reference, in the interpreter and on the GPU."""

import dataclasses
import importlib
import random

import pytest
import torch

from fuse_kernels import op as declaration
from fuse_kernels.ops.group_norm.tiling import Tiling
from fuse_kernels.sizes import channels_last
from tests.support.calls import BF16, CALLS, F32, GROUP_NORMS, LAST4, Call, group_norm, image, l2, with_neighbours

# They cut even a tiny tensor into several columns, batches and parts, some of them empty.
SPLIT_TILINGS = {"two_launches": Tiling(2, 16, 16, 16, 4, 3, 1), "three_launches": Tiling(3, 32, 32, 8, 2, 5, 2)}


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """An element that no kernel writes stays NaN."""
    empty = torch.empty_strided

    def poisoned(*args, device=None, **kwargs):
        return empty(*args, device=device or torch.get_default_device(), **kwargs).fill_(torch.nan)

    monkeypatch.setattr(torch, "empty_strided", poisoned)
    declaration._cached_plan.cache_clear()


def check(call, multiprocessors=132):
    op = getattr(call, "op", call)
    got, want = op.run_kernels(multiprocessors), op.run_reference()
    narrow = "16(" in op.program and op is not call
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
        tolerance = 2e-2 if narrow or a.dtype != F32 else 2e-4
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)
        if a.dtype != F32 and a.numel():  # only the order of a sum differs, which seldom survives a rounding
            assert (a != b).sum() <= 1 + 0.005 * a.numel()


@pytest.mark.many
@pytest.mark.parametrize("name", CALLS)
def test_kernels_equal_the_reference(name, kernel_device):
    check(CALLS[name]())


@pytest.mark.many
@pytest.mark.once
@pytest.mark.parametrize("tiling", SPLIT_TILINGS)
@pytest.mark.parametrize("name", GROUP_NORMS)
def test_group_norm_split_over_programs(name, tiling, kernel_device, monkeypatch):
    call, tiling = GROUP_NORMS[name](), SPLIT_TILINGS[tiling]
    if call.x.shape[1] > 100:
        tiling = dataclasses.replace(tiling, step=8 * tiling.step, channels=8 * tiling.channels)
    monkeypatch.setattr(importlib.import_module("fuse_kernels.ops.group_norm.op"), "choose_tiling", lambda *_: tiling)
    check(call)


@pytest.mark.many
@pytest.mark.parametrize(("channels", "groups"), [(64, 32), (320, 32), (96, 32), (60, 5), (48, 1), (24, 24)])
@pytest.mark.parametrize("order", [None, LAST4])
@pytest.mark.once
def test_a_program_holds_many_groups_of_a_short_sample(channels, groups, order, kernel_device):
    check(with_neighbours(group_norm(image(6, channels, 4, 5, order=order), groups, order=order or [])), 1)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], LAST4, [1, 2, 3, 0]])
def test_a_tile_and_a_border_span_samples(order, kernel_device):
    call = l2(image(40, 12, 1, 4, order=order), order=order, pad=[2, 0, 1, 1], pad_modes="er")
    assert all(launch.programs < 40 for launch in call.op.plan(1).launches)
    check(call, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_layouts_and_pads(seed, kernel_device):
    draw = random.Random(seed)
    groups, width, axes = draw.randint(1, 5), draw.randint(1, 13), draw.randint(1, 3)
    shape = (draw.randint(1, 3), groups * width, *(draw.randint(3, 6) for _ in range(axes)))
    orders = [draw.sample(range(len(shape)), len(shape)) for _ in range(2)]
    pad = {"pad": [draw.randint(0, 2) for _ in range(2 * axes)], "pad_modes": "".join(draw.choices("zer", k=axes))}
    x = image(*shape, order=orders[0])
    call = group_norm(x, groups, order=orders[1], **pad) if seed % 2 else l2(x, order=orders[1], **pad)
    check(with_neighbours(call) if draw.random() < 0.5 else call)


def test_a_spike_at_the_first_position_does_not_spoil_the_variance(kernel_device):
    x = 1e-2 * image(1, 8, 40, 40, dtype=F32) + 10
    x[:, :, 0, 0] = 0
    check(group_norm(x, 2, after="x * a + b"))


def test_nan_stays_in_its_group(kernel_device):
    x = image(2, 32, 4, 4, order=LAST4)
    x[1, 9, 2, 2] = torch.nan
    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[1, 8:12] = True
    assert torch.equal(group_norm(x, 8).op.run_kernels(132)[0].isnan(), expected)


def test_a_product_is_rounded_before_it_is_added(kernel_device):
    x, gate, residual = (image(2, 64, 8, 8) for _ in range(3))
    op = Call(x, [gate, residual], after="bf16(x * a); bf16(x + b)").op
    assert torch.equal(op.run_kernels(132)[0], x * gate + residual)


@pytest.mark.parametrize(
    ("shape", "launches"), [((2, 1280, 16, 16), 1), ((2, 320, 64, 64), 2), ((1, 128, 1024, 1024), 3)]
)
@pytest.mark.parametrize("order", [None, LAST4])
def test_launches_follow_the_size(shape, order, launches):
    with torch.device("meta"):
        assert len(group_norm(image(*shape, order=order), 32, order=order or []).op.plan(132).launches) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 320, 64, 64), (2, 960, 33, 31), (1, 128, 9, 200, 208), (3, 2560, 8, 8)])
@pytest.mark.parametrize("last", [False, True])
def test_real_sizes(shape, last):
    with torch.device("cuda"):
        order = channels_last(len(shape)) if last else []
        check(with_neighbours(group_norm(image(*shape, order=order), 32, order=order)))
        check(l2(image(*shape, order=order), order=order))


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["group_first", "group_last", "channel_padded"])
def test_more_than_2_to_the_31_elements(case):
    """The tensor is one slab many times over, so each slab of the result must be that of the slab alone."""
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    with torch.device("cuda"):
        order = LAST4 if case in ("group_last", "channel_padded") else []
        slab = image(1, 32, 128, 1024, order=order)
        if case == "channel_padded":
            call = l2(slab, order=order, pad=[0, 0, 1, 1], pad_modes="ze")
        else:
            call = group_norm(slab, 8, order=order)
        want, copies, rows = call.op.run_reference()[0], 520, slab.shape[2]
        memory_format = torch.channels_last if order else torch.contiguous_format
        whole = torch.empty(1, slab.shape[1], copies * rows, 1024, dtype=BF16, memory_format=memory_format)
        for part in whole.split(rows, 2):
            part.copy_(slab)
        assert whole.numel() > 2**31
        for part in dataclasses.replace(call, x=whole).op()[0].split(rows, 2):
            torch.testing.assert_close(part, want, rtol=2e-2, atol=2e-2)
