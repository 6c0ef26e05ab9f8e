"""`compare`, and the measurements that it shares with the benchmark."""

import contextlib
import copy
import json
import math
import random
from dataclasses import replace
from types import MethodType, SimpleNamespace

import pytest
import torch
from expecttest import assert_expected_inline

import fuse_pass
from fuse_pass._torch import inductor_compile
from fuse_pass._torch.writes import Writes
from fuse_pass.report.entries import Report, SiteReport
from fuse_pass.tools import snapshot
from fuse_pass.tools.compare import Comparison, Result
from fuse_pass.tools.timing import distance, interleaved, interval
from tests.support.blocks import SITES, Block, inputs


def test_each_backend_has_its_own_arguments_and_eagers_random_state(capsys):
    def fn(x, state):
        return x * state["count"].add_(1) + torch.rand(())

    state = {"count": torch.zeros(())}
    with torch.no_grad(), torch._inductor.config.patch(fallback_random=True):
        comparison = fuse_pass.compare(fn, torch.ones(8), state=state)
    assert (state["count"], comparison.inductor.error, comparison.fuse_pass.error) == (0, 0, 0)
    assert (comparison.eager.glue_seconds, comparison.eager.peak_bytes) == (None, None)
    assert "No site was found" in str(comparison)
    assert capsys.readouterr().err.count("fuse_pass.compare [") == 4


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.steps = 0, torch.nn.Buffer(torch.zeros(()))
        self.kept = {"sums": [torch.zeros(())]}

    def forward(self, x, cache, seen):
        self.calls += 1
        seen.append(x)
        cache["rows"][cache["at"]] = x
        cache["at"].add_(1)
        return torch.rms_norm(x, (16,)) * self.calls * len(seen) + self.steps.add_(1) + self.kept["sums"][0].add_(1)


def test_every_call_starts_from_the_same_state_also_in_a_compiled_model(monkeypatch):
    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    model, args = Stateful(), (torch.randn(1, 16), {"rows": torch.zeros(1, 16), "at": torch.tensor([0])}, [])
    model.compile()
    for _ in range(2):
        with torch.no_grad():
            comparison = fuse_pass.compare(model, *args)
        assert (comparison.eager.error, comparison.inductor.error, comparison.fuse_pass.error) == (0, 0, 0)
        assert (model.calls, model.steps, comparison.report.found) == (0, 0, {"rms_norm": 1})


@pytest.mark.parametrize("fails", [False, True])
def test_tensors_outside_the_arguments_are_put_back(fails, monkeypatch):
    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    layer, log = torch.nn.Linear(4, 4), torch.zeros(3, 4)
    optimiser = torch.optim.Adam(layer.parameters(), 0.1, foreach=True)
    layer(torch.ones(4)).sum().backward(), optimiser.step()

    def step(x):
        optimiser.step()
        log[0].add_(x), torch.add(log[0], 1, out=log[2])
        assert not fails
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (log.sum(0) + layer.bias.detach(),))

    before = copy.deepcopy((layer.state_dict(), optimiser.state_dict()["state"], log))
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        comparison = fuse_pass.compare(step, torch.ones(4))
        assert comparison.eager.error == 0 and comparison.fuse_pass.error < 1e-4
    torch.testing.assert_close((layer.state_dict(), optimiser.state_dict()["state"], log), before, atol=0, rtol=0)


def test_state_of_every_kind_starts_each_call_alike(monkeypatch):
    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    norm, pool, offloaded, unloaded, made = (
        torch.nn.BatchNorm1d(4),
        torch.zeros(8),
        torch.ones(4),
        torch.ones(4, device="meta"),
        [],
    )
    holder = torch.nn.Module()
    holder.part = torch.nn.Buffer(pool[:2])

    @torch.compiler.disable
    def forward(_, x):
        made.extend([] if made else [torch.zeros(4)])
        offloaded.untyped_storage().resize_(16)
        y = norm(x) + offloaded.fill_(1) + pool.add_(1).sum() + made[0].add_(1)
        offloaded.untyped_storage().resize_(0), unloaded.zero_()
        return y

    with torch.no_grad():
        comparison = fuse_pass.compare(MethodType(forward, holder), torch.randn(3, 4))
    assert (comparison.eager.error, comparison.fuse_pass.error) == (0, 0)
    assert not norm.running_mean.any() and not pool.any()


