"""How far a model's results lie from those of the same weights and inputs in fp32: in eager, and under fuse_pass.

    python -m benchmarks.accuracy NAME ...

Ours may be 1.1 times as far as eager's. The distance is the relative L2 norm of the difference.
"""

import argparse
import copy
from typing import Any
from unittest import mock

import torch

import fuse_pass
from benchmarks.models import MODELS, Workload
from fuse_pass.tools.timing import distance, outputs


def built(name: str) -> Workload:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return MODELS[name](True)


def in_fp32(work: Workload) -> Any:
    """Call it with every tensor widened, those inside a cache object included."""
    torch.nn.Module.float(work.module or work.fn)
    widened = {torch.Tensor: lambda x, _: x.float() if x.is_floating_point() else x.clone()}
    with mock.patch.dict("copy._deepcopy_dispatch", widened):
        args, kwargs = copy.deepcopy((work.args, work.kwargs))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return work.fn(*args, **kwargs)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=list(MODELS))
    for name in parser.parse_args().names:
        ideal, errors = outputs(in_fp32(built(name))), []
        for compiled in (False, True):
            work = built(name)
            fn = torch.compile(work.fn, backend=fuse_pass.fused_backend) if compiled else work.fn
            errors.append(distance(outputs(fn(*work.args, **work.kwargs)), ideal)["error"])
        print(f"{name}: eager {errors[0]:.4f}, ours {errors[1]:.4f}, {errors[1] / errors[0]:.2f} x", flush=True)


if __name__ == "__main__":
    main()
