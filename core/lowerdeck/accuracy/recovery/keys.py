"""Takes the mean out of attention's keys, which narrows the range of the keys and of the scores.

What all keys have in common adds the same to each score of a row, and a softmax ignores that.
"""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from lowerdeck.accuracy.recovery.axes import kept_axes
from lowerdeck.accuracy.recovery.layers import Shared, owns_weights
from lowerdeck.accuracy.runs import Call, values_of
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.nodes import arg, aten, rank_of, shape_of, sole_user
from lowerdeck.ir.shapes import same_shape


def centering(
    editor: Editor, calls: Sequence[Call], shared: Shared
) -> Callable[[Editor], None] | None:
    """The pass that centres the keys in a copy of this canonical graph, if it has any."""
    softmaxes = editor.graph.find_nodes(op="call_function", target=aten.softmax.int)
    found = (_keys_of(editor, arg(node), arg(node, 1), False) for node in softmaxes)
    layers = [layer for layer in found if layer and owns_weights(editor, layer, shared)]
    if not layers:
        return None
    means = dict.fromkeys(layers, torch.zeros(()))
    for call in calls:
        for layer, keys in zip(layers, values_of(Evaluator, editor, call, layers), strict=True):
            mean = keys.reshape(-1, keys.shape[-1]).mean(0).nan_to_num(0, 0, 0)
            means[layer] = means[layer] + mean / len(calls)
    by_position = {at: means[node] for at, node in enumerate(editor.graph.nodes) if node in means}

    def center_keys(editor: Editor) -> None:
        nodes = list(editor.graph.nodes)
        for at, mean in by_position.items():
            bias = editor.constants.get(arg(nodes[at], 2), 0)
            nodes[at].update_arg(2, editor.constant(bias - mean))

    return center_keys


def _keys_of(editor: Editor, node: Node, axis: int, is_factor: bool) -> Node | None:
    """The layer whose rows lie along `axis`. `is_factor` says that the product is behind us."""
    if not sole_user(node) or node.op != "call_function":
        return None
    is_last, sources = axis == rank_of(node) - 1, node.all_input_nodes
    if node.target is aten.linear.default:
        return node if is_factor and not is_last else None
    if node.target is aten.matmul.default:
        is_product = is_last and not is_factor and len(sources) == 2 and rank_of(sources[1]) > 1
        return _keys_of(editor, sources[1], rank_of(sources[1]) - 1, True) if is_product else None
    is_scaled = (
        node.target in (aten.mul.Tensor, aten.div.Tensor) and arg(node, 1) in editor.constants
    )
    if node.target is aten.add.Tensor or (
        is_scaled and editor.constants[arg(node, 1)].numel() == 1
    ):
        whole = (x for x in sources if same_shape(shape_of(x), shape_of(node)))
        return next(filter(None, (_keys_of(editor, x, axis, is_factor) for x in whole)), None)
    before = next((at for at, after in kept_axes(node).items() if after == axis), None)
    return None if before is None else _keys_of(editor, arg(node), before, is_factor)
