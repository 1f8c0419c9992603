"""Writes a recurrent layer of dynamic or great length as a loop around one step."""

from collections.abc import Callable

from torch.fx import Node

from lowerdeck.errors import Refusal
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, shape_of
from lowerdeck.ir.opsets import RECURRENT
from lowerdeck.ir.shapes import settled
from lowerdeck.ir.tracer import Tracer
from lowerdeck.ir.treatments import suggest_precision
from lowerdeck.rewrites.recurrent import recurrent_as_loop
from lowerdeck.rewrites.table import Rewrite


def loop_recurrences(
    editor: Editor, longest_unrolled: int, precision: Callable[[Node], str | None]
) -> None:
    """`precision` gives the format for all of a layer's pieces, if it has one of its own."""
    for op in RECURRENT:
        for node in editor.graph.find_nodes(op="call_function", target=op):
            steps = settled(shape_of(arg(node))[int(arg(node, -1))])
            if isinstance(steps, int) and steps <= longest_unrolled:
                continue
            try:
                as_loop = Rewrite((op,), recurrent_as_loop).bound_to(op)
                result, _ = Tracer(editor, FORMS).expand(node, as_loop)
            except Refusal:
                continue  # Legalization tries again, and names the cause.
            suggest_precision(node, precision(node))
            editor.replace(node, result)
    editor.remove_dead_code()
