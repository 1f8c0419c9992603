"""Samples of PyTorch's operator database that take unusual paths. The nightly runs them all."""

import pytest

from lowerdeck.suite import judge


@pytest.mark.parametrize(
    "name",
    [
        "fft.ihfft/0",  # PyTorch's result is a lazy conjugate.
        "_upsample_bilinear2d_aa/1",  # Its sizes and its scale factors disagree.
        "mode/1",  # Any position of the value is right.
        "nn.functional.adaptive_max_pool1d/1",  # PyTorch's decomposition declines.
    ],
)
def test_sample(name):
    result = judge.run_case(
        "xnnpack-fp32", ("lowerdeck.suite.cases.opinfo:cases",), f"opinfo/{name}"
    )
    assert result.outcome.is_pass, result.description
