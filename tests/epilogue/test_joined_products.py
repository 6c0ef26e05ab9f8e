"""Which products write straight into a cat, and with what values."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import randn
from fuse_pass import FusedBackend
from tests.support import offline
from tests.support.checking import Trap, check
from tests.support.graphs import FORCE, rewritten
from tests.support.mlps import layer

NOTE = "cats that products write straight into: 1"


def operands(text=24, image=40, batch=1, width=64):
    return randn(batch, text, 32), randn(batch, image, 32), *layer(32, width)


def heads(x, w, bias=None):
    return torch.unflatten(F.linear(x, w, bias), -1, (2, -1))


def joined(text, image, w, bias):
    return torch.cat([heads(text, w, bias), heads(image, w)], 1)


def attended(*args):
    values = joined(*args).transpose(1, 2)
    return F.scaled_dot_product_attention(values, values, values)


def written(*args):
    whole = joined(*args)
    before = whole.flatten(2) @ args[2]
    whole[:, torch.arange(3, device=whole.device) * 2] = 1
    return before, whole


JOINED = {
    **{fn.__name__: fn for fn in (joined, attended, written)},
    "three": lambda a, b, w, bias: torch.cat([F.linear(x, w, bias) for x in (b, a, -a)], -2),
    "flat": lambda a, b, w, bias: torch.cat([F.linear(x, w, bias).flatten() for x in (a, b)]),
}
LEFT = {
    "a batch": (joined, {"batch": 2}),
    "unaligned": (joined, {"width": 6}),
    "along the features": (lambda a, b, w, bias: torch.cat([F.linear(a, w), F.linear(-a, w)], -1), {}),
    "other widths": (lambda a, b, w, bias: torch.cat([F.linear(a, w).view(-1, 32), F.linear(b, w[:32])[0]]), {}),
    "transposed": (lambda a, b, w, bias: torch.cat([heads(a, w).mT, heads(b, w).mT], 1), {}),
    "a part is returned": (lambda a, b, w, bias: (torch.cat([h := heads(a, w), heads(b, w)], 1), h), {}),
    "a part twice": (lambda a, b, w, bias: torch.cat([h := heads(a, w), h], 1), {}),
    "a part is no product": (lambda a, b, w, bias: torch.cat([F.linear(a, w[:32]), b], 1), {}),
    "a layer between": (lambda a, b, w, bias: torch.cat([heads(a, w), heads(F.linear(b, w[:32]), w)], 1), {}),
    "never stored": (lambda *args: joined(*args).sin(), {}),
}


def test_the_graph():
    assert_expected_inline(
        rewritten(joined, *operands()).text,
        """\
t0 = view(in0, [24, 32])
t1 = permute(in1, [1, 0])
t2 = addmm(in2, t0, t1)
t3 = permute(in1, [1, 0])
t4 = view(in3, [40, 32])
t5 = mm(t4, t3)
t6 = cat([t2, t5])
t7 = reshape(t6, [1, 64, 2, 32])
return t7""",
    )


@pytest.mark.parametrize("name", JOINED)
def test_the_values_are_eagers(name, device):
    with fuse_pass.record() as report:
        check(Trap(JOINED[name], [operands()]), FusedBackend(force=True))
    assert NOTE in str(report)


@pytest.mark.parametrize("name", LEFT)
def test_any_other_cat_stays(name):
    fn, sizes = LEFT[name]
    assert NOTE not in str(rewritten(fn, *operands(**sizes)).report)


@pytest.mark.parametrize("how", [{"disable": "epilogue"}, {"exact": True}])
def test_an_option_leaves_it(how):
    assert NOTE not in str(rewritten(joined, *operands(), options=FORCE.updated(**how)).report)


def test_other_lengths_need_no_new_graph(device):
    calls = [operands(*lengths) for lengths in ((24, 40), (37, 19))]
    for text, image, *_ in calls:
        torch._dynamo.mark_dynamic(text, 1)
        torch._dynamo.mark_dynamic(image, 1)
    with fuse_pass.record() as report:
        check(Trap(joined, calls, one_graph=True), FusedBackend(force=True))
    assert NOTE in str(report)


def kernels_of_inductor(disable):
    code = offline.generated_code(attended, operands(), backend=FusedBackend(disable=disable))
    return sum(name.startswith("triton") for name in offline.launches(code))


def test_no_kernel_copies_the_parts(pretending):
    assert [pretending(kernels_of_inductor, disable) for disable in ((), "epilogue")] == [0, 1]
