"""Options, the report, caches and Inductor's other features, through `torch.compile`."""

import copy
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache, run_and_get_code

import fuse_pass
from fuse_pass import FusedBackend, cache_key, fused_backend
from tests.support.checking import Trap, check

FORCE = {"fuse_pass.force": True}


def model(x, w):
    return F.silu(F.group_norm(x, 4, w))


MODEL_LINE = f"{__file__}:{inspect.getsourcelines(model)[1] + 1}"


def arguments():
    return torch.randn(2, 16, 5, 6), torch.randn(16)


def compiled_report(fn=model, **how):
    torch.compiler.reset()
    args = arguments()
    with fuse_pass.record() as report:
        torch.testing.assert_close(torch.compile(fn, **{"backend": fused_backend} | how)(*args), fn(*args))
    return report


@pytest.mark.parametrize(
    "how",
    [
        {"options": FORCE},
        {"backend": "fuse_pass", "options": FORCE | {"epilogue_fusion": False}},
        {"backend": copy.deepcopy(FusedBackend(force=True)), "mode": "max-autotune-no-cudagraphs"},
        {"backend": FusedBackend(disable="norm_act"), "options": FORCE | {"fuse_pass.disable": []}},
    ],
)
def test_ways_to_ask(how):
    (site,) = compiled_report(**how).sites
    assert (site.family, site.source, site.outcome) == ("norm_act", MODEL_LINE, "fused")


@pytest.mark.slow
def test_the_name_needs_no_import(tmp_path):
    script = "import torch; print(torch._dynamo.lookup_backend('fuse_pass'))"
    found = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    if "Invalid backend" in found.stderr:
        pytest.skip("the package is not installed")
    assert found.stdout.startswith("FusedBackend("), found.stderr


@pytest.mark.parametrize("disable", ["norm_act", "layout, norm_act", ["norm_act"]])
def test_a_disabled_family_is_reported(disable):
    report = compiled_report(options=FORCE | {"fuse_pass.disable": disable})
    assert (report.found, report.fused) == ({"norm_act": 1}, {})
    assert "disabled" in report.sites[0].reason


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": {"fuse_pass.froce": True}}, "Did you mean 'fuse_pass.force'.*fuse_pass.disable"),
        ({"options": {"force": True}}, "fuse_pass.force"),
        ({"options": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"options": {"fuse_pass.disable": ["norm_silu"]}}, "'norm_silu'.*norm_act, .*, layout"),
        ({"options": {"fuse_pass.disable": True}}, "norm_act, .*, layout"),
        ({"options": {"fuse_pass.force": "no"}}, "True or False"),
        ({"mode": "quick"}, "reduce-overhead"),
    ],
)
def test_a_mistake_is_an_error_that_names_the_choices(how, message):
    with pytest.raises(Exception, match=message):
        compiled_report(**how)


def test_a_mistake_in_the_constructor_is_an_error_at_once():
    with pytest.raises(ValueError, match=r"norm_act, .*, layout"):
        FusedBackend(disable="lay_out")


def test_without_a_gpu_the_code_is_inductors():
    args = arguments()
    with fuse_pass.record() as report:
        _, ours = run_and_get_code(torch.compile(model, backend=fused_backend), *args)
    _, stock = run_and_get_code(torch.compile(model), *args)
    assert [code.split("\n", 1)[1] for code in ours] == [code.split("\n", 1)[1] for code in stock]  # after its number
    reason = "no supported GPU: the tensors are on cpu; a GPU would fuse it"
    assert [(site.source, site.outcome, site.reason) for site in report.sites] == [(MODEL_LINE, "left", reason)]


def test_the_cache_hits_until_the_options_or_the_source_change(monkeypatch):
    def hit(**options):
        counters.clear()
        report = compiled_report(options=FORCE | options)
        assert [(site.source, site.outcome) for site in report.sites] == [(MODEL_LINE, "fused")]
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        assert [hit(), hit(), hit(**{"fuse_pass.disable": "layout"})] == [(0, 0), (1, 1), (0, 0)]
        monkeypatch.setattr(cache_key, "_source_hash", lambda: "edited")
        assert hit() == (0, 0)


@pytest.mark.parametrize("package", ["fuse_pass", "fuse_patterns", "fuse_kernels"])
def test_the_cache_key_covers_each_package(package, monkeypatch):
    before, read = cache_key._source_hash.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.parent.name == package))
    assert cache_key._source_hash.__wrapped__() != before


