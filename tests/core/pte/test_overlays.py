"""What the memory plan saves with no budget: by order, in place, and in slices and their joins."""

import gc
import random

import pytest
import torch

import lowerdeck
from toolkit import Lambda, assert_matches

UNIT = 64 * 64 * 4


def on_host(function, *inputs):
    lowered = lowerdeck.lower(Lambda(function).eval(), inputs, keep_on_host=[Lambda])
    assert not lowered.report.partitions
    return lowered


def branches(x):
    wide = [x.repeat(4, 1) + n for n in range(4)]
    return sum(each.amax(0) for each in wide)


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: ((x + 1).tanh() * 2).relu(), 1),
        (lambda x: torch.cat([x.cumsum(0), x.cumsum(1)]), 3),
        (lambda x: x[:32] @ x[32:].t(), 1.6),
        (branches, 8.2),
    ],
)
def test_arena_is_no_larger_than_it_has_to_be(function, most):
    assert sum(on_host(function, torch.randn(64, 64)).report.arena_bytes) <= most * UNIT


@pytest.mark.parametrize("seed", range(12))
def test_random_program_overwrites_nothing_that_is_still_needed(seed):
    def program(x, y):
        dice, values = random.Random(seed), [x, y]
        for _ in range(14):
            a, b = dice.choice(values[-4:]), dice.choice(values)
            rows, start = min(len(a), len(b)), dice.randrange(len(a))
            options = [
                lambda a=a: a.tanh(),
                lambda a=a, b=b, rows=rows: a[-rows:] - b[:rows],
                lambda a=a, b=b: torch.cat([a, b]),
                lambda a=a, start=start: a[start:],
                lambda a=a: (a.reshape(-1) * 2).reshape(-1, 4),
            ]
            values.append(dice.choice(options)())
        return values[-1], *dice.sample(values[2:-1], 2)

    inputs = torch.randn(6, 4), torch.randn(4, 4)
    assert_matches(on_host(program, *inputs).run(*inputs), program(*inputs))


def test_report_has_the_delegates_memory_too():
    gc.collect()  # of the programs that earlier tests loaded
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 64, 9), torch.nn.Conv1d(64, 1, 9)).eval()
    report = lowerdeck.lower(model, (torch.randn(1, 1, 40_000),)).report
    between = 64 * 39_992 * 4
    assert sum(report.arena_bytes) < between / 10 and between < report.peak_bytes < 3 * between
