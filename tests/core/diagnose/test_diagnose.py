"""From a wrong or slow result to the pass, op and line at fault."""

import json
import subprocess
import sys

import pytest
import torch
from executorch.devtools import Inspector
from executorch.runtime import Runtime
from torch import nn

import lowerdeck
from lowerdeck import VerificationError, registry
from lowerdeck.diagnose import explain
from lowerdeck.options import Options
from lowerdeck.passes.canonical import batch_norm
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import CASES, export, lowered_case, target_or_skip

PLANTED = """
import os

import torch
import torchvision

from lowerdeck.rules import Rules
from lowerdeck.suite.cases.tools import trained
from lowerdeck_xnnpack import XnnpackTarget

aten = torch.ops.aten


def resnet():
    torch.manual_seed(0)
    return trained(torchvision.models.resnet18()), (torch.randn(1, 3, 64, 64),)


def drops_the_shortcut(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if node.meta["val"].shape[1] == 256:
            node.replace_all_uses_with(node.args[0])


def crashes_on_pooling(program):
    if program.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        os.abort()


rules, right = Rules(), XnnpackTarget.rules[aten.convolution.default]


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def forgets_the_clamp(op, out):
    if op.weight.shape[:2] == (256, 128):
        op.clamp = (-float("inf"), float("inf"))
    right.function(op, out)


faulty = type("Faulty", (XnnpackTarget,), {"rules": XnnpackTarget.rules + rules})()
"""


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--pass={}:drops_the_shortcut", "the pass drops_the_shortcut changes the result"),
        ("--target={}:faulty", "aten.conv2d.default in layer3.0.conv1"),
        # Each crash costs a new process.
        pytest.param("--pass={}:crashes_on_pooling", "SIGABRT", marks=pytest.mark.slow),
    ],
)
def test_planted_bug_is_named_and_reduced(cli, tmp_path, flag, named):
    (planted := tmp_path / "planted.py").write_text(PLANTED)
    status, out, err = cli(
        "reduce", f"{planted}:resnet", flag.format(planted), "-o", tmp_path / "small.pt2"
    )
    assert status == 0 and named in out, err
    graph = torch.export.load(tmp_path / "small.pt2").graph
    assert 1 <= sum(node.op == "call_function" for node in graph.nodes) <= 5
    if "faulty" in flag:
        command = [sys.executable, "-m", "pytest", "-q", "test_small.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "1 failed" in done.stdout and "is emitted wrongly" in done.stdout


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8"])
def test_verify_names_one_of_our_own_passes(monkeypatch, target):
    def wrong(editor):
        batch_norm.fold_into_weights(editor)
        editor.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default)[
            0
        ].update_arg(1, -1.0)

    monkeypatch.setattr("lowerdeck.pipeline.sequence.fold_into_weights", wrong)
    with pytest.raises(VerificationError, match="the pass fuse_batch_norm changes the") as raised:
        lowered_case("model/classifier", target)
    assert raised.value.report.to_dict()["verification"][0]["cause"]["module"] == "0.2"


def test_explain_gives_reason_line_share_and_advice(cli, tmp_path):
    model, inputs, _ = CASES["model/host_op_between"].sample()
    torch.export.save(export(model, *inputs), path := tmp_path / "model.pt2")
    (column,) = json.loads(cli("explain", path, "--keep-on-host", "b", "--json")[1])["targets"]
    linear, cumsum = column["host_ops"]
    assert linear["share"] == pytest.approx(192 / (3 * 192 + 2 * 24))
    assert linear["advice"] == "leave it out of keep_on_host"
    assert "no aten.cumsum" in cumsum["reason"] and "tools.py:" in cumsum["source"]
    assert "why: the target has no aten.cumsum" in cli("explain", path)[1]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x.sigmoid().cumsum(1), "nothing: at this size, cumsum is quicker"),
        (lambda x: x.sigmoid().argmax(1), "pick from them in the application, or add a rule"),
        (lambda x: x.sigmoid().atan2(x), "return what atan2 reads, and finish in the application"),
        (lambda x: (x.long() + x.long()).float(), "add in float32: it reads int64 [3, 8]"),
    ],
)
def test_advice_is_particular_to_the_op(function, advice):
    program = export(function, torch.randn(3, 8))
    (column,) = explain.explain([Options(XnnpackTarget())], program, False)["targets"]
    assert any(advice in op["advice"] for op in column["host_ops"]), column["host_ops"]


@pytest.mark.parametrize(
    ("target", "fallback"), [("tosa-int8", "xnnpack-fp32"), ("ethos-u55", "cortex-m-int8")]
)
def test_advice_offers_a_fallback_just_for_the_ops_that_it_takes(target, fallback):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Lambda(lambda x: x.sort(1)[0]))
    made = registry.make_target(target_or_skip(target))
    request, program = Options(made, keep_on_host=["1", "2"]), export(model, torch.randn(3, 8))
    target_or_skip(fallback)
    (column,) = explain.explain([request], program, False)["targets"]
    offered = [op["module"] for op in column["host_ops"] if f"fallback={fallback}" in op["advice"]]
    assert offered == ["1"] and len(column["host_ops"]) == 2


def test_time_goes_to_the_op_that_spends_it_on_the_target_or_the_host():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 4))
    request = Options(XnnpackTarget("xnnpack-8da4w"), keep_on_host=["1"])
    (column,) = explain.explain([request], export(model, torch.randn(3, 8)), True)["targets"]
    spent = column["costs"]["nanoseconds"]
    assert set(spent) == {"linear", "tanh", "linear_1", "linear_2"} and min(spent.values()) > 0
    assert column["costs"]["work"]["linear_1"] == 3 * 16 * 8
    # Its integers, a scale for each output, and a float bias.
    assert column["costs"]["weight_bytes"]["linear_2"] == 8 * 4 + 4 * 4 + 4 * 4


def test_sampled_error_line_says_so_and_has_the_last_op(monkeypatch):
    monkeypatch.setattr("lowerdeck.diagnose.layer_errors._MOST_PROBES", 3)
    program = export(nn.Sequential(*(nn.Tanh() for _ in range(6))), torch.randn(3, 8))
    (column,) = explain.explain([Options(XnnpackTarget())], program, True)["targets"]
    assert list(column["errors_db"]["total"]) == ["tanh_1", "tanh_3", "tanh_5"]
    assert "3, evenly spaced, of the 6" in column["errors_note"]


def test_etrecord_ties_a_profile_to_source_lines(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            delegated = x.sigmoid()
            return delegated.cumsum(1)

    x, path = torch.randn(3, 8), tmp_path / "m.pte"
    lowerdeck.lower(Model(), (x,)).save(path, etrecord=tmp_path / "m.etrecord")
    program = Runtime.get().load_program(path, enable_etdump=True, debug_buffer_size=2**16)
    program.load_method("forward").execute([x])
    program.write_etdump_result_to_file(str(tmp_path / "m.etdump"), str(tmp_path / "debug.bin"))
    inspector = Inspector(str(tmp_path / "m.etdump"), etrecord=str(tmp_path / "m.etrecord"))
    events = [event for block in inspector.event_blocks for event in block.events]
    traces = {event.name: "".join(event.stack_traces.values()) for event in events}
    assert "delegated.cumsum(1)" in traces["native_call_cumsum.out"]
    assert "x.sigmoid()" in traces["DELEGATE_CALL"]
