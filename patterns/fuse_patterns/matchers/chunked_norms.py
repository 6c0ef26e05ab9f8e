"""A GroupNorm that a model applies to chunks of a video, or to its frames as a batch, is one norm of the video."""

import itertools
import operator
from dataclasses import replace

from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_kernels.sizes import same_shape
from fuse_patterns.fx.nodes import arguments, aten, fake, is_noop, readers, same_values, source, without_noops
from fuse_patterns.fx.pointwise import Expression, Operand, substitute
from fuse_patterns.fx.views import View, Views, inverse, simplified

from .norms import Norm, operator_norm

INTO_CHUNKS = {aten.split.Tensor, aten.split_with_sizes.default}


def _origin(chunk: Node, axis: int) -> tuple[Node, int] | None:
    """Return the tensor of which `chunk` is a run along that axis, and where the run starts."""
    chunk = same_values(chunk)
    cut = source(chunk) if chunk.target is operator.getitem else chunk
    if cut.target not in (*INTO_CHUNKS, aten.slice.Tensor):
        return None
    given, whole = arguments(cut), source(cut)
    if given["dim"] % fake(whole).ndim != axis or not isinstance(size := fake(whole).shape[axis], int):
        return None
    if cut.target in INTO_CHUNKS:
        first = sum(piece.shape[axis] for piece in fake(cut)[: chunk.args[1]])
    elif given["step"] == 1 and not isinstance(given["start"], Node):
        first = slice(given["start"], None).indices(size)[0]
    else:
        return None
    return (without_noops(whole), first) if isinstance(first, int) else None


def _norm_behind(piece: Node) -> Norm | None:
    copies = set()
    while is_noop(piece):
        copies.add(piece)
        piece = source(piece)
    norm = operator_norm(source(piece)) if piece.target is operator.getitem else None
    return replace(norm, nodes=norm.nodes | copies) if norm and norm.result is piece else None


def whole_norm(norm: Norm) -> Norm:
    """Return the norm of x, if `norm` is one of `cat([group_norm(chunk) for chunk in x.split(n, axis)], axis)`."""
    if not norm.groups:
        return norm
    chunk = same_values(norm.input)
    if chunk.target is operator.getitem and source(chunk).target in INTO_CHUNKS and len(fake(source(chunk))) == 1:
        return replace(norm, input=source(source(chunk)))
    return _joined(norm) or norm


def _joined(norm: Norm) -> Norm | None:
    cat = next((reader for reader in readers(norm.result) if reader.target is aten.cat.default), None)
    if cat is None or (axis := arguments(cat)["dim"] % fake(cat).ndim) not in (0, FRAMES):
        return None
    pieces = arguments(cat)["tensors"]
    parts = list(filter(None, map(_norm_behind, pieces)))
    if len(parts) != len(pieces) or all(part.result is not norm.result for part in parts):
        return None
    if not all(_parameters(part) == _parameters(norm) for part in parts) or not (
        first := _origin(parts[0].input, axis)
    ):
        return None
    sizes = [fake(piece).shape[axis] for piece in pieces]
    if not all(isinstance(size, int) and size for size in sizes):
        return None
    *starts, end = itertools.accumulate(sizes, initial=0)
    whole = first[0]
    if [_origin(part.input, axis) for part in parts] != [(whole, start) for start in starts]:
        return None
    if end != fake(whole).shape[axis]:
        return None
    nodes = {cat}.union(*(part.nodes for part in parts))
    return replace(norm, input=whole, result=cat, nodes=nodes, chunks=tuple(sizes) if axis == FRAMES else ())


def _parameters(norm: Norm) -> tuple[object, ...]:
    given = arguments(source(norm.result))
    affine = [given.get(name) and same_values(given[name]) for name in ("weight", "bias")]
    return norm.groups, norm.eps, fake(norm.result).dtype, *affine


def of_each_frame(norm: Norm, views: Views) -> Norm | None:
    """Return the norm on a video's axes, if the `views` from those to its own are `transpose(1, 2).flatten(0, 1)`."""
    if not (norm.groups and views and len(video := views[0].given) > 3) or norm.chunks:
        return None
    turned, own = View("permute", video, (0, 2, 1, *range(3, len(video)))), tuple(fake(norm.result).shape)
    folding = simplified([turned.plainest(), View("reshape", turned.shape, own)])
    if not same_shape((video[0] * video[FRAMES], video[1]), own[:2]) or simplified([*inverse(folding), *views]):
        return None

    def per_channel(leaf: Expression) -> Expression:
        if not isinstance(leaf, Operand):
            return leaf
        view = View("reshape", tuple(fake(leaf.node).shape), (own[1],) + (1,) * (len(video) - 2))
        return Operand(leaf.node, (view,))

    return replace(norm, views=inverse(folding), normalise=substitute(norm.normalise, per_channel), per_frame=True)
