"""The interface between a fusion and the driver.

A fusion only reads the graph. It describes what it found, and the driver decides, edits, verifies and reports.
"""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch.fx import Node

from ._torch import op_names
from .cost.model import Estimate
from .passes.channels_last import Layout
from .rewrite.builder import GraphBuilder

Anchors: TypeAlias = tuple[tuple[str, Node], ...]  # A site's entries in the report are each a family and a node.
_SETS_OF_OPS = ("roots", "keep_whole")


@dataclass
class Context:
    """A matcher may know this much of the pass, beside the graph."""

    claimed: set[Node]  # No match may take these nodes in.
    layout: Layout
    disabled: frozenset[str]
    exact: bool
    training: bool
    forced: bool  # Of several ways to rewrite a site, the one that goes furthest is wanted, whether it pays or not.
    memo: dict[Any, Any] = field(default_factory=dict)  # A fusion may keep here what it has learnt of this graph.


class Site(abc.ABC):
    """A fusion has found a part of the graph that it could replace."""

    nodes: Collection[Node]  # The rewrite does away with these nodes.
    anchors: Anchors = ()  # With none, the site is one entry of its fusion's name, at the node that was matched.
    guests: Anchors = ()  # These are entries of other families too, but only if the site is fused.
    reserved: Collection[Node] = ()  # If it is left, no other site takes these in: a pattern of Inductor's may.
    description: str = ""  # The report says so what the rewrite does. No decision reads it.
    exact = False  # The rewrite has eager's bits.
    rounds_again = False  # It rounds an operand that the graph takes as it is, and `verify` allows for that.
    differentiable = False  # The rewrite pays in a graph with gradients too, since it edits the backward pass.
    is_final = False  # No later fusion looks at the nodes that it emits, which would be phantom sites in the report.
    is_listed = True  # The report has an entry for it. One that only clears the way for another site has none.
    can_merge = False  # The site waits for its fusion's next one, with which it may share a launch.

    @property
    def claims(self) -> Collection[Node]:
        """No other site may take these nodes in, once this one is fused or disabled."""
        return self.nodes

    @abc.abstractmethod
    def estimate(self) -> Estimate | str:
        """Return what the rewrite saves and costs in the graph as it is now, or why it cannot be done at all."""

    @abc.abstractmethod
    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        """Add the new nodes. Return each old node that is to be replaced, with its replacement."""

    def replace(self, builder: GraphBuilder, replacements: Sequence[tuple[Node, Node]]) -> None:
        for old, new in sorted(replacements, reverse=True):
            builder.replace(old, new)

    def merged(self, later: "Site") -> "Site | None":
        """Return both sites as one, if they are better off in one launch."""
        return None

    def is_current(self, builder: GraphBuilder) -> bool:
        """Return whether the site still stands after an earlier one was replaced. If not, it is matched again."""
        return False


@dataclass
class Declined(Site):
    """A matcher returns this for a site that it cannot rewrite. The report gives the reason."""

    reason: str
    nodes: Collection[Node] = ()
    description: str = ""
    anchors: Anchors = ()

    def estimate(self) -> str:
        return self.reason

    def emit(self, builder: GraphBuilder) -> Sequence[tuple[Node, Node]]:
        raise AssertionError("a declined site is never rewritten")


@dataclass(frozen=True)
class NearMiss:
    """A user could take this for a site. It is reported unless some site has its node."""

    family: str
    node: Node
    description: str
    reason: str


@dataclass(frozen=True)
class Fusion:
    """The driver calls `match(node, context)` on each call of one of the `roots`, or of any op if there are none.

    `name` stands in the report and in `disable`. `match` returns a `Match`, a `Declined`, or None if it sees no site.
    """

    name: str
    match: Callable[[Node, Context], Site | None]
    roots: Collection[Any] = ()
    keep_whole: Collection[Any] = ()  # The backend does not decompose these ops until the pass has run.
    other_names: tuple[str, ...] = ()  # Its sites may be reported under these families too.
    near_miss: Callable[[Node], NearMiss | None] | None = None
    note: str = ""  # If it has one, its sites are not listed. The report has this line, with their number for {}.

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f"the name of a fusion must be one word, such as 'bias_gelu', not {self.name!r}")
        if not callable(self.match):
            raise TypeError(f"the match of the fusion {self.name} must be a function, not {self.match!r}")
        for name in _SETS_OF_OPS:
            ops = getattr(self, name)
            if not isinstance(ops, Collection) or any(not callable(op) or hasattr(op, "overloads") for op in ops):
                raise TypeError(f"{name} of the fusion {self.name} must list overloads, as [aten.add.Tensor] does")
            object.__setattr__(self, name, frozenset(ops))

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.other_names

    def __getstate__(self) -> dict[str, Any]:
        """A serving engine pickles its settings. An op cannot be pickled, so its name stands in for it."""
        return vars(self) | {name: [*map(op_names.name_or_op, getattr(self, name))] for name in _SETS_OF_OPS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: frozenset(map(op_names.op, state[name])) for name in _SETS_OF_OPS})
