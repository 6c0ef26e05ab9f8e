"""What every fusion owes the driver. Each name in `FUSIONS` has an example and a near miss here."""

from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from benchmarks.subgraphs import half_split, rms
from fuse_pass import FusedBackend
from fuse_pass.options import CAN_DISABLE, FAMILIES, Options
from fuse_pass.passes import driver
from fuse_pass.verify.sites import VerificationError
from tests.support import offline
from tests.support.graphs import FORCE, rewritten


class Example(NamedTuple):
    fn: Any
    near_miss: Any
    shapes: list[tuple[int, ...]]
    note: str = ""  # for a fusion that lists no sites


def swiglu(g, u):
    return F.silu(g.clamp(max=7)) * u.clamp(-7, 7)


def written_out(x, bias, axis=-1):
    x = x.unflatten(2, (3, 16)).transpose(1, 2)
    return (x @ x.mT / 16 + bias).softmax(axis) @ x


def attend(q, bias):
    """The operator that a GPU would choose. The family attention leaves it, since it is causal beside its mask."""
    bias = bias.expand(*q.shape[:3], -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, bias, False, 0.0, True)[0]


def two_layers(q, bias, alike=True):
    return attend(rms(attend(q, bias * 0.5)).to(q.dtype), bias * (0.5 if alike else 0.25))


def enlarged(x, w, odd=False):
    return F.conv2d(F.interpolate(F.conv2d(F.group_norm(x, 4), w), scale_factor=1.5 if odd else 2.0), w, stride=3)


TABLES = [(6, 1, 64)] * 2
EXAMPLES = {
    "attention": Example(written_out, lambda x, bias: written_out(x, bias, -2), [(2, 20, 48), (20, 20)]),
    "convolution": Example(
        lambda x, w: F.conv2d(F.group_norm(x, 4).repeat_interleave(2, 3), w.repeat(1, 1, 3, 3), padding=1),
        lambda x, w: F.conv2d(F.group_norm(x, 4).repeat(1, 1, 1, 2), w.repeat(1, 1, 3, 3), padding=1),
        [(2, 32, 4, 8), (16, 32, 1, 1)],
    ),
    "norm_act": Example(lambda x: F.silu(F.group_norm(x, 4)), lambda x: F.silu(x - x.mean(1, True)), [(2, 32, 4, 8)]),
    "qk_norm_rope": Example(
        lambda q, cos, sin: half_split(rms(q), cos, sin), lambda q, cos, sin: q * cos + q * sin, [(6, 3, 64), *TABLES]
    ),
    "indexer_k": Example(
        lambda k, cos, sin: half_split(F.layer_norm(k, k.shape[1:]), cos, sin),
        lambda k, cos, sin: half_split(k, cos, sin),
        [(6, 64)] * 3,
    ),
    "gated_residual": Example(lambda r, g, x: r + g * x, lambda r, g, x: r + g + x, [(6, 64), (64,), (6, 64)]),
    "rms_norm": Example(rms, lambda x: x * torch.rsqrt(x.abs().mean(-1, True)), [(6, 64)]),
    "swiglu": Example(swiglu, lambda g, u: F.silu(g) * u, [(6, 64)] * 2),
    "matvec": Example(lambda x, w: F.linear(x, w).relu(), lambda x, w: F.linear(x, w.softmax(0)), [(2, 64), (40, 64)]),
    "epilogue": Example(
        lambda x, w, bias: F.gelu(F.linear(F.rms_norm(x, (64,)), w, bias), approximate="tanh"),
        lambda x, w, bias: F.gelu(F.linear(F.rms_norm(x, (64,)), w, bias)),
        [(20, 64), (40, 64), (40,)],
    ),
    "masks": Example(
        two_layers, lambda q, bias: two_layers(q, bias, alike=False), [(2, 3, 16, 64), (16, 16)], "masks: 1"
    ),
    "layout": Example(
        enlarged,
        lambda x, w: enlarged(x, w, odd=True),
        [(2, 32, 4, 8), (32, 32, 1, 1)],
        "upsamplings made channels-last: 1",
    ),
}
EACH = pytest.mark.parametrize("name", EXAMPLES)


