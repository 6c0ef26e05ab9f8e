"""The family qk_norm_rope: a rotation with the norms around it, or a norm that attention reads with no rotation.

On keys with no head axis, the same chain is the family indexer_k, which may go on to a quantiser.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from fuse_kernels.rows.values import FP8, lanes_of
from fuse_kernels.sizes import hint, same, same_shape

from .expressions import X
from .following import can_follow
from .indices import Lost
from .nodes import aten, is_generated, is_tensor, numel, readers, value
from .norms import Norm
from .origins import is_move
from .regions import branches_after, cone, ends_after, is_free, origins
from .rotations import Rotation, rotation_at
from .row_sites import COMPLEX_ROTATION, INDEXER_K, NORM, QK_NORM_ROPE, QUANTISER, ROTATION, RowSite, best_of, traced
from .stores import write_at
from .written_norms import row_norm

NEARBY = 64  # nodes between the last step on k and that on v
LARGEST_COPY = 2**21  # elements; to hold a larger v twice costs more memory than a launch is worth
COPIES = (aten.cat.default, aten.clone.default)


def site_at(node: Node, claimed: Collection[Node]) -> RowSite | None:
    """The site of the rotation whose sum `node` is."""
    rotation = rotation_at(node)
    if rotation is None:
        return None
    assignable = origins(rotation.input) | rotation.way
    enough = min(2 * numel(node), numel(rotation.input))  # or else it is only a weighted sum of two slices
    whole = value(node).is_complex() or numel(node) >= enough
    ends = [end for end in ends_after(node, assignable, claimed) if whole or numel(end) >= enough]
    return _widest(node, ends, [node, rotation.input], rotation, claimed) if ends else None


def unrotated_site_at(node: Node, claimed: Collection[Node]) -> RowSite | None:
    """The site of the norm whose statistics `node` computes, if attention reads its result."""
    norm = row_norm(node)
    ends = ends_after(norm.result, (), claimed) if norm else []
    if norm is None or not ends or not _reaches_attention(ends[-1]):
        return None
    return _widest(node, ends, [norm.result, norm.input], None, claimed)


def _reaches_attention(end: Node) -> bool:
    """An attention op, a batched product with a head axis, or a cache."""
    names = [str(reader.target) for reader in readers(end)]
    with_heads = value(end).ndim == 4 and any(reader.target is aten.bmm.default for reader in readers(end))
    cached = value(end).ndim == 4 and any(map(write_at, readers(end)))
    return with_heads or cached or any("attention" in name for name in names)


def _widest(
    core: Node, ends: Sequence[Node], cores: Sequence[Node], rotation: Rotation | None, claimed: Collection[Node]
) -> RowSite:
    """The site up to the farthest end that can be traced; failing that, one that starts at the rotation's input."""
    nodes = cone(ends[:1], stop=claimed)
    choices = [*_quantised(ends[-1], claimed), *([end] for end in reversed(ends))]
    site = best_of((partial(traced, choice, cores, claimed) for choice in choices), nodes)
    if site.lost and rotation:
        site = best_of((partial(traced, [end], cores, {*claimed, rotation.input}) for end in reversed(ends)), nodes)
    return _described(_with_values(site, claimed), core, rotation)


def _quantised(end: Node, claimed: Collection[Node]) -> Iterator[list[Node]]:
    """If fp8 values are made of `end`: those, their scale, and whatever else is needed of the way there."""
    results = branches_after({end}, claimed, can_follow)
    if any(value(result).dtype == FP8 for result in results):
        yield results


def _with_values(site: RowSite, claimed: Collection[Node]) -> RowSite:
    """Beside k, v is joined, repeated or cached as it is. That would take a launch of its own."""
    attention = {reader for end in site.ends for reader in readers(end)}
    for node in _around(max(site.results)) if site.results else ():
        if node in site.nodes or node in claimed:
            continue
        write = write_at(node)
        try:
            if write and any(same_shape(write.shape[:-1], own.shape[:-1]) for own in site.writes):
                copy = traced([], [], claimed, [write])
            elif _is_small_copy(node) and not attention.isdisjoint(readers(node)):
                copy = traced([node], [], claimed)
            else:
                continue
        except Lost:
            continue
        only_moves = all(is_move(part) or part in copy.results for part in copy.nodes)
        in_memory = not any(
            is_generated(given) and 4 * numel(given) > numel(write.written if write else node) for given in copy.inputs
        )
        if only_moves and in_memory and copy.along_memory and site.joined(copy).is_one_step():
            return site.joined(copy)
    return site


def _is_small_copy(node: Node) -> bool:
    return node.target in COPIES and can_follow(node) and not is_free(node) and numel(node) <= LARGEST_COPY


def _around(node: Node) -> Iterator[Node]:
    before = after = node
    for _ in range(NEARBY):
        before, after = before.prev, after.next
        yield from (after, before)


def _described(site: RowSite, core: Node, rotation: Rotation | None) -> RowSite:
    norms = {node: norm for node in sorted(site.nodes) if (norm := row_norm(node))}
    inner = {node for norm in norms.values() for node in norm.nodes}
    joins = [node for node in site.nodes if node.target is aten.cat.default and not _joins_lanes(node)]
    steps = {
        "add": any(node.target is aten.add.Tensor and node < min(inner) for node in site.nodes) if inner else False,
        NORM: bool(norms),
        **dict.fromkeys(site.activations, True),
        COMPLEX_ROTATION if rotation and value(core).is_complex() else ROTATION: rotation is not None,
        "cat": bool(joins),
        QUANTISER: any(is_tensor(node) and value(node).dtype == FP8 for node in site.nodes),
        "cache write": bool(site.writes),
    }
    goes_on = steps[QUANTISER] or steps["cache write"]
    is_indexer = rotation and any(
        (goes_on or norm.centre != X) and _has_no_heads(norm, rotation, site) for norm in norms.values()
    )
    anchors = tuple((INDEXER_K if is_indexer else QK_NORM_ROPE, node) for node in norms or [core])
    return replace(site, anchors=anchors, steps=tuple(name for name, done in steps.items() if done))


def _has_no_heads(norm: Norm, rotation: Rotation, site: RowSite) -> bool:
    """Whether the axis before the lanes numbers tokens: then the tables, and not only the keys, vary along it."""
    shape, turned = value(norm.input).shape, value(rotation.sum).shape
    rows = turned[: -2 if same(turned[-1], 2) else -1]
    if len(shape) > 3 or not site.jobs or hint(math.prod(rows)) > hint(math.prod(shape[:-1])):
        return False
    job = site.jobs[0]
    by_row = [load for load in job.loads if lanes_of(load) and not load.free.isdisjoint(job.rows)]
    along = all(job.rows[-1] in load.free for load in by_row) and len({load.args[0] for load in by_row}) > 1
    return len(shape) < 3 or same(shape[1], 1) or along


def _joins_lanes(cat: Node) -> bool:
    return not same_shape(value(cat).shape[-1:], value(cat.args[0][0]).shape[-1:])  # type: ignore[index]
