"""Every use of a private torch API, so that an upgrade breaks this file alone."""

import contextlib
import contextvars
import copy
import functools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
import torch.utils._pytree as pytree
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuse_kernels.plan import TRITON_OPTIONS
from fuse_kernels.sizes import dense_strides, hint, same, same_shape
from fuse_kernels.torch_internals import has_our_op, never_inline, wants_batch_invariance
from fuse_patterns.nodes import PAD_MODES

_missing: ImportError | None = None
try:  # stock Inductor needs none of these
    from torch._C._dynamo import eval_frame
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import convert_frame, pgo, symbolic_convert
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.utils import ExactWeakKeyDictionary, get_compilation_metrics, graph_break_reasons
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2 as functionalised
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
    from torch._inductor import async_compile, ir, lowering
    from torch._inductor.codegen.wrapper import AllocateLine
    from torch._inductor.compile_fx import FxCompileMode
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.graph import GraphLowering
    from torch._inductor.utils import convert_shape_to_symint
    from torch._inductor.virtualized import V
    from torch._prims_common import are_strides_like_channels_last_or_false, suggest_memory_format
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis
except ImportError as error:
    _missing, CustomGraphPass = error, object  # type: ignore[assignment, misc]

aten = torch.ops.aten
tree_leaves = pytree.tree_leaves
Step = Callable[[Graph], None]
HOOKS = ("joint_custom_pre_pass", "post_grad_custom_post_pass")
INLINING = ("associative_scan", "flex_attention", "flex_gemm", "foreach_map")  # their subgraphs
STATIC_LAUNCH = "static_launch_user_defined_triton_kernels"  # costs the host less than Triton's own launcher


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def modules_of(model: Any) -> list[torch.nn.Module]:
    """Of a module or a method of one. A function has none that can be seen."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, torch.nn.Module) else []


# Options and compilation


def require_all() -> None:
    if _missing:
        raise ImportError(f"torch {torch.__version__} lacks a private API that fuse_pass needs: {_missing}")


def is_control_flow(error: Exception) -> bool:
    """Whether Dynamo raised it to start again or to give up, and must see it."""
    return isinstance(error, RestartAnalysis | SkipFrame)


def inductor_option_names() -> set[str]:
    return set(config._config)  # type: ignore[attr-defined]


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


KEPT_WHOLE = {
    *(aten.native_group_norm.default, aten.native_layer_norm.default, aten._fused_rms_norm.default),
    *(aten.silu.default, aten.addcmul.default, *PAD_MODES),
}


_TRACING_WHOLE = contextvars.ContextVar("fuse_pass_tracing_whole", default=False)


def _group_norm_in_its_format(x: torch.Tensor, *args: Any) -> Any:
    """The whole op, with its input's memory format as in eager. Under torch 2.14 its fake result is contiguous."""
    if _TRACING_WHOLE.get():
        return NotImplemented
    token = _TRACING_WHOLE.set(True)
    try:
        result, *statistics = aten.native_group_norm.default(x, *args)
    finally:
        _TRACING_WHOLE.reset(token)
    return result.contiguous(memory_format=suggest_memory_format(x)), *statistics


class _Decompositions(dict):
    """Inductor's table, less the ops to match whole, or with `only` those. Newer releases pickle it into a key."""

    def __init__(self, only: Collection[str] | None = None) -> None:
        super().__init__((op, rule) for op, rule in select_decomp_table().items() if op not in KEPT_WHOLE)
        self.only = only and sorted(only)
        for op in list(self) if only else ():
            name = op.__name__.split(".")[0]
            if name == "arange":
                self[op] = functools.partial(_of_integers, self[op])
            elif name == "cat":
                self[op] = functools.partial(_unless_channels_last, self[op])
            elif name not in only:  # type: ignore[operator]
                del self[op]
        self[aten.native_group_norm.default] = _group_norm_in_its_format
        if only:
            self[aten.view.default] = _view_with_eagers_strides

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return _Decompositions, (self.only,)


