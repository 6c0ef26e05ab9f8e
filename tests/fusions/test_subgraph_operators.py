"""Sites in front of and inside the operators that have a subgraph."""

import re

import pytest
import torch
from torch._higher_order_ops import associative_scan, foreach_map, scan, while_loop
from torch._higher_order_ops import map as mapped
from torch.nn.attention.flex_attention import flex_attention

import fuse_pass
from benchmarks.subgraphs import rms
from fuse_pass import FusedBackend
from tests.support import offline
from tests.support.checking import Trap, check
from tests.support.generated import code_of, seeded

REGION = torch.compiler.nested_compile_region(lambda x, y: rms(x + y))
OPERATORS = {
    "cond": lambda x, y: torch.cond(x.sum() > 0, lambda x: rms(x + y), lambda x: x * y, (x,)),
    "while_loop": lambda x, y: while_loop(
        lambda i, x: i < 2, lambda i, x: (i + 1, rms(x + y)), (x.new_zeros((), dtype=torch.long), x)
    )[1],
    "scan": lambda x, y: scan(lambda carry, row: (rms(carry + row), carry + y[0]), x[0].clone(), x)[1],
    "map": lambda x, y: mapped(lambda row: rms(row + y[0]), x),
    "region": lambda x, y: REGION(REGION(x, y), y),
    "foreach_map": lambda x, y: foreach_map(lambda a, b: a + b * a, [x], [y])[0],
    "associative_scan": lambda x, y: associative_scan(lambda a, b: (a[0] * b[0], b[1] + b[0] * a[1]), (x, y), 0)[1],
}


def program(name):
    """The operator reads one site's result, and most have another site inside."""
    return lambda x, y: OPERATORS[name](x, rms(y)), (torch.randn(4, 8, 64), torch.randn(4, 8, 64))


@pytest.mark.parametrize(
    ("name", "where"),
    [pytest.param(name, "cpu", marks=pytest.mark.slow) for name in list(OPERATORS)[:-1]]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in OPERATORS],
)
def test_it_gives_eagers_values(name, where):
    fn, args = seeded(program, name)
    args = [arg.to(where) for arg in args]
    with torch.no_grad(), fuse_pass.record() as report:
        got = torch.compile(fn, backend=FusedBackend(force=True), fullgraph=True)(*args)
    torch.testing.assert_close(got, fn(*args), rtol=1e-4, atol=1e-4)
    assert report.fused["rms_norm"]


@pytest.mark.parametrize("name", ["foreach_map", "associative_scan"])
def test_no_op_stands_in_a_subgraph_that_becomes_part_of_a_kernel(name, pretending):
    launches = offline.launches(pretending(code_of, program, [name], True))
    assert [launch for launch in launches if "fuse_pass" in launch] == ["fuse_pass_rms_norm"]


def attention():
    def fn(q, bias):
        scaled = rms(bias)
        return flex_attention(q, q, q, score_mod=lambda score, batch, head, query, key: score + scaled[head, key])

    return fn, (torch.randn(2, 4, 256, 64) / 4, torch.randn(4, 256))


def test_flex_attention_loads_the_result_that_it_captures(pretending):
    code = pretending(code_of, attention, [], True)
    written = re.search(r"fuse_pass_\w+\.run\(\w+, (buf\d+)", code)[1]
    assert written in re.search(r"triton_tem\w+\.run\((.*)", code)[1].split(", ")


@pytest.mark.gpu
def test_flex_attention_gives_eagers_values():
    fn, args = seeded(attention)
    with fuse_pass.record() as report:
        check(Trap(fn, [tuple(arg.cuda() for arg in args)], tolerance=1e-2), FusedBackend(force=True))
    assert report.fused.total() == 1
