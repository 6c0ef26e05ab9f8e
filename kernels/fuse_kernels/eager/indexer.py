"""Direct functions for the keys of a sparse-attention indexer: LayerNorm, RoPE, and an fp8 store into pages."""

import functools
import operator

import torch
from torch import Tensor

from fuse_kernels._torch.state import wants_batch_invariance
from fuse_kernels.ir.text import DTYPE_NAMES, LOOPS
from fuse_kernels.op import composite
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from fuse_kernels.sizes import Size

from . import checks
from .rope import POSITIONS, lane_runs, rotated, turned_width

LARGEST_FP8, SMALLEST_MAXIMUM, SCALE_BYTES = 448.0, 1e-4, 4


def fused_k_indexer_norm_rope(
    k_input: Tensor, weight: Tensor, bias: Tensor, eps: float, cos_sin_cache: Tensor, positions: Tensor
) -> Tensor:
    """Return the LayerNorm of `k_input` [tokens, width], with RoPE on its leading channels as neighbours, rounded once.

    A position outside the table makes those channels of its token NaN.
    """
    inputs = _checked(k_input, weight, bias, eps, cos_sin_cache, positions)
    return _keys(inputs, float(eps))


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
    """Quantise the same keys to fp8 with a scale each, and store them in the slots `out_cache_loc` of `cache`.

    A row of `cache` is a page: the key bytes of its `page_size` slots, then their fp32 scales. A slot that is
    negative or past the end is skipped.
    """
    inputs = _checked(k_input, weight, bias, eps, cos_sin_cache, positions)
    page_size, width = checks.integer("page_size", page_size), operator.index(k_input.shape[1])
    checks.require(
        page_size > 0 and not page_size & (page_size - 1), f"page_size must be a power of two, not {page_size}"
    )
    checks.tensor("cache", cache, k_input, ("pages", "bytes"), [torch.uint8])
    if cache.shape[1] != (page := (width + SCALE_BYTES) * page_size):
        raise checks.ArgumentError(
            f"cache must have rows of {page} bytes for page_size {page_size}, not {cache.shape[1]}"
        )
    checks.tensor("out_cache_loc", out_cache_loc, k_input, k_input.shape[:1], POSITIONS)
    _store(cache, [*inputs, out_cache_loc], float(eps), page_size)


def _checked(
    k_input: Tensor, weight: Tensor, bias: Tensor, eps: float, cos_sin_cache: Tensor, positions: Tensor
) -> list[Tensor]:
    """Return the inputs of a program."""
    checks.tensor("k_input", k_input, k_input, ("tokens", "width"))
    checks.tensor("weight", weight, k_input, k_input.shape[1:], [torch.float32])
    checks.tensor("bias", bias, k_input, k_input.shape[1:], [torch.float32])
    checks.eps(eps)
    turned_width(k_input, cos_sin_cache, positions)
    checks.require(not checks.wants_gradient(k_input), "k_input cannot need a gradient; use torch.no_grad()")
    return [given.detach() for given in (weight, bias, cos_sin_cache, positions, k_input)]


@composite("k_indexer", "(Tensor[] inputs, float eps) -> Tensor")
def _keys(inputs: list[Tensor], eps: float) -> Tensor:
    return Rows("indexer_k", inputs, _program(*_form(inputs), eps, None), _sizes(inputs, 0))()[0]


@composite("k_indexer_store_", "(Tensor(a!) cache, Tensor[] inputs, float eps, int page_size) -> ()")
def _store(cache: Tensor, inputs: list[Tensor], eps: float, page_size: int) -> None:
    operator.index(cache.storage_offset())  # fixes it: Inductor takes the symbolic offset of a written view for 0
    read = ("weight", "bias", "cos_sin_cache", "positions", "k_input", "out_cache_loc")
    checks.apart({"cache": cache}, dict(zip(read, inputs, strict=True)))
    if torch.are_deterministic_algorithms_enabled():
        inputs = [*inputs[:-1], _last_of_each(inputs[-1])]
    if cache.shape[0] > 0:
        program, sizes = _program(*_form(inputs), eps, page_size), _sizes(inputs, cache.shape[0] * page_size)
        RowsInPlace("indexer_k", inputs, program, sizes, [cache])()


def _last_of_each(slots: Tensor) -> Tensor:
    """Return the slots, with padding in place of each that a later token has too."""
    ordered, tokens = slots.sort(stable=True)
    following = torch.cat([ordered[1:], ordered.new_full([1], -1)])[: slots.shape[0]]
    return slots.scatter(0, tokens, ordered.masked_fill(ordered == following, -1))


def _form(inputs: list[Tensor]) -> tuple[int, int, str, str]:
    widths = operator.index(inputs[4].shape[1]), operator.index(inputs[2].shape[1])
    return *widths, DTYPE_NAMES[inputs[4].dtype], LOOPS[wants_batch_invariance()]


def _sizes(inputs: list[Tensor], slots: Size) -> list[Size]:
    return [inputs[4].shape[0], slots, 0, inputs[2].shape[0]]


@functools.lru_cache(maxsize=256)
def _program(width: int, turned: int, dtype: str, loop: str, eps: float, page_size: int | None) -> str:
    runs = lane_runs(width, turned, halves=False)
    values = rotated([f"fma((x4[i, {at}] - mean) * r, x0[{at}], x1[{at}])" for at, _ in runs], turned)
    total = " + ".join(f"sum(x4[i, {at}], {over})" for at, over in runs)
    squares = " + ".join(f"sum((x4[i, {at}] - mean) * (x4[i, {at}] - mean), {over})" for at, over in runs)
    lines = [f"for i in {loop}(n0):", f"mean = ({total}) / {width}", f"r = rsqrt(({squares}) / {width} + {eps!r})"]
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