@pytest.fixture(autouse=True, scope="module")
def efficient_attention_on_the_cpu():
    def reference(q, k, v, bias, *_, **__):
        result = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).contiguous().transpose(1, 2)
        return result, q.new_empty(0, dtype=torch.float32), *torch.zeros(2, dtype=torch.long)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", reference, "CPU")
    yield
    library._destroy()


def arguments(name):
    return [randn(*shape) for shape in EXAMPLES[name].shapes]


def applies(name, result):
    return EXAMPLES[name].note in str(result.report) if EXAMPLES[name].note else result.report.fused[name] == 1


def test_every_name_has_an_example():
    assert tuple(EXAMPLES) == CAN_DISABLE
    assert tuple(name for name, example in EXAMPLES.items() if not example.note) == FAMILIES


@EACH
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_matches_and_keeps_the_values(name, dynamic):
    assert applies(name, rewritten(EXAMPLES[name].fn, *arguments(name), dynamic=dynamic))


@EACH
def test_a_near_miss_stays(name):
    assert not applies(name, rewritten(EXAMPLES[name].near_miss, *arguments(name)))


@EACH
def test_it_can_be_disabled(name):
    result = rewritten(EXAMPLES[name].fn, *arguments(name), options=FORCE.updated(disable=name))
    assert not applies(name, result)
    assert [site.reason for site in result.report.sites if site.family == name] == ["disabled by fuse_pass.disable"] * (
        name in FAMILIES
    )


@EACH
def test_verify_checks_it(name, monkeypatch):
    options, checked = FORCE.updated(verify=True), driver.checked
    assert applies(name, rewritten(EXAMPLES[name].fn, *arguments(name), options=options))

    def negated(builder, site, exact, olds, news, *others):
        if f"the {name} site" in site:
            news = [builder.call(new.next, torch.ops.aten.neg.default, new) for new in news]
        return checked(builder, site, exact, olds, news, *others)

    monkeypatch.setattr(driver, "checked", negated)
    with pytest.raises(VerificationError, match=f"the {name} site"):
        rewritten(EXAMPLES[name].fn, *arguments(name), options=options)


def built(name):
    code = offline.generated_code(EXAMPLES[name].fn, arguments(name), backend=FusedBackend(force=True))
    return [len(kernel.asm["cubin"]) for kernel in offline.build(code).values()]


@pytest.mark.many
@EACH
def test_its_kernels_build(name, pretending):
    sizes = pretending(built, name)
    assert sizes and all(sizes)


def quantised(x, w):
    return F.silu(rms(x) * w).to(torch.float8_e4m3fn)


def test_a_site_that_one_fusion_declines_goes_to_the_next(card_of):
    """The kernel of norm_act cannot write fp8, and would be split from the cast."""
    card_of((9, 0))
    result = rewritten(quantised, randn(4096, 1024), randn(1024), options=Options(), fake_gpu=True)
    assert [(site.family, site.outcome, site.absorbed) for site in result.report.sites] == [
        ("rms_norm", "fused", "RMSNorm + SiLU + fp8")
    ]
    assert_expected_inline(
        result.text,
        """\
t0 = rms_norm(in0, in1):
    y0 = empty(e4m3, [4096, 1024], [0, 1])
    for h in rows(4096):
        t0 = x0[h, j1024]
        y0[h, j1024] = e4m3(silu(t0 * rsqrt(sum(t0 * t0, j1024) / 1024.0 + 1e-06) * x1[j1024]))
return t0""",
    )


def test_a_later_family_names_a_rotation_that_it_takes_in(card_of):
    def fn(k, cos, sin):
        return (half_split(F.layer_norm(k, (128,)), cos, sin) * k).sum(-1)

    card_of((9, 0))
    (site,) = rewritten(fn, *(randn(64, 128) for _ in range(3)), options=Options(), fake_gpu=True).report.sites
    assert (site.outcome, site.absorbed) == ("fused", "LayerNorm + rotation")


def test_a_site_that_all_decline_has_the_first_ones_entry_alone():
    result = rewritten(quantised, randn(4, 1024), randn(1024), options=Options())
    assert [(site.family, site.outcome) for site in result.report.sites] == [("norm_act", "left")]
