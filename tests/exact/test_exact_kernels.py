"""The row kernel's exact steps: against a plain account of ATen's order, and on a GPU against ATen."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fuse_kernels.codegen.aten_exact import orders
from fuse_kernels.ir.primitives import EXACT_FUNCTIONS
from fuse_kernels.ops.rowwise import Rows
from tests.support.exact import assert_same_bits, by_threads
from tests.support.rows import assert_same

NORM_WIDTHS = [8, 64, 164, 320, 512, 1152, 3072, 5376, 12288]
SUMS = [(40, 7), (40, 64), (2, 96), (40, 100), (40, 128), (40, 2880), (1, 1024), (3, 5120), (9, 1536), (17, 8192)]


def mapped(formula, *inputs):
    """`{0}` is the first input's element, and `{j}` the lanes."""
    rows, width = inputs[0].shape
    loads = [f"x{place}[h, j{width}]" for place in range(len(inputs))]
    store = f"y0[h, j{width}] = {formula.format(*loads, j=f'j{width}')}"
    return Rows("exact", list(inputs), f"y0 = empty(fp32, [n0, {width}], [0, 1])\nfor h in rows(n0):\n {store}", [rows])


def reduced(name, x):
    op = mapped(f"{name}({{0}}, {{j}}) + 0 * {{0}}", x)
    (got,) = op.run_kernels(132)
    torch.testing.assert_close(got, op.run_reference()[0], rtol=1e-3, atol=1e-3)
    return got[:, 0].contiguous()


@pytest.mark.many
@pytest.mark.parametrize("itemsize", [4, 2])
@pytest.mark.parametrize(("rows", "width"), SUMS)
def test_a_sum_keeps_its_order(kernel_device, rows, width, itemsize):
    name, x = orders.sum_of(width, rows, itemsize), torch.randn(rows, width)
    want = by_threads(x.cpu().numpy(), "sum", *dataclasses.astuple(orders.ORDERS[name]))
    assert_same_bits(reduced(name, x).cpu(), torch.from_numpy(want))


@pytest.mark.slow
@pytest.mark.parametrize("width", NORM_WIDTHS[:7])
@pytest.mark.once
def test_the_statistics_of_a_norm_keep_their_order(kernel_device, width):
    if kernel_device == "cuda":
        pytest.skip("there they are held against ATen itself")
    x = torch.randn(9, width) + 1
    (mean, squares, _), raw = (by_threads(x.numpy(), kind, 4, 32, 4) for kind in ("moments", "squares"))
    got = [reduced(name, x) for name in orders.NORMS]
    assert_same_bits(got, list(map(torch.from_numpy, (mean, squares / width, raw / width))))


@pytest.mark.parametrize("name", EXACT_FUNCTIONS)
def test_a_function_agrees_with_its_reference(kernel_device, name):
    op = mapped(f"{name}({{0}}{', {1}' * (name == 'aten_div')})", torch.rand(5, 40) * 8, torch.randn(5, 40))
    assert_same(op.run_kernels(132)[0], op.run_reference()[0])


@pytest.mark.parametrize("total", ["aten_mean(x0[h, j6], j6)", "aten_mean(x0[h, j8], j8, h)", "aten_sum_3x1x1(1, j8)"])
def test_an_order_that_atens_kernel_would_not_take_is_refused(total):
    with pytest.raises(ValueError, match="cannot use"):
        mapped(total, torch.ones(2, 8))()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("rows", "width"), [*SUMS, (5000, 4096), (1, 32768), (300, 32768), (4, 128), (8, 256)])
def test_a_sum_has_atens_bits(rows, width, dtype):
    for _ in range(20):
        x = torch.randn(rows, width, device="cuda").to(dtype)
        assert_same_bits(reduced(orders.sum_of(width, rows, x.itemsize), x), x.sum(-1, dtype=torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [*NORM_WIDTHS, 32768])
def test_a_norm_has_atens_bits(width):
    x = torch.randn(700, width, device="cuda") * 3 + 1
    centred = "({0} - aten_mean({0}, {j})) * aten_rsqrt(aten_var({0}, {j}) + 1e-5)"
    assert_same_bits(
        mapped("{0} * aten_rsqrt(aten_mean_square({0}, {j}) + 1e-5)", x)()[0], F.rms_norm(x, (width,), eps=1e-5)
    )
    assert_same_bits(mapped(centred, x)()[0], F.layer_norm(x, (width,)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("formula", "function"),
    [
        *((f"{exact}({{0}})", getattr(torch, name)) for exact, name in EXACT_FUNCTIONS.items() if name != "div"),
        ("aten_reciprocal(1 + aten_exp(neg({0})))", torch.sigmoid),
        ("aten_div({0}, 1 + aten_exp(neg({0})))", F.silu),
        ("min(max({0}, 0), 7)", lambda x: x.clamp(0, 7)),
    ],
)
def test_a_function_has_atens_bits_for_every_fp32(formula, function):
    for first in range(-(2**31), 2**31, 2**26):
        x = torch.arange(first, first + 2**26, device="cuda").int().view(torch.float32).view(-1, 1024)
        assert_same_bits(mapped(formula, x)()[0], function(x))
