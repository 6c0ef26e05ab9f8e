"""Inductor's generated CUDA code, run on the CPU: its kernels and ours in Triton's interpreter.

This covers what the ops' references cannot: the lowering, the entry kernels, and Inductor's reuse of buffers.
"""

import linecache
import re
import types

import torch
import triton
import triton.language as tl

from .offline import cudnn_memory_format

BLOCKS = {"XBLOCK": 4096, "YBLOCK": 64, "ZBLOCK": 16, "R0_BLOCK": 64}
LIBDEVICE = types.SimpleNamespace(
    **{name: lambda x, name=name: getattr(tl, name)(x) for name in ("sqrt", "rsqrt", "exp", "abs", "floor", "erf")}
)


def _execute(source, namespace):
    filename = f"<generated {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    return namespace


class _Kernel:
    def __init__(self, name, source, **_):
        source = re.sub(r"^@triton_heuristics\.\w+\(\n.*?^\)\n", "", source, flags=re.M | re.S)
        source = source.replace("triton_helpers.set_driver_to_gpu()", "")
        source = re.sub(r"INTERPRETED(: .*)? = .*", "INTERPRETED = tl.constexpr(True)", source)
        self.kernel = _execute(source, {})[name]
        self.kernel.fn.__globals__.update(libdevice=LIBDEVICE, tl_math=LIBDEVICE)
        self.ours = name.startswith("fuse_pass")

    def run(self, *args, stream):
        if self.ours:
            return self.kernel[args[-3:]](*args[:-3])
        given = dict(zip(self.kernel.arg_names, args, strict=False))
        blocks = {name: size for name, size in BLOCKS.items() if name in self.kernel.arg_names}
        blocks["XBLOCK"] //= 64 if len(given.keys() & {"ynumel", "r0_numel"}) else 1
        for axis in {"x", "y", "z"} & {
            name[0].lower() for name in blocks
        }:  # Inductor drops masks that its own sizes need not
            while given[f"{axis}numel"] % blocks[f"{axis.upper()}BLOCK"] and f"{axis}mask = tl.full" in self.source():
                blocks[f"{axis.upper()}BLOCK"] //= 2
        grid = [triton.cdiv(given.get(f"{a}numel", 1), blocks.get(f"{a.upper()}BLOCK", 1)) for a in "xyz"]
        return self.kernel[tuple(grid)](*args, **blocks)

    def source(self):
        return "".join(linecache.getlines(self.kernel.fn.__code__.co_filename))


def _poisoned(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype).fill_(torch.nan if dtype.is_floating_point else 0)


def _convolution(x, weight, **options):
    """In fp32 for speed, and with the layout that cuDNN would give."""
    bias = options.pop("bias")
    result = torch.convolution(x.float(), weight.float(), bias if bias is None else bias.float(), **options)
    return result.to(x.dtype).clone(memory_format=cudnn_memory_format(x, weight))


def _load(code):
    """The `call` function of generated code, for CPU tensors."""
    code = re.sub(r"^(from torch._C import _cuda.*|async_compile = .*|empty_strided_cuda = .*)$", "", code, flags=re.M)
    code = re.sub(r"torch\.cuda\.(_DeviceGuard|set_device)\(0\)|get_raw_stream\(0\)", "torch.no_grad()", code)
    code = code.replace("extern_kernels.convolution(", "convolution(")
    compiler = types.SimpleNamespace(triton=_Kernel, wait=lambda _: None)
    names = {"async_compile": compiler, "empty_strided_cuda": _poisoned, "convolution": _convolution}
    return _execute(code, {"__name__": "generated", **names})["call"]


def backend_running(code):
    """A `torch.compile` backend for the function that `code` was generated from."""
    call = _load(code)
    return lambda *_, **__: lambda *args: call(list(args))
