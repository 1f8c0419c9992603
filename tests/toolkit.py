"""Helpers that several test files share."""

from pathlib import Path

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import registry
from lowerdeck.rules import Rules
from lowerdeck.suite import Outcome, judge, support_tables
from lowerdeck.suite.cases import built_in
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.testing import assert_matches, export, host_ops, lowered_and_verified, run_checked
from lowerdeck_xnnpack import XnnpackTarget

__all__ = ["assert_matches", "export", "host_ops", "lowered_and_verified", "run_checked"]

aten = torch.ops.aten
ROOT = Path(__file__).parents[1]
CASES = {case.name: case for case in built_in()}
CONV3D = [name for name in CASES if name.startswith("conv3d/")]
REPORTED = [name for name in CASES if name.startswith("reported/")]


def needs_target(name):
    (backend,) = (each for each in registry.backends() if name in each.targets)
    missing = [each.install for each in backend.missing_for(name)]
    return pytest.mark.skipif(bool(missing), reason="; ".join(missing))


def needs_runner(name):
    needs = registry.runner_entry(name).requirements
    missing = [each.install for each in needs if not each.is_present()]
    return pytest.mark.skipif(bool(missing), reason="; ".join(missing))


def target_or_skip(name):
    """For a test outside its backend's folder, which a job without that backend also runs."""
    (backend,) = (each for each in registry.backends() if name in each.targets)
    if backend.missing_for(name):
        pytest.skip(f"the {backend.name} backend has a job of its own")
    return name


def lacking(name, op):
    """The target, less one op and every way round it."""
    plain = registry.make_target(target_or_skip(name))

    def check(self, checked):
        lowerdeck.errors.require(checked.origin.op != str(op), "this NPU lacks it")
        type(plain).check(self, checked)

    return type("Lacking", (type(plain),), {"check": check})(name)


def miscompiling(wrong, name="xnnpack-fp32", when=lambda op, earlier: True):
    """A target that emits abs for the op `wrong`, if `when` says so of it and the ops before it."""
    rules = Rules()
    # Without exp, a sigmoid has no other way to run on the target.
    for each in set(XnnpackTarget.rules) - {wrong is aten.sigmoid.default and aten.exp.default}:
        right = XnnpackTarget.rules[each]

        def rule(op, out, right=right):
            earlier = vars(out).setdefault("earlier", [])
            if op.target is wrong and when(op, earlier):
                op.target, right = aten.abs.default, XnnpackTarget.rules[aten.abs.default]
                right.function(op, out)
                op.target = wrong
            else:
                right.function(op, out)
            earlier.append(op.target)

        rules.add(each, **{k: v for k, v in vars(right).items() if k != "function"})(rule)
    return type("Faulty", (XnnpackTarget,), {"rules": rules})(name)


def assert_passes(flow, case, wholly=False):
    """Runs a built-in case, or "fuzz/SEED", as the suite does."""
    group, _, seed = case.partition("/")
    source = f"fuzz:cases:{seed},1" if group == "fuzz" else None
    source = f"lowerdeck.suite.cases.{source}" if source else "lowerdeck.suite.cases:built_in"
    result = judge.run_case(flow, (source,), case)
    assert result.outcome.is_pass, result.description
    assert not wholly or result.outcome is Outcome.PASSED, result.host_ops


def assert_support_table_is_current(backend):
    (found,) = (each for each in registry.backends() if each.name == backend)
    written = (ROOT / "docs" / "support" / f"{backend}.md").read_text("utf-8")
    assert written == support_tables.table(found), "run scripts/support-tables"


class Branches(nn.Module):
    """Returns what each of several modules or functions makes of the same inputs."""

    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(
            b if isinstance(b, nn.Module) else Lambda(b) for b in branches
        )

    def forward(self, *inputs):
        return [branch(*inputs) for branch in self.branches]


def mlp():
    layers = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 2)
    return nn.Sequential(*layers).eval()


def lowered_case(name, target="xnnpack-fp32", **options):
    model, inputs, _ = CASES[name].sample()
    return lowerdeck.lower(model, inputs, target, calibration=[inputs], **options), model, inputs


def ops(program):
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    return [node.target.__name__.split(".")[0] for node in calls]


def final_graph(lowered):
    return lowered._methods["forward"].plan.editor
