"""GroupNorm per chunk of frames: `cat([group_norm(chunk) for chunk in x.split(n, 2)], 2)` is one norm of x."""

import itertools
import operator
from dataclasses import replace

from torch.fx import Node

from fuse_kernels.ir.images import FRAMES
from fuse_patterns.fx.nodes import arguments, aten, fake, is_noop, readers, same_values, source, without_noops

from .norms import Norm, operator_norm

INTO_CHUNKS = {aten.split.Tensor, aten.split_with_sizes.default}


def _origin(chunk: Node) -> tuple[Node, int] | None:
    """Return the tensor of which `chunk` is a run of frames, and the first of those frames."""
    chunk = same_values(chunk)
    cut = source(chunk) if chunk.target is operator.getitem else chunk
    if cut.target not in (*INTO_CHUNKS, aten.slice.Tensor):
        return None
    given, whole = arguments(cut), source(cut)
    if given["dim"] % fake(whole).ndim != FRAMES or not isinstance(frames := fake(whole).shape[FRAMES], int):
        return None
    if cut.target in INTO_CHUNKS:
        first = sum(piece.shape[FRAMES] for piece in fake(cut)[: chunk.args[1]])
    elif given["step"] == 1 and not isinstance(given["start"], Node):
        first = slice(given["start"], None).indices(frames)[0]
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


def joined(norm: Norm) -> Norm | None:
    """Return the norm of the whole tensor, if `norm` is that of one of its chunks."""
    cat = next((reader for reader in readers(norm.result) if reader.target is aten.cat.default), None)
    if not norm.groups or cat is None or arguments(cat)["dim"] % fake(cat).ndim != FRAMES:
        return None
    pieces = arguments(cat)["tensors"]
    parts = list(filter(None, map(_norm_behind, pieces)))
    if len(parts) != len(pieces) or all(part.result is not norm.result for part in parts):
        return None
    if not all(_parameters(part) == _parameters(norm) for part in parts) or not (first := _origin(parts[0].input)):
        return None
    sizes = [fake(piece).shape[FRAMES] for piece in pieces]
    if not all(isinstance(size, int) and size for size in sizes):
        return None
    *starts, end = itertools.accumulate(sizes, initial=0)
    whole = first[0]
    if [_origin(part.input) for part in parts] != [(whole, start) for start in starts]:
        return None
    if end != fake(whole).shape[FRAMES]:
        return None
    nodes = {cat}.union(*(part.nodes for part in parts))
    return replace(norm, input=whole, result=cat, nodes=nodes, chunks=tuple(sizes))


def _parameters(norm: Norm) -> tuple[object, ...]:
    given = arguments(source(norm.result))
    affine = [given.get(name) and same_values(given[name]) for name in ("weight", "bias")]
    return norm.groups, norm.eps, fake(norm.result).dtype, *affine
