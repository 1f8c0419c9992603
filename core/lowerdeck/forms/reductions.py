"""Reductions keep their dimensions, which are sorted and positive; a reshape then drops them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.forms.elementwise import cast
from lowerdeck.forms.movement import reshape
from lowerdeck.forms.table import FIRST_OUTPUT_FORMS, FORMS, form, form_each
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import REDUCTIONS
from lowerdeck.ir.shapes import TensorType, same_size
from lowerdeck.ir.tracer import emit, emit_typed, result_of


def _axes(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


@form_each(*REDUCTIONS)
def reduce(op: Any, x: Tensor, dims: Any, keepdim: bool, dtype: Any = None) -> Tensor:
    if op is aten.sum.dim_IntList and not (x.is_floating_point() or x.is_complex()):
        dtype = dtype or torch.int64
    x, axes = cast(x, dtype or x.dtype), _axes(x, dims)
    shape = tuple(1 if dim in axes else size for dim, size in enumerate(x.shape))
    if not all(same_size(x.shape[dim], 1) for dim in axes):
        if op is aten.sum.dim_IntList and not x.is_floating_point():
            x = emit(op, x, axes, True, dtype=x.dtype)
        else:
            x = emit_typed(TensorType(shape, x.dtype), op, x, axes, True)
    return x if keepdim else reshape(x, [s for dim, s in enumerate(shape) if dim not in axes])


FORMS[aten.mean.default] = lambda x, dtype=None: reduce(aten.mean.dim, x, None, False, dtype)
FORMS[aten.sum.default] = lambda x, dtype=None: reduce(aten.sum.dim_IntList, x, None, False, dtype)
FORMS[aten.max.default] = lambda x: x.amax()
FORMS[aten.min.default] = lambda x: x.amin()
FIRST_OUTPUT_FORMS[aten.max.dim] = lambda x, dim, keepdim: x.amax(dim, keepdim)
FIRST_OUTPUT_FORMS[aten.min.dim] = lambda x, dim, keepdim: x.amin(dim, keepdim)


@form_each(aten.argmax.default, aten.argmin.default)
def arg_extreme(op: Any, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    shape = result_of(op, x, dim, keepdim).shape
    if dim is None or x.ndim == 0:
        x, dim = x.reshape(-1), 0
    return reshape(emit(op, x, dim % x.ndim, True), shape)


@form_each(aten.softmax.int, aten.log_softmax.int)
def softmax(op: Any, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = cast(x, dtype or x.dtype)
    if x.ndim == 0:
        return softmax(op, x.reshape(1), 0, None).reshape([])
    return emit_typed(TensorType(tuple(x.shape), x.dtype), op, x, dim % x.ndim, None)


@form(aten._softmax.default)
def raw_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.softmax(dim, torch.float32 if half_to_float else None)


@form(aten._log_softmax.default)
def raw_log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.log_softmax(dim, torch.float32 if half_to_float else None)


@form(aten.var.correction)
def variance(x: Tensor, dims: Any, correction: Any = None, keepdim: bool = False) -> Tensor:
    if x.dtype.itemsize < 4:
        # A half float's square overflows from 256 on, and PyTorch squares in float32.
        return variance(x.float(), dims, correction, keepdim).to(x.dtype)
    axes = _axes(x, dims)
    centered = x - x.mean(axes, keepdim=True)
    count: Any = 1
    for dim in axes:
        count = count * x.shape[dim]
    degrees = count - (1 if correction is None else correction)
    spread = (centered * centered).mean(axes, keepdim=keepdim)
    if not isinstance(degrees, int | float):
        return spread * count / degrees
    return spread * (count / degrees if degrees > 0 else torch.inf)
