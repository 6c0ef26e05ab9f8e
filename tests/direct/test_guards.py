"""What the direct functions check before they write, and what they must not skip."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from benchmarks.models import randn
from fuse_kernels import (
    SwiGLU7,
    apply_group_norm_silu,
    fused_inplace_qknorm_rope,
    fused_k_indexer_norm_rope,
    fused_k_indexer_norm_rope_store,
    hardware,
    op,
    zero_centered_rms_norm,
)
from fuse_kernels.overlap import share_memory
from tests.support.direct import arguments, for_keys, q_and_k, rope_arguments


def rope(**changed):
    packed, *others = rope_arguments()
    return fused_inplace_qknorm_rope(*q_and_k(packed), *others, **{"is_neox": True} | changed)


def store(**changed):
    return fused_k_indexer_norm_rope_store(**arguments([0, 1]) | changed)


def swiglu(**changed):
    return SwiGLU7()(randn(3, 16), **changed)


@pytest.mark.parametrize(
    ("call", "name", "given"),
    [
        *((store, "page_size", given) for given in (8.0, "8", None, True, 6, 16)),
        *((rope, "is_neox", given) for given in ("no", None, torch.ones(2), torch.ones(2).numpy())),
        *((rope, "eps", given) for given in ("small", None, -1.0, torch.ones(2))),
        *((swiglu, "alpha", given) for given in ("2", torch.nan, torch.ones(2))),
        *((swiglu, "out_dtype", given) for given in ("bf16", torch.int8)),
        (lambda eps: zero_centered_rms_norm(randn(3, 16), randn(16), eps), "eps", "small"),
    ],
)
def test_an_error_names_the_wrong_argument(call, name, given):
    with pytest.raises((TypeError, ValueError), match=name):
        call(**{name: given})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("heads", "overlap"), [(slice(0, 4, 2), True), (slice(0, 4, 3), False)])
def test_q_and_k_with_unequal_strides(heads, overlap, compiled):
    def fn(packed, w, table, positions):
        fused_inplace_qknorm_rope(packed[:, 1:3], packed[:, heads], w, w, table, positions, is_neox=True)

    packed, call = torch.randn(4, 4, 8), torch.compile(fn, backend="aot_eager") if compiled else fn
    args, before = (packed, torch.randn(8), torch.randn(9, 8), torch.arange(4)), packed.clone()
    if overlap:
        with pytest.raises(RuntimeError, match="q and k must not share elements"):
            call(*args)
    else:
        call(*args)
    assert torch.equal(packed, before) == overlap


@pytest.mark.parametrize("seed", range(4))
def test_sharing_is_exact_for_any_strides_and_dtypes(seed):
    memory = torch.zeros(1024, dtype=torch.uint8)
    torch.manual_seed(seed)

    def view_and_bytes():
        typed = memory.view([torch.uint8, torch.int16, torch.int32][torch.randint(3, ())])
        view = typed.as_strided(
            torch.randint(1, 4, (2,)).tolist(), torch.randint(12, (2,)).tolist(), torch.randint(9, ())
        )
        memory.zero_()
        for row in view:
            for element in row:
                element.fill_(-1 if view.itemsize > 1 else 1)
        return view, memory != 0

    for _ in range(50):
        (a, first), (b, second) = view_and_bytes(), view_and_bytes()
        assert share_memory(a, b) == (first & second).any()


@pytest.mark.parametrize("hooked", ["norm", "activation", "every_module"])
def test_a_modules_hooks_are_called(hooked, kernel_device, monkeypatch):
    if kernel_device == "cpu":
        monkeypatch.setattr(hardware, "unsupported", lambda _: None)
    modules, x = {"norm": nn.GroupNorm(2, 8), "activation": nn.SiLU()}, torch.randn(2, 8, 4, 4)
    add = modules[hooked].register_forward_hook if hooked in modules else nn.modules.module.register_module_forward_hook
    with torch.no_grad(), add(lambda module, args, result: result + 1):
        assert torch.equal(apply_group_norm_silu(x, *modules.values()), modules["activation"](modules["norm"](x)))


def test_stock_inductors_cache_misses_after_an_upgrade(monkeypatch):
    def hits():
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            torch.compile(fused_k_indexer_norm_rope, fullgraph=True)(**for_keys(arguments([0, 1])))
        return counters["aot_autograd"]["autograd_cache_hit"]

    with fresh_cache():
        assert (hits(), hits()) == (0, 1)
        monkeypatch.setattr(op, "SOURCE", "another release")
        assert hits() == 0
