"""The option exact: eager's bits, from our kernels or else from eager's own operators."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._inductor import compile_fx

import fuse_pass
from benchmarks.models import MODELS, randn
from benchmarks.subgraphs import F32, SUBGRAPHS, half_split, rms
from fuse_kernels import hardware
from fuse_kernels.ops.rowwise import Rows
from fuse_pass import FusedBackend
from fuse_pass.exact import eager_ops
from fuse_pass.faults import FusePassWarning
from fuse_pass.options import Options
from fuse_pass.rewrite import builder
from fuse_pass.verify.sites import VerificationError
from tests.support import offline
from tests.support.blocks import Block, inputs
from tests.support.checking import left_sites
from tests.support.exact import CASES, assert_same_bits
from tests.support.fuzzing import generate
from tests.support.graphs import rewritten
from tests.support.rows import fused
from tests.support.survey import LLMS, SURVEY, call
from tests.support.traps import TRAPS, needs_gpu

EXACT, FORCED = FusedBackend(exact=True), FusedBackend(exact=True, force=True)
OPTIONS = Options(exact=True, force=True)


@pytest.fixture
def established(monkeypatch):
    monkeypatch.setattr(hardware, "inexact", lambda _: None)


def assert_exact(fn, args, backend=FORCED, **how):
    """Also for what the call does to its arguments."""
    ours, eagers = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad(), fuse_pass.record() as report:
        assert_same_bits((torch.compile(fn, backend=backend, **how)(*ours), ours), (fn(*eagers), eagers))
    return report


def test_the_graph_spells_out_atens_steps(established):
    def fn(r, x, gate, weight):
        return F.rms_norm(torch.addcmul(r, x, gate), (256,), weight, 1e-6) * F.silu(x), rms(r @ r.T @ r)

    args = [randn(40, 256) for _ in range(3)] + [randn(256)]
    assert_expected_inline(
        rewritten(fn, *args, options=OPTIONS, fake_gpu=True).text,
        """\
t0 = permute(in0, [1, 0])
t1 = mm(in0, t0)
t2 = mm(t1, in0)
t3 = gated_residual(in1, in2, in0, in3, t2):
    y0 = empty(bf16, [40, 256], [0, 1])
    y1 = empty(fp32, [40, 256], [0, 1])
    for h in rows(40):
        t0 = x0[h, j256]
        t1 = bf16(fma(t0, x1[h, j256], x2[h, j256]))
        y0[h, j256] = bf16(bf16(t1 * aten_rsqrt(aten_mean_square(t1, j256) + 1e-06) * x3[j256]) * bf16(aten_div(t0, 1.0 + aten_exp(neg(t0)))))
    for h in rows(40):
        t0 = x4[h, j256]
        y1[h, j256] = t0 * aten_rsqrt(aten_sum_4x32x1(t0 * t0, j256) * 0.00390625 + 1e-06)
