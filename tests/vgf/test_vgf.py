"""The VGF targets, on Arm's converter and its Vulkan emulation layer, and without the driver."""

import json
import os
import sys

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import ExecutionError, InputError, registry
from lowerdeck.errors import Refusal
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from lowerdeck_arm.vgf import tools
from toolkit import CONV3D, ROOT, assert_matches, assert_passes, lowered_case, needs_target

pytestmark = needs_target("vgf-fp32")
# Only conda-forge has the driver, so this is the one tool that CI may be without.
needs_driver = pytest.mark.skipif(not tools.DRIVER.is_present(), reason="no Vulkan driver")


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(tools, "_DRIVER_FOLDER", tmp_path / "absent")


@pytest.mark.parametrize("case", [CONV3D[0], "model/mutable_buffer", "model/host_op_between"])
@pytest.mark.parametrize("flow", ["FP32", "INT8"])
def test_case(flow, case):
    assert_passes(f"lowerdeck_arm.vgf.flows:{flow}", case, wholly=case in CONV3D)


@needs_driver
def test_emulation_needs_only_the_program_and_equals_the_reference_model():
    before = dict(os.environ)
    lowered, _, inputs = lowered_case("model/inverted_residual", "vgf-int8")
    assert lowered.report.executor == "vulkan-emulation-layer"
    assert Pte(lowered.buffer).delegates == ["VgfBackend"]
    actual = loading.load(lowered.buffer, ["VgfBackend"], {}).run("forward", inputs)
    expected = lowered_case("model/inverted_residual", "tosa-int8")[0].run(*inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert dict(os.environ) == before


def test_other_targets_share_its_program():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).eval()
    inputs = (torch.randn(3, 8),)
    for other in ("xnnpack-fp32", "tosa-fp32"):
        lowered = lowerdeck.lower(model, inputs, "vgf-fp32", fallback=other, keep_on_host="2")
        assert [each.target for each in lowered.report.partitions] == ["vgf-fp32", other]
        assert_matches(lowered.run(*inputs), model(*inputs))


def test_without_the_driver_the_reference_model_runs_and_is_named(no_driver, cli):
    lowered, model, inputs = lowered_case("layer/linear", "vgf-fp32")
    assert lowered.report.executor == "tosa-reference-model"
    assert_matches(lowered.run(*inputs), model(*inputs))
    with pytest.raises(ExecutionError, match=r"among the artifacts, or a Vulkan driver.*lavapipe"):
        loading.load(lowered.buffer, ["VgfBackend"], {})
    (advice,) = json.loads(cli("doctor", "--json")[1])["missing"]["target vgf-fp32"]
    assert "mesa-lavapipe" in advice
    rows = json.loads(cli("targets", "--json")[1])
    assert [row["available"] for row in rows if "vgf" in row["name"]] == [True, True]


def test_only_these_targets_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "model_converter", None)
    with pytest.raises(InputError, match=r"vgf-int8 needs model_converter: .*\[vgf\]"):
        registry.make_target("vgf-int8")
    assert registry.make_target("tosa-int8").name == "tosa-int8"


def test_converters_refusal_has_its_message():
    with pytest.raises(Refusal, match=r"the model converter rejects it: .*[a-z]"):
        tools.convert(b"no TOSA graph")


def test_page(run_page):
    run_page(ROOT / "docs/backends/vgf.md")