def _of_integers(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    whole = all(isinstance(arg, int | torch.SymInt) for arg in args)
    return (
        rule(*args, **kwargs) if whole and not (kwargs.get("dtype") or torch.long).is_floating_point else NotImplemented
    )


def _unless_channels_last(rule: Callable[..., Any], tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """In eager a `cat` is contiguous unless all its inputs count as channels-last. Inductor's rule follows neither."""
    result = NotImplemented if all(map(counts_as_channels_last, tensors)) else rule(tensors, *args, **kwargs)
    return result if result is NotImplemented else _strictly_contiguous(result)


def _strictly_contiguous(x: torch.Tensor) -> torch.Tensor:
    """`contiguous` leaves the stride of an axis of size 1 as it is, though it may make `x` count as channels-last."""
    shape, strides = _hints(x)
    if None in shape + strides or strides == dense_strides(shape, range(x.ndim)):
        return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def _view_with_eagers_strides(x: torch.Tensor, shape: Sequence[Any]) -> Any:
    """In eager an axis of size 1 gets the stride that `unsqueeze` would give it, and in tracing often another.

    That stride decides whether a convolution takes its input as channels-last, and so the order of later sums.
    """
    if free_unbacked_symbols(x):
        return NotImplemented
    with disable_proxy_modes_tracing():
        traced = x.view(shape)
        last = max((dim for dim, size in enumerate(traced.shape) if not same(size, 1)), default=0)
        ones = [dim for dim in range(last) if same(traced.shape[dim], 1)]
        steps = [traced.shape[dim + 1] * traced.stride(dim + 1) for dim in ones]
        if same(traced.numel(), 0) or same_shape([traced.stride(dim) for dim in ones], steps):
            return NotImplemented
    result = x.view([size for dim, size in enumerate(shape) if dim not in ones])
    for dim in ones:
        result = result.unsqueeze(dim)
    return result


class _ChainedPass(CustomGraphPass):
    """Steps of ours, around the user's own pass for that hook."""

    def __init__(self, before: Sequence[Step], key: str | None, theirs: Any, after: Sequence[Step]) -> None:
        self.before, self.key, self.after = before, key, after
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)

    def __call__(self, graph: Graph) -> None:
        for step in (*self.before, *self.theirs, *self.after):
            step(graph)

    def __deepcopy__(self, memo: object) -> "_ChainedPass":
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (repr(self.uuid()),)  # configs are pickled for logs and cache keys, never to be run

    def uuid(self) -> Any:
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        return (self.key, *keys) if self.key and all(keys) else None  # a pass with no key turns the caches off


class Steps(NamedTuple):
    """`run` edits each functional ATen graph. `finish` follows Inductor's passes, and `last` the user's too."""

    run: Step
    finish: Sequence[Step] = ()
    last: Sequence[Step] = ()
    decomposed: Collection[str] | None = None  # the names of the only ops to decompose


class _Traced(BaseException):
    """Carries a graph out of AOTAutograd, past the handlers that count an Exception as a failed compilation."""


class Inductor(torch._TorchCompileInductorWrapper):
    """What `backend="inductor"` stands for, made of the same arguments. A call compiles with stock Inductor."""

    def __init__(self, mode: str | None = None, options: dict[str, Any] | None = None, **naming: Any) -> None:
        super().__init__(mode, options, None, **naming)
        self.naming = {f"compile_region_{key}": name for key, name in naming.items()}

    def patched(self, settings: Mapping[str, Any]) -> "Inductor":
        other = copy.copy(self)
        other.config = self.config | dict(settings)
        return other

    def why_no_passes(self) -> str | None:
        with config.patch(self.config):
            return _why_no_passes()

    def why_no_sites(self) -> str | None:
        with config.patch(self.config):
            return _why_no_passes() or _why_no_sums()

    def with_pass(self, module: GraphModule, inputs: Sequence[Any], steps: Steps, key: str | None) -> Any:
        """The steps run unless a cache has `key`."""
        patches = {STATIC_LAUNCH: True} | self.config
        first = [steps.run] + [decompose_kept_whole] * (not steps.decomposed)  # as the user's pass expects the graph
        for hook, (before, after) in zip(HOOKS, [(first, ()), (steps.finish, steps.last)], strict=True):
            patches[hook] = _ChainedPass(before, key, self.config.get(hook, getattr(config, hook)), after)
        with config.patch(self.config):
            decompositions = _Decompositions(steps.decomposed)
        return compile_fx(module, inputs, _compile_traced, patches, decompositions, **self.naming)

    def trace_only(self, module: GraphModule, inputs: Sequence[Any], steps: Steps | None) -> None:
        """Call `steps.run` on the graphs that `with_pass` would give it. With none, trace as Inductor does."""

        def visit(traced: GraphModule, *_: Any, **__: Any) -> Any:
            for part in reversed(list(traced.modules())):
                if steps and isinstance(part, GraphModule):
                    steps.run(part.graph)
            raise _Traced

        with config.patch(self.config), enable_python_dispatcher(), contextlib.suppress(_Traced):
            table = _Decompositions(steps.decomposed) if steps else select_decomp_table()
            options = {"decompositions": table, "keep_inference_input_mutations": True}
            aot_autograd(fw_compiler=visit, partition_fn=visit, **options)(module, inputs)

    def refusal(self, module: GraphModule, inputs: Sequence[Any]) -> Exception | None:
        """The error with which torch fails to trace the graph, with nothing of ours in the way."""
        try:
            return None if _missing else self.trace_only(module, inputs, None)  # type: ignore[func-returns-value]
        except Exception as error:
            return error


def _compile_traced(*args: Any, **kwargs: Any) -> Any:
    """Inductor's work on one ATen graph. It stays in this process, which alone has our hooks and lowerings."""
    modes: Any = {"fx_compile_mode": FxCompileMode.NORMAL, "fx_compile_async": False, "fx_compile_progressive": False}
    with convert_frame.compile_lock, mock.patch.multiple(compile_fx.__module__, **modes), _freeing_at_once():
        return compile_fx_inner(*args, **kwargs)


def _freeing_at_once() -> Any:
    """Around our ops, a large buffer is freed when it dies, and not held for a later one of its size.

    Inductor holds it wherever that stays below its estimate of the peak. The estimate counts a buffer that is changed
    in place twice, so the real peak grows, by more or less as the launches happen to fall.
    """
    stock = AllocateLine.should_reuse_buffer

    def should_reuse_buffer(line: Any, freed: Any, size: int) -> bool:
        held = line.scheduler_node_index > freed.scheduler_node_index + 1
        large = held and size > max(line.wrapper.estimate_peak.overall_peak_memory // 64, 2**20)
        return stock(line, freed, size) and not (large and has_our_op(V.graph.module.graph))  # type: ignore[arg-type]

    return mock.patch.object(AllocateLine, "should_reuse_buffer", should_reuse_buffer)


def _why_no_passes() -> str | None:
    """Under the current config, as under `mode="lite"`."""
    skipped = [name for name in ("use_joint_graph_passes", "use_post_grad_passes") if not getattr(config, name)]
    skipped += [name for name in ("fallback_by_default", "selective_decompose") if getattr(config, name)]
    skipped += ["disabled_passes"] * any(hook in config.disabled_passes.lower() for hook in HOOKS)
    return f"Inductor's option {skipped[0]} turns off a step that fuse_pass needs" if skipped else None


def _why_no_sums() -> str | None:
    if wants_batch_invariance():
        return "batch_invariant is set, and both what we fuse and our order of summation depend on the number of rows"
    if any(getattr(config, name, False) for name in ("strict_pointwise", "strict_reduction")):
        return "Inductor's strict numerics are set, which our kernels keep only under fuse_pass.exact"
    return None


def why_no_sites(graph: Graph, exact: bool) -> str | None:
    """Why no op of ours may stand in this graph, under the current config."""
    if name := _inlined_into(graph):
        return f"it lies inside {name}, which Inductor compiles as part of one kernel"
    return _why_no_passes() or (None if exact else _why_no_sums())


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
    """Whether Inductor copies the inputs that are 0-d CPU tensors in front of a CUDA graph, if only ATen reads them."""
    return config.triton.cudagraphs and config.graph_partition


def for_aot_compile(compiled: Any) -> Any:
    """Under `aot_compile`, torch 2.11 wraps the result in this way for its own backends alone."""
    wanted = not _missing and torch._functorch.config.force_autograd_cache and getattr(compiled, "serialize", None)
    return BundledAOTAutogradSerializableCallable(compiled) if wanted else compiled


def was_written(fake: torch.Tensor) -> bool:
    """Whether the graph that Dynamo traced with this fake input changes it in place."""
    return fake.is_inference() or fake._version > 0


def address(tensor: torch.Tensor) -> int:
    """Of its first element. A subclass that wraps other tensors, as DTensor does, has its offset in place of one."""
    return tensor.storage_offset() * tensor.itemsize if is_traceable_wrapper_subclass(tensor) else tensor.data_ptr()


_REPLACING_STATE = threading.RLock()


@contextlib.contextmanager
def leaving_no_trace(model: Any, keep_compiled: bool) -> Iterator[None]:
    """Compilations inside neither meet the recompile limit nor make later ones' shapes dynamic.

    Afterwards Dynamo forgets the functions that they met, so that its limit is not used up. It can only forget all
    that it has of a function; with `keep_compiled` it keeps those that had been compiled before.
    The parts of `model` that were compiled in place are as if they were not.
    """
    with _REPLACING_STATE:
        parts = {part: part._compiled_call_impl for part in modules_of(model) if part._compiled_call_impl}
        known, met = convert_frame.input_codes, convert_frame.Tracker()
        kept = {id(code) for code in _alive(known) if keep_compiled and eval_frame._debug_get_cache_entry_list(code)}
        state, pgo._CODE_STATE, convert_frame.input_codes = pgo._CODE_STATE, None, met
        try:
            for part in parts:
                part._compiled_call_impl = None
            with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
                yield
        finally:
            pgo._CODE_STATE, convert_frame.input_codes = state, known
            for part, compiled in parts.items():
                part._compiled_call_impl = compiled
            with convert_frame.compile_lock:
                for code in _alive(met):
                    known.add(code)
                    if id(code) not in kept:
                        eval_frame.reset_code(code)


@contextlib.contextmanager
def without_caches() -> Iterator[None]:
    with config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        yield


def _alive(tracker: Any) -> list[Any]:
    return [code for reference in tracker.seen if (code := reference())]


def run_frame_in_python(reason: str) -> NoReturn:
    """From a backend: the function itself, and not Dynamo's graph of it. The functions that it calls are compiled."""
    raise SkipFrame(reason)


def must_compile_frame() -> bool:
    """From a backend. With `fullgraph`, newer releases raise after a call in which they compiled nothing."""
    tracer = _tracer()
    return bool(tracer and tracer.one_graph and hasattr(eval_frame, "set_fullgraph_compiled_frame_count"))


def break_after(module: GraphModule) -> list[tuple[str, str]]:
    """The line and the cause of the graph break that ended Dynamo's graph, if one did."""
    return _break_at(getattr(module, "compile_subgraph_reason", None))


def _break_at(end: Any) -> list[tuple[str, str]]:
    frames = end.user_stack[-1:] if end and end.graph_break else []
    return [(f"{frame.filename}:{frame.lineno}", _cause(end.reason)) for frame in frames]


def _cause(reason: str) -> str:
    if builtin := re.search(r"how to trace builtin operator (`\w+`)", reason):
        return f"A call of {builtin[1]} that Dynamo cannot trace"
    return "Data-dependent branching" if reason.startswith("generic_jump") else reason.strip().partition("\n")[0]


def keep_whole(module: GraphModule) -> None:
    """From a backend: if this graph is a whole function, `tensor == "text"` will not break it when it is traced again.

    Before torch 2.13 it does, which splits a video VAE's decoder once its frame cache holds tensors in place of
    markers. Only an input is compared so: a trace that made the tensor itself would go on to unroll every frame.
    """
    tracer = None if torch.__version__ >= "2.13" else _tracer()
    if tracer and not break_after(module):
        backends, backend = _whole_functions().get(tracer.f_code, []), _backend_of(tracer)
        _whole_functions()[tracer.f_code] = backends if backend in backends else [*backends, backend]


def _tracer() -> Any:
    """From a backend: the one that made the graph, if Dynamo is the caller."""
    return None if _missing else getattr(symbolic_convert.tls, "current_tx", None)


def _backend_of(tracer: Any) -> Any:
    return torch._dynamo.eval_frame.innermost_backend(tracer.output.compiler_fn)


@functools.cache
def _whole_functions() -> Any:
    """For each function's code, the backends under which Dynamo traces the comparison as `"text" == tensor`."""
    whole, equal = ExactWeakKeyDictionary(), symbolic_convert.compare_op_handlers["=="]

    def either_way(tracer: Any, operands: Sequence[Any], kwargs: Any) -> Any:
        backends = whole.get(tracer.output.root_tx.f_code)
        if backends and _backend_of(tracer) in backends:
            left, right = (operand.realize() for operand in operands)
            marker = right.is_python_constant() and type(right.as_python_constant()) in (str, type(None))
            if marker and left.is_tensor() and left.source and left.python_type() in (torch.Tensor, torch.nn.Parameter):
                operands = [right, left]
        return equal(tracer, operands, kwargs)

    symbolic_convert.compare_op_handlers["=="] = either_way
    return whole


class CompilationLog:
    """A reader of Dynamo's lists of its last compilations and of its graph breaks, which all threads share."""

    def __init__(self) -> None:
        self.seen, self.breaks = self._entries(), self._breaks()

    def _entries(self) -> dict[int, Any]:
        return {} if _missing else {id(entry): entry for entry in get_compilation_metrics()}

    def _breaks(self) -> dict[int, Any]:
        return {} if _missing else {id(end): end for end in graph_break_reasons}

    def new_breaks(self) -> list[tuple[str, str]]:
        """The line and the cause of each graph break since the last call, once for each function that met it."""
        old, self.breaks = self.breaks, self._breaks()
        return [found for key, end in self.breaks.items() if key not in old for found in _break_at(end)]

    def new_failures(self) -> list[tuple[str, str]]:
        """The line and the cause for each function that Dynamo has given up since the last call."""
        old, self.seen = self.seen, self._entries()
        frames = {str(entry.compile_id).partition("/")[0]: entry for entry in self.seen.values() if entry.co_filename}
        found = []
        for entry in (entry for key, entry in self.seen.items() if key not in old and entry.fail_reason):
            frame = frames.get(str(entry.compile_id).partition("/")[0])  # an entry of the recompile limit has no file
            function = f"{frame.co_filename}:{frame.co_firstlineno}" if frame else "unknown:0"
            place = (
                entry.fail_user_frame_filename and f"{entry.fail_user_frame_filename}:{entry.fail_user_frame_lineno}"
            )
            found.append((place or function, _cause(entry.fail_reason)))
        return found


def register_backend(name: str, backend: Any) -> None:
    """An installed package has an entry point for this; a checkout on the path does not."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name)


@property  # type: ignore[misc]
def _get_compiler_config(wrapper: Any) -> Any:
    """Torch asks only its own backend for this. For another one than ours, the attribute is still missing."""
    return functools.partial(wrapper.compiler_fn.inductor_settings, **wrapper.kwargs)


if not hasattr(torch._TorchCompileWrapper, "get_compiler_config"):
    torch._TorchCompileWrapper.get_compiler_config = _get_compiler_config  # type: ignore[attr-defined]


def _hints(x: torch.Tensor) -> list[list[Any]]:
    """Of the shape and the strides, with None for one that depends on the data. Hints add no guard."""
    return [list(map(hint, sizes)) for sizes in (x.shape, x.stride())]


def counts_as_channels_last(x: torch.Tensor) -> bool:
    """For the operators that choose a memory format by their input's strides, those of axes of size 1 included."""
    shape, strides = _hints(x)
    return None not in shape + strides and are_strides_like_channels_last_or_false(shape, strides)


def inductor_prefers_channels_last(graph: Graph) -> bool:
    """Whether stock Inductor would make this graph's 2-D convolutions channels-last."""
    return GraphLowering.decide_layout_opt(graph.owning_module, is_inference=True)


# Editing graphs


def backward_nodes(graph: Graph) -> set[Node]:
    """Those of a joint graph that the partitioner must be able to keep out of the forward pass."""
    found: set[Node] = set()
    for node in graph.nodes:
        tangent = node.op == "placeholder" and "tangents" in node.name
        if tangent or "backward" in node.meta.get("partitioner_tag", "") or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Run ops on these fake values, as the graph's own were run."""
    mode = torch._guards.detect_fake_mode(tree_leaves(values)) or contextlib.nullcontext()
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def mutated(name: str, targets: Sequence[Node]) -> dict[str, Any]:
    """How `functionalised` is told of an argument that is a list of whole tensors to write to."""
    places = {f"_{name}_{place}_base_index": place for place in range(len(targets))}
    return {f"_{name}_length": len(targets), **places, "_all_bases": list(targets)}


def mutated_by(node: Node) -> list[Node]:
    """The tensors that a call of `functionalised` writes to."""
    return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]


def written_base(part: Node) -> Node | None:
    """If this part of a call of `functionalised` is the new state of a tensor, that tensor."""
    call: Any = part.args[0]
    if call.target is not functionalised:
        return None
    first = len(call.meta["val"]) - len(bases := mutated_by(call))  # the op's own results come first
    return dict(enumerate(bases, first)).get(part.args[1])  # type: ignore[arg-type]


def size_node(graph: Graph, size: torch.SymInt) -> Any:
    """Compute `size` from the graph's inputs, at the insertion point. The new nodes have no values yet."""
    tracer, symbols = torch.fx.proxy.GraphAppendingTracer(graph), {}
    for node in graph.find_nodes(op="placeholder"):
        given = node.meta.get("val")
        if isinstance(given, torch.SymInt):
            symbols[given.node.expr] = torch.fx.Proxy(node, tracer)
    for node in graph.find_nodes(op="placeholder"):
        for dim, known in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(known, torch.SymInt) and known.node.expr in size.node.expr.free_symbols - symbols.keys():
                symbols[known.node.expr] = torch.fx.Proxy(graph.call_function(aten.sym_size.int, (node, dim)), tracer)
    result = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
    return getattr(result, "node", result)


def decompose_kept_whole(graph: Graph) -> None:
    """Give Inductor the ops that were not matched as it would have had them."""
    table = select_decomp_table()
    for node in [node for op in KEPT_WHOLE & table.keys() for node in graph.find_nodes(op="call_function", target=op)]:
        inputs = node.all_input_nodes

        def call(*values: Any, node: Node = node, inputs: list[Node] = inputs) -> Any:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).get)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        values = [given.meta["val"] for given in inputs]
        with faking(values):
            distinct = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
            traced = make_fx(call, table)(*distinct).graph
        traced.eliminate_dead_code()
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        inherited = {key: item for key, item in node.meta.items() if key not in ("val", "tensor_meta")}
        with graph.inserting_before(node):
            results = graph.graph_copy(traced, copies)
        for made in set(copies.values()) - set(inputs):
            made.meta = inherited | made.meta
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
        else:
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
                graph.erase_node(user)
        graph.erase_node(node)