return t3, t3.1""",
    )


@pytest.mark.many
@pytest.mark.parametrize("name", CASES)
@pytest.mark.once
def test_the_kernel_of_a_site_keeps_its_values(name, kernels, established):
    fn, args = CASES[name]()
    report = fused(fn, *args, kernels=kernels, options=OPTIONS).report
    assert report.fused == report.found


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_fused_site_has_eagers_bits(name):
    with torch.device("cuda"):
        fn, args = CASES[name]()
    report = assert_exact(fn, args)
    assert report.fused == report.found != {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qk_partial", "scaled_residual", "gate_add", "swiglu7"])
def test_a_subgraph_has_eagers_bits_over_seeds_sizes_and_scales(name):
    with torch.device("cuda"):
        work = SUBGRAPHS[name](False)
    compiled = torch.compile(work.fn, backend=EXACT)
    with torch.no_grad(), fuse_pass.record() as report:
        for seed in range(60):
            torch.manual_seed(seed)
            tokens, scale = (1, 2, 17, 256, 1797, 4099)[seed % 6], (1, 30, 1e-3, 1e-7, 1e4)[seed % 5]
            shapes = [[tokens if size == 6 else size for size in arg.shape] for arg in work.args]
            args = [(torch.randn(s, device="cuda") * scale).to(a.dtype) for s, a in zip(shapes, work.args, strict=True)]
            assert_same_bits(compiled(*args), work.fn(*args))
    assert report.fused == report.found != {}


def test_a_result_keeps_the_strides_by_which_an_operator_of_eager_reads_it():
    def fn(r, x, gate):
        return (r + gate * x).contiguous().cumsum(-1)

    args = [randn(3, 64, 8).mT, randn(3, 64, 8).mT, randn(3, 8, 1)]
    assert "[0, 2, 1]" in rewritten(fn, *args, options=Options(force=True)).text
    assert "[0, 2, 1]" not in rewritten(fn, *args, options=OPTIONS).text
    assert assert_exact(fn, args).fused == {"gated_residual": 1}


def code_and_ptx(name):
    fn, args = CASES[name]()
    with mock.patch.object(hardware, "inexact", return_value=None):
        code = offline.generated_code(fn, args, backend=EXACT)
    return offline.launches(code), [kernel.asm["ptx"] for kernel in offline.build(code).values()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qk_partial", "swiglu7", "modulated_1152", "rms_3x5120", "indexer_k_store"])
def test_an_exact_site_is_one_launch_with_no_approximate_division(pretending, name):
    launches, (ptx,) = pretending(code_and_ptx, name)
    assert len(launches) == 1
    assert not any(instruction in ptx for instruction in ("div.full", "rcp.approx", "rsqrt.approx.ftz"))


NEAR_MISSES = {
    "a sum with a factor": lambda x: torch.add(x, x.flip(0) * x[0], alpha=0.3),
    "this var": lambda x: (x - x.mean(-1, keepdim=True)) * x.var(-1, keepdim=True).rsqrt() * x[0],
    "this linalg_vector_norm": lambda x: F.normalize(x, dim=-1) * x[0],
    "arithmetic in torch.float64": lambda x: x.double() + x.flip(0).double() * x[0].double(),
    "a sum over [254]": lambda x: F.rms_norm(x[:, :254], (254,)),
    "a sum over [4]": lambda x: rms(x[:, :4]),
    "between two vectors": lambda x: F.rms_norm(x.flatten()[2:130], (128,)),
    "does not lie along memory": lambda x: rms(x.T),
    "a bias and no weight": lambda x: F.layer_norm(x + x.flip(0), (256,), None, x[0]),
    "a matrix product": lambda x: x[:, :128].view(40, 1, 32, 2, 2) @ rms(x.view(40, 4, 64)).view(40, 4, 32, 2, 1),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_site_whose_bits_are_not_known_stays(reason, established):
    result = rewritten(NEAR_MISSES[reason], randn(40, 256, dtype=F32), options=OPTIONS, fake_gpu=True)
    left = [site.reason for site in result.report.sites if site.outcome == "left"]
    assert left
    assert left[0].startswith("left to eager's operators: ")
    assert reason in left[0]


def test_a_symbolic_number_of_rows_must_not_decide_the_order(established):
    def fn(x):
        return rms(x.view(-1, 128)), rms(x.view(-1, 1024) + 1)

    narrow, wide = rewritten(fn, randn(40 * 1024), options=OPTIONS, fake_gpu=True, dynamic=True).report.sites
    assert (narrow.outcome, wide.outcome) == ("fused", "left")
    assert "symbolic number of rows" in wide.reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flux", "h3_vae", "qwen3_decode"])
def test_on_a_card_with_no_record_a_model_has_eagers_bits_too(name, monkeypatch):
    monkeypatch.setattr(hardware, "inexact", lambda _: "not established")
    with torch._inductor.config.patch(force_disable_caches=True):
        assert "left to eager's operators: not established" in str(compare_model(lambda: MODELS[name](False), "cuda"))


def test_where_sums_are_not_established_only_plain_arithmetic_is_fused():
    def fn(r, x, gate):
        return r + gate * x, F.silu(F.group_norm(x, 4)), rms(x.flip(0)), r + 0.3 * x

    report = assert_exact(fn, [randn(2, 8, 64) for _ in range(3)])
    assert (report.fused, sum(report.found.values())) == ({"gated_residual": 1}, 4)
    assert "left to eager's operators: eager's sums and functions are not reproduced on cpu" in str(report)


def glue(x, y, steps):
    z = F.gelu(x * 0.3 + y).softmax(-1) / 3 + (x - y).float().to(x.dtype).float().cos().mean(-1, keepdim=True)
    waves = torch.arange(0.5, 64, device=x.device) / 7 * steps[:, None]
    return (
        z * y + waves,
        -(x * 0),
        F.avg_pool1d(torch.lerp(x, y, 0.25), 2).cumsum(-1),
        x.T @ y + torch.full_like(x, 0.1)[0],
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_rest_of_the_graph_has_eagers_bits(device, dynamic):
    assert_exact(glue, (randn(40, 64), randn(40, 64), torch.arange(40)), EXACT, dynamic=dynamic)


@pytest.mark.parametrize(
    ("fn", "in_eager"),
    [
        (lambda x: x + torch.randn_like(x), False),
        (lambda x: (torch.randn_like(x), torch.rand_like(x) * 2)[::-1], True),
        (lambda x: torch.randn_like(x) + F.dropout(x, 0.3), True),
    ],
)
def test_random_numbers_are_eagers(fn, in_eager, device):
    results = []
    with fuse_pass.record() as report:
        for each in (fn, torch.compile(fn, backend=EXACT)):
            torch.manual_seed(1)
            results.append((each(torch.ones(5, 8)), torch.rand(3)))
    assert_same_bits(*results)
    assert ("runs in eager" in str(report)) == in_eager


@pytest.mark.filterwarnings("ignore:fuse_pass.exact.* gives other strides")
def test_operators_whose_fake_strides_are_wrong(device):
    def fn(x, y):
        image = x.view(1, 8, 8, 4).permute(0, 3, 1, 2)
        return F.pad(image, [1] * 4, "reflect") * 2, F.logsigmoid(x.T) + y, x.T // y, torch.copysign(x.T, y)

    assert_exact(fn, [randn(16, 16, dtype=F32) for _ in range(2)], EXACT)


BEFORE_A_CONVOLUTION = {
    "nothing": lambda x: x,
    "scale": lambda x: x * 2,
    "cat": lambda x: torch.cat([x, x], 2),
    "cat_of_samples": lambda x: torch.cat([x, x]),
    "cat_with_an_empty_tensor": lambda x: torch.cat([x.new_empty(0), x, x], 2),
    "cat_of_one": lambda x: torch.cat([x]),
}


@pytest.mark.many
@pytest.mark.parametrize("step", BEFORE_A_CONVOLUTION)
@pytest.mark.parametrize(("samples", "dynamic"), [(1, False), (1, True), (2, False)])
@pytest.mark.once
def test_tokens_viewed_as_an_image_are_convolved_in_eagers_layout(samples, dynamic, step, device):
    """Eager takes a single sample as contiguous, and several as channels-last."""

    def fn(tokens, weight):
        image = F.conv2d(BEFORE_A_CONVOLUTION[step](tokens.mT.reshape(len(tokens), 96, 12, -1)), weight)
        return image, torch.linalg.vector_norm(image, dim=1)

    args = [randn(samples, 12 * 20, 96, dtype=F32), randn(96, 96, 1, 1, dtype=F32)]
    report = assert_exact(fn, args, EXACT, dynamic=dynamic)
    assert ("runs in eager" in str(report)) == ((samples, step) == (1, "scale"))


@pytest.mark.parametrize("shape", [(2, 12, 14, 1), (2, 1, 1, 96)], ids=["one_channel", "one_pixel"])
def test_a_cat_that_is_both_contiguous_and_channels_last_is_convolved_in_eagers_layout(shape):
    def fn(x, weight):
        image = F.conv2d(torch.cat([x.new_empty(0), x], 2), weight, padding=1)
        return image, torch.linalg.vector_norm(image, dim=1)

    assert_exact(fn, [randn(*shape, dtype=F32).permute(0, 3, 1, 2), randn(96, shape[-1], 3, 3, dtype=F32)], EXACT)


@pytest.mark.many
@pytest.mark.parametrize("shape", [(2, 12, 14, 1), (2, 1, 1, 96)], ids=["one_channel", "one_pixel"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [lambda x: x * 2, F.silu], ids=["product", "silu"])
def test_pointwise_work_on_what_is_both_contiguous_and_channels_last_runs_in_eager(step, shape, dynamic):
    def fn(x, weight):
        image = F.conv2d(step(x), weight, padding=1)
        return image, torch.linalg.vector_norm(image, dim=1)

    args = [randn(*shape, dtype=F32).permute(0, 3, 1, 2), randn(96, shape[-1], 3, 3, dtype=F32)]
    assert "runs in eager" in str(assert_exact(fn, args, EXACT, dynamic=dynamic))


@pytest.mark.slow
def test_an_image_decoder_with_attention_has_eagers_bits_for_one_sample(device):
    from diffusers import AutoencoderKL

    decoder = AutoencoderKL(block_out_channels=(32,), norm_num_groups=4).decoder.eval()
    with torch.device("cpu"):
        assert_exact(decoder, [torch.randn(1, 4, 6, 8, device=device)], EXACT)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_view_whose_size_depends_on_the_data():
    assert_exact(lambda x: x[x[:, 0] > 0].mT.view(1, 96, -1) * 2, [randn(12, 96, dtype=F32)], EXACT, fullgraph=True)


def launches_around_a_dropout(dropout):
    def fn(scores, v):
        return dropout(scores.softmax(-1)[..., :-1]) @ v

    return offline.launches(offline.generated_code(fn, (randn(2, 64, 65), randn(2, 64, 32)), backend=EXACT))


@pytest.mark.parametrize(
    "dropout", [torch.nn.Dropout().eval(), partial(F.dropout, p=0.0), partial(torch.dropout, p=0.5, train=False)]
)
def test_a_dropout_that_does_nothing_gives_a_product_no_other_strides(pretending, dropout):
    assert pretending(launches_around_a_dropout, dropout) == [
        "torch.ops.aten._softmax.default",
        "torch.ops.aten.bmm.default",
    ]


def turned_heads(dtype):
    def fn(x, turn):
        pairs = torch.view_as_complex(x.sin().transpose(1, 2).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs / turn).sum(-2)

    return fn, (randn(1, 12, 2, 32, dtype=dtype), torch.view_as_complex(randn(12, 16, 2, dtype=dtype)))


def code_of_turned_heads(dtype):
    return offline.generated_code(*turned_heads(dtype), backend=EXACT)


@pytest.mark.parametrize("dtype", [F32, torch.float64])
def test_a_complex_view_of_transposed_heads_is_not_copied(pretending, dtype):
    assert_exact(*turned_heads(dtype))
    launches = offline.launches(pretending(code_of_turned_heads, dtype))
    assert "torch.ops.aten.view_as_complex.default" in launches
    assert not [name for name in launches if name.startswith("triton")]


def test_such_an_operator_is_named():
    with pytest.warns(UserWarning, match="aten.clone.default gives other strides"):
        result = eager_ops.in_orders([[1, 0]])(torch.ops.aten.clone.default)(x := torch.randn(3, 5))
    assert torch.equal(result, x) and result.stride() == (1, 3)


def test_sums_from_between_two_vectors_and_casts_beyond_the_range(device):
    def fn(x):
        return (
            x[1:].clone().sum(),
            (x * 2)[1:].sum(),
            (x * 400).to(torch.float8_e4m3fn),
            (x.abs() * 400).to(torch.uint8),
        )

    assert_exact(fn, [randn(5000, dtype=F32)], EXACT)


def test_adding_zero_changes_the_sign_of_a_zero(device):
    report = assert_exact(lambda r, x, g: r + x * (g + 0), [torch.full((4, 64), n) for n in (-0.0, 1.0, -0.0)])
    assert "it adds 0" in str(report)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y, z: x.add_(y, alpha=0.3),
        lambda x, y, z: x.addcmul_(y, z, value=0.3),
        lambda x, y, z: torch.addcdiv(x, y, z, value=0.3),
        lambda x, y, z: x.addcdiv_(y, z, value=0.3),
    ],
)
def test_a_sum_with_a_factor_that_dynamo_may_split(fn, device):
    assert_exact(fn, [randn(8, 64) for _ in range(3)])


def test_training_runs_in_eager():
    block, args = Block(), inputs()
    with fuse_pass.record() as report:
        results = torch.compile(block, backend=EXACT)(*args), block(*args)
    assert_same_bits(*((each, torch.autograd.grad(each[0, 0, 0], block.q.weight)) for each in results))
    assert "runs in eager, since gradients are wanted" in str(report)


def test_a_call_that_tracing_would_change_keeps_its_graph_in_eager(device):
    report = assert_exact(lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear") + 1, [randn(1, 3, 9, 9)], EXACT)
    assert "runs in eager, since tracing changes the bits of bilinear interpolation" in str(report)


def test_singular_values_keep_their_graph_in_eager():
    report = assert_exact(lambda x: torch.linalg.norm(x, 2) + torch.linalg.cond(x), [randn(16, 64, dtype=F32)], EXACT)
    assert "runs in eager" in str(report)


def test_after_a_fault_the_graph_runs_in_eager(monkeypatch):
    monkeypatch.setattr(builder.GraphBuilder, "replace", mock.Mock(side_effect=KeyError("planted")))
    with torch._inductor.config.patch(force_disable_caches=True), pytest.warns(FusePassWarning, match="left to eager"):
        assert_exact(half_split, [randn(6, 4, 32) for _ in range(3)])


def test_verify_objects_to_a_single_last_bit(device, monkeypatch):
    def spoiled(run):
        def spoiling(op, *args):
            results = run(op, *args)
            results[0].view(torch.int32)[0, 0, 0] ^= 1
            return results

        return spoiling

    args = [randn(6, 4, 32, dtype=F32) for _ in range(3)]
    assert assert_exact(half_split, args, FusedBackend(exact=True, force=True, verify=True)).fused
    monkeypatch.setattr(Rows, "no_kernel", lambda *_: "so that the op is called")
    monkeypatch.setattr(Rows, "run_reference", spoiled(Rows.run_reference))
    torch.compiler.reset()
    with pytest.raises(VerificationError, match=r"qk_norm_rope site at .*subgraphs.py:\d+ .* 1 of 768 values"):
        assert_exact(half_split, args, FusedBackend(exact=True, force=True, verify=True))


def compare_model(build, device, reference=None):
    def run(backend):
        torch.manual_seed(0)
        with torch.device(device):
            work = build()
        return call(work, torch.compile(work.fn, backend=backend) if backend else work.fn, device)

    with fuse_pass.record() as report:
        assert_same_bits(run(EXACT), run(reference))
    return report


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n == "h3_vae" else pytest.param(n, marks=pytest.mark.gpu) for n in MODELS])
def test_a_benchmark_model_has_eagers_bits(name):
    device = "cpu" if hardware.unsupported(torch.device("cuda")) else "cuda"
    report = compare_model(lambda: MODELS[name](False), device)
    in_eager = dict.fromkeys(("sdxl_vae", "sdxl_vae_dynamic", "sdxl_vae_encode", "movq"), "an axis of size 1") | {
        "vidtok": "trilinear"
    }
    assert report.found or in_eager[name] in str(report)
    assert (name, device) != ("h3_vae", "cuda") or not left_sites(report)


@pytest.mark.gpu
@pytest.mark.survey
@pytest.mark.parametrize("name", SURVEY)
def test_a_public_model_has_eagers_bits(name):
    """A traced LLM hands attention a mask in place of `is_causal`, so there eager's operators run what was traced."""
    compare_model(SURVEY[name], "cuda", "eager" if name in LLMS else None)


