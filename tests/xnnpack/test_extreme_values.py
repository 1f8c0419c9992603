"""NaNs, infinities and the ends of the range, which a finite example does not show."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck_xnnpack.rules import guards
from toolkit import host_ops, lowered_and_verified


def dropping_nan(x, y):
    pools = F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 1, dilation=2), F.avg_pool2d(x, 2)
    extremes = x.maximum(y), y.maximum(x), x.minimum(y[0, 0]), x.amax(-1), x.amin(1), x.max()
    clamps = (x + y).relu(), x.clamp(-1, 1), x.clamp(y, y + 1), F.hardsigmoid(x), F.softplus(x)
    return *pools, *extremes, *clamps, x.exp(), x.sqrt(), F.adaptive_max_pool2d(x, 3)


@pytest.mark.parametrize(("target", "error"), [("xnnpack-fp32", 1e-5), ("xnnpack-fp16", 1e-2)])
def test_nan_and_infinity_pass_through(target, error):
    x, y = torch.rand(2, 1, 4, 8, 8)
    lowered = lowered_and_verified(dropping_nan, x, y, target=target)
    assert not host_ops(lowered)
    for value in (math.nan, math.inf, -math.inf, -1.0):
        x.view(-1)[::37] = value
        expected = list(dropping_nan(x, y))
        torch.testing.assert_close(
            lowered.run(x, y), expected, rtol=error, atol=error, equal_nan=True
        )


def test_nan_that_is_made_after_a_layer_passes_through():
    layer, x = nn.Linear(8, 2).requires_grad_(False), torch.randn(64, 8)
    lowered = lowered_and_verified(lambda x: layer(x).log().amax(-1), x)
    assert torch.equal(lowered.run(x)[0].isnan(), (layer(x) < 0).any(-1))


def test_square_root_of_the_largest_floats():
    x = torch.tensor([0, 1e-30, 2, 2e37, 5e37, torch.finfo().max, math.inf])
    (root,) = lowered_and_verified(torch.sqrt, torch.rand(7)).run(x)
    torch.testing.assert_close(root, x.sqrt(), rtol=1e-6, atol=0)


def test_fp16_logarithm_of_tiny_numbers_and_sine_of_large_ones():
    def forward(x, y):
        return x.log(), y.sin(), y.cos()

    lowered = lowered_and_verified(forward, *torch.rand(2, 3), target="xnnpack-fp16")
    inputs = torch.tensor([1e-6, 3e-5, math.inf]), torch.tensor([3e3, 2e4, -6e4])
    torch.testing.assert_close(lowered.run(*inputs), list(forward(*inputs)), rtol=0, atol=1e-2)


def test_ordinary_layers_have_no_guard(monkeypatch):
    layers = nn.Conv2d(4, 4, 3), nn.LeakyReLU(), nn.MaxPool2d(2), nn.ReLU(), nn.AvgPool2d(2)
    model, x = nn.Sequential(*layers), torch.randn(1, 4, 10, 10)
    lowered = lowered_and_verified(model, x)
    monkeypatch.setattr(guards, "is_needed", lambda op: False)
    assert lowered_and_verified(model, x).buffer == lowered.buffer
