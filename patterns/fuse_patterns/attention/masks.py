"""The mask of an attention: what the graph proves of it, and the tensor that all layers make theirs from."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fuse_kernels.ir.nodes import Index, Var
from fuse_kernels.ops.attention.visible_blocks import HIDDEN
from fuse_kernels.sizes import same
from fuse_patterns.fx.nodes import aten, fake, source
from fuse_patterns.region.index_maps import broadcast

from .known_values import FALSE, TRUE, KnownValues
from .operands import Operand

NEGATIONS = (aten.bitwise_not.default, aten.logical_not.default)


@dataclass(frozen=True)
class Mask:
    """A mask is a bias, or else truth values that give a bias of 0 where they are not `inverted`, and of `fill`."""

    operand: Operand  # Its axes are samples, heads, queries and keys.
    fill: float = -math.inf
    inverted: bool = False

    @property
    def is_boolean(self) -> bool:
        return not self.operand.steps and fake(self.operand.node).dtype == torch.bool

    def earliest(self) -> "Mask":
        """Look behind what each layer does to the model's one mask: views, casts and `where(mask, 0, -inf)`."""
        keys = self.operand.axes[3]
        trail = [each for each in self.operand.trail() if keys in each.used or each == self.operand]
        operand = [each for each in trail if not (self.is_boolean and each.steps)][-1]
        mask, node = replace(self, operand=operand), operand.node
        if mask.is_boolean and node.target in NEGATIONS and fake(source(node)).dtype == torch.bool:
            return replace(mask, operand=replace(operand, node=source(node)), inverted=not self.inverted).earliest()
        if node.target is aten.where.self and not operand.steps and not mask.is_boolean:
            condition: Any = node.args[0]
            sides = list(map(KnownValues().number, node.args[1:]))
            inverted = sides[1] == 0
            zero, fill = sides[::-1] if inverted else sides
            truths = Operand(condition, broadcast(operand.index, condition), operand.axes)
            if zero == 0 and fill is not None and fill < 0 and keys in truths.used:
                return Mask(truths, fill, inverted).earliest()
        return mask

    def meaning(self) -> Literal["causal", "nothing"] | None:
        """Return what it hides at every call, if that is the keys behind each query, or nothing."""
        queries, keys = self.operand.axes[2:]
        if self._shows({}) is True:
            return "nothing"
        if not same(queries.extent, keys.extent):  # Libraries differ on where the diagonal then starts.
            return None
        distance = Index.of(Var("distance", keys.extent))
        up_to, behind = {queries: distance + keys}, {keys: distance + queries + 1}
        return "causal" if self._shows(up_to) is True and self._shows(behind) is False else None

    def _shows(self, assumed: dict[Var, Index]) -> bool | None:
        known = KnownValues(assumed)
        value = known.throughout(self.operand.node, self.operand.index)
        if value is None or self.operand.steps:
            return None
        if isinstance(value, Index):
            value = {FALSE: (self.fill, 0.0), TRUE: (0.0, self.fill)}[value][self.inverted]
        return True if value == 0 else False if value <= HIDDEN.value else None
