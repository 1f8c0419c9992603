"""Takes power spectra and large angles out of integers, where the data shows that they are lost."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import Revise, UnsupportedError
from lowerdeck.formats.placement import CONVERSIONS, is_op
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.marks import EXACT, is_marked
from lowerdeck.ir.nodes import is_float
from lowerdeck.ir.opsets import HEAVY, PERIODIC
from lowerdeck.ir.origin import key_of, origin_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.signals.power_spectra import COMPRESSES, ENERGY
from lowerdeck.pipeline.method import LoweredMethod, Methods
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util.compare import snr_db
from lowerdeck.util.stopwatch import Stopwatch

# Of the logarithms about their mean. Noise reaches it, and speech is far from it.
_ENOUGH_DB = 20.0
_POOR_SINE_DB, _WORTH_IT_DB = 20.0, 6.0


class _Finished(Exception):
    pass


def widen_fragile_values(methods: Methods, stopwatch: Stopwatch) -> None:
    for method in (each for each in methods.values() if not each.decisions.accuracy):
        nodes = method.pipeline.canonical.graph.nodes
        if any(is_marked(node, ENERGY) for node in nodes):
            with stopwatch.stage("quantize"):
                _widen_power_spectra(method)
        if any(node.target in PERIODIC and not is_marked(node, EXACT) for node in nodes):
            with stopwatch.stage("quantize"):
                _widen_angles(method)


def _widen_power_spectra(method: LoweredMethod) -> None:
    program, batches = method.pipeline.final.program, method.pipeline.calibration.samples
    nodes = [n for n in program.graph.nodes if is_marked(n, ENERGY) and n.target not in CONVERSIONS]
    ends = {origin_of(n): n for n in nodes if is_marked(n, COMPRESSES) and is_op(n) and is_float(n)}
    is_chosen = any(treatment_of(node).precision for node in ends.values())
    if is_chosen or not (ends and batches and any(map(in_integers, nodes))):
        return
    rounded, exact = (
        torch.cat([y for x in batches for y in _values(run, program, [*ends.values()], x).values()])
        for run in (Evaluator, UnroundedRun)
    )
    known = exact.isfinite()
    level = exact[known].mean()
    if not snr_db(rounded[known] - level, exact[known] - level) >= _ENOUGH_DB:
        method.revise(in_float=method.decisions.in_float | {origin_of(n).name for n in nodes})


def _widen_angles(method: LoweredMethod) -> None:
    """An angle's rounding grows with its range, and its sine's signal does not."""
    pipeline, exact = method.pipeline, method.decisions.exact
    if not any(map(in_integers, pipeline.final.graph.nodes)):
        return
    sines = [node for node in pipeline.canonical.graph.nodes if node.target in PERIODIC]
    before, chosen = _sine_ratios(pipeline, sines), set(exact)
    for node in (each for each in sines if before.get(key_of(each), math.inf) < _POOR_SINE_DB):
        chosen |= {origin_of(each).name for each in _since_last_layer(node)}
    if chosen != exact:
        revised = method.revised(exact=frozenset(chosen))
        # A host may lack their kernels. And an angle that a layer makes is rounded all the same.
        with contextlib.suppress(UnsupportedError):
            after = _sine_ratios(revised.pipeline, sines)
            if any(after.get(key, 0) > ratio + _WORTH_IT_DB for key, ratio in before.items()):
                raise Revise({method.name: revised})


def _sine_ratios(pipeline: Pipeline, sines: Sequence[Node]) -> dict[str, float]:
    """By the key of each of these values, its signal-to-noise ratio in the final graph."""
    program, keys = pipeline.final.program, set(map(key_of, sines))
    nodes = {key_of(n): n for n in program.graph.nodes if key_of(n) in keys and is_float(n)}
    rounded, exact = (
        [_values(run, program, list(nodes.values()), x) for x in pipeline.calibration.samples]
        for run in (Evaluator, UnroundedRun)
    )
    ratios: dict[str, float] = {}
    for key, node in nodes.items():  # A call may not take the branch that it is in.
        pairs = [
            (a[node], b[node]) for a, b in zip(rounded, exact, strict=True) if node in a.keys() & b
        ]
        ratios |= {key: snr_db(*map(torch.cat, zip(*pairs, strict=True)))} if pairs else {}
    return ratios


def _since_last_layer(node: Node) -> set[Node]:
    found, waiting = set[Node](), [node]
    while waiting:
        top = waiting.pop()
        if top not in found and top.op == "call_function" and top.target not in HEAVY:
            found.add(top)
            waiting += filter(is_float, top.all_input_nodes)
    return found


def _values(
    run: Any, program: ExportedProgram, nodes: list[Node], inputs: Sequence[Any]
) -> dict[Node, Tensor]:
    """These nodes' values, flattened. The rest of the model, which is most of it, is not run."""
    found: dict[Node, Tensor] = {}

    def visit(node: Node, value: Any) -> None:
        found.update({node: value.flatten()} if node in nodes else {})
        if len(found) == len(nodes):
            raise _Finished

    with contextlib.suppress(_Finished):
        run(program, visit)(inputs)
    return found
