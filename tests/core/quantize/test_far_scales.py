"""Sums and comparisons of quantized operands whose scales are very far apart."""

import pytest
import torch

from lowerdeck.util.compare import snr_db
from toolkit import host_ops, lowered_and_verified, target_or_skip

ZEROS = torch.zeros(16)
FORMATS = [
    *(("ethos-u55", None), ("ethos-u55", "int16"), ("ethos-u85", None)),
    *(("cortex-m-int8", None), ("cadence-int8", None), ("qnn-8a8w", None), ("qnn-16a8w", None)),
]


def lower(forward, target, scheme, *inputs):
    precision = scheme and {"": scheme}
    return lowered_and_verified(
        forward, *inputs, target=target_or_skip(target), precision=precision
    )


@pytest.mark.parametrize(("target", "scheme"), FORMATS)
def test_tiny_values_and_a_constant_of_zeros(target, scheme):
    x = torch.randn(8, 16) * 1e-7
    lowered = lower(lambda x: ((x + ZEROS).relu(), x > ZEROS), target, scheme, x)
    total, is_positive = lowered.run(x)
    assert snr_db(total, x.relu()) > 35 and (is_positive != (x > 0)).sum() < 4
    assert "add" not in host_ops(lowered)


@pytest.mark.parametrize(("target", "scheme"), FORMATS)
def test_tiny_values_and_an_input_that_was_calibrated_as_zeros(target, scheme):
    x, y = torch.randn(8, 16) * 1e-7, torch.zeros(8, 16)
    lowered = lower(lambda x, y: (y - x, x > y), target, scheme, x, y)
    difference, is_positive = lowered.run(x, y)
    assert snr_db(difference, -x) > 35 and (is_positive != (x > 0)).sum() < 4
    difference, is_larger = lowered.run(x, y + 0.5)
    assert (difference >= 0.9 * (-x).max()).all() and not is_larger.any()
