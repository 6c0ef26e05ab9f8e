"""A `cat` keeps its values when one of its parts is written afterwards."""

import pytest
import torch

from fuse_pass import FusedBackend
from tests.support import emulation, offline
from tests.support.checking import Trap, check
from tests.support.generated import code_of, seeded

WRITES = {
    "index": lambda part, rows: part.index_fill_(0, rows, 0.0),
    "view": lambda part, rows: part.view(-1).index_fill_(0, rows, 0.0),
    "accumulate": lambda part, rows: part.index_add_(0, rows, torch.ones_like(part[:2])),
    "read": lambda part, rows: part[rows],
}


def cat_then(write):
    def fn(x, weight, rows):
        first, second = x @ weight, x @ weight.T
        joined = torch.cat([first, second])
        return joined, WRITES[write](first, rows) + 1

    return fn, (torch.randn(4, 8), torch.randn(8, 8), torch.tensor([0, 2]))


@pytest.mark.parametrize("write", ["index", "view", "accumulate"])
def test_a_write_to_a_part_leaves_the_cat_alone(write, kernels):
    fn, args = seeded(cat_then, write)
    check(Trap(fn, [tuple(arg.to(kernels) for arg in args)]), FusedBackend(force=True))


def test_a_graph_with_no_site_is_right_in_the_code_for_a_gpu(pretending):
    fn, args = seeded(cat_then, "index")
    check(Trap(fn, [args]), emulation.backend_running(pretending(code_of, cat_then, ["index"])))


def test_a_part_that_is_only_read_is_not_copied(pretending):
    launches = offline.launches(pretending(code_of, cat_then, ["read"]))
    assert launches and not [name for name in launches if "cat" in name]
