"""Channels-last from convolution to convolution, with eager's strides wherever strides can be seen."""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from fuse_kernels.sizes import dimension_order, has_strides, hint, is_dense, same
from fuse_pass._torch import fx_graph, settings, tensor_meta
from fuse_pass._torch.workarounds import buffer_layouts
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_pass.rewrite.convolution.layouts import Operands, in_two_dimensions, order_for_shuffle, shuffle_behind
from fuse_patterns.fx.nodes import (
    ancestors,
    arguments,
    aten,
    depends_on_data,
    escapes,
    fake,
    is_fusible,
    is_generated,
    is_tensor,
    is_view,
    numel,
    sees_memory,
    source,
    users,
)
from fuse_patterns.fx.views import axis_before, view_of

LAYOUT = "layout"  # its name in `disable`
REACH = 10  # nodes between a site and a convolution whose layout it takes
LONG = 32  # From this many positions in all, cuDNN transposes a 1-D filter of several taps, and slowly.


def convolutions(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.convolution.default)


def gains_from_channels_last(convolution: Node) -> bool:
    """cuDNN's tensor-core kernels are channels-last, and it transposes around them for any other layout."""
    result, weight = fake(convolution), fake(convolution.args[1])
    depthwise_2d = result.ndim == 4 and same(weight.shape[1], 1)
    tensor_cores = result.dtype in (torch.float16, torch.bfloat16) or (result.dtype == torch.float32 and uses_tf32())
    if result.ndim == 3:
        tensor_cores &= result.itemsize == 2 and not depends_on_data(convolution) and _is_long(convolution)
    return tensor_cores and (arguments(convolution)["groups"] == 1 or depthwise_2d)


def _is_long(line: Node) -> bool:
    """For a short 1-D convolution with a large filter, cuDNN may well have a kernel that takes it as it is."""
    weight, (samples, _, positions) = fake(line.args[1]), fake(line).shape
    has_taps = hint(weight.shape[2]) > 1 and hint(samples * positions) >= LONG
    return has_taps or numel(line) + numel(source(line)) >= hint(weight.numel())


def uses_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def library_settings() -> tuple[bool, bool]:
    """Return the settings of cuDNN that the layouts depend on."""
    return uses_tf32(), torch.backends.cudnn.enabled


def may_change_layouts() -> bool:
    """Without cuDNN a convolution takes ATen's kernels, which gain nothing and give other strides than are traced."""
    return torch.backends.cudnn.enabled and settings.optimises_layouts()


def _channel_axes(convolutions: Iterable[Node]) -> dict[Node, int]:
    """Follow the channels back from each convolution's input, and return the axis that they are in each tensor."""
    axes: dict[Node, int] = {}
    pending = [(source(node), 1) for node in convolutions]
    while pending:
        node, axis = pending.pop()
        if (
            node in axes
            or node.op != "call_function"
            or node.target is aten.convolution.default
            or depends_on_data(node)
        ):
            continue
        axes[node], shape = axis, tensor_meta.tensors_in(fake(node))[0].shape
        if view := view_of(node):
            pending += [(source(node), earlier) for earlier in [axis_before(view, axis)] if earlier is not None]
            continue
        for given in node.all_input_nodes:
            tensors = tensor_meta.tensors_in(fake(given))
            if tensors and tensors[0].ndim == len(shape) and same(tensors[0].shape[axis], shape[axis]):
                pending.append((given, axis))
    return axes


def _has_returned_view(node: Node) -> bool:
    views = filter(is_view, node.users)
    return any(node.graph.output_node() in view.users or _has_returned_view(view) for view in views)


