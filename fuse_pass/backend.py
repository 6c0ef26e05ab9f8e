"""The `torch.compile` backend."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import fuse_kernels
import fuse_patterns
from fuse_kernels import hardware

from . import earlier_reads, lowering, pipeline
from . import torch_internals as internals
from .layout import uses_tf32
from .options import Options, split
from .report import Report, publish, recording


class FusedBackend:
    """A configured backend for `torch.compile`. An entry in `options=` overrides the argument of the same name.

    `force` rewrites every site, on any device, whether or not it pays. `disable` names families to leave alone,
    or `layout` for the channels-last step.
    """

    __name__ = "fuse_pass"

    def __init__(self, *, force: bool = False, disable: str | Iterable[str] = ()) -> None:
        self._options = Options().updated(force=force, disable=disable)

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = split(self._options, options or {})
        settings, training = internals.inductor_settings(mode, theirs), _wants_gradients(module)
        parts: list[Report] = []

        def run(graph: Graph) -> None:
            parts.append(pipeline.run(graph, ours, training))

        if ours.force or (not training and _has_supported_device(module)):
            lowering.register()
            key = _cache_key(ours, training)
            compiled = internals.compile_with_pass(module, inputs, settings, run, earlier_reads.restore, key)
        else:
            compiled = internals.compile_stock(module, inputs, settings)
        if recording() and not parts:  # a cache hit, or a graph that went to Inductor untouched
            internals.trace_only(module, inputs, settings, run)
        for part in parts:
            publish(part)
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        internals.reset_cuda_graphs()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FusedBackend) and self._options == other._options

    def __hash__(self) -> int:
        return hash(self._options)

    def __repr__(self) -> str:
        return f"FusedBackend(force={self._options.force}, disable={sorted(self._options.disable)})"


fused_backend = FusedBackend()


def analyse(module: GraphModule, inputs: Sequence[Any]) -> Report:
    """What `fused_backend` would report of a graph."""
    report, training = Report(), _wants_gradients(module)
    internals.trace_only(module, inputs, {}, lambda graph: report._extend(pipeline.run(graph, Options(), training)))
    return report


def _tensors(nodes: Iterable[torch.fx.Node]) -> list[torch.Tensor]:
    values = internals.tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _wants_gradients(module: GraphModule) -> bool:
    """Whether a result, or an input that is changed in place, needs a gradient."""
    results = _tensors(node for node in module.graph.output_node().all_input_nodes if node.op != "placeholder")
    changed = _tensors(module.graph.find_nodes(op="placeholder")) if torch.is_grad_enabled() else []
    return any(tensor.grad_fn is not None for tensor in results + changed)


def _has_supported_device(module: GraphModule) -> bool:
    return not all(map(hardware.unsupported, {tensor.device for tensor in _tensors(module.graph.nodes)}))


def _cache_key(options: Options, training: bool) -> str:
    """All that the pass depends on and Inductor's own key lacks."""
    return repr((_source_hash(), options.force, sorted(options.disable), training, uses_tf32()))


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for package in (__file__, fuse_patterns.__file__, fuse_kernels.__file__):
        for path in sorted(Path(package).parent.rglob("*.py")):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