# Lowering


def register_lowering(overload: Any, lower: Callable[..., Any]) -> None:
    """Under our pass, whose key covers the kernels' source, `lower` handles the op. Otherwise it is called whole."""
    called_whole = lowering.fallback_handler(overload, add_to_fallback_set=False)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        ours = isinstance(config.joint_custom_pre_pass, _ChainedPass)
        lowered = lower(*args, **kwargs) if ours else None
        return called_whole(*args, **kwargs) if lowered is None else lowered

    lowering.register_lowering(overload, type_promotion_kind=None)(dispatch)
    lowering.add_layout_constraint(overload, None)  # type: ignore[arg-type]  # the ops take any strides


def tell_workers_of_static_launch() -> None:
    """The process that builds a kernel reads this option, and torch 2.11 does not send it to its compile workers."""
    if STATIC_LAUNCH in async_compile.AsyncCompile.triton.__code__.co_names:
        return
    submit, build = async_compile.SubprocPool.submit, async_compile._worker_compile_triton

    def with_option(pool: Any, job: Any, *args: Any, **kwargs: Any) -> Any:
        if job is build and len(args) == 3 and getattr(config, STATIC_LAUNCH):  # the kernel, environment and options
            args = (*args[:2], args[2] | {STATIC_LAUNCH: True})
        return submit(pool, job, *args, **kwargs)

    async_compile.SubprocPool.submit = with_option  # type: ignore[method-assign, assignment]


