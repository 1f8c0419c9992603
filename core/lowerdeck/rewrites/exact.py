"""Rounded division and remainders in terms of one another, exact for every operand."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck.ir.nodes import aten


def truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """For integers. It takes no absolute value, which the lowest integer lacks."""
    floor = a // b
    return floor + ((floor < 0) & (floor * b != a)).to(a.dtype)


def integer_remainder(op: Any, a: Tensor, b: Tensor) -> Tensor:
    """`op` is remainder or fmod. The product may wrap, and the difference then wraps back."""
    return a - (a // b if op is aten.remainder.Tensor else truncated_quotient(a, b)) * b


def remainder_by_fmod(a: Tensor, b: Tensor) -> Tensor:
    left = a.fmod(b)
    return torch.where(left.sign() * b < 0, left + b, left)
