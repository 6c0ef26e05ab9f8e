"""The family qk_norm_rope: a rotation with the norms around it, or a norm that attention reads with no rotation.

On keys with no head axis, the same chain is the family indexer_k, which may go on to a quantiser.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from fuse_kernels.ir.nodes import lanes_of
from fuse_kernels.sizes import hint, same, same_shape
from fuse_pass.fusion import Context, Fusion, NearMiss, Site
from fuse_pass.rewrite.direct_reads import DirectReads
from fuse_pass.rewrite.rows import row_site
from fuse_patterns.fx.nodes import (
    ancestors,
    aten,
    comes_from,
    fake,
    is_generated,
    is_view,
    memory_of,
    numel,
    readers,
    users,
)
from fuse_patterns.fx.pointwise import X
from fuse_patterns.matchers.gates import is_residual_stream
from fuse_patterns.matchers.norms import LAST_AXES_NORMS, Norm
from fuse_patterns.matchers.opaque import chain_around, name_of
from fuse_patterns.matchers.rope import Rotation, rotation_at
from fuse_patterns.matchers.written_norms import row_norm
from fuse_patterns.region.assignments import parts_read
from fuse_patterns.region.cache_writes import write_at
from fuse_patterns.region.grow import branches_after, cone, ends_after, is_free, origins
from fuse_patterns.region.index_maps import SCATTERS, is_move
from fuse_patterns.region.index_ranges import Unsupported
from fuse_patterns.region.quantisers import NAMES
from fuse_patterns.region.region import Region, best_of, traced
from fuse_patterns.region.supported_ops import can_follow
from fuse_patterns.region.transforms import Transform, transform_after

QK_NORM_ROPE, INDEXER_K = "qk_norm_rope", "indexer_k"
NEAR_MISS_REACH = 32  # nodes behind a norm
NEARBY = 64  # nodes between the last step on k and that on v
LARGEST_COPY = 2**21  # elements; to hold a larger v twice costs more memory than a launch is worth
COPIES = (aten.cat.default, aten.clone.default)


def match_rotation(node: Node, context: Context) -> Site | None:
    """Match the sum of a rotation, in any spelling, with whichever of these neighbours it has:

    y = norm(x) * weight
    node = y * cos + rotate_half(y) * sin
    cache[slots] = fp8(cat([text, node]))
    """
    rotation, claimed = rotation_at(node), context.claimed
    if rotation is None:
        return None if context.training or context.exact else _normalised_in_place(node)
    assignable = origins(rotation.input) | rotation.way
    enough = min(2 * numel(node), numel(rotation.input))  # or else it is only a weighted sum of two slices
    whole = fake(node).is_complex() or numel(node) >= enough
    ends = [end for end in ends_after(node, assignable, claimed) if whole or numel(end) >= enough]
    cores = [node, rotation.input]
    for place, end in enumerate(ends):
        if transform := transform_after(end, claimed):
            if not context.exact and (region := _transformed(end, transform, cores, claimed)):
                return row_site(_described(_with_values(region, claimed), node, rotation), context)
            ends, claimed = ends[: place + 1], claimed | transform.nodes  # Lane by lane, it would be a poor kernel.
            break
    return row_site(_widest(node, ends, cores, rotation, claimed), context) if ends else None


def _normalised_in_place(node: Node) -> Site | None:
    """Match the assignment of a norm's result to the part of a packed projection that it was taken of."""
    write = write_at(node) if node.target in SCATTERS else None
    if write is None or memory_of(write.base).op != "call_function" or memory_of(write.result).target not in SCATTERS:
        return None
    base = memory_of(write.base)
    norms = filter(None, map(row_norm, ancestors([write.written], lambda given: given > base)))
    in_place = any(base in origins(norm.input) for norm in norms)
    return DirectReads(parts) if in_place and (parts := parts_read(memory_of(write.result))) else None


