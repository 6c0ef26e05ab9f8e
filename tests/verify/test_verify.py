"""The option verify: silent on right rewrites, and loud on a wrong kernel or a wrong matcher."""

import inspect
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import half_split, rms
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.rowwise import Rows
from fuse_pass import FusedBackend
from fuse_pass.options import Options
from fuse_pass.verify import sites
from fuse_pass.verify.sites import VerificationError
from fuse_patterns.fx import pointwise
from fuse_patterns.fx.nodes import aten
from tests.support.checking import Trap, check
from tests.support.graphs import rewriting
from tests.support.serving import indexer
from tests.support.traps import TRAPS, needs_gpu

VERIFY = FusedBackend(force=True, verify=True)


def attention(x, w, cos, sin):
    return half_split(w * rms(x).to(x.dtype), cos, sin)


def block(x, weight, bias):
    return F.conv2d(F.silu(F.group_norm(F.conv2d(x, weight, bias, padding=1), 4)), weight)


CASES = {
    "qk_norm_rope": lambda: (attention, (randn(6, 4, 32), randn(32), randn(6, 1, 32), randn(6, 1, 32))),
    "norm_act": lambda: (block, (randn(2, 16, 9, 9), randn(16, 16, 3, 3) / 8, randn(16))),
    "indexer_k": lambda: indexer("byte_indices"),
}


def run(family, device, **how):
    fn, args = CASES[family]()
    with torch.no_grad(), fuse_pass.record() as report:
        torch.compile(fn, backend=VERIFY, **how)(*(arg.to(device) for arg in args))
    return report


ON_EACH = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@ON_EACH
@pytest.mark.parametrize("family", CASES)
def test_a_right_rewrite_passes_with_no_cache(family, where):
    counters.clear()
    assert run(family, where, mode="reduce-overhead").fused == {family: 1}
    assert not counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"]


@ON_EACH
@pytest.mark.parametrize(
    ("family", "kind", "spoil"),
    [
        ("qk_norm_rope", Rows, lambda op: {"program": op.program.replace("/ 32.0", "/ 30.0")}),
        ("indexer_k", Rows, lambda op: {"program": op.program.replace("-448.0", "-100.0")}),
        ("indexer_k", Rows, lambda op: {"program": op.program.replace("byte(fp32(", "byte(fp32(1.1 * ")}),
        ("norm_act", GroupNorm, lambda op: {"groups": 2}),
    ],
)
def test_a_wrong_kernel_is_caught(family, kind, spoil, where, monkeypatch):
    def spoiled(right):
        def wrong(op, *args):
            vars(op).update(spoil(op))
            vars(op).pop("parsed", None)
            return right(op, *args)

        return wrong

    for path in ("plan", "reference"):
        monkeypatch.setattr(kind, path, spoiled(getattr(kind, path)))
    with pytest.raises(VerificationError, match=rf"the {family} site at .*\.py:\d+ differs from eager"):
        run(family, where)


@ON_EACH
def test_a_wrong_matcher_is_caught_at_its_line(where, monkeypatch):
    monkeypatch.setitem(pointwise.SPELLINGS, aten.neg.default, lambda input: pointwise.call("abs", input))
    line = inspect.getsourcelines(rms)[1] + 2
    with pytest.raises(VerificationError, match=rf"the qk_norm_rope site at .*subgraphs.py:{line} differs"):
        run("qk_norm_rope", where)


@pytest.mark.many
@pytest.mark.parametrize("name", [name for name in TRAPS if not needs_gpu(TRAPS[name])])
@pytest.mark.once
def test_no_trap_raises_a_false_alarm(name):
    trap = TRAPS[name]()
    if trap.grad:
        return check(trap, VERIFY)
    backend, result = rewriting(Options(force=True, verify=True))
    check(trap, backend)
    assert ("verify" in result.calls) == bool(result.report.fused)


def test_symbolic_sizes(device):
    calls = [(randn(n, 4, 32), randn(32), randn(n, 1, 32), randn(n, 1, 32)) for n in (6, 9)]
    check(Trap(attention, calls, compile_kwargs={"dynamic": True}, one_graph=True), VERIFY)


def test_an_input_with_an_attribute_that_cannot_be_copied():
    x = randn(6, 32)
    x.lock = threading.Lock()
    torch.testing.assert_close(torch.compile(rms, backend=VERIFY)(x), rms(x))


def test_uninitialised_memory_in_a_result_is_not_compared():
    def fn(x):
        return rms(x), torch.empty(4096)

    compiled, x = torch.compile(fn, backend=VERIFY), randn(6, 32)
    for litter in range(10):
        del [torch.full((4096,), 10.0**litter) for _ in range(3)][:]
        torch.testing.assert_close(compiled(x)[0], rms(x))


def test_the_library_gets_a_mask_with_the_strides_that_it_was_given():
    """On a GPU, efficient attention refuses a mask whose rows are not aligned."""
    q, k, mask = randn(2, 4, 3, 16), randn(2, 4, 5, 16), randn(2, 1, 3, 8)[..., :5].expand(2, 4, 3, 5)
    backend, _ = rewriting(Options(force=True, verify=True))
    with torch.no_grad(), mock.patch.object(sites._Eager, "run", autospec=True, side_effect=sites._Eager.run) as run:
        torch.compile(lambda *args: F.scaled_dot_product_attention(*args), backend=backend)(q, k, k + 1, mask)
    assert [given.stride() for given in run.call_args.args[1:] if given.shape == mask.shape] == [mask.stride()]
