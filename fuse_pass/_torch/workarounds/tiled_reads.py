"""Inductor tiles a kernel for its reads of our results too. Needed up to torch 2.16.

To Inductor, our kernels change their results in place, which gives those new names. It looks for a kernel's reads under
the new names and finds none, so a transposing copy is not tiled, and takes 16 times as long.
"""

import copy
from typing import Any

from fuse_kernels._torch.write_order import is_ours
from fuse_pass._torch import imports
from fuse_pass._torch.hooks import runs_our_pass

with imports.optional():
    from torch._inductor import tiling_utils
    from torch._inductor.virtualized import V


def count_reads_of_our_results() -> None:
    stock = tiling_utils.extract_normalized_read_writes

    def extract_normalized_read_writes(node: Any) -> Any:
        if runs_our_pass() and is_ours(V.graph):
            node = copy.copy(node)
            vars(node)["read_writes"] = node.read_writes.rename(V.graph.scheduler.mutation_real_name)
        return stock(node)

    tiling_utils.extract_normalized_read_writes = extract_normalized_read_writes
