"""Every backend's rules, on options that change the result and that models seldom give.

A wrong rule often only sends its op to the host, so each of these must also stay on the target.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck.suite.cases.tools import trained
from toolkit import Branches, host_ops, lowered_and_verified, needs_target

XNNPACK, ARM, QNN = "xnnpack-fp32", "tosa-fp32", "qnn-fp16"
CORE_ML, CADENCE = "coreml-fp32", "cadence-int8"
FLOAT = (XNNPACK, ARM, QNN, CORE_ML)
# The branches of a model, and the targets that take all of them.
MODELS = {
    "epsilon": (lambda: [nn.LayerNorm(8, 0.7), nn.GroupNorm(2, 4, 0.7)], FLOAT),
    "ceil_mode": (lambda: [nn.MaxPool2d((2, 3), (2, 5), (0, 1), ceil_mode=True)], FLOAT),
    "divisor": (lambda: [nn.AvgPool2d((2, 3), divisor_override=4)], (*FLOAT, CADENCE)),
    "positions": (lambda: [lambda x: x.argmin(1), lambda x: x.argmax(2)], (QNN, CORE_ML)),
    "numbers": (
        lambda: [lambda x: x / 3, lambda x: x * -0.4, lambda x: 2 - x, torch.neg],
        (*FLOAT, CADENCE),
    ),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=needs_target(target))
        for name, (_, targets) in MODELS.items()
        for target in targets
    ],
)
def test_option_reaches_the_target(name, target):
    # No two values are so close that rounding could change their order.
    x = torch.randperm(2 * 4 * 9 * 8).reshape(2, 4, 9, 8) / 128 - 2
    model = trained(Branches(*MODELS[name][0]()))
    assert not host_ops(lowered_and_verified(model, x, target=target))


@needs_target(CORE_ML)
@pytest.mark.parametrize("accumulate", [False, True])
def test_core_ml_counts_negative_rows_from_the_end(accumulate):
    def put(x, rows, values):
        return x.index_put([rows], values, accumulate)

    inputs = torch.randn(6, 3), torch.tensor([-1, 0, -4]), torch.randn(3, 3)
    assert not host_ops(lowered_and_verified(put, *inputs, target=CORE_ML))


@needs_target("coreml-fp16")
def test_core_ml_does_not_divide_by_a_variance_that_fp16_loses():
    def norm(x):
        return F.batch_norm(x, mean, variance, eps=1e-12)

    mean, variance = torch.zeros(3), torch.tensor([1, 1e-9, 0.5])
    lowered_and_verified(
        norm, torch.randn(2, 3, 4) * variance.sqrt()[:, None], target="coreml-fp16"
    )
