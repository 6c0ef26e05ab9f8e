"""Norms of many shapes, each alone. Their target is a tie. Under `@force` they show what the policy avoids."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import BF16, Workload, randn
from benchmarks.subgraphs import work

Norm = Callable[[Tensor, Tensor, Tensor], Tensor]
SHAPES: dict[str, Callable[[bool], Workload]] = {}


def group_norm(groups: int) -> Norm:
    return lambda x, w, b: F.group_norm(x, groups, w, b)


def channel_l2(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.normalize(x.float(), dim=1).to(x.dtype) * w.view(-1, *[1] * (x.ndim - 2))


def channel_layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x.movedim(1, -1), w.shape, w, b).movedim(-1, 1)


AROUND = {
    "silu": lambda norm, x, w, b: F.silu(norm(x, w, b)),
    "alone": lambda norm, x, w, b: norm(x, w, b),
    "then_relu": lambda norm, x, w, b: F.relu(norm(x, w, b)),
    "after_relu": lambda norm, x, w, b: F.silu(norm(F.relu(x), w, b)),
    "between": lambda norm, x, w, b: F.relu(norm(F.relu(x), w, b)),
    "padded": lambda norm, x, w, b: F.pad(F.silu(norm(x, w, b)), (1, 1, 1, 1)),
}


def build(norm: Norm, around: str, shape: tuple[int, ...], last: bool, dtype: torch.dtype, full: bool) -> Workload:
    x = randn(*(shape if full else (2, shape[1], *[3] * (len(shape) - 2))), dtype=dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x

    def fn(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        y = AROUND[around](norm, x, w, b)
        return y.movedim(1, -1).contiguous() if last else y

    return work(fn, x, randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype))


def add(name: str, norm: Norm, *shapes: tuple[int, ...], around: str = "silu", dtype: torch.dtype = BF16) -> None:
    for shape in shapes:
        for layout in ["first", "last"] if len(shape) > 2 else ["first"]:
            label = "_".join([name, around, "x".join(map(str, shape)), layout])
            SHAPES[label] = partial(build, norm, around, shape, layout == "last", dtype)


add("gn32", group_norm(32), (2, 320, 64, 64), (2, 640, 32, 32), (2, 1280, 8, 8), (1, 512, 64, 64), (1, 32, 16, 16))
add("gn32", group_norm(32), (16, 64, 32, 32), (64, 256, 14, 14), (4, 128, 133, 147), (8, 256, 1000), (4096, 512))
add("gn32", group_norm(32), (512, 256, 16), (64, 1024, 4, 4), (64, 512))
add("gn1", group_norm(1), (4, 64, 128, 128), (256, 48, 50))
add("gn64", group_norm(64), (4, 64, 128, 128))
add("gn32_fp32", group_norm(32), (4, 128, 128, 128), dtype=torch.float32)
for neighbours in ("alone", "then_relu", "after_relu", "between", "padded"):
    add("gn32", group_norm(32), (4, 128, 256, 256), (16, 256, 16, 16), around=neighbours)
add("l2", channel_l2, (1, 384, 4, 120, 208), (2, 256, 128, 128), (2, 96, 32, 32), (4, 24, 255, 255))
add("l2", channel_l2, (4, 192, 240, 416), (2, 96, 32, 32), around="padded")
add("ln", channel_layer_norm, (16384, 1024), (616, 768), (262144, 64), (64, 8192), (8, 128, 128, 128), (8, 320, 1500))
