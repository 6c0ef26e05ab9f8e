"""A `restride` is a copy to every pass, though Inductor is handed its input where the strides fit."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import randn
from fuse_kernels.ops.restride import restride
from fuse_pass import FusedBackend
from tests.support import offline
from tests.support.checking import Trap, check
from tests.support.convolving import filters

AS_IT_IS = [0, 1]


def returned_from_an_input(x, rows):
    return restride(x, AS_IT_IS)[1:]


def returned_with_its_source(x, rows):
    product = x @ x
    return product[:2], restride(product, AS_IT_IS)[1:]


def returned_twice(x, rows):
    product = x @ x
    return restride(product, AS_IT_IS)[1:], restride(product[:4], AS_IT_IS)


def read_after_a_write(x, rows):
    old = restride(x, AS_IT_IS)
    x[rows] = (old @ old)[:2]
    return old @ x


def written(x, rows):
    return restride(x, AS_IT_IS).index_put((rows,), x.new_ones(())) @ x.sin()


def written_before_its_source_is_read(x, rows):
    product = x @ x
    return restride(product, AS_IT_IS).index_put((rows,), x.new_ones(())) @ product


@pytest.mark.parametrize(
    "fn",
    [
        returned_from_an_input,
        returned_with_its_source,
        returned_twice,
        read_after_a_write,
        written,
        written_before_its_source_is_read,
    ],
)
def test_it_has_memory_of_its_own_where_that_shows(fn):
    check(Trap(fn, [(torch.randn(8, 8), torch.tensor([5, 2]))]), FusedBackend(force=True))


def test_a_view_of_a_states_copy_keeps_the_old_values():
    def fn(x, w, state):
        old = state.clone()
        padded = torch.cat([state, F.conv3d(x, w, padding=1)], 2)
        state.copy_(padded[:, :, -2:])
        return F.conv3d(padded, w), old[:, :, -1]

    args = randn(2, 8, 5, 4, 3), filters(8, 8, 3, 3, 3), randn(2, 8, 2, 4, 3)
    check(Trap(fn, [args]), FusedBackend(force=True))


def launches_of_unseen_copies():
    def fn(x, state):
        product = restride(x, AS_IT_IS) @ restride(state, AS_IT_IS)
        state.copy_(product)
        return restride(product @ x, AS_IT_IS)

    args = torch.randn(8, 8), torch.randn(8, 8)
    return offline.launches(offline.generated_code(fn, args, backend=FusedBackend(force=True)))


def test_it_costs_no_launch_elsewhere(pretending):
    assert len([name for name in pretending(launches_of_unseen_copies) if "triton" in name]) == 1  # the state's update
