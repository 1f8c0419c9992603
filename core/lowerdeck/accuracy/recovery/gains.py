"""Folds a norm's gain and shift forward, into the layers that read it.

A gain with a few large entries makes outliers, which leave the other channels few steps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.recovery.axes import kept_axes
from lowerdeck.accuracy.recovery.layers import Shared, owns_weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, rank_of, shape_of
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.shapes import same_shape, type_of

ROW_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


def fold_gains(editor: Editor, shared: Shared) -> bool:
    """Says whether it has folded any."""
    for norm in [node for node in editor.graph.nodes if node.target in ROW_NORMS]:
        if any(_readers(editor, norm, user, shared) for user in norm.users):
            spell_out_gain(editor, norm)
    folded = False
    for node in reversed(editor.graph.nodes):
        if not (found := _per_channel(editor, node)):
            continue
        source, vector = found
        for user in list(node.users):
            if layers := _readers(editor, node, user, shared):
                user.replace_input_with(node, source)
                for layer in layers:
                    _fold(editor, layer, vector, is_gain=node.target is aten.mul.Tensor)
                folded = True
        if not node.users:
            editor.graph.erase_node(node)
    return folded


def gain_of(norm: Node) -> list[Any]:
    """Its gain, and its shift if it is a layer norm. Either may be None."""
    return list(norm.args[2 : 4 if norm.target is aten.layer_norm.default else 3])


def spell_out_gain(editor: Editor, norm: Node) -> None:
    """Leaves a plain norm, with a product and a sum after it."""
    readers, last, key = list(norm.users), norm, key_of(norm)
    steps = zip((aten.mul.Tensor, aten.add.Tensor), gain_of(norm), strict=False)
    for position, (op, vector) in enumerate(steps, 2):
        if vector is not None:
            with editor.graph.inserting_before(last.next):
                last = editor.call(op, (last, vector), {}, norm, type_of(norm.meta["val"]))
            norm.update_arg(position, None)
    norm.meta["key"], last.meta["key"] = f"{key}/plain", key
    for reader in readers:
        reader.replace_input_with(norm, last)


def _per_channel(editor: Editor, node: Node) -> tuple[Node, Tensor] | None:
    """The operands of a product or a sum with a constant along the last axis."""
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs or not is_float(node):
        return None
    for source, other in (node.args, node.args[::-1]):
        vector = editor.constants.get(other)  # type: ignore[arg-type]
        if vector is None or not isinstance(source, Node) or not vector.isfinite().all():
            continue
        is_vector = vector.ndim and 1 < vector.numel() == vector.shape[-1]
        if is_vector and is_float(source) and same_shape(shape_of(source), shape_of(node)):
            return source, vector.flatten()
    return None


def _readers(editor: Editor, value: Node, user: Node, shared: Shared) -> list[Node]:
    """The linear layers that `user` is or leads to, if nothing else reads the value that way."""
    if not user.args or arg(user) is not value:
        return []
    if user.target is aten.linear.default:
        return [user] * owns_weights(editor, user, shared)
    if kept_axes(user).get(rank_of(value) - 1, -2) + 1 != len(
        getattr(user.meta.get("val"), "shape", ())
    ):
        return []
    found = [_readers(editor, user, further, shared) for further in user.users]
    return [layer for layers in found for layer in layers] if all(found) else []


def _fold(editor: Editor, layer: Node, vector: Tensor, is_gain: bool) -> None:
    weight = editor.constants[arg(layer, 1)]
    if is_gain:
        layer.update_arg(1, editor.constant(weight * vector))
    else:
        bias = editor.constants.get(arg(layer, 2), torch.zeros(len(weight)))
        layer.update_arg(2, editor.constant(bias + weight @ vector))
