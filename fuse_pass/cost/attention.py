"""This module says where another way to compute an attention is faster than the one that the graph asks for."""

import torch
from torch.fx import Graph

from fuse_kernels import hardware
from fuse_kernels.ops.attention.tiling import LARGE_TILES, is_decoding
from fuse_kernels.ops.attention.wide import why_slower
from fuse_kernels.sizes import Size, hint, plain, same
from fuse_pass._torch import settings
from fuse_patterns.attention.found import Found
from fuse_patterns.attention.operands import Heads
from fuse_patterns.fx.nodes import aten, depends_on_data, fake, is_tensor

from .model import Cost, Estimate

FEWEST_KEYS_TO_DECODE = 128
SHORTEST_PROMPT = 512
UNTUNED = "its speed beside this card's library has not been measured"


def is_tuned(device: torch.device) -> bool:
    """With no supported GPU, the report says what a measured one would do."""
    return bool(hardware.unsupported(device)) or hardware.card(device).tuned_attention


def estimate(found: Found, heads: Heads | None, drawback: str | None) -> Estimate:
    """A library call is a barrier already, so no rewrite adds one."""
    (samples, count, queries, keys), result = map(hint, found.shape), fake(found.result)
    per_token = samples * count * sum(map(hint, found.widths)) * result.itemsize
    repeats = 2 * per_token * keys if heads and heads.repeats > 1 else 0
    scores = samples * count * queries * keys * result.itemsize * (bool(found.mask) + 4 * (not found.operator))
    floor = per_token * (queries + keys // (heads.repeats if heads else 1))
    return Estimate(floor, Cost(repeats + scores), drawback=drawback, no_kernel=hardware.unsupported(result.device))


def drawback_of_kernel(found: Found, heads: Heads) -> str | None:
    (_, _, queries, keys), mask, result = found.shape, found.mask, fake(found.result)
    if not (mask or found.sinks or found.is_capped or (is_decoding(queries) and heads.repeats > 1)):
        return "it has no mask to skip and no repeated heads that our kernel would save"
    if is_decoding(queries):
        few = found.operator and isinstance(keys, int) and keys < FEWEST_KEYS_TO_DECODE
        return "it has so few keys that the library's one launch is as fast" if few else None
    if result.itemsize != 2:
        return "in fp32, the library's products are faster than ours on a prompt"
    if found.sinks or found.is_capped:  # No library takes these, so the scores would be written.
        return None
    assert mask
    if not is_tuned(result.device):
        return UNTUNED
    if min(hint(queries), hint(keys)) < SHORTEST_PROMPT:
        return f"with under {SHORTEST_PROMPT} tokens, its mask has too few blocks to skip"
    if not (same(*found.widths) and hint(found.widths[0]) in LARGE_TILES):
        return f"on a prompt, our kernel is fast only for heads of {', '.join(map(str, LARGE_TILES))}"
    if not same(mask.operand.shape[1], 1):
        return "its bias differs by head, so it is no mask that hides blocks"
    if same(mask.operand.shape[2], 1):
        return "its mask hides only padded keys, where the library is as fast"
    return None


def drawback_of_products(found: Found, room: Size) -> str | None:
    """What depends on symbolic sizes is judged at each call."""
    result = fake(found.result)
    if result.itemsize != 2:
        return "in fp32, two products are no faster than the library on wide heads"
    (samples, heads, queries, keys), is_static = found.shape, all(isinstance(size, int) for size in found.shape)
    if reason := why_slower(samples * heads, queries, keys, hint(room) if is_static else room):
        return f"its heads are wide, but {reason}"
    if not (is_static or counts_parts_at_run_time(found)):
        return "its heads are wide, but with symbolic sizes no number of parts bounds the memory of the scores"
    return None if is_tuned(result.device) else UNTUNED


def counts_parts_at_run_time(found: Found) -> bool:
    """The op that does so takes no mask, and is Python."""
    symbolic = not all(isinstance(size, int) for size in found.shape)
    return symbolic and not found.mask and fake(found.result).itemsize == 2 and not settings.generates_cpp()


def room_for_scores(graph: Graph) -> Size:
    """Return bytes that leave the peak where it is: a library call holds its argument and its result at once."""
    calls = (
        node for node in graph.nodes if node.target in (aten.convolution.default, aten.mm.default, aten.addmm.default)
    )
    sizes = (
        fake(node).numel() * fake(node).itemsize for node in calls if is_tensor(node) and not depends_on_data(node)
    )
    return plain(3 * max(sizes, key=hint, default=0) // 2)
