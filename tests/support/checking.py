"""Compiled against eager: values, dtypes, strides, aliasing, mutation and gradients."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Family = Literal[
    "attention",
    "convolution",
    "norm_act",
    "gated_residual",
    "qk_norm_rope",
    "indexer_k",
    "matvec",
    "rms_norm",
    "swiglu",
]
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
TOLERANCE = {BF16: 3e-2, F16: 4e-3, F32: 1e-4, F64: 1e-10}
KEY_BYTES, PAGE_BYTES = 64 * 128, 64 * 132


@dataclass
class Trap:
    """`fn` is compiled once, then called with each tuple of `calls` in turn."""

    fn: Callable[..., Any]
    calls: list[tuple[Any, ...]]
    fuses: Family | None = None  # None: a near miss, to fuse or not as long as the values are right
    compile_kwargs: dict[str, Any] = field(default_factory=dict)
    grad: bool = False  # also compare the gradients of the arguments that require them
    gpu_only: bool = False
    one_graph: bool = False  # no call after the first may recompile
    tolerance: float | None = None  # by default, that of the coarsest dtype going in or out
    identical: float = 0.0  # the share of each 16-bit tensor that must have eager's bits
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def check(trap: Trap, backend: str | Callable[..., Any], options: dict[str, Any] | None = None) -> None:
    """Raise AssertionError at the first difference between eager and compiled."""
    torch.compiler.reset()
    compiled = torch.compile(trap.fn, backend=backend, options=options, **{"fullgraph": True, **trap.compile_kwargs})
    for turn, args in enumerate(trap.calls):
        want = observe(trap, trap.fn, args)
        with torch.compiler.set_stance("fail_on_recompile" if turn and trap.one_graph else "default"):
            got = observe(trap, compiled, args)
        require(got.keys() == want.keys(), f"call {turn}: {sorted(got.keys() ^ want.keys())} missing or extra")
        require(aliases(got) == aliases(want), f"call {turn}: aliases {aliases(got)}, eager {aliases(want)}")
        tolerance = trap.tolerance or max(TOLERANCE.get(t.dtype, 0.0) for t in want.values())
        for name in want:
            compare(f"call {turn}, {name}", got[name], want[name], tolerance)
            if trap.identical and want[name].dtype in (BF16, F16):
                differing = (got[name].nan_to_num() != want[name].nan_to_num()).sum().item()
                require(
                    differing <= math.ceil((1 - trap.identical) * want[name].numel()), f"{name}: {differing} differ"
                )


def observe(trap: Trap, fn: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Tensor]:
    """Call `fn` on a copy of `args`; return the outputs, the arguments' whole storages and the gradients."""
    args = copy.deepcopy(args)  # keeps strides, offsets and shared storage
    with torch.set_grad_enabled(trap.grad), trap.context():
        outputs = [leaf for leaf in tree_leaves(fn(*args)) if leaf is not None]
    inputs = {i: t for i, t in enumerate(args) if isinstance(t, Tensor)}
    seen = {f"output {i}": t for i, t in enumerate(outputs)}
    seen |= {f"argument {i}": t.new_empty(0).set_(t.untyped_storage()) for i, t in inputs.items()}
    if trap.grad:
        noise = torch.Generator().manual_seed(0)
        sum((t * torch.randn(t.shape, generator=noise, device="cpu").to(t)).sum() for t in outputs).backward()
        seen |= {f"gradient {i}": t.grad for i, t in inputs.items() if t.grad is not None}
    return {name: t.detach() for name, t in seen.items()}


def aliases(seen: dict[str, Tensor]) -> list[tuple[str, str]]:
    at = {name: t.untyped_storage().data_ptr() for name, t in seen.items() if t.numel()}
    return [(a, b) for a in at for b in at if a < b and at[a] == at[b]]


def layout(t: Tensor) -> tuple[Any, ...]:
    strides = tuple(
        stride if size > 1 and t.numel() else None for size, stride in zip(t.shape, t.stride(), strict=True)
    )
    return t.dtype, str(t.device), tuple(t.shape), strides


def compare(name: str, got: Tensor, want: Tensor, tolerance: float) -> None:
    require(layout(got) == layout(want), f"{name}: {layout(got)}, eager {layout(want)}")
    if want.dtype == torch.uint8:  # cache pages; rounding may move a key by one fp8 step
        for a, b in zip(*(t.reshape(-1, PAGE_BYTES).split(4096) for t in (got, want)), strict=True):
            close(f"{name}, keys", *(t[:, :KEY_BYTES].view(torch.float8_e4m3fn) for t in (a, b)), 0.126, 0.01)
            close(f"{name}, scales", *(t[:, KEY_BYTES:].view(F32) for t in (a, b)), tolerance, 0.0)
    elif want.numel():
        for a, b in zip(*(t.flatten().split(2**25) for t in (got, want)), strict=True):
            close(name, a, b, tolerance if want.is_floating_point() else 0.0)


def close(name: str, got: Tensor, want: Tensor, rtol: float, atol: float | None = None) -> None:
    """NaN and inf must match exactly. `atol` defaults to `rtol` times the typical magnitude."""
    got, want = got.double(), want.double()
    if atol is None:
        atol = rtol * want.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt().item()
    wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True)
    if wrong.any():
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.numel()} values differ, "
            f"first {got[wrong][0]:.6g}, eager {want[wrong][0]:.6g}"
        )


def left_sites(report: Any) -> list[Any]:
    """Those of attention, products and convolutions aside, since a library is often best."""
    return [
        site
        for site in report.sites
        if site.outcome == "left" and site.family not in ("attention", "convolution", "matvec", "epilogue")
    ]


def require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
