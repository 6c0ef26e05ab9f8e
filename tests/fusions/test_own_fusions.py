"""A user's fusion is decided, verified, reported and keyed like ours."""

import dataclasses
import json
import operator
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fuse_pass
from fuse_pass import Cost, Declined, FusedBackend, Fusion, Match, inductor_config
from fuse_pass.faults import FusePassWarning
from fuse_pass.options import Options
from fuse_pass.verify.sites import VerificationError
from tests.support import offline
from tests.support.graphs import rewritten

aten = torch.ops.aten


@torch.library.custom_op("own_fusions::relu2", mutates_args=())
def relu2(x: torch.Tensor) -> torch.Tensor:
    return x.relu().square().contiguous()


relu2.register_fake(lambda x: x.new_empty(x.shape))


def fusion(replacement=relu2, **how):
    def match(node, context):
        relu = node.args[0]
        return Match(relu.args, [node], replacement, **how) if relu.target is aten.relu.default else None

    return Fusion("relu2", match, [aten.pow.Tensor_Scalar])


def mlp(x, w):
    return (x @ w).relu().square() @ w


def arguments(rows=8):
    return torch.randn(rows, 16), torch.randn(16, 16)


def forced(*fusions, **how):
    return Options().updated(force=True, fusions=fusions, **how)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_graph_and_the_report(dynamic):
    result = rewritten(mlp, *arguments(), options=forced(fusion(description="ReLU + square")), dynamic=dynamic)
    assert_expected_inline(
        result.text,
        """\
t0 = mm(in0, in1)
t1 = relu2(t0)
t2 = mm(t1, in1)
return t2""",
    )
    (site,) = result.report.sites
    assert (site.family, site.outcome, site.absorbed) == ("relu2", "fused", "ReLU + square")
    assert site.source.startswith(__file__) and "aten.relu" in site.before and "own_fusions.relu2" in site.after


def test_a_result_in_another_layout_gets_eagers_back():
    def fn(x):
        y = x.relu().square()
        return y, y.T.view(-1).cumsum(0)

    assert rewritten(fn, torch.randn(8, 16).T, options=forced(fusion())).report.fused == {"relu2": 1}


def test_a_rewrite_from_aten_to_aten_with_constants_and_two_results():
    def match(node, context):
        (cos,) = (user for user in node.args[0].users if user.target is aten.cos.default)
        return Match([node.args[0], torch.pi / 2], [node, cos], lambda x, turn: ((x - turn).cos(), (x + turn).sin()))

    def fn(x):
        y = x.sin() * 2
        return y, y + x.cos()

    result = rewritten(fn, torch.randn(8), options=forced(Fusion("turned", match, [aten.sin.default])))
    assert result.calls == ["sub", "cos", "mul", "add", "sin", "add"]


@pytest.mark.slow
def test_an_op_that_it_keeps_whole_is_matched_whole_and_otherwise_decomposed():
    def match(node, context):
        return Declined("it is only counted")

    gelus = Fusion("gelus", match, [aten.gelu.default], keep_whole=[aten.gelu.default])
    x = torch.randn(8)
    with fuse_pass.record() as report:
        torch.testing.assert_close(
            torch.compile(lambda x: F.gelu(x), backend=FusedBackend(force=True, fusions=[gelus]))(x), F.gelu(x)
        )
    assert [(site.family, site.outcome, site.reason) for site in report.sites] == [
        ("gelus", "left", "it is only counted")
    ]


def between_sines(x, w):
    return (x @ w).sin().relu().square().sin()


def shared(x, w):
    y = (x @ w).relu()
    return y.square() @ w, y


@pytest.mark.parametrize(
    ("fn", "own", "reason"),
    [
        (mlp, fusion(), None),
        (mlp, fusion(saving=Cost(flops=-1e9)), "costs more than it saves"),
        (between_sines, fusion(), "the operation before and after it"),
        (between_sines, fusion(saving=Cost(bytes=2**20)), "the operation before and after it"),  # by its launches
        (between_sines, fusion(saving=Cost(bytes=2**20, launches=2)), None),
        (between_sines, fusion(lambda x: x.relu() * x), None),  # Inductor sees into it
        (shared, fusion(), "another user"),
    ],
)
def test_the_cost_model_decides(fn, own, reason, card_of):
    card_of((9, 0))
    (site,) = rewritten(fn, *arguments(), options=Options(fusions=(own,)), fake_gpu=True).report.sites
    assert site.outcome == "fused" if reason is None else reason in site.reason


@pytest.mark.parametrize(
    ("how", "reason"),
    [({"disable": "relu2"}, "disabled"), ({"exact": True}, "not established"), ({"force": False}, "no supported GPU")],
)
def test_the_options_hold(how, reason):
    (site,) = rewritten(mlp, *arguments(), options=forced(fusion()).updated(**how)).report.sites
    assert site.outcome == "left" and reason in site.reason


