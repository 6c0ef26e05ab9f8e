"""A quantiser behind any site: fp8 or int8, with a fixed scale or one for each block, row or tensor."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torchao.quantization import Float8Tensor, Int8Tensor, PerRow, PerTensor
from torchao.quantization.granularity import PerBlock
from torchao.quantization.quantize_.common import KernelPreference

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import half_split, rms
from fuse_kernels import hardware
from fuse_pass.options import Options
from tests.support import emulation, offline
from tests.support.generated import code_of, seeded
from tests.support.graphs import rewriting, rewritten
from tests.support.rows import assert_same_bytes, both_ways, only_kernels
from tests.support.serving import FP8, as_on_a_cpu, by_reciprocal, largest

WIDTH = 256


def by_torchao(granularity):
    def quantise(y):
        made = Float8Tensor.from_hp(y, granularity=granularity, kernel_preference=KernelPreference.TORCH)
        return made.qdata, made.scale

    return quantise


@torch.compiler.allow_in_graph  # In a model, this runs below Dynamo too, in the dispatch of the weight.
def int8_by_torchao(y):
    made = Int8Tensor.from_hp(y, PerRow())
    return made.qdata, made.scale


def int8_with_no_floor(y):
    """A row of zeros gives NaN on the way."""
    scale = largest(y.float()) * (1 / 127)
    return (y / scale).round().to(torch.int8), scale


def whole_tensor(y):
    scale = y.float().abs().max().clamp(min=1e-12) * (1 / 448)
    return (y.float() * scale.reciprocal()).clamp(-448, 448).to(FP8), scale


# Each has its name in the report.
QUANTISERS = {
    "fixed": (lambda y: [(y.float() * 16).clamp(-448, 448).to(FP8)], "fp8"),
    "fixed_int8": (lambda y: [(y.float() * 16).round().clamp(-128, 127).to(torch.int8)], "int8"),
    "rows": (lambda y: by_reciprocal(y.float()), "fp8"),
    "torchao_rows": (by_torchao(PerRow()), "fp8"),
    "torchao_blocks": (by_torchao(PerBlock([1, 128])), "fp8"),
    "torchao_int8": (int8_by_torchao, "int8"),
    "int8_with_no_floor": (int8_with_no_floor, "int8"),
    "torchao_tensor": (by_torchao(PerTensor()), "maximum"),
    "whole_tensor": (whole_tensor, "maximum"),
}


def modulated(r, x, gate):
    r = r + gate * x
    return F.layer_norm(r, (WIDTH,)) * (1 + gate), r


def rotated(r, x, gate):
    return (half_split(rms(r.unflatten(-1, (2, -1))).to(r.dtype), *x[:, :, None].chunk(2, -1)),)


# Each gives the tensor to quantise first, and has its family and its words in the report.
SITES = {
    "modulated": (modulated, "gated_residual", "gated add + LayerNorm + modulation"),
    "rms_norm": (lambda r, x, gate: [rms(r).to(r.dtype) * gate], "rms_norm", "RMSNorm"),
    "rotated": (rotated, "qk_norm_rope", "norm + rotation"),
    "clamped": (lambda r, x, gate: [F.silu(r.clamp(max=2)) * x.clamp(-2, 2)], "swiglu", "clamped SwiGLU"),
    "gelu": (lambda r, x, gate: [torch.cat([r, F.gelu(x, approximate="tanh")], -1)], "swiglu", "activation + cat"),
    "swiglu": (lambda r, x, gate: [F.silu(r) * x], "swiglu", "activation"),
}


def layer(site, quantiser):
    """The first row of every result is zero."""

    def fn(*args):
        y, *others = SITES[site][0](*args)
        return *QUANTISERS[quantiser][0](y.view(-1, y.shape[-1])), *others

    r, x = randn(2, 2, 3, WIDTH)
    r[0, 0] = x[0, 0] = 0
    return fn, (r.clone(), x.clone(), randn(2, 1, WIDTH))


def checked(fn, args, kernels, options=Options(force=True), **compile_kwargs):  # noqa: B008
    backend, result = rewriting(options)
    with both_ways():
        assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend, **compile_kwargs)
    return result


def assert_taken_in(site, quantiser, kernels):
    fn, args = layer(site, quantiser)
    backend, result = rewriting(Options(), run=False)
    torch.compile(fn, backend=backend, fullgraph=True)(*args)
    (found,), (_, family, words) = result.report.sites, SITES[site]
    assert (found.family, found.absorbed) == (family, f"{words} + {QUANTISERS[quantiser][1]}")
    assert found.reason.endswith("a GPU would fuse it")
    torch.compiler.reset()
    work = checked(fn, args, kernels).work
    assert "abs" not in work if QUANTISERS[quantiser][1] == "maximum" else work == [family]


@pytest.mark.many
@pytest.mark.parametrize("quantiser", QUANTISERS)
@pytest.mark.once
def test_each_quantiser_behind_a_modulation(quantiser, kernels):
    assert_taken_in("modulated", quantiser, kernels)


@pytest.mark.many
@pytest.mark.parametrize(
    ("site", "quantiser"),
    [
        ("rms_norm", "torchao_int8"),
        ("rotated", "torchao_tensor"),
        ("clamped", "torchao_rows"),
        ("gelu", "torchao_blocks"),
        ("swiglu", "torchao_int8"),
    ],
)
@pytest.mark.once
def test_behind_other_sites(site, quantiser, kernels):
    assert_taken_in(site, quantiser, kernels)


@pytest.mark.once
def test_an_activation_and_a_cat_are_read_once(kernels):
    assert_expected_inline(
        as_on_a_cpu(checked(*layer("gelu", "torchao_rows"), kernels).text),
        """\
