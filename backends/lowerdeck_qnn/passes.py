"""QNN's passes over the whole graph."""

from lowerdeck.ir.editor import Editor
from lowerdeck.passes.ranks import lower_ranks


def prepare(editor: Editor) -> None:
    lower_ranks(editor)
