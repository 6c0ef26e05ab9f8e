"""The shapes and layouts on which an image op is far from memory speed. The figures come from `benchmarks.sweep`."""

import math
from collections.abc import Iterator, Sequence

from fuse_kernels.codegen.image_tiling import FEW_POSITIONS
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.group_norm.tiling import RESIDENT
from fuse_kernels.ops.images import Images
from fuse_kernels.sizes import dimension_order, hint, power_of_two, same
from fuse_pass.passes.channels_last import Layout
from fuse_pass.rewrite.builder import after_views
from fuse_patterns.fx.nodes import fake, is_generated
from fuse_patterns.fx.pointwise import Operand

from .model import Slowness

CHANNELS, VECTOR = 1, 8
SHORT = 1024  # positions; below this, pooling a sample's moments takes about as long as reading it
UNALIGNED = "its positions lie along memory in runs that are not known to be whole vectors of 8"


def slownesses(op: Images, whole: Sequence[Operand], layout: Layout) -> Iterator[Slowness]:
    """`op` holds fake tensors, and `whole` has its operands that are as large as x."""
    shape = op.inputs[0].shape
    axes = [dim for dim, size in enumerate(shape) if not same(size, 1)] or [CHANNELS]

    def innermost(order: Sequence[int]) -> int:
        return [dim for dim in order if dim in axes][-1]

    def innermost_given(operand: Operand) -> int:
        if layout.follows_convolution(operand.node):
            return CHANNELS
        if is_generated(operand.node):  # Inductor is asked to compute it in the result's order
            return written
        given = after_views(fake(operand.node), operand.views)
        return innermost(
            [*range(len(shape) - given.ndim), *(len(shape) - given.ndim + d for d in dimension_order(given))]
        )

    written = innermost(op.preferred_order())
    read = set(map(innermost_given, whole))
    positions, along_positions = math.prod(shape[2:]), axes[-1] if axes[-1] > CHANNELS else None
    few = hint(positions) < FEW_POSITIONS

    if along_positions == written and any(op.pad[2 * (written - 2) :]):
        yield Slowness(3 + 64 / hint(shape[written]), "its padding lies along memory, between short runs of values")
    if not (isinstance(positions, int) and positions % VECTOR == 0):
        transposed_well = not (isinstance(op, GroupNorm) or few) and CHANNELS in {written, *read}
        if along_positions in {written, *read} and not transposed_well:
            yield Slowness(min(2.7 + 170 / hint(positions), 10), UNALIGNED)
    if isinstance(op, GroupNorm):
        yield from _of_group_norm(op, read, written, along_positions)


def _of_group_norm(op: GroupNorm, read: set[int], written: int, along_positions: int | None) -> Iterator[Slowness]:
    """The axes are those along which its tensors lie in memory."""
    channels, positions = op.inputs[0].shape[1], op.positions
    if {written, *read} - {CHANNELS, along_positions}:
        yield Slowness(10, "neither its channels nor its last axis lie along memory")
    if len(read) > 1:
        yield Slowness(2.2, "the terms of its sum have different layouts")
    if CHANNELS in {written, *read} and hint(channels) % VECTOR:
        yield Slowness(2.5, "its channels lie along memory, and are not whole vectors of 8")
    count, width = hint(positions), hint(channels) // op.groups
    fixed = isinstance(positions, int) and isinstance(channels, int)
    if count < SHORT and not (fixed and power_of_two(width) * power_of_two(count) <= RESIDENT):
        yield Slowness(2 + 160 / count, "its samples are short, and their groups cannot be held in registers")
    elif count < SHORT and CHANNELS in read and width != power_of_two(width):
        yield Slowness(2.1 + 6 / width, "its samples are short, and its groups are no power of two wide")
