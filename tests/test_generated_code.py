"""The CUDA code that the backend generates and the kernels that it builds, with no GPU.

Each check runs in one helper process, where torch believes in a card and Triton does not interpret.
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support import offline
from tests.support.calls import BF16, CALLS


@pytest.fixture(scope="module")
def pretending():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=offline.pretend_gpu) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield lambda check, *args: pool.submit(check, *args).result()


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


def residual_block(x, w, b):
    def convolve(y):
        return F.conv3d(F.pad(y, (1, 1, 1, 1, 2, 0), "replicate"), w, b)

    h = convolve(F.interpolate(F.conv3d(x, w, b), scale_factor=2.0))
    h = h + convolve(F.silu(F.group_norm(h, 32, b, b)))
    return convolve(F.silu(F.normalize(h.float(), dim=1).to(BF16) * b[:, None, None, None]))


def block_code(dynamic=False):
    x = meta(1, 128, 6, 130, 130)
    args = (x, meta(128, 128, 3, 3, 3), meta(128))
    if dynamic:
        torch._dynamo.mark_dynamic(x, [3, 4])
    return offline.generated_code(residual_block, args, backend="fuse_pass")


def block_launches(dynamic):
    return " ".join(re.sub(r"^(triton_poi).*|^fuse_pass_|^extern_kernels\.", r"\1", n) for n in offline.launches(block_code(dynamic)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nothing_but_our_kernels_stands_between_convolutions(pretending, dynamic):
    assert pretending(block_launches, dynamic).split() == [
        *("triton_poi", "triton_poi", "convolution"),  # the input and the weight become channels-last
        *("map", "fill_border", "convolution"),
        *("group_moments", "group_statistics", "map", "fill_border", "convolution"),
        *("channel_norm", "fill_border", "convolution"),
        "triton_poi",  # the last bias, and eager's strides
    ]


def block_accesses(capability, dynamic):
    kernels = offline.build(block_code(dynamic), capability).items()
    ptx = {name: kernel.asm["ptx"] for name, kernel in kernels if "statistics" not in name}
    return {name: ("ld.global.v4.b32" in text, "st.global.b16" in text) for name, text in ptx.items()}


@pytest.mark.parametrize(("capability", "dynamic"), [(80, False), (90, True), (100, False)])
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
    assert not re.search(r"fma\.\w+\.bf16", ptx)


def direct_kernels(name):
    return len(offline.build_direct(CALLS[name]()))


@pytest.mark.parametrize("name", ["rank_2", "fp16", "per_frame", "l2_mixed_pad", "layer_norm_too_wide_for_registers", "restride_3d"])
def test_direct_calls_build(pretending, name):
    assert pretending(direct_kernels, name) > 0
