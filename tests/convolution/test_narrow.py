"""Our kernel for a convolution with a handful of outputs, and its sites."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from fuse_pass import FusedBackend
from fuse_pass.options import Options
from tests.support import offline
from tests.support.checking import F16, F32, TOLERANCE, Trap, check, compare
from tests.support.convolving import NARROW, causal, filters, narrow
from tests.support.generated import check_generated, code_of
from tests.support.graphs import rewritten


def agrees(op):
    compare("result", op.run_kernels(132)[0], op.run_reference()[0], TOLERANCE[op.x.dtype])


@pytest.mark.parametrize("name", NARROW)
def test_the_kernel_matches_the_reference(name, kernel_device):
    agrees(NARROW[name]())


@pytest.mark.many
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed, kernel_device):
    pick = random.Random(seed).choice
    taps = [pick([1, 2, 3, 4]) for _ in range(pick([1, 2, 3]))]
    sizes = [*(count + pick([0, 2, 7]) for count in taps[:-1]), taps[-1] + pick([0, 29, 30, 64])]
    agrees(narrow((pick([1, 3]), pick([5, 40, 128]), *sizes), pick(range(1, 9)), taps, [pick(range(3)) for _ in taps]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_reaches_only_the_results_that_read_it(value, kernel_device):
    op = NARROW["image"]()
    op.x[0, 5, 7, 29] = op.x[1, 95, 10, 34] = value
    got, want = op.run_kernels(132)[0], op.run_reference()[0]
    assert (~got.isfinite()).sum() == 3 * (9 + 4)
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02, equal_nan=True)


@pytest.mark.gpu
def test_more_inputs_than_32_bits_can_number():
    with torch.device("cuda"):
        op = narrow((1, 128, 6, 64), 3, (3, 3), (0, 1))
        tall = torch.empty(1, 2**18 + 6, 64, 128, dtype=op.x.dtype).movedim(-1, 1)
        tall[:, :, -6:] = op.x
        got = dataclasses.replace(op, x=tall).run_kernels(132)[0]
    assert torch.equal(got[:, :, -4:], op.run_kernels(132)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: {"x": op.x.float()}, "one dtype"),
        (lambda op: {"x": op.x.contiguous()}, "channels-last"),
        (lambda op: {"padding": [1]}, "each with a padding"),
        (lambda op: {"bias": op.bias[:2]}, "do not fit"),
        (lambda op: {"x": op.x[:, :, :2], "padding": [0, 0]}, "empty"),
        (lambda op: {"weight": op.weight.repeat(3, 1, 1, 1), "bias": None}, "exceed 32"),
    ],
)
def test_bad_arguments_are_refused(change, message, device):
    op = NARROW["image"]()
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(op, **change(op))()


def last_layer(shape=(2, 64, 9, 12), front=torch.positive, padding=1):
    def fn(x, w, b):
        return getattr(F, f"conv{x.ndim - 2}d")(front(F.silu(F.group_norm(x, 4))), w, b, padding=padding)

    return fn, (randn(*shape), filters(3, 64, *[3] * (len(shape) - 2)), randn(3))


LAYERS = {
    "image": (),
    "line": ((2, 64, 40),),
    "video": ((1, 64, 3, 5, 6), causal, 0),
    "one_frame": ((1, 64, 1, 5, 6), causal, 0),
}


def layer(name):
    return last_layer(*LAYERS[name])


def test_the_norm_writes_channels_last_and_the_kernel_adds_the_bias():
    fn, args = last_layer()
    assert_expected_inline(
        rewritten(fn, *args).text,
        """\
t0 = group_norm(in0, groups=4):
    y0 = empty(bf16, [2, 64, 9, 12], [0, 2, 3, 1])
    for i0, i1, i2 in rows(2, 9, 12):
        y0[i0, j64, i1, i2] = bf16(silu(bf16(core(x0[i0, j64, i1, i2]))))
t1 = restride(t0, [0, 2, 3, 1])
t2 = restride(in1, [0, 2, 3, 1])
t3 = narrow_convolution(t1, t2, in2, [1, 1])
t4 = restride(t3, [0, 1, 2, 3])
return t4""",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_the_generated_code(name, kernels, pretending):
    check_generated(kernels, pretending, layer, name, force=True)
    if kernels == "cpu":
        launches = offline.launches(pretending(code_of, layer, (name,), True))
        assert launches[-1] == "fuse_pass_narrow_convolution"
        assert sum(launch.startswith("triton") for launch in launches) == 1  # the filter's copy


def test_symbolic_sizes_compile_once(device):
    fn, (_, w, b) = last_layer()
    calls = [(randn(*shape), w, b) for shape in ((2, 64, 9, 12), (3, 64, 5, 70))]
    for x, *_ in calls:
        torch._dynamo.mark_dynamic(x, [0, 2, 3])
    compiled = torch.compile(fn, backend=FusedBackend(force=True))
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for args in calls:
            torch.testing.assert_close(compiled(*args), fn(*args), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_the_result_has_eagers_strides(order, device):
    x, w = randn(2, 64, 5, 6).contiguous(memory_format=order), filters(3, 64, 3, 3)
    check(Trap(lambda x, w: F.conv2d(x, w), [(x, w)]), FusedBackend(force=True))


LARGE, FILTER = (1, 128, 512, 512), (3, 128, 3, 3)
# Each has the shapes of the input and the filter, the convolution's options, the dtype, the card, and the report's words.
POLICY = {
    "decoder": (LARGE, FILTER, {}, F16, (9, 0), "fused"),
    "small": ((1, 128, 32, 32), FILTER, {}, F16, (9, 0), "not known to beat"),
    "short_rows": ((4096, 128, 6, 6), FILTER, {}, F16, (9, 0), "not known to beat"),
    "short_rows_of_a_long_filter": ((64, 64, 1024, 30), (2, 64, 3, 15), {}, F16, (9, 0), "not known to beat"),
    "one_short_row": ((4096, 64, 1, 66), (2, 64, 1, 3), {}, F16, (9, 0), "not known to beat"),
    "another_card": (LARGE, FILTER, {}, F16, (8, 0), "not known to beat"),
    "fp32": (LARGE, FILTER, {}, F32, (9, 0), None),
    "many_outputs": (LARGE, (16, 128, 3, 3), {}, F16, (9, 0), None),
    "one_tap": (LARGE, (3, 128, 1, 1), {}, F16, (9, 0), None),
    "shallow": ((1, 16, 512, 512), (3, 16, 3, 3), {}, F16, (9, 0), None),
    "strided": (LARGE, FILTER, {"stride": 2}, F16, (9, 0), None),
    "dilated": (LARGE, FILTER, {"dilation": 2}, F16, (9, 0), None),
    "grouped": (LARGE, (4, 64, 3, 3), {"groups": 2}, F16, (9, 0), None),
}


@pytest.mark.parametrize("name", POLICY)
def test_the_default_policy(name, card_of):
    x, w, options, dtype, card, expected = POLICY[name]
    card_of(card)
    args = (torch.empty(shape, dtype=dtype, device="meta") for shape in (x, w))
    result = rewritten(lambda x, w: F.conv2d(x, w, **options), *args, options=Options(), fake_gpu=True)
    assert [expected in f"{site.outcome} {site.reason}" for site in result.report.sites] == [True] * bool(expected)
    assert ("narrow_convolution" in result.text) == (expected == "fused")
