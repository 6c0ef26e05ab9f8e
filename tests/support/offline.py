"""Inductor's CUDA code for a call, and its kernels built for a card, on a machine that has none.

`pretend_gpu` changes torch and Triton for good, so tests use it in a process of their own.
"""

import copy
import os
import re
import types
import warnings
from unittest import mock

import torch
import triton
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from fuse_kernels import hardware
from fuse_kernels.codegen.jit import remember
from fuse_kernels.plan import TRITON_OPTIONS

CARD = types.SimpleNamespace(
    name="pretended H100", major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=80 << 30,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    L2_cache_size=50 << 20, gcnArchName="", shared_memory_per_block_optin=227 << 10, shared_memory_per_block=48 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)  # fmt: skip


class Generated(BaseException):
    pass


def pretend_gpu():
    from torch._dynamo.device_interface import CudaInterface

    from fuse_pass.faults import FusePassWarning

    warnings.simplefilter("error", FusePassWarning)
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_properties = lambda *_: CARD
    torch.cuda.get_device_capability = lambda *_: (CARD.major, CARD.minor)
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = lambda _: -1, lambda _: -1
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: CARD)
    CudaInterface.is_available = CudaInterface.is_bf16_supported = staticmethod(lambda *_, **__: True)
    torch._C._select_conv_backend = lambda *_, **__: torch._C._ConvBackend.Cudnn
    torch._C._conv_determine_backend_memory_format = cudnn_memory_format
    torch.ops.aten.scaled_dot_product_attention.default.py_impl(torch._C.DispatchKey.AutogradCUDA)(attention_on_hopper)
    torch._inductor.config.force_disable_caches = True
    torch._inductor.config.shape_padding = torch._inductor.config.joint_graph_constant_folding = False  # they run ops
    torch._inductor.config.compile_threads = 1

    def stop_with_code(graph):
        raise Generated(graph.codegen()[0].value)

    GraphLowering.compile_to_module = stop_with_code


def attention_on_hopper(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """With no card to ask, torch would write every attention out. On an H100 it chooses so."""
    aten, gradients = torch.ops.aten, torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    cudnn = q.itemsize == 2 and q.shape[-1] <= 256
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, *(q.new_full((), fill) for fill in (0, -torch.inf)))
    if q.ndim != 4 or q.shape[-1] % 8 or q.itemsize > 4 or (q.shape[1] != k.shape[1] and not cudnn):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]
    if attn_mask is not None and not cudnn:
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    chosen = aten._scaled_dot_product_cudnn_attention if cudnn else aten._scaled_dot_product_efficient_attention
    return chosen(q, k, v, attn_mask, gradients, dropout_p, is_causal, scale=scale)[0]


def cudnn_memory_format(x, weight, *_):
    last = torch.channels_last_3d if weight.ndim == 5 else torch.channels_last
    suggested = map(torch._prims_common.suggest_memory_format, (x, weight))
    return last if last in suggested else torch.contiguous_format


def on_fake_gpu(value):
    """A deep copy with a fake CUDA tensor for each real one. Tracing those needs no `pretend_gpu`."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def on_gpu(tensor, _):
        with mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
            fake.__dict__.update({k: v for k, v in tensor.__dict__.items() if k.startswith("_dynamo")})
            return torch.nn.Parameter(fake, False) if isinstance(tensor, torch.nn.Parameter) else fake

    copiers = {torch.Tensor: on_gpu, torch.nn.Parameter: on_gpu, torch.device: lambda *_: torch.device("cuda", 0)}
    with mock.patch.dict("copy._deepcopy_dispatch", copiers):
        return copy.deepcopy(value)


def generated_code(fn, args=(), kwargs=None, **compile_kwargs):
    fn, args, kwargs = on_fake_gpu((fn, args, kwargs or {}))
    torch.compiler.reset()
    try:
        with torch.no_grad():
            torch.compile(fn, fullgraph=True, **compile_kwargs)(*args, **kwargs)
    except Generated as stopped:
        return stopped.args[0]
    raise AssertionError("no code was generated")


def launches(code):
    """The kernels and library calls of generated code, in order, without their numbers."""
    calls = re.findall(
        r"(\w+?)(?:_\d+)?\.run\(|(extern_kernels\.\w+|torch\.ops\.[\w.]+)\(", code[code.index("def call(") :]
    )
    return [kernel or library for kernel, library in calls]


def execute(code, **names):
    """The globals of generated code, with `names` added. Its kernels are inline or, in older releases, strings."""
    compiler = types.SimpleNamespace(triton=lambda name, source, **_: execute(source, **names)[name], wait=id)
    dropped = [f"{name} = " for name in ("async_compile", *names)] + [
        "from torch._C import _cuda",
        r".*\.set_driver_to",
    ]
    code = re.sub(rf"^({'|'.join(dropped)}).*", "", code, flags=re.M)
    namespace = {
        "__name__": "generated",
        "__file__": os.path.join(cache_dir(), "generated.py"),
        "async_compile": compiler,
        **names,
    }
    exec(compile(code, remember(code), "exec"), namespace)
    return namespace


def _fitting(kernel):
    """Triton finds that a kernel asks for too much shared memory only as it loads it on the card."""
    (card,) = (card for card in hardware.CARDS if card.capability == divmod(kernel.metadata.target.arch, 10))
    assert kernel.metadata.shared <= card.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"
    assert not re.search(r"\.[su]16x2", kernel.asm["ptx"]), f"ptxas may miscompile the packed integers of {kernel.name}"
    return kernel


def build(code, capability=90):
    """Compile our kernels from the very source and signature that Inductor would use: {name: kernel}."""
    built = {}
    for name, tuner in execute(code).items():
        if name.startswith("fuse_pass"):
            meta, config = tuner.triton_meta, tuner.configs[0]
            constants = meta["constants"] | config.kwargs
            ast = triton.compiler.ASTSource(tuner.fn, meta["signature"], constants, meta["configs"][0])
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
            options |= {
                "enable_fp_fusion": meta["enable_fp_fusion"],
                "debug": True,
                "sanitize_overflow": False,
            }  # which keeps the assertions
            built[name] = _fitting(triton.compile(ast, GPUTarget("cuda", capability, 32), options))
    return built


def build_direct(op, capability=90):
    """Compile the kernels that an op launches when it is called from eager code."""

    def built(launch):
        args = (*launch.args[:-1], True) if launch.early and capability >= 90 else launch.args
        options = {"num_warps": launch.warps, **TRITON_OPTIONS}
        own, target = launch.kernel.warmup(*args, grid=(1,), **options), GPUTarget("cuda", capability, 32)
        return _fitting(own if target == own.metadata.target else triton.compile(own.src, target, options))

    return list(map(built, op.plan(CARD.multi_processor_count).launches))
