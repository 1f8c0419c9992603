"""Elementwise ops: operands are tensors of one dtype, and every ReLU-like op is a clamp."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from lowerdeck.forms.table import FORMS, form, form_each, keep
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import TensorType, is_static, same_shape
from lowerdeck.ir.sizes import computed_on_tensors, needs_tensors
from lowerdeck.ir.tracer import emit, emit_typed, is_constant

_EXACT = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
_FLOAT = ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT

keep(aten._prelu_kernel.default, aten.hardswish.default, aten.hardsigmoid.default)
keep(aten.silu.default, aten.log_sigmoid.default)


def cast(value: Any, dtype: torch.dtype) -> Tensor:
    """A tensor, a Python number or a dynamic size, as a tensor of `dtype`."""
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else emit(aten._to_copy.default, value, dtype=dtype)
    if isinstance(value, torch.types.py_sym_types):
        if needs_tensors(value) and isinstance(value, torch.SymFloat):
            return cast(computed_on_tensors(value, lambda size: cast(size, torch.float32)), dtype)
        return emit(aten.scalar_tensor.default, value, dtype=dtype)
    # Through the widest type, so that a number out of range wraps or saturates as in PyTorch.
    widest = torch.float64 if isinstance(value, float) else None
    return torch.tensor(value, dtype=widest).to(dtype)


def promoted(*operands: Any, kind: ELEMENTWISE_TYPE_PROMOTION_KIND = _EXACT) -> torch.dtype:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    if dtypes == {torch.float32} and not any(isinstance(x, complex) for x in operands):
        return torch.float32
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def _arithmetic(op: Any, a: Any, b: Any, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float16 and any(_beyond_half(x) for x in (a, b)):
        return cast(_arithmetic(op, a, b, torch.float32), dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    if b.ndim == 0 or same_shape(a.shape, b.shape):
        return emit_typed(TensorType(tuple(a.shape), dtype), op, a, b)
    return emit(op, a, b)


def _beyond_half(value: Any) -> bool:
    """PyTorch applies a Python number to a half tensor in fp32, where it need not fit."""
    return isinstance(value, int | float) and value != 0 and not 6.2e-5 < abs(value) < 65504


def _is_number(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


@form(aten.add.Tensor, aten.add.Scalar)
def add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = promoted(a, b)
    if _is_number(b, 0):
        return cast(a, dtype)
    return _arithmetic(aten.add.Tensor, a, _scaled(b, alpha, dtype), dtype)


@form(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = promoted(a, b)
    return _arithmetic(aten.sub.Tensor, a, _scaled(b, alpha, dtype), dtype)


def _scaled(value: Any, alpha: Any, dtype: torch.dtype) -> Any:
    if _is_number(alpha, 1):
        return value
    return mul(cast(value, dtype), alpha) if isinstance(value, Tensor) else value * alpha


@form(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return sub(b, a, alpha)


@form(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Any, b: Any) -> Tensor:
    dtype = promoted(a, b)
    return cast(a, dtype) if _is_number(b, 1) else _arithmetic(aten.mul.Tensor, a, b, dtype)


@form(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _arithmetic(aten.div.Tensor, a, b, promoted(a, b, kind=_FLOAT))
    dtype = promoted(a, b)
    return emit(aten.div.Tensor_mode, cast(a, dtype), cast(b, dtype), rounding_mode=rounding_mode)


@form(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Any, b: Any) -> Tensor:
    return div(a, b, "floor")


@form_each(aten.maximum.default, aten.minimum.default, aten.remainder.Tensor, aten.fmod.Tensor)
def same_type(op: Any, a: Any, b: Any) -> Tensor:
    return _arithmetic(op, a, b, promoted(a, b))


FORMS[aten.remainder.Scalar] = FORMS[aten.remainder.Scalar_Tensor] = FORMS[aten.remainder.Tensor]
FORMS[aten.fmod.Scalar] = FORMS[aten.fmod.Tensor]


def _register_shift(operator: Any, shift: Any) -> None:
    for op in (operator.Scalar, operator.Tensor, shift.Scalar_Tensor):
        FORMS[op] = lambda x, count: same_type(shift.Tensor, x, count)


_register_shift(aten.__lshift__, aten.bitwise_left_shift)
_register_shift(aten.__rshift__, aten.bitwise_right_shift)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


@form_each(*(op.Tensor for op in _COMPARISONS), *(op.Scalar for op in _COMPARISONS))
def compare(op: Any, a: Any, b: Any) -> Tensor:
    dtype = promoted(a, b)
    return emit(op.overloadpacket.Tensor, cast(a, dtype), cast(b, dtype))


@form(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = promoted(a, b)
    return emit(aten.where.self, cast(condition, torch.bool), cast(a, dtype), cast(b, dtype))


@form(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(mask, cast(value, x.dtype), x)


@form(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Any) -> Tensor:
    x = cast(x, promoted(x, exponent))
    if _is_number(exponent, 0):
        return torch.ones_like(x)
    if _is_number(exponent, 1):
        return x
    return x * x if _is_number(exponent, 2) else emit(aten.pow.Tensor_Scalar, x, exponent)


@form_each(aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default)
def to_whole_number(op: Any, x: Tensor) -> Tensor:
    return emit(op, x) if x.is_floating_point() else x


@form(aten.clamp.default)
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = cast(x, promoted(x, *(bound for bound in (low, high) if bound is not None)))
    if not all(isinstance(bound, int | float | None) for bound in (low, high)):
        return clamp_tensor(x, low, high)
    if low is not None and high is not None:
        low = min(low, high)
    low, high = (None if low == -math.inf else low), (None if high == math.inf else high)
    if low is None and high is None:
        return x
    return emit_typed(TensorType(tuple(x.shape), x.dtype), aten.clamp.default, x, low, high)


@form(aten.clamp.Tensor)
def clamp_tensor(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else same_type(aten.maximum.default, x, low)
    return x if high is None else same_type(aten.minimum.default, x, high)


@form(aten.hardtanh.default)
def hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    if x.is_floating_point():
        return clamp(x, low, high)
    info = torch.iinfo(x.dtype)
    return clamp(x, max(int(low), info.min), min(int(high), info.max))


FORMS[aten.relu.default] = lambda x: clamp(x, 0, None)
FORMS[aten.relu6.default] = lambda x: clamp(x, 0, 6)
FORMS[aten.clamp_min.default] = lambda x, low: clamp(x, low, None)
FORMS[aten.clamp_max.default] = lambda x, high: clamp(x, None, high)
FORMS[aten.clamp_min.Tensor] = lambda x, low: clamp_tensor(x, low, None)
FORMS[aten.clamp_max.Tensor] = lambda x, high: clamp_tensor(x, None, high)


@form(aten._to_copy.default)
def to_copy(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return cast(x, dtype or x.dtype)


@form(aten.copy.default)
def copy(destination: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return cast(source, destination.dtype).expand(destination.shape)


@form(aten.full.default)
def full(shape: Any, value: Any, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    dtype = dtype or promoted(value)
    if is_static(shape) and isinstance(value, int | float):
        return torch.full(shape, value, dtype=dtype)
    return emit(aten.full.default, shape, value, dtype=dtype)


@form(aten.full_like.default, aten.fill.Scalar)
def full_like(x: Tensor, value: Any, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return full(x.shape, value, dtype or x.dtype)


@form(aten.new_full.default)
def new_full(x: Tensor, shape: Any, value: Any, dtype: Any = None, **placement: Any) -> Tensor:
    return full(shape, value, dtype or x.dtype)


def _register_filled(value: int, plain: Any, like: Any, new: Any) -> None:
    FORMS[plain] = lambda shape, dtype=None, **_: full(shape, value, dtype or torch.float32)
    FORMS[like] = lambda x, **options: full_like(x, value, **options)
    FORMS[new] = lambda x, shape, **options: new_full(x, shape, value, **options)


_register_filled(0, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_register_filled(1, aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_register_filled(0, aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
FORMS[aten.zero.default] = lambda x: full_like(x, 0)
FORMS[aten.fill.Tensor] = lambda x, value: copy(x, value, False)


@form(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
@form(aten.feature_alpha_dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return emit(aten.native_dropout.default, x, p, True)[0] if train and p else x


@form(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return clamp(x, 0, None) if slope == 0 else emit(aten.leaky_relu.default, x, slope)


@form(aten.prelu.default)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if is_constant(slope) and slope.numel() == 1:
        return leaky_relu(x, slope.item())
    shape = [-1] + [1] * (x.ndim - 2) if x.ndim > 1 else []
    return emit(aten._prelu_kernel.default, x, slope.reshape(shape))


@form(aten.glu.default)
def glu(x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
