"""An attention in the graph, whichever way it is spelled, and the matcher of those that are one operator."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fuse_kernels.ir.nodes import CONVERSIONS, Var, walk
from fuse_kernels.ir.text import parse_function
from fuse_kernels.ops.attention.op import PLAIN, parameters
from fuse_kernels.sizes import Size, same, spans
from fuse_patterns.fx.nodes import arguments, aten, fake, output, without_noops
from fuse_patterns.region.index_maps import broadcast

from .masks import Mask
from .operands import Operand, operand_of

CUDNN, EFFICIENT, FLASH, FLASH_ON_CPU = (
    getattr(aten, f"_scaled_dot_product_{name}").default
    for name in ("cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu")
)
MASK_NAMES = {CUDNN: "attn_bias", EFFICIENT: "attn_bias", FLASH: "attn_mask", FLASH_ON_CPU: "attn_mask"}  # by operator
LINEAR = ("load", "number", "add", "sub", "mul", "div", "neg", "where", *CONVERSIONS)
AXES = {"query": ("query", "lane"), "key": ("key", "lane"), "value": ("key", "lane")}  # by argument


@dataclass(frozen=True)
class Found:
    """The fields from `scale` on mean what they do to the attention op."""

    result: Node
    nodes: frozenset[Node]
    q: Operand
    k: Operand
    v: Operand
    mask: Mask | None
    operator: Node | None = None  # This is the library's call, unless attention is written out.
    obstacle: str | None = None  # This is why no rewrite is right.
    is_causal: bool = False
    scale: float = 1.0
    score: str = PLAIN
    scalars: tuple[Node, ...] = ()
    sinks: Operand | None = None
    nan_if_empty: bool = False

    @property
    def shape(self) -> tuple[Size, ...]:
        """Return the numbers of samples, heads, queries and keys."""
        return tuple(axis.extent for axis in (*self.q.axes[:3], self.k.axes[2]))

    @property
    def widths(self) -> tuple[Size, Size]:
        return self.q.axes[3].extent, self.v.axes[3].extent

    @property
    def has_other_results(self) -> bool:
        """A backward pass reads the operator's statistics."""
        return any(part.users for part in self.operator.users if part is not self.result) if self.operator else False

    @property
    def is_capped(self) -> bool:
        """Say whether the scores go through a function that no library computes, as `tanh` is."""
        score = parse_function(self.score, parameters(len(self.scalars)))
        return any(part.op not in LINEAR for part in walk([score]))

    def backward_calls(self) -> list[Node]:
        call: Any = self.operator
        target = getattr(aten, f"{call.target.overloadpacket.__name__}_backward").default
        found = call.graph.find_nodes(op="call_function", target=target)
        return [each for each in found if without_noops(arguments(each)["logsumexp"]) is output(call, 1)]


def axes_of(shape: Sequence[Size], *last: str) -> tuple[Var, ...]:
    return tuple(map(Var, ("sample", "head", *last), shape))


def _over_scores(bias: Node, axes: Sequence[Var]) -> Operand:
    """Sizes that must agree may still be different symbols, so the axes take the mask's own."""
    shape = (1,) * (4 - fake(bias).ndim) + tuple(fake(bias).shape)
    own = tuple(axis if same(size, 1) else Var(axis.name, size) for axis, size in zip(axes, shape, strict=True))
    return operand_of(bias, own, lambda *at: broadcast(at, bias))


def by_operator(node: Node) -> Found | None:
    """Match the operator that `scaled_dot_product_attention` has chosen."""
    given, result = arguments(node), output(node, 0)
    if result is None:
        return None
    q, k, v = (operand_of(given[name], axes_of(fake(given[name]).shape, *names)) for name, names in AXES.items())
    bias: Any = given.get(MASK_NAMES[node.target])
    mask = None if bias is None else Mask(_over_scores(bias, (*q.axes[:3], k.axes[2])))
    width, scale = q.axes[3].extent, given["scale"]
    leading = q.shape[0], k.shape[1]
    obstacles = {
        "it has dropout": given["dropout_p"] != 0 or given.get("return_debug_mask"),
        "its heads are symbolic in width": not isinstance(width, int) or isinstance(scale, Node),
        "its k and v differ in their samples or heads": not all(spans(x.shape[:2], leading) for x in (k, v)),
        "it has a mask and is causal too": mask and given["is_causal"],
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    return Found(
        result,
        frozenset({node, *(user for user in node.users if user.target is operator.getitem)}),
        q,
        k,
        v,
        mask,
        operator=node,
        obstacle=obstacle,
        is_causal=given["is_causal"],
        scale=1.0 if obstacle else 1 / math.sqrt(max(width, 1)) if scale is None else scale,
    )
