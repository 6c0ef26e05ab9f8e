"""What Inductor's current settings allow."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.fx import Graph

from fuse_kernels._torch.state import wants_batch_invariance

from . import imports

with imports.optional():
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V


JOINT_HOOK, POST_GRAD_HOOK = "joint_custom_pre_pass", "post_grad_custom_post_pass"
INLINING = ("associative_scan", "flex_attention", "flex_gemm", "foreach_map")  # their subgraphs
STATIC_LAUNCH = "static_launch_user_defined_triton_kernels"  # costs the host less than Triton's own launcher


def inductor_option_names() -> set[str]:
    return set(config._config)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_caches() -> Iterator[None]:
    with config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        yield


def why_no_passes() -> str | None:
    """Return which setting turns off a step that we need, as those of `mode="lite"` do."""
    skipped = [name for name in ("use_joint_graph_passes", "use_post_grad_passes") if not getattr(config, name)]
    skipped += [name for name in ("fallback_by_default", "selective_decompose") if getattr(config, name)]
    skipped += ["disabled_passes"] * any(
        hook in config.disabled_passes.lower() for hook in (JOINT_HOOK, POST_GRAD_HOOK)
    )
    return f"Inductor's option {skipped[0]} turns off a step that fuse_pass needs" if skipped else None


def why_no_sums() -> str | None:
    if wants_batch_invariance():
        return "batch_invariant is set, and both what we fuse and our order of summation depend on the number of rows"
    if any(getattr(config, name, False) for name in ("strict_pointwise", "strict_reduction")):
        return "Inductor's strict numerics are set, which our kernels keep only under fuse_pass.exact"
    return None


def why_no_sites(graph: Graph, exact: bool) -> str | None:
    """Return why no op of ours may stand in this graph, under the current config."""
    if name := _inlined_into(graph):
        return f"it lies inside {name}, which Inductor compiles as part of one kernel"
    return why_no_passes() or (None if exact else why_no_sums())


def _inlined_into(graph: Graph) -> str | None:
    """A subgraph does not know its caller, but each of its nodes names that operator, which it does not call itself."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    stacks = filter(None, (node.meta.get("source_fn_stack") for node in calls))
    callers = [{getattr(function, "__name__", None) for _, function in stack} for stack in stacks]
    inside = set(INLINING).intersection(*callers) - {getattr(node.target, "__name__", None) for node in calls}
    return min(inside, default=None) if callers else None


def optimises_layouts() -> bool:
    return config.layout_optimization


def moves_scalars_to_the_gpu() -> bool:
    """Return whether Inductor copies the inputs that are 0-d CPU tensors in front of a CUDA graph, if only ATen reads
    them.
    """
    return config.triton.cudagraphs and config.graph_partition


def inductor_prefers_channels_last(graph: Graph, training: bool) -> bool:
    """Return whether stock Inductor would make this graph's 2-D convolutions channels-last."""
    return GraphLowering.decide_layout_opt(graph.owning_module, is_inference=not training)


def generates_cpp() -> bool:
    return config.cpp_wrapper


def makes_a_package() -> bool:
    """Return whether AOTInductor is compiling. Its code runs with no Python, so it can call no op of ours."""
    return V.aot_compilation is True


def why_not_without_backend() -> str | None:
    """Only this process has our lowerings. The backend keeps Inductor's work here, which the pass alone cannot."""
    modes = sys.modules[compile_fx.__module__]
    if modes.fx_compile_mode is not modes.FxCompileMode.NORMAL:
        return "TORCHINDUCTOR_FX_COMPILE_MODE sends the graph elsewhere, so it needs backend='fuse_pass'"
    return None
