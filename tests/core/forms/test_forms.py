"""Forms keep the result for the arguments that models seldom give, where a slip would hide."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.passes import canonicalize, fuse_batch_norm
from lowerdeck.suite.cases.tools import trained
from toolkit import export, lowered_and_verified, ops, run_checked

aten = torch.ops.aten
attention = F.scaled_dot_product_attention
CALLS = {
    "add": lambda x, y: [torch.add(x, y, alpha=-2), aten.add.Scalar(x, 3, 2)],
    "sub": lambda x, y: [torch.sub(x, y, alpha=-2), aten.sub.Scalar(x, 3, 2)],
    "rsub": lambda x, y: [torch.rsub(x, y, alpha=3), torch.rsub(x, 2, alpha=-0.5)],
    "div": lambda x, y: [torch.div(x, y, rounding_mode=mode) for mode in (None, "floor", "trunc")],
    "clamp": lambda x, y: [x.clamp(0.5, -0.5), x.clamp(y, y + 1), x.clamp_max(y), F.relu6(x * 9)],
    "var": lambda x, y: [
        x.var(1, correction=0),
        x.var((0, 2), correction=2, keepdim=True),
        x.std(),
    ],
    "sum": lambda x, y: [(x > y).sum(-1), x.sum(0, dtype=torch.float64), x.mean((-1, 0), True)],
    "arg": lambda x, y: [x.argmax(), x.argmin(-2, True), x.min(1, True).values],
    "glu": lambda x, y: F.glu(x, 1),
    "addmm": lambda x, y: [
        torch.addmm(x[0, 0, 0, :5], x[0, 0], y[0, 0].t(), beta=beta, alpha=3) for beta in (0, -2)
    ],
    "attention_scale": lambda x, y: attention(x, y, y * 2, scale=0.9),
    "attention_groups": lambda x, y: attention(x, y[:, :2], x[:, 2:], enable_gqa=True),
    "attention_causal": lambda x, y: attention(x[:, :, :3], y, x, is_causal=True),
    "attention_dead_row": lambda x, y: attention(x, y, x, (torch.arange(5) > 1)[:, None]),
    "instance_norm": lambda x, y: F.instance_norm(x, eps=0.5),
    "batch_statistics": lambda x, y: F.batch_norm(x, None, None, training=True, eps=0.5),
    "same_padding": lambda x, y: F.conv2d(x, y[:, :, :2, :4], padding="same", dilation=(3, 1)),
    "max_pool1d": lambda x, y: F.max_pool1d(x[0], 2, 3, 1, 2, ceil_mode=True),
    "unit_pool": lambda x, y: F.avg_pool2d(x, 1, divisor_override=3),
    "resize": lambda x, y: F.interpolate(x, scale_factor=(1.3, 2), mode="bilinear"),
    "pad": lambda x, y: [F.pad(x, (-1, 2, 1, -2), mode) for mode in ("constant", "circular")],
    "index": lambda x, y: [x[:, [-1, 0]], x[..., -7:-1:2], x.select(-2, -2)],
}


@pytest.mark.parametrize("name", CALLS)
def test_unusual_arguments(name):
    run_checked(canonicalize, export(CALLS[name], *(torch.randn(2, 4, 5, 6) for _ in "xy")))


def test_folded_batch_norm_keeps_its_epsilon():
    model = trained(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, eps=0.5)))
    assert ops(run_checked(fuse_batch_norm, export(model, torch.randn(3, 4)))) == ["linear"]


class Delay(nn.Module):
    """Returns the input of the call before."""

    def __init__(self, view):
        super().__init__()
        self.view = view
        self.register_buffer("last", torch.randn(2, 3))

    def forward(self, x):
        before = self.view(self.last.clone())
        self.last.copy_(x * 2)
        return before


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape(-1)])
def test_returned_copy_of_a_buffer_outlives_the_write_to_it(view):
    model, x = Delay(view), torch.randn(2, 3)
    lowered = lowered_and_verified(model, x, keep_on_host=[Delay])
    canonical = canonicalize(export(copy.deepcopy(model), x)).module()
    for step in (1, 2):
        expected = model(x * step)
        assert torch.equal(lowered.run(x * step)[0], expected)
        assert torch.equal(canonical(x * step), expected)
