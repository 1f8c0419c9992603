"""Rewrites that suit Core ML alone. They are tried before the shared ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import same_size
from lowerdeck.ir.tracer import emit
from lowerdeck.rewrites import exact

_own = shared.Rewrites()
_ANY = (aten.any.default, aten.any.dim, aten.any.dims)
_ALL = (aten.all.default, aten.all.dim, aten.all.dims)


_own.add(aten.group_norm.default)(exact.group_norm_as_layer_norm)


@_own.add(aten.layer_norm.default)
def layer_norm_without_parameters(
    x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    y = torch.layer_norm(x, shape, None, None, eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@_own.add(aten.log_sigmoid.default)
def log_sigmoid_as_softplus(x: Tensor) -> Tensor:
    return -F.softplus(-x)


@_own.add(aten.isnan.default)
def isnan_as_comparison(x: Tensor) -> Tensor:
    return x != x


@_own.add(aten.isinf.default)
def isinf_as_comparison(x: Tensor) -> Tensor:
    return x.abs() == math.inf


@_own.add(aten.pow.Scalar)
def power_of_constant_base(base: Any, exponent: Tensor) -> Tensor:
    require(exponent.is_floating_point(), "its exponent is not float")
    return torch.tensor(base, dtype=exponent.dtype) ** exponent


@_own.add(aten.div.Tensor_mode)
def truncation_as_floor(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    require(rounding_mode == "trunc", "it rounds down already")
    return (a / b).trunc() if a.is_floating_point() else exact.truncated_quotient(a, b)


@_own.add(aten.remainder.Tensor, aten.fmod.Tensor)
def remainder_as_division(op: Any, a: Tensor, b: Tensor) -> Tensor:
    """A quotient of floats is rounded, so theirs comes from fmod, which is exact."""
    if not a.is_floating_point():
        return exact.integer_remainder(op, a, b)
    require(op is aten.remainder.Tensor, "it is fmod already")
    return exact.remainder_by_fmod(a, b)


@_own.add(aten.mul.Tensor, aten.add.Tensor)
def boolean_arithmetic_as_logic(op: Any, a: Tensor, b: Tensor) -> Tensor:
    require(a.dtype == torch.bool, "its operands are numbers")
    return a & b if op is aten.mul.Tensor else a | b


@_own.add(*_ANY, *_ALL)
def any_or_all_as_extreme(op: Any, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    require(x.dtype != torch.uint8 and dims != [], "it does not reduce to booleans")
    reduce = torch.amax if op in _ANY else torch.amin
    return reduce(x.bool(), [] if dims is None else dims, keepdim)


@_own.add(aten.argmax.default, aten.argmin.default)
def first_of_a_tie(op: Any, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    size = x.shape[dim]
    require(not x.is_floating_point() and isinstance(size, int), "not a fixed count of integers")
    best = x.amax(dim, True) if op is aten.argmax.default else x.amin(dim, True)
    positions = torch.arange(size).reshape(-1, *[1] * (x.ndim - dim - 1))
    return torch.where(x == best, positions, size).amin(dim, keepdim)


@_own.add(aten.topk.default)
def top_k_by_argsort(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    require(x.ndim and x.is_floating_point(), "integers tie, and Core ML picks any of a tie")
    order = emit(aten.argsort.default, x, dim % x.ndim, largest).narrow(dim, 0, k)
    return [x.gather(dim, order), order]


@_own.add(aten.gather.default)
def gather_from_the_indexed_part(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    for axis, size in enumerate(index.shape):
        if axis != dim % x.ndim and not same_size(size, x.shape[axis]):
            x = x.narrow(axis, 0, size)
    return x.gather(dim, index)


REWRITES = shared.REWRITES.extended_with(_own)
