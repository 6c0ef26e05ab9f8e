"""One way to ask for a convolution, as a PyTorch function of the tensor behind its padding and upsampling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fuse_kernels.ops.narrow_convolution import NarrowConvolution
from fuse_kernels.ops.pad_border import MODES
from fuse_kernels.ops.restride import restride
from fuse_kernels.sizes import channels_last
from fuse_patterns.convolution.found import Axis

from .folds import Fold


@dataclass(frozen=True)
class Form:
    folds: tuple[Fold, ...]
    groups: int = 1
    frames: Axis | None = None  # The batch has frames, which are repeated behind the convolution.
    transposed: bool = False  # A transposed convolution computes the phases, and interleaves them as it writes.
    idle_channels: int = 0  # The filter gets this many outputs more, which nothing reads.
    narrow: bool = False  # Our kernel for a handful of outputs stands in for the library.

    @property
    def is_flat(self) -> bool:
        """One frame meets one frame of the filter, so the convolution is 2-D."""
        return len(self.folds) == 3 and self.folds[0].has_one_position

    @property
    def asked(self) -> tuple[Fold, ...]:
        """The library sees these axes."""
        return self.folds[self.is_flat :]

    @property
    def phases(self) -> int:
        return math.prod(fold.phases for fold in self.folds)

    @property
    def sums_taps(self) -> bool:
        return any(fold.phases > 1 or (fold.mode == "e" and fold.is_shortened) for fold in self.folds)

    @property
    def pads(self) -> bool:
        """A padded copy stands in front of the library."""
        return any(any(fold.pad) for fold in self.folds)

    @property
    def computes_extra_results(self) -> bool:
        """Its padding was made even."""
        return any(fold.axis.factor == 1 and any(fold.crop) for fold in self.folds)

    @property
    def can_be_transposed(self) -> bool:
        plain = (
            fold.axis.stride == fold.axis.dilation == fold.repeats == 1
            and not (any(fold.pad) or fold.axis.skipped)
            and (fold.phases == 1 or fold.axis.pad[0] == fold.axis.pad[1])
            and _cut(fold) >= 0
            for fold in self.asked
        )
        return self.phases > 1 and self.groups == 1 and all(plain)

    @property
    def interleaves(self) -> bool:
        return self.phases > 1 and not self.transposed

    @property
    def repeats(self) -> bool:
        return any(fold.repeats > 1 for fold in self.folds)

    @property
    def crops(self) -> list[tuple[int, int]]:
        return [(0, 0) if self.transposed and fold.phases > 1 else fold.crop for fold in self.folds]

    @property
    def is_cut_out(self) -> bool:
        """The result is a view of part of the library's."""
        copied = self.interleaves or self.repeats or self.frames
        return not copied and bool(self.idle_channels or any(map(any, self.crops)))

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Where the library's result is cut or interleaved, the bias is a step of its own, which joins a kernel."""
        x, channels = _padded(x, self.folds), weight.shape[0]
        inner_bias = None if self.is_cut_out or self.interleaves else bias
        for dim, fold in enumerate(self.folds, 2):
            weight = _filter_along(weight, dim, fold, self.transposed)
        if self.is_flat:
            x, weight = x.squeeze(2), weight.squeeze(2)
        convolve = self._narrow if self.narrow else self._transposed if self.transposed else self._in_phases
        y = convolve(x, weight.to(x.dtype), inner_bias)
        y = y[:, :channels] if self.idle_channels else y
        y = _repeated(y.unsqueeze(2) if self.is_flat else y, [1, 1, *(fold.repeats for fold in self.folds)])
        y = _cropped(y, [(0, 0), (0, 0), *self.crops])
        if self.frames:
            videos = _repeated(y.unflatten(0, (-1, self.frames.size)), [1, self.frames.factor, *[1] * (y.ndim - 1)])
            y = _cropped(videos, [(0, 0), (self.frames.skipped, 0)]).flatten(0, 1)
        return y if bias is inner_bias else y + bias.view(-1, *[1] * len(self.folds))  # type: ignore[union-attr]

    def _narrow(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = (restride(tensor, channels_last(x.ndim)) for tensor in (x, weight))
        return NarrowConvolution(x, weight, bias, [fold.own for fold in self.asked])()[0]

    def _transposed(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        count = len(self.asked)
        strides, cuts = [fold.phases for fold in self.asked], list(map(_cut, self.asked))
        return torch.convolution(x, weight.transpose(0, 1), bias, strides, cuts, [1] * count, True, [0] * count, 1)

    def _in_phases(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The library's output channels are (group, phase along each axis, channel of the group)."""
        count, phases = len(self.asked), [fold.phases for fold in self.asked]
        taps, parts = range(3, 3 + 2 * count, 2), range(4, 4 + 2 * count, 2)
        if self.interleaves:
            split = [size for fold in self.asked for size in (fold.taps, fold.phases)]
            weight = weight.reshape(self.groups, -1, weight.shape[1], *split).flip(*parts)
            weight = weight.permute(0, *parts, 1, 2, *taps).flatten(0, count + 1)
        if self.idle_channels:
            weight = F.pad(weight, [0, 0] * (weight.ndim - 1) + [0, self.idle_channels])
        strides, owns, dilations = zip(*((f.axis.stride, f.own, f.axis.dilation) for f in self.asked), strict=True)
        y = torch.convolution(x, weight, bias, strides, owns, dilations, False, [0] * count, self.groups)
        if not self.interleaves:
            return y
        sizes = [size * factor for size, factor in zip(y.shape[2:], phases, strict=True)]
        y = y.unflatten(1, (self.groups, *phases, -1))
        pairs = [dim for axis in range(count) for dim in (3 + count + axis, 2 + axis)]
        return y.permute(0, *pairs, 1, 2 + count).reshape(y.shape[0], *sizes, -1).movedim(-1, 1)


def _cut(fold: Fold) -> int:
    """Return the padding of a transposed convolution, which says how much it cuts from each end of its result."""
    return len(fold.kept) - 1 - (fold.axis.pad[0] if fold.phases > 1 else fold.own)


def _padded(x: Tensor, folds: Sequence[Fold]) -> Tensor:
    x = _cropped(x, [(0, 0), (0, 0), *((max(-fold.pad[0], 0), max(-fold.pad[1], 0)) for fold in folds)])
    for letter, mode in reversed(MODES.items()):
        widths = [max(width, 0) * (fold.mode == letter) for fold in reversed(folds) for width in fold.pad]
        x = F.pad(x, widths, mode) if any(widths) else x
    return x


def _filter_along(weight: Tensor, dim: int, fold: Fold, flipped: bool) -> Tensor:
    """Taps are summed in fp32. With phases, each entry is the sum of the taps that meet one position's copies."""
    if flipped:  # Behind the sums, a flip would have Inductor store them in fp32.
        kept = range(fold.axis.taps - fold.kept.stop, fold.axis.taps - fold.kept.start)
        weight, fold = weight.flip(dim), replace(fold, kept=kept)
    wide, first, last = torch.promote_types(weight.dtype, torch.float32), fold.kept[0], fold.kept[-1]
    if fold.phases > 1:
        extra = fold.phases - 1  # Newer releases would store a tensor that is padded at its far end alone.
        padded = F.pad(weight.to(wide), [0, 0] * (weight.ndim - 1 - dim) + [extra, extra])
        shifted = (padded.narrow(dim, by, len(fold.kept) + extra) for by in range(fold.phases))
        return functools.reduce(torch.add, shifted)
    if not fold.is_shortened:
        return weight
    if fold.mode == "z":
        return weight.narrow(dim, first, len(fold.kept))
    runs = weight.to(wide).tensor_split(list(range(first + 1, last + 1)), dim)
    return torch.cat([run.sum(dim, keepdim=True) for run in runs], dim)


def _repeated(y: Tensor, factors: Sequence[int]) -> Tensor:
    if max(factors) == 1:
        return y
    pairs = list(zip(y.shape, factors, strict=True))
    spread = y.reshape([each for size, _ in pairs for each in (size, 1)]).expand(
        [each for pair in pairs for each in pair]
    )
    return spread.reshape([size * factor for size, factor in pairs])


def _cropped(y: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    for dim, (front, back) in enumerate(widths):
        y = torch.ops.aten.slice.Tensor(y, dim, front, -back or None) if front or back else y
    return y
