"""Integer positions on the HTP: cache writes, masks and rotary embeddings."""

import copy

import pytest
import torch
from torch import nn

from cached_decoder import CONTEXT, Decoder, step
from lowerdeck.ir.editor import Editor
from lowerdeck.passes import canonicalize
from lowerdeck.util.compare import snr_db
from lowerdeck_qnn.waves import tabulate_waves
from toolkit import assert_matches, export, host_ops, lowered_and_verified, ops

slow = pytest.mark.slow
TABLE = torch.linspace(-1, 1, 40).reshape(20, 2)


@pytest.mark.parametrize(
    "target", ["qnn-16a8w", *(pytest.param(t, marks=slow) for t in ("qnn-16a4w", "qnn-fp16"))]
)
def test_decoder_is_one_partition_and_right_past_its_calibration(target):
    model, calls = Decoder().eval(), [step(start, 8) for start in range(0, CONTEXT, 8)]
    lowered = lowered_and_verified(model, *calls[0], target=target, calibration=calls[:3])
    assert (len(lowered.report.partitions), host_ops(lowered)) == (1, [])
    eager = copy.deepcopy(model)
    for call in calls:
        assert snr_db(lowered.run(*call)[0], eager(*call)) > (15 if "4w" in target else 25)


@pytest.mark.parametrize("target", ["qnn-fp16", "qnn-8a8w", pytest.param("qnn-16a8w", marks=slow)])
def test_writes_along_any_axis(target):
    def forward(x, at, y):
        last, pair, grid = x.clone(), x.clone(), x.clone()
        last[..., at - 4] = y[..., :2]
        pair[:, at, at.flip(0)] = y[:, :2, 0]
        grid[:, :, at[None]] = 0.5
        return last, pair, grid, *(x.index_copy(d, at, y.narrow(d, 1, 2)) for d in range(4))

    x, y = torch.randn(2, 4, 5, 4, 6)
    lowered = lowered_and_verified(forward, x, torch.tensor([3, 1]), y, target=target)
    assert not {"index_put", "index_copy"} & set(host_ops(lowered))


def test_arithmetic_on_indices_is_exact():
    def forward(at):
        large = at + (2**24 - 21) - at.index_select(0, torch.tensor([1, 1, 2, 3]))
        return TABLE.index_select(0, at), large, torch.where(large > 2**24 - 21, at, large)

    at = torch.tensor([19, 0, 1, 2])
    lowered = lowered_and_verified(forward, at, target="qnn-fp16")
    assert not host_ops(lowered)
    assert all(map(torch.equal, lowered.run(at)[1:], forward(at)[1:]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda n: (TABLE[n % 20], n + 1, n > 5),
        lambda n: (TABLE[n[1:]], n + 1, n > 5),
        lambda n: (TABLE[n.int()], n + 1, n > 5),
        lambda n: (TABLE[n - n.flip(0).flip(0)], n + 1, n > 5),
        lambda n: (TABLE[n[1:]], n[1:] * 2**40, n[1:] * 2**32 > 5),
    ],
)
def test_integers_that_may_be_large_stay_whole(forward):
    n = torch.tensor([2**40 + 1, 3, 2])
    actual = lowered_and_verified(forward, n, target="qnn-fp16").run(n)
    assert all(map(torch.equal, actual[1:], forward(n)[1:]))


RATES = torch.tensor([1.0, 0.3, 0.01])


@pytest.mark.parametrize(
    ("angles", "is_table"),
    [
        (lambda p: p[:, None] * RATES, True),
        (lambda p: (RATES[:, None] @ p[None]).T[None] / 3 + 1, True),
        (lambda p: torch.cat([p[None] * 2, 1 - p[None]]), True),
        (lambda p: p * RATES, False),
        (lambda p: p[:, None] * RATES + RATES[:, None], False),
        (lambda p: torch.cat([p[1:], p[:1]])[:, None] * RATES, False),
        (lambda p: p[:, None] * p, False),
    ],
)
def test_waves_become_tables_only_where_positions_are_treated_alike(angles, is_table):
    def forward(n):
        return TABLE[n], angles(n.float()).sin()

    editor = Editor(canonicalize(export(forward, torch.tensor([0, 1, 2]))))
    tabulate_waves(editor)
    program, n = editor.finish(), torch.tensor([19, -20, 4])
    assert ("sin" not in ops(program)) == is_table
    assert_matches(program.module()(n), forward(n))


def test_indices_at_the_top_rank():
    x = torch.randperm(2 * 4**3).reshape(1, 2, 4, 4, 4) / 64
    assert not host_ops(lowered_and_verified(nn.AdaptiveMaxPool3d(2, True), x, target="qnn-8a8w"))
