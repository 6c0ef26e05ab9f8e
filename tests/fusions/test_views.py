"""An operand that is carried through views must meet the same elements as before."""

import math
import random

import pytest
import torch

from fuse_patterns.fx.views import View, carry, simplified


def apply(tensor, moves):
    for move in moves:
        tensor = getattr(tensor, move.kind)(move.argument)
    return tensor


def random_shape(draw, size):
    shape = [1] * draw.randint(1, 5)
    for prime in (2, 2, 3, 3):
        shape[draw.randrange(len(shape))] *= prime
    assert math.prod(shape) == size
    return tuple(shape)


@pytest.mark.parametrize("seed", range(5))
def test_carried_operands_broadcast_to_the_same_values(seed):
    draw = random.Random(seed)
    for _ in range(1000):
        full = now = random_shape(draw, 36)
        moves = []
        for _ in range(draw.randint(1, 4)):
            permutation = View("permute", now, tuple(draw.sample(range(len(now)), len(now))))
            moves.append(draw.choice([permutation, View("reshape", now, random_shape(draw, 36))]))
            now = moves[-1].shape
        shape = [draw.choice([1, size]) for size in full][draw.randrange(len(full)) :]
        operand = torch.arange(math.prod(shape)).view(shape)
        carried = apply(operand, carry(shape, full, simplified(moves)))
        assert torch.equal(carried.expand(now), apply(operand.expand(full), moves)), (shape, moves)