t0 = swiglu(in0, in1):
    y0 = empty(fp32, [6, 1], [0, 1])
    y1 = empty(e4m3, [6, 512], [0, 1])
    for i0, h in rows(2, 3):
        t0 = x0[i0, h, j256]
        t1 = x1[i0, h, j256]
        t2 = bf16(t1 * 0.5 * (tanh((t1 + t1 * t1 * t1 * 0.044715) * 0.7978845608028654) + 1.0))
        t3 = bf16(bf16(max(amax(abs(t0), j256), amax(abs(t2), j256))) / 448.0)
        y0[3 * i0 + h, 0] = t3
        y1[3 * i0 + h, j256] = e4m3(min(max(t0 / t3, -448.0), 448.0))
        y1[3 * i0 + h, j256 + 256] = e4m3(min(max(t2 / t3, -448.0), 448.0))
return t0.1, t0""",
    )


@pytest.mark.once
def test_the_cat_may_have_the_merged_heads_of_an_attention(kernels):
    def fn(heads, x):
        y = torch.cat([heads.transpose(1, 2).flatten(2), F.gelu(x, approximate="tanh")], -1)
        return by_torchao(PerRow())(y)

    result = checked(fn, (randn(2, 3, 4, 32).transpose(1, 2), 3 * randn(2, 3, WIDTH)), kernels)
    assert (result.work, result.report.sites[0].absorbed) == (["swiglu"], "activation + cat + fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.1, 1, 4])
def test_a_large_gelu_is_quantised_to_eagers_bytes(spread):
    def fn(x):
        return by_torchao(PerRow())(F.gelu(x, approximate="tanh"))[0]

    x = spread * torch.randn(512, 12288, device="cuda", dtype=torch.bfloat16)
    with fuse_pass.record() as report:
        got = torch.compile(fn, backend="fuse_pass")(x)
    assert report.fused["swiglu"] == 1
    assert (got.view(torch.uint8) == fn(x).view(torch.uint8)).float().mean() > 0.999


@pytest.mark.once
def test_blocks_share_one_pass_with_the_residual_sum(kernels):
    assert_expected_inline(
        as_on_a_cpu(checked(*layer("modulated", "torchao_blocks"), kernels).text),
        """\
t0 = gated_residual(in0, in1, in2):
    y0 = empty(bf16, [2, 3, 256], [0, 1, 2])
    y1 = empty(fp32, [6, 2], [0, 1])
    y2 = empty(e4m3, [6, 256], [0, 1])
    for i0, i1, h in rows(2, 3, 2):
        t0 = x1[i0, 0, 128 * h + j128]
        t1 = bf16(x0[i0, i1, 128 * h + j128] + bf16(t0 * x2[i0, i1, 128 * h + j128]))
        t2 = t1 - sum(t1, j128, h) / 256.0
        t3 = bf16(bf16(t2 * rsqrt(sum(t2 * t2, j128, h) / 256.0 + 1e-05)) * bf16(t0 + 1.0))
        t4 = bf16(bf16(amax(abs(t3), j128)) / 448.0)
        y1[3 * i0 + i1, h] = t4
        y2[3 * i0 + i1, 128 * h + j128] = e4m3(min(max(t3 / t4, -448.0), 448.0))
        y0[i0, i1, 128 * h + j128] = t1
return t0.2, t0.1, t0""",
    )


def test_one_maximum_serves_the_quantisers_of_several_products(kernels):
    def fn(x):
        y = rms(x).to(x.dtype)
        return *whole_tensor(y), y.abs().amax((0, 1), keepdim=True)

    assert_expected_inline(
        checked(fn, [randn(5, 16)], kernels).text,
        """\
t0 = rms_norm(in0):
    y0 = empty(bf16, [5, 16], [0, 1])
    y1 = empty(bf16, [5], [0])
    for h in rows(5):
        t0 = x0[h, j16]
        t1 = bf16(t0 * rsqrt(sum(t0 * t0, j16) / 16.0 + 1e-06))
        y0[h, j16] = t1
        y1[h] = amax(abs(t1), j16)
