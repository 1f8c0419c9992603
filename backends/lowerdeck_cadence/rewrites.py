"""Rewrites onto the few ATen kernels that Cadence's runtimes have."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit
from lowerdeck.rewrites.movement import around
from lowerdeck_cadence.host import HOST_REWRITES

_own = shared.Rewrites()
# From here on, every float32 is a whole number.
_WHOLE = 2.0**23
_MOST_PUT = 256  # each index costs three calls


def _require_float(x: Tensor) -> None:
    require(x.dtype == torch.float32, "it is not float32")


@_own.add(aten.clamp.default)
def clamp_as_hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    info = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    widest = (-math.inf, math.inf) if x.is_floating_point() else (info.min, info.max)
    bounds = (widest[0] if low is None else low, widest[1] if high is None else high)
    return emit(aten.hardtanh.default, x, *bounds)


@_own.add(aten.linear.default)
def linear_as_mm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = emit(aten.mm.default, x.flatten(0, -2), weight.t())
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], len(weight))


@_own.add(aten.matmul.default)
def matmul_with_equal_batches(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    require(a.shape[:-2] != b.shape[:-2], "its batches are equal")
    return a.expand(*batch, *a.shape[-2:]) @ b.expand(*batch, *b.shape[-2:])


@_own.add(aten.matmul.default)
def matmul_as_bmm(a: Tensor, b: Tensor) -> Tensor:
    require(a.shape[:-2] == b.shape[:-2], "its batches broadcast")
    y = emit(aten.bmm.default, *(x.reshape(-1, *x.shape[-2:]) for x in (a, b)))
    return y.reshape(*a.shape[:-1], b.shape[-1])


@_own.add(aten.expand.default)
def expand_as_where(x: Tensor, shape: list[int]) -> Tensor:
    grown = [new // max(old, 1) for new, old in zip(shape, x.shape, strict=True)]
    return torch.where(torch.ones(grown, dtype=torch.bool), x, x)


@_own.add(aten.index_select.default)
def gather_as_embedding(x: Tensor, dim: int, index: Tensor) -> Tensor:
    rows = x.movedim(dim, 0)
    picked = torch.embedding(rows.reshape(len(rows), -1), index.long())
    return picked.reshape(len(index), *rows.shape[1:]).movedim(0, dim)


@_own.add(aten.index_put.default)
def put_as_choice_of_rows(x: Tensor, indices: list[Any], values: Tensor, add: bool) -> Tensor:
    """HiFi cannot scatter, so each row looks for the last index that names it."""
    index, *others = indices
    is_by_rows = not others and index.ndim == 1 and index.dtype == torch.int64
    require(is_by_rows and not add, "it does more than replace whole rows")
    require(0 < len(index) <= _MOST_PUT, f"it does not have 1 to {_MOST_PUT} indices")
    index, last = torch.where(index < 0, index + len(x), index), torch.full([len(x)], -1)
    for position in range(len(index)):
        last = torch.where(torch.arange(len(x)) == index[position], position, last)
    rows = values.expand(len(index), *x.shape[1:])
    rows = rows.index_select(0, last.clamp(min=0)) if len(index) > 1 else rows
    return torch.where((last >= 0).reshape(-1, *[1] * (x.ndim - 1)), rows, x)


def _pooled(x: Tensor, dim: int) -> list[Tensor]:
    """The largest values along one dimension, and the position of the first of each."""
    require(x.numel(), "it has no elements")
    rows = around(x, dim).transpose(1, 2).unsqueeze(2)
    found = emit(aten.max_pool2d_with_indices.default, rows, [1, x.shape[dim]], [1, 1])
    return [each.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for each in found]


@_own.add(aten.amax.default)
def amax_as_pooling(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    for dim in dims:
        x = _pooled(x, dim)[0]
    return x


@_own.add(aten.argmax.default, aten.argmin.default)
def position_as_pooling(op: Any, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    _require_float(x)
    return _pooled(x if op is aten.argmax.default else -x, dim)[1]


@_own.add(aten.any.dim, aten.all.dim)
def any_or_all_as_mean(op: Any, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    require(x.dtype == torch.bool, "it does not reduce booleans")
    found = (x if op is aten.any.dim else ~x).float().mean(dim, keepdim)
    return found > 0 if op is aten.any.dim else found == 0


@_own.add(aten.logical_not.default, aten.bitwise_not.default)
def not_as_xor(x: Tensor) -> Tensor:
    require(x.dtype == torch.bool, "it does not take booleans")
    return x ^ torch.tensor(True)


@_own.add(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default)
def logic_as_bits(op: Any, a: Tensor, b: Tensor) -> Tensor:
    return getattr(torch, op.overloadpacket.__name__.replace("logical", "bitwise"))(
        a.bool(), b.bool()
    )


@_own.add(aten.cumsum.default)
def cumsum_as_matmul(x: Tensor, dim: int, dtype: None = None) -> Tensor:
    _require_float(x)
    require(x.ndim and x.shape[dim] <= 1024, "its matrix would be too large")
    return (x.movedim(dim, -1) @ torch.ones(x.shape[dim], x.shape[dim]).triu()).movedim(-1, dim)


@_own.add(aten.abs.default)
def abs_as_maximum(x: Tensor) -> Tensor:
    return torch.maximum(x, -x)


@_own.add(aten.sqrt.default)
def sqrt_as_power(x: Tensor) -> Tensor:
    """A power of minus infinity is no NaN, and one of -1 is."""
    return emit(aten.pow.Tensor_Tensor, x.clamp(min=-1), torch.tensor(0.5, dtype=x.dtype))


@_own.add(aten.log.default)
def log_as_log2(x: Tensor) -> Tensor:
    return x.log2() * math.log(2)


@_own.add(aten.floor.default, aten.ceil.default, aten.trunc.default)
def rounding_as_division(op: Any, x: Tensor) -> Tensor:
    _require_float(x)
    if op is aten.ceil.default:
        return -torch.div(x, -1.0, rounding_mode="floor")
    return torch.div(x, 1.0, rounding_mode="floor" if op is aten.floor.default else "trunc")


@_own.add(aten.round.default)
def round_by_overflow(x: Tensor) -> Tensor:
    """Adding a number with no bits to spare makes the processor round, with ties to even."""
    _require_float(x)
    shift = torch.where(x < 0, -_WHOLE, _WHOLE)
    return torch.where(x.abs() < _WHOLE, (x + shift) - shift, x)


@_own.add(aten.sign.default)
def sign_as_comparisons(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@_own.add(aten.log_softmax.int)
def log_softmax_by_mean(x: Tensor, dim: int, dtype: None) -> Tensor:
    require(x.numel(), "it has no elements")
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - (shifted.exp().mean(dim, keepdim=True) * x.shape[dim]).log()


# The shared rewrites keep ops in int8 and these go to float kernels, so these come last.
REWRITES = HOST_REWRITES.extended_with(_own, shared.REWRITES)
