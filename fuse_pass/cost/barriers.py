"""A kernel that Inductor cannot see into is split from its neighbours. This module counts what that costs."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch.fx import Node

from fuse_kernels.sizes import has_strides
from fuse_patterns.fx.nodes import (
    PAD_MODES,
    ancestors,
    aten,
    fake,
    has_bias,
    is_fusible,
    is_generated,
    is_tensor,
    is_view,
    memory_of,
    numel,
    readers,
    source,
)
from fuse_patterns.region.index_maps import is_move

from .model import BARRIER, Cost


@dataclass(frozen=True)
class Kernel:
    """A kernel stands in for `nodes`. It gives the `results`, of which the `ends` are new tensors."""

    nodes: frozenset[Node]
    inputs: Collection[Node]
    ends: Collection[Node]
    results: Collection[Node]
    elements: int  # Its largest result has this many elements,
    itemsize: int  # and each counts as this many bytes.
    preparing: Collection[Node] = ()  # It repeats these steps towards its operands.
    transposed: Collection[Node] = ()  # It reads these inputs from copies in another memory order.
    is_cheap: Callable[[Node], bool] = lambda _: True  # Inductor could compute that end again for less than a barrier.
    any_order: bool = False  # It writes its ends in whichever memory order a copy of them asks for.

    def barriers(self) -> tuple[Cost, Cost]:
        """Return the cost in front of the kernel, and that behind it."""
        computed = [node for node in set(map(memory_of, self.inputs)) if is_generated(node) or has_bias(node)]
        split_off = [node for node in computed if self.nodes.issuperset(self._consumers(node))]
        split_off += [node for node in self.transposed if node not in split_off]
        following = readers if self.any_order else lambda end: readers(end, reorders)
        feeding = [end for end in self.ends if all(map(is_generated, set(following(end)) - self.nodes))]
        read_again = [end for end in self.ends if end not in feeding and self._is_read_at_once(end)]
        if len(feeding) < len(self.results):  # A kernel runs anyway, and a later one would compute these again.
            feeding = [end for end in feeding if self.is_cheap(end) or not self._is_read_later(end)]
        behind = BARRIER * self._bytes(feeding) + self._bytes(read_again)
        return (
            Cost(BARRIER * self._bytes(split_off), launches=bool(split_off)),
            Cost(behind, launches=len(feeding) + bool(read_again)),
        )

    def _bytes(self, nodes: Iterable[Node]) -> int:
        """Small tensors stay in the cache, and do not count."""
        return self.itemsize * sum(numel(node) for node in nodes if 2 * numel(node) > self.elements)

    def _consumers(self, node: Node) -> Iterable[Node]:
        """Yield its readers. For one that only prepares an operand of the kernel, yield that one's."""
        for reader in readers(node):
            yield from self._consumers(reader) if reader in self.preparing else [reader]

    def _is_read_later(self, end: Node) -> bool:
        """Return whether a reader waits for a library call that follows the site, and so cannot share its kernel."""
        return self._wait_for_a_library(filter(is_generated, destinations([end]) - self.nodes))

    def _is_read_at_once(self, end: Node) -> bool:
        """Return whether Inductor would go on from these values in the kernel that stores them, as to a norm."""
        following = (node for node in set(readers(end)) - self.nodes if is_generated(node) and not _only_copies(node))
        return any(not self._wait_for_a_library([node]) for node in following)

    def _wait_for_a_library(self, nodes: Iterable[Node]) -> bool:
        first = min(self.results)
        awaited = ancestors(nodes, lambda given: given > first and is_tensor(given))
        return not all(is_generated(given) or is_view(given) or given in self.nodes for given in awaited)


def _only_copies(node: Node) -> bool:
    return is_move(node) or node.target in PAD_MODES or node.target is aten.copy_.default


def reorders(noop: Node) -> bool:
    """Return whether it is a copy into another memory order, which takes a kernel."""
    copies = noop.target is aten.clone.default and "memory_format" in noop.kwargs
    return copies and not has_strides(fake(noop), fake(source(noop)).stride())


def destinations(nodes: Iterable[Node], depth: int = 4) -> set[Node]:
    """Return their readers, and those that the values reach through a few copies."""
    found = {reader for node in nodes for reader in readers(node)}
    return found | destinations(filter(is_fusible, found), depth - 1) if depth else found
