"""Rewrites that lose nothing on any operand, for the hosts and targets whose own op does."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit

# Each sum takes this many products, and as many weights if there is only one row.
_LONGEST_CUMSUM = 256


def truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """For integers. It takes no absolute value, which the lowest integer lacks."""
    floor = a // b
    is_inexact = (floor * b - a) // b  # -1 or 0, and with no comparison, which some hosts lack
    return floor + floor.clamp(-1, 0) * is_inexact


def integer_remainder(op: Any, a: Tensor, b: Tensor) -> Tensor:
    """`op` is remainder or fmod. The product may wrap, and the difference then wraps back."""
    return a - (a // b if op is aten.remainder.Tensor else truncated_quotient(a, b)) * b


def remainder_by_fmod(a: Tensor, b: Tensor) -> Tensor:
    left = a.fmod(b)
    return torch.where(left.sign() * b < 0, left + b, left)


def cumsum_as_linear(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """For quantized values. Ones are exact as weights, so each sum is rounded once."""
    require(x.is_floating_point() and dtype in (None, x.dtype) and x.ndim, "it does not add floats")
    require(x.shape[dim] <= _LONGEST_CUMSUM, "the host adds up so long an axis sooner")
    triangle = torch.ones(x.shape[dim], x.shape[dim], dtype=x.dtype).tril()
    return F.linear(x.movedim(dim, -1), triangle).movedim(-1, dim)


def group_norm_as_layer_norm(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    """One kernel then finds the variance, with no tensor of squares to overflow."""
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y = emit(aten.layer_norm.default, rows, [rows.shape[2]], None, None, eps).reshape(x.shape)
    per_channel = [-1] + [1] * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)
