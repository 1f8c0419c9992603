"""Moves a power spectrum to float, if the calibration data shows that integers lose it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats.placement import CONVERSIONS, is_op
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import is_float
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.signals.power_spectra import COMPRESSES, ENERGY
from lowerdeck.pipeline.method import LoweredMethod, Methods
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util.compare import snr_db
from lowerdeck.util.stopwatch import Stopwatch

# Of the logarithms about their mean. Noise reaches it, and speech is far from it.
_ENOUGH_DB = 20.0


class _Finished(Exception):
    pass


def widen_power_spectra(methods: Methods, stopwatch: Stopwatch) -> None:
    for method in methods.values():
        program = method.pipeline.canonical
        if any(is_marked(node, ENERGY) for node in program.graph.nodes):
            with stopwatch.stage("quantize"):
                _widen_if_too_narrow(method)


def _widen_if_too_narrow(method: LoweredMethod) -> None:
    program, batches = method.pipeline.final.program, method.pipeline.calibration.samples
    nodes = [n for n in program.graph.nodes if is_marked(n, ENERGY) and n.target not in CONVERSIONS]
    ends = {origin_of(n): n for n in nodes if is_marked(n, COMPRESSES) and is_op(n) and is_float(n)}
    is_chosen = any(treatment_of(node).precision for node in ends.values())
    if is_chosen or not (ends and batches and any(map(in_integers, nodes))):
        return
    rounded, exact = (
        torch.cat([_values(run, program, list(ends.values()), inputs) for inputs in batches])
        for run in (Evaluator, UnroundedRun)
    )
    known = exact.isfinite()
    level = exact[known].mean()
    if not snr_db(rounded[known] - level, exact[known] - level) >= _ENOUGH_DB:
        method.revise(in_float=method.decisions.in_float | {origin_of(n).name for n in nodes})


def _values(run: Any, program: ExportedProgram, nodes: list[Node], inputs: Sequence[Any]) -> Tensor:
    """The rest of the model, which is most of it, is not run."""
    found: list[Tensor] = []

    def visit(node: Node, value: Any) -> None:
        found.extend([value.flatten()] if node in nodes else [])
        if len(found) == len(nodes):
            raise _Finished

    with contextlib.suppress(_Finished):
        run(program, visit)(inputs)
    return torch.cat(found)
