"""How attention is cut into tiles of rows, blocks of keys and splits."""

from typing import NamedTuple

from fuse_kernels.sizes import Size, cdiv, hint, power_of_two, surely

DECODING = 16  # With at most this many queries, the heads of a group share a tile.
WIDEST = 256
MOST_SPLITS = 64


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


LARGE_TILES = {64: Tile(128, 64, 4, 3), 128: Tile(64, 64, 4, 3), 256: Tile(128, 32, 8, 3)}  # by the head's width


def is_decoding(queries: Size) -> bool:
    return surely(queries <= DECODING)


def block_width(width: int) -> int:
    return max(power_of_two(width), 16)


def choose_tile(queries: Size, group: int, width: int, itemsize: int, large: bool) -> Tile:
    """The tile fits the shared memory of every card, unless it may be `large`."""
    row_bytes = max(block_width(width), 64) * itemsize
    if is_decoding(queries):
        rows = min(block_width(hint(queries) * group), 2**14 // row_bytes, 64)
        return Tile(rows, min(2**14 // row_bytes, 64), 4, 3 if itemsize == 2 else 2)
    if large and itemsize == 2:
        return LARGE_TILES[row_bytes // 2]
    return Tile(min(2**14 // row_bytes, 64), min(2**14 // row_bytes, 64), 4, 2)


def choose_splits(programs: Size, queries: Size, keys: Size, tile: Tile, multiprocessors: int) -> int:
    """Split the keys until the card is full. A symbolic number of keys may grow, and so may one of queries.

    Beyond 8 splits, joining them takes as long as four more blocks in each.
    """
    if not (is_decoding(queries) or isinstance(queries, int)):
        return 1
    resident = 2 * multiprocessors if is_decoding(queries) else multiprocessors
    blocks = cdiv(keys, tile.keys) if isinstance(keys, int) else 4 * MOST_SPLITS
    most = max(blocks // 4, min(blocks, 8) if is_decoding(queries) else 1)
    return max(min(resident // max(hint(programs), 1), most, MOST_SPLITS), 1)
