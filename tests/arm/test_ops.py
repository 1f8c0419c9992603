"""Ops that the NPU has no instruction for, and that are built from those that it has."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.pte import Pte
from lowerdeck.util.compare import snr_db
from lowerdeck_arm import ArmTarget, executor
from toolkit import Branches, host_ops, lowered_and_verified

NPUS = pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])


def on_npu(model, *inputs, target):
    """The outputs, which must come wholly from a command stream that equals its TOSA graph."""
    lowered = lowered_and_verified(model, *inputs, target=target)
    assert not host_ops(lowered), [each.reason for each in lowered.report.fallbacks]
    return executor.load_checked(Pte(lowered.buffer), lowered.artifacts).run("forward", inputs)


def assert_exact(model, *inputs, target):
    actual, expected = on_npu(model, *inputs, target=target), model(*inputs)
    torch.testing.assert_close(actual, torch.utils._pytree.tree_leaves(expected), rtol=0, atol=0)


def on_grid(*shape):
    """Floats that 8 bits hold exactly."""
    x = torch.randint(-128, 128, shape).float()
    x.view(-1)[:2] = torch.tensor([-128, 127])
    return x


@NPUS
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_shifts_wrap_and_round_down_as_in_pytorch(target, dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (9, 1)).to(dtype)
    x[:4, 0] = torch.tensor([limits.min, limits.max, -1, 0])
    counts = torch.tensor([limits.min, -1, 0, 1, 7, 8, 15, 16, 31, 32, limits.max], dtype=dtype)
    model = Branches(
        operator.lshift,
        operator.rshift,
        lambda x, _: (x >> 2, x << 3, x.bitwise_right_shift(40), x.bitwise_left_shift(32)),
        lambda _, counts: torch.bitwise_left_shift(5, counts),
    )
    assert_exact(model, x, counts, target=target)


@NPUS
@pytest.mark.parametrize(
    "divide",
    [
        torch.remainder,
        torch.fmod,
        torch.floor_divide,
        functools.partial(torch.div, rounding_mode="trunc"),
    ],
)
@pytest.mark.parametrize("step", [1, 2**-4, 2**-10])
def test_division_is_within_half_a_step_for_every_pair_of_bytes(target, divide, step):
    a = torch.arange(-128.0, 128)
    b = a[a != 0, None] * step
    (actual,), expected = on_npu(divide, a, b, target=target), divide(a, b)
    assert (actual - expected).abs().max() <= 0.501 * (expected.max() - expected.min()) / 255


@pytest.mark.parametrize(
    ("divide", "wanted"), [(torch.fmod, [0, 0, 0]), (torch.floor_divide, [-1, 0, 1])]
)
def test_divisor_that_rounds_to_zero(divide, wanted):
    a, b = on_grid(3, 64), on_grid(3, 64).abs() + 1
    lowered = lowered_and_verified(divide, a, b, target="ethos-u55")
    a[:, 0], b[:, 0] = torch.tensor([-1, 0, 1]), 0.01
    (actual,) = lowered.run(a, b)
    assert actual[:, 0].sign().tolist() == wanted
    assert not any(wanted) or (actual[0, 0], actual[2, 0]) == (actual.min(), actual.max())


@NPUS
@pytest.mark.parametrize("length", [9, 150])
def test_kth_value(target, length):
    def model(x):
        return [x.kthvalue(k, 1, keepdim=k == 3)[0] for k in (1, 3, length)]

    assert_exact(model, on_grid(3, length, 2), target=target)


@NPUS
def test_median_of_centred_values_is_not_rounded_away(target):
    x = torch.linspace(-3, 3.001, 255)[torch.randperm(255)].reshape(15, 17)
    whole, values, positions = on_npu(lambda x: (x.median(), *x.median(0)), x, target=target)
    assert abs(whole - x.median()) < 5e-5 and snr_db(values, x.median(0)[0]) > 40
    assert torch.equal(positions, x.median(0)[1])


@pytest.mark.parametrize(
    "target", [ArmTarget("ethos-u55"), ArmTarget("ethos-u85", activation_bits=16)]
)
def test_position_among_many_values_or_wide_ones(target):
    x = on_grid(3, 1000).clamp(-99, 99)
    x[0, :2], x[2, -1] = torch.tensor([-128, 127]), 100
    assert_exact(lambda x: (x.argmax(1), x.argmin(1), x.argmax()), x, target=target)


@NPUS
def test_adaptive_maximum_with_its_indices(target):
    pool = nn.AdaptiveMaxPool2d((2, 3), return_indices=True)
    assert_exact(pool, on_grid(2, 3, 8, 15), target=target)


@NPUS
def test_cumsum_erfinv_and_resizes(target):
    model = Branches(
        lambda x: x.cumsum(2),
        torch.erfinv,
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    )
    x = torch.rand(2, 3, 6, 5) * 1.8 - 0.9
    assert min(map(snr_db, on_npu(model, x, target=target), model(x))) > 36


def test_long_cumsum_stays_on_the_host():
    lowered = lowered_and_verified(lambda x: x.cumsum(0), torch.randn(300), target="ethos-u55")
    assert host_ops(lowered) == ["cumsum"]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_gathers_and_scatters_on_the_u85(dtype):
    def model(x, rows, columns, grid):
        return (
            x.index_select(1, rows),
            F.embedding(rows, x.flatten(1)),
            x[:, columns],
            x[grid, columns],
            x.index_put((rows, columns), x[0, 0]),
            torch.ops.aten.index_put(x, [None, columns], x[:, :3]),
        )

    rows, columns = torch.tensor([3, 0, 1], dtype=dtype), torch.tensor([-1, 2, -5], dtype=dtype)
    assert_exact(model, on_grid(4, 5, 6), rows, columns, rows[:, None].clone(), target="ethos-u85")


@pytest.mark.parametrize("rows", [[2], [2, 0, -2, 2, 1]])
def test_last_of_equal_indices_wins(rows):
    inputs = on_grid(4, 3), torch.tensor(rows), on_grid(len(rows), 3)
    assert_exact(lambda x, rows, new: x.index_put((rows,), new), *inputs, target="ethos-u85")


def test_write_to_a_cache_stays_on_the_host():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(8, 4))

        def forward(self, x, at):
            self.rows[at] = x.tanh()
            return self.rows.sigmoid()

    inputs = torch.randn(1, 4), torch.tensor([3])
    assert host_ops(lowered_and_verified(Cache(), *inputs, target="ethos-u85")) == ["index_put"]


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85", "tosa-int8"])
def test_int32_arithmetic_wraps_though_the_example_is_small(target):
    def forward(a, b):
        proven = a.clamp(-(2**15), 2**15) * b.clamp(0, 2**15) - 7
        return proven, a * b, (a + b).clamp(min=0), a - b, -a, a**2, torch.addcmul(a, a, b)

    small = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]], dtype=torch.int32)
    large = torch.tensor([[2**31 - 1, -(2**31), 70_000, 2**30], [2, 1, 70_000, -(2**31)]]).int()
    lowered = lowered_and_verified(forward, *small, target=target)
    assert all(map(torch.equal, lowered.run(*large), forward(*large)))
    proven = lowered_and_verified(lambda a, b: forward(a, b)[0], *small, target=target)
    assert not host_ops(proven)
