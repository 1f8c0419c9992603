"""Joining axes keeps what an op computes."""

import itertools
import math
import random

import pytest
import torch

from lowerdeck.ir import axes


@pytest.mark.parametrize("seed", range(40))
def test_joined_ops_give_the_same_values(seed):
    dice = random.Random(seed)
    shape = [dice.choice((1, 1, 2, 3)) for _ in range(dice.randint(1, 7))]
    x, rank = torch.arange(math.prod(shape)).reshape(shape), len(shape)

    order = dice.sample(range(rank), rank)
    sizes, shorter = axes.joined_for_permute(shape, order)
    assert torch.equal(x.reshape(sizes).permute(shorter).flatten(), x.permute(order).flatten())
    assert 1 not in sizes and all(b != a + 1 for a, b in itertools.pairwise(shorter))
    assert max(axes.joined_for_permute(shape, order, longest=4)[0], default=1) <= 4

    dims = sorted(dice.sample(range(rank), dice.randint(1, rank)))
    sizes, joined = axes.joined_for_reduction(shape, dims)
    assert joined and torch.equal(x.reshape(sizes).sum(joined).flatten(), x.sum(dims).flatten())
    order, sizes = axes.gathered(shape, dims, dice.choice(dims))
    assert torch.equal(x.permute(order).reshape(sizes).sum(1).flatten(), x.sum(dims).flatten())

    y = x[tuple(dice.choice((slice(None), slice(1))) for _ in shape)] * 100
    first, second = axes.joined_for_broadcast([x.shape, y.shape], rank)
    assert torch.equal((x.reshape(first) + y.reshape(second)).flatten(), (x + y).flatten())