def has_lowering(overload: Any) -> bool:
    return overload in lowering.lowerings


def keep_rounding(node: Node) -> None:
    """Inductor marks the nodes that must round as it traces them, and so misses those of a decomposition."""
    node.meta["low_precision_pointwise_barrier"] = True


def call_as_in_eager(node: Node, wrapper: str | None = None) -> None:
    """Have Inductor call the node's operator, on tensors with the strides that they have in eager.

    `wrapper` is Python source for a function, which the generated code then calls with the operator.
    """
    operator, originals = node.target, torch.fx.map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))

    def in_eagers_strides(given: Any, original: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(in_eagers_strides, given, original))
        return ir.ExternKernel.require_exact_strides(given, original.stride()) if is_buffer(given) else given

    def lower(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: in_eagers_strides(given, originals[1][name]) for name, given in kwargs.items()}
        args, first = in_eagers_strides(args, originals[0]), len(V.graph.operations)
        results = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        for call in V.graph.operations[first:] if wrapper else ():
            if isinstance(call, ir.FallbackKernel) and call.op_overload is operator:
                call.python_kernel_name = f"{wrapper}({call.python_kernel_name})"
        return results

    lower.__name__, lower._inductor_lowering_function = f"eager_{node.name}", True  # type: ignore[attr-defined]
    lower._inductor_lowering_output_metadata_fn = lambda *_, **__: node.meta.get("val")  # type: ignore[attr-defined]
    node.target = lower


