"""The peak memory of generated CUDA code, found by running its allocations alone."""

import re
import types
import weakref

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .offline import cudnn_memory_format, execute


class _Counting(TorchDispatchMode):
    """Counts the storages that operators return, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        for storage in (x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x) and x.is_cuda):
            if not any(storage is other for other in given):
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return results


def peak_bytes(code):
    """Beyond the inputs, and without the libraries' workspaces. The sizes must be fixed."""
    code = re.sub(r"(?s)async_compile\.(triton|cpp_pybinding)\(.*?'''.*?'''.*?\)\n", "idle\n", code)
    code = re.sub(r"\b\w+\.run\(", "idle.run(", code).replace("extern_kernels.bmm_dtype(", "idle.run(")
    code = re.sub(r"torch\.cuda\.(_DeviceGuard|set_device)\(0\)|get_raw_stream\(0\)", "torch.no_grad()", code)
    code = re.sub(r"(?m)^( +)(assert_\w+\(|\w+ = copy_if_misaligned\(|cpp_fused).*", r"\1pass", code)

    def empty(shape, strides, dtype, device="cuda:0"):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def convolution(x, weight, bias, **options):
        shape = torch.convolution(*(t.detach().to("meta") for t in (x, weight)), None, **options).shape
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=cudnn_memory_format(x, weight))

    names = {
        "idle": types.SimpleNamespace(run=lambda *_, **__: None),
        "empty_strided_cuda": empty,
        "empty_strided_cpu": lambda *args: empty(*args, device="cpu"),
        "reinterpret_tensor": lambda x, shape, strides, offset: x.as_strided(
            shape, strides, x.storage_offset() + offset
        ),
        "convolution": convolution,
    }
    call = execute(code.replace("extern_kernels.convolution", "convolution"), **names)["call"]
    inputs = re.findall(r"= rand_strided\((\(.*?\)), (\(.*?\)), device='(.*?)', dtype=(.*?)\)", code)
    with FakeTensorMode(allow_non_fake_inputs=True):
        args = [empty(eval(shape), eval(strides), eval(dtype), device) for shape, strides, device, dtype in inputs]
        with _Counting() as counting:
            call(list(args))
    return counting.peak
