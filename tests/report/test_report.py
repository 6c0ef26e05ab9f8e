"""What the report says, and its forms."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import half_split, rms
from fuse_pass.cost.model import Cost, Estimate, decide
from tests.support.graphs import rewritten


def without_lines(report):
    return re.sub(r"\w+\.py:\d+ *", "FILE  ", re.sub(r"source +", "source  ", str(report)))


def layers(x, w, gate, cos, sin):
    for _ in range(3):
        q = half_split(F.relu(rms(x.view(64, 4, 32))), cos, sin).to(x.dtype)
        x = x + gate * (q.flatten(1) @ w)
    return F.silu(x @ w) * (x @ w.T), rms((x @ w).view(torch.float8_e5m2).double().T)


def layers_report():
    return rewritten(layers, randn(64, 128), randn(128, 128), randn(128), *[randn(64, 1, 32)] * 2, fake_gpu=True).report


def test_repeated_layers_are_one_row():
    assert_expected_inline(
        without_lines(layers_report()),
        """\
qk_norm_rope: 3 of 3 sites fused
gated_residual: 3 of 3 sites fused
rms_norm: 1 of 1 sites fused

family          source  count  outcome     saved over Inductor  absorbed
qk_norm_rope    FILE  3  fused       49.2 kB, 3 launches  norm + ReLU + rotation
gated_residual  FILE  3  fused                         -  gated add
rms_norm        FILE  1  fused      -131.1 kB, -1 launch  RMSNorm
swiglu          FILE  1  near miss                     -  SwiGLU
    without clamps on both factors, Inductor's one kernel is as fast""",
    )


def test_a_site_shows_its_graph_before_and_after():
    (site,) = rewritten(lambda r, x, g: r + g * x, randn(5, 16), randn(5, 16), randn(16)).report.sites
    assert_expected_inline(
        f"{site.before}\n\n{site.after}",
        """\
in0: bfloat16[16]
in1: bfloat16[5, 16]
in2: bfloat16[5, 16]
t0: bfloat16[5, 16] = aten.mul.Tensor(in0, in1)
t1: bfloat16[5, 16] = aten.add.Tensor(in2, t0)

in0: bfloat16[5, 16]
in1: bfloat16[16]
in2: bfloat16[5, 16]
t0 = fuse_pass.rows('gated_residual', [in0, in1, in2], ..., [])
    y0 = empty(bf16, [5, 16], [0, 1])
    for h in rows(5):
        y0[h, j16] = bf16(x0[h, j16] + bf16(x1[j16] * x2[h, j16]))""",
    )


def test_the_saving_is_what_inductor_spends_beyond_our_kernel_and_its_barriers():
    estimate = Estimate(2**30, Cost(1000, launches=3), before=Cost(100, launches=1), after=Cost(200))
    assert decide(estimate, "", force=False, training=False).saving == Cost(700, launches=2)
    assert decide(estimate, "", force=False, training=True).saving == Cost()
    assert decide(Estimate(2**30, after=Cost(200)), "", force=True, training=False).saving == Cost(-200)
    (site,) = rewritten(lambda r, x, g: r + g * x, randn(5, 16), randn(5, 16), randn(16)).report.sites
    assert (site.bytes_saved, site.launches_saved) == (0, 0)  # Inductor has one kernel for it too.


def test_on_a_cpu_the_headline_is_what_a_gpu_would_fuse():
    with torch.no_grad():
        report = fuse_pass.explain(rms, torch.ones(4, 64))
    assert str(report).splitlines()[:2] == ["== rms, 1 graph ==", "rms_norm: a supported GPU would fuse 1 of 1 sites"]
    assert (report.fused, [site.gpu_would_fuse for site in report.sites]) == ({}, [True])


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(8)

    def forward(self, x):
        return self.norm(self.helper(x))

    def helper(self, x):
        x = rms(x)
        torch._dynamo.graph_break()
        return x


@pytest.mark.usefixtures("no_code")
def test_sites_are_grouped_by_what_was_compiled():
    x = torch.ones(4, 8)
    models = Broken(), torch.nn.RMSNorm(8), lambda x: x + 1
    with torch.no_grad(), fuse_pass.record() as report:
        for model in models:
            torch.compile(model, backend="fuse_pass")(x)
        torch.compiler.reset()
        torch.compile(Broken().helper, backend="fuse_pass")(x)
        in_place = Broken()
        in_place.compile(backend="fuse_pass", dynamic=True)
        in_place(x)
    assert report.graphs == ["Broken", "Broken", "RMSNorm", "<lambda>", "Broken.helper", "Broken", "Broken"]
    assert [site.module for site in report.sites] == [name for name in report.graphs if name != "<lambda>"]
    assert "== Broken, 4 graphs ==\nrms_norm: " in str(report)
    assert "== <lambda>, 1 graph ==\nno sites found" in str(report)


@pytest.mark.usefixtures("no_code")
def test_nothing_compiled_is_not_no_sites():
    compiled, texts = torch.compile(lambda x: x + 1, backend="fuse_pass"), []
    for _ in range(2):
        with fuse_pass.record() as report:
            compiled(torch.ones(4))
        texts.append(str(report))
    assert texts[0].endswith("no sites found") and texts[1].startswith("nothing was compiled")


