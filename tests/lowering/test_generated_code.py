"""The CUDA code that the backend generates and the kernels that it builds, with no GPU."""

import re
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from fuse_pass import FusedBackend
from tests.support import emulation, offline
from tests.support.calls import BF16, CALLS, image
from tests.support.checking import Trap, check
from tests.support.generated import check_generated, code_of


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


def residual_block(x, w, b):
    def convolve(y):
        return F.conv3d(F.pad(y, (1, 1, 1, 1, 2, 0), "replicate"), w, b)

    h = convolve(F.interpolate(F.conv3d(x, w, b), scale_factor=2.0))
    h = h + convolve(F.silu(F.group_norm(h, 32, b, b)))
    return convolve(F.silu(F.normalize(h.float(), dim=1).to(BF16) * b[:, None, None, None]))


def block_code(dynamic=False, disable=()):
    x = meta(1, 128, 6, 130, 130)
    args = (x, meta(128, 128, 3, 3, 3), meta(128))
    if dynamic:
        torch._dynamo.mark_dynamic(x, [3, 4])
    return offline.generated_code(residual_block, args, backend="fuse_pass", options={"fuse_pass.disable": disable})


def block_launches(dynamic):
    return " ".join(
        re.sub(r"^(triton_poi).*|^fuse_pass_|^extern_kernels\.", r"\1", n)
        for n in offline.launches(block_code(dynamic))
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.once
def test_nothing_but_our_kernels_stands_between_convolutions(pretending, dynamic):
    assert pretending(block_launches, dynamic).split() == [
        *("triton_poi", "triton_poi", "convolution"),  # the input and the weight become channels-last
        *("triton_poi",) * 3,  # the small tensor is padded, and the filter is folded in two steps
        *("convolution", "triton_poi"),  # the phases are interleaved
        *("group_moments", "group_statistics", "pointwise", "fill_border", "convolution"),
        *("channel_norm", "fill_border", "convolution"),
        "triton_poi",  # the last bias, and eager's strides
    ]


def block_accesses(capability, dynamic):
    kernels = offline.build(block_code(dynamic, "convolution"), capability).items()  # so with the upsampling
    ptx = {name: kernel.asm["ptx"] for name, kernel in kernels if "statistics" not in name}
    return {name: ("ld.global.v4.b32" in text, "st.global.b16" in text) for name, text in ptx.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dynamic"), [(80, False), (90, True), (100, False)])
@pytest.mark.once
def test_kernels_build_and_move_16_bytes_at_a_time(pretending, capability, dynamic):
    accesses = pretending(block_accesses, capability, dynamic)
    assert len(accesses) >= 5
    assert set(accesses.values()) == {(True, False)}, accesses


def modulated_ptx():
    def fn(x, scale, shift):
        return F.silu(F.group_norm(x, 4) * scale + shift)

    code = offline.generated_code(fn, [meta(2, 32, 8, 8) for _ in range(3)], backend="fuse_pass")
    return [kernel.asm["ptx"] for kernel in offline.build(code).values()]


def test_a_small_group_norm_is_one_launch_that_keeps_its_roundings(pretending):
    (ptx,) = pretending(modulated_ptx)
    assert "cvt.rn.bf16x2.f32" in ptx
    assert not re.search(r"fma\.\w+\.bf16\w* %\w+, %\w+, %\w+, %", ptx)  # A packed step has a constant operand.


def direct_kernels(name):
    return len(offline.build_direct(CALLS[name]().op))


@pytest.mark.parametrize("name", ["rank_2", "fp16", "per_frame", "l2_mixed_pad", "layer_norm_too_wide_for_registers"])
def test_direct_calls_build(pretending, name):
    assert pretending(direct_kernels, name) > 0


def interleaved_frames(x, w, b):
    """The op reads a view that no strides describe, so Inductor must copy it, and is free to choose the layout."""
    pairs = F.conv3d(x, w, b, padding=1).view(1, 2, 8, *x.shape[2:])
    frames = torch.stack((pairs[:, 0], pairs[:, 1]), 3).flatten(2, 3).transpose(1, 2).flatten(0, 1)
    enlarged = F.interpolate(frames.float(), scale_factor=2.0, mode="nearest-exact").to(x.dtype)
    return F.silu(F.group_norm(F.conv2d(enlarged, w[:, :8, 0]), 4)), frames.amax((0, 1)) + pairs.amax()


def computed_inputs(x, w, b):
    """Each operand is a different kind of value that Inductor has yet to compute."""
    turned = (x * x).transpose(1, 3).reshape(1, 4, -1, 6)
    scale, shift = (b * b).view(2, 2, 4).transpose(0, 2).flatten()[:4, None, None], turned.flip(2).abs()[:, :1]
    return F.silu(F.group_norm(turned, 2) * scale + shift), F.silu(F.layer_norm(x.abs()[:, ::2].mT, (4,)))


def streaming_block(x, w, b):
    h = F.conv3d(x, w, b, padding=1)
    y = F.silu(F.normalize(h.float(), dim=1).to(BF16) * b[:, None, None, None])
    return h + F.conv3d(F.pad(torch.cat([x, y], 2), (1, 1, 1, 1)), w, b)[:, :, 1:], y[:, :, -2:].clone()


def cropped_cache(x, w, b):
    """The op reads its history from an offset, which is symbolic with the number of frames."""
    y = F.silu(F.group_norm(F.conv3d(x[..., 1:, 1:], w, b, padding=1), 4))
    return F.conv3d(F.pad(torch.cat([x[..., 1:, 1:], y], 2), (1, 1, 1, 1, 2 - x.shape[2], 0)), w, b)


def small_arguments():
    torch.manual_seed(0)
    return image(1, 16, 3, 4, 6), 0.05 * torch.randn(16, 16, 3, 3, 3, dtype=BF16), torch.randn(16, dtype=BF16)


def forced_code(fn, dynamic):
    return offline.generated_code(fn, small_arguments(), backend=FusedBackend(force=True), dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [(interleaved_frames, False), (computed_inputs, False), *product([streaming_block, cropped_cache], [False, True])],
)
@pytest.mark.once
def test_generated_code_gives_eagers_values(pretending, kernel_device, fn, dynamic):
    if kernel_device == "cuda":
        backend = FusedBackend(force=True)
    else:
        code = pretending(forced_code, fn, dynamic)
        assert any(name.startswith("fuse_pass") for name in offline.launches(code))
        backend = emulation.backend_running(code)
    check(Trap(fn, [small_arguments()], compile_kwargs={"dynamic": dynamic}), backend)


def small_padded_norm():
    def fn(x):
        return F.pad(F.silu(F.normalize(x, dim=1)), (1, 1, 1, 1)).contiguous(memory_format=torch.channels_last_3d)

    return fn, (torch.randn(1, 16, 4, 16, 16).contiguous(memory_format=torch.channels_last_3d),)


def small_border_kernels():
    return sorted(offline.build(code_of(small_padded_norm, force=True)))


def test_a_small_border_is_built_without_packed_integers(pretending):
    assert pretending(small_border_kernels) == ["fuse_pass_channel_norm_0", "fuse_pass_fill_border_1"]


def test_a_small_border_is_written_whole(kernels, pretending):
    check_generated(kernels, pretending, small_padded_norm, force=True)