EITHER = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.many
@pytest.mark.parametrize("where", EITHER)
@pytest.mark.parametrize("name", [name for name in TRAPS if not needs_gpu(TRAPS[name])])
@pytest.mark.once
def test_a_trap_has_eagers_bits(name, where):
    with torch.device(where):
        trap = TRAPS[name]()
    with trap.context():
        assert_exact(trap.fn, trap.calls[0], **trap.compile_kwargs)


@pytest.mark.many
@pytest.mark.parametrize("where", EITHER)
def test_a_perturbed_graph_has_eagers_bits(seed, where):
    fn, args, source = generate(seed)
    args = [arg.to(where) for arg in args]
    try:
        fn(*copy.deepcopy(args))
    except RuntimeError:
        pytest.skip("PyTorch refuses it")
    print(source)
    assert_exact(fn, args, dynamic=seed % 8 == 0)


@pytest.mark.parametrize("how", [{"options": {"use_post_grad_passes": False}}, {"mode": "lite"}])
def test_with_inductors_hooks_turned_off_a_graph_runs_in_eager(how, device):
    report = assert_exact(lambda x: x.sum(0).exp(), [torch.randn(1000, 64) / 10], EXACT, **how)
    assert "a graph runs in eager, since Inductor's option" in str(report)


def test_compiling_in_a_subprocess_keeps_the_bits(device, monkeypatch):
    monkeypatch.setattr(compile_fx, "fx_compile_mode", compile_fx.FxCompileMode.SUBPROCESS)
    assert_exact(lambda x: x.sum(0).exp(), [torch.randn(1000, 64) / 10], EXACT)


def test_an_input_that_starts_elsewhere_than_when_it_was_traced(device):
    def fn(x):
        return rms(x), x.sum(-1)

    compiled, memory = torch.compile(fn, backend=FORCED), torch.randn(64 * 1024 + 4)
    for offset in (0, 1, 4, 3):
        x = memory[offset:][: 64 * 1024].view(64, 1024)
        assert all(map(torch.equal, compiled(x), fn(x)))
