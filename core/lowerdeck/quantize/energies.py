"""Decides from the calibration data whether a spectrum's energies can stay in integers."""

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
from lowerdeck.passes.energies import COMPRESSES, ENERGY
from lowerdeck.quantize.islands import in_integers
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.util.compare import snr_db

# Of the logarithms about their mean. Noise reaches it, and speech is far from it.
_ENOUGH_DB = 20.0


class _Finished(Exception):
    pass


def widen_energies(program: ExportedProgram, batches: Sequence[Sequence[Any]]) -> bool:
    """Returns whether it has asked for float, in which case the ops have to be placed again."""
    marked = [
        n for n in program.graph.nodes if is_marked(n, ENERGY) and n.target not in CONVERSIONS
    ]
    ends = {
        origin_of(n): n for n in marked if is_marked(n, COMPRESSES) and is_op(n) and is_float(n)
    }
    if not (ends and batches and any(map(in_integers, marked))) or any(o.precision for o in ends):
        return False
    rounded, exact = (
        torch.cat([_values(run, program, list(ends.values()), inputs) for inputs in batches])
        for run in (Evaluator, UnroundedRun)
    )
    known = exact.isfinite()
    level = exact[known].mean()
    if snr_db(rounded[known] - level, exact[known] - level) >= _ENOUGH_DB:
        return False
    for node in marked:
        origin_of(node).precision = "float"
    return True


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
