"""The pass inside stock Inductor, with no backend of ours around it."""

import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import standalone_compile
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import fresh_cache

import fuse_pass
from benchmarks.subgraphs import half_split, rms
from fuse_pass import inductor_config
from fuse_pass.faults import FusePassWarning
from fuse_pass.passes import recompose
from fuse_pass.rewrite.builder import GraphBuilder
from fuse_pass.verify.sites import VerificationError
from tests.support import emulation, offline
from tests.support.checking import Trap, check

HOOK = "joint_custom_pre_pass"


def model(x, w, b):
    return F.silu(F.group_norm(x, 4, w, b))


def arguments():
    return torch.randn(2, 16, 5, 6), torch.randn(16), torch.randn(16)


def through_torch_compile(settings, args):
    return torch.compile(model, options=settings)(*args)


def through_compile_fx(settings, args):
    return torch.compile(model, backend=lambda module, inputs: compile_fx(module, inputs, config_patches=settings))(
        *args
    )


def through_standalone_compile(settings, args):
    module = torch.fx.symbolic_trace(model)
    return standalone_compile(
        module, list(args), dynamic_shapes="from_example_inputs", options={"config_patches": settings}
    )(*args)


def through_the_global_config(settings, args):
    with torch._inductor.config.patch(settings):
        return torch.compile(model)(*args)


def through_a_pickle(settings, args):
    return through_torch_compile(pickle.loads(pickle.dumps(settings)), args)


def through_the_backend_in_an_engine(_, args):
    return torch.compile(
        model, backend=lambda *given: fuse_pass.fused_backend(*given, options={"fuse_pass.force": True})
    )(*args)


def through_the_backend_too(settings, args):
    with torch._inductor.config.patch(settings):
        return torch.compile(model, backend=fuse_pass.FusedBackend(force=True))(*args)


@pytest.mark.parametrize(
    "way",
    [
        through_torch_compile,
        through_compile_fx,
        through_standalone_compile,
        through_the_global_config,
        through_a_pickle,
        through_the_backend_in_an_engine,
        through_the_backend_too,
    ],
)
def test_each_way_into_inductor_fuses_and_reports(way, device):
    args = arguments()
    with fuse_pass.record() as report:
        torch.testing.assert_close(way(inductor_config(force=True), args), model(*args))
    assert [(site.absorbed, site.outcome) for site in report.sites] == [("GroupNorm + SiLU", "fused")]


def test_without_a_gpu_the_report_says_why_nothing_is_fused():
    args = arguments()
    with fuse_pass.record() as report:
        torch.testing.assert_close(through_torch_compile(inductor_config(), args), model(*args))
    assert [site.reason for site in report.sites] == ["no supported GPU: the tensors are on cpu; a GPU would fuse it"]


class Theirs(CustomGraphPass):
    def __init__(self, key="theirs"):
        self.key, self.seen = key, []

    def __call__(self, graph):
        self.seen += [str(node.target) for node in graph.nodes]

    def uuid(self):
        return self.key


@pytest.mark.parametrize("where", ["given", "global"])
def test_a_pass_that_is_already_set_runs_after_ours(where):
    theirs = Theirs(key=None)
    with torch._inductor.config.patch({HOOK: theirs} if where == "global" else {}):
        settings = inductor_config({HOOK: theirs, "epilogue_fusion": False} if where == "given" else {}, force=True)
    through_torch_compile(settings, arguments())
    assert "fuse_pass.group_norm.default" in theirs.seen
    assert settings.get("epilogue_fusion", True) == (where == "global")


def test_the_key_follows_the_options_and_the_other_pass():
    def key(theirs=None, **options):
        return inductor_config({HOOK: theirs}, **options)[HOOK].uuid()

    keys = [key(), key(force=True), key(disable="layout"), key(Theirs("one")), key(Theirs("other"))]
    assert all(keys) and len(set(keys)) == len(keys)
    assert key() == keys[0]
    uncached = [key(verify=True), key(verify=True), key(Theirs(None)), key(lambda graph: None)]
    assert not any(uncached)  # which Inductor asks
    assert len(set(map(json.dumps, uncached))) == len(uncached)  # which vLLM hashes


def test_the_caches_hit_and_record_still_sees_the_sites():
    def hits():
        torch.compiler.reset()
        counters.clear()
        through_torch_compile(inductor_config(force=True), arguments())
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        assert [hits(), hits()] == [(0, 0), (1, 1)]
        for _ in range(2):
            with fuse_pass.record() as report:
                assert hits() == (0, 1)
            assert report.fused == {"norm_act": 1}