def test_only_older_memory_is_copied_and_only_once():
    old, known, kept = torch.ones(4), torch.ones(4), []
    with Writes(kept, [known]):
        (old * 2).add_(1)[0].zero_(), known.zero_(), old[:2].zero_(), old[2:].zero_()
    assert [saved.view(old.dtype).tolist() for _, saved in kept] == [[1] * 4]


def test_arguments_with_a_history_or_expanded_nans_are_copied():
    derived = torch.ones(3, requires_grad=True) * 2
    (holder, nans), before = snapshot.copied((SimpleNamespace(x=derived), torch.tensor(torch.nan).expand(3)))
    holder.x.detach().zero_()
    before.restore()
    assert holder.x is not derived and holder.x.tolist() == [2, 2, 2] and nans.isnan().all()


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="call it once"):
        fuse_pass.compare(torch.nn.LazyLinear(4), torch.ones(4))


def test_it_uses_up_neither_the_recompile_limit_nor_random_numbers(monkeypatch):
    def fn(x):
        return x + torch.rand(4)

    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    compiled = torch.compile(fn, backend="eager", fullgraph=True)
    compiled(torch.ones(4))
    state = torch.get_rng_state()
    fuse_pass.compare(fn, torch.ones(4))
    assert torch.equal(torch.get_rng_state(), state)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert compiled(torch.ones(4, dtype=torch.float64)).dtype == torch.float64


def test_what_cannot_be_compared_is_said(monkeypatch):
    def given_up(x):
        for _ in range(2):
            x.add_(1 if x.sum() > 0 else 2)

    monkeypatch.setattr(inductor_compile.Inductor, "__call__", lambda _, module, inputs: module.forward)
    comparison = fuse_pass.compare(given_up, torch.ones(4))
    assert comparison.fuse_pass.error is None
    assert [each.eager for each in comparison.report.graph_breaks] == [True]
    assert "Two calls in eager are" in str(fuse_pass.compare(lambda x: x * torch.rand(4), torch.ones(4)))


@pytest.mark.gpu
def test_on_a_gpu_it_has_every_figure():
    with torch.no_grad():
        comparison = fuse_pass.compare(Block().cuda(), *(given.cuda() for given in inputs(64)))
    print(comparison)
    assert comparison.report.fused == SITES
    for result in (comparison.eager, comparison.inductor, comparison.fuse_pass):
        assert min(result.seconds, result.glue_seconds, result.peak_bytes) > 0
        assert result.error < 1e-4


MEASURED = Comparison(
    Result(0.085, 0.06, 2**31, 0, 0, (0.085,) * 3),
    Result(0.0356, 0.0172, 2**30, 31.2, 0.028, (0.035, 0.0356, 0.0363)),
    Result(0.0227, 0.0044, 2**29, 25, 0.029, (0.0227,) * 3),
    Report([SiteReport("norm_act", "model.py:1", "fused", "")], graphs=["Decoder"]),
)


def test_its_text():
    assert_expected_inline(
        str(MEASURED),
        """\
                time       glue  peak memory  compile  distance from eager
eager      85.000 ms  60.000 ms       2.1 GB        -                    -
inductor   35.600 ms  17.200 ms       1.1 GB   31.2 s              2.8e-02
fuse_pass  22.700 ms   4.400 ms     536.9 MB   25.0 s              2.9e-02

fuse_pass is 1.57x as fast as stock Inductor (95% interval 1.54x to 1.60x), with 1 of 1 sites fused.""",
    )
    assert "ties with" in str(replace(MEASURED, fuse_pass=MEASURED.inductor))


def test_a_gain_that_the_noise_could_explain_is_a_tie():
    noisy = replace(MEASURED.fuse_pass, samples=(0.01, 0.0227, 0.05))
    assert "ties with" in str(replace(MEASURED, fuse_pass=noisy))


def test_its_json_is_valid_after_a_nan():
    text = replace(MEASURED, fuse_pass=replace(MEASURED.fuse_pass, error=math.nan)).to_json()
    data = json.loads(text, parse_constant=pytest.fail)
    assert (data["speedup"], data["interval"]) == (MEASURED.speedup, list(MEASURED.interval))
    assert (data["inductor"]["error"], data["fuse_pass"]["error"]) == (0.028, "nan")
    assert data["report"]["fused"] == {"norm_act": 1}


