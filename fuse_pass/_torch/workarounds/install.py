"""The workarounds that wrap a part of Inductor are installed once, before the first compilation with our pass."""

import functools
from typing import Any

from torch.fx import Graph

from fuse_kernels._torch.write_order import order_inductors_writes
from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass

from . import (
    buffer_layouts,
    buffer_lifetimes,
    cache_reads,
    cat_parts,
    fresh_outputs,
    late_copies,
    repeated_writes,
    static_launch,
    strided_offsets,
    tiled_reads,
)
from .backward import kept_copies, saved_tensors, subclass_writes

with imports.optional():
    from torch._inductor.fx_passes import post_grad


@functools.cache
def install() -> None:
    order_inductors_writes()
    static_launch.tell_workers_of_static_launch()
    buffer_lifetimes.free_large_buffers_at_once()
    buffer_layouts.follow_marks()
    cat_parts.keep_apart()
    kept_copies.follow_marks()
    saved_tensors.guard_against_writes()
    subclass_writes.check_what_is_watched()
    tiled_reads.count_reads_of_our_results()
    reinplace = post_grad.reinplace_inplaceable_ops

    def prepared(updater: Any, graph: Graph, *args: Any, **kwargs: Any) -> Any:
        """These steps use no hook, since a serving engine puts its own pass into the one that follows Inductor's."""
        if runs_our_pass():
            strided_offsets.state(graph)
            repeated_writes.order(graph)
        fresh_outputs.keep_apart(graph)
        cache_reads.restore(graph)
        late_copies.make_early(graph)
        return reinplace(updater, graph, *args, **kwargs)

    post_grad.reinplace_inplaceable_ops = prepared  # type: ignore[assignment]
