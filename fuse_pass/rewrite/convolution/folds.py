"""The arithmetic of indices by which padding and upsampling are folded into a filter, one axis at a time."""

from dataclasses import dataclass, replace

from fuse_kernels.sizes import Size, cdiv, plain
from fuse_patterns.convolution.found import Axis


@dataclass(frozen=True)
class Fold:
    """The input gets `pad`, and the library `own` zeros more. Its result is interleaved or repeated, and cropped."""

    axis: Axis
    kept: range  # These taps stay. Behind repeated positions, the first and the last take in those beyond them.
    pad: tuple[int, int]  # A negative width crops.
    mode: str
    own: int = 0
    phases: int = 1  # Each of so many neighbouring results has a filter of its own.
    repeats: int = 1
    crop: tuple[int, int] = (0, 0)

    @property
    def taps(self) -> int:
        return cdiv(len(self.kept) - 1, self.phases) + 1

    @property
    def inputs(self) -> Size:
        return self.axis.size + sum(self.pad)

    @property
    def outputs(self) -> Size:
        """The library computes this many positions of each phase."""
        return plain((self.inputs + 2 * self.own - self.axis.dilation * (self.taps - 1) - 1) // self.axis.stride + 1)

    @property
    def is_shortened(self) -> bool:
        """Some taps are dropped or summed."""
        return len(self.kept) < self.axis.taps

    @property
    def is_even(self) -> bool:
        """All phases have as many taps. A zero in place of a tap would carry a NaN to results that never read it."""
        return (len(self.kept) - 1) % self.phases == 0

    @property
    def has_one_position(self) -> bool:
        return isinstance(self.axis.size, int) and (self.inputs, self.own, self.taps, self.phases) == (1, 0, 1, 1)


def folded(axis: Axis) -> Fold | str:
    """Return the fold, with all its padding still in `pad`, or why there is none."""
    return _without_idle_taps(axis) if axis.factor == 1 else _in_phases(axis)


def _without_idle_taps(axis: Axis) -> Fold:
    """A tap is idle if it meets only zeros, or only the repeated edge that its neighbour meets too."""
    whole = Fold(axis, range(axis.taps), axis.pad, axis.mode)
    if not isinstance(axis.size, int) or axis.mode == "r" or not any(axis.pad):
        return whole
    starts = [tap * axis.dilation - axis.pad[0] for tap in range(axis.taps)]
    reach = (axis.outputs - 1) * axis.stride
    if axis.mode == "z":
        first = sum(start + reach < 0 for start in starts)
        last = sum(start < axis.size for start in starts) - 1
    else:
        first = max(sum(start + reach <= 0 for start in starts) - 1, 0)
        last = min(sum(start < axis.size - 1 for start in starts), axis.taps - 1)
    pad = axis.pad[0] - first * axis.dilation, axis.pad[1] - (axis.taps - 1 - last) * axis.dilation
    return replace(whole, kept=range(first, last + 1), pad=pad) if first <= last else whole


def _in_phases(axis: Axis) -> Fold | str:
    """A window that starts at the enlarged position `factor * i + phase` starts at the small position `i`."""
    (before, after), factor, mode, taps = axis.pad, axis.factor, axis.mode, axis.taps
    if axis.stride > 1 or (axis.dilation > 1 and taps > 1):
        return "it has a stride or a dilation along an enlarged axis"
    if mode == "r":
        if before >= factor - axis.skipped or after >= factor:
            return "its reflection reaches beyond the copies of the edge"
        mode = "e"
    if mode == "z" and before and axis.skipped:
        return "zeros stand in front of a first frame that is enlarged apart"
    phases = 1 if taps == 1 else factor
    small = Fold(axis, range(taps), (0, 0), mode, phases=phases, repeats=factor // phases)
    front = max(cdiv(before - axis.skipped, factor), 0)
    back = max((after - taps) // factor + small.taps, 0)
    first = axis.skipped - before + front * factor
    spare = factor * (front + back - small.taps + 1) + axis.skipped - before - after + taps - 1
    return replace(small, pad=(front, back), crop=(first, spare - first))


def with_own_padding(folds: list[Fold]) -> list[Fold]:
    """Give the library all padding, if it can take all. Otherwise a padded copy stays, and it keeps what it had."""
    takes_all = all(fold.pad[0] == fold.pad[1] and (fold.mode == "z" or not any(fold.pad)) for fold in folds)
    owns = [max(min(fold.pad if takes_all else (*fold.pad, fold.axis.own)), 0) for fold in folds]
    return [
        replace(fold, own=own, pad=(fold.pad[0] - own, fold.pad[1] - own))
        for fold, own in zip(folds, owns, strict=True)
    ]


def padded_evenly(fold: Fold) -> Fold:
    """Pad both ends alike with zeros, and crop the results that this adds. Where that cannot be, change nothing."""
    (before, after), stride = fold.pad, fold.axis.stride
    if before == after or fold.mode != "z" or fold.axis.factor > 1 or min(fold.pad) < 0:
        return fold
    early = cdiv(max(after - before, 0), stride)
    wider = replace(fold, pad=(before + early * stride,) * 2)
    late = plain(wider.outputs - early - fold.outputs)
    fits = isinstance(late, int) and wider.pad[0] <= fold.axis.dilation * (fold.taps - 1)
    return replace(wider, crop=(early, late)) if fits else fold
