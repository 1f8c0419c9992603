"""Cadence's passes over the whole graph."""

from lowerdeck.ir.editor import Editor
from lowerdeck.passes.layout.lone_movement import release_lone_movement


def optimize(editor: Editor) -> None:
    """Values are integers on the target, so moving one there and back would round it."""
    release_lone_movement(editor)
