"""Splits a linear layer whose outputs are only ever read in parts, as attention reads Q, K and V.

Each part then needs no slice and no permute, and gets a quantization range of its own.
"""

import torch
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, shape_of, sole_user
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.shapes import TensorType, is_static
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.canonical.cleanup import placing_constraints

_REARRANGING = (aten.reshape.default, aten.permute.default)
_MOST_ELEMENTS = 2**24


def split_sliced_layers(editor: Editor) -> None:
    for layer in editor.graph.find_nodes(op="call_function", target=aten.linear.default):
        weight, bias = (editor.constants.get(arg(layer, index)) for index in (1, 2))
        if weight is None or (bias is None and arg(layer, 2) is not None):
            continue
        for part, channels in _parts(layer).items():
            args = (arg(layer), weight[channels], None if bias is None else bias[channels])
            result = TensorType((*shape_of(layer)[:-1], len(args[1])), dtype_of(layer))
            with editor.graph.inserting_before(part):
                own = editor.call(aten.linear.default, args, {}, layer, result)
                own.meta["key"] = key_of(part)
                editor.replace(part, editor.reshape(own, shape_of(part), part))
    editor.remove_dead_code()


def _parts(layer: Node) -> dict[Node, slice]:
    """The slices, each with its output channels, if they take all rows in their own order."""
    chain, shape = [layer], shape_of(layer)
    while (user := sole_user(chain[-1])) and user.target in _REARRANGING:
        chain.append(user)
    slices = list(chain[-1].users)
    if not (slices and all(user.target is aten.slice.Tensor for user in slices)):
        return {}
    if any(len(node.all_input_nodes) > 1 for node in chain[1:] + slices):
        return {}  # A size is dynamic.
    # Scales that the model came with are for the whole layer.
    if treatment_of(layer).weight_scale is not None or any(
        map(any, map(placing_constraints, chain + slices))
    ):
        return {}
    if not is_static(shape) or not 0 < torch.Size(shape).numel() <= _MOST_ELEMENTS:
        return {}
    positions = moved = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).reshape(shape)
    for node in chain[1:]:
        moved = node.target(moved, *node.args[1:])  # type: ignore[operator]
    parts = {}
    for node in slices:
        picked = aten.slice.Tensor(moved, *node.args[1:]).reshape(-1)
        if not len(picked):
            return {}
        parts[node] = slice(int(picked[0]), int(picked[-1]) % shape[-1] + 1)
        if not torch.equal(picked, positions[..., parts[node]].reshape(-1)):
            return {}
    return parts if sum(part.stop - part.start for part in parts.values()) <= shape[-1] else {}
