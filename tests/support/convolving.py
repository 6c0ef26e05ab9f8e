"""The spellings of padding and upsampling in front of a convolution, and random programs of them."""

import random

import torch
import torch.nn.functional as F

from benchmarks.models import BF16
from fuse_kernels.ops.narrow_convolution import NarrowConvolution


def filters(*shape, dtype=BF16):
    return (torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5).to(dtype)


def narrow(shape, outputs, taps, padding, dtype=BF16, biased=True):
    x, weight = torch.randn(shape).to(dtype), filters(outputs, shape[1], *taps, dtype=dtype)
    last = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in (x, weight))
    return NarrowConvolution(*last, torch.randn(2 * outputs).to(dtype)[::2] if biased else None, list(padding))


NARROW = {
    "image": lambda: narrow((2, 96, 11, 35), 3, (3, 3), (1, 1)),
    "video": lambda: narrow((1, 64, 4, 10, 33), 3, (3, 3, 3), (0, 0, 0), torch.float16),
    "sound": lambda: narrow((2, 72, 600), 2, (7,), (3,), biased=False),
    "widest": lambda: narrow((1, 128, 3, 9, 31), 8, (3, 3, 4), (1, 0, 2)),
    "one_position": lambda: narrow((1, 8, 1, 1), 1, (3, 3), (1, 1)),
    "longest_filter": lambda: narrow((1, 8, 2, 300), 1, (1, 32), (0, 5)),
}


def doubled(x, factors=2.0, mode="nearest"):
    return F.interpolate(x, scale_factor=factors, mode=mode)


def causal(x, mode="constant"):
    return F.pad(x, (1, 1, 1, 1, 2, 0), mode)


def behind_first_frame(x, count=2):
    return torch.cat([x[:, :, :1].repeat(1, 1, count, *[1] * (x.ndim - 3)), x], 2)


def first_frame_apart(x, frames=2.0, rest_from=1):
    first = doubled(x[:, :, 0]).unsqueeze(2)
    return torch.cat([first, doubled(x[:, :, rest_from:], (frames, 2.0, 2.0))], 2)


def frames_in_batch(x):
    return x.transpose(1, 2).flatten(0, 1)


def _enlargement(pick, axes, frames):
    factors = tuple(float(pick([1, 2, 2, 2, 3, 4])) for _ in range(axes))
    ways = [
        "x",
        *(f"doubled(x, {factors}, {mode!r})" for mode in ("nearest", "nearest-exact")),
        "doubled(x)",
        "doubled(x.float()).to(x.dtype)",
        f"x.repeat_interleave(2, {pick(range(axes + 2))}).repeat_interleave({pick([1, 2, 3])}, -1)",
        f"x.repeat(1, 1, {', '.join(str(int(factor)) for factor in factors)})",
        f"doubled(x, {pick([1.5, 2.5])})",
    ]
    if axes == 3 and frames > 1:
        ways += [f"first_frame_apart(x, {pick([1.0, 2.0, 2.0])}, {pick([1, 1, 1, 0])})"] * 3
    return pick(ways)


def _padding(pick, axes):
    widths = pick(
        [(1, 1) * axes, (0, 1) * axes, (1, 1) * (axes - 1) + (2, 0), [pick(range(3)) for _ in range(2 * axes)]]
    )
    return pick(
        [
            *(f"F.pad(x, {widths}, {mode!r})" for mode in ("constant", "constant", "replicate", "reflect", "circular")),
            f"F.pad(x, {widths}, value=0.5)",
            "behind_first_frame(x)",
            "torch.cat([x[:, :, :1], x, x[:, :, -1:]], 2)",
            f"torch.cat([torch.{pick(['zeros', 'zeros', 'ones'])}_like(x[:, :, :1]), x], 2)",
            "x.clone()",
        ]
    )


def generate(seed, dtype=torch.float64):
    """Return a function that ends in a convolution, its arguments, and its source."""
    pick = random.Random(seed).choice
    axes, groups, frames = pick([1, 2, 3, 3]), pick([1, 1, 1, 2]), pick([1, 1, 2, 3])
    x = torch.randn(pick([1, 2]), 4, frames, *(pick([3, 4, 5]) for _ in range(axes - 1)), dtype=dtype)
    steps = [_enlargement(pick, axes, frames)]
    if axes == 3 and not pick(range(4)):
        steps, axes = [*steps, "frames_in_batch(x)"], 2
    steps += [_padding(pick, axes) for _ in range(pick([0, 1, 1, 1, 2]))]
    options = {name: pick([usual] * 7 + [other]) for name, usual, other in (("stride", 1, 2), ("dilation", 1, 2))}
    call = f"F.conv{axes}d(x, w, {pick(['b', 'None'])}, padding={pick([0, 0, 0, 1])}, groups={groups}, **{options})"
    end = pick(["y", "y + 1", "y.flatten(1)", "y.tanh(), x * 2", "F.silu(F.group_norm(y, 2))"])
    source = "\n    ".join(["def fn(x, w, b):", *(f"x = {step}" for step in steps), f"y = {call}", f"return {end}"])
    names = dict(globals())
    exec(source, names)
    weight = filters(6, 4 // groups, *(pick([1, 3, 3, 3, 3, 3, 2]) for _ in range(axes)), dtype=dtype)
    return names["fn"], (x, weight, torch.randn(6, dtype=dtype)), source
