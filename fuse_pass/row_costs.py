"""What a site of the row op saves and costs."""

import math
from collections.abc import Iterable, Iterator

from torch.fx import Node

from fuse_kernels.rows.op import Rows
from fuse_kernels.rows.tiling import WIDEST_RESIDENT, resident, row_width, stored_lanes
from fuse_kernels.rows.values import Job, Value, walk
from fuse_kernels.sizes import hint
from fuse_patterns.jobs import elements
from fuse_patterns.nodes import (
    ancestors,
    aten,
    dependents,
    is_fusible,
    is_generated,
    is_tensor,
    is_view,
    memory_of,
    numel,
    readers,
    value,
)
from fuse_patterns.origins import is_move
from fuse_patterns.row_sites import COMPLEX_ROTATION, NORM, QUANTISER, ROTATION, RowSite
from fuse_patterns.sums import has_bias

from .layout import Layout
from .policy import BARRIER, LAUNCH, LAUNCH_BOUND, Costs, Slowness, too_slow


def costs(site: RowSite, op: Rows, layout: Layout) -> Costs:
    size = _size(site)
    inputs = {memory_of(node) for node in site.inputs}
    split_off = [n for n in inputs if (is_generated(n) or has_bias(n)) and site.nodes.issuperset(_consumers(n, site))]
    feeding = [end for end in site.ends if all(map(is_generated, set(readers(end)) - site.nodes))]
    read_again = [end for end in site.ends if end not in feeding and _is_read_at_once(site, end)]

    def passes(nodes: Iterable[Node]) -> float:
        return sum(numel(node) for node in nodes if 2 * numel(node) > size) / max(size, 1)

    if len(feeding) < len(site.results):  # a kernel runs anyway; a later one would compute these again from inputs
        feeding = [end for end in feeding if _reads(site, end) < BARRIER * numel(end) or not _read_later(site, end)]

    saving, launches = _saving(site)
    drawback = next(filter(None, map(_drawback, site.jobs)), None) or too_slow(_slownesses(site), size)
    if size > LAUNCH and all(_is_narrow(job, ROTATION in site.steps) for job in site.jobs):
        drawback = "its rows are so narrow that Inductor's kernel is as fast"
    if not site.along_memory:
        drawback = "its rows do not lie along memory"
    if any(value(end).ndim > 3 and layout.feeds_convolution(end) and value(end).stride(1) != 1 for end in site.ends):
        drawback = "its result would have to be transposed for a channels-last convolution"
    added = bool(split_off) + len(feeding) + bool(read_again) - launches
    before, after = passes(split_off), passes(feeding) + passes(read_again) / BARRIER
    return Costs(" + ".join(site.steps), op.no_kernel(site.device), size, saving, before, after, added, drawback)


def should_share_a_launch(first: RowSite, second: RowSite) -> bool:
    """Nothing heavier than a copy may have to wait for it, and no large result be held before it is needed."""
    if second.lost or not first.nodes.isdisjoint([*second.nodes, *second.needs]):
        return False
    both = first.joined(second)
    if len({value(result).device for result in both.results}) > 1 or not both.is_one_step():
        return False
    moved = dependents(both.results, max(both.results), gone=both.nodes) or ()
    needed_together = not (first.ends and second.ends) or _destinations(first.ends) & _destinations(second.ends)
    return all(is_view(node) or is_fusible(node) for node in moved) and bool(
        needed_together or _size(both) <= LAUNCH_BOUND
    )


def _destinations(nodes: Iterable[Node], depth: int = 4) -> set[Node]:
    """Their readers, and those that the values reach through a few copies."""
    found = {reader for node in nodes for reader in readers(node)}
    return found | _destinations(filter(is_fusible, found), depth - 1) if depth else found


def _size(site: RowSite) -> int:
    return max([*map(numel, site.ends), *(math.prod(map(hint, write.shape)) for write in site.writes)])


def _parts(site: RowSite, end: Node) -> Iterator[Value]:
    for job in site.jobs:
        yield from walk(store.value for store in job.stores if store.tensor is end)


def _reads(site: RowSite, end: Node) -> int:
    return sum(elements(part) for part in _parts(site, end) if part.op == "load")


def _read_later(site: RowSite, end: Node) -> bool:
    """Whether a reader waits for a library call that follows the site, and so cannot share the site's kernel."""
    return _wait_for_a_library(site, filter(is_generated, _destinations([end]) - site.nodes))


def _is_read_at_once(site: RowSite, end: Node) -> bool:
    """Whether Inductor would go on from these values in the kernel that stores them, as to a norm that we leave."""
    following = (node for node in set(readers(end)) - site.nodes if is_generated(node) and not is_move(node))
    return any(node.target is not aten.copy_.default and not _wait_for_a_library(site, [node]) for node in following)


def _wait_for_a_library(site: RowSite, nodes: Iterable[Node]) -> bool:
    first = min(site.results)
    awaited = ancestors(nodes, lambda given: given > first and is_tensor(given))
    return not all(is_generated(given) or is_view(given) or given in site.nodes for given in awaited)


def _consumers(node: Node, site: RowSite) -> Iterable[Node]:
    """Its readers, or for one that only prepares an operand of the site, that one's."""
    for reader in readers(node):
        yield from _consumers(reader, site) if reader in site.preparing else [reader]


def _saving(site: RowSite) -> tuple[float, int]:
    """Passes and launches that Inductor takes beyond ours, rounded down from the benchmark."""
    if QUANTISER in site.steps:
        return 2, 2
    if COMPLEX_ROTATION in site.steps:
        return 6, 2
    return (1, 1) if ROTATION in site.steps and NORM in site.steps else (0, 0)


def _is_narrow(job: Job, rotates: bool) -> bool:
    """Several heads share a rotation's tables, and so count as one row."""
    return bool(job.reductions) and row_width(job) < 32 and not (rotates and len(job.rows) > 1)


def _slownesses(site: RowSite) -> Iterator[Slowness]:
    for job in site.jobs if ROTATION in site.steps else ():
        runs = [hint(lane.extent) for lane in stored_lanes(job)]
        if any(run % 2 and run < 8 for run in runs) and max(runs) > 8:
            yield Slowness(2.5, "it turns a few channels of a head, which are not whole vectors")


def _drawback(job: Job) -> str | None:
    if job.reductions and not resident(job):
        return f"its rows are over {WIDEST_RESIDENT} wide, or of a symbolic width, so they would be read twice"
    head = job.rows[-1]
    if not job.across_heads and any(head not in total.free and hint(head.extent) > 8 for total in job.reductions):
        return "its statistics would be computed again for each part of a row"
    return None
