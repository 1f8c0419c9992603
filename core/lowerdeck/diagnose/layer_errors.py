"""Measures how error builds up along a model, on the target's own executor."""

import dataclasses
import math
import warnings
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from lowerdeck.accuracy.layer_loss import layer_losses, unmasked_snr_db
from lowerdeck.api import lower
from lowerdeck.errors import LowerdeckError
from lowerdeck.formats import placement
from lowerdeck.frontend.preparation import working_copy
from lowerdeck.ir import ops
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import is_float
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.program import copy_program, results
from lowerdeck.options import Options
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util import progress

_MOST_PROBES = 256
Decibels = dict[str, float]


def layer_errors(options: Options, method: LoweredMethod) -> tuple[dict[str, Decibels], str]:
    """By the model's op, the "total" up to and including it, and its "own" rounding.

    The sentence says which ops the total was measured at.
    """
    if method.example is None:
        return {"total": {}, "own": {}}, "Not measured: the model has no example inputs."
    losses = layer_losses(method.plan.editor.program, method.example)
    own, source = {origin.name: ratio for origin, ratio in losses}, working_copy(method.source)
    ends = _ends(source, method)
    # Counted from the end, so that the last one is among them.
    names = ends[:: -max(1, math.ceil(len(ends) / _MOST_PROBES))][::-1]
    if not names:
        return {"total": {}, "own": own}, "Only the outputs were measured."
    if method.decisions.recovery:
        # With more outputs, recovery would come to another program.
        total = _in_reference(method.plan.editor.program, names, method.example)
        return {"total": total, "own": own}, "Measured on the quantized reference, in PyTorch."
    chosen = {**method.decisions.formats, **(options.precision or {}), **method.decisions.precision}
    # Another search would see other outputs, so this one's choice is repeated instead.
    unasked: Any = dict.fromkeys(
        ("min_snr_db", "metric", "min_metric", "test_data", "recover", "dump_dir")
    )
    options = dataclasses.replace(options, precision=chosen, **unasked)
    try:
        total = _accumulated(options, source, names, method.example)
    except LowerdeckError as error:
        # More outputs can break a memory budget, or the demand for integer outputs.
        return {"total": {}, "own": own}, f"Only the outputs were measured. With more, {error}"
    which = "all" if names == ends else f"{len(names)}, evenly spaced, of the"
    return {"total": total, "own": own}, f"Measured at {which} {len(ends)} results that it stores."


def _ends(source: ExportedProgram, method: LoweredMethod) -> list[str]:
    """The model's values that can become outputs with no fusion lost."""
    ends = {
        key_of([m for m in placement.with_fused(node) if m.target is not ops.FAKE_QUANTIZE][-1])
        for node in method.plan.editor.graph.nodes
        if placement.is_op(node) and node.target not in (*MOVEMENT, *placement.CONVERSIONS)
    }
    return [node.name for node in source.graph.nodes if is_float(node) and node.name in ends]


def _in_reference(final: ExportedProgram, names: list[str], inputs: list[Any]) -> Decibels:
    exact, ratios = dict[Node, Any](), {}

    def keep(node: Node, value: Any) -> None:
        if key_of(node) in names and is_float(node):
            exact[node] = value

    def judge(node: Node, value: Any) -> None:
        if node in exact:
            ratios[key_of(node)] = unmasked_snr_db(value, exact.pop(node))

    UnroundedRun(final, keep)(inputs)
    Evaluator(final, judge)(inputs)
    return ratios


def _accumulated(
    options: Options, source: ExportedProgram, names: list[str], inputs: list[Any]
) -> Decibels:
    """Lowers the model again, with these values as more outputs."""
    probed = _with_outputs(source, names)
    expected = Evaluator(probed)(inputs)[-len(names) :]
    with progress.hidden(), warnings.catch_warnings(action="ignore"):
        actual = lower(probed, **options.as_arguments(verify=False)).run(*inputs)[-len(names) :]
    return dict(zip(names, map(unmasked_snr_db, actual, expected), strict=True))


def _with_outputs(source: ExportedProgram, names: list[str]) -> ExportedProgram:
    program = copy_program(source)
    graph, by_name = program.graph, {node.name: node for node in program.graph.nodes}
    graph.output_node().args = ((*results(graph), *(by_name[name] for name in names)),)
    specs = program.graph_signature.output_specs
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(name), None) for name in names]
    count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
    entry = program.module_call_graph[0]
    flat = pytree.tree_structure((0,) * count)
    signature = dataclasses.replace(entry.signature, out_spec=flat)
    program._module_call_graph = [dataclasses.replace(entry, signature=signature)]
    return program
