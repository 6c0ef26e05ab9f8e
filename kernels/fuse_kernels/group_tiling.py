"""The rule that shapes a GroupNorm's launches."""

from dataclasses import dataclass

from .image import Ends
from .sizes import cdiv, hint, power_of_two


@dataclass(frozen=True)
class Tiling:
    launches: int
    groups: int  # in a unit
    channels: int  # of a tile
    positions: int  # of a tile
    parts: int  # programs that share a unit's positions
    warps: int


def _unit(groups: int, width: int, block: int) -> int:
    """The most groups that fit in `block` channels, if possible so that every unit starts on 16 bytes."""
    fitting = range(min(block // width, groups), 0, -1)
    return next((count for count in fitting if count == groups or count * width % 8 == 0), max(len(fitting), 1))


def _channel_block(groups: int, width: int, blocks: list[int]) -> int:
    """Of these blocks, the first that is aligned and wastes about the fewest lanes."""

    def lanes(block: int) -> float:
        count = _unit(groups, width, block)
        misaligned = count < groups and count * width % 8
        return cdiv(groups, count) * cdiv(width, block) * block * (4 if misaligned else 1)

    return next(block for block in blocks if lanes(block) <= 1.15 * min(map(lanes, blocks)))


def choose_tiling(ends: Ends, groups: int, multiprocessors: int) -> Tiling:
    samples, channels, positions = hint(ends.x.shape[0]), hint(ends.x.shape[1]), hint(ends.positions)
    width, rows = channels // groups, power_of_two(positions)
    layouts = ends.channels_innermost()
    fixed_width, fixed_positions = isinstance(ends.x.shape[1], int), isinstance(ends.positions, int)

    if fixed_width and fixed_positions:
        block = power_of_two(width)
        if True in layouts:
            least = min(max(block, 16, 256 // rows), power_of_two(channels))
            block = next(b for b in (least, 2 * least, 4 * least, 8 * least) if _aligned(groups, width, b))
        if block * rows <= 65536 and block <= 4096:
            warps = min(max(block * rows // 1024, 1), 16)
            return Tiling(1, _unit(groups, width, block), block, min(rows, max(warps * 512 // block, 1)), 1, warps)

    elements = 4096
    if True in layouts:
        blocks = [64, 128, 256] if layouts == {True} else [64, 128]
        block = min(_channel_block(groups, width, blocks), power_of_two(channels))
    else:
        block = max(min(width & -width, 4), min(elements // rows, power_of_two(width)))
    count, run = _unit(groups, width, block), min(rows, elements // block)
    chunks = cdiv(width, block)
    parts = max(4 * multiprocessors // (samples * cdiv(groups, count) * chunks), 1)
    if fixed_positions:
        parts = cdiv(cdiv(positions, run), cdiv(cdiv(positions, run), parts))  # as few as take no longer
    pooled_by_each = fixed_width and power_of_two(count) * power_of_two(parts * chunks) <= 2048
    return Tiling(2 if pooled_by_each and samples * channels * positions <= 2**25 else 3, count, block, run, parts, max(block // 16, 4))


def _aligned(groups: int, width: int, block: int) -> bool:
    count = _unit(groups, width, block)
    return count == groups or count * width % 8 == 0
