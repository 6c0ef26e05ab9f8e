"""A convolution that a model computes a few frames at a time, and joins again."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import is_dense_in_any_order, same_shape
from fuse_patterns.fx.nodes import (
    arguments,
    aten,
    depends_on_data,
    escapes,
    fake,
    is_noop,
    numel,
    source,
    used_outside,
    without_noops,
)

Frame: TypeAlias = tuple[Node, int]


@dataclass(frozen=True)
class Pieces:
    convolutions: list[Node]
    nodes: frozenset[Node]
    runs: list[tuple[Node, int, int]]  # One convolution would read these frames, each from a start to an end.


def pieces_joined_by(join: Node) -> Pieces | None:
    """Return the pieces of a `cat` or of stores into slices, if they are one filter's results on adjacent windows."""
    if fake(join).ndim != 5 or not isinstance(fake(join).shape[FRAMES], int) or depends_on_data(join):
        return None
    if escapes(join) and not is_dense_in_any_order(fake(join)):
        return None
    nodes = {join}
    parts = _concatenated(join) if join.target is aten.cat.default else _stored(join, nodes)
    convolutions = list(map(without_noops, parts))
    if len(parts) < 2 or not numel(join) or any(c.target is not aten.convolution.default for c in convolutions):
        return None
    for part in parts:
        while is_noop(part):
            nodes.add(part)
            part = source(part)
    nodes.update(convolutions)
    given = arguments(convolutions[0])
    if given["transposed"] or given["padding"][0] != 0 or used_outside(nodes - {join}, nodes):
        return None
    if any(
        _setting(each) != _setting(convolutions[0]) or fake(each).dtype != fake(join).dtype for each in convolutions
    ):
        return None
    frames = _frames_read(convolutions, given["stride"][0], given["dilation"][0], fake(given["weight"]).shape[FRAMES])
    repeats_work = len({*convolutions}) < len(parts) or any(node in nodes for node, _ in frames or ())
    return Pieces(convolutions, frozenset(nodes), _runs(frames)) if frames and not repeats_work else None


def _setting(convolution: Node) -> list[Any]:
    return [without_noops(arg) if isinstance(arg, Node) else arg for arg in convolution.args[1:]]


def _concatenated(cat: Node) -> list[Node]:
    given = arguments(cat)
    fits = all(fake(part).ndim == 5 and fake(part).dtype == fake(cat).dtype for part in given["tensors"])
    return given["tensors"] if fits and given["dim"] % 5 == FRAMES else []


def _span(node: Node) -> range | None:
    """Return the frames of its first argument that a slice, or a store into one, covers."""
    given, frames = arguments(node), fake(source(node)).shape[FRAMES]
    ends = given["start"], given["end"]
    if given["dim"] % 5 != FRAMES or given["step"] != 1 or not isinstance(frames, int):
        return None
    return None if any(isinstance(end, Node) for end in ends) else range(frames)[slice(*ends)]


def _stored(node: Node, nodes: set[Node]) -> list[Node]:
    """Return what `y[:, :, :a] = ...; y[:, :, a:] = ...` stores, if that fills y from its first frame to its last."""
    parts: list[Node] = []
    end = fake(node).shape[FRAMES]
    while end:
        if node.target is not aten.slice_scatter.default or not (span := _span(node)) or span.stop != end:
            return []
        part = arguments(node)["src"]
        nodes.add(node)
        if part.target is aten.copy.default and same_shape(fake(part.args[1]).shape, fake(part).shape):
            nodes.update([part, source(part)] if source(part).target is aten.slice.Tensor else [part])
            part = part.args[1]
        parts, node, end = [part, *parts], source(node), span.start
    return parts


def _frames(node: Node) -> list[Frame] | None:
    """Return where each of its frames comes from, behind slices, repeats and `cat`s."""
    node = without_noops(node)
    if not isinstance(count := fake(node).shape[FRAMES], int):
        return None
    if node.target is aten.slice.Tensor and (span := _span(node)) and (inner := _frames(source(node))):
        return inner[span.start : span.stop]
    if node.target in (aten.expand.default, aten.repeat.default):
        one = (*fake(node).shape[:FRAMES], 1, *fake(node).shape[FRAMES + 1 :])
        if same_shape(fake(source(node)).shape, one) and (inner := _frames(source(node))):
            return inner * count
    if node.target is aten.cat.default and (parts := list(map(_frames, _concatenated(node)))) and None not in parts:
        return [frame for part in parts for frame in part or ()]
    return [(node, index) for index in range(count)]


def _frames_read(convolutions: list[Node], stride: Any, dilation: Any, taps: Any) -> list[Frame] | None:
    """Return the frames of all windows, if each window has the same ones as the last wherever the two overlap."""
    if not all(isinstance(number, int) for number in (stride, dilation, taps)):
        return None
    frames: list[Frame] = []
    start, first = 0, fake(source(convolutions[0])).shape
    for convolution in convolutions:
        window, shape = _frames(source(convolution)), fake(source(convolution)).shape
        if not window or start > len(frames) or not same_shape(shape[FRAMES + 1 :], first[FRAMES + 1 :]):
            return None
        results = fake(convolution).shape[FRAMES]
        shared, window = frames[start:], window[: (results - 1) * stride + (taps - 1) * dilation + 1]
        if window[: len(shared)] != shared:
            return None
        frames[start:], start = window, start + results * stride
    return frames


def _runs(frames: list[Frame]) -> list[tuple[Node, int, int]]:
    runs: list[tuple[Node, int, int]] = []
    for node, index in frames:
        if runs and runs[-1][0] is node and runs[-1][2] == index:
            runs[-1] = node, runs[-1][1], index + 1
        else:
            runs.append((node, index, index + 1))
    return runs
