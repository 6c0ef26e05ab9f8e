"""What an expert would try: Inductor's tuner, Liger's kernels, and a channels-last model with cuDNN's search."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.models import Workload
from benchmarks.subgraphs import SUBGRAPHS

CHANNELS_LAST = "inductor@channels_last"
VAES = ("qwen_image_vae", "sdxl_vae", "sdxl_vae_dynamic", "wan_vae", "wan_vae_stream", "hunyuan_vae", "vidtok", "movq")


def backends_for(name: str) -> list[str]:
    rivals = {"inductor@tuned": SUBGRAPHS, "liger": LIGER, CHANNELS_LAST: VAES}
    return [backend for backend, names in rivals.items() if name in names]


def channels_last(work: Workload) -> Workload:
    """The filters, in place, and the arguments."""

    def converted(x: Tensor) -> Tensor:
        if x.ndim not in (4, 5):
            return x
        new = x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
        new.__dict__.update(x.__dict__)  # which sizes are dynamic
        return new

    for part in (work.module or work.fn).modules():
        if isinstance(part, torch.nn.Conv2d | torch.nn.Conv3d):
            part.weight.data = converted(part.weight.data)
    return replace(work, args=tree_map_only(Tensor, converted, work.args))


def with_cudnn_search(call: Callable[[], Any]) -> Callable[[], Any]:
    """Torch remembers cuDNN's choices for each thread, so in a thread of its own no other backend shares them."""
    thread, searching = ThreadPoolExecutor(1), torch.backends.cudnn.flags

    def searched() -> Any:
        with searching(enabled=True, benchmark=True):
            return call()

    return lambda: thread.submit(contextvars.copy_context().run, searched).result()


@functools.cache
def liger() -> Any:
    from liger_kernel.transformers import functional

    return functional


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    return F.silu(liger().liger_group_norm(x, weight, bias, x.shape[1], 32, 1e-6)).contiguous(memory_format=layout)


def rms(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    return liger().liger_rms_norm(x, weight, eps)


def half_split(q: Tensor, k: Tensor, qw: Tensor, kw: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return liger().liger_rope(rms(q, qw).transpose(1, 2), rms(k, kw).transpose(1, 2), cos[0], sin[0])


def partly_half_split(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    normed = [rms(x, None, 1e-5).transpose(1, 2) for x in (q, k)]
    return [x.transpose(1, 2) for x in liger().liger_rope(*normed, cos[:, :, 0], sin[:, :, 0])]


def complex_pairs(q: Tensor, k: Tensor, qw: Tensor, kw: Tensor, turn: Tensor) -> Any:
    from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction

    return LigerLlama4RopeFunction.apply(*(rms(x, w).view(1, len(turn), -1, 128) for x, w in ((q, qw), (k, kw))), turn)


def pairs(step: int, q: Tensor, k: Tensor, qw: Tensor, kw: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return complex_pairs(q, k, qw, kw, torch.complex(cos[0, ..., ::step], sin[0, ..., ::step]))


def gate_norm_modulate(r: Tensor, x: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    r = torch.addcmul(r, gate, x)
    return r, liger().liger_layer_norm(r, 1 + scale.flatten(), shift.flatten(), 1e-6)


def zero_centered_rms(x: Tensor, weight: Tensor) -> Tensor:
    return liger().liger_rms_norm(x, weight, 1e-6, offset=1.0, casting_mode="gemma")


# The subgraphs for which Liger has kernels.
LIGER: dict[str, Callable[..., Any]] = {
    **{name: group_norm for name in SUBGRAPHS if name.startswith("group_norm")},
    "gate_norm_modulate": gate_norm_modulate,
    "qk_half_split": half_split,
    "qk_half_split_decode": half_split,
    "qk_interleaved": functools.partial(pairs, 2),
    "qk_complex": complex_pairs,
    "qk_across_heads": functools.partial(pairs, 1),
    "qk_partial": partly_half_split,
    "zero_centered_rms": zero_centered_rms,
    "zero_centered_rms_decode": zero_centered_rms,
    "gated_rms": lambda x, gate, weight: liger().liger_swiglu(gate, rms(x, weight)),
}
