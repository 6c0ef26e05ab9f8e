"""A short depthwise filter along one axis, as resamplers and wavelets have."""

from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.ir.filters import Filter
from fuse_kernels.op import FLOATS
from fuse_kernels.sizes import Size, plain, same, surely
from fuse_patterns.fx.nodes import arguments, aten, depends_on_data, escapes, fake, is_number, numel, source, users
from fuse_patterns.fx.pointwise import Operand
from fuse_patterns.image.padding import behind_replication

MOST_TAPS = 16  # They are unrolled.


@dataclass(frozen=True)
class Depthwise:
    convolution: Node
    input: Operand
    filter: Filter
    end: Node
    nodes: frozenset[Node]
    gain: float = 1.0  # The result is multiplied by this on its way to `end`.


def depthwise(node: Node) -> Depthwise | None:
    """No tap may meet a zero of the convolution's own, so it has no padding, or is transposed and then cropped."""
    given, x, weight = arguments(node), fake(source(node)), fake(node.args[1])
    if x.ndim not in (3, 5) or x.dtype not in FLOATS or depends_on_data(node) or not numel(node):
        return None
    if not all(same(size, x.shape[1]) for size in (fake(given["groups"]), fake(node).shape[1])):
        return None
    names = ("stride", "dilation", "padding", "output_padding")
    geometry = list(
        zip(map(plain, weight.shape[2:]), *((given[name] * 3)[: x.ndim - 2] for name in names), strict=True)
    )
    if not all(isinstance(number, int) for numbers in geometry for number in numbers):
        return None
    axes = [axis for axis, numbers in enumerate(geometry, 2) if numbers != (1, 1, 1, 0, 0)]
    if len(axes) != 1:
        return None
    (axis,), (taps, stride, dilation, padding, _) = axes, geometry[axes[0] - 2]
    if not 1 < taps <= MOST_TAPS:
        return None
    read, nodes = behind_replication(source(node))
    if not given["transposed"]:
        along = Filter(axis, stride, (tuple((tap * dilation, tap) for tap in range(taps)),))
        return None if padding else Depthwise(node, read, along, node, frozenset({node, *nodes}))
    passed, gain, start = _crop(node, axis)
    firsts = range(padding + start, padding + start + stride)
    phases = tuple(
        tuple(
            ((first - tap * dilation) // stride, tap) for tap in range(taps) if (first - tap * dilation) % stride == 0
        )
        for first in firsts
    )
    if not (all(phases) and _stays_inside(phases, fake(passed[-1]).shape[axis], x.shape[axis])):
        return None
    return Depthwise(node, read, Filter(axis, 1, phases), passed[-1], frozenset({*passed, *nodes}), gain)


def _crop(node: Node, axis: int) -> tuple[list[Node], float, int]:
    """Match `(gain * node)[..., start:end]`. Return its nodes, the gain and the start."""
    passed, gain = [node], 1.0
    if (
        len(following := users(node)) == 1
        and following[0].target is aten.mul.Tensor
        and is_number(following[0].args[1])
    ):
        passed, gain = [node, following[0]], float(following[0].args[1])  # type: ignore[arg-type]
    if len(following := users(passed[-1])) == 1 and following[0].target is aten.slice.Tensor:
        cut = arguments(following[0])
        start, is_plain = cut["start"] or 0, cut["dim"] % fake(node).ndim == axis and cut["step"] == 1
        if is_plain and isinstance(start, int) and start >= 0 and abs(gain) < 2**16 and not escapes(following[0]):
            return [*passed, following[0]], gain, start
    return [node], 1.0, 0


def _stays_inside(phases: tuple[tuple[tuple[int, int], ...], ...], results: Size, inputs: Size) -> bool:
    offsets = [offset for pairs in phases for offset, _ in pairs]
    is_whole = same(results % len(phases), 0) and surely(results > 0)
    return is_whole and min(offsets) >= 0 and surely(results // len(phases) + max(offsets) <= inputs)