t1 = amax(t0.1, [0])
t2 = reshape(t1, [])
t3 = convert_element_type(t2, torch.float32)
t4 = reshape(t1, [1, 1])
t5 = clamp_min(t3, 1e-12)
t6 = mul(t5, 0.002232142857142857)
t7 = convert_element_type(t0, torch.float32)
t8 = reciprocal(t6)
t9 = mul(t7, t8)
t10 = clamp_min(t9, -448)
t11 = clamp_max(t10, 448)
t12 = convert_element_type(t11, torch.float8_e4m3fn)
return t12, t6, t4""",
    )


@pytest.mark.once
def test_int8_goes_into_a_cache(kernels):
    def fn(r, x, gate, cache, scales, slots):
        cache[:, slots], scales[:, slots] = int8_with_no_floor(*rotated(r, x, gate))
        return ()

    caches = torch.ones(2, 7, 2, 128, dtype=torch.int8), torch.ones(2, 7, 2, 1)
    result = checked(fn, [*layer("rotated", "fixed")[1], *caches, torch.tensor([5, 0, 2])], kernels)
    assert_expected_inline(" ".join(result.work), """qk_norm_rope copy_ copy_""")


def test_ties_and_special_values_become_eagers_int8(kernel_device):
    def fn(r, x, gate):
        return (r + gate * x).round().clamp(-128, 127).to(torch.int8)

    r = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 0.49999997, 300.0, torch.nan, torch.inf, -torch.inf]] * 2)
    args, (backend, result) = (r, torch.zeros_like(r), torch.ones(11)), rewriting()
    with only_kernels():
        assert torch.equal(torch.compile(fn, backend=backend)(*args), fn(*args))
    assert result.work == ["gated_residual"]


@pytest.mark.parametrize(
    "maximum",
    [lambda y: y[:, 1:].abs().max(), lambda y: y.max(), lambda y: y.abs().amax(0), lambda y: (y.abs() + 1).max()],
)
@pytest.mark.once
def test_another_maximum_is_not_given(maximum):
    def fn(x):
        return (y := rms(x).to(x.dtype)), maximum(y)

    assert [site.absorbed for site in rewritten(fn, randn(5, 16)).report.sites] == ["RMSNorm"]


@pytest.mark.parametrize("quantiser", ["fixed", "whole_tensor"])
@pytest.mark.once
def test_an_activation_is_no_site_where_it_would_save_no_pass(quantiser):
    fn, args = layer("gelu", quantiser)
    assert not rewritten(fn, *args).report.sites


@pytest.mark.many
@pytest.mark.parametrize(
    ("quantiser", "mode"), [("int8_with_no_floor", "verify"), ("whole_tensor", "verify"), ("whole_tensor", "symbolic")]
)
@pytest.mark.once
def test_verify_and_symbolic_sizes(quantiser, mode, kernels):
    options = Options(force=True, verify=mode == "verify")
    fn, args = layer("clamped", quantiser)
    for arg in args[:2] if mode == "symbolic" else ():
        torch._dynamo.mark_dynamic(arg, 1)
    assert checked(fn, args, kernels, options).report.fused == {"swiglu": 1}


@pytest.mark.parametrize(("quantiser", "words"), [("int8_with_no_floor", " + int8"), ("whole_tensor", "")])
@pytest.mark.once
def test_exact_mode_takes_int8_in_and_leaves_a_maximum_to_eager(quantiser, words, monkeypatch):
    monkeypatch.setattr(hardware, "inexact", lambda _: None)
    fn, args = layer("clamped", quantiser)
    (site,) = rewritten(fn, *args, options=Options(force=True, exact=True), fake_gpu=True).report.sites
    assert (site.outcome, site.absorbed) == ("fused", f"clamped SwiGLU{words}")


@pytest.mark.slow
@pytest.mark.parametrize(("site", "quantiser"), [("modulated", "whole_tensor"), ("swiglu", "int8_with_no_floor")])
@pytest.mark.once
def test_a_decomposed_graph_has_the_same_site(site, quantiser):
    fn, args = layer(site, quantiser)
    with fuse_pass.record() as report:
        assert_same_bytes(fn, args, "inductor", options=fuse_pass.inductor_config(force=True))
    assert [site.absorbed for site in report.sites] == [f"{SITES[site][2]} + {QUANTISERS[quantiser][1]}"]


def built_code(site, quantiser):
    code = code_of(layer, (site, quantiser))
    assert offline.build(code)
    return code


@pytest.mark.many
@pytest.mark.parametrize(
    ("site", "quantiser", "launches"),
    [("modulated", "whole_tensor", 3), ("gelu", "int8_with_no_floor", 1)],
)
def test_generated_code_gives_eagers_bytes(pretending, kernels, site, quantiser, launches):
    fn, args = seeded(layer, site, quantiser)
    code = pretending(built_code, site, quantiser)
    assert len(offline.launches(code)) == launches
    backend = "fuse_pass" if kernels == "cuda" else emulation.backend_running(code)
    assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend)