def test_a_users_own_pass_runs_after_ours():
    seen = []

    class Theirs(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(node.target) for node in graph.nodes)

        def uuid(self):
            return None

    compiled_report(options=FORCE | {"joint_custom_pre_pass": Theirs()})
    assert "fuse_pass.group_norm.default" in seen
    assert torch._inductor.config.joint_custom_pre_pass is None


@pytest.mark.slow
def test_ops_that_match_nothing_reach_inductor_decomposed(device):
    def fn(x, w):
        y = F.layer_norm(F.pad(F.silu(x), (1, 1, 1, 1), "reflect"), (8,))
        return F.rms_norm(torch.addcmul(y, y, y), (8,)), F.group_norm(x.double(), 4)

    args = arguments()
    got, (code,) = run_and_get_code(torch.compile(fn, backend=FusedBackend(force=True), dynamic=True), *args)
    torch.testing.assert_close(got, fn(*args), rtol=1e-4, atol=1e-3)
    assert "= torch.ops.aten." not in code[code.index("def call(") :]


def test_dynamic_sizes_compile_once(device):
    def fn(x, w, b, eps):
        y = model(x + b[:, None, None], w)
        return F.pad(F.silu(y * torch.rsqrt(y.pow(2).mean(1, keepdim=True) + eps)), (1, 1, 1, 1), "replicate")

    shapes = [(2, 16, 5, 6), (3, 48, 40, 33), (5, 8, 2, 3), (2, 1200, 9, 7)]
    calls = [(torch.randn(s), torch.randn(s[1]), torch.randn(s[1]), 0.1 * s[2]) for s in shapes]
    with fuse_pass.record() as report:
        check(Trap(fn, calls, compile_kwargs={"dynamic": True}, one_graph=True), fused_backend, FORCE)
    assert report.fused == {"norm_act": 2}


@pytest.mark.parametrize("force", [False, True])
def test_gradients(force, device):
    calls = [tuple(t.requires_grad_() for t in arguments())]
    with fuse_pass.record() as report:
        check(Trap(lambda x, w: model(x + x.flip(1), w) * 2, calls, grad=True), FusedBackend(force=force))
    (site,) = report.sites
    assert (site.outcome == "fused", "gradients are wanted" in site.reason) == (force, not force)


def test_records_nest():
    with fuse_pass.record() as outer:
        compiled_report()
        inner = compiled_report()
    compiled_report()
    assert (outer.found, inner.found) == ({"norm_act": 2}, {"norm_act": 1})


def test_explain_gives_the_same_report_without_generating_code():
    def broken(x, w):
        y = model(x, w)
        torch._dynamo.graph_break()
        return F.silu(F.normalize(y, dim=1))

    recorded = compiled_report(broken)
    torch.compiler.reset()
    counters.clear()
    for _ in range(2):
        assert fuse_pass.explain(broken, *arguments()).sites == recorded.sites
    assert recorded.found == {"norm_act": 2}
    assert not counters["inductor"]


def test_explain_does_not_meet_the_recompile_limit():
    for rank in range(2, 7):
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(2, 16, *[2] * (rank - 2), dtype=dtype)
            assert fuse_pass.explain(model, x, w=None).found == {"norm_act": 1}


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: F.silu(F.normalize(x.relu(), dim=1)), "the operation before it"),
        (lambda x: F.silu(F.group_norm(x, 4)).sin(), "the operation after it"),
        (lambda x: (F.silu(y := F.normalize(x, dim=1)), y), "another user"),
        (lambda x: F.silu(F.group_norm(x[:0], 4)), "empty"),
    ],
)
def test_a_site_that_would_lose_is_left(fn, reason):
    (site,) = fuse_pass.explain(fn, arguments()[0]).sites
    assert reason in site.reason


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{"mode": "reduce-overhead"}, {"options": {"freezing": True}}])
def test_cuda_graphs_and_freezing(how):
    layers = [torch.nn.Conv2d(16, 32, 3), torch.nn.GroupNorm(4, 32), torch.nn.SiLU(), torch.nn.Conv2d(32, 8, 3)]
    net = torch.nn.Sequential(*layers).cuda().half().eval()
    compiled = torch.compile(net, backend=fused_backend, **how)
    counters.clear()
    with torch.no_grad(), fuse_pass.record() as report:
        for _ in range(4):
            x = torch.randn(2, 16, 40, 40, device="cuda").half()
            torch.testing.assert_close(compiled(x), net(x), rtol=1e-2, atol=1e-2)
    assert report.fused == {"norm_act": 1}
    assert not counters["inductor"]["cudagraph_skips"]
    if "mode" in how:
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None
