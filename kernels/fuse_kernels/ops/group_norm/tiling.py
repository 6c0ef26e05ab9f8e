"""The rule that shapes a GroupNorm's launches. Its numbers come from sweeps on an H200."""

import math
from dataclasses import dataclass

from fuse_kernels.codegen.image_tiling import Traffic, channel_block
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two

LOAD = 256  # elements in one 16-byte load of a warp
RESIDENT = 16384  # elements that a program may hold


@dataclass(frozen=True)
class Tiling:
    launches: int
    step: int  # channels of a column; whole groups if there is one launch
    channels: int  # lanes for them
    positions: int  # in one round of loads
    depth: int  # tiles in that round
    parts: int  # programs that share a column's positions
    warps: int


def overlaps(groups: int, width: Size, step: int) -> tuple[int, Size]:
    """Return the most groups that a column touches, and the most columns that a group does."""
    if not isinstance(width, int):
        return min(groups, step), (width + step - 2) // step + 1
    furthest = math.gcd(width, step)  # one starts at least this far before the other's end
    return min((step - furthest + width - 1) // width + 1, groups), (width - furthest + step - 1) // step + 1


def _tiling(launches: int, step: int, positions: int, parts: int, warps: int) -> Tiling:
    channels = power_of_two(step)
    depth = min(max(channels * positions // (warps * LOAD), 1), positions)
    return Tiling(launches, step, channels, positions, depth, parts, warps)


def _resident(groups: int, width: int, positions: int, channels_last: bool, share: int) -> Tiling | None:
    """Return the tiling of one launch, if a column of whole groups fits in registers.

    `share` is the elements of a multiprocessor.
    """
    rows, tile = power_of_two(positions), min(max(power_of_two(share // 8), 512), 8192 if channels_last else 2048)
    if channels_last and rows >= 256 and share > 16384 and width != power_of_two(width):  # too many lanes would idle
        return None
    unit = 8 // math.gcd(width, 8) if channels_last else 1  # a column starts on 16 bytes and fills a sector
    least = min(unit * cdiv(16 if channels_last else 1, unit * width), groups)
    most = max(tile // rows, power_of_two(least * width)) // width
    if width != power_of_two(width):  # its sums take a matrix of groups by channels
        most = min(most, max(rows // 2, least))
    counts = range(min(most, groups), least - 1, -1)
    fitting = (count for count in counts if count % unit == 0 or count == groups)
    count = min(fitting, key=lambda count: cdiv(groups, count) * power_of_two(count * width))
    lanes = power_of_two(count * width)
    if lanes > 4096 or lanes * rows > RESIDENT:
        return None
    if share <= 16384 and not (channels_last and rows < 64):  # so small a tensor that latency counts
        warps = min(max(lanes * rows // 2048, 1 if lanes * rows < 1024 else 4), 16)
    else:  # in channels-last, warps pool their sums through shared memory, which is slow
        warps = min(max(lanes * rows // (4096 if channels_last else 1024), 1), 8)
    return Tiling(1, count * width, lanes, rows, 1, 1, warps)


def choose_tiling(seen: Traffic, groups: int, multiprocessors: int) -> Tiling:
    samples, channels, positions = hint(seen.samples), hint(seen.channels), hint(seen.positions)
    width, rows, channels_last = channels // groups, power_of_two(positions), True in seen.channels_innermost
    fixed_width, fixed_positions = isinstance(seen.channels, int), isinstance(seen.positions, int)
    size = samples * channels * positions
    share = size // multiprocessors
    if fixed_width and fixed_positions and (single := _resident(groups, width, positions, channels_last, share)):
        return single

    warps = 2 if channels_last and size <= 2**24 else 4  # fewer warps pool their moments sooner
    elements = warps * LOAD * (8 if warps == 2 else 4) // min(seen.reads or 1, 2)
    # With as many channels as threads, per-channel operands would go through shared memory.
    step = channel_block(channels, 16 * warps)
    if not channels_last:
        step = min(max(elements // rows, min(width & -width, 4) if size > 2**24 else 1), power_of_two(width))
    run = min(rows, elements // step)
    parts = max((10 if warps == 2 else 6) * multiprocessors // (samples * cdiv(channels, step)), 1)
    if fixed_positions:
        parts = cdiv(cdiv(positions, run), cdiv(cdiv(positions, run), parts))  # as few as take no longer
    slots, pieces = overlaps(groups, width, step)
    pooled_by_each = fixed_width and power_of_two(slots) * power_of_two(pieces * parts) <= 512
    return _tiling(2 if pooled_by_each and size <= (2**23 if channels_last else 2**24) else 3, step, run, parts, warps)
