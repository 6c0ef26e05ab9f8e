"""The ops as PyTorch sees them, and the direct function."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fuse_kernels import apply_group_norm_silu, hardware
from fuse_kernels.op import OPS
from fuse_kernels.ops.attention.visible_blocks import VisibleBlocks
from fuse_kernels.ops.attention.wide import Softmax
from fuse_kernels.ops.matvec import Matvec
from fuse_kernels.ops.restride import restride
from tests.support.attention import ATTENTIONS, band
from tests.support.calls import BF16, CALLS, F16, F32, LAST4, ROW_CALLS, group_norm, image
from tests.support.convolving import NARROW

PRODUCT = """y0 = empty(fp32, [2, 5], [0, 1])
for i, h in rows(2, 5):
    y0[i, h] = sum(x0[i, j8] * x1[h, j8], j8)"""
CHECKED = ROW_CALLS | {
    name: lambda name=name: CALLS[name]().op for name in ("streaming", "neighbours", "l2_streaming", "upsample_causal")
}
CHECKED |= {
    "attention": ATTENTIONS["decoding_tiled_sinks"],
    "matvec": lambda: Matvec("test", [torch.randn(2, 8), torch.randn(5, 8)], PRODUCT, []),
    "narrow_convolution": NARROW["image"],
    "softmax": lambda: Softmax(torch.randn(3, 5), 0.5, True),
    "visible_blocks": lambda: VisibleBlocks(band(40, 70), -1e9, 16, 32),
}


def test_every_op_is_checked():
    assert {type(CHECKED[name]()) for name in CHECKED} == set(OPS.values())


@pytest.mark.parametrize("name", CHECKED)
def test_opcheck(name, device):
    op = CHECKED[name]()
    assert set(torch.library.opcheck(op.overload, op.arguments()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [BF16, torch.bool])
def test_opcheck_of_restride(dtype, device):
    assert set(torch.library.opcheck(restride, (image(2, 5, 3, 4).to(dtype), LAST4)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"groups": 3}, "do not divide"),
        (lambda _: {"eps": float("nan")}, "eps is nan"),
        (lambda op: {"inputs": [op.inputs[0].double(), *op.inputs[1:]]}, "not torch.float64"),
        (lambda op: {"inputs": [torch.randn(8), *op.inputs[1:]]}, "no tensor x0 of rank 4"),
        (lambda op: {"inputs": [*op.inputs[:2], image(7, 1, 1)]}, "can leave its shape"),
        (lambda op: {"program": op.program.replace("silu", "__import__")}, "cannot use"),
        (lambda op: {"program": op.program + " +"}, "not a row program"),
        (lambda op: {"program": op.program.replace("silu", "core")}, "has one core"),
        (lambda op: {"program": op.program.replace("[0, 1, 2, 3]", "[0, 1, 1, 2]")}, "each of its dimensions"),
        (lambda op: {"program": op.program + "|    y0[i0, 0, i1, i2] = 1.0"}, "the same variables"),
        (lambda _: {"pad": [1, 1], "pad_modes": "z"}, "each of 2 axes"),
        (lambda _: {"pad": [2, 0, 0, 0], "pad_modes": "rz"}, "too short"),
        (lambda _: {"pad": [1, 0, 0, 0], "pad_modes": "cz"}, "not 'c'"),
    ],
)
def test_bad_arguments_are_refused(change, message, device):
    op = group_norm(image(2, 8, 4, 4), 2).op
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(op, **change(op))()


def test_only_a_template_has_a_core():
    with pytest.raises(ValueError, match="only a template"):
        OPS["images"](*group_norm(image(2, 8, 4, 4), 2).op.arguments()[:4])()


def test_more_positions_than_32_bits_can_number_are_refused():
    with torch.device("meta"):
        assert "rows" in group_norm(image(1, 1, 2**16, 2**15), 1).op.unsupported()


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    call = group_norm(image(2, 8, 4, 4), 2)
    with pytest.raises(ValueError, match="cpu and cuda"):
        dataclasses.replace(call, x=call.x.cuda()).op()


@pytest.mark.parametrize(("capability", "hip", "reason"), [((7, 5), None, "7.5 is below 8.0"), ((9, 4), "6.4", "ROCm")])
def test_unsupported_cards_have_a_reason(capability, hip, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert reason in hardware.unsupported.__wrapped__(torch.device("cuda"))


def module(dtype=F32, kind=nn.GroupNorm, **more):
    norm = kind(4, 24, eps=0.1, **more).to(dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(("shape", "order"), [((5, 24), None), ((2, 24, 7, 9), LAST4), ((1, 24, 9, 70, 80), None)])
def test_the_direct_function_is_contiguous_and_rounds_once(shape, order, dtype):
    with torch.device("cuda"), torch.no_grad():
        x, norm = image(*shape, order=order, dtype=dtype), module(dtype)
        got = apply_group_norm_silu(x, norm, nn.SiLU())
        want = F.silu(F.group_norm(x.double(), 4, norm.weight.double(), norm.bias.double(), 0.1)).to(dtype)
    assert got.is_contiguous()
    torch.testing.assert_close(got, want)
    assert dtype == F32 or (got == want).float().mean() > 0.98


class Doubled(nn.GroupNorm):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (F32, module(affine=False), nn.SiLU()),
        lambda: (F32, module(), nn.SiLU(inplace=True)),
        lambda: (F32, module(), nn.GELU()),
        lambda: (F32, module(kind=Doubled), nn.SiLU()),
        lambda: (F32, nn.BatchNorm2d(24).eval(), F.silu),
        lambda: (torch.float64, module(torch.float64), nn.SiLU()),
    ],
)
def test_the_direct_function_falls_back_to_eager(case, device):
    dtype, norm, activation = case()
    x = image(2, 24, 3, 5, dtype=dtype)
    with torch.no_grad():
        assert torch.equal(apply_group_norm_silu(x, norm, activation), activation(norm(x)))


def test_the_direct_function_keeps_gradients_and_compiles(device):
    x, norm, silu = image(2, 24, 3, 5, dtype=F32), module(), nn.SiLU()
    assert apply_group_norm_silu(x, norm, silu).grad_fn is not None
    with torch.no_grad():
        compiled = torch.compile(apply_group_norm_silu, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x, norm, silu), apply_group_norm_silu(x, norm, silu))


@pytest.mark.gpu
def test_the_direct_function_keeps_eagers_dtype_under_autocast():
    with torch.device("cuda"), torch.no_grad(), torch.autocast("cuda", BF16):
        assert apply_group_norm_silu(image(2, 24, 3, 5), module(BF16), nn.SiLU()).dtype == F32
