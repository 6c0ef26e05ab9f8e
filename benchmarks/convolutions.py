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


def smoothly_enlarged(x: Tensor, lowpass: Tensor, ratio: int = 2) -> Tensor:
    """The upsampler of an alias-free activation. `lowpass` is one filter for all channels, or one for each."""
    taps, channels = lowpass.shape[-1], x.shape[1]
    pad, weight = taps // ratio - 1, lowpass.expand(channels, -1, -1)
    x = ratio * F.conv_transpose1d(F.pad(x, (pad, pad), "replicate"), weight, stride=ratio, groups=channels)
    return x[..., pad * ratio + (taps - ratio) // 2 : -(pad * ratio + (taps - ratio + 1) // 2)]


def smoothly_reduced(x: Tensor, lowpass: Tensor, ratio: int = 2) -> Tensor:
    taps, channels = lowpass.shape[-1], x.shape[1]
    x = F.pad(x, ((taps - 1) // 2, taps // 2), "replicate")
    return F.conv1d(x, lowpass.expand(channels, -1, -1), stride=ratio, groups=channels)


def alias_free(x: Tensor, lowpass: Tensor) -> Tensor:
    return smoothly_reduced(smoothly_enlarged(x, lowpass).relu(), lowpass)


def plain_depthwise(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(x, weight, groups=x.shape[1])


def haar(x: Tensor, weight: Tensor) -> Tensor:
    x = F.conv3d(x, weight[:, :, None, None], stride=(1, 1, 2), groups=x.shape[1])
    return F.conv_transpose3d(x, weight[:, :, :, None, None], stride=(2, 1, 1), groups=x.shape[1])


def filtered(
    fn: Callable[..., Tensor], shape: tuple[int, ...], weight: tuple[int, ...], dtype: torch.dtype, full: bool
) -> Workload:
    shape = shape if full else (*shape[:2], *(min(size, 32) for size in shape[2:]))
    return Workload(fn, (randn(*shape).to(dtype), randn(*weight).to(dtype) / weight[-1] ** 0.5), cuda_graph=True)


def lines(width: int, length: int, taps: int, full: bool) -> Workload:
    """Four 1-D layers whose filters outweigh their inputs, as at the narrow end of an audio model."""
    width = width if full else 8
    weights = [randn(width, width, taps) / (width * taps) ** 0.5 for _ in range(4)]

    def fn(x: Tensor, *weights: Tensor) -> Tensor:
        for weight in weights:
            x = x + F.conv1d(F.silu(x), weight, padding=taps // 2)
        return x

    return Workload(fn, (randn(1, width, length), *weights), cuda_graph=True)


LINES = [(1536, 512, 3), (1024, 128, 7), (1024, 32, 3), (512, 256, 5), (512, 32, 11), (256, 64, 3), (128, 32, 5)]
FILTERED = [
    (alias_free, (1, 96, 65536), (1, 1, 12), torch.bfloat16),
    (alias_free, (1, 96, 65536), (1, 1, 12), torch.float32),
    (alias_free, (1, 64, 256), (1, 1, 12), torch.bfloat16),
    (plain_depthwise, (8, 1024, 2063), (1024, 1, 16), torch.bfloat16),
    (plain_depthwise, (8, 1024, 2063), (1024, 1, 16), torch.float32),
    (plain_depthwise, (1, 8192, 515), (8192, 1, 4), torch.float16),
    (plain_depthwise, (1, 32, 258), (32, 1, 3), torch.float32),
    (haar, (1, 24, 9, 256, 256), (24, 1, 2), torch.bfloat16),
]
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
        f"{fn.__name__}_{'x'.join(map(str, shape))}_{str(dtype)[6:]}": partial(filtered, fn, shape, weight, dtype)
        for fn, shape, weight, dtype in FILTERED
    },
    **{f"lines_{'x'.join(map(str, sizes))}": partial(lines, *sizes) for sizes in LINES},
    **{
        f"width_{width}": partial(layer, torch.positive, (1, 96, 6, 242, 418), width)
        for width in (3, 8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 288, 320, 384)
    },
}
