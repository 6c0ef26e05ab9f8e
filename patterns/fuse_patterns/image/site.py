"""A site: a core, such as a norm, with the neighbours that one op can take in."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.fx import Node

from fuse_patterns.fx.nodes import can_wait, used_outside
from fuse_patterns.fx.pointwise import Expression, Operand, leaves
from fuse_patterns.fx.views import Views
from fuse_patterns.matchers.norms import Norm

from .epilogue import Chain
from .padding import Placement, placement_after
from .prologue import Sum, plain_input, sum_before


@dataclass(frozen=True)
class ImageSite:
    anchors: tuple[Node, ...]  # the core's operators; each is an entry of the report, with its line in the model
    total: Sum
    chain: Chain
    placement: Placement | None
    norm: Norm | None = None
    repeats: tuple[int, ...] = ()  # of an upsampling, which has no norm

    @property
    def end(self) -> Node:
        """Return the node that the op's first result replaces."""
        return self.placement.end if self.placement else self.chain.end

    @property
    def views(self) -> Views:
        """These views lead from the axes of `end` to the op's."""
        return () if self.placement else self.chain.views

    @property
    def nodes(self) -> frozenset[Node]:
        return self.total.nodes | self.chain.nodes | (self.placement.nodes if self.placement else frozenset())

    @property
    def shared(self) -> bool:
        """Return whether a value inside the core has a user outside, for which the core must still be computed."""
        return is_shared(self.chain)

    @property
    def operands(self) -> list[Operand]:
        return [self.total.x, *_operands([self.total.expression, *self.chain.statements])]


def is_shared(chain: Chain) -> bool:
    return used_outside(chain.nodes - {chain.end}, chain.nodes)


def _operands(expressions: Iterable[Expression]) -> list[Operand]:
    return [leaf for expression in expressions for leaf in leaves(expression) if isinstance(leaf, Operand)]


def with_neighbours(
    input: Node, views: Views, chain: Chain, viewed: Chain, tails: bool = True
) -> tuple[Sum, Chain, Placement | None]:
    """Return what can be absorbed around a core from `input` to `chain.end`, of which `viewed.end` is the last view.

    A neighbour is left out if one of the op's operands would have to wait for one of its results. `tails` says
    whether the op can return a result a second time, for other readers than its placement.
    """
    inputs = [operand.node for operand in _operands(chain.statements)]
    placement = None if viewed.views else placement_after(viewed.end)
    if placement and placement.tails and not tails:
        placement = None
    if placement:
        history = [placement.history] if placement.history else []
        if can_wait([chain.end], inputs + history, placement.end):
            chain, inputs = viewed, inputs + history
        else:
            placement = None
    total = sum_before(input, views, chain.nodes)
    if total and total.kept and not can_wait([total.kept], inputs, (placement or chain).end):
        total = None
    return total or plain_input(input, views), chain, placement
