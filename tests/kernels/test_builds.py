"""Every kernel builds for every card, with no GPU."""

import importlib
import pkgutil
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import fuse_kernels
from benchmarks.models import randn
from benchmarks.subgraphs import SUBGRAPHS
from fuse_kernels import hardware, ops
from fuse_kernels.ir import filters
from fuse_kernels.ir.nodes import Result
from fuse_kernels.ir.text import text_of
from fuse_kernels.op import Op
from fuse_kernels.ops.attention.wide import Softmax
from fuse_kernels.ops.images import Images
from fuse_kernels.plan import map_tensors
from fuse_pass.options import FAMILIES
from tests.support import offline
from tests.support.attention import ATTENTIONS, summary_of
from tests.support.calls import CALLS, LAST4, group_norm, image, l2
from tests.support.convolving import NARROW
from tests.support.direct import arguments, for_keys, q_and_k, residual_arguments, rope_arguments, rotation_arguments
from tests.support.generated import code_of
from tests.support.products import named

CARDS = [10 * card.capability[0] + card.capability[1] for card in hardware.CARDS]


def depthwise():
    x, along = image(2, 24, 40, order=[0, 2, 1]), filters.Filter(2, 1, (((0, 2), (1, 0)), ((0, 3), (1, 1))))
    program = filters.program(along, (2, 24, 42), (1, 1), Result(x.dtype, (2, 24, 82), (0, 2, 1)), False, lambda y: y)
    return SimpleNamespace(op=Images("depthwise", [x, randn(24, 1, 4)], *text_of(program)))


IMAGE_OPS = {
    "depthwise": depthwise,
    "group_norm_in_one_launch": CALLS["fp16"],
    "group_norm_in_two": lambda: group_norm(image(2, 320, 64, 64), 32),
    "group_norm_in_three": lambda: group_norm(image(1, 128, 1024, 1024, order=LAST4), 32, order=LAST4),
    "channel_norm": CALLS["l2_mixed_pad"],
    "transposing_1024_channels": lambda: l2(image(1, 1024, 2, 90, 160), order=[0, 2, 3, 4, 1]),
    "wide_channel_norm": CALLS["layer_norm_too_wide_for_registers"],
    "upsample": CALLS["upsample_sum"],
}
ROW_SITES = {
    "qk_half_split": "qk_norm_rope",
    "qk_complex": "qk_norm_rope",
    "qk_across_heads": "qk_norm_rope",
    "indexer_k": "indexer_k",
    "indexer_k_store": "indexer_k",
    "gate_norm_modulate": "gated_residual",
    "gated_rms": "rms_norm",
    "swiglu7": "swiglu",
}
DIRECT = {
    "apply_group_norm_silu": lambda fn: fn(
        *offline.on_fake_gpu((torch.empty(2, 8, 4, 4), torch.nn.GroupNorm(2, 8))), torch.nn.SiLU()
    ),
    "fused_inplace_qknorm_rope": lambda fn: fn(*q_and_k((given := rope_arguments())[0]), *given[1:], is_neox=False),
    "fused_k_indexer_norm_rope": lambda fn: fn(**for_keys(arguments([0, 1]))),
    "fused_k_indexer_norm_rope_store": lambda fn: fn(**arguments([0, 1])),
    "gated_rms_norm": lambda fn: fn(randn(3, 128), randn(3, 128), randn(128), 1e-6),
    "residual_gate_add": lambda fn: fn(randn(3, 128), randn(3, 128), randn(128)),
    "zero_centered_rms_norm": lambda fn: fn(randn(3, 128), randn(128), 1e-6),
    "try_qk_norm_rope_exact": lambda fn: fn(**rotation_arguments()),
    "try_scaled_residual_exact": lambda fn: fn(**residual_arguments(3)),
    "SwiGLU7": lambda kind: kind()(randn(3, 128)),
}
OTHER_OPS = {"narrow": NARROW["widest"], "softmax": lambda: Softmax(torch.empty(8, 16384), 0.5, True)}
LARGEST_TILES = ("decoding_slopes", "decoding_widest_fp32", "prompt_unmasked_capped", "prompt_widest")


