"""Which products take their GELU into the library's epilogue, and with what values."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import randn
from fuse_pass import FusedBackend
from fuse_pass.options import Options
from tests.support.checking import BF16, F16, F32, Trap, check
from tests.support.graphs import FORCE, rewriting, rewritten
from tests.support.mlps import activated, block_operands, gelu, layer, new_gelu, operands, single_block

DEFAULT = Options()
SPELLINGS = {
    "operator": activated,
    "new": lambda *args: new_gelu(F.linear(*args)),
    "fast": lambda *args: 0.5 * (h := F.linear(*args)) * (1 + torch.tanh(h * 0.7978845608 * (1 + 0.044715 * h * h))),
    "sigmoid": lambda *args: (h := F.linear(*args)) * torch.sigmoid(1.5957691216 * (h + 0.044715 * h**3)),
    "halved": lambda *args: (h := F.linear(*args)) * (1 + torch.tanh(0.79788456 * h + 0.03567741 * h**3)) / 2,
    "in_fp32": lambda *args: new_gelu(F.linear(*args).float()).to(args[0].dtype),
    "dropout": lambda *args: F.dropout(gelu(F.dropout(F.linear(*args), training=False)), training=False),
    "bias_apart": lambda x, w, bias: gelu(bias.view(1, 1, -1) + x @ w.T),
    "reshaped": lambda *args: gelu(F.linear(*args).view(2, 24, 4, -1)),
}
OTHER_FUNCTIONS = {
    "erf": F.gelu,
    "quick": lambda h: h * torch.sigmoid(1.702 * h),
    "other_cubic": lambda h: new_gelu(h, 0.044),
    "scaled": lambda h: new_gelu(h * 1.01),
    "clipped_inside": lambda h: gelu(h.clamp(max=1000)),
    "silu": F.silu,
    "through_fp16": lambda h: gelu(h.half()).bfloat16(),
}
LEFT = {
    "another reader": lambda x, w, bias: (gelu(h := F.linear(x, w, bias)), h),
    "with a bias of its dtype": lambda x, w, bias: gelu(F.linear(x, w)),
    "plain product": lambda x, w, bias: gelu(torch.addmm(bias, x[0], w.T, beta=2)),
    "would still run": lambda x, w, bias: activated(x, w, bias) * F.linear(x, w),
    "the step behind it": lambda x, w, bias: activated(x, w, bias).mT.contiguous(),
    "not contiguous": lambda x, w, bias: activated(x, w[:64], bias[::2]),
    "multiples of 16 bytes": lambda x, w, bias: activated(x, w[:100], bias[:100]),
    "rows are not known": lambda x, w, bias: activated(x[0], F.pad(w, (0, 4))[:, :-4], bias),
    "which the library cannot": lambda x, w, bias: torch.cat([x, activated(x, w, bias)], -1),
    "in two parts would cost more": lambda x, w, bias: single_block(x, w, bias, x, w.repeat(1, 3), bias),
}


def entries(report):
    return [site for site in report.sites if site.family == "epilogue"]


@pytest.fixture
def decided(card_of):
    def on_a_card(fn, *args, options=DEFAULT, capability=(9, 0)):
        card_of(capability)
        return rewritten(fn, *args, options=options, fake_gpu=True)

    return on_a_card


def test_the_graph_of_an_mlp(decided):
    result = decided(lambda x, w, bias, down: activated(x, w, bias) @ down, *operands(), randn(128, 64))
    assert_expected_inline(
        result.text,
        """\
t0 = view(in0, [48, 64])
t1 = permute(in1, [1, 0])
t2 = _addmm_activation(in2, t0, t1, use_gelu=True)
t3 = reshape(t2, [2, 24, 128])
t4 = view(t3, [48, 128])
t5 = mm(t4, in3)
t6 = view(t5, [2, 24, 64])
return t6""",
    )


def test_the_graph_of_a_cat(decided):
    assert_expected_inline(
        decided(single_block, *block_operands(), options=FORCE).text,
        """\
