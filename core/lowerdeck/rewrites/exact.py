"""Rewrites that lose nothing on any operand, for the hosts and targets whose own op does."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit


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


def group_norm_as_layer_norm(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    """One kernel then finds the variance, with no tensor of squares to overflow."""
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y = emit(aten.layer_norm.default, rows, [rows.shape[2]], None, None, eps).reshape(x.shape)
    per_channel = [-1] + [1] * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)