def cards_for(name):
    if name == "prompt_widest":  # Its tile is a large one.
        return [90]
    return [
        number
        for number, card in zip(CARDS, hardware.CARDS, strict=True)
        if card.fp8 or not name.endswith(("_store", "fp8"))
    ]


def targets(kernels):
    """The cards that these kernels have machine code for."""
    return {int(re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1]) for kernel in kernels if kernel.asm["cubin"]}


def image_op(name):
    with torch.device("meta"):
        return IMAGE_OPS[name]().op


def other_op(name):
    with torch.device("meta"):
        return OTHER_OPS[name]()


def other_targets(name):
    return [targets(offline.build_direct(other_op(name), card)) for card in CARDS]


def image_targets(name):
    return [targets(offline.build_direct(image_op(name), card)) for card in CARDS]


def row_targets(name):
    with torch.device("meta"):
        work = SUBGRAPHS[name](True)
    code = offline.generated_code(work.fn, work.args, backend="fuse_pass")
    assert f"fuse_pass_{ROW_SITES[name]}" in offline.launches(code)
    return [targets(offline.build(code, card).values()) for card in cards_for(name)]


def direct_targets(name):
    with (
        torch.no_grad(),
        mock.patch.object(hardware, "unsupported", return_value=None),
        mock.patch.object(hardware, "inexact", return_value=None),
        mock.patch.object(Op, "__call__", autospec=True, side_effect=lambda op: op.outputs()) as called,
    ):
        DIRECT[name](getattr(fuse_kernels, name))
    (op,) = called.call_args.args
    unfaked = type(op)(*map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), op.arguments()))
    return [targets(offline.build_direct(unfaked, card)) for card in cards_for(name)]


def attention_ops(name):
    with torch.device("meta"):
        op = ATTENTIONS[name]()
    return [op] if op.mask is None else [op, summary_of(op)]


def attention_targets(name):
    ops = attention_ops(name)
    return [targets(kernel for op in ops for kernel in offline.build_direct(op, card)) for card in cards_for(name)]


def matvec_targets(name):
    early = code_of(named, (name,), force=True)
    with mock.patch.object(hardware, "launches_early", return_value=False):
        late = code_of(named, (name,), force=True)
    return [targets(offline.build(early if card >= 90 else late, card).values()) for card in cards_for(name)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "name"),
    [(image_targets, name) for name in IMAGE_OPS]
    + [(row_targets, name) for name in ROW_SITES]
    + [(direct_targets, name) for name in DIRECT]
    + [(attention_targets, name) for name in LARGEST_TILES]
    + [(other_targets, name) for name in OTHER_OPS]
    + [(matvec_targets, name) for name in ("clamped_and_packed", "experts", "fp8")],
)
@pytest.mark.once
def test_it_builds_for_every_card(pretending, build, name):
    assert pretending(build, name) == [{card} for card in cards_for(name)]


def image_kernels():
    """Those in the source that no other calls, and those that are built above."""
    names = [each.name for each in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    functions = [member.fn for member in members if isinstance(member, triton.JITFunction)]
    called = {name for function in functions for name in function.__code__.co_names}
    launched = {launch.kernel.__name__ for name in IMAGE_OPS for launch in image_op(name).plan(132).launches}
    launched |= {launch.kernel.__name__ for op in attention_ops("decoding_slopes") for launch in op.plan(132).launches}
    launched |= {launch.kernel.__name__ for name in OTHER_OPS for launch in other_op(name).plan(132).launches}
    return {function.__name__ for function in functions} - called, launched


def test_no_kernel_family_or_direct_function_is_left_out(pretending):
    written, launched = pretending(image_kernels)
    assert written == launched - {"_channel_norm", "_pointwise"}  # Those two are generated.
    assert {"attention", "convolution", "matvec", "norm_act", *ROW_SITES.values()} == set(FAMILIES) - {"epilogue"}
    launch_nothing = {"available", "H3_VAE_OPERATOR_TABLE", "H3VAEOperatorSet", "resolve_h3_vae_operators"}
    assert {*launch_nothing, "KernelInfo", "registry", *DIRECT} == set(fuse_kernels.__all__)
