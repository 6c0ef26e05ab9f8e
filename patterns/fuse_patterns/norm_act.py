"""The family norm_act: a norm, any scale and shift, then SiLU. A GroupNorm belongs to it without the SiLU too."""

from torch.fx import Node

from .chains import Chain, extended, to_silu
from .chunked_norms import joined
from .norms import operator_norm
from .sites import Site, is_shared, with_neighbours
from .written_norms import written_norm


def site_at(node: Node) -> Site | None:
    """The site of the norm whose statistics `node` computes."""
    norm = operator_norm(node) or written_norm(node)
    if norm is None:
        return None
    norm = joined(norm) or norm
    start = Chain(norm.result, norm.moves, (norm.normalise,), frozenset(norm.nodes))
    activated = to_silu(start)
    if norm.groups and (activated is None or (is_shared(activated) and not is_shared(start))):
        ends = extended(start, affine=True)
    elif activated:
        ends = extended(activated, affine=False)
    else:
        return None
    anchors = sorted(part for part in norm.nodes if part.target is node.target) if norm.chunks else [node]
    return Site(tuple(anchors), *with_neighbours(norm.input, norm.moves, *ends), norm=norm)
