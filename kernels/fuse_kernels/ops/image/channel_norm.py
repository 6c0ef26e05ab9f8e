"""Norms over the channels of each position: RMS, L2 and LayerNorm, as formulas of one or two sums."""

from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl
from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.op import declare
from fuse_kernels.plan import Plan
from fuse_kernels.sizes import Size, cdiv, hint, power_of_two

from . import formula
from .ends import Ends, emit, gather, keep
from .op import ImageOp
from .tiles import channel_block, constant, index_type, tile_at
from .unroll import evaluate

WIDEST_RESIDENT = 16384


@dataclass
class ChannelNorm(ImageOp):
    """In `centre` and `square`, `s` sums x over the channels. `after` goes on from `centre`; its `s` sums `square`."""

    variables: ClassVar[str] = "xsn"

    centre: str = ""  # for a LayerNorm, x - s / n
    square: str = "x * x"  # for a LayerNorm, x - s / n; x * x

    def unsupported(self) -> str | None:
        for text in (self.centre, self.square):
            self.program(text, self.variables)  # raises if it is no formula
        return super().unsupported()

    def core(self, total: Tensor) -> Tensor:
        def given_sum(text: str, x: Tensor, terms: Tensor) -> Tensor:
            program = self.program(text, self.variables)
            return formula.evaluate(program, x, self.operands, terms.sum(1, keepdim=True), x.shape[1])

        return given_sum(self.after, given_sum(self.centre, total, total), given_sum(self.square, total, total))

    def formulas(self) -> list[str]:
        return [self.centre, self.square, self.after]

    def reads_terms_once(self, ends: Ends, multiprocessors: int) -> bool:
        return resident(self.x.shape[1])

    def plan_core(self, plan: Plan, ends: Ends, multiprocessors: int) -> None:
        ends, channels = ends.across_samples(), self.x.shape[1]
        bc, bp, warps = tiling(ends, multiprocessors)
        blocks = cdiv(ends.positions, bp)
        plan.launch(
            _channel_norm if resident(channels) else _channel_norm_reloading,
            ends.samples * blocks,
            warps,
            *(ends.source, ends.sink, constant(channels), ends.positions, blocks, ends.before),
            *(self.program(self.centre, self.variables), self.program(self.square, self.variables)),
            *(ends.after(self.after, self.variables), bc, bp, index_type(ends.positions)),
            writes=[ends.total, *ends.written],
        )


declare("channel_norm", ChannelNorm)


def resident(channels: Size) -> bool:
    """Return whether a position's channels are known to fit in registers, so that they are read once."""
    return isinstance(channels, int) and channels <= WIDEST_RESIDENT


def tiling(ends: Ends, multiprocessors: int) -> tuple[int, int, int]:
    """Return the channels of a chunk, the positions and the warps of a program."""
    channels, layouts = ends.x.shape[1], ends.channels_innermost()
    if not resident(channels):
        bp = 1 if layouts == {True} else min(power_of_two(ends.positions), 64)
        return min(power_of_two(channels), 2048 // bp), bp, 4
    last = layouts == {True}
    bc = max(channel_block(channels, 64 if channels <= 512 else WIDEST_RESIDENT), power_of_two(channels) // 8)
    lanes = cdiv(channels, bc) * bc
    if last:
        bp = max(power_of_two(cdiv(2048 if ends.whole_operands() or bc > 64 else 4096, lanes)), 16 if bc <= 64 else 1)
    else:
        bp = 128 if lanes <= 96 and layouts == {False} and not ends.whole_operands() else 64
    if lanes <= 16 and layouts == {False}:  # each thread holds all channels of its positions, and sums them alone
        bp = min(512, power_of_two(ends.positions))
        return bc, bp, max(bp // 256, 1)
    most = hardware.SHARED_MEMORY // 4  # to transpose a tile, Triton may put all of it there in fp32
    bp = min(bp, power_of_two(ends.positions), max(power_of_two(most // lanes + 1) // 2, 1))
    rows = hint(ends.samples * ends.positions)
    while bp > (1 if last else 16) and bp * lanes > 512 and rows < 2 * bp * multiprocessors:  # too few programs
        bp //= 2
    return bc, bp, min(max(power_of_two(lanes * bp) // (2048 if last else 4096), 4 if lanes * bp > 1024 else 2), 16)


@triton.jit
def _channel_norm(
    source: tl.tuple,
    sink: tl.tuple,
    CHANNELS: tl.constexpr,
    positions: tl.tensor,
    blocks: tl.tensor,
    BEFORE: tl.constexpr,
    CENTRE: tl.constexpr,
    SQUARE: tl.constexpr,
    AFTER: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The channels are held as several chunks, so that 96 of them take 3 x 32 lanes and not 128."""
    sample, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    tiles, chunks = (), ()
    for first in tl.static_range(0, CHANNELS, BC):
        tile = tile_at(sample, first, CHANNELS, block, positions, BC, BP, WIDE)
        tiles, chunks = tiles + (tile,), chunks + (gather(source, tile, BEFORE),)
    terms = tl.zeros((BC, BP), tl.float32)
    for i in tl.static_range(len(chunks)):  # stores wait until every load has been issued
        keep(source, tiles[i], chunks[i])
        terms += tl.where(tiles[i][3], chunks[i], 0.0)
    s, centred, terms = tl.sum(terms, 0, keep_dims=True), (), tl.zeros((BC, BP), tl.float32)
    for i in tl.static_range(len(chunks)):
        centred += (evaluate(CENTRE, chunks[i], source[1], tiles[i], s, CHANNELS),)
        terms += tl.where(tiles[i][3], evaluate(SQUARE, chunks[i], source[1], tiles[i], s, CHANNELS), 0.0)
    s = tl.sum(terms, 0, keep_dims=True)
    for i in tl.static_range(len(chunks)):
        emit(sink, tiles[i], evaluate(AFTER, centred[i], source[1], tiles[i], s, CHANNELS))


@triton.jit
def _channel_norm_reloading(
    source: tl.tuple,
    sink: tl.tuple,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    BEFORE: tl.constexpr,
    CENTRE: tl.constexpr,
    SQUARE: tl.constexpr,
    AFTER: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """For any number of channels, at the price of reading them once for each sum and once more."""
    sample, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    terms = tl.zeros((BC, BP), tl.float32)
    for first in range(0, channels, BC):  # the compiler drops this loop if no formula uses the sum
        tile = tile_at(sample, first, channels, block, positions, BC, BP, WIDE)
        terms += tl.where(tile[3], gather(source, tile, BEFORE), 0.0)
    s, terms = tl.sum(terms, 0, keep_dims=True), tl.zeros((BC, BP), tl.float32)
    for first in range(0, channels, BC):
        tile = tile_at(sample, first, channels, block, positions, BC, BP, WIDE)
        terms += tl.where(tile[3], evaluate(SQUARE, gather(source, tile, BEFORE), source[1], tile, s, channels), 0.0)
    squares = tl.sum(terms, 0, keep_dims=True)
    for first in range(0, channels, BC):
        tile = tile_at(sample, first, channels, block, positions, BC, BP, WIDE)
        x = evaluate(CENTRE, keep(source, tile, gather(source, tile, BEFORE)), source[1], tile, s, channels)
        emit(sink, tile, evaluate(AFTER, x, source[1], tile, squares, channels))