def _transformed(end: Node, transform: Transform, cores: list[Node], claimed: Collection[Node]) -> Region | None:
    """Return the site that goes on from `end` through the transform.

    A product with neither a quantiser nor a store behind it is as well off with the library.
    """
    stop = {*claimed, *filter(None, [transform.matrix])}
    try:
        results = branches_after({end, *transform.nodes}, stop, can_follow)
        region = traced(results, [*cores, end, transform.input], stop, transform=transform) if results else None
    except Unsupported:
        return None
    if region is None or not (
        region.mixes_lanes and region.along_memory and {cores[0], *transform.nodes} <= region.nodes
    ):
        return None
    return region if region.quantisers or region.writes or not transform.matrix else None


def match_unrotated(node: Node, context: Context) -> Site | None:
    """Match the statistics of a norm that attention or a cache reads with no rotation:

    attention(norm(q) * weight, k, v)
    """
    norm, claimed = row_norm(node), context.claimed
    ends = ends_after(norm.result, (), claimed) if norm else []
    if norm is None or not ends or not _reaches_attention(ends[-1], norm):
        return None
    return row_site(_widest(node, ends, [norm.result, norm.input], None, claimed), context)


def near_miss(node: Node) -> NearMiss | None:
    if (norm := row_norm(node)) and (obstacle := _before_a_rotation(norm.result)):
        name = str(obstacle.meta.get("original_aten", obstacle.target)).split(".")[1]
        reason = f"{name} stands between them, and the kernel cannot compute it"
        return NearMiss(QK_NORM_ROPE, obstacle, "norm, then rotation", reason)
    if steps := chain_around(node):
        reason = f"{name_of(node)} is an opaque op of another library; written in PyTorch, it could join the kernel"
        return NearMiss(QK_NORM_ROPE, node, ", then ".join(filter(None, [steps[0], "opaque op", steps[1]])), reason)
    return None


def _before_a_rotation(start: Node) -> Node | None:
    """Return the first step that cannot be followed, if a rotation comes after it and no library call in between."""
    obstacles: dict[Node, Node | None] = {start: None}
    pending = sorted(users(start))
    while pending and len(obstacles) < NEAR_MISS_REACH:
        node = heapq.heappop(pending)
        if node not in obstacles and (is_generated(node) or is_view(node)):
            earlier = next(filter(None, map(obstacles.get, node.all_input_nodes)), None)
            if rotation_at(node):
                return earlier
            obstacles[node] = earlier or (None if can_follow(node) else node)
            for user in users(node):
                heapq.heappush(pending, user)
    return None


def _reaches_attention(end: Node, norm: Norm) -> bool:
    """Return whether an attention op reads it or, if it has a head axis, a batched product or a cache.

    The norm of a residual stream has no heads, whatever its rank.
    """
    following = set(readers(end))
    if any("attention" in str(reader.target) for reader in following):
        return True
    if fake(end).ndim != 4 or is_residual_stream(norm.input):
        return False
    products = [reader for reader in following if reader.target is aten.bmm.default]
    writes = filter(None, map(write_at, following))
    is_cached = any(end in origins(write.written) and not comes_from(write.base, [end]) for write in writes)
    return is_cached or any(not any(map(_is_one_matrix, product.all_input_nodes)) for product in products)


def _is_one_matrix(factor: Node) -> bool:
    """Return whether it is a weight that is repeated for each matrix of a batch."""
    return same(fake(factor).stride(0), 0) and fake(memory_of(factor)).ndim == 2


def _widest(
    core: Node, ends: Sequence[Node], cores: Sequence[Node], rotation: Rotation | None, claimed: Collection[Node]
) -> Region:
    """Return the site up to the farthest end that can be traced; failing that, one that starts at the
    rotation's input.
    """
    nodes = cone(ends[:1], stop=claimed)
    choices = [*_quantised(ends[-1], claimed), *([end] for end in reversed(ends))]
    region = best_of((partial(traced, choice, cores, claimed) for choice in choices), nodes)
    if region.unsupported and rotation:
        region = best_of((partial(traced, [end], cores, {*claimed, rotation.input}) for end in reversed(ends)), nodes)
    return _described(_with_values(region, claimed), core, rotation)


