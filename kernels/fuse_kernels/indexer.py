"""Direct functions for the keys of a sparse-attention indexer: LayerNorm, RoPE, and an fp8 store into pages."""

import operator

import torch
from torch import Tensor

from . import checks
from .rotary import POSITIONS, lane_runs, rotated, turned_width
from .rows.text import DTYPE_NAMES

LARGEST_FP8, SMALLEST_MAXIMUM, SCALE_BYTES = 448.0, 1e-4, 4


def fused_k_indexer_norm_rope(
    k_input: Tensor, weight: Tensor, bias: Tensor, eps: float, cos_sin_cache: Tensor, positions: Tensor
) -> Tensor:
    """LayerNorm of `k_input` [tokens, width], then RoPE on its leading channels as neighbours; rounded once.

    A position outside the table makes those channels of its token NaN.
    """
    inputs, sizes, form = _checked(k_input, weight, bias, eps, cos_sin_cache, positions)
    return torch.ops.fuse_pass.rows("indexer_k", inputs, _program(*form, None), sizes)[0]


def fused_k_indexer_norm_rope_store(
    k_input: Tensor,
    cache: Tensor,
    out_cache_loc: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    cos_sin_cache: Tensor,
    positions: Tensor,
    page_size: int,
) -> None:
    """The same keys, quantised to fp8 with a scale each, into the slots `out_cache_loc` of `cache`.

    A row of `cache` is a page: the key bytes of its `page_size` slots, then their fp32 scales. A slot that is
    negative or past the end is skipped.
    """
    inputs, sizes, form = _checked(k_input, weight, bias, eps, cos_sin_cache, positions)
    page_size = operator.index(page_size)
    checks.require(page_size > 0 and not page_size & (page_size - 1), "page_size must be a power of two")
    checks.tensor("cache", cache, k_input, ("pages", (form[0] + SCALE_BYTES) * page_size), [torch.uint8])
    checks.tensor("out_cache_loc", out_cache_loc, k_input, k_input.shape[:1], POSITIONS)
    if cache.shape[0] > 0:
        sizes[1] = cache.shape[0] * page_size
        torch.ops.fuse_pass.rows_("indexer_k", [*inputs, out_cache_loc], _program(*form, page_size), sizes, [cache])


def _checked(
    k_input: Tensor, weight: Tensor, bias: Tensor, eps: float, cos_sin_cache: Tensor, positions: Tensor
) -> tuple[list[Tensor], list[int], tuple[int, int, float, str]]:
    """The inputs and sizes of a program, and what its text depends on."""
    checks.tensor("k_input", k_input, k_input, ("tokens", "width"))
    checks.tensor("weight", weight, k_input, k_input.shape[1:], [torch.float32])
    checks.tensor("bias", bias, k_input, k_input.shape[1:], [torch.float32])
    turned = turned_width(k_input, cos_sin_cache, positions)
    checks.require(not checks.wants_gradient(k_input), "k_input cannot need a gradient; use torch.no_grad()")
    inputs = [given.detach() for given in (weight, bias, cos_sin_cache, positions, k_input)]
    form = (operator.index(k_input.shape[1]), turned, float(eps), DTYPE_NAMES[k_input.dtype])
    return inputs, [k_input.shape[0], 0, 0, cos_sin_cache.shape[0]], form


def _program(width: int, turned: int, eps: float, dtype: str, page_size: int | None) -> str:
    runs = lane_runs(width, turned, halves=False)
    values = rotated([f"((x4[i, {at}] - mean) * r * x0[{at}] + x1[{at}])" for at, _ in runs], turned)
    total = " + ".join(f"sum(x4[i, {at}], {over})" for at, over in runs)
    squares = " + ".join(f"sum((x4[i, {at}] - mean) * (x4[i, {at}] - mean), {over})" for at, over in runs)
    lines = ["for i in rows(n0):", f"mean = ({total}) / {width}", f"r = rsqrt(({squares}) / {width} + {eps!r})"]
    lines += [f"k{place} = {dtype}({value})" for place, value in enumerate(values)]
    if page_size is None:
        lines += [f"y0[i, {at}] = k{place}" for place, (at, _) in enumerate(runs)]
        return f"y0 = empty({dtype}, [n0, {width}], [0, 1])\n" + "\n    ".join(lines)
    largest = f"amax(abs(k0), {runs[0][1]})"
    for place in range(1, len(runs)):
        largest = f"max({largest}, amax(abs(k{place}), {runs[place][1]}))"
    page, slot = (f"{part}(within(x5[i], n1), {page_size})" for part in ("quotient", "remainder"))
    lines.append(f"scale = max({largest}, {SMALLEST_MAXIMUM}) / {LARGEST_FP8}")
    for place, (at, _) in enumerate(runs):
        clamped = f"min(max(k{place} * (1 / scale), -{LARGEST_FP8}), {LARGEST_FP8})"
        lines.append(f"y0[{page}, {width} * {slot} + {at}] = byte(e4m3({clamped}), 0)")
    lines.append(f"y0[{page}, {width * page_size} + {SCALE_BYTES} * {slot} + j4] = byte(fp32(scale), j4)")
    return "\n    ".join(lines)
