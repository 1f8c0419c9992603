"""Keeps in a .pte the conditions on its inputs' shapes, of which the runtime checks only bounds."""

import ast
import math
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.nodes import is_tensor
from lowerdeck.ir.program import user_inputs
from lowerdeck.pte import Pte, notes

_FUNCTIONS = {"min": min, "max": max, "abs": abs, "math": math}
_ATTRIBUTES = ("shape", "floor", "ceil", "trunc")
_ARITHMETIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.Subscript, ast.Call, ast.IfExp, ast.Compare),
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.cmpop, ast.boolop, ast.unaryop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)


def note(guards: Guards, source: ExportedProgram) -> dict[str, Any] | None:
    """What to keep for a method, or None if any shapes within its bounds will do."""
    # Export gives any size a lower bound of 2, and the program takes 1 too.
    ranges = [each for each in guards.ranges if not re.match("[012] ", each)]
    conditions = [each for each in (*ranges, *guards.conditions) if ".shape[" in each]
    names = [node.name for node in user_inputs(source) if is_tensor(node)]
    return {"inputs": names, "conditions": conditions} if conditions else None


def require(pte: Pte, method: str, inputs: Sequence[Any]) -> None:
    """Refuse shapes for which the program is not the model."""
    if not (noted := notes.read(pte.file, notes.GUARDS, {}).get(method)):
        return
    shapes = (SimpleNamespace(shape=tuple(x.shape)) for x in inputs if isinstance(x, Tensor))
    names = _FUNCTIONS | dict(zip(noted["inputs"], shapes, strict=True))
    for condition in noted["conditions"]:
        tree = ast.parse(condition, mode="eval")
        # A program is data, so nothing but arithmetic on its shapes is evaluated.
        is_checkable = all(_is_arithmetic(node, names) for node in ast.walk(tree))
        if is_checkable and not eval(compile(tree, "<guard>", "eval"), {"__builtins__": {}}, names):
            raise InputError(f"the model was exported only for inputs where {condition}")


def _is_arithmetic(node: ast.AST, names: dict[str, Any]) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _ATTRIBUTES
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return node.id in names if isinstance(node, ast.Name) else isinstance(node, _ARITHMETIC)
