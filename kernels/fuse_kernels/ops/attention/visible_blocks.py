"""A mask is summarised once for all layers: for each tile of queries, the blocks of keys that it can see."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fuse_kernels.op import FLOATS, Op, declare
from fuse_kernels.plan import Plan, constant
from fuse_kernels.sizes import Size, cdiv, power_of_two, same
from fuse_kernels.toolchain import tl, triton

# A key whose bias lies this far below its row's best has no weight. The least fp16 number counts, and -10000 does not.
HIDDEN = tl.constexpr(-6e4)
CHUNK = 2**14  # A program looks at this many elements of the mask at a time.


def bias_of(mask: Tensor, fill: float) -> Tensor:
    """A boolean mask stands for 0 where it is set, and for `fill` elsewhere."""
    return torch.where(mask, 0.0, fill).float() if mask.dtype == torch.bool else mask.float()


def strided(tensor: Tensor) -> tuple[Tensor | Size, ...]:
    """Return the tensor and its strides, with 0 along each axis that it is broadcast over."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor, *(tl.constexpr(0) if same(size, 1) else stride for size, stride in pairs)


@dataclass
class VisibleBlocks(Op):
    """`mask` is [batch, heads, queries, keys]. The result has a list for each sample and each tile of `queries`:

        [number of full blocks, number of partial ones, the full ones ..., zeros ..., the partial ones, last first]

    In a full block of `keys` keys, the bias is 0 for all queries of the tile in all heads. A block that is in neither
    part has no weight for any of them. Under a finite fill, a row with every key hidden gives weight to all.
    """

    mask: Tensor
    fill: float
    queries: int
    keys: int

    def unsupported(self) -> str | None:
        if self.mask.ndim != 4 or self.mask.dtype not in (torch.bool, *FLOATS):
            return "the mask must have four axes, and be boolean, fp16, bf16 or fp32"
        if any(size < 16 or size & (size - 1) for size in (self.queries, self.keys)):
            return "the sides of a tile must be powers of two from 16"
        return None

    def outputs(self) -> list[Tensor]:
        batch, _, queries, keys = self.mask.shape
        return [self.mask.new_empty((batch, cdiv(queries, self.queries), 2 + cdiv(keys, self.keys)), dtype=torch.int32)]

    def reference(self) -> list[Tensor]:
        lists = self.outputs()[0].zero_()
        for tile, bias in enumerate(bias_of(self.mask, self.fill).split(self.queries, 2)):
            best = bias.nan_to_num(-math.inf, math.inf, -math.inf).amax(3, keepdim=True)
            least = best.where(best > -math.inf, 0).amin((1, 2), keepdim=True).clamp(max=0)
            blocks = F.pad(bias, (0, -bias.shape[3] % self.keys), value=-math.inf).unflatten(3, (-1, self.keys))
            full = (blocks == 0).all((1, 2, 4))
            partial = ~(blocks < least[..., None] + HIDDEN.value).all((1, 2, 4)) & ~full
            number = torch.arange(full.shape[1], device=full.device)
            front, back = (
                number.where(kind, len(number)).sort().values.remainder(len(number)) for kind in (full, partial)
            )
            lists[:, tile] = torch.cat([full.sum(1, True), partial.sum(1, True), front + back.flip(1)], 1)
        return [lists]

    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        plan = Plan(self.outputs())
        (lists,), (_, heads, queries, keys) = plan.outputs, self.mask.shape
        if not same(lists.numel(), 0):
            rows = min(power_of_two(queries), self.queries)
            blocks = min(max(CHUNK // (rows * self.keys), 1), power_of_two(lists.shape[2] - 2))
            sizes = (constant(heads), queries, keys, lists.shape[1])
            tile = (tl.constexpr(self.fill), self.queries, rows, blocks, self.keys)
            programs = lists.shape[0] * lists.shape[1]
            plan.launch(_visible_blocks, programs, 8, strided(self.mask), lists, sizes, *tile, writes=[lists])
        return plan


@triton.jit
def load_bias(pointers: tl.tensor, inside: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    """Outside the mask, the value is of no meaning."""
    if pointers.dtype.element_ty == tl.int1:
        return tl.where(tl.load(pointers, inside), 0.0, FILL)
    else:
        return tl.load(pointers, inside).to(tl.float32)


@triton.jit
def _visible_blocks(
    mask: tl.tuple,
    lists: tl.tensor,
    sizes: tl.tuple,
    FILL: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    heads, queries, keys, tiles = sizes
    count = (keys + KEYS - 1) // KEYS
    program = tl.program_id(0).to(tl.int64)
    first = tl.program_id(0) % tiles * QUERIES
    steps = (tl.minimum(queries - first, QUERIES) + ROWS - 1) // ROWS  # in each head
    sample = mask[0] + program // tiles * mask[1]
    in_chunk = tl.arange(0, BLOCKS)[None, :, None] * KEYS + tl.arange(0, KEYS)[None, None, :]
    own = lists + program * (count + 2)

    least = 0.0
    if mask[0].dtype.element_ty != tl.int1 or FILL > float("-inf"):  # noqa: SIM300
        for step in range(steps * heads):
            row = first + step % steps * ROWS + tl.arange(0, ROWS)[:, None, None]
            rows = sample + tl.cast(step // steps, tl.int64) * mask[2] + row.to(tl.int64) * mask[3]
            best = tl.full((ROWS,), float("-inf"), tl.float32)
            for start in range(0, keys, BLOCKS * KEYS):
                inside = (row < queries) & (start + in_chunk < keys)
                bias = load_bias(rows + (start + in_chunk).to(tl.int64) * mask[4], inside, FILL)
                best = tl.maximum(best, tl.max(tl.max(tl.where(inside & (bias == bias), bias, float("-inf")), 2), 1))
            least = tl.minimum(least, tl.min(tl.where(best > float("-inf"), best, 0.0)))

    fulls, partials = 0, 0
    for start in range(0, keys, BLOCKS * KEYS):
        kind = tl.zeros((ROWS, BLOCKS, KEYS), tl.int32)  # The low bit says "seen", and the other "not 0".
        for step in range(steps * heads):
            row = first + step % steps * ROWS + tl.arange(0, ROWS)[:, None, None]
            rows = sample + tl.cast(step // steps, tl.int64) * mask[2] + row.to(tl.int64) * mask[3]
            inside = (row < queries) & (start + in_chunk < keys)
            bias = load_bias(rows + (start + in_chunk).to(tl.int64) * mask[4], inside, FILL)
            found = tl.where(bias == 0.0, 1, tl.where(bias < least + HIDDEN, 2, 3))
            kind |= tl.where(inside, found, tl.where(row < queries, 2, 0))
        seen, biased = tl.max(tl.max(kind & 1, 2), 0), tl.max(tl.max(kind >> 1, 2), 0)
        block, full, partial = start // KEYS + tl.arange(0, BLOCKS), seen & (1 - biased), seen & biased
        tl.store(own + 1 + fulls + tl.cumsum(full, 0), block, full != 0)
        tl.store(own + 2 + count - partials - tl.cumsum(partial, 0), block, partial != 0)
        fulls += tl.sum(full)
        partials += tl.sum(partial)
    for start in range(fulls, count - partials, 256):
        tl.store(own + 2 + start + tl.arange(0, 256), 0, start + tl.arange(0, 256) < count - partials)
    tl.store(own, fulls)
    tl.store(own + 1, partials)


declare("visible_blocks", VisibleBlocks)