@pytest.mark.slow
def test_saved_cache_artifacts_serve_an_empty_cache(device):
    args, results, saved = [arg.to(device) for arg in arguments()], [], None
    for hits in (0, 1):
        with fresh_cache(), torch.no_grad():
            torch.compiler.reset()
            counters.clear()
            if saved:
                torch.compiler.load_cache_artifacts(saved[0])
            results.append(torch.compile(model, backend=fuse_pass.FusedBackend(force=True))(*args))
            assert counters["inductor"]["fxgraph_cache_hit"] == hits
            saved = torch.compiler.save_cache_artifacts()
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exact": True}, ValueError, r"FusedBackend\(exact=True\)"),
        ({"froce": True}, TypeError, "unknown option 'froce'; the options are force, disable"),
        ({"disable": "norm"}, ValueError, "unknown family 'norm'"),
    ],
)
def test_a_wrong_option_is_an_error_at_once(options, error, message):
    with pytest.raises(error, match=message):
        inductor_config(**options)


def test_a_fault_in_the_middle_of_an_edit_leaves_the_graph_as_it_was(monkeypatch):
    def half_an_edit(self, old, new):
        old.replace_all_uses_with(old.all_input_nodes[0])
        raise KeyError("planted")

    monkeypatch.setattr(GraphBuilder, "replace", half_an_edit)
    args = arguments()
    with pytest.warns(FusePassWarning, match="planted"), fuse_pass.record() as report:
        torch.testing.assert_close(through_torch_compile(inductor_config(force=True), args), model(*args))
    assert not report.fused and "a graph was left to Inductor" in str(report)


def test_verify_finds_a_wrong_site(monkeypatch):
    monkeypatch.setattr("fuse_kernels.ops.group_norm.op.GroupNorm.core", lambda self, total: total)
    with pytest.raises(VerificationError, match="the norm_act site"):
        through_torch_compile(inductor_config(force=True, verify=True), arguments())


def test_a_graph_with_gradients_is_left():
    calls = [tuple(t.requires_grad_() for t in arguments())]
    with fuse_pass.record() as report:
        check(Trap(model, calls, grad=True), "inductor", inductor_config())
    assert not report.fused and all("gradients are wanted" in site.reason for site in report.sites)


def test_a_subgraph_of_a_graph_with_gradients_is_left_too():
    def fn(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: x + w * x.flip(0), lambda x, w: x * w, (x, w))

    seen = []
    with pytest.raises(Stop), fuse_pass.record() as report:
        theirs = lambda graph: Stopping()(graph) if "cond" in str(graph) else seen.append(graph)  # noqa: E731
        torch.compile(fn, options=inductor_config({HOOK: theirs}))(
            *(torch.randn(8, 16).requires_grad_() for _ in range(2))
        )
    assert seen and report.sites and all("gradients are wanted" in site.reason for site in report.sites)


def test_blocks_with_equal_settings_share_their_code():
    assert inductor_config() == inductor_config() != inductor_config(force=True)
    args = arguments()
    torch.compile(model, options=inductor_config())(*args)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(torch.compile(model, options=inductor_config())(*args), model(*args))


@pytest.mark.parametrize("force", [False, True])
def test_under_the_backend_its_options_hold_and_a_site_is_listed_once(force):
    settings = inductor_config(inductor_config(disable="norm_act"), disable="layout")
    with fuse_pass.record() as report:
        torch.compile(model, backend=fuse_pass.FusedBackend(force=force), options=settings)(*arguments())
    assert [site.reason for site in report.sites] == ["disabled by fuse_pass.disable"]


def test_an_op_that_an_engines_table_keeps_whole_stays_whole():
    theirs, table = Stopping(), {op: rule for op, rule in select_decomp_table().items() if "silu" not in str(op)}

    def engine(module, inputs):
        return compile_fx(
            module, inputs, config_patches=inductor_config({HOOK: theirs}, force=True), decompositions=table
        )

    with pytest.raises(Stop):
        torch.compile(lambda x: F.silu(x), backend=engine)(torch.randn(8))
    assert "aten.silu.default" in theirs.seen


def conv(x):
    return F.conv2d(x, x.new_ones(16, 16, 3, 3))


