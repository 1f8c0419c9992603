"""The ops that XNNPACK lacks, in pieces: wholly delegated, and exact where PyTorch's are."""

import math

import pytest
import torch
import torch.nn.functional as F

import lowerdeck
from lowerdeck.suite.cases.tools import Lambda
from toolkit import host_ops


def assert_exact(function, *inputs, target="xnnpack-fp32", **options):
    lowered = lowerdeck.lower(Lambda(function), inputs, target, calibration=[inputs], **options)
    assert lowered.report.kernels == []
    for actual, expected in zip(lowered.run(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def with_neighbours(x):
    return torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-fp16"])
def test_floor_division_next_to_every_multiple(target):
    b = torch.randn(3000) * 10 ** torch.linspace(-15, 15, 3000)
    counts = (torch.randn(3000) * 10 ** (torch.rand(3000) * 5)).round()
    a, b = with_neighbours(counts.where(counts != 0, 1) * b), b.repeat(3)
    a = torch.cat([a, torch.tensor([1, -5, 5, 3, -3, -1e-30, 0])])
    b = torch.cat([b, torch.tensor([0.1, math.inf, math.inf, 0, 0, 1e20, -2])])
    tenths = with_neighbours(torch.arange(1, 500) / 10)
    assert not torch.equal(a // b, (a / b).floor())
    assert_exact(lambda a, b, c: [a // b, c // 0.1, c // -3], a, b, tenths, target=target)


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-fp16"])
def test_round_and_threshold_at_ties_and_extremes(target):
    large = torch.tensor([2.0**22 + 0.5, 2.0**23 - 0.5, 2.0**23 + 1, 2.0**47, 1e38, 1e-30])
    x = with_neighbours(torch.cat([torch.arange(1, 12) / 2, large]))
    x = torch.cat([x, -x, torch.tensor([0, math.inf, -math.inf, math.nan])])
    assert_exact(lambda x: [x.round(), F.threshold(x, 0.5, -2)], x, target=target)


def test_median_of_every_length_with_ties_infinities_and_nan():
    inputs = [torch.randint(-4, 5, (200, size)).float() for size in (2, 3, 4, 5, 7, 9, 12, 25)]
    for x in inputs:
        x[0, 0], x[1, -1], x[2, 0], x[3, 1] = math.nan, math.nan, math.inf, -math.inf
    assert_exact(lambda *inputs: [x.median(1)[0] for x in inputs], *inputs)


def test_cumsum_leaves_alone_what_precedes_an_infinity():
    x = torch.randint(-9, 9, (75, 650)).float()
    x[40, 30], x[50, 60] = -math.inf, math.nan
    assert_exact(lambda x: [x.cumsum(0), x.cumsum(1), x[:3].cumsum(0)], x)


def test_long_medians_and_their_positions_stay_on_the_host():
    lowered = lowerdeck.lower(Lambda(lambda x: (x.median(), x.median(1)[1])), (torch.randn(50, 8),))
    assert host_ops(lowered) == ["median", "median"]


def test_returned_inputs_need_no_kernel_and_are_never_rounded():
    def model(x, y):
        return [x, x, y.reshape(-1)]

    inputs = torch.randn(2, 3), torch.randn(2, 3)
    assert_exact(model, *inputs)
    for target in ("xnnpack-fp16", "xnnpack-int8"):
        lowered = lowerdeck.lower(Lambda(model), inputs, target, calibration=[inputs])
        assert torch.equal(lowered.run(*inputs)[0], inputs[0])
