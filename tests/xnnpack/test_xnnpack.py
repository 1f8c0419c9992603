"""XNNPACK's targets, on the stock runtime."""

import pytest
import torch
from torch import nn

from benchmarks.models import MODELS, workload
from toolkit import (
    CASES,
    CONV3D,
    REPORTED,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    host_ops,
    lowered_and_verified,
)

# These seeds once swapped two operands while a permute was moved.
SEEDS = [*range(40), 719, 991]


@pytest.mark.parametrize("case", [*CASES, *(f"fuzz/{seed}" for seed in SEEDS)])
def test_fp32(case):
    assert_passes("xnnpack-fp32", case, wholly=case in CONV3D)


@pytest.mark.parametrize("case", [*CONV3D, *REPORTED, *(n for n in CASES if "model/" in n)])
def test_int8(case):
    assert_passes("xnnpack-int8", case, wholly=case in CONV3D)


@pytest.mark.parametrize("case", [name for name in CASES if name.endswith("uneven_weights")])
@pytest.mark.parametrize("flow", ["xnnpack-int8", "xnnpack-dynamic-int8", "xnnpack-8da4w"])
def test_uneven_weights(flow, case):
    assert_passes(flow, case)


@pytest.mark.parametrize("case", ["model/classifier", "model/encoder_dynamic_length", "layer/lstm"])
@pytest.mark.parametrize("flow", ["xnnpack-fp16", "xnnpack-dynamic-int8", "xnnpack-8da4w"])
def test_other_precisions(flow, case):
    assert_passes(flow, case)


@pytest.mark.parametrize(
    ("target", "bits"),
    [("fp32", 32), ("fp16", 16), ("int8", 8), ("dynamic-int8", 8), ("8da4w", 4.5)],
)
def test_weights_have_the_size_in_the_targets_name(target, bits):
    layer = nn.Linear(512, 512)
    lowered = lowered_and_verified(layer, torch.randn(4, 512), target=f"xnnpack-{target}")
    assert 8 * len(lowered.buffer) / layer.weight.numel() == pytest.approx(bits, abs=0.3)


def test_layer_that_does_not_divide_into_blocks_is_reported():
    lowered = lowered_and_verified(nn.Linear(40, 8), torch.randn(4, 40), target="xnnpack-8da4w")
    (changed,) = lowered.report.substitutions
    assert changed.precision == "dynamic-int8" and "blocks of 32" in changed.reason


def test_bias_too_small_for_fp16_does_not_cost_the_layer_its_precision():
    layer = nn.Linear(8, 8)
    layer.bias.data *= 1e-8
    report = lowered_and_verified(layer, torch.randn(4, 8), target="xnnpack-fp16").report
    assert not report.substitutions


def test_lone_reshape_stays_on_the_host():
    lowered = lowered_and_verified(lambda x: x.cumsum(0).reshape(-1).cumsum(0), torch.randn(3, 4))
    assert host_ops(lowered) == ["cumsum", "reshape", "cumsum"]
    assert "not worth" in lowered.report.fallbacks[1].reason


@pytest.mark.parametrize("name", MODELS)
def test_benchmark_model_is_one_delegate(name):
    work = workload(name)
    report = lowered_and_verified(work.model, *work.example).report
    assert (len(report.partitions), report.kernels) == (1, [])


def test_manual(run_page):
    run_page(ROOT / "docs/backends/xnnpack.md")
    assert_support_table_is_current("xnnpack")


@pytest.mark.parametrize("least", [2, 8])
def test_ceil_mode_with_a_dynamic_width(least):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(3, 2, ceil_mode=True))
    shapes = ({3: torch.export.Dim.AUTO(min=least, max=32)},)
    lowered = lowered_and_verified(model, torch.randn(1, 3, 16, 16), dynamic_shapes=shapes)
    x = torch.randn(1, 3, 16, 10)
    torch.testing.assert_close(lowered.run(x)[0], model(x))


def test_a_loaded_program_whose_pooled_size_may_be_one():
    assert_passes("xnnpack-fp32", "fuzz/1300579")
