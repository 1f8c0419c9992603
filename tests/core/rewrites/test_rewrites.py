"""Every rewrite, shared or a backend's own, fires on an example and gives PyTorch's result."""

import contextlib
import copy
import importlib
import importlib.util

import pytest
import torch
from torch.utils import _pytree as pytree

from lowerdeck import registry
from lowerdeck.errors import Refusal
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nesting import nest_regions
from lowerdeck.ir.tracer import Tracer
from lowerdeck.passes import canonicalize
from lowerdeck.rewrites import REWRITES
from rewrite_examples import AFTER, EXAMPLES
from toolkit import assert_matches

# Rewrites only reorder float32 arithmetic, so they can be held to more than a delegate is.
NEEDED_DB = 90
CASES = {case.name.removeprefix("example/"): case for case in EXAMPLES}


def all_rewrites():
    found = {f"shared/{rewrite.name}": rewrite for rewrite in REWRITES}
    for backend in registry.backends():
        module = f"lowerdeck_{backend.name}.rewrites"
        if importlib.util.find_spec(module):
            own = set(importlib.import_module(module).REWRITES) - set(REWRITES)
            found |= {f"{backend.name}/{rewrite.name}": rewrite for rewrite in own}
    return dict(sorted(found.items()))


ALL = all_rewrites()


def example(name):
    owner, function = name.split("/")
    if name not in CASES:
        pytest.fail(
            f"the rewrite {function} has no example. Add a line to tests/rewrite_examples.py: "
            f'{owner}("{function}", MODEL, INPUT_SHAPE), where MODEL calls {ALL[name].ops[0]}'
        )
    return CASES[name].sample()


def rewritten(name, program, may_refuse=False):
    editor = Editor(canonicalize(program))
    tracer = Tracer(editor, FORMS)
    for rewrite in (ALL[each] for each in (AFTER.get(name), name) if each):
        nodes = [node for node in editor.graph.nodes if node.target in rewrite.ops]
        assert nodes or may_refuse, f"in canonical form, the example has no {rewrite.ops[0]}"
        for node in nodes:
            with contextlib.suppress(*[Refusal] * may_refuse):
                result, _ = tracer.expand(node, rewrite.bound_to(node.target))
                editor.replace(node, result)
    program = nest_regions(editor.finish())
    program.validate()
    return program.module()


@pytest.mark.parametrize("name", ALL)
def test_rewrite_fires_and_keeps_the_result(name):
    model, inputs, shapes = example(name)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    with torch.no_grad():
        expected = copy.deepcopy(model)(*pytree.tree_map(torch.clone, inputs))
        assert_matches(rewritten(name, program)(*inputs), expected, NEEDED_DB)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in ALL if n.startswith(("shared", "xnnpack", "coreml"))])
def test_rewrite_is_right_or_refuses_when_sizes_are_dynamic(name):
    model, inputs, _ = example(name)
    shapes = torch.export.ShapesCollection()
    for value in inputs:
        shapes[value] = [torch.export.Dim.AUTO] * value.ndim
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    with torch.no_grad():
        expected = copy.deepcopy(model)(*pytree.tree_map(torch.clone, inputs))
        actual = rewritten(name, program, may_refuse=True)(*inputs)
    assert_matches(actual, expected, NEEDED_DB)


def test_every_example_has_its_rewrite():
    owners = {"shared", *(backend.name for backend in registry.backends())}
    stale = {name for name in CASES if name.split("/")[0] in owners} - set(ALL)
    assert not stale, "remove these from tests/rewrite_examples.py, or rename them"
    assert len(CASES) == len(EXAMPLES), "two examples have one name"
