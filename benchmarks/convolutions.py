"""Single convolutions behind what the family `convolution` folds into them, and 3-D ones over a range of widths.

A width belongs in a card's `wider_filters` if its `width_*` workload is slower under Inductor than a larger one's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import Workload, randn


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


def causal(x: Tensor, mode: str = "constant") -> Tensor:
    return F.pad(x, (1, 1, 1, 1, 2, 0), mode)


def layer(
    front: Callable[[Tensor], Tensor], shape: tuple[int, ...], outputs: int, full: bool, **options: Any
) -> Workload:
    """The input is channels-last, as inside a model, and the filter is as a checkpoint has it."""
    shape, axes = shape if full else (*shape[:2], *(min(size, 4) for size in shape[2:])), len(shape) - 2
    x = randn(*shape).movedim(1, -1).contiguous().movedim(-1, 1)
    weight = randn(outputs, shape[1], *[3] * axes) / (shape[1] * 3**axes) ** 0.5
    convolve = F.conv2d if axes == 2 else F.conv3d

    def fn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return convolve(front(x), weight, bias, **options)

    return Workload(fn, (x, weight, randn(outputs)), cuda_graph=True)


UPSAMPLED = [(1, 512, 128), (1, 512, 256), (1, 256, 512), (1, 64, 512), (2, 1280, 32), (8, 1280, 16), (8, 640, 32)]
NARROW = [
    ((1, 128, 1024, 1024), 3, 1),
    ((1, 96, 6, 482, 834), 3, 0),
    ((1, 128, 256, 256), 3, 1),
    ((4, 512, 128, 128), 8, 1),
]
CONVOLUTIONS: dict[str, Callable[[bool], Workload]] = {
    **{
        f"upsampled_{batch}x{width}x{side}": partial(layer, doubled, (batch, width, side, side), width, padding=1)
        for batch, width, side in UPSAMPLED
    },
    "upsampled_reflected": partial(layer, lambda x: F.pad(doubled(x), [1] * 4, "reflect"), (1, 256, 256, 256), 256),
    "upsampled_video": partial(layer, lambda x: causal(doubled(x), "replicate"), (1, 256, 4, 128, 128), 256),
    "one_frame_behind_zeros": partial(layer, causal, (1, 96, 1, 1024, 1024), 96),
    "one_frame_repeated": partial(layer, partial(causal, mode="replicate"), (1, 256, 1, 512, 512), 256),
    "even_zeros": partial(layer, lambda x: F.pad(x, (1, 1, 1, 1)), (1, 192, 6, 240, 416), 192),
    "one_sided_zeros": partial(layer, lambda x: F.pad(x, (0, 1, 0, 1)), (1, 128, 1024, 1024), 128, stride=2),
    **{
        f"narrow_{'x'.join(map(str, shape))}_to_{outputs}": partial(
            layer, torch.positive, shape, outputs, padding=padding
        )
        for shape, outputs, padding in NARROW
    },
    **{
        f"width_{width}": partial(layer, torch.positive, (1, 96, 6, 242, 418), width)
        for width in (3, 8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 288, 320, 384)
    },
}
