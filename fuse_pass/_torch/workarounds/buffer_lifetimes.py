"""Around our ops, a large buffer is freed when it dies, and not held for a later one. Needed up to torch 2.16.

Inductor holds a buffer wherever that stays below its estimate of the peak. The estimate counts a buffer that is
changed in place twice, so the real peak grows, by more or less as the launches happen to fall.
"""

from typing import Any

from fuse_kernels._torch.write_order import has_our_op
from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass

with imports.optional():
    from torch._inductor.codegen.wrapper import AllocateLine
    from torch._inductor.virtualized import V


def free_large_buffers_at_once() -> None:
    stock = AllocateLine.should_reuse_buffer

    def should_reuse_buffer(line: Any, freed: Any, size: int) -> bool:
        held = line.scheduler_node_index > freed.scheduler_node_index + 1
        large = held and size > max(line.wrapper.estimate_peak.overall_peak_memory // 64, 2**20)
        ours = large and runs_our_pass() and has_our_op(V.graph.module.graph)  # type: ignore[arg-type]
        return stock(line, freed, size) and not ours

    AllocateLine.should_reuse_buffer = should_reuse_buffer  # type: ignore[method-assign, assignment]