t0 = view(in0, [48, 64])
t1 = permute(in1, [1, 0])
t2 = _addmm_activation(in2, t0, t1, use_gelu=True)
t3 = permute(in3, [1, 0])
t4 = slice(t3, 0, 0, 64)
t5 = slice(t3, 0, 64)
t6 = addmm(in5, in4, t4)
t7 = accumulate(t6, t2, t5)
t8 = view(t7, [2, 24, 64])
return t8""",
    )


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_call(name, decided):
    assert [call for call in decided(SPELLINGS[name], *operands()).work if call != "clone"] == ["_addmm_activation"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_keeps_its_values(name, device):
    result = rewritten(SPELLINGS[name], *operands(), options=FORCE.updated(verify=True))
    assert result.report.fused["epilogue"] == 1


@pytest.mark.parametrize("rows", [1, 24])
def test_the_values_are_those_with_tanh(rows, device):
    """At -3 the GELU with erf is 11% larger. With one row, torch runs the GELU as a kernel of its own."""
    x, w, bias = randn(rows, 16, dtype=F16), torch.zeros(32, 16, dtype=F16), torch.full((32,), -3, dtype=F16)
    backend, result = rewriting()
    got = torch.compile(activated, backend=backend)(x, w, bias)
    assert result.report.fused["epilogue"] == 1
    torch.testing.assert_close(got, activated(x, w, bias), rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_special_values_make_no_other_nan(dtype, device):
    bias = torch.tensor([torch.inf, -torch.inf, torch.nan, 6e4, -6e4, 1e4, -50, 0] * 4, dtype=dtype)
    args = randn(24, 16, dtype=dtype), torch.zeros(32, 16, dtype=dtype), bias
    assert rewritten(activated, *args).report.fused["epilogue"] == 1


@pytest.mark.parametrize("gelu_first", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_a_cat_keeps_its_values(gelu_first, dynamic, biased):
    def fn(*args):
        return single_block(*args[:-1], args[-1] if biased else None, gelu_first)

    result = rewritten(fn, *block_operands(), options=FORCE.updated(verify=True), dynamic=dynamic)
    assert [site.absorbed for site in entries(result.report)] == ["product + GELU + cat"]
    assert "cat" not in result.calls


@pytest.mark.parametrize("name", ["fp16", "rows", "returned", "twice", "as_the_weight", "reshaped"])
def test_any_other_cat_stays(name):
    def fn(x, w, bias, attended, down, down_bias):
        g = activated(x, w, bias)
        parts = {"rows": ([g, attended.repeat(1, 1, 2)], 1), "twice": ([g, g], 2)}.get(name, ([attended, g], 2))
        whole = torch.cat(*parts)
        if name == "as_the_weight":
            return down[:, :48] @ whole.flatten(0, 1)
        rows = whole.view(2, 48, 96) if name == "reshaped" else whole
        return F.linear(rows, down.repeat(1, 2)[:, : rows.shape[-1]]), whole if name == "returned" else None

    result = rewritten(fn, *block_operands(dtype=F16 if name == "fp16" else BF16))
    assert [site.outcome for site in entries(result.report)] == ["left"]


@pytest.mark.parametrize("name", OTHER_FUNCTIONS)
def test_another_function_is_no_site(name):
    assert not entries(rewritten(lambda *args: OTHER_FUNCTIONS[name](F.linear(*args)), *operands()).report)


@pytest.mark.parametrize("reason", LEFT)
def test_a_site_is_left_with_its_reason(reason, decided):
    (site,) = entries(decided(LEFT[reason], *operands()).report)
    assert site.outcome == "left" and reason in site.reason


def test_fp32_and_a_few_rows_are_no_site(decided):
    assert not entries(decided(activated, *operands(dtype=F32)).report)
    for rows in (1, 4):
        assert [site.family for site in decided(activated, *operands(rows)).report.sites] == ["matvec"]


@pytest.mark.parametrize("force", [False, True])
def test_a_quantiser_keeps_its_activation(force, decided):
    def fn(*args):
        g = activated(*args).float()
        scale = g.abs().amax(-1, True) / 448
        return (g / scale).to(torch.float8_e4m3fn), scale

    assert decided(fn, *operands(2048, 64, 4096), options=Options(force=force)).report.fused == {"swiglu": 1}


def test_an_unmeasured_card_and_exact_leave_it(decided):
    (site,) = decided(activated, *operands(), capability=(8, 0)).report.sites
    assert site.outcome == "left" and "has not been measured" in site.reason
    (site,) = decided(activated, *operands(), options=FORCE.updated(exact=True)).report.sites
    assert site.outcome == "left" and "eager's order" in site.reason


def test_gradients_leave_it():
    args = tuple(arg.requires_grad_() for arg in operands())
    with fuse_pass.record() as report:
        check(Trap(activated, [args], grad=True), FusedBackend(force=True))
    assert [site.outcome for site in entries(report)] == ["left"]


@pytest.mark.parametrize("standalone", [False, True])
def test_other_row_counts_need_no_new_graph(standalone, device):
    def fn(x, w, bias, attended, down, down_bias):
        y = single_block(x, w, bias, attended, down, down_bias)
        return y, new_gelu(F.linear(x, w, -bias))

    calls = [block_operands(rows) for rows in (24, 37, 3)]
    for args in calls:
        torch._dynamo.mark_dynamic(args[0], 1)
        torch._dynamo.mark_dynamic(args[3], 1)
    how = ("inductor", fuse_pass.inductor_config(force=True)) if standalone else (FusedBackend(force=True),)
    with fuse_pass.record() as report:
        check(Trap(fn, calls, one_graph=True, tolerance=0.05), *how)
    assert report.fused["epilogue"] == 2


@pytest.mark.gpu
def test_a_large_block_runs_the_librarys_epilogue():
    """Unforced, in a CUDA graph, and as near to fp32 as eager is but for the partial sum's rounding."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the measured card")
    with torch.device("cuda"):
        args = randn(1, 4608, 3072), *layer(3072, 12288), randn(1, 4608, 3072), *layer(15360, 3072)
    compiled = torch.compile(single_block, backend=FusedBackend(), mode="reduce-overhead")
    with torch.no_grad(), fuse_pass.record() as report:
        ideal, eager = single_block(*(arg.float() for arg in args)), single_block(*args)
        errors = [(compiled(*args) - ideal).norm().item() for _ in range(3)]
    assert report.fused == {"epilogue": 1}
    assert max(errors) < 1.25 * (eager - ideal).norm().item()
