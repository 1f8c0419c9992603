"""Which constants fp16 can hold."""

import math

import torch
from torch import Tensor

from lowerdeck.errors import require

HALF_MAX = torch.finfo(torch.float16).max
# Not every target keeps subnormal numbers, and one that does passes a lower bound.
_SMALLEST = 1 / HALF_MAX


def largest_finite(data: Tensor) -> float:
    bounds = [abs(bound.item()) for bound in torch.aminmax(data)] if data.numel() else [0]
    finite = all(map(math.isfinite, bounds))
    return max(bounds) if finite else largest_finite(data.nan_to_num(0, 0, 0))


def vanishes_in_half(data: Tensor) -> bool:
    return 0 < largest_finite(data) < _SMALLEST


def fits_half(data: Tensor, smallest: float = _SMALLEST) -> bool:
    largest = largest_finite(data)
    return largest == 0 or smallest <= largest <= HALF_MAX


def require_fits_half(data: Tensor, smallest: float = _SMALLEST) -> None:
    require(fits_half(data, smallest), "a constant is out of fp16's range")
