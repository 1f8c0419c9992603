"""Removes permutes by running whole regions of layout-blind ops in another dimension order."""

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.canonical.cleanup import merge_duplicates
from lowerdeck.passes.canonical.forms import apply_forms
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.layout.chains import shorten_chains
from lowerdeck.passes.layout.linked_regions import reorder_linked_regions
from lowerdeck.passes.layout.regions import RENUMBER, Movable, Region, is_layout_blind, regions
from lowerdeck.passes.managing.dialects import keeps_dialect

__all__ = ["cancel_across_reshapes", "cancel_permutes", "is_layout_blind", "remove_permutes"]

_MAX_ROUNDS = 8
_READ = {
    *RENUMBER,
    *(aten.permute.default, aten.transpose.int, aten.t.default),
    *(aten.movedim.int, aten.movedim.intlist, aten.repeat_interleave.self_int),
    *(aten.expand_as.default, aten.reshape_as.default),
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.view_as.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.contiguous.default, aten.clone.default),
    *(aten.pad.default, aten.dropout.default, aten.prelu.default, aten.relu6.default),
}


@keeps_dialect
def remove_permutes(program: ExportedProgram) -> ExportedProgram:
    """Cancel permutes around elementwise ops and reshapes, wherever that moves fewer bytes."""
    remove_mutation(program)
    editor = Editor(program)
    strided = (aten.as_strided.default, aten.as_strided_copy.default)
    if not any(node.target in strided for node in editor.graph.nodes):
        apply_forms(editor, only=_READ)
        cancel_across_reshapes(editor)
    return editor.finish()


def cancel_across_reshapes(editor: Editor) -> None:
    """`cancel_permutes`, and then those that only cancel once several regions are reordered."""
    cancel_permutes(editor)
    for _ in range(_MAX_ROUNDS):
        if not reorder_linked_regions(editor, _is_free):
            break
        shorten_chains(editor, _is_free)
        merge_duplicates(editor)
        cancel_permutes(editor)


def _is_free(node: Node) -> bool:
    return not treatment_of(node).keep_on_host


def cancel_permutes(editor: Editor, movable: Movable | None = None) -> None:
    """`movable` says which nodes may be changed; by default, all not kept on the host."""
    movable = movable or _is_free
    for round_ in range(_MAX_ROUNDS):
        changed = False
        for region in list(regions(editor, movable)):
            changed |= Region(editor, region, movable).improve()
        if changed:
            merge_duplicates(editor)
        if round_ and not changed:
            break
        if not shorten_chains(editor, movable) and not changed:
            break