class Layout:
    """Which convolutions are channels-last: `ours` by our choice, `all` with those by Inductor's."""

    def __init__(self, graph: Graph, may_change: Callable[[Node], bool], training: bool) -> None:
        found = convolutions(graph)
        self.may_change = may_change
        planar = any(fake(node).ndim == 4 for node in found)
        self.inductor_converts = planar and settings.inductor_prefers_channels_last(graph, training)
        self.eager_orders: dict[Node, list[int]] = {}
        self.ours: set[Node] = set()
        self.all: set[Node] = set()
        for node in found:
            self._add(node, may_change(node))
        self.has_site = self.inductor_converts and any(map(shuffle_behind, self.ours))

    def _add(self, convolution: Node, may_change: bool) -> None:
        self.eager_orders[convolution] = dimension_order(fake(source(convolution)))
        if may_change and gains_from_channels_last(convolution):
            self.ours.add(convolution)
        if convolution in self.ours or (self.inductor_converts and fake(convolution).ndim == 4):
            self.all.add(convolution)

    def replace(self, old: Node, new: Node) -> None:
        """A site has asked for a convolution in another form, or of a kernel that reads channels-last."""
        if new.target is aten.convolution.default:
            self._add(new, self.may_change(old))
        else:
            self.all.add(source(new))
        self.ours.discard(old)
        self.has_site = True

    def feeds_convolution(self, node: Node) -> bool:
        return self._near(node, users)

    def follows_convolution(self, node: Node) -> bool:
        return node in self.all or self._near(node, lambda n: filter(is_tensor, n.all_input_nodes))

    def _near(self, start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
        reached = {start}
        for _ in range(REACH):
            reached = {other for node in reached for other in neighbours(node)}
            if reached & self.all:
                return True
            reached = {node for node in reached if is_fusible(node) or is_view(node)}
        return False

    def is_worth_applying(self) -> bool:
        """With no site and no shuffle, 2-D convolutions and a lone other one are as well off with Inductor."""
        return bool(self.ours) and (self.has_site or sum(fake(node).ndim != 4 for node in self.ours) > 1)

    def convert(self, builder: GraphBuilder) -> int:
        """Make our convolutions channels-last, and return their number."""
        scattered = set(filter(self._follows_a_contiguous_norm, self.ours - builder.erased))
        self.ours, self.all = self.ours - scattered, self.all - scattered
        chosen, stored = sorted(self.ours - builder.erased), Operands(builder)
        for node, axis in _channel_axes(chosen).items():
            if is_tensor(node) and is_generated(node) and not escapes(node):
                buffer_layouts.mark(node, axis)
        for convolution in chosen:
            order_for_shuffle(builder, convolution)
            x, weight = (stored.of(convolution, index) for index in (0, 1))
            if fake(convolution).ndim == 3:
                self.all.add(in_two_dimensions(builder, convolution, x, weight))
            else:
                builder.set_argument(convolution, 0, x)
                builder.set_argument(convolution, 1, weight)
        return len(chosen)

    def _follows_a_contiguous_norm(self, convolution: Node) -> bool:
        """Inductor's GroupNorm would go along the positions, and scatter its stores."""
        inlined = ancestors([convolution], is_generated) if fake(convolution).ndim == 3 else ()
        norms = (node for node in inlined if node.target is aten.native_group_norm.default)
        return not all(self.follows_convolution(source(norm)) for norm in norms)

    def propagate(self, builder: GraphBuilder) -> None:
        """Bring the strides of fake values up to date, and restore eager's where they must not change."""
        has_acted = self.has_site or self.is_worth_applying()
        for node in list(builder.graph.nodes):
            if node in builder.stale and node.op == "call_function":
                self._refresh(builder, node)
            if (order := builder.visible.get(node)) is None:
                continue
            # Inductor may store what it computes as its neighbours are stored, and then copy each returned view apart.
            if not is_dense(fake(node), order) or (has_acted and is_generated(node) and _has_returned_view(node)):
                self._pin(builder, node, order)

    def _refresh(self, builder: GraphBuilder, node: Node) -> None:
        order = self.eager_orders.get(node)
        if order and node not in self.all and dimension_order(fake(source(node))) != order:
            node.update_arg(0, builder.restride(node, source(node), order))
        if node.target in (aten.view.default, aten._unsafe_view.default) and not _is_still_a_view(node):
            node.target = aten.reshape.default  # which copies if it has to
        old = tensor_meta.tensors_in(fake(node))
        if old and not node.meta.get("unbacked_bindings") and (is_view(node) or not sees_memory(node)):
            node.meta["val"] = fx_graph.evaluate(node)
            new = tensor_meta.tensors_in(fake(node))
            if is_view(node) or not all(has_strides(a, b.stride()) for a, b in zip(old, new, strict=True)):
                builder.stale.update(node.users)

    def _pin(self, builder: GraphBuilder, node: Node, order: list[int]) -> None:
        """Only the output reads the copy if it alone needs it. Otherwise all do, as an op may write it in place."""
        everyone = list(node.users)
        seeing = [user for user in everyone if sees_memory(user) or (is_view(user) and escapes(user))]
        pinned = builder.restride(node.next, node, order)
        for user in seeing if all(user.op == "output" for user in seeing) else everyone:
            user.replace_input_with(node, pinned)
            builder.stale.add(user)


def _is_still_a_view(node: Node) -> bool:
    """Inductor's patterns for written-out attention ask for `view`, and would miss a `reshape`."""
    return not depends_on_data(node) and fx_graph.can_view(fake(source(node)), fake(node).shape)
