"""The direct functions of H3's decoder: eager's bits, or None."""

import dataclasses

import pytest
import torch

from benchmarks.subgraphs import SUBGRAPHS
from fuse_kernels import (
    H3_VAE_OPERATOR_TABLE,
    hardware,
    resolve_h3_vae_operators,
    try_qk_norm_rope_exact,
    try_scaled_residual_exact,
)
from fuse_kernels.eager import h3
from tests.support.direct import residual_arguments, rotation_arguments
from tests.support.exact import assert_same_bits
from tests.support.rows import assert_same


@pytest.fixture
def inference(calls, kernel_device, monkeypatch):
    if kernel_device == "cpu":
        monkeypatch.setattr(hardware, "inexact", lambda _: None)
    with torch.no_grad():
        yield kernel_device


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 3), (1, 9, 32)])
def test_the_rotation_is_eagers(inference, shape):
    given = rotation_arguments(*shape)
    before = given["q"].clone()
    want = SUBGRAPHS["qk_partial"](False).fn(given["q"], given["k"], *given["rotary_pos_emb"])
    for got, eagers in zip(try_qk_norm_rope_exact(**given), want, strict=True):
        (assert_same_bits if inference == "cuda" else assert_same)(got, eagers)
    assert torch.equal(given["q"], before)


@pytest.mark.parametrize("rows", [(), (3,), (2, 1, 5)])
def test_the_residual_is_eagers(inference, rows):
    given = residual_arguments(*rows)
    assert_same_bits(try_scaled_residual_exact(**given), given["residual"] + given["branch"] * given["scale"])


def spread(x):
    return x.repeat_interleave(2, -1)[..., ::2]


SPOILS = [torch.Tensor.bfloat16, spread, lambda x: x[..., :-8], lambda x: x[:0], lambda x: x.to("meta"), lambda x: None]


@pytest.mark.parametrize("spoil", SPOILS)
def test_outside_the_contract_there_is_no_result(inference, calls, spoil):
    rotation, residual = rotation_arguments(), residual_arguments(3)
    cos, sin = rotation["rotary_pos_emb"]
    changes = [{name: spoil(rotation[name])} for name in "qk"] + [{"eps": eps} for eps in (None, -1.0)]
    changes += [{"rotary_pos_emb": t} for t in ((spoil(cos), sin), (cos, spoil(sin)), (cos[:1], sin[:1]), None, (cos,))]
    assert [try_qk_norm_rope_exact(**rotation | change) for change in changes] == [None] * 9
    assert [try_scaled_residual_exact(**residual | {name: spoil(x)}) for name, x in residual.items()] == [None] * 3
    assert not calls


def test_nor_in_grad_mode_or_while_compiling(inference):
    def declines():
        return try_qk_norm_rope_exact(**rotation) is None and try_scaled_residual_exact(**residual) is None

    rotation, residual = rotation_arguments(), residual_arguments(3)
    assert not declines()
    assert torch.compile(declines, backend="eager", fullgraph=True)()
    with torch.enable_grad():
        assert declines()


def test_nor_on_a_cpu():
    with torch.no_grad():
        assert try_qk_norm_rope_exact(**rotation_arguments()) is None
        assert try_scaled_residual_exact(**residual_arguments(3)) is None


def test_where_the_table_does_not_vouch_a_trial_decides(inference, monkeypatch):
    """A CPU adds in another order."""
    monkeypatch.setattr(hardware, "inexact", lambda _: "not established")
    monkeypatch.setattr(h3, "_trial", h3._trial.__wrapped__)
    assert (try_qk_norm_rope_exact(**rotation_arguments()) is not None) == (inference == "cuda")


@pytest.mark.parametrize(
    ("capability", "entry"), [((9, 0), 0), ((10, 0), 1), ((10, 3), 2), ((8, 9), None), ((12, 0), None)]
)
def test_the_operators_of_a_card(card_of, capability, entry):
    asked = card_of(capability)
    operators = resolve_h3_vae_operators(torch.device("cuda"))
    assert operators is (None if entry is None else H3_VAE_OPERATOR_TABLE[entry])
    assert set(asked) == {torch.device("cuda", 0)}
    assert resolve_h3_vae_operators(torch.device("cpu")) is None
    if operators:
        assert (operators.qk_norm_rope, operators.scaled_residual) == (
            try_qk_norm_rope_exact,
            try_scaled_residual_exact,
        )
        with pytest.raises(dataclasses.FrozenInstanceError):
            operators.supports = None
