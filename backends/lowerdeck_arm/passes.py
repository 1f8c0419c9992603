"""Arm's passes over the whole graph."""

from torch.export.graph_signature import OutputKind

from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.program import results
from lowerdeck.passes.lone_movement import release_lone_movement


def optimize(editor: Editor) -> None:
    """Values are integers on the target, so moving one there and back would round it."""
    _release_writes_in_place(editor)
    release_lone_movement(editor)


def _release_writes_in_place(editor: Editor) -> None:
    """The host writes a few rows of a cache, where a delegate would take and return all of it."""
    program = editor.program
    for node, spec in zip(results(editor.graph), program.graph_signature.output_specs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT and node.target is aten.index_put.default:
            placement.put_on_host(node, "it writes to state, which the host does in place")
