"""Vela's estimates, by the model's own layers."""

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import registry
from lowerdeck.diagnose.layer_costs import layer_costs
from lowerdeck.options import Options
from toolkit import export, needs_target

pytestmark = needs_target("ethos-u55")


@pytest.mark.parametrize(
    ("name", "options"), [("ethos-u55", {}), ("ethos-u85", {}), ("ethos-u55", {"max_sram": 60_000})]
)
def test_layers_add_up_to_velas_total_and_a_fused_table_takes_no_blame(name, options):
    model = nn.Sequential(
        *(nn.Conv2d(8, 64, 1), nn.Hardswish(), nn.Conv2d(64, 64, 5, padding=2), nn.Sigmoid()),
        *(nn.Conv2d(64, 8, 1), nn.AdaptiveAvgPool2d(1)),
    )
    # Float inputs would take RAM beside the NPU's, which is no layer's.
    request = Options(registry.make_target(name, integer_io=True, **options), calibration="example")
    lowered = lowerdeck.lower(export(model, torch.randn(1, 8, 32, 32)), **request.as_arguments())
    costs, total = layer_costs(request, lowered)["costs"], lowered.report.cost
    assert list(costs) == ["cycles", "sram_bytes", "work", "weight_bytes"]
    assert sum(costs["cycles"].values()) == total["cycles"]
    assert costs["cycles"]["conv2d_1"] > total["cycles"] / 2
    assert max(costs["sram_bytes"].values()) == pytest.approx(total["sram_bytes"], rel=0.1)
