"""OpenVINO's targets, on the stock runtime's delegate."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from lowerdeck.diagnose import anatomy
from lowerdeck.pte import Pte
from lowerdeck.testing import assert_matches, assert_placed, lowered_and_verified
from toolkit import (
    CASES,
    ROOT,
    assert_passes,
    assert_support_table_is_current,
    lowered_case,
    needs_runner,
    needs_target,
)

pytestmark = needs_target("openvino-fp32")
WITHOUT_VARIABLES = {k: v for k, v in os.environ.items() if not k.startswith("OPENVINO")}


@pytest.mark.parametrize("case", [*list(CASES)[::12], "op/hardtanh", "conv3d/depthwise"])
@pytest.mark.parametrize("flow", ["openvino-fp32", "openvino-int8"])
def test_case(flow, case):
    assert_passes(flow, case)


@pytest.mark.parametrize("flow", ["openvino-fp32", "openvino-int8", "openvino-partitioner"])
def test_a_classifier_is_wholly_delegated(flow):
    assert_passes(flow, "model/classifier", wholly=True)


def test_an_op_with_several_results_has_one_rule():
    def forward(x):
        return x.topk(3), x.sort(0)[1]

    assert_placed(lowered_and_verified(forward, torch.randn(4, 7), target="openvino-fp32"))


@pytest.mark.parametrize("accumulate", [False, True])
def test_writes_by_several_indices(accumulate):
    def forward(x, rows, columns, values):
        return x.index_put((rows, columns), values, accumulate)

    columns = torch.tensor([3, -1 if accumulate else 1, -4])  # Only a sum may repeat a place.
    inputs = torch.randn(5, 4, 2), torch.tensor([[-1], [2]]), columns, torch.randn(3, 1)
    assert_placed(lowered_and_verified(forward, *inputs, target="openvino-fp32"))


def test_positions_and_offsets_are_known_to_be_small():
    def forward(x, indices, offsets):
        return x.median(1), nn.functional.embedding_bag(indices, x, offsets)

    inputs = torch.randn(6, 5), torch.tensor([5, 0, 2, 2]), torch.tensor([0, 3, 4])
    assert_placed(lowered_and_verified(forward, *inputs, target="openvino-fp32"))


def test_int8_stores_a_quarter_of_the_weights():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU()), torch.randn(1, 64, 8, 8)
    wide, narrow = (
        lowered_and_verified(model, x, target=f"openvino-{kind}") for kind in ("fp32", "int8")
    )
    assert narrow.report.bytes < 0.4 * wide.report.bytes
    (method,) = anatomy.describe(Pte(narrow.buffer))["methods"]
    assert method["delegates"][0]["ops"]["Convolution"] == 1


def test_integers_that_it_would_round_stay_on_the_host():
    lowered = lowered_and_verified(lambda n: n * 3 + 1, torch.arange(4), target="openvino-fp32")
    huge = torch.tensor([2**40, -(2**33), 2**24 + 1, 0])
    assert torch.equal(lowered.run(huge)[0], huge * 3 + 1)


def test_nans_and_infinities_come_through():
    def forward(x):
        pooled = nn.functional.max_pool2d(x, 2)
        extremes = x.amax(-1), x.maximum(x.flip(-1)), x.argmax(-1), x.argmin(-1), *x.sort(-1)
        return (x + 1).relu(), x.clamp(-1, 1), pooled, x.exp(), x.log(), x.softmax(-1), *extremes

    x = torch.randn(1, 2, 4, 4)
    lowered = lowered_and_verified(forward, x, target="openvino-fp32")
    x[0, 0, 0, 1], x[0, 1, 2, 2], x[0, 1, 3, 0] = math.nan, math.inf, -math.inf
    torch.testing.assert_close(lowered.run(x), list(forward(x)), equal_nan=True)


def test_a_fresh_process_needs_no_variables_and_loads_no_telemetry(tmp_path):
    script = """
import sys, torch, lowerdeck
from lowerdeck_openvino import compiler
lowerdeck.lower(torch.nn.Linear(3, 2).eval(), (torch.ones(1, 3),), "openvino-fp32").verify()
assert "openvino" not in sys.modules
compiler._core()
assert not [name for name, module in sys.modules.items() if module and "telemetry." in name]
"""
    environment = WITHOUT_VARIABLES | {"HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "intel").exists()


@needs_runner("host")
def test_host_runner_finds_the_library(cli, tmp_path):
    lowered, model, inputs = lowered_case("model/classifier", "openvino-fp32")
    lowered.save(tmp_path / "m.pte")
    status, out, err = cli("runner", "build", tmp_path / "m.pte", "-o", tmp_path / "b", "--json")
    assert status == 0, err
    assert "executorch::backend_openvino" in json.loads(out)["libraries"]
    np.save(tmp_path / "x.npy", inputs[0])
    command = [tmp_path / "b" / "lowerdeck-runner", "m.pte", "x.npy", "--output", "out"]
    subprocess.run(command, cwd=tmp_path, env={}, check=True)
    assert_matches(torch.tensor(np.load(tmp_path / "out" / "output_0.npy")), model(*inputs))


@pytest.mark.defaults
def test_manual(run_page):
    assert_support_table_is_current("openvino")
    run_page(ROOT / "docs" / "backends" / "openvino.md")
