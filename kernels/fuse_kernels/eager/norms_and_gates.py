"""Direct functions that map each row of their input to a row of a new tensor."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuse_kernels import hardware
from fuse_kernels.ir.primitives import ROUNDINGS
from fuse_kernels.ir.text import DTYPE_NAMES
from fuse_kernels.op import FLOATS
from fuse_kernels.ops.rowwise import MOST_ROWS, Rows

from . import checks


def available(x: Tensor) -> bool:
    """Return whether the functions here run their kernels on `x`. Where they do not, they run plain PyTorch."""
    if torch.compiler.is_compiling():  # a compiler does better with the plain form, where it sees the neighbours
        return False
    fits = x.dtype in FLOATS and x.ndim > 0 and x.numel() > 0 and math.prod(x.shape[:-1]) <= MOST_ROWS
    return fits and not (checks.wants_gradient(x) or hardware.unsupported(x.device))


def residual_gate_add(residual: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return `residual + update * gate`, with both of its roundings.

    `gate` broadcasts to the shape of the other two.
    """
    checks.tensor("residual", residual, residual)
    checks.tensor("update", update, residual, residual.shape, [residual.dtype])
    checks.tensor("gate", gate, residual, None, [residual.dtype])
    checks.require(residual.ndim > 0, "residual needs at least one axis")
    sizes = zip(gate.shape[::-1], residual.shape[::-1], strict=False)
    fits = gate.ndim <= residual.ndim and all(own == 1 or own == size for own, size in sizes)
    checks.require(fits, "gate must broadcast to the shape of residual")
    if not _runs_kernel(residual, update, gate):
        return (residual + update * gate).contiguous()
    formula = f"{{0}} + {_rounded('{1} * {2}', residual.dtype)}"
    return _run("gated_residual", formula, [residual, update, gate], residual.dtype)


def zero_centered_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `rms(x) * (1 + weight)` over the last axis, in fp32 and rounded once."""
    _check_norm(x, weight, eps)
    if not _runs_kernel(x, weight):
        return (_unit(x, eps) * (1 + weight.float())).to(x.dtype).contiguous()
    return _run("rms_norm", f"{_unit_formula(x, eps)} * (1 + {{1}})", [x, weight], x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `weight * rms(x) * silu(gate)` over the last axis, rounded to `x`'s dtype after the norm
    and each product.
    """
    _check_norm(x, weight, eps)
    checks.tensor("gate", gate, x, x.shape, [*FLOATS, torch.float64])
    if not _runs_kernel(x, weight, gate):
        weighted = (weight.float() * _unit(x, eps).to(x.dtype).float()).to(x.dtype)
        return (weighted.float() * F.silu(gate.float())).to(x.dtype).contiguous()
    weighted_formula = _rounded(f"{{1}} * {_rounded(_unit_formula(x, eps), x.dtype)}", x.dtype)
    return _run("rms_norm", f"{weighted_formula} * silu({{2}})", [x, weight, gate], x.dtype)


class SwiGLU7(nn.Module):
    """The clamped SwiGLU of a tensor whose even columns are gates, in fp32 and rounded once. It has no weights."""

    @staticmethod
    def forward_native(
        x: Tensor, alpha: float = 1.702, limit: float = 7.0, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """This is the plain, differentiable form."""
        gate, linear = x.float()[..., 0::2].clamp(max=limit), x.float()[..., 1::2].clamp(-limit, limit)
        return (gate * torch.sigmoid(alpha * gate) * (linear + 1)).to(out_dtype or x.dtype).contiguous()

    def forward(
        self, x: Tensor, alpha: float = 1.702, limit: float = 7.0, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        checks.tensor("x", x, x, None, [*FLOATS, torch.float64])
        checks.require(x.ndim > 0 and x.shape[-1] % 2 == 0, "x needs a last axis of even width")
        checks.number("alpha", alpha)
        checks.number("limit", limit)
        if not torch.compiler.is_compiling():  # where they may be symbolic
            checks.require(isinstance(alpha, Tensor) or math.isfinite(alpha), f"alpha must be finite, not {alpha}")
            checks.require(isinstance(limit, Tensor) or not math.isnan(limit), "limit must not be NaN")
        if not isinstance(out_dtype, torch.dtype | None):
            raise TypeError(f"out_dtype must be a torch.dtype or None, not {out_dtype!r}")
        dtype = out_dtype or x.dtype
        checks.require(dtype.is_floating_point, f"out_dtype must be a float dtype, not {dtype}")
        plain_numbers = all(isinstance(n, int | float) for n in (alpha, limit))
        if not (_runs_kernel(x) and dtype in FLOATS and plain_numbers and math.isfinite(alpha * limit)):
            return self.forward_native(x, alpha, limit, out_dtype)
        gate, linear = f"min({{0}}, {float(limit)!r})", f"min(max({{1}}, {-float(limit)!r}), {float(limit)!r})"
        return _run("swiglu", f"{gate} * sigmoid({float(alpha)!r} * {gate}) * ({linear} + 1)", [x], dtype, ways=2)

    forward_cuda, forward_npu = forward, forward_native  # vLLM-Omni's callers may name the platform.


def _check_norm(x: Tensor, weight: Tensor, eps: float) -> None:
    checks.eps(eps)
    checks.tensor("x", x, x)
    checks.require(x.ndim > 0, "x needs at least one axis")
    checks.tensor("weight", weight, x, x.shape[-1:], [*FLOATS, torch.float64])


def _unit(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _unit_formula(x: Tensor, eps: float) -> str:
    return f"{{0}} * rsqrt(sum({{0}} * {{0}}, j{x.shape[-1]}) / {x.shape[-1]} + {float(eps)!r})"


def _rounded(formula: str, dtype: torch.dtype) -> str:
    return f"{ROUNDINGS.get(dtype, '')}({formula})"


def _runs_kernel(x: Tensor, *others: Tensor) -> bool:
    return available(x) and not checks.wants_gradient(*others) and all(other.dtype in FLOATS for other in others)


def _run(name: str, formula: str, inputs: list[Tensor], dtype: torch.dtype, ways: int = 1) -> Tensor:
    """`formula` has a `{}` field for each input or, with `ways`, for each of that many interleaved parts of one."""
    *rows, width = inputs[0].shape
    spans = tuple(tuple(size != 1 for size in given.shape) for given in inputs)
    return Rows(name, inputs, _program(formula, spans, width // ways, dtype, ways), rows)()[0]


@functools.lru_cache(maxsize=256)
def _program(formula: str, spans: tuple[tuple[bool, ...], ...], width: int, dtype: torch.dtype, ways: int) -> str:
    """`spans` says along which of its axes each input is not broadcast."""
    rows = [f"i{axis}" for axis in range(len(spans[0]) - 1)]
    sizes = [f"n{axis}" for axis in range(len(rows))]
    loads = []
    for place, spanned in enumerate(spans):
        for part in range(ways):
            index = [*rows, f"{ways} * j{width} + {part}"][len(rows) + 1 - len(spanned) :]
            loads.append(
                f"x{place}[{', '.join(at if s else '0' for at, s in zip(index, spanned, strict=True)) or '()'}]"
            )
    return (
        f"y0 = empty({DTYPE_NAMES[dtype]}, [{', '.join([*sizes, str(width)])}], {list(range(len(rows) + 1))})\n"
        f"for {', '.join(rows) or 'h'} in rows({', '.join(sizes) or 1}):\n"
        f"    y0[{', '.join([*rows, f'j{width}'])}] = {formula.format(*loads)}"
    )
