"""Computes ahead of time whatever depends on constants alone."""

import operator

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import is_random, leaves, map_nested
from lowerdeck.ir.shapes import example_numel
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.managing.dialects import keeps_dialect

# A fold may always make this many elements. Past that it must not grow the file much.
_FREE_ELEMENTS = 1 << 20
_GROWTH = 2
# Folding a dequantize would trade small integer weights for large float ones.
_QUANTIZED = ("quantized_decomposed", "torchao", "lowerdeck")


@keeps_dialect
def fold_constants(program: ExportedProgram) -> ExportedProgram:
    """Replace each op that reads only constants with its result."""
    remove_mutation(program)
    editor = Editor(program)
    for node in list(editor.graph.nodes):
        if not node._erased:
            fold_node(editor, node)
    return editor.finish()


def reads_only_constants(editor: Editor, node: Node) -> bool:
    return all(source in editor.constants for source in node.all_input_nodes)


def fold_node(editor: Editor, node: Node) -> bool:
    op = node.target
    if not (isinstance(op, OpOverload) and node.users and reads_only_constants(editor, node)):
        return False
    if op.namespace in _QUANTIZED or _is_dice_roll(node):
        return False
    read = sum(editor.constants[source].numel() for source in node.all_input_nodes)
    values = [v for v in leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]
    if sum(example_numel(v.shape) for v in values) > max(_FREE_ELEMENTS, _GROWTH * read):
        return False
    args, kwargs = map_nested(
        lambda value: editor.constants[value] if isinstance(value, Node) else value,
        (node.args, node.kwargs),
    )
    result = op(*args, **kwargs)
    if isinstance(result, list | tuple) and any(
        u.target is not operator.getitem for u in node.users
    ):
        return False
    editor.replace(node, map_nested(editor.operand, result))
    return True


def _is_dice_roll(node: Node) -> bool:
    switched_off = "dropout" in str(node.target) and node.args[2:] == (False,)
    return is_random(node.target) and not switched_off
