"""Samples of PyTorch's operator database that take unusual paths. The nightly runs them all."""

import pytest
import torch

import lowerdeck
from lowerdeck.suite import judge
from lowerdeck.suite.cases.tools import Lambda
from toolkit import target_or_skip


@pytest.mark.parametrize(
    ("flow", "name"),
    [
        ("xnnpack-fp32", "fft.ihfft/0"),  # PyTorch's result is a lazy conjugate.
        ("xnnpack-fp32", "_upsample_bilinear2d_aa/1"),  # Its sizes and scale factors disagree.
        ("xnnpack-fp32", "mode/1"),  # Any position of the value is right.
        ("xnnpack-fp32", "nn.functional.adaptive_max_pool1d/1"),  # PyTorch's own pieces decline.
        ("ethos-u85", "polar/0"),  # A complex result is rounded, as a real one is.
        ("ethos-u85", "linalg.norm.subgradients_at_zero/0"),  # Its order is negative.
        ("ethos-u85", "nn.functional.soft_margin_loss/1"),  # Its exponential is huge.
        ("ethos-u85", "nonzero_static/0"),  # It has empty tensors of several types.
        ("ethos-u85", "native_batch_norm/1"),  # It returns its statistics.
        ("ethos-u85", "nn.functional.layer_norm/0"),  # Its eps is negative.
    ],
)
def test_sample(flow, name):
    target_or_skip(flow)
    result = judge.run_case(flow, ("lowerdeck.suite.cases.opinfo:cases",), f"opinfo/{name}")
    assert result.outcome.is_pass, result.description


@pytest.mark.defaults
def test_a_result_of_zeros_that_rounding_loses_is_refused():
    model, x = Lambda(lambda x: (x.abs() ** -3.5).sum() ** -0.3), torch.zeros(5)
    options = {"target": target_or_skip("ethos-u85"), "calibration": [(x,)]}
    with pytest.raises(lowerdeck.AccuracyError):
        lowerdeck.lower(model, (x,), **options)
