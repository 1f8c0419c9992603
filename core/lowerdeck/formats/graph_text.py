"""A graph in a short text form: a line for each node, with its shape, its format and its place."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.encodings import encoding_of
from lowerdeck.ir.nodes import leaves, op_name
from lowerdeck.ir.program import results, user_inputs


def graph_text(program: ExportedProgram) -> str:
    """Values are numbered in order, and a constant is shown by its type where it is read."""
    names = {node: node.name for node in user_inputs(program)}
    lines = [f"{name}: {_types(node)}" for node, name in names.items()]

    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, Node):
            return names.get(value) or f"<{_types(value) if value.op == 'placeholder' else value}>"
        return f"{value:.6g}" if isinstance(value, float) else str(value).removeprefix("torch.")

    for number, node in enumerate(
        each for each in program.graph.nodes if each.op == "call_function"
    ):
        names[node] = f"%{number}"
        given = [*map(shown, node.args), *(f"{k}={shown(x)}" for k, x in node.kwargs.items())]
        op = op_name(node.target).removeprefix("aten.").removesuffix(".default")
        lines.append(f"{names[node]}: {_types(node)} = {op}({', '.join(given)}){_place(node)}")
    return "\n".join([*lines, f"return {', '.join(map(shown, results(program.graph)))}", ""])


def _types(node: Node) -> str:
    grid, found = encoding_of(node), []
    for value in leaves(node.meta.get("val")):
        if not isinstance(value, torch.Tensor):
            found.append(type(value).__name__)
            continue
        dtype = str((grid or value).dtype).removeprefix("torch.")
        found.append(f"{dtype}[{', '.join(map(str, value.shape))}]")
    return ", ".join(found) + (f" * {grid.scale:.4g} from {grid.zero_point}" if grid else "")


def _place(node: Node) -> str:
    if placement.on_target(node):
        scheme = placement.scheme_of(node)
        where = "fallback" if scheme.on_fallback else "target"
        return f"  @ {where} {scheme.name}" + ", fused" * placement.is_fused(node)
    return f"  @ host: {placement.placement_of(node).reason}" if placement.on_host(node) else ""
