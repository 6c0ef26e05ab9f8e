"""Inductor's generated CUDA code, run on the CPU: its kernels and ours in Triton's interpreter.

This covers what the ops' references cannot: the lowering, the entry kernels, Inductor's reuse of buffers, and races.
"""

import inspect
import re
import types

import torch
import triton
import triton.language as tl

from . import races
from .offline import cudnn_memory_format, execute

BLOCKS = {"XBLOCK": 4096, "YBLOCK": 64, "ZBLOCK": 16, "R0_BLOCK": 64}
MATH = types.SimpleNamespace(
    **{name: lambda x, name=name: getattr(tl, name)(x) for name in ("sqrt", "rsqrt", "exp", "abs", "floor", "erf")},
    tanh=lambda x: 2 * tl.sigmoid(2 * x) - 1,
)
EDITS = {
    r"^@triton_heuristics\.\w+\(\n.*?^\)$": "@Launcher",
    r"^(INTERPRETED\w*) = [^\n]*": r"\1 = tl.constexpr(True)",
    r"tl\.extra\.cuda\.gdc_\w+\(\)": "pass",
    r"\b(libdevice|tl_math)\.": "MATH.",
    r"torch\.cuda\.(_DeviceGuard|set_device)\(0\)|get_raw_stream\(0\)": "torch.no_grad()",
    r"extern_kernels\.convolution": "convolution",
    r"torch\.ops\.aten\._addmm_activation\.default(?=\()": "with_gelu",
    r"device\(type='cuda', index=0\)|'cuda:0'": "'cpu'",
}


class Launcher:
    def __init__(self, kernel):
        self.kernel = kernel

    def run(self, *args, stream):
        with races.watching(self.kernel.fn.__name__, reduces="r0_numel" in self.kernel.arg_names):
            self._launch(*args)

    def _launch(self, *args):
        if self.kernel.fn.__name__.startswith("fuse_pass"):
            return self.kernel[args[-3:]](*args[:-3])
        if self.kernel.fn.__name__.startswith("triton_for"):  # One program serves each of a few small tensors.
            return self.kernel[(len(args),)](*args)
        names = [re.sub("^([zZ])0_", r"\1", name) for name in self.kernel.arg_names]  # Newer releases number that axis.
        given = dict(zip(names, args, strict=False))
        blocks = {name: BLOCKS[name] for name in names[len(args) :]}
        blocks["XBLOCK"] //= 64 if given.keys() & {"ynumel", "r0_numel"} else 1
        for axis in re.findall(r"([xyz])(?:0_)?mask = tl.full", inspect.getsource(self.kernel.fn)):
            while given[f"{axis}numel"] % blocks[f"{axis.upper()}BLOCK"]:  # With no mask, a block must divide it.
                blocks[f"{axis.upper()}BLOCK"] //= 2
        grid = [triton.cdiv(given.get(f"{axis}numel", 1), blocks.get(f"{axis.upper()}BLOCK", 1)) for axis in "xyz"]
        return self.kernel[tuple(grid)](*args, *blocks.values())


def poisoned(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype).fill_(torch.nan if dtype.is_floating_point else 0)


def convolution(x, weight, bias, **options):
    """In fp32 for speed, and with the layout that cuDNN would give."""
    result = torch.convolution(x.float(), weight.float(), bias if bias is None else bias.float(), **options)
    return result.to(x.dtype).clone(memory_format=cudnn_memory_format(x, weight))


def with_gelu(bias, x, weight, use_gelu):
    """As on a GPU. The CPU's operator has the GELU with erf."""
    wide = torch.addmm(bias.float(), x.float(), weight.float())
    return torch.nn.functional.gelu(wide, approximate="tanh").to(x.dtype)


def backend_running(code):
    """A `torch.compile` backend for the function that `code` was generated from."""
    for pattern, replacement in EDITS.items():
        code = re.sub(pattern, replacement, code, flags=re.M | re.S)
    libraries = {"convolution": convolution, "with_gelu": with_gelu}
    call = execute(code, Launcher=Launcher, MATH=MATH, empty_strided_cuda=poisoned, **libraries)["call"]
    return lambda *_, **__: lambda *args: call(list(args))