def test_the_interval_holds_the_true_ratio_about_19_times_in_20():
    draw = random.Random(0).lognormvariate
    found = [interval(*([ratio * draw(0, 0.05) for _ in range(15)] for ratio in (1.5, 1))) for _ in range(200)]
    assert 180 <= sum(low <= 1.5 <= high for low, high in found) < 200
    assert all(1.3 < low < high < 1.75 for low, high in found)


def test_a_drift_that_slows_both_alike_does_not_widen_the_interval():
    clocks = [iter(range(1, 16)) for _ in range(2)]
    times = interleaved({"slow": lambda: 2.0 * next(clocks[0]), "fast": lambda: 1.0 * next(clocks[1])})
    assert interval(times["slow"], times["fast"]) == (2, 2)


@pytest.fixture
def compilations(monkeypatch):
    """Inductor's settings and whether the sizes are symbolic, for each graph of a norm. No code is generated."""
    seen = []

    def compile_nothing(inductor, module, inputs):
        if "rms_norm" in module.code:
            seen.append((inductor.config, any(isinstance(each, torch.SymInt) for each in inputs)))
        return module.forward

    monkeypatch.setattr(inductor_compile.Inductor, "__call__", compile_nothing)
    return seen


def scaled(x, mode=1, dynamic=1, options=1, backend=1):
    return torch.rms_norm(x, (16,)) * mode * dynamic * options * backend


def test_both_sides_get_the_mode_and_the_model_gets_every_keyword(compilations):
    backend = fuse_pass.FusedBackend(disable="rms_norm")
    compare = fuse_pass.compare_with(mode="reduce-overhead", dynamic=True, fullgraph=True, backend=backend)
    assert "disable" in compare(scaled, torch.ones(4, 16), mode=2).report.sites[0].reason
    assert compilations == [({"triton.cudagraphs": True}, True)] * 2
    keywords = {"mode": "a", "dynamic": "b", "options": "c", "backend": "d", "model": "e", "how": "f"}

    def needs_all(x, *, mode, dynamic, options, backend, model, how):
        return x + 1

    for each in (compare, fuse_pass.compare):
        assert each(needs_all, torch.ones(4), **keywords).report.graphs == ["needs_all"]


def test_stock_inductor_gets_neither_our_options_nor_our_pass(compilations):
    options = fuse_pass.inductor_config({"size_asserts": False}) | {"fuse_pass.disable": "rms_norm"}
    comparison = fuse_pass.compare_with(options=options)(scaled, torch.ones(4, 16))
    stock, _ = compilations[0]
    assert (stock["size_asserts"], stock["joint_custom_pre_pass"]) == (False, None)
    assert "disable" in comparison.report.sites[0].reason


@pytest.mark.parametrize("wrong", [{"backend": "eager"}, {"options": {"fuse_pass.forse": True}}, {"mode": "fastest"}])
def test_a_wrong_setting_is_refused_at_once(wrong):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"eager|forse|fastest"):
        fuse_pass.compare_with(**wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{"mode": "reduce-overhead"}, {"dynamic": True}], ids=["cuda_graphs", "dynamic"])
def test_on_a_gpu_it_measures_a_deployment(keywords):
    with torch.no_grad():
        comparison = fuse_pass.compare_with(**keywords)(Block().cuda(), *(given.cuda() for given in inputs(64)))
    low, high = json.loads(comparison.to_json())["interval"]
    assert comparison.report.fused and 0 < low <= high
    assert comparison.fuse_pass.error < 1e-4 and comparison.inductor.error < 1e-4
    assert (comparison.fuse_pass.peak_bytes is None) == ("mode" in keywords)


def test_distance_takes_the_worst_output_and_equal_infinities_as_equal():
    want = [torch.tensor([3.0, 4.0, -torch.inf, torch.nan]), torch.tensor([True]), torch.ones(0)]
    assert distance(want, want) == {"error": 0, "identical": 1, "same_bits": True}
    got = [torch.tensor([3.0, 4.5, -torch.inf, torch.nan]), *want[1:]]
    assert distance(got, want) == {"error": pytest.approx(0.1), "identical": 0.75, "same_bits": False}
    assert not distance([torch.tensor([0.0])], [torch.tensor([-0.0])])["same_bits"]
    assert distance([torch.tensor([torch.nan])], [torch.ones(1)])["error"] != 0
