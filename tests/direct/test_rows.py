"""The direct functions that run on the row op, against their formulas."""

import pytest
import torch
import torch.nn.functional as F

import fuse_kernels
from benchmarks.models import randn
from benchmarks.subgraphs import rms
from fuse_kernels import SwiGLU7, fused_inplace_qknorm_rope, gated_rms_norm, residual_gate_add, zero_centered_rms_norm
from tests.support.direct import q_and_k, rope_arguments
from tests.support.rotary import BF16, F16, F32
from tests.support.rows import assert_same


def norm_rope(x, w, table, positions, halves, eps=1e-6):
    x, (cos, sin), turned = rms(x, eps) * w.float(), table[positions][:, None].chunk(2, -1), table.shape[1]
    a, b = x[..., :turned].chunk(2, -1) if halves else (x[..., 0:turned:2], x[..., 1:turned:2])
    results = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([torch.cat(results, -1) if halves else torch.stack(results, -1).flatten(-2), x[..., turned:]], -1)


def expected(packed, q_weight, k_weight, table, positions, halves, eps=1e-6):
    want = packed.clone()
    for x, w in zip(q_and_k(want), (q_weight, k_weight), strict=True):
        x.copy_(norm_rope(x, w, table, positions, halves, eps))
    return want


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(
    ("width", "turned", "dtype", "positions"), [(64, 64, BF16, torch.int64), (80, 20, F16, torch.int32)]
)
def test_norm_rope_in_place_on_slices(halves, width, turned, dtype, positions, calls):
    packed, *others = rope_arguments(width, turned, dtype, positions)
    want = expected(packed, *others, halves, 0.25)
    assert fused_inplace_qknorm_rope(*q_and_k(packed), *others, is_neox=halves, eps=0.25, head_dim=width) is None
    assert_same(packed, want)
    assert len(calls) == 1


def test_a_position_outside_the_table_gives_nan_in_the_turned_channels(calls):
    packed, *others, _ = rope_arguments(turned=16)
    fused_inplace_qknorm_rope(*q_and_k(packed), *others, torch.tensor([0, -1, 11, 2**40, 10]), is_neox=True)
    spoiled = torch.zeros(5, 7, 32, dtype=torch.bool)
    spoiled[1:4, :5, :16] = True
    assert torch.equal(packed.isnan(), spoiled.flatten(1))


def test_q_and_k_may_be_packed_head_by_head(calls):
    packed, *others = rope_arguments()
    q, k, _ = packed[:, :192].view(5, 2, 3, 32).unbind(2)
    want = norm_rope(k, *others[1:], True).to(BF16)
    fused_inplace_qknorm_rope(q, k, *others, is_neox=True)
    assert_same(k.contiguous(), want)


