"""Feed-forward layers alone, whose floor is their weights, and four layers of Qwen3 0.6B, at 1 to 16 rows."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import Workload, decode, qwen3_config, randn

LAYERS = 4
WIDTHS = {"small": (1024, 3072), "large": (4096, 14336)}


def feed_forward(x: Tensor, layers: list[tuple[Tensor, ...]]) -> Tensor:
    for scale, gate, up, down in layers:
        y = F.rms_norm(x, scale.shape, scale)
        x = x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)
    return x


def stack(rows: int, widths: tuple[int, int], full: bool) -> Workload:
    width, inner = widths if full else (32, 48)
    shapes = ((inner, width), (inner, width), (width, inner))
    layers = [(randn(width), *(randn(*shape) / shape[1] ** 0.5 for shape in shapes)) for _ in range(LAYERS)]
    return Workload(feed_forward, (randn(rows, width), layers), cuda_graph=True, floor_bytes=6 * LAYERS * width * inner)


def step(rows: int, full: bool) -> Workload:
    config = qwen3_config(*WIDTHS["small"], 16, 8, LAYERS) if full else qwen3_config(32, 48, 2, 1, 1)
    return decode(config, rows, 512 if full else 16)


PRODUCTS: dict[str, Callable[[bool], Workload]] = {
    **{
        f"feed_forward_{name}_{rows}": partial(stack, rows, widths)
        for name, widths in WIDTHS.items()
        for rows in (1, 2, 3, 4, 8, 16)
    },
    **{f"qwen3_step_{rows}": partial(step, rows) for rows in (1, 2, 4, 8, 16)},
}