DECOMPOSED = {
    "affine": lambda x, w, b: conv(model(x, w, b)),
    "weight": lambda x, w, b: model(x, w, None),
    "bias": lambda x, w, b: model(x, None, b),
    "bare": lambda x, w, b: F.group_norm(x, 1, eps=3e-4),
    "twice": lambda x, w, b: F.silu(F.group_norm(F.group_norm(x, 2, b, w), 8, w, b)),
    "replicate": lambda x, w, b: F.pad(model(x, w, b), (2, 0, 1, 3), "replicate"),
    "reflect": lambda x, w, b: F.pad(model(x, w, b)[..., 0].contiguous(), (1, 2), "reflect"),
    "reflect_2d": lambda x, w, b: F.pad(model(x, w, b), (1, 2, 0, 1), "reflect"),
    "layer_norm": lambda x, w, b: F.layer_norm(x.flatten(2).mT.contiguous() + x.flatten(2).mT.flip(1), (16,), w, b),
    "rms_norm": lambda x, w, b: F.rms_norm(x.flatten(2).mT.contiguous().cumsum(0), (16,), w),
}


class Stop(BaseException):
    pass


class Stopping(Theirs):
    def __call__(self, graph):
        super().__call__(graph)
        raise Stop


def graph_and_sites(name, dynamic, dtype, standalone):
    """What the pass leaves of a program on a pretended card, with no code generated."""
    theirs, args = Stopping(None), [t.to(dtype) for t in arguments()]
    if standalone:
        how = {"options": inductor_config({HOOK: theirs}, force=True)}
    else:
        how = {"backend": fuse_pass.FusedBackend(force=True), "options": {HOOK: theirs}}
    with pytest.raises(Stop):
        offline.generated_code(DECOMPOSED[name], args, dynamic=dynamic, **how)
    return [
        target for target in theirs.seen if target.startswith(("fuse_pass", "aten.var", "aten._unsafe", "aten.mean"))
    ]


@pytest.mark.many
@pytest.mark.parametrize(("dynamic", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
@pytest.mark.parametrize("name", DECOMPOSED)
def test_a_decomposed_op_is_fused_as_under_the_backend(name, dynamic, dtype, pretending):
    alone, backend = (pretending(graph_and_sites, name, dynamic, dtype, standalone) for standalone in (True, False))
    assert alone == backend and any(target.startswith("fuse_pass") for target in alone)


def test_decomposed_ops_keep_their_values(device):
    def fn(x, w, b):
        return [program(x * (place + 1), w, b) for place, program in enumerate(DECOMPOSED.values())]

    with fuse_pass.record() as report:
        check(Trap(fn, [arguments()], tolerance=2e-3), "inductor", inductor_config(force=True))
    assert report.fused == {"norm_act": 9, "gated_residual": 1, "rms_norm": 1}


def test_a_guess_whose_decomposition_differs_is_not_taken(monkeypatch):
    guesses = recompose.GUESSES[torch.ops.aten.native_group_norm.default]
    wrong = {torch.ops.aten.native_group_norm.default: lambda *given: ((*a[:-1], 0.5) for a in guesses(*given))}
    monkeypatch.setattr(recompose, "GUESSES", wrong)
    args = arguments()
    with fuse_pass.record() as report:
        torch.testing.assert_close(through_torch_compile(inductor_config(force=True), args), model(*args))
    assert not any("GroupNorm" in site.absorbed for site in report.sites)


def cached_keys(k, cos, sin, cache, slots):
    cache[slots] = half_split(rms(k), cos, sin)
    return cache.clone()


def cached_keys_arguments():
    torch.manual_seed(0)
    tables = torch.randn(2, 4, 1, 64)
    return (
        torch.randn(4, 2, 64),
        tables[0].clone(),
        tables[1].clone(),
        torch.randn(16, 2, 64),
        torch.tensor([3, 0, 9, 7]),
    )


def code_inside_an_engine(wrapped):
    """An engine has its own pass in the later hook, and may call ours from its own in the earlier one."""
    settings = inductor_config() | {"post_grad_custom_post_pass": Theirs()}
    if wrapped:
        ours = settings[HOOK]
        settings[HOOK] = lambda graph: ours(graph)
    return offline.generated_code(cached_keys, cached_keys_arguments(), options=settings)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kernels", ["interpreter"], indirect=True)
def test_inside_an_engine_the_kernel_is_launched_directly_and_a_copy_stays_a_copy(wrapped, kernels, pretending):
    code = pretending(code_inside_an_engine, wrapped)
    assert offline.launches(code)[0] == "fuse_pass_qk_norm_rope"
    check(Trap(cached_keys, [cached_keys_arguments()]), emulation.backend_running(code))
