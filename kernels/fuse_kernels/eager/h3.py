"""The two steps of MiniMax H3's VAE decoder, with eager's bits. Outside its contract a function returns None."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuse_kernels import hardware
from fuse_kernels.codegen.aten_exact.orders import MEAN_SQUARE
from fuse_kernels.ops.rowwise import MOST_ROWS, Rows

HEAD, TURNED, HIDDEN = 64, 48, 2048
F16, F32 = torch.float16, torch.float32


def try_qk_norm_rope_exact(
    q: Tensor, k: Tensor, rotary_pos_emb: tuple[Tensor, Tensor], eps: float
) -> tuple[Tensor, Tensor] | None:
    """Return `F.rms_norm` of each head in fp32 with no weight, then a half-split rotation of its first 48 channels in
    fp16.

    `q` and `k` are fp16 [B, S, H, 64] with a last stride of 1. The cosines and sines are contiguous fp16 [B, S, 1, 48].
    """
    if not (isinstance(rotary_pos_emb, tuple | list) and len(rotary_pos_emb) == 2 and _may_run(q, k, *rotary_pos_emb)):
        return None
    heads = all(_is(x, F16, (*q.shape[:3], HEAD)) and x.ndim == 4 and x.stride(-1) == 1 for x in (q, k))
    tables = all(_is(table, F16, (*q.shape[:2], 1, TURNED)) and table.is_contiguous() for table in rotary_pos_emb)
    if not (heads and tables and isinstance(eps, Real) and 0 <= float(eps) < math.inf and sums_agree(q.device)):
        return None
    q_out, k_out = Rows("qk_norm_rope", [q, k, *rotary_pos_emb], _rotation(float(eps)), list(q.shape[:3]))()
    return q_out, k_out


def try_scaled_residual_exact(residual: Tensor, branch: Tensor, scale: Tensor) -> Tensor | None:
    """Return `residual + branch * scale`, all contiguous: fp32 and fp16 [..., 2048], and fp32 [2048]."""
    if not (_may_run(residual, branch, scale) and all(x.is_contiguous() for x in (residual, branch, scale))):
        return None
    shape = (*residual.shape[:-1], HIDDEN)
    if not (_is(residual, F32, shape) and _is(branch, F16, shape) and _is(scale, F32, (HIDDEN,))):
        return None
    inputs, j = [residual.view(-1, HIDDEN), branch.view(-1, HIDDEN), scale], f"j{HIDDEN}"
    program = (
        f"y0 = empty(fp32, [n0, {HIDDEN}], [0, 1])\nfor h in rows(n0):\n y0[h, {j}] = x0[h, {j}] + x1[h, {j}] * x2[{j}]"
    )
    return Rows("gated_residual", inputs, program, [len(inputs[0])])()[0].view(shape)


@dataclass(frozen=True)
class H3VAEOperatorSet:
    supports: Callable[[torch.device], bool]
    qk_norm_rope: Callable[..., tuple[Tensor, Tensor] | None]
    scaled_residual: Callable[..., Tensor | None]


def _has_capability(capability: tuple[int, int], device: torch.device) -> bool:
    device = torch.device(device)
    device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device
    return not hardware.unsupported(device) and hardware.card(device).capability == capability


H3_VAE_OPERATOR_TABLE = tuple(
    H3VAEOperatorSet(functools.partial(_has_capability, capability), try_qk_norm_rope_exact, try_scaled_residual_exact)
    for capability in ((9, 0), (10, 0), (10, 3))
)


def resolve_h3_vae_operators(device: torch.device) -> H3VAEOperatorSet | None:
    """Return the first entry of `H3_VAE_OPERATOR_TABLE` that supports `device`. With no index, that is device 0."""
    return next((entry for entry in H3_VAE_OPERATOR_TABLE if entry.supports(device)), None)


def _may_run(first: Any, *others: Any) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    together = all(
        isinstance(x, Tensor) and x.layout == torch.strided and x.device == first.device for x in (first, *others)
    )
    fits = together and first.numel() > 0 and math.prod(first.shape[:-1]) <= MOST_ROWS
    return fits and not hardware.unsupported(first.device)


def _is(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return x.dtype == dtype and x.shape == shape


def _scale(source: str, eps: float) -> str:
    return f"aten_rsqrt({MEAN_SQUARE}({source}[b, s, h, j{HEAD}], j{HEAD}) + {eps!r})"


@functools.lru_cache(maxsize=16)
def _rotation(eps: float) -> str:
    half, lines = TURNED // 2, [f"y{place} = empty(fp16, [n0, n1, n2, {HEAD}], [0, 1, 2, 3])" for place in (0, 1)]
    runs = {"low": f"j{half}", "high": f"j{half} + {half}", "rest": f"j{HEAD - TURNED} + {TURNED}"}
    for place in (0, 1):
        lines += ["for b, s, h in rows(n0, n1, n2):", f" r = {_scale(f'x{place}', eps)}"]
        lines += [f" {name} = fp16(x{place}[b, s, h, {at}] * r)" for name, at in runs.items()]
        for own, sign, other in (("low", "-", "high"), ("high", "+", "low")):
            cos, sin = (f"{table}[b, s, 0, {runs[own]}]" for table in ("x2", "x3"))
            lines.append(f" y{place}[b, s, h, {runs[own]}] = fp16(fp16({own} * {cos}) {sign} fp16({other} * {sin}))")
        lines.append(f" y{place}[b, s, h, {runs['rest']}] = rest")
    return "\n".join(lines)


def sums_agree(device: torch.device) -> bool:
    """Where the hardware table does not vouch for the order, one trial on this card and this torch decides."""
    return not hardware.inexact(device) or _trial(device)


@functools.cache
def _trial(device: torch.device) -> bool:
    x = torch.randn(1, 128, 32, HEAD, generator=torch.Generator(device).manual_seed(0), dtype=F32, device=device)
    at = f"[b, s, h, j{HEAD}]"
    lines = f"y0 = empty(fp32, {list(x.shape)}, [0, 1, 2, 3])", "for b, s, h in rows(1, 128, 32):"
    program = "\n".join([*lines, f" y0{at} = x0{at} * {_scale('x0', 1e-5)}"])
    return torch.equal(Rows("rms_norm", [x], program, [])()[0], F.rms_norm(x, (HEAD,), None, 1e-5))
