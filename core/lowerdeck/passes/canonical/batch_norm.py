"""Folds batch norms, and other per-channel scales and shifts, into the weights before them."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, dtype_of, rank_of, shape_of, sole_user
from lowerdeck.ir.origin import key_of
from lowerdeck.ir.shapes import same_shape
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.canonical.cleanup import placing_constraints
from lowerdeck.passes.canonical.forms import apply_forms
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.managing.dialects import keeps_dialect

_Affine = tuple[Tensor | None, Tensor | None]
_READ = {
    getattr(packet, overload)
    for packet in (
        *(
            aten.conv1d,
            aten.conv2d,
            aten.conv3d,
            aten.convolution,
            aten.linear,
            aten.addmm,
            aten.mm,
        ),
        *(
            aten.conv_transpose1d,
            aten.conv_transpose2d,
            aten.conv_transpose3d,
            aten.permute,
            aten.t,
        ),
        *(aten.batch_norm, aten._native_batch_norm_legit_no_training),
    )
    for overload in packet.overloads()
}


@keeps_dialect
def fuse_batch_norm(program: ExportedProgram) -> ExportedProgram:
    """Fold each batch norm into the convolution or linear layer that only it reads."""
    remove_mutation(program)
    editor = Editor(program)
    apply_forms(editor, only=_READ)
    fold_into_weights(editor)
    return editor.finish()


def fold_into_weights(editor: Editor) -> None:
    for op in (aten.convolution.default, aten.linear.default):
        for layer in editor.graph.find_nodes(op="call_function", target=op):
            if not all(p is None or p in editor.constants for p in layer.args[1:3]):
                continue
            while (user := sole_user(layer)) and (affine := _as_affine(editor, layer, user)):
                _fold(editor, layer, *affine)
                layer.meta["key"] = key_of(user)
                editor.replace(user, layer)


def _as_affine(editor: Editor, layer: Node, user: Node) -> _Affine | None:
    """The scale and shift that `user` applies to each output channel, if that is all it does."""
    if user.target not in (aten.batch_norm.default, aten.mul.Tensor, aten.add.Tensor):
        return None
    if user.kwargs or not dtype_of(layer).is_floating_point:
        return None
    if any(placing_constraints(user)) and placing_constraints(user) != placing_constraints(layer):
        return None
    others = [editor.constants.get(a) for a in user.all_input_nodes if a is not layer]
    if not others or any(data is None for data in others):
        return None
    axis = 1 if layer.target is aten.convolution.default else rank_of(layer) - 1
    if user.target is aten.batch_norm.default:
        if axis != 1 or arg(user) is not layer or arg(user, 5):
            return None
        weight, bias, mean, variance = (editor.constants.get(arg(user, i)) for i in range(1, 5))
        assert mean is not None and variance is not None
        scale = torch.rsqrt(variance.float() + arg(user, 7))
        scale = scale if weight is None else scale * weight
        return scale, -mean * scale if bias is None else bias - mean * scale
    (data,) = others
    assert data is not None
    if not same_shape(shape_of(user), shape_of(layer)) or dtype_of(user) != dtype_of(layer):
        return None
    sizes = [1] * (rank_of(layer) - data.ndim) + list(data.shape)
    if data.numel() != sizes[axis] or not data.isfinite().all():
        return None
    vector = data.reshape(-1).expand(shape_of(layer)[axis])
    if user.target is aten.add.Tensor:
        return None, vector
    # New weights would no longer lie on the grid that the user's quantizer chose.
    return (vector, None) if treatment_of(layer).weight_scale is None else None


def _fold(editor: Editor, layer: Node, scale: Tensor | None, shift: Tensor | None) -> None:
    """The folded tensors are new constants, so layers that share weights stay apart."""
    weight, bias = editor.constants[arg(layer, 1)], editor.constants.get(arg(layer, 2))
    if scale is not None:
        if layer.target is aten.convolution.default and arg(layer, 6):
            # A transposed convolution's weight is [groups * inputs, outputs, ...].
            groups = arg(layer, 8)
            factors = scale.reshape(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
        else:
            factors = scale
        factors = factors.reshape(*factors.shape, *[1] * (weight.ndim - factors.ndim))
        layer.update_arg(1, editor.constant((weight * factors).to(weight.dtype)))
        bias = None if bias is None else bias * scale
    if shift is not None:
        bias = shift if bias is None else bias + shift
    if bias is not None:
        layer.update_arg(2, editor.constant(bias.to(weight.dtype)))
