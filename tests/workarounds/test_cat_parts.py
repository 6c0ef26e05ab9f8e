"""A write to a `cat` leaves its parts alone, and the other way round."""

from unittest import mock

import pytest
import torch

from fuse_pass import FusedBackend
from fuse_pass._torch.workarounds import cat_parts
from tests.support import emulation, offline
from tests.support.checking import Trap, check
from tests.support.generated import code_of, seeded

WRITES = {
    "index": lambda part, rows: part.index_fill_(0, rows, 0.0),
    "view": lambda part, rows: part.view(-1).index_fill_(0, rows, 0.0),
    "accumulate": lambda part, rows: part.index_add_(0, rows, torch.ones_like(part[:2])),
    "read": lambda part, rows: part[rows],
}
JOINS = {
    "cat": lambda first, second, x: torch.cat([first, second]),
    "cat of a split": lambda first, second, x: torch.cat(first.split([3, 5], 1), 1),
    "cat of a split input": lambda first, second, x: torch.cat(x.split([3, 5], 1), 1),
}


def cat_then(write):
    def fn(x, weight, rows):
        first, second = x @ weight, x @ weight.T
        joined = torch.cat([first, second])
        return joined, WRITES[write](first, rows) + 1

    return fn, arguments()


def written_join(join):
    def fn(x, weight, rows):
        first = x @ weight
        joined = JOINS[join](first, x @ weight.T, x)
        return joined.index_fill(0, rows, 7.0)[:4] + first + x

    return fn, arguments()


def arguments():
    return torch.randn(4, 8), torch.randn(8, 8), torch.tensor([0, 2])


def near_miss(how):
    def fn(x, weight, rows):
        first, second = x @ weight, x @ weight.T
        if how == "written, with no other use of a part":
            return torch.cat([first, second]).index_fill(0, rows, 7.0)
        if how == "returned, with a part that is read":
            return torch.cat([first, second]), first @ weight
        return torch.cat(first.split([3, 5], 1), 1) @ weight

    return fn, arguments()


def check_forced(fn, args, device, **compile_kwargs):
    trap = Trap(fn, [tuple(arg.to(device) for arg in args)], compile_kwargs=compile_kwargs)
    check(trap, FusedBackend(force=True))


def stock_code_of(how):
    return offline.generated_code(*seeded(near_miss, how))


@pytest.mark.parametrize("write", ["index", "view", "accumulate"])
def test_a_write_to_a_part_leaves_the_cat_alone(write, kernels):
    fn, args = seeded(cat_then, write)
    check_forced(fn, args, kernels)


def test_a_graph_with_no_site_is_right_in_the_code_for_a_gpu(pretending):
    fn, args = seeded(cat_then, "index")
    check(Trap(fn, [args]), emulation.backend_running(pretending(code_of, cat_then, ["index"])))


def test_a_part_that_is_only_read_is_not_copied(pretending):
    launches = offline.launches(pretending(code_of, cat_then, ["read"]))
    assert launches and not [name for name in launches if "cat" in name]


@pytest.mark.parametrize("join", JOINS)
def test_a_write_to_the_cat_leaves_its_parts_alone(join, kernels):
    fn, args = seeded(written_join, join)
    check_forced(fn, args, kernels)


@pytest.mark.parametrize("join", JOINS)
def test_a_write_to_the_cat_is_right_in_the_code_for_a_gpu(join, pretending):
    fn, args = seeded(written_join, join)
    check(Trap(fn, [args]), emulation.backend_running(pretending(code_of, written_join, [join])))


def test_a_write_to_a_piece_of_a_cat_leaves_the_part_alone(kernels):
    def fn(x, weight, rows):
        part = x @ weight
        left, right = torch.cat([part, x @ weight.T], 1).split([8, 8], 1)
        return left.index_put((rows,), x.new_ones(())) + right + part

    check_forced(fn, arguments(), kernels)


def test_a_returned_view_of_a_part_is_not_in_the_returned_cat(kernels):
    def fn(x, weight, _):
        first = x @ weight
        return torch.cat([first, x @ weight.T]), first[:2]

    check_forced(fn, arguments(), kernels)


def test_two_returned_cats_of_one_part_share_no_memory(kernels):
    def fn(x, weight, _):
        first, second = x @ weight, x @ weight.T
        return JOINS["cat"](first, second, x), JOINS["cat of a split"](first, second, x)

    check_forced(fn, arguments(), kernels)


@pytest.mark.parametrize("view", [lambda t: t[:1].expand(4, 8), lambda t: t.flatten().unfold(0, 8, 4)])
def test_the_rows_of_a_cat_of_an_overlapping_view_are_written_apart(view, kernels):
    def fn(x, weight, rows):
        joined = torch.cat(view(x @ weight).split([3, 5], 1), 1)
        joined[rows] = weight[:2]
        return joined * 2

    check_forced(fn, arguments(), kernels)


@torch.library.custom_op("test_cat_parts::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@pytest.mark.parametrize("by_custom_op", [False, True])
def test_a_cat_of_a_split_has_its_own_strides_and_offset(by_custom_op, kernels):
    def fn(_, weight, __):
        square = weight @ weight
        joined = torch.cat(square[2:6].split([3, 5], 1), 1)
        if not by_custom_op:
            return joined.as_strided((4, 4), (8, 1), 0) * 2
        increment(joined)
        return joined @ weight, square @ weight

    check_forced(fn, arguments(), kernels)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_piece_of_a_cat_that_is_read_by_strides_keeps_its_offset(dim, kernels):
    def fn(x, weight, _):
        pieces = torch.cat([x @ weight, x @ weight.T], dim).split([x.shape[dim]] * 2, dim)
        return pieces[1].as_strided((2, 2), (1, 1)) * 2

    check_forced(fn, arguments(), kernels)


def test_a_cat_of_a_transposed_split_is_viewed_in_another_dtype(kernels):
    def fn(_, weight, __):
        return torch.cat((weight.round() @ weight.round()).T.split([3, 5], 1), 1).view(torch.int16) & 0x7FFF

    check_forced(fn, arguments(), kernels)


def test_a_chain_of_cats_is_walked_once():
    graph = torch.fx.Graph()
    cats = [graph.placeholder("x")]
    for _ in range(12):
        halves = [graph.call_function(torch.ops.aten.slice.Tensor, (cats[-1], 0, i, i + 1)) for i in range(2)]
        cats.append(graph.call_function(torch.ops.aten.cat.default, (halves,)))
    with mock.patch.object(cat_parts, "_uses", wraps=cat_parts._uses) as uses:
        assert cat_parts._holders(cats[:1]) == set(cats)
    assert uses.call_count == len(cats)


@pytest.mark.parametrize("join", ["cat of a split", "cat of a split input"])
def test_a_write_after_a_graph_break_leaves_the_other_side_alone(join, kernels):
    def fn(x, weight, _):
        first, second = x @ weight, x @ weight.T
        joined, top = JOINS[join](first, second, x), first[:2]
        torch._dynamo.graph_break()
        joined.add_(1)
        return joined * 2, top * 2, x * 2

    check_forced(fn, arguments(), kernels, fullgraph=False)


@pytest.mark.parametrize(
    "how", ["written, with no other use of a part", "returned, with a part that is read", "undone"]
)
def test_nothing_is_copied_where_no_write_can_show(how, pretending):
    stock = pretending(stock_code_of, how)
    assert offline.launches(pretending(code_of, near_miss, [how])) == offline.launches(stock)