def test_no_tokens(calls):
    packed, *others = rope_arguments(tokens=0)
    fused_inplace_qknorm_rope(*q_and_k(packed), *others, is_neox=True)
    assert not calls[0].plan(132).launches


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "fuse_pass"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_norm_rope_under_compile(backend, device):
    def fn(packed, *others):
        fused_inplace_qknorm_rope(*q_and_k(packed), *others, is_neox=False)

    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
    for turn, tokens in enumerate((5, 9)):
        packed, *others = (t.to(device) for t in rope_arguments(tokens=tokens))
        want = expected(packed, *others, False)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            compiled(packed, *others)
        assert_same(packed, want)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[0], "q must have the shape"),
        ("q", lambda q: q.double(), "q must be"),
        ("q", lambda q: q[:, :1].expand(-1, 3, -1), "must not share"),
        ("k", lambda k: k.as_strided(k.shape, k.stride(), 64), "must not share"),
        ("eps", lambda _: -1.0, "eps must be"),
        ("k", lambda k: k[:4], "k must have the shape"),
        ("k", lambda k: k.half(), "k must be torch.bfloat16"),
        ("k", lambda k: k.to("meta"), "k is on meta"),
        ("k_weight", lambda w: w[1:], "k_weight must have"),
        ("q_weight", lambda w: w.float(), "q_weight must be"),
        ("cos_sin_cache", lambda t: t.half(), "cos_sin_cache must be torch.float32"),
        ("cos_sin_cache", lambda t: t[:, 1:], "even width"),
        ("cos_sin_cache", lambda t: t.tile(2), "even width from 2 to 32"),
        ("positions", lambda p: p.float(), "positions must be"),
        ("positions", lambda p: p[1:], "positions must have"),
        ("head_dim", lambda _: 64, "head_dim is 64"),
        ("rope_dim", lambda _: 16, "rope_dim is 16"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(name, change, message, device):
    packed, *others = rope_arguments()
    names = ("q", "k", "q_weight", "k_weight", "cos_sin_cache", "positions")
    given, before = dict(zip(names, (*q_and_k(packed), *others), strict=True)), packed.clone()
    with pytest.raises(ValueError, match=message):
        fused_inplace_qknorm_rope(**given | {name: change(given.get(name))}, is_neox=True)
    assert torch.equal(packed, before)


@pytest.mark.parametrize("gate", [(2, 3, 40), (1, 1, 40), (40,), (2, 1, 40), (3, 1), ()])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_residual_gate_add_has_eagers_bits(gate, dtype, calls):
    residual, update, gate = (
        randn(2, 3, 40, dtype=dtype),
        randn(40, 3, 2, dtype=dtype).permute(2, 1, 0),
        torch.randn(gate).to(dtype),
    )
    assert torch.equal(residual_gate_add(residual, update, gate), residual + update * gate)
    assert len(calls) == 1


def gated(x, gate, weight, eps):
    return ((weight * rms(x, eps).to(x.dtype)).to(x.dtype) * F.silu(gate.float())).to(x.dtype)


@pytest.mark.parametrize(("shape", "weight"), [((5, 72), BF16), ((2, 2, 3, 16), F32), ((300,), F16)])
def test_the_norms_on_strided_input(shape, weight, calls):
    x, gate = randn(*shape[:-1], 2 * shape[-1]).chunk(2, -1)
    weight = randn(2 * shape[-1], dtype=weight)[::2]
    assert_same(zero_centered_rms_norm(x, weight, 0.5), (rms(x, 0.5) * (1 + weight.float())).to(BF16))
    assert_same(gated_rms_norm(x, gate.float(), weight, 0.5), gated(x, gate, weight.float(), 0.5))
    assert len(calls) == 2


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5, "limit": 2, "out_dtype": F32}])
def test_swiglu7(options, calls):
    x = 4 * randn(3, 2, 50)[..., 2:]
    x[0, 0, 0] = x[1, 1, 1] = torch.nan
    got = SwiGLU7()(x, **options)
    assert_same(got, SwiGLU7.forward_native(x, **options))
    assert (got.isnan().sum(), len(calls)) == (2, 1)


def all_four(x, weight):
    gate_add, centred = residual_gate_add(x, x, weight), zero_centered_rms_norm(x, weight, 1e-6)
    return gate_add, centred, gated_rms_norm(x, x, weight, 1e-6), SwiGLU7()(x)


def test_gradients_empty_input_and_compilation_take_the_plain_form(calls):
    x, weight = randn(3, 8, dtype=F32), randn(8, dtype=F32)
    assert fuse_kernels.available(x)
    assert [tuple(result.shape) for result in all_four(x[:0], weight)] == [(0, 8), (0, 8), (0, 8), (0, 4)]
    compiled = torch.compile(all_four, backend="eager", fullgraph=True)(x, weight)
    differentiable = all_four(x.requires_grad_(), weight)
    assert not calls
    assert all(result.grad_fn for result in differentiable)
    torch.testing.assert_close(compiled, all_four(x.detach(), weight))
    assert len(calls) == 4


def test_results_are_contiguous_whichever_form_runs():
    assert all(result.is_contiguous() for result in all_four(randn(8, 3).T, randn(8)))


def test_nothing_is_available_on_a_cpu():
    assert not fuse_kernels.available(randn(3, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: residual_gate_add(x, x[:1], x), "update must have the shape"),
        (lambda x: residual_gate_add(x, x, x.float()), "gate must be"),
        (lambda x: residual_gate_add(x, x, x[:, :4]), "gate must broadcast"),
        (lambda x: residual_gate_add(x.int(), x, x), "residual must be"),
        (lambda x: zero_centered_rms_norm(x, x, 1e-6), "weight must have the shape"),
        (lambda x: gated_rms_norm(x, x[0], x[0], 1e-6), "gate must have the shape"),
        (lambda x: gated_rms_norm(x, x, x[0].to("meta"), 1e-6), "weight is on meta"),
        (lambda x: SwiGLU7()(x[:, 1:]), "even width"),
    ],
)
def test_mismatched_arguments_are_named(call, message, device):
    with pytest.raises(RuntimeError, match=message):
        call(randn(3, 8))


@pytest.mark.gpu
def test_direct_calls_capture_in_a_cuda_graph():
    with torch.device("cuda"):
        packed, *others = rope_arguments()
        fused_inplace_qknorm_rope(*q_and_k(packed), *others, is_neox=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            fused_inplace_qknorm_rope(*q_and_k(packed), *others, is_neox=True)
        want = expected(packed, *others, True)
        graph.replay()
    assert_same(packed, want)
