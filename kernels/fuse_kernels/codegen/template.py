"""A template is a hand-written kernel that calls device functions generated from the loop nest around its `core`.

Each function takes `args`, a tuple of the nest's tensors and sizes, and a tile from `tile_at`:

    prologue(args, tile)         returns the core's argument in fp32, computed from zeros outside the tensor
    keep(args, tile, argument)   stores that argument wherever the nest does, and returns it
    epilogue(args, tile, core)   computes and stores the rest from the core's result
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fuse_kernels.ir.nodes import CORE, LoopNest, Store, Value, Var
from fuse_kernels.toolchain import tl, triton

from .arithmetic import Arithmetic
from .image_memory import ImageMemory
from .image_tiling import ImageTiling
from .kernel import compiled
from .source import Source

TILING = ImageTiling(1, 1, 1, chunks="spread", early_loads=False)  # The template itself chooses the tile's size.
SHAPE = "(channel.shape[0], position.shape[1])"


@triton.jit
def tile_at(
    sample: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    block: tl.tensor,
    positions: tl.tensor,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> tl.tuple:
    """Return a column of the channels from `first` to `end`, a row of the `block`-th BP positions, and their masks."""
    channel = first + tl.arange(0, BC)[:, None]
    position = block * BP + tl.arange(0, BP)[None, :]
    return sample, channel, position, channel < end, position < positions


class _TileMemory(ImageMemory):
    def _rows(self, row: str, slot: str) -> dict[Var, str]:
        self.position, self.row_mask = "position", "position_inside"
        return {self.nest.rows[0]: "tl.cast(sample, tl.int64)"}

    def _lanes(self, spacing: int = 1, in_vectors: bool = False) -> str:
        return "channel"

    def _fills(self, var: Var, block: int) -> bool:
        return False

    def _lane_mask(self, lane: Var, spacing: int) -> str:
        return "channel_inside"

    def store(self, group: list[Store], values: list[str]) -> str:
        pointers, mask = self.pointers_of(group[0])
        masks = " & ".join(dict.fromkeys(filter(None, [*mask.split(" & "), "channel_inside", "position_inside"])))
        return f"tl.store(tl.broadcast_to({pointers}, {SHAPE}), tl.broadcast_to({values[0]}, {SHAPE}), {masks})"


@dataclass(frozen=True)
class Ends:
    args: tuple[Any, ...]
    prologue: Any
    keep: Any
    epilogue: Any


def split_stores(nest: LoopNest) -> tuple[LoopNest, LoopNest]:
    """Return the nest with only its stores of the core's argument, and with only the others."""
    kept = tuple(store for store in nest.stores if store.value == nest.cores[0].args[0])
    return replace(nest, stores=kept), replace(nest, stores=tuple(s for s in nest.stores if s not in kept))


def ends_of(nest: LoopNest, tensors: Mapping[Any, Tensor]) -> Ends:
    (core,), source = nest.cores, Source()
    keeping, rest = split_stores(nest)

    def body(stores: Sequence[Store], result: Callable[[Arithmetic], str]) -> list[str]:
        source.lines = ["    sample, channel, position, channel_inside, position_inside = tile"]
        arithmetic = Arithmetic(_TileMemory(source, replace(nest, stores=tuple(stores)), TILING, tensors, "", ""))
        arithmetic.write_nest({})
        source.line(f"return {result(arithmetic)}")
        return source.lines

    bodies = {
        "prologue": body((), lambda code: f"tl.broadcast_to({code.typed(core.args[0], torch.float32)}, {SHAPE})"),
        "keep": body([replace(store, value=Value(CORE, store.value)) for store in keeping.stores], lambda _: CORE),
        "epilogue": body(rest.stores, lambda _: ""),
    }
    args = {name: tensors[name] for name in nest.tensors} | source.parameters

    def function(role: str) -> Any:
        """Inductor and Triton tell functions apart by name, so the name has a hash of the text."""
        text = "\n".join([f"    {', '.join(args)}, = args", *bodies[role], ""])
        name = f"{role}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        return compiled(name, f"def {name}(args, tile{f', {CORE}' * (role != 'prologue')}):\n{text}")

    return Ends(tuple(args.values()), *map(function, bodies))
