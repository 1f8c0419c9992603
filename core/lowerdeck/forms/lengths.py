"""Pads and cuts an axis of dynamic size, where PyTorch could not tell the size that results."""

from torch import Tensor

from lowerdeck.forms.movement import pad_list
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import Size, TensorType, same_size, settled
from lowerdeck.ir.tracer import emit_typed


def padded_to(x: Tensor, axis: int, size: Size) -> Tensor:
    """With zeros at the end. `size` is never less than the axis has."""
    if same_size(x.shape[axis], size):
        return x
    pairs = [(0, settled(size - old) if at == axis else 0) for at, old in enumerate(x.shape)]
    return emit_typed(_resized(x, axis, size), aten.constant_pad_nd.default, x, pad_list(pairs), 0)


def cut_to(x: Tensor, axis: int, size: Size) -> Tensor:
    """Its start. `size` is never more than the axis has."""
    if same_size(x.shape[axis], size):
        return x
    return emit_typed(_resized(x, axis, size), aten.slice.Tensor, x, axis, 0, size, 1)


def _resized(x: Tensor, axis: int, size: Size) -> TensorType:
    return TensorType((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
