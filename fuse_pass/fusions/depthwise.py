"""A short depthwise filter becomes a kernel of ours, which takes any layout and needs no padded copy."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fuse_kernels.codegen.image_tiling import FEW_POSITIONS
from fuse_kernels.ir import filters
from fuse_kernels.ir.nodes import Result, Value, number
from fuse_kernels.ir.primitives import ROUNDINGS
from fuse_kernels.ir.text import text_of
from fuse_kernels.ops.images import Images
from fuse_kernels.sizes import channels_last, dimension_order, hint, same
from fuse_pass.cost.model import Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.passes.channels_last import Layout
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_pass.rewrite.convolution.layouts import recomputed_slices
from fuse_pass.rewrite.images import memory_order
from fuse_patterns.convolution.depthwise import Depthwise, depthwise
from fuse_patterns.fx.nodes import PAD_MODES, aten, fake, numel

LIBRARY_FLOORS = 3  # The library's kernels take at least this many times as long as moving their bytes does.
SHORT = "its samples are so short that our kernel would be mostly idle"


def match(node: Node, context: Context) -> Site | None:
    """Match a 1-D or 3-D depthwise convolution whose taps lie along one axis, in either of these forms:

    conv1d(pad(x, (5, 6), "replicate"), lowpass, stride=2, groups=channels)
    (2 * conv_transpose1d(pad(x, (5, 5), "replicate"), lowpass, stride=2, groups=channels))[..., 15:-15]
    """
    found = depthwise(node)
    return _Filtered(found, context.layout) if found else None


class _Filtered(Site):
    description = "our kernel for a depthwise filter"

    def __init__(self, found: Depthwise, layout: Layout) -> None:
        self.found, self.layout, self.nodes = found, layout, found.nodes
        self.inputs: list[Any] = [found.input.node, *filter(None, found.convolution.args[1:3])]

    @property
    def claims(self) -> list[Node]:
        """Several filters may read one padded tensor."""
        return [self.found.convolution]

    def _op(self) -> Images:
        found, result = self.found, fake(self.found.end)
        order = dimension_order(result)
        if same(result.shape[1] % 8, 0):  # The channels are whole vectors.
            order = memory_order(found.end, (), self.layout.follows_convolution(found.input.node), self.layout)

        def finish(total: Value) -> Value:
            rounded = Value(ROUNDINGS[result.dtype], total) if result.itemsize == 2 else total
            return total if found.gain == 1 else Value("mul", rounded, number(found.gain))

        stored, read = Result(result.dtype, tuple(result.shape), tuple(order)), found.input
        program = filters.program(found.filter, read.shape, read.edges, stored, len(self.inputs) == 3, finish)
        return Images("depthwise", list(map(fake, self.inputs)), *text_of(program))

    def estimate(self) -> Estimate | str:
        op, result = self._op(), fake(self.found.end)
        floor = result.itemsize * (numel(self.found.input.node) + numel(self.found.end))
        has_state = any(part not in self.nodes for part in recomputed_slices(self.found.input.node))
        return op.unsupported() or Estimate(
            floor,
            Cost((LIBRARY_FLOORS - 1) * floor),
            before=Cost(launches=int(has_state)),
            drawback=SHORT if hint(math.prod(result.shape[2:])) < FEW_POSITIONS else None,
            no_kernel=op.no_kernel(result.device),
        )

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        op, end = self._op(), self.found.end
        x, weight, *bias = self.inputs
        is_last = list(op.preferred_order()) == channels_last(fake(end).ndim)
        if is_last and not same(fake(weight).stride(0), 0):  # A thread then loads a tap of its channels at once.
            weight = builder.restride(end, weight, [*range(1, fake(end).ndim), 0])
        sizes = [builder.size(end, size) for size in op.sizes]
        (result,) = builder.call_op(end, dataclasses.replace(op, inputs=[x, weight, *bias], sizes=sizes))
        if is_last:
            self.layout.all.add(result)
            self.layout.has_site = True
        return [(end, result)]


DEPTHWISE = Fusion("convolution", match, [aten.convolution.default], keep_whole=PAD_MODES)