def _quantised(end: Node, claimed: Collection[Node]) -> Iterator[list[Node]]:
    """Yield the quantised values that are made of `end`, if any, with their scale and what else is needed of them."""
    results = branches_after({end}, claimed, can_follow)
    if any(fake(result).dtype in NAMES for result in results):
        yield results


def _with_values(region: Region, claimed: Collection[Node]) -> Region:
    """Beside k, v is joined, repeated or cached as it is. That would take a launch of its own."""
    attention = {reader for end in region.ends for reader in readers(end)}
    for node in _around(max(region.results)) if region.results else ():
        if node in region.nodes or node in claimed:
            continue
        write = write_at(node)
        try:
            if write and any(same_shape(write.shape[:-1], own.shape[:-1]) for own in region.writes):
                copy = traced([], [], claimed, [write])
            elif _is_small_copy(node) and not attention.isdisjoint(readers(node)):
                copy = traced([node], [], claimed)
            else:
                continue
        except Unsupported:
            continue
        only_moves = all(is_move(part) or part in copy.results for part in copy.nodes)
        in_memory = not any(
            is_generated(given) and 4 * numel(given) > numel(write.written if write else node) for given in copy.inputs
        )
        if only_moves and in_memory and copy.along_memory and region.joined(copy).is_one_step():
            return region.joined(copy)
    return region


def _is_small_copy(node: Node) -> bool:
    return node.target in COPIES and can_follow(node) and not is_free(node) and numel(node) <= LARGEST_COPY


def _around(node: Node) -> Iterator[Node]:
    before = after = node
    for _ in range(NEARBY):
        before, after = before.prev, after.next
        yield from (after, before)


def _described(region: Region, core: Node, rotation: Rotation | None) -> Region:
    norms = {node: norm for node in sorted(region.nodes) if (norm := row_norm(node))}
    inner = {node for norm in norms.values() for node in norm.nodes}
    joins = [node for node in region.nodes if node.target is aten.cat.default and not _joins_lanes(node)]
    features = {
        "add": any(node.target is aten.add.Tensor and node < min(inner) for node in region.nodes) if inner else False,
        "norm": bool(norms),
        **dict.fromkeys(region.activations, True),
        "complex rotation" if rotation and fake(core).is_complex() else "rotation": any(map(rotation_at, region.nodes))
        or rotation is not None,
        "transform": region.mixes_lanes,
        "cat": bool(joins) and not region.mixes_lanes,
        **{quantiser.name: True for quantiser in region.quantisers},
        "cache write": bool(region.writes),
    }
    goes_on = region.quantisers or region.writes
    is_indexer = rotation and any(
        (goes_on or norm.centre != X) and _has_no_heads(norm, rotation, region) for norm in norms.values()
    )
    anchors = tuple((INDEXER_K if is_indexer else QK_NORM_ROPE, node) for node in norms or [core])
    return replace(region, anchors=anchors, features=tuple(name for name, done in features.items() if done))


def _has_no_heads(norm: Norm, rotation: Rotation, region: Region) -> bool:
    """Return whether the axis before the lanes numbers tokens: then the tables, and not only the keys,
    vary along it.
    """
    shape, turned = fake(norm.input).shape, fake(rotation.sum).shape
    rows = turned[: -2 if same(turned[-1], 2) else -1]
    if len(shape) > 3 or not region.nests or hint(math.prod(rows)) > hint(math.prod(shape[:-1])):
        return False
    nest = region.nests[0]
    by_row = [load for load in nest.loads if lanes_of(load) and not load.free.isdisjoint(nest.rows)]
    along = all(nest.rows[-1] in load.free for load in by_row) and len({load.args[0] for load in by_row}) > 1
    return len(shape) < 3 or same(shape[1], 1) or along


def _joins_lanes(cat: Node) -> bool:
    return not same_shape(fake(cat).shape[-1:], fake(cat.args[0][0]).shape[-1:])  # type: ignore[index]


ROTATED = Fusion(QK_NORM_ROPE, match_rotation, other_names=(INDEXER_K,), near_miss=near_miss)
UNROTATED = Fusion(QK_NORM_ROPE, match_unrotated, keep_whole=LAST_AXES_NORMS)
