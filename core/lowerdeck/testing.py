"""Helpers for the tests of a backend, a rule, a rewrite or a pass. Lowerdeck's own use them too."""

import difflib
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.api import lower
from lowerdeck.formats.graph_text import graph_text
from lowerdeck.lowered import Lowered
from lowerdeck.passes.managing.manager import PassRunner
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util import compare

__all__ = [
    *("assert_graph", "assert_matches", "assert_placed", "export", "graph_text", "host_ops"),
    *("lowered_and_verified", "run_checked"),
]


def export(model: Any, *inputs: Any, **parts: Any) -> ExportedProgram:
    """Exports a module, or a function of the inputs and of these modules and tensors."""
    model = model if isinstance(model, torch.nn.Module) else Lambda(model, **parts)
    return torch.export.export(model.eval(), inputs)


def lowered_and_verified(
    model: Any, *inputs: Any, target: Any = "xnnpack-fp32", **options: Any
) -> Lowered:
    """Lowers a module or a function, calibrated on its inputs.

    Nothing is repaired or mended unless the options ask for it, since that would hide a bug.
    """
    model = model if isinstance(model, torch.nn.Module) else Lambda(model)
    defaults: dict[str, Any] = {"calibration": [inputs], "repair": False, "min_snr_db": -torch.inf}
    lowered = lower(model.eval(), inputs, target, **(defaults | options))
    lowered.verify()
    return lowered


def host_ops(lowered: Lowered) -> list[str]:
    """The model's ops that run on the host, by short names such as "cumsum"."""
    return [fallback.op.split(".")[-2] for fallback in lowered.report.fallbacks]


def assert_placed(
    lowered: Lowered, on_host: Sequence[str] = (), partitions: int | None = None
) -> None:
    """Asserts that just these ops are on the host, and that there are so many delegate calls."""
    if sorted(host_ops(lowered)) != sorted(on_host):
        reasons = "".join(f"\n  {x.op}: {x.reason} ({x.source})" for x in lowered.report.fallbacks)
        raise AssertionError(
            f"the host should have {list(on_host)}, and has:{reasons or ' nothing'}"
        )
    if partitions not in (None, count := len(lowered.report.partitions)):
        raise AssertionError(f"there should be {partitions} partitions, and there are {count}")


def assert_matches(actual: Any, expected: Any, db: float = compare.FP32_DB) -> None:
    """Asserts that two nests of tensors agree to this signal-to-noise ratio."""
    for mine, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if problem := compare.judge_float(mine, theirs, db).problem:
            raise AssertionError(f"the result {problem}")


def run_checked(each: Callable[..., Any], program: ExportedProgram) -> ExportedProgram:
    """Runs a pass in place, and asserts that the program is valid and computes what it did."""
    inputs = program.example_inputs[0]
    expected = program.module()(*pytree.tree_map(torch.clone, inputs))
    PassRunner([each]).run(program)
    program.validate()
    assert_matches(program.module()(*inputs), expected)
    run = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    run.run(*program._graph_module_flat_inputs(inputs, {}))
    for node, value in run.env.items():
        if isinstance(value, torch.Tensor) and node.meta["val"].shape != value.shape:
            raise AssertionError(
                f"{node} gives {value.shape}, and is noted as {node.meta['val'].shape}"
            )
    return program


def assert_graph(program: ExportedProgram, expected: str) -> None:
    """Asserts that `graph_text` gives this text, apart from its indentation."""
    wanted, found = textwrap.dedent(expected).strip().splitlines(), graph_text(program).splitlines()
    if wanted != found:
        raise AssertionError("the graph differs:\n" + "\n".join(difflib.ndiff(wanted, found)))
