"""The family matvec: products of a few rows with weights, as in a decoding step, with the work around them."""

from dataclasses import replace

from torch.fx import Node

from fuse_pass.fusion import Context, Declined, Fusion, Site
from fuse_pass.rewrite.matvec import MatvecSite
from fuse_patterns.fx.nodes import fake
from fuse_patterns.matchers.gates import is_residual_sum
from fuse_patterns.matvec.products import PRODUCTS, Product, product_at, with_siblings
from fuse_patterns.matvec.region import ProductRegion, widest
from fuse_patterns.region.index_ranges import Unsupported

from .residual_stream import Core, core_at

MATVEC = "matvec"


def match(node: Node, context: Context) -> Site | None:
    """Match a product with the later ones that share its rows, and with whichever of these neighbours they have:

    y = rms_norm(residual + x) * weight
    silu(y @ gate.T) * (y @ up.T)
    residual + (bmm(experts[chosen], y) * routing).sum(0)
    """
    product = product_at(node)
    if product is None:
        return None
    if MATVEC in context.disabled or context.exact:  # The other families then get its neighbours.
        return Declined("its sum has another order than the library's", [node], "product")
    for products in dict.fromkeys([tuple(with_siblings(product, context.claimed)), (product,)]):
        try:
            return _site(widest(products, context.claimed), context)
        except Unsupported as unsupported:
            reason = str(unsupported)
    return Declined(reason, [node], "product")


def _site(region: ProductRegion, context: Context) -> Site:
    cores = {node: core for node in sorted(region.nodes) if (core := core_at(node)) and core.nodes <= region.nodes}
    anchors = tuple((MATVEC, product.node) for product in region.products)
    site = MatvecSite(replace(region, anchors=anchors, features=_features(region, cores)), context.layout)
    site.guests = tuple((core.family, node) for node, core in cores.items())
    return site


def _features(region: ProductRegion, cores: dict[Node, Core]) -> tuple[str, ...]:
    def of(side: frozenset[Node]) -> list[str]:
        own = side.difference(*(core.nodes for core in cores.values()))
        named = {node: "add" for node in own if is_residual_sum(node)}
        named |= {node: core.feature for node, core in cores.items() if node in side}
        activations = replace(region, nodes=own).activations
        return list(dict.fromkeys([*(named[node] for node in sorted(named)), *activations]))

    count, kind = len(region.products), _kind(region.products[0])
    return *of(region.front), f"{count} {kind}s" if count > 1 else kind, *of(region.behind)


def _kind(product: Product) -> str:
    stored = fake(product.stored).dtype
    quantised = ("fp8 " if stored.is_floating_point else "int8 ") * (stored.itemsize == 1)
    return f"{quantised}{'expert ' * product.is_gathered}product"


MATVECS = Fusion(MATVEC, match, PRODUCTS)
