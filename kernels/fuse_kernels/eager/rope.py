"""Direct functions that normalise and then rotate, with a table of cosines and sines gathered by position."""

import operator

import torch
from torch import Tensor

from fuse_kernels._torch.state import wants_batch_invariance
from fuse_kernels.codegen.tiling import WIDEST_RESIDENT
from fuse_kernels.ir.text import DTYPE_NAMES, LOOPS
from fuse_kernels.op import composite
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from fuse_kernels.sizes import plain

from . import checks

POSITIONS = (torch.int32, torch.int64)


def fused_inplace_qknorm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    eps: float = 1e-6,
    head_dim: int = 0,
    rope_dim: int = 0,
) -> None:
    """Apply RMSNorm and then RoPE to each head of `q` and `k`, both [tokens, heads, width], in place and rounded once.

    A row of `cos_sin_cache` holds cosines, then as many sines, and turns the leading channels: as halves if
    `is_neox`, otherwise as neighbours. A position outside the table makes those channels of its token NaN.
    """
    checks.tensor("q", q, q, ("tokens", "heads", "width"))
    tokens, _, width = q.shape
    checks.tensor("k", k, q, (tokens, "heads", width), [q.dtype])
    checks.tensor("q_weight", q_weight, q, (width,), [q.dtype])
    checks.tensor("k_weight", k_weight, q, (width,), [q.dtype])
    checks.eps(eps)
    checks.flag("is_neox", is_neox)
    checks.number("head_dim", head_dim)
    checks.number("rope_dim", rope_dim)
    width = operator.index(width)  # fixed, also under dynamic shapes
    turned = turned_width(q, cos_sin_cache, positions)
    checks.require(head_dim in (0, width), f"head_dim is {head_dim}, but q's heads are {width} wide")
    checks.require(rope_dim in (0, turned), f"rope_dim is {rope_dim}, but cos_sin_cache is {turned} wide")
    checks.require(not checks.wants_gradient(q, k), "q and k are changed in place, so they cannot need a gradient")
    inputs = [given.detach() for given in (q_weight, k_weight, cos_sin_cache, positions)]
    _run(q, k, inputs, width, turned, bool(is_neox), float(eps))


def turned_width(x: Tensor, cos_sin_cache: Tensor, positions: Tensor) -> int:
    """Check the table and the positions for `x`, whose first axis is the tokens."""
    checks.tensor("cos_sin_cache", cos_sin_cache, x, ("positions", "rope_dim"), [torch.float32])
    checks.tensor("positions", positions, x, x.shape[:1], POSITIONS)
    width, turned = operator.index(x.shape[-1]), operator.index(cos_sin_cache.shape[1])
    checks.require(width <= WIDEST_RESIDENT, f"a head may be at most {WIDEST_RESIDENT} wide, not {width}")
    checks.require(0 < turned <= width and turned % 2 == 0, f"cos_sin_cache needs an even width from 2 to {width}")
    checks.require(cos_sin_cache.shape[0] > 0, "cos_sin_cache has no rows")
    return turned


_SCHEMA = "(Tensor(a!) q, Tensor(b!) k, Tensor[] inputs, int width, int turned, bool halves, float eps) -> ()"


@composite("qk_norm_rope_", _SCHEMA)
def _run(q: Tensor, k: Tensor, inputs: list[Tensor], width: int, turned: int, halves: bool, eps: float) -> None:
    """Inductor takes the symbolic offset of a view that an op writes to for 0, so such views are assigned to."""
    read = dict(zip(("q_weight", "k_weight", "cos_sin_cache", "positions"), inputs, strict=True))
    checks.apart({"q": q, "k": k}, read)
    in_place = all(isinstance(plain(x.storage_offset()), int) for x in (q, k))
    sources = ("y0", "y1") if in_place else ("x4", "x5")
    nests = [_norm_rope(place, source, width, turned, halves, eps) for place, source in enumerate(sources)]
    sizes = [q.shape[1], k.shape[1], q.shape[0], inputs[2].shape[0]]
    if in_place:
        RowsInPlace("qk_norm_rope", inputs, "\n".join(nests), sizes, [q, k])()
        return
    news = [f"y{place} = empty({DTYPE_NAMES[q.dtype]}, [n2, n{place}, {width}], [0, 1, 2])" for place in (0, 1)]
    for x, new in zip((q, k), Rows("qk_norm_rope", [*inputs, q, k], "\n".join(news + nests), sizes)(), strict=True):
        x.copy_(new)


def lane_runs(width: int, turned: int, halves: bool) -> list[tuple[str, str]]:
    """Return the lanes of each pair's two sides and of the rest, each with its variable."""
    j, rest = f"j{turned // 2}", f"j{width - turned}"
    runs = [(j, j), (f"{j} + {turned // 2}", j)] if halves else [(f"2 * {j}", j), (f"2 * {j} + 1", j)]
    return runs + [(f"{rest} + {turned}", rest)] * (turned < width)


def rotated(normed: list[str], turned: int) -> list[str]:
    """Return the value of each run. The table is x2, and has n3 rows; the positions are x3, and the token is i."""
    cos, sin = (f"x2[within(x3[i], n3), j{turned // 2} + {first}]" for first in (0, turned // 2))
    a, b, *rest = normed
    return [f"{a} * {cos} - {b} * {sin}", f"{b} * {cos} + {a} * {sin}", *rest]


def _norm_rope(place: int, source: str, width: int, turned: int, halves: bool, eps: float) -> str:
    """Return the loop nest that reads `source` and writes the output at `place`."""
    runs = lane_runs(width, turned, halves)
    squares = " + ".join(f"sum({source}[i, h, {at}] * {source}[i, h, {at}], {over})" for at, over in runs)
    values = rotated([f"{source}[i, h, {at}] * (r * x{place}[{at}])" for at, _ in runs], turned)
    stores = [f"y{place}[i, h, {at}] = {value}" for (at, _), value in zip(runs, values, strict=True)]
    loop = LOOPS[wants_batch_invariance()]
    return "\n    ".join([f"for i, h in {loop}(n2, n{place}):", f"r = rsqrt(({squares}) / {width} + {eps!r})", *stores])