def test_it_runs_before_ours_and_a_site_that_it_declines_is_still_ours():
    def fn(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    def own(node, context):
        (result,) = node.users
        return Match([result.args[0]], [result], lambda x: F.normalize(x, dim=-1) * 4)

    x = torch.randn(8, 16)
    assert rewritten(fn, x, options=forced(Fusion("own", own, [aten.rsqrt.default]))).report.fused["own"] == 1
    declining = Fusion("own", lambda node, context: Declined("no"), [aten.rsqrt.default])
    assert rewritten(fn, x, options=forced(declining)).report.found == {"rms_norm": 1}


@pytest.mark.parametrize(
    ("fn", "replacement"),
    [
        (lambda x: x.relu().square(), lambda x: x),
        (lambda x: x.relu().square().sin(), lambda x: x.view(-1)),  # A later write to x would change it.
        (lambda x: x.relu().square().as_strided([4], [1], 2), lambda x: F.pad(relu2(x), (3, 0))[3:]),
    ],
)
def test_a_replacement_may_not_change_what_memory_is_seen(fn, replacement):
    (site,) = rewritten(fn, torch.randn(8), options=forced(fusion(replacement))).report.sites
    assert "share memory" in site.reason


@triton.jit
def copy_kernel(x, y):
    tl.store(y, tl.load(x))


def warning_on_a_bare_launch():
    def launch(x):
        y = torch.empty_like(x)
        torch.library.wrap_triton(copy_kernel)[(1,)](x, y)
        return y

    with pytest.warns(FusePassWarning) as caught:
        code = offline.generated_code(mlp, arguments(), options=inductor_config(fusions=[fusion(launch)]))
    return [str(each.message) for each in caught if each.category is FusePassWarning], offline.launches(code)


def test_a_launch_outside_a_custom_op_is_refused_and_not_dropped(pretending):
    (message,), launches = pretending(warning_on_a_bare_launch)
    assert "side effect in triton_kernel_wrapper_mutation" in message and len(launches) == 3


TABLE = torch.ones(16)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (fusion(lambda x: x.double()), r"gives \['torch.float64\[8, 16\] on cpu'\], where the outputs are"),
        (fusion(lambda x: (x, x)), "where the outputs are"),
        (fusion(lambda x: x.relu_()), "side effect in aten.relu_"),
        (fusion(lambda x: x * TABLE), "fault"),
        (fusion(saving=1), "must be a Cost"),
        (Fusion("own", lambda node, context: True), "must return a Match, a Declined or None"),
    ],
)
def test_a_mistake_leaves_the_site_with_a_warning(own, message):
    with pytest.warns(FusePassWarning, match=message):
        assert not rewritten(mlp, *arguments(), options=forced(own)).report.fused


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fusion("two words", print), "one word"),
        (lambda: Fusion("own", None), "must be a function"),
        (lambda: Fusion("own", print, [aten.relu]), "must list overloads"),
        (lambda: Fusion("own", print, aten.relu.default), "must list overloads"),
        (lambda: FusedBackend(fusions=fusion()), "a list of Fusion"),
        (lambda: FusedBackend(fusions=[Fusion("rms_norm", print)]), "built-in"),
        (lambda: FusedBackend(disable="relu2"), "unknown family"),
    ],
)
def test_a_wrong_declaration_is_an_error_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_verify_names_a_wrong_fusion():
    backend = FusedBackend(force=True, verify=True, fusions=[fusion(lambda x: x * x)])
    with pytest.raises(VerificationError, match=r"the relu2 site at .*test_own_fusions\.py"):
        torch.compile(mlp, backend=backend)(*arguments())


@pytest.mark.parametrize("standalone", [False, True])
def test_the_code_is_cached_by_what_the_fusion_made_of_the_graph(standalone, monkeypatch):
    def hits(factor):
        torch.compiler.reset()
        counters.clear()
        monkeypatch.setenv("FACTOR", factor)
        options = {"force": True, "fusions": [fusion(lambda x: relu2(x) * int(os.environ["FACTOR"]))]}
        how = {"options": inductor_config(**options)} if standalone else {"backend": FusedBackend(**options)}
        x, w = arguments()
        torch.testing.assert_close(torch.compile(mlp, **how)(x, w), int(factor) * mlp(x, w))
        return counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        assert [hits("1"), hits("1"), hits("2")] == [0, 1, 0]


def square_of_relu(node, context):
    return Match(node.args[0].args, [node], relu2) if node.target is aten.pow.Tensor_Scalar else None


@pytest.mark.parametrize("standalone", [False, True])
def test_it_reaches_an_engines_workers_through_a_pickle(standalone):
    roots = [aten.pow.Tensor_Scalar, torch.ops.own_fusions.relu2.default, operator.getitem, torch.ops.higher_order.cond]
    own = Fusion("relu2", square_of_relu, roots, keep_whole=[aten.mish.default])
    options = {"force": True, "fusions": [own]}
    how = {"options": inductor_config(**options)} if standalone else {"backend": FusedBackend(**options)}
    own_again, how = pickle.loads(pickle.dumps((own, how)))
    x, w = arguments()
    with fuse_pass.record() as report:
        torch.testing.assert_close(torch.compile(mlp, **how)(x, w), mlp(x, w))
    assert own_again == own and report.fused == {"relu2": 1}


def test_a_backend_with_a_fusion_is_copied_whole_and_written_by_name():
    backend = FusedBackend(fusions=[fusion()], disable="relu2")
    config = dataclasses.make_dataclass("Config", ["backend"])(backend)
    assert dataclasses.asdict(config)["backend"] == backend
    assert json.loads(json.dumps(backend))["fusions"] == ["relu2"]
