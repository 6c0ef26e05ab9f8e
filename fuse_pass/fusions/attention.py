"""The family attention: one attention, as an operator or written out, that can be computed in a cheaper way."""

from dataclasses import replace

from torch.fx import Node

from fuse_kernels.ops.attention.tiling import WIDEST, is_decoding
from fuse_kernels.sizes import hint, same
from fuse_pass.cost import attention as costs
from fuse_pass.cost.model import Estimate
from fuse_pass.fusion import Context, Declined, Fusion, Site
from fuse_pass.rewrite.attention.kernel import KernelSite
from fuse_pass.rewrite.attention.library import library_site
from fuse_pass.rewrite.attention.wide_heads import WideSite
from fuse_patterns.attention.found import MASK_NAMES, Found, by_operator
from fuse_patterns.attention.operands import Heads, distinct_heads
from fuse_patterns.attention.written_out import written_out
from fuse_patterns.fx.nodes import ancestors, aten, depends_on_data, source
from fuse_patterns.fx.views import RESHAPES

ATTENTION = "attention"
MOVES = (aten.clone.default, aten.expand.default, aten.permute.default)


def match(node: Node, context: Context) -> Site | None:
    """Match an attention with what stands in front of it, and take the first way to compute it that pays:

    k, v = repeat_kv(k), repeat_kv(v)
    scaled_dot_product_attention(q, k, v, mask)  or  softmax(q @ k.mT * scale + mask) @ v
    """
    if depends_on_data(node):
        return None if node.target is aten.bmm.default else Declined("its size depends on the data", [node])
    found = written_out(node) if node.target is aten.bmm.default else by_operator(node)
    if found is None:
        return None
    if found.obstacle or not all(map(hint, (*found.shape, *found.widths))):
        return Declined(found.obstacle or "the tensor is empty", found.nodes)
    heads = distinct_heads(found.k, found.v, may_tile=same(found.k.axes[1].extent, found.shape[1]))
    ways = _ways(found, heads, context) if heads else []
    if not ways:
        return Declined(_why_no_way(found, heads), found.nodes)
    return next((way for way in ways if isinstance(cost := way.estimate(), Estimate) and not cost.drawback), ways[0])


def _ways(found: Found, heads: Heads, context: Context) -> list[Site]:
    meaning = None
    if found.mask:
        mask = found.mask.earliest()
        if found.operator and mask not in context.memo:
            context.memo[mask] = found.mask.meaning()
        found, meaning = replace(found, mask=mask), context.memo.get(mask)
    if not found.operator:
        site = KernelSite(found, heads)
        site.reserved = () if found.sinks else _as_inductor_matches_it(found)
        return [site]
    library = library_site(found, heads, meaning)
    ways: list[Site | None] = [library]
    still_masked = found.mask and not meaning
    still_repeated = heads.repeats > 1 and not (library and library.heads)
    if not (found.has_other_results or found.is_causal):
        if max(map(hint, found.widths)) <= WIDEST:
            if still_masked or (still_repeated and is_decoding(found.shape[2])):
                ways.insert(0, KernelSite(found, heads))
        elif same(found.k.shape[1], found.shape[1]):
            if Found not in context.memo:
                context.memo[Found] = costs.room_for_scores(found.result.graph)
            ways.insert(0, WideSite(found, context.memo[Found]))
    return list(filter(None, ways))


def _as_inductor_matches_it(found: Found) -> set[Node]:
    """Inductor's patterns for written-out attention begin at the moves that lead to its products."""
    products = [node for node in found.nodes if node.target is aten.bmm.default]
    viewed = {source(given) for product in products for given in product.all_input_nodes if given.target in RESHAPES}
    return {
        *found.nodes,
        *ancestors([node for node in viewed if node.target in MOVES], lambda node: node.target in MOVES),
    }


def _why_no_way(found: Found, heads: Heads | None) -> str:
    if heads and heads.repeats > 1:
        return "its library takes these heads only when they are repeated"
    if found.mask:
        return "its mask is known only at run time, and our kernel has no backward pass"
    return "it has no mask and no repeated heads, so its library is already asked in the best way"


ATTENTIONS = Fusion(ATTENTION, match, [*MASK_NAMES, aten.bmm.default])
