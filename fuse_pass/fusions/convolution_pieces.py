"""A convolution that a model computes in pieces becomes one, so that nothing is copied to join them."""

import math
from collections.abc import Sequence

from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import dimension_order, hint
from fuse_pass.cost.model import BARRIER, Cost, Estimate
from fuse_pass.fusion import Context, Fusion, Site
from fuse_pass.passes.channels_last import Layout
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_patterns.convolution.pieces import Pieces, pieces_joined_by
from fuse_patterns.fx.nodes import PAD_MODES, aten, escapes, fake, is_generated, is_view, numel, source, users

MOST_BYTES = 2**30  # of its input or its result
TOO_LARGE = "it is so large that the model may well have split it to save memory"


def match(node: Node, context: Context) -> Site | None:
    """Match one filter on adjacent windows of frames, whose results are joined by a `cat` or by stores into slices:

    cat([conv3d(x[:, :, i : i + 3], w) for i in range(frames - 2)], 2)
    y[:, :, :2] = conv3d(cat([cached, x[:, :, :2]], 2), w); y[:, :, 2:] = conv3d(x, w)
    """
    found = pieces_joined_by(node)
    return _Joined(node, found, context.layout) if found else None


class _Joined(Site):
    description = "its pieces joined"

    def __init__(self, join: Node, found: Pieces, layout: Layout) -> None:
        self.join, self.found, self.layout, self.nodes = join, found, layout, found.nodes
        self.anchors = ((PIECES.name, found.convolutions[0]),)
        *front, (x, _, end) = found.runs
        is_whole = found.runs[-1] == (x, 0, end) and end == fake(x).shape[FRAMES]
        self.repeats = len(front) if is_whole and all(run == (x, 0, 1) for run in front) else 0

    @property
    def claims(self) -> list[Node]:
        return [self.join]

    def estimate(self) -> Estimate:
        found, result = self.found, fake(self.join)
        first = fake(source(found.convolutions[0]))
        frame = hint(math.prod(size for dim, size in enumerate(first.shape) if dim != FRAMES))
        inputs = frame * sum(end - start for _, start, end in found.runs)
        windows = sum(numel(source(each)) for each in found.convolutions if is_generated(source(each)))
        is_copied = len(found.runs) > 1 and not (self.repeats and is_generated(found.runs[-1][0]))
        saved = numel(self.join) + windows - inputs * is_copied
        return Estimate(
            result.itemsize * (inputs + numel(self.join)),
            Cost(BARRIER * result.itemsize * saved, launches=len(found.convolutions) - is_copied),
            drawback=TOO_LARGE if result.itemsize * max(inputs, numel(self.join)) > MOST_BYTES else None,
            no_kernel=hardware.unsupported(result.device),
        )

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        join, runs, first = self.join, self.found.runs, self.found.convolutions[0]
        if self.repeats:
            x = builder.call(join, aten.replication_pad3d.default, runs[-1][0], [0, 0, 0, 0, self.repeats, 0])
        else:
            parts = [_frames_of(builder, join, *run) for run in runs]
            x = builder.call(join, aten.cat.default, parts, FRAMES) if parts[1:] else parts[0]
        self.whole = builder.call(join, aten.convolution.default, x, *first.args[1:])
        self.whole.meta["stack_trace"] = first.meta.get("stack_trace")
        for old in self.found.convolutions:
            self.layout.replace(old, self.whole)
        result = builder.restride(join, self.whole, dimension_order(fake(join))) if escapes(join) else self.whole
        return [(join, result)]

    def replace(self, builder: GraphBuilder, replacements: Sequence[tuple[Node, Node]]) -> None:
        """Later readers take the frames from the padded tensor, which the norm in front can then write alone."""
        super().replace(builder, replacements)
        padded, (x, _, end) = source(self.whole), self.found.runs[-1]
        if self.repeats and is_generated(x) and not escapes(x):
            for user in [user for user in users(x) if user > padded and is_view(user)]:
                user.replace_input_with(x, _frames_of(builder, user, padded, self.repeats, self.repeats + end))
                builder.stale.add(user)


def _frames_of(builder: GraphBuilder, before: Node, x: Node, start: int, end: int) -> Node:
    is_whole = (start, end) == (0, fake(x).shape[FRAMES])
    return x if is_whole else builder.call(before, aten.slice.Tensor, x, FRAMES, start, end)


PIECES = Fusion("convolution", match, [aten.cat.default, aten.slice_scatter.default], keep_whole=PAD_MODES)
