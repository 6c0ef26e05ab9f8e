"""Row programs: their kernels against the reference at the edges of each tiling, and what the ops refuse."""

import random

import pytest
import torch

from benchmarks.models import randn
from fuse_kernels.ir.nodes import CONVERSIONS
from fuse_kernels.ir.primitives import EXACT_FUNCTIONS, PRIMITIVES
from fuse_kernels.ir.text import parse, text_of
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from tests.support.calls import add_layer_norm, head_rotation
from tests.support.rotary import BF16, F16, F32
from tests.support.rows import both_ways


def check(op):
    with both_ways():
        return op.run_kernels()


@pytest.mark.many
@pytest.mark.parametrize(
    ("rows", "width"), [(1, 1), (3, 7), (9, 256), (5, 257), (3, 1000), (2, 5120), (1, 32768), (2, 33000)]
)
def test_rows_of_any_width(rows, width, kernel_device):
    check(add_layer_norm(rows, width))


@pytest.mark.many
@pytest.mark.parametrize("seed", range(10))
def test_random_rotations(seed, kernel_device):
    draw = random.Random(seed)
    width = 2 * draw.randint(1, 128)
    turned = draw.choice([width, 2 * draw.randint(1, width // 2)])
    sizes = (draw.randint(1, 4), draw.randint(1, 12), width, turned)
    check(head_rotation(*sizes, halves=seed % 2, across=seed % 3 == 0, dtype=draw.choice([BF16, F16, F32])))


@pytest.mark.parametrize(("heads", "width"), [(128, 128), (64, 256)])
def test_the_widest_norms_across_heads(heads, width, kernel_device):
    check(head_rotation(2, heads, width, width, halves=True, across=True))


@pytest.mark.parametrize(("width", "stored"), [(4, 4), (16, 16), (128, 128), (2048, 2048), (48, 48), (8, 64)])
def test_moments_at_any_width(width, stored, kernel_device):
    row = f"x0[h, j{width}], j{width}"
    program = f"y0 = empty(fp32, [70, {stored}], [0, 1])\nfor h in rows(70):\n"
    program += f"    y0[h, j{stored}] = (x0[h, j{stored}] - mean({row})) * var({row})"
    check(Rows("test", [1 + torch.randn(70, 2048)], program, []))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.many
def test_tilings_for_many_rows(seed, kernel_device):
    """A card of one multiprocessor gives small tensors the launch shapes of large ones."""
    width = [64, 128, 96, 640, 1280, 3072][seed]
    with both_ways():
        head_rotation(5, 6, min(width, 256), min(width, 256) // 4 * 2, halves=seed % 2, across=seed > 3).run_kernels(1)
        add_layer_norm(9 if width > 256 else 70, width).run_kernels(1)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_pointwise_arithmetic_has_eagers_bits(dtype, kernel_device):
    r, x, gate = (randn(*shape, dtype=dtype) for shape in ((3, 1100), (3, 1100), (1100,)))
    r[0, :4] = torch.tensor([torch.inf, torch.nan, torch.finfo(dtype).tiny / 4, torch.finfo(dtype).max])
    name = {BF16: "bf16", F16: "fp16", F32: "fp32"}[dtype]
    program = f"""y0 = empty({name}, [3, 1100], [0, 1])
for h in rows(3):
    y0[h, j1100] = {name}({name}(x0[h, j1100] + {name}(x1[h, j1100] * x2[j1100])) - {name}(neg(x1[h, j1100]) * 1.5))"""
    (got,) = check(Rows("test", [r, x, gate], program, []))
    torch.testing.assert_close(got, r + x * gate - -x * 1.5, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
def test_every_primitive(dtype, kernel_device):
    names = [name for name in PRIMITIVES if name not in EXACT_FUNCTIONS]  # Those have tests of their own.
    arguments = [f"x0[{place}, h, j50]" for place in range(3)]
    lines = [
        f"y0[{n}, h, j50] = {name}({', '.join(arguments[: PRIMITIVES[name].arity])})" for n, name in enumerate(names)
    ]
    program = "\n    ".join([f"y0 = empty({dtype}, [{len(names)}, 4, 50], [0, 1, 2])\nfor h in rows(4):", *lines])
    op = Rows("test", [(8 * torch.randn(3, 4, 50, dtype=CONVERSIONS[dtype])).round() / 4], program, [])
    tolerance = 1e-5 if dtype == "fp32" else 1e-12
    got, want = op.run_kernels(132)[0], op.run_reference()[0]
    for name, *pair in zip(names, got, want, strict=True):
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True, msg=name)


def test_a_strided_read_stays_inside_its_tensor(kernel_device):
    """Every other element is read as a dense run, unless that run would pass the tensor's last element."""
    program = "y0 = empty(bf16, [3, 8], [0, 1])\nfor h in rows(3):\n    y0[h, j8] = x0[h, j8]"
    op = Rows("test", [randn(47).as_strided((3, 8), (16, 2))], program, [])
    assert "split" not in op.plan(132).launches[0].kernel.fn.__code__.co_names
    check(op)


def test_the_text_of_a_program_is_read_back():
    program = parse(head_rotation(2, 3, 16, 8, halves=False, across=True).program, [])
    names = {name: name for name in ("x0", "x1", "x2", "y0")}
    assert parse(text_of(program, names)[0], []) == program


COPY = "y0 = empty(bf16, [2, 8], [0, 1])\nfor h in rows(2):\n    "


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import os", "cannot use 'import os'"),
        ("y0 = (", "not a row program"),
        (COPY + "y0[h, j8] = x0[h, j8].T", "cannot use"),
        (COPY + "y0[h, j8] = x0[h, j4]", "cannot use"),
        (COPY + "y0[h, j8] = x0[h, j8 + 1]", "can leave its shape"),
        (COPY + "y0[h + -1, j8] = x0[h, j8]", "can leave its shape"),
        (COPY + "y0[h, j8] = x0[x1[h], j8]", "can leave its shape"),
        (COPY + "y0[h, j8] = x0[wrap(x0[h, 0], 2), j8]", "must be an integer"),
        (COPY + "y0[h, j8] = x2[h, j8]", "no tensor x2"),
        (COPY + "x0[h, j8] = 1.0", "only outputs"),
    ],
)
def test_bad_programs_are_refused(program, message, device):
    with pytest.raises(ValueError, match=message):
        Rows("test", [randn(2, 8), torch.zeros(2, dtype=torch.int64)], program, [])()


def test_a_position_out_of_range_is_an_error_and_writes_nothing():
    target = torch.zeros(2, 8)
    program = "for h in rows(2):\n    y0[wrap(x1[h], 2), j8] = x0[h, j8]"
    with pytest.raises(IndexError):
        RowsInPlace("test", [randn(2, 8), torch.tensor([0, 2])], program, [], [target])()
    assert not target.any()


@pytest.mark.gpu
@pytest.mark.parametrize("halves", [False, True])
def test_real_sizes(halves):
    with torch.device("cuda"):
        for sizes, across in (((66000, 3, 128, 128), False), ((700, 128, 128, 128), True), ((999, 7, 250, 100), False)):
            check(head_rotation(*sizes, halves=halves, across=across))
        for rows, width in ((5000, 320), (3000, 1536), (700, 7168), (600, 32768)):
            check(add_layer_norm(rows, width + halves))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    with torch.device("cuda"):
        slab = head_rotation(1024, 32, 128, 128, halves=True, across=False)
        (want,), (x, weight, table) = slab.run_reference(), slab.inputs
        program = slab.program.replace("1024", str(520 * 1024))
        (got,) = Rows("test", [x.repeat(520, 1, 1), weight, table.repeat(520, 1)], program, [])()
    assert got.numel() > 2**31
    for part in got.split(1024):
        torch.testing.assert_close(part, want, rtol=3e-2, atol=3e-2)


@pytest.mark.gpu
def test_a_row_is_divided_with_eagers_bits():
    """The divisors have random bits, so they cover every exponent."""
    special = torch.tensor([0.0, -0.0, 1e-45, 1e-39, 3e38, torch.inf, -torch.inf, torch.nan], device="cuda")
    y = torch.randint(-(2**31), 2**31, (4096, 1), device="cuda").int().view(torch.float32)
    y[:8, 0] = special
    x = y * torch.randn(4096, 512, device="cuda")
    x[:8], x[:, :8] = torch.randn(512, device="cuda"), special
    program = "y0 = empty(fp32, [4096, 512], [0, 1])\nfor h in rows(4096):\n    y0[h, j512] = x0[h, j512] / x1[h, 0]"
    (got,), want = Rows("divide", [x, y], program, [])(), x / y
    tiny = (want.abs() < 2.0**-100) & (want != 0) | (x.abs() < 2.0**-100) & (x != 0)
    torch.testing.assert_close(got[~tiny], want[~tiny], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-37, equal_nan=True)
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


@pytest.mark.gpu
def test_a_row_is_divided_by_a_power_of_two_with_eagers_bits():
    y = torch.arange(-130.5, 131, device="cuda")[:, None]
    y[:3, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    y = y[(y[:, 0] > -127) | ~y[:, 0].isfinite()]
    x = torch.randn(len(y), 128, device="cuda") * y.nan_to_num(0, 0, 0).clamp(-90, 120).exp2()
    x[:, :4] = torch.tensor([0.0, torch.inf, -torch.inf, torch.nan])
    program = f"y0 = empty(fp32, [{len(y)}, 128], [0, 1])\nfor h in rows({len(y)}):\n    y0[h, j128] = x0[h, j128] / exp2(ceil(x1[h, 0]))"
    torch.testing.assert_close(
        Rows("divide", [x, y], program, [])()[0], x / y.ceil().exp2(), rtol=0, atol=0, equal_nan=True
    )