def is_called_by_inductor(overload: Any) -> bool:
    """Whether stock Inductor calls the operator too, so that the strides of its fake results are to be trusted."""
    return overload in lowering.fallbacks or overload.overloadpacket in (
        aten.convolution,
        aten.mm,
        aten.addmm,
        aten.bmm,
    )


def is_buffer(argument: Any) -> bool:
    return isinstance(argument, ir.TensorBox)


def with_order(buffer: Any, order: Sequence[int]) -> Any:
    """The buffer, dense in that order: as it is, computed straight into that layout, or copied."""
    strides = ir.FlexibleLayout.fill_ordered(buffer.get_size(), list(reversed(order)))
    return _boxed(ir.ExternKernel.require_exact_strides(buffer, strides))


def _boxed(node: Any) -> Any:
    return node if isinstance(node, ir.TensorBox) else ir.TensorBox(node)


def settled(buffer: Any, order: Sequence[int]) -> Any:
    """The buffer with final strides. If Inductor is still free to choose them and `order` fits, it takes that order."""
    fits = 0 < len(order) == len(buffer.get_size())
    base = buffer.data.unwrap_view() if isinstance(buffer.data, ir.BaseView) else buffer.data
    to_be_computed = base is not buffer.data and not ir.is_storage_and_layout(base)
    if fits and to_be_computed and V.graph.sizevars.statically_known_equals(base.get_numel(), buffer.get_numel()):
        buffer = ir.ExternKernel.copy_input(buffer)  # one kernel computes the values, in the view's shape
    stored = ir.ExternKernel.realize_input(buffer)  # this copies a view that no strides describe
    if fits and isinstance(stored.get_layout(), ir.FlexibleLayout):
        return with_order(stored, order)
    ir.as_storage_and_layout(stored, freeze=True)
    return _boxed(stored)


