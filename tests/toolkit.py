"""Helpers that several test files share."""

import shutil

import pytest
import torch
from torch.utils import _pytree as pytree

import lowerdeck
from lowerdeck import compare
from lowerdeck.suite.cases import built_in
from lowerdeck.suite.cases.tools import Lambda

CASES = {case.name: case for case in built_in()}
needs_cxx = pytest.mark.skipif(
    not (shutil.which("c++") and shutil.which("make")), reason="apt-get install g++ make"
)


def export(model, *inputs, **parts):
    model = model if isinstance(model, torch.nn.Module) else Lambda(model, **parts)
    return torch.export.export(model.eval(), inputs)


def ops(program):
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    return [node.target.__name__.split(".")[0] for node in calls]


def assert_matches(actual, expected, db=compare.FP32_DB):
    for mine, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert compare.judge_float(mine, theirs, db).problem is None


def run_checked(each, program):
    """Run a pass, and require a valid program that computes what it did."""
    inputs = program.example_inputs[0]
    expected = program.module()(*pytree.tree_map(torch.clone, inputs))
    each(program)
    program.validate()
    assert_matches(program.module()(*inputs), expected)
    shapes = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    shapes.run(*program._graph_module_flat_inputs(inputs, {}))
    for node, value in shapes.env.items():
        if isinstance(value, torch.Tensor):
            assert node.meta["val"].shape == value.shape, node
    return program


def lowered_and_verified(model, *inputs, target="xnnpack-fp32", **options):
    model = model if isinstance(model, torch.nn.Module) else Lambda(model)
    options.setdefault("calibration", [inputs])
    lowered = lowerdeck.lower(model.eval(), inputs, target, **options)
    lowered.verify()
    return lowered


def host_ops(lowered):
    return [fallback.op.split(".")[-2] for fallback in lowered.report.fallbacks]


def final_graph(lowered):
    return lowered._methods["forward"].plan.editor
