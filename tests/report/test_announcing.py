"""The line that is logged for each graph, and the warning of a forgotten `no_grad`."""

import contextlib
import logging
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fuse_pass
from fuse_kernels import hardware
from fuse_pass import backend
from fuse_pass._torch import inductor_compile
from fuse_pass.report import announcing
from tests.support.blocks import Block, inputs

WAYS = {
    "backend": lambda **options: {"backend": fuse_pass.FusedBackend(**options)},
    "inductor_config": lambda **options: {"options": fuse_pass.inductor_config(**options)},
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(64))

    def forward(self, x):
        x = x @ self.weight
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "fuse_pass"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_graph_is_logged_also_when_its_code_comes_from_the_cache(way, caplog):
    caplog.set_level(logging.INFO, "fuse_pass")
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            torch.compile(Layer(), **WAYS[way](force=True))(torch.ones(32, 64))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert lines(caplog) == ["Layer: rms_norm: 1 of 1 sites fused"] * 2


@pytest.mark.usefixtures("no_code")
@pytest.mark.parametrize(
    ("logger", "level", "expected"),
    [
        ("fuse_pass", "INFO", ["a supported GPU would fuse 1 of 1"]),
        (None, "INFO", ["untouched"]),
        (None, "WARNING", []),
    ],
)
def test_a_graph_is_traced_for_the_log_only_on_request(logger, level, expected, caplog, monkeypatch):
    traced, analyse = [], backend.analyse
    monkeypatch.setattr(backend, "analyse", lambda *args: traced.append(args) or analyse(*args))
    caplog.set_level(level, logger)
    with torch.no_grad():
        torch.compile(Layer(), backend="fuse_pass")(torch.ones(32, 64))
    assert all(words in line for words, line in zip(expected, lines(caplog), strict=True))
    assert len(traced) == bool(logger)


@contextlib.contextmanager
def heard():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is fuse_pass.FusePassWarning]


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(announcing, "_WARNED", [])


@pytest.fixture
def cpu_as_a_card(monkeypatch):
    monkeypatch.setattr(hardware, "unsupported", lambda _: None)
    monkeypatch.setattr(hardware, "card", lambda _: hardware.MEASURED)


@pytest.fixture
def cache_hits(monkeypatch):
    """Every compilation is as a cache hit, in which the pass does not run."""
    monkeypatch.setattr(inductor_compile.Inductor, "with_table", lambda _, module, *args: module.forward)


ADVICE = "runs in eval mode with gradients on, so fuse_pass leaves work to Inductor that it could fuse. For inference, call it under torch.no_grad()."


@pytest.mark.usefixtures("cpu_as_a_card", "cache_hits")
@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "function"])
def test_a_forgotten_no_grad_warns_once(wrapped):
    layer = Layer().eval()
    compiled = torch.compile((lambda x: layer(x)) if wrapped else layer, backend="fuse_pass", dynamic=False)
    with heard() as messages:
        compiled(layer(torch.ones(32, 64))), compiled(torch.ones(40, 64))
    assert messages == [f"{'<lambda>' if wrapped else 'Layer'} {ADVICE}"]


QUIET = {
    "training": lambda x: (Layer(), x),
    "a part in training": lambda x: (nn.Sequential(Layer().eval(), nn.Dropout()), x),
    "a frozen model in a loss": lambda x: (Layer().eval().requires_grad_(False), x.requires_grad_() * 2),
    "an adapter": lambda x: (nn.Sequential(Layer(), Layer().requires_grad_(False)).eval(), x),
    "an input that is optimised": lambda x: (Layer().eval(), x.requires_grad_()),
    "one that is prepared first": lambda x: (Layer().eval(), (x.requires_grad_() - 0.5) * 2),
    "no site": lambda x: (nn.PReLU().eval(), x),
    "a site that would not pay": lambda x: (nn.Linear(64, 64).eval(), x),
}


@pytest.mark.many
@pytest.mark.usefixtures("cpu_as_a_card", "cache_hits")
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("case", QUIET)
def test_real_gradients_and_idle_advice_give_no_warning(case):
    model, x = QUIET[case](torch.ones(32, 64))
    with heard() as messages, fuse_pass.record() as report:
        assert torch.compile(model, backend="fuse_pass")(x).requires_grad
    assert report.graphs and messages == []
    with torch.no_grad():
        assert bool(fuse_pass.explain(model, x).fused) == ("site" not in case)


@pytest.mark.usefixtures("no_code")
def test_without_a_gpu_there_is_nothing_to_warn_of():
    with heard() as messages, fuse_pass.record() as report:
        torch.compile(Layer().eval(), backend="fuse_pass")(torch.ones(32, 64))
    assert report.found and messages == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_real_compilation_warns(where, way, request):
    if where == "cpu":
        request.getfixturevalue("cpu_as_a_card")
    block, args = Block().to(where).eval(), [given.to(where) for given in inputs()]
    with heard() as messages, torch._functorch.config.patch(enable_autograd_cache=False):
        result = torch.compile(block, **WAYS[way](disable="attention"))(*args)
    assert messages == [f"Block {ADVICE}"]
    got, want = (torch.autograd.grad(y[..., 0].sum(), block.q.weight) for y in (result, block(*args)))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)
