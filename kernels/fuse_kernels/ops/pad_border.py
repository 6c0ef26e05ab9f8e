"""The border of a padded tensor, filled from its interior."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fuse_kernels.codegen.device_functions import INTERPRETED
from fuse_kernels.codegen.image_tiling import channel_block
from fuse_kernels.plan import Plan, constant
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two, same
from fuse_kernels.toolchain import tl, triton

MODES = {"z": "constant", "e": "replicate", "r": "reflect"}  # zeros, the edge, a reflection


def unsupported(padded: Sequence[Size], pad: Sequence[int], modes: str) -> str | None:
    """`pad` holds a width before and a width after for each position axis, outermost first, and `modes` a letter."""
    axes = len(padded) - 2
    if len(pad) != 2 * axes or len(modes) != axes or min(pad) < 0:
        return f"pad needs two widths, none negative, and pad_modes one letter for each of {axes} axes"
    for axis, (size, mode) in enumerate(zip(padded[2:], modes, strict=True)):
        widths = pad[2 * axis : 2 * axis + 2]
        if mode not in MODES:
            return f"a pad mode is one of {', '.join(MODES)}, not {mode!r}"
        if any(widths) and hint(size) - sum(widths) <= {"z": -1, "e": 0, "r": max(widths)}[mode]:
            return f"axis {axis + 2} is too short for its padding"
    return None


def reference(out: Tensor, pad: Sequence[int], modes: str) -> None:
    x = out[
        (
            slice(None),
            slice(None),
            *(slice(pad[2 * axis], size - pad[2 * axis + 1]) for axis, size in enumerate(out.shape[2:])),
        )
    ]
    for axis, mode in enumerate(modes):
        widths = [0] * len(pad)
        widths[2 * axis : 2 * axis + 2] = pad[2 * axis + 1], pad[2 * axis]
        x = F.pad(x, widths[::-1], MODES[mode])
    out.copy_(x)


def plan_border(plan: Plan, out: Tensor, pad: Sequence[int], modes: str) -> None:
    """The border is numbered slab by slab: slab i is outside along axis i, inside along earlier ones."""
    samples, channels, *padded = out.shape
    inner = [size - pad[2 * i] - pad[2 * i + 1] for i, size in enumerate(padded)]
    axes, start = [], 0
    for i, stride in enumerate(out.stride()[2:]):
        axes.append((inner[i], tl.constexpr(pad[2 * i]), tl.constexpr(pad[2 * i] + pad[2 * i + 1]), stride, start))
        start += math.prod(inner[:i]) * (pad[2 * i] + pad[2 * i + 1]) * math.prod(padded[i + 1 :])
    border: Size = start
    positions = samples * border  # a tile spans samples, and channels too, since a border may be only two values
    if same(out.stride(1), 1):
        bc = channel_block(channels, 128)
        bp = min(power_of_two(positions), 2048 // bc)
    else:
        bp = min(power_of_two(border), 1024)
        bc = min(power_of_two(channels), 1024 // bp)
        bp = min(power_of_two(positions), 1024 // bc)
    plan.launch(
        _fill_border,
        cdiv(positions, bp) * cdiv(channels, bc),
        4,
        *(out, out.stride(0), out.stride(1), tuple(axes), constant(channels), border, positions),
        *(modes, bc, bp, tl.constexpr(hint(positions) >= 2**31)),
        writes=[out],
    )


@triton.jit
def _of_any_range(x: tl.tensor) -> tl.tensor:
    """Return `x`, with its range hidden from the compiler, which would compute small indices as pairs of 16 bits.

    Where ptxas 12.8 repeats such a sum on sm90 to save a register, it loses the constant term.
    """
    if INTERPRETED or x.dtype == tl.int64:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1)


@triton.jit
def _divmod(x: tl.tensor, size: tl.tensor) -> tl.tuple:
    return _of_any_range(x // size), _of_any_range(x % size)


@triton.jit
def _border_coordinates(index: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """Each axis is (interior size, width before, both widths, stride, number of its slab's first position)."""
    found = ()
    for _ in tl.static_range(len(axes)):
        found += (tl.zeros_like(index),)
    for slab in tl.static_range(len(axes)):
        if axes[slab][2] > 0:
            rest, chosen = index - axes[slab][4], ()
            for i in tl.static_range(len(axes) - 1, -1, -1):
                if i < slab:
                    rest, at = _divmod(rest, axes[i][0])
                elif i == slab:
                    rest, at = _divmod(rest, axes[i][2])
                    at = tl.where(at < axes[i][1], at, at + axes[i][0]) - axes[i][1]
                else:
                    rest, at = _divmod(rest, axes[i][0] + axes[i][2])
                    at -= axes[i][1]
                chosen = (tl.where(index >= axes[slab][4], at, found[i]),) + chosen
            found = chosen
    return found  # counted from the interior's corner


@triton.jit
def _fill_border(
    out: tl.tensor,
    sample_stride: tl.tensor,
    channel_stride: tl.tensor,
    axes: tl.tuple,
    channels: tl.tensor,
    border: tl.tensor,
    positions: tl.tensor,
    MODES: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    columns = (channels + BC - 1) // BC
    channel = tl.program_id(0) % columns * BC + tl.arange(0, BC)[:, None]
    position = tl.cast(tl.program_id(0) // columns, tl.int64 if WIDE else tl.int32) * BP + tl.arange(0, BP)[None, :]
    channel_inside, inside = channel < channels, position < positions
    sample, index = _divmod(position, border)
    coordinates = _border_coordinates(index, axes)
    target, source, copied = tl.zeros((1, BP), tl.int64), tl.zeros((1, BP), tl.int64), inside
    for i in tl.static_range(len(axes)):
        at = coordinates[i].to(tl.int64)
        target += (at + axes[i][1]) * axes[i][3]
        if MODES[i] == "z":
            copied &= (at >= 0) & (at < axes[i][0])
        elif MODES[i] == "e":
            at = tl.minimum(tl.maximum(at, 0), axes[i][0] - 1)
        else:
            at = axes[i][0] - 1 - tl.abs(axes[i][0] - 1 - tl.abs(at))
        source += (at + axes[i][1]) * axes[i][3]
    rows = out + sample.to(tl.int64) * sample_stride + channel.to(tl.int64) * channel_stride
    tl.store(rows + target, tl.load(rows + source, channel_inside & copied, 0.0), channel_inside & inside)
