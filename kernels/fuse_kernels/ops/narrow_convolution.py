"""A convolution with a handful of outputs, such as a decoder's last. It would leave a tile of cuDNN's mostly idle."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fuse_kernels.codegen.lane_mixing import matmul
from fuse_kernels.op import Op, declare
from fuse_kernels.plan import Plan, constant
from fuse_kernels.sizes import Size, cdiv, channels_last, hint, is_dense, plain, power_of_two, spans
from fuse_kernels.toolchain import tl, triton

POSITIONS = 256  # in a tile
MOST_COLUMNS = 32


def columns(weight: Tensor) -> int:
    """The product has a column for each output and each tap along the last axis."""
    return power_of_two(weight.shape[0]) * power_of_two(weight.shape[-1])


def tiling(rows: Size, length: Size, taps: int) -> tuple[int, tuple[Size, Size]]:
    """Return a tile's height, and how many tiles lie down and across a frame of results."""
    reach = taps - 1  # So many positions of a tile's row give no result.
    height = min(POSITIONS // min(max(power_of_two(16 * reach), 32), POSITIONS), power_of_two(rows))
    return height, (cdiv(rows, height), cdiv(length, POSITIONS // height - reach))


@dataclass
class NarrowConvolution(Op):
    """`x` and `weight` are 16-bit and channels-last, and the result is contiguous. It has no stride or dilation."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    padding: list[int]

    def unsupported(self) -> str | None:
        x, weight, bias = self.x, self.weight, self.bias
        if x.dtype not in (torch.float16, torch.bfloat16) or any(t.dtype != x.dtype for t in self.tensor_arguments()):
            return "the tensors must have one dtype, fp16 or bf16"
        if not (3 <= x.ndim == weight.ndim == len(self.padding) + 2 <= 5 and min(self.padding) >= 0):
            return "x and weight must have one to three axes of positions, each with a padding that is not negative"
        if not spans(x.shape[1:2], weight.shape[1:2]) or not (bias is None or spans(bias.shape, weight.shape[:1])):
            return f"the shapes {[list(t.shape) for t in self.tensor_arguments()]} do not fit each other"
        if min(*map(int, weight.shape), *map(hint, self._shape())) < 1:  # `int` fixes a filter's symbolic sizes.
            return "the filter or the result is empty"
        if columns(weight) > MOST_COLUMNS:
            return f"its outputs times its last axis's taps, each rounded up to a power of two, exceed {MOST_COLUMNS}"
        if not all(is_dense(t, channels_last(x.ndim)) for t in (x, weight)):
            return "x and weight must be channels-last"
        return None

    def _shape(self) -> list[Size]:
        axes = zip(self.x.shape[2:], self.weight.shape[2:], self.padding, strict=True)
        return [self.x.shape[0], self.weight.shape[0], *(size + 2 * pad - taps + 1 for size, taps, pad in axes)]

    def outputs(self) -> list[Tensor]:
        return [self.x.new_empty(self._shape())]

    def reference(self) -> list[Tensor]:
        ones, zeros = [1] * len(self.padding), [0] * len(self.padding)
        x, weight, bias = self.x.double(), self.weight.double(), None if self.bias is None else self.bias.double()
        return [torch.convolution(x, weight, bias, ones, self.padding, ones, False, zeros, 1)]

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan, missing = Plan(self.outputs()), 5 - self.x.ndim
        (y,), (outputs, channels) = plan.outputs, map(plain, self.weight.shape[:2])
        sizes, taps, results = ((*[1] * missing, *map(plain, t.shape[2:])) for t in (self.x, self.weight, y))
        height, tiles = tiling(results[1], results[2], taps[2])
        width, stepped, block = POSITIONS // height, power_of_two(taps[2]), 32 if channels % 64 else 64
        plan.launch(
            _narrow_convolution,
            y.shape[0] * results[0] * tiles[0] * tiles[1],
            4,
            *(self.x, self.weight, self.bias, y, None if self.bias is None else self.bias.stride(0)),
            *(sizes, results, tiles, taps, (*[0] * missing, *self.padding)),
            *(constant(channels), cdiv(channels, block), outputs, width, height, block),
            *(stepped, max(power_of_two(outputs), 16 // stepped)),
            writes=[y],
        )
        return plan


@triton.jit
def _narrow_convolution(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    bias_stride: tl.tensor,
    sizes: tl.tuple,
    results: tl.tuple,
    tiles: tl.tuple,
    taps: tl.tuple,
    padding: tl.tuple,
    channels: tl.tensor,
    blocks: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Each input meets all taps of the last axis at once, and a result then gathers its terms from its neighbours.

    Frames are the innermost programs, so that those which read the same inputs find them in the cache.
    """
    frame, rest = tl.program_id(0) % results[0], tl.program_id(0) // results[0]
    left, rest = rest % tiles[1] * (WIDTH - taps[2] + 1), rest // tiles[1]
    top, sample = rest % tiles[0] * HEIGHT, (rest // tiles[0]).to(tl.int64)
    position, column = tl.arange(0, HEIGHT * WIDTH)[:, None], tl.arange(0, TAPS * OUTPUTS)[None, :]
    row, across, tap = top + position // WIDTH, left + position % WIDTH, column // OUTPUTS
    is_used = (tap < taps[2]) & (column % OUTPUTS < outputs)
    filters = weight + (column % OUTPUTS * (taps[0] * taps[1] * taps[2]) + tap) * channels
    terms = tl.zeros((HEIGHT * WIDTH, TAPS * OUTPUTS), tl.float32)
    for step in tl.range(taps[0] * taps[1] * blocks, num_stages=3):
        line, channel = step // blocks, step % blocks * CHANNELS + tl.arange(0, CHANNELS)
        t, h, w = frame + line // taps[1] - padding[0], row + line % taps[1] - padding[1], across - padding[2]
        inside = (t >= 0) & (t < sizes[0]) & (h >= 0) & (h < sizes[1]) & (w >= 0) & (w < sizes[2])
        at = (((sample * sizes[0] + t) * sizes[1] + h) * sizes[2] + w) * channels
        inputs = tl.load(x + at + channel[None, :], inside & (channel < channels)[None, :], 0.0)
        at = line * taps[2] * channels + channel[:, None]
        terms += matmul(inputs, tl.load(filters + at, is_used & (channel < channels)[:, None], 0.0))
    terms = tl.where(is_used, tl.gather(terms, tl.minimum(position + tap, HEIGHT * WIDTH - 1), 0), 0.0)
    total, output = tl.sum(terms.reshape(HEIGHT * WIDTH, TAPS, OUTPUTS), 1), tl.arange(0, OUTPUTS)[None, :]
    if bias is not None:
        total += tl.load(bias + output * bias_stride, output < outputs, 0.0)
    inside = (position % WIDTH <= WIDTH - taps[2]) & (row < results[1]) & (across < results[2]) & (output < outputs)
    at = (((sample * outputs + output) * results[0] + frame) * results[1] + row) * results[2] + across
    tl.store(y + at, total, inside)


declare("narrow_convolution", NarrowConvolution)