def size_of(expression: Any) -> Any:
    """A size that Inductor holds as an expression."""
    return convert_shape_to_symint([expression])[0]


def stand_in(buffer: Any) -> torch.Tensor:
    """A fake tensor like a settled buffer."""
    assert not isinstance(buffer.get_layout(), ir.FlexibleLayout), "a plan is only right for the strides that it saw"
    shape, strides = (convert_shape_to_symint(sizes) for sizes in (buffer.get_size(), buffer.get_stride()))
    with planning():
        return torch.empty_strided(shape, strides, dtype=buffer.get_dtype(), device=buffer.get_device())


@contextlib.contextmanager
def planning() -> Iterator[None]:
    with V.fake_mode, V.graph.sizevars.shape_env.suppress_guards():
        yield


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _geometry(tensor: torch.Tensor) -> list[list[Any]]:
    return [list(map(_expression, sizes)) for sizes in (tensor.shape, tensor.stride())]


def allocate(like: torch.Tensor) -> Any:
    buffer = lowering.lowerings[aten.empty_strided.default](*_geometry(like), dtype=like.dtype, device=like.device)
    never_inline(buffer.data.data)
    return buffer


def dying_arguments() -> list[Any]:
    """The buffers of the matrix products and convolutions that the node being lowered takes once, and no other uses."""
    node: Any = V.graph.current_node
    products = (aten.mm.default, aten.addmm.default, aten.bmm.default)
    given = [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]
    last_use = [each for each in given if list(each.users) == [node] and given.count(each) == 1]
    return [
        V.graph.env[each]
        for each in last_use
        if isinstance(getattr(V.graph.env[each], "data", None), ir.StorageBox)  # a padded product is a view
        if each.target is aten.convolution.default
        or (each.target in products and isinstance(V.graph.env[each].data.data, ir.ExternKernelOut))
    ]


