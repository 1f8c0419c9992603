"""The bar that the suite sets for each quantized case."""

import dataclasses
import math

import pytest
import torch
from torch import nn

from lowerdeck import registry
from lowerdeck.formats.schemes import Activations, Scheme, Weights
from lowerdeck.quantize import weights
from lowerdeck.suite import Outcome, judge
from lowerdeck.suite.discovery import find_flow
from lowerdeck.suite.flows import QUANTIZED_DB, TargetFlow
from lowerdeck.suite.reach import reachable_db
from toolkit import CASES, assert_passes, export, needs_target

SOURCES = ("lowerdeck.suite.cases:built_in",)


@pytest.mark.parametrize(
    ("scheme", "db"),
    [
        # Uniform values on a grid of n steps have a signal-to-noise ratio of 20 log10(n).
        (Scheme("8-bit weights", weights=Weights(8)), 48),
        (Scheme("4-bit weights", weights=Weights(4)), 23.5),
        (Scheme("4-bit blocks", weights=Weights(4, "block")), 23.7),
        (Scheme("blocks that do not fit", weights=Weights(4, "block", 100)), math.inf),
        (Scheme("dynamic", weights=Weights(8), dynamic=True), 45),
        (Scheme("16-bit activations", Activations(torch.int16), Weights(8)), 48),
        # The output is normal, and its range is about 8 standard deviations.
        (Scheme("int8", Activations(torch.int8), Weights(8)), 39.5),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_estimate_is_what_the_bit_widths_predict(scheme, db):
    x = torch.rand(64, 256) * 2 - 1
    (found,) = reachable_db(export(nn.Linear(256, 64, bias=False), x), [x], [scheme])
    assert found == pytest.approx(db, abs=1.2)


def test_channel_of_one_weight_is_rounded_too():
    x, scheme = torch.randn(64, 1), Scheme("4-bit weights", weights=Weights(4))
    (found,) = reachable_db(export(nn.Linear(1, 64, bias=False), x), [x], [scheme])
    assert 20 < found < 30


def test_each_output_has_its_own_bar_and_none_is_below_the_tolerance():
    sample = CASES["op/max_with_indices"].sample()
    values, indices = find_flow("xnnpack-int8").needed_db(sample, 2)
    assert values > 25 and indices == QUANTIZED_DB


@pytest.mark.parametrize(
    ("flow", "kind"),
    [
        *(("xnnpack-int8", kind) for kind in ("linear", "conv", "depthwise")),
        ("xnnpack-dynamic-int8", "linear"),
    ],
)
def test_collapsed_scales_miss_the_bar_and_pass_a_flat_one(monkeypatch, flow, kind):
    def collapsed(*args, fitted=weights.fitted_scale):
        return torch.full_like(fitted(*args), fitted(*args).max())

    monkeypatch.setattr(weights, "fitted_scale", collapsed)
    case = f"layer/{kind}_uneven_weights"
    result = judge.run_case(flow, SOURCES, case)
    assert result.outcome is Outcome.MISMATCH and "matches PyTorch to" in result.message
    flat = dataclasses.replace(find_flow(flow), margin_db=None)
    monkeypatch.setattr(judge, "find_flow", lambda name: flat)
    assert_passes(flow, case)


@pytest.mark.parametrize("backend", ["xnnpack", "arm", "qnn", "coreml", "cadence"])
def test_every_quantized_flow_has_a_margin(backend):
    (module,) = (each.flows for each in registry.backends() if each.name == backend)
    for flow in pytest.importorskip(module).FLOWS:
        if isinstance(flow, TargetFlow) and flow.quantized:
            assert flow.margin_db is not None, f"give {flow.name} margin_db=MARGIN_DB"


@needs_target("qnn-16a4w")
@pytest.mark.parametrize("case", ["layer/resize_bicubic", "layer/adaptive_avg_pool_uneven"])
def test_resampling_does_not_get_four_bit_factors(case):
    assert_passes("qnn-16a4w", case)
