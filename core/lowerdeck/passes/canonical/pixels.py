"""Lets a camera's uint8 frame enter a quantized partition as the integers that it is.

Its cast to float becomes `PIXELS`, which moves no data: the bytes are a quantized tensor with a
scale of one. The normalization after it goes into the first layer's weights and bias.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.forms import FORMS
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, rank_of, shape_of, sole_user
from lowerdeck.ir.opsets import HEAVY, LAYERS, MOVEMENT
from lowerdeck.ir.shapes import make_fake, same_shape, same_size
from lowerdeck.ir.tracer import Tracer, emit, is_constant
from lowerdeck.passes.canonical.cleanup import placing_constraints

_AFFINE = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
# The frame so far is `scale * bytes + offset`. Both have its rank.
_Affine = tuple[Tensor, Tensor]


def take_pixels_as_integers(editor: Editor) -> None:
    for cast in editor.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        types = dtype_of(arg(cast)), dtype_of(cast)
        if (
            types == (torch.uint8, torch.float32)
            and not any(placing_constraints(cast))
            and _feeds_layer(cast)
        ):
            _replace_cast(editor, cast, _fold_normalization(editor, cast))


def _feeds_layer(node: Node) -> bool:
    stack, seen = [node], {node}
    while stack and stack[-1].target not in HEAVY:
        fresh = stack.pop().users.keys() - seen
        seen |= fresh
        stack += fresh
    return bool(stack)


def _replace_cast(editor: Editor, cast: Node, zero_point: int) -> None:
    """It goes before any permute of the bytes, which can then cancel with the target's own."""
    first = cast
    while arg(first).target in MOVEMENT and sole_user(arg(first)):
        first = arg(first)
        first.meta["val"] = make_fake(editor.fake_mode, shape_of(first), torch.float32)
    with editor.graph.inserting_before(first):
        first.update_arg(0, editor.call(ops.PIXELS, (arg(first), zero_point), {}, cast))
    editor.replace(cast, arg(cast))


def _fold_normalization(editor: Editor, cast: Node) -> int:
    """Returns the byte that the layer now takes for zero."""
    one = torch.ones([1] * rank_of(cast), dtype=torch.float64)
    affine, node, steps = (one, one * 0), cast, list[Node]()
    while (user := sole_user(node)) and not any(placing_constraints(user)):
        if user.target in LAYERS and arg(user) is node:
            # Centred, the bytes do not magnify the rounding of the weights.
            zero = int((-affine[1] / affine[0]).nan_to_num().mean().round().clamp(0, 255))
            with contextlib.suppress(Refusal):
                folded = functools.partial(_folded, user.target, affine, zero)
                editor.replace(user, Tracer(editor, FORMS).expand(user, folded)[0])
                for step in steps:
                    (source,) = (s for s in step.all_input_nodes if s not in editor.constants)
                    editor.replace(step, source)
                return zero
            break
        if (following := _after(editor, user, node, affine)) is None:
            break
        affine, node = following, user
        steps += [user] * (user.target in _AFFINE)
    return 0


def _after(editor: Editor, node: Node, source: Node, affine: _Affine) -> _Affine | None:
    scale, offset = affine
    if node.target is aten.permute.default:
        return scale.permute(arg(node, 1)), offset.permute(arg(node, 1))
    if node.target is aten.slice.Tensor and scale.shape[arg(node, 1)] == 1:
        return affine
    if node.target is aten.reshape.default:
        added = rank_of(node) - rank_of(source)
        if scale.numel() == 1:
            return scale.reshape([1] * rank_of(node)), offset.reshape([1] * rank_of(node))
        if same_shape(shape_of(node), [1] * added + list(shape_of(source))):
            return scale[(None,) * added], offset[(None,) * added]
    if node.target not in _AFFINE or not same_shape(shape_of(node), shape_of(source)):
        return None
    is_first = arg(node) is source
    other = editor.constants.get(arg(node, int(is_first)))
    if other is None or (node.target is aten.div.Tensor and not is_first):
        return None

    def applied(values: Tensor) -> Tensor:
        op: Any = node.target
        return op(values, other.double()) if is_first else op(other.double(), values)

    return applied(scale + offset) - applied(offset), applied(offset)


def _folded(
    op: Any, affine: _Affine, zero: int, x: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> Tensor:
    axis = 1 if op is aten.convolution.default else x.ndim - 1
    padding, transposed, groups = (rest[1], rest[3], rest[5]) if rest else ((), False, 1)
    require(is_constant(weight) and is_constant(bias) and not transposed, "not a plain layer")
    scale, offset = affine
    require(scale.numel() == scale.shape[axis], "it is not normalized by channel")
    require(same_size(x.shape[axis], weight.shape[1] * groups), "its channels are dynamic")
    shift = offset / scale + zero
    require(bool(shift.isfinite().all()), "a channel is scaled by zero")

    def as_weights(by_channel: Tensor) -> Tensor:
        rows = by_channel.flatten().expand(weight.shape[1] * groups).reshape(groups, -1)
        rows = rows.repeat_interleave(len(weight) // groups, 0)
        return rows.reshape(*rows.shape, *[1] * (weight.ndim - 2))

    scaled = weight * as_weights(scale)
    if any(padding) and shift.abs().max() > 1e-6:
        # The padding is zero after the shift, which no one byte is for every channel.
        x = x + shift.float()
    else:
        bias = (scaled * as_weights(shift)).flatten(1).sum(1) + (0 if bias is None else bias)
        bias = bias.float()
    return emit(op, x, scaled.float(), bias, *rest)
