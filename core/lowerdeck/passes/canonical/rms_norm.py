"""Finds RMS norms that a model spells out in arithmetic, for a target that has the op.

Its kernel sums the squares in a wide type. As a tensor of their own they would overflow fp16, and
lose all but the largest values on an integer grid.
"""

from typing import Any

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, rank_of, shape_of, sole_user
from lowerdeck.ir.shapes import is_static, type_of
from lowerdeck.passes.canonical.cleanup import placing_constraints


def fuse_rms_norms(editor: Editor) -> None:
    """`x * rsqrt(mean(x * x) + eps)`, or `x / sqrt(...)`, over the last axis, and any gain."""
    for mean in editor.graph.find_nodes(op="call_function", target=aten.mean.dim):
        square, axes, keeps_axis = mean.args[:3]
        if square.target is not aten.mul.Tensor or not keeps_axis or not is_float(square):
            continue
        x, width = arg(square), shape_of(square)[-1:]
        if arg(square, 1) is not x or list(axes) != [rank_of(x) - 1] or not is_static(width):
            continue
        shifted, eps = _with_constant(editor, mean, aten.add.Tensor)
        is_eps = shifted and eps.numel() == 1 and eps.ndim <= rank_of(x) and eps.item() >= 0
        last = _scaling(shifted, x) if is_eps else None
        if last is None or len({placing_constraints(node) for node in (square, mean, last)}) > 1:
            continue
        scaled, gain = _with_constant(editor, last, aten.mul.Tensor)
        is_gain = scaled and gain.shape[-1:] == width == (gain.numel(),)
        if (
            is_gain
            and rank_of(scaled) == rank_of(x)
            and placing_constraints(scaled) == placing_constraints(last)
        ):
            last, gain = scaled, gain.reshape(width)
        else:
            gain = None
        with editor.graph.inserting_before(last):
            arguments = (x, list(width), gain, eps.item())
            norm = editor.call(aten.rms_norm.default, arguments, {}, last, type_of(x.meta["val"]))
        editor.replace(last, norm)
    editor.remove_dead_code()


def _with_constant(editor: Editor, node: Node, op: Any) -> tuple[Any, Any]:
    """The node's only reader and its other operand, if it is this op and that is a constant."""
    user = sole_user(node)
    if user is None or user.target is not op:
        return None, None
    other = arg(user, 1) if arg(user) is node else arg(user)
    return (user, editor.constants[other]) if other in editor.constants else (None, None)


def _scaling(power: Node, x: Node) -> Node | None:
    """The op that divides `x` by the root of `power`."""
    root = sole_user(power)
    user = root and sole_user(root)
    if root is None or user is None:
        return None
    inverts = root.target is aten.rsqrt.default or (
        root.target is aten.pow.Tensor_Scalar and arg(root, 1) == -0.5
    )
    if inverts and user.target is aten.mul.Tensor and set(user.args) == {x, root}:
        return user
    divides = root.target is aten.sqrt.default and user.target is aten.div.Tensor
    return user if divides and user.args == (x, root) else None