def test_json_holds_all_of_it():
    report = layers_report()
    data = json.loads(report.to_json())
    assert list(data) == ["graphs", "found", "fused", "sites", "near_misses", "graph_breaks", "notes"]
    assert (data["found"], data["fused"]) == (report.found, report.fused)
    assert [(site["source"], site["after"]) for site in data["sites"]] == [(s.source, s.after) for s in report.sites]
    assert list(data["near_misses"][0]) == [
        "family",
        "source",
        "outcome",
        "reason",
        "absorbed",
        "bytes_saved",
        "launches_saved",
        "gpu_would_fuse",
        "module",
        "before",
        "after",
    ]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, y: half_split(F.mish(rms(x)), y, y), [("qk_norm_rope", "mish stands between them")]),
        (lambda x, y: half_split(F.gelu(rms(x)), y, y), []),
        (lambda x, y: half_split(rms(x).cumsum(-1), y, y), [("qk_norm_rope", "cumsum stands between them")]),
        (lambda x, y: F.layer_norm(x, (32,)), [("gated_residual", "no modulation")]),
        (lambda x, y: F.silu(x) * y, [("swiglu", "without clamps")]),
        (lambda x, y: half_split(F.gelu(rms(x)) @ y.T @ y, y, y), []),
        (lambda x, y: half_split(F.layer_norm(x, (32,)), y, y), []),
        (lambda x, y: rms(x) * F.silu(y), []),
        (lambda x, y: F.silu(x.clamp(max=7)) * y.clamp(-7, 7), []),
    ],
)
def test_near_misses(fn, expected):
    misses = fuse_pass.explain(fn, torch.randn(8, 32), torch.randn(8, 32)).near_misses
    assert [miss.family for miss in misses] == [family for family, _ in expected]
    assert all(words in miss.reason for miss, (_, words) in zip(misses, expected, strict=True))


def given_up(x):
    for _ in range(2):
        x = rms(x) if x.sum() > 0 else x
    return x


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return given_up(x)


def test_graph_breaks_and_functions_in_eager_are_named_each_time():
    reports = [fuse_pass.explain(broken, torch.ones(4, 8)) for _ in range(2)]
    torch.compiler.reset()
    with fuse_pass.record() as recorded:
        torch.compile(broken, backend="fuse_pass")(torch.ones(4, 8))
    lines = {(f"{__file__}:{fn.__code__.co_firstlineno + 2}", fn is given_up) for fn in (broken, given_up)}
    for report in (*reports, recorded):
        assert {(each.source, each.eager) for each in report.graph_breaks} == lines
        assert re.search(r"test_report.py:\d+ +1 +runs in eager +Data-dependent branching", str(report))


def test_a_function_with_no_graph_at_all_is_named_each_time():
    assert [len(fuse_pass.explain(given_up, torch.ones(4, 8)).graph_breaks) for _ in range(2)] == [1, 1]


def printing(x):
    print(end="")
    return rms(x)


@pytest.mark.many
@pytest.mark.parametrize("before", [lambda x: x, torch.sin], ids=["ends no graph", "ends a graph"])
@pytest.mark.parametrize("compiled_earlier", [False, True])
def test_a_break_that_two_functions_meet_is_named_once(before, compiled_earlier):
    def fn(x):
        return F.silu(printing(before(x)))

    with fuse_pass.record() as recorded:
        torch.compile(fn, backend="fuse_pass")(x := torch.ones(4, 8))
    if not compiled_earlier:
        torch.compiler.reset()
    for report in (recorded, fuse_pass.explain(fn, x), fuse_pass.explain(fn, x)):
        (entry,) = report.graph_breaks
        assert (entry.source, entry.eager) == (f"{__file__}:{printing.__code__.co_firstlineno + 1}", False)
        assert "`print`" in entry.reason


def test_explain_does_not_use_up_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1):
        fuse_pass.explain(rms, torch.ones(4, 8))
        with fuse_pass.record() as report:
            torch.compile(rms, backend="fuse_pass")(torch.ones(4, 8))
    assert (report.found, report.graph_breaks) == ({"rms_norm": 1}, [])


def test_explain_makes_no_compiled_function_compile_again():
    compiled = torch.compile(broken, backend="eager")
    compiled(x := torch.ones(4, 8))
    fuse_pass.explain(torch.sin, x), fuse_pass.explain(broken, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), broken(x))


def test_layers_with_no_line_go_by_their_names():
    model = torch.nn.Sequential(*(torch.nn.GroupNorm(2, 8) for _ in range(2)))
    assert [site.source for site in fuse_pass.explain(model, torch.ones(1, 8, 4)).sites] == ["model.0:0", "model.1:0"]


def test_a_gate_and_a_modulation_are_named():
    def fn(x, y):
        return rms(x) * F.silu(y), F.layer_norm(x @ y, (8,)) * (1 + y[0]) + x[0]

    report = fuse_pass.explain(fn, torch.ones(8, 8), torch.ones(8, 8))
    assert [site.absorbed for site in report.sites] == ["RMSNorm + SiLU", "LayerNorm + modulation"]


def test_the_recompile_limit_is_named():
    def fn(x, name):
        return x.view(len(name), -1)

    with torch._dynamo.config.patch(recompile_limit=1), fuse_pass.record() as report:
        for name in ("a", "bb"):
            torch.compile(fn, backend="fuse_pass")(torch.ones(4), name)
    (entry,) = report.graph_breaks
    assert (entry.source, entry.eager) == (f"{__file__}:{fn.__code__.co_firstlineno}", True)
    assert "limit" in entry.reason
