"""One of two processes that share a model: python -m tests.support.parallel RANK FOLDER."""

import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuse_pass

from .blocks import Block, inputs

PLAN = {"q": ColwiseParallel(), "k": ColwiseParallel(), "v": ColwiseParallel(), "out": RowwiseParallel()}


@torch.no_grad()
def run(mesh, sharding):
    torch.manual_seed(0)
    block, args = Block(), inputs()
    want = block(*args)
    if sharding == "tensor":
        parallelize_module(block, mesh, PLAN)
    block.compile(backend=fuse_pass.FusedBackend(force=True))
    if sharding == "fsdp":
        fully_shard(block, mesh=mesh)
    with fuse_pass.record() as report:
        torch.testing.assert_close(block(*args), want, rtol=1e-4, atol=1e-4)
    return report.fused


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/meeting", rank=int(sys.argv[1]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    print(json.dumps({sharding: run(mesh, sharding) for sharding in ("tensor", "fsdp")}))
    dist.destroy_process_group()
