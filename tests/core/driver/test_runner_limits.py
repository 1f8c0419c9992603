"""Lowering for a runner refuses a delegate that it lacks. No toolchain is needed for that."""

import pytest
import torch

import lowerdeck
from lowerdeck import LowerdeckError, LoweringError, registry
from toolkit import mlp


def lowered_for(runner, target="xnnpack-fp32", **options):
    inputs = (torch.randn(2, 8),)
    return lowerdeck.lower(mlp(), inputs, target, calibration=[inputs], runner=runner, **options)


@pytest.mark.parametrize("runner", ["android-qnn", "corstone-300", "xtensa"])
def test_runner_without_xnnpack(runner):
    with pytest.raises(LoweringError, match=f"{runner} runner has no delegate XnnpackBackend"):
        lowered_for(runner)
    assert not lowered_for(runner, keep_on_host=["linear", "tanh", "sigmoid"]).report.partitions


def test_host_runner_has_xnnpack():
    assert lowered_for("host").report.partitions


@pytest.mark.parametrize(
    ("target", "runner", "message"),
    [
        ("tosa-int8", "corstone-300", "no delegate"),
        ("ethos-u55", "host", "no delegate EthosUBackend"),
        ("ethos-u85", "corstone-300", "for an Ethos-U85"),
        ("cadence-int8", "corstone-300", "cadence::"),
        ("cadence-int8", "host", "cadence::"),
    ],
)
def test_other_targets(target, runner, message):
    if any(each.missing for each in registry.backends() if target in each.targets):
        pytest.skip("that backend has a job of its own")
    with pytest.raises(LowerdeckError, match=message):
        lowered_for(runner, target)
