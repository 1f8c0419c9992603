"""Repair, on targets that are made to miscompile in known ways."""

import json
import math

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import VerificationError
from lowerdeck.rules import Rules
from lowerdeck.suite import Case, Outcome, TargetFlow, judge, render
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.suite.results import Results
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import assert_matches, host_ops, lowered_and_verified, miscompiling, mlp

aten = torch.ops.aten
BUILT_IN = ("lowerdeck.suite.cases:built_in",)


def remedies(lowered):
    return [(repair.op.split(".")[1], repair.remedy) for repair in lowered.report.repairs]


def test_right_program_keeps_its_bytes():
    model, x = mlp(), torch.randn(4, 8)
    repaired = lowered_and_verified(model, x, repair=True, keep_on_host=["tanh"])
    assert repaired.buffer == lowerdeck.lower(model, (x,), keep_on_host=["tanh"]).buffer
    assert not repaired.report.repairs and not repaired.report.warnings


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-fp16"])
def test_channels_last_input_is_no_fault(target):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    lowered = lowered_and_verified(model, x, target=target, repair=True, keep_on_host=["tanh"])
    assert not lowered.report.repairs


def test_wrong_fusion_is_fenced():
    target = miscompiling(
        aten.sigmoid.default, when=lambda _, earlier: aten.tanh.default in earlier
    )
    model, x = mlp(), torch.randn(4, 8)
    with pytest.raises(VerificationError):
        lowered_and_verified(model, x, target=target)
    lowered = lowered_and_verified(model, x, target=target, repair=True)
    assert remedies(lowered) == [("sigmoid", "fence")] and not host_ops(lowered)
    assert len(lowered.report.partitions) == 2
    assert_matches(lowered.run(x), [model(x)])


def test_wrong_op_is_rewritten():
    target, x = miscompiling(aten.neg.default), torch.randn(4, 8)
    lowered = lowered_and_verified(lambda x: (-x.tanh()).sigmoid(), x, target=target, repair=True)
    assert remedies(lowered) == [("neg", "rewrite")] and not host_ops(lowered)
    assert "aten.mul.Tensor" in lowered.report.partitions[0].ops


def test_op_that_is_wrong_in_one_format_gets_a_wider_one():
    target = type(
        "Faulty", (XnnpackTarget,), {"rules": XnnpackTarget.rules + wrong_integer_layers()}
    )
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    lowered = lowered_and_verified(
        model, torch.randn(32, 8), target=target("xnnpack-int8"), repair=True
    )
    (repair,) = lowered.report.repairs
    assert (repair.remedy, repair.module) == ("format", "2") and not host_ops(lowered)


def wrong_integer_layers():
    rules, right = Rules(), XnnpackTarget.rules[aten.linear.default]

    @rules.add(aten.linear.default, fuses_clamp=True)
    def clamps_narrow_integer_layers(op, out):
        if op.scheme.activations and op.output.shape[-1] == 4:
            op.clamp = (0, math.inf)
        right.function(op, out)

    return rules


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("rows", max=9)},)])
def test_host_comes_last_and_each_wrong_op_is_named(shapes):
    model = nn.Sequential(*mlp(), nn.Sigmoid())
    options = {"target": miscompiling(aten.sigmoid.default), "dynamic_shapes": shapes}
    lowered = lowered_and_verified(model, torch.randn(6, 8), repair=True, **options)
    assert remedies(lowered) == [("sigmoid", "host")] * 2
    assert [repair.module for repair in lowered.report.repairs] == ["3", "5"]
    assert "miscompiled" in lowered.report.fallbacks[0].reason
    assert "repairs     2" in str(lowered.report)


def test_fault_that_only_calibration_data_shows():
    model = Lambda(lambda x, layer: layer(x.ceil()), layer=nn.Linear(8, 8))
    whole, mixed = torch.randint(9, (16, 8)).float(), torch.randn(16, 8) * 4
    target = miscompiling(aten.ceil.default, "xnnpack-int8")
    lowered = lowerdeck.lower(
        model, (whole,), target, calibration=[(mixed,), (whole,)], repair=True
    )
    assert [name for name, _ in remedies(lowered)] == ["ceil"]
    lowered.verify(mixed)


def test_fault_that_the_outputs_hide():
    model = Lambda(lambda x: (x.sigmoid() + 1).sign())
    options = {"target": miscompiling(aten.sigmoid.default), "keep_on_host": ["sign"]}
    lowered_and_verified(model, torch.randn(4, 8), **options)
    lowered = lowered_and_verified(model, torch.randn(4, 8), repair=True, **options)
    assert remedies(lowered) == [("sigmoid", "host")]


def test_state_and_a_second_method():
    class Sums(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            before = self.total * 2
            self.total.add_(x.sigmoid())
            return before

    models, x = {"plain": nn.Tanh(), "sums": Sums()}, (torch.randn(8),)
    target = miscompiling(aten.sigmoid.default)
    lowered = lowerdeck.lower(models, dict.fromkeys(models, x), target, repair=True)
    assert [repair.method for repair in lowered.report.repairs] == ["sums"]
    lowered.verify()


def test_wrong_pass_is_not_taken_for_a_miscompile():
    def drops_tanh(program):
        for node in program.graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.replace_all_uses_with(node.args[0])

    with pytest.raises(VerificationError, match="drops_tanh") as raised:
        lowerdeck.lower(mlp(), (torch.randn(4, 8),), passes=[drops_tanh], repair=True)
    assert not raised.value.report.repairs


def test_op_that_the_host_lacks_too_is_beyond_repair():
    target = miscompiling(aten.tanh.default)
    type(target).host_kernels = lambda *_: ()
    with pytest.raises(VerificationError, match=r"aten.tanh.* beyond repair"):
        lowerdeck.lower(mlp(), (torch.randn(4, 8),), target, repair=True)


WRONG_SIGMOID = miscompiling(aten.sigmoid.default)
FLOW = TargetFlow(name="faulty", target=lambda: WRONG_SIGMOID)


def small():
    return mlp(), (torch.randn(4, 8),)


def own_cases():
    return [Case("own/mlp", small)]


def test_commands_repair_unless_told_not_to(cli):
    words = f"{__name__}:small", f"--target={__name__}:WRONG_SIGMOID"
    status, out, _ = cli("lower", *words, "--json")
    assert status == 0 and json.loads(out)["repairs"][0]["remedy"] == "host"
    assert cli("lower", *words, "--no-repair")[0] == 1
    assert "repaired aten.sigmoid" in cli("explain", *words)[1]


def test_suite_counts_repairs_and_fails_a_built_in_case_that_needs_one():
    built_in = judge.run_case(f"{__name__}:FLOW", BUILT_IN, "op/sigmoid")
    own = judge.run_case(f"{__name__}:FLOW", (f"{__name__}:own_cases",), "own/mlp")
    assert built_in.outcome is Outcome.NEEDED_REPAIR and own.outcome.is_pass
    results = Results([built_in, own], [], {})
    assert not results.ok and results.to_dict()["repaired"] == {"faulty": 2}
    assert "it runs on the host" in render.markdown(results).partition("Repairs")[2]
    built_in.expected = Outcome.NEEDED_REPAIR
    assert results.ok
