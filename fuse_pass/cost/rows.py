"""This module estimates what a site of the row op saves and costs. It goes by the nodes, whichever family has them."""

import math
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fuse_kernels.codegen.tiling import WIDEST_RESIDENT, resident, row_width, stored_lanes
from fuse_kernels.ir.nodes import LoopNest, lanes_of, walk
from fuse_kernels.ops.rowwise import Rows
from fuse_kernels.sizes import hint, same
from fuse_pass.passes.channels_last import Layout
from fuse_patterns.fx.nodes import dependents, fake, is_fusible, is_tensor, is_view, memory_of, numel, source, users
from fuse_patterns.matchers.rope import rotation_at
from fuse_patterns.matchers.written_norms import row_norm
from fuse_patterns.region.index_maps import SCATTERS
from fuse_patterns.region.loop_nests import elements, stride
from fuse_patterns.region.region import Region

from .barriers import Kernel, destinations
from .model import BARRIER, LAUNCH, LAUNCH_BOUND, Cost, Estimate, Slowness, element_bytes, too_slow

MOST_SINGLE_STORES = 16
INDUCTORS_WIDEST = 1024  # Inductor keeps a row of up to this many elements in registers.


def estimate(region: Region, op: Rows, layout: Layout) -> Estimate:
    count, itemsize = _largest_result(region)
    floor, rotations = 2 * count * itemsize, list(filter(rotation_at, region.nodes))

    def is_cheap(end: Node) -> bool:
        stored = (store.value for nest in region.nests for store in nest.stores if store.tensor is end)
        return sum(elements(part) for part in walk(stored) if part.op == "load") < BARRIER * numel(end)

    drawback = next(filter(None, map(_drawback, region.nests)), None)
    drawback = drawback or too_slow(_slownesses_of_rotation(region) if rotations else (), floor)
    if floor > LAUNCH and all(_is_narrow(nest, bool(rotations)) for nest in region.nests):
        drawback = "its rows are so narrow that Inductor's kernel is as fast"
    if not region.along_memory or any(map(_interleaves_rows, region.nests)):
        drawback = "its rows do not lie along memory"
    if any(fake(end).ndim > 3 and _needs_a_transpose(end, layout) for end in region.ends):
        drawback = "its result would have to be transposed for a channels-last convolution"
    only_pointwise = not (rotations or any(nest.reductions for nest in region.nests))
    if only_pointwise and region.writes and all(is_fusible(_first_state(base)) for base in region.bases):
        drawback = "Inductor updates these parts in the kernel that computes the whole tensor"
    transposed = [node for node in region.inputs if node in region.orders]
    # The library would read a matrix from memory too, so nothing is split off in front of one.
    matrices = {load.args[0] for nest in region.nests for load in nest.matrices}
    # Nor is anything behind a result whose readers wait for its maximum.
    kernel = Kernel(
        region.nodes,
        [node for node in region.inputs if node not in matrices],
        [end for end in region.ends if all(end is not maximum.end for maximum in region.maxima)],
        region.results,
        count,
        itemsize,
        region.preparing,
        transposed,
        is_cheap,
    )
    passes, launches = _saving(region, rotations)
    saving = Cost(passes * count * itemsize, launches=launches)
    return Estimate(floor, saving, *kernel.barriers(), drawback, op.no_kernel(region.device))


def should_share_a_launch(first: Region, second: Region) -> bool:
    """Nothing heavier than a copy may have to wait for the launch, and no large result be held before it is needed."""
    if not first.nodes.isdisjoint([*second.nodes, *second.needs]):
        return False
    both = first.joined(second)
    if len({fake(result).device for result in both.results}) > 1 or not both.is_one_step():
        return False
    moved = dependents(both.results, max(both.results), gone=both.nodes) or ()
    needed_together = not (first.ends and second.ends) or destinations(first.ends) & destinations(second.ends)
    small = 2 * math.prod(_largest_result(both)) <= LAUNCH_BOUND
    return all(is_view(node) or is_fusible(node) for node in moved) and bool(needed_together or small)


def _first_state(node: Node) -> Node:
    """Return the tensor before any part of it was assigned."""
    node = memory_of(node)
    return _first_state(source(node)) if node.target in SCATTERS else node


def _needs_a_transpose(node: Node, layout: Layout) -> bool:
    """Return whether it reaches a channels-last convolution with other strides. Views may move the channels first."""
    if fake(node).ndim > 3 and same(fake(node).stride(1), 1):
        return False
    views = [user for user in users(node) if is_view(user) and is_tensor(user)]
    others = [user for user in users(node) if user not in views]
    passing = [user for user in others if is_fusible(user) or is_view(user)]
    reaches = not layout.all.isdisjoint(others) or any(map(layout.feeds_convolution, passing))
    return reaches or any(_needs_a_transpose(view, layout) for view in views)


def _largest_result(region: Region) -> tuple[int, int]:
    """Return its number of elements, and the bytes that each counts as."""
    sizes = [(numel(end), end) for end in region.ends]
    sizes += [(math.prod(map(hint, write.shape)), write.node) for write in region.writes]
    return max((count, element_bytes(fake(node).itemsize)) for count, node in sizes)


def _saving(region: Region, rotations: Sequence[Node]) -> tuple[int, int]:
    """Return the passes and launches that Inductor takes beyond ours, rounded down from the benchmark."""
    if not rotations:  # For a scale, Inductor reads a wide row twice. For a whole tensor's, it takes one more launch.
        is_wide = any(row_width(nest) > INDUCTORS_WIDEST for nest in region.nests)
        return int(is_wide and any(each.has_a_scale_for_each_row for each in region.quantisers)), len(region.maxima)
    if region.mixes_lanes:  # A product's operand and its result go through memory, and so do those of butterflies.
        return 4, 2
    if region.quantisers:
        return 2, 2
    if any(fake(node).is_complex() for node in rotations):
        return 6, 2
    return (1, 1) if any(map(row_norm, region.nodes)) else (0, 0)


def _slownesses_of_rotation(region: Region) -> Iterator[Slowness]:
    for nest in region.nests:
        runs = [hint(lane.extent) for lane in stored_lanes(nest)]
        if any(run % 2 and run < 8 for run in runs) and max(runs) > 8:
            yield Slowness(2.5, "it turns a few channels of a head, which are not whole vectors")


def _interleaves_rows(nest: LoopNest) -> bool:
    """Return whether neighbours in the memory of its largest input belong to different rows of a reduction."""
    main = max(filter(lanes_of, nest.loads), key=elements, default=None) if nest.reductions else None
    spread = main is not None and all(stride(main, lane) > 1 for lane in lanes_of(main))
    return spread and any(stride(main, row) == 1 and hint(row.extent) > 1 for row in nest.rows)  # type: ignore[arg-type]


def _is_narrow(nest: LoopNest, rotates: bool) -> bool:
    """Several heads share a rotation's tables, and so count as one row."""
    return bool(nest.reductions) and row_width(nest) < 32 and not (rotates and len(nest.rows) > 1)


def _drawback(nest: LoopNest) -> str | None:
    if nest.reductions and not resident(nest):
        return f"its rows are over {WIDEST_RESIDENT} wide, or of a symbolic width, so they would be read twice"
    if sum(not lanes_of(store.place) for store in nest.stores) > MOST_SINGLE_STORES:
        return "it would load and store a row value by value"
    head = nest.rows[-1]
    if not nest.across_heads and any(head not in total.free and hint(head.extent) > 8 for total in nest.reductions):
        return "its statistics would be computed again for each part of a row"
    return None