def in_memory_of(buffer: Any, like: torch.Tensor) -> Any:
    return lowering.as_strided(buffer, *_geometry(like))


def launch(kernel: Any, declaration: Any, programs: Any, arguments: dict[str, Any]) -> None:
    """Have Inductor launch a Triton kernel. `declaration` has the same signature, and stores to what `kernel` does.

    Inductor finds what a kernel writes by compiling it to Triton IR at every launch. That is slow for a whole
    kernel, and on any failure every argument counts as written, so it is shown the declaration. Neither enters
    torch's table of kernels, which `aot_compile` saves whole and by their names.
    """
    with mock.patch.dict(kernel_side_table.id_to_kernel, {-1: declaration}):
        lowering.lowerings[triton_kernel_wrapper_mutation](
            kernel_idx=-1,
            constant_args_idx=kernel_side_table.add_constant_args({}),
            grid=[(_expression(programs), 1, 1)],
            tma_descriptor_metadata={},
            kwargs={name: _expression(argument) for name, argument in arguments.items()},
        )
    launched = V.graph.operations[-1]
    assert isinstance(launched, ir.UserDefinedTritonKernel)
    launched.get_kernel_and_metadata = lambda: (kernel.fn, kernel.configs, [], [])  # type: ignore[method-assign]
    launched.codegen = functools.partial(_with_triton_options, launched.codegen)  # type: ignore[method-assign]


def _with_triton_options(codegen: Callable[[Any], None], wrapper: Any) -> None:
    """Torch 2.11 takes no option of Triton's from a launch, but every release reads them from a kernel's metadata."""
    define, options = wrapper.define_kernel, repr(TRITON_OPTIONS)[:-1]

    def with_options(name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        return define(name, source.replace("triton_meta={", f"triton_meta={options}, ", 1), *args, **kwargs)

    with mock.patch.object(wrapper, "define_kernel", with_options):
        codegen(wrapper)
