"""What Core ML can hold, and the user's choices that change it."""

import math
from dataclasses import dataclass

import torch

MAX_RANK = 5
HALF_MAX = torch.finfo(torch.float16).max
INT32_MAX = torch.iinfo(torch.int32).max
# fp16 still has six bits here, which is enough for an epsilon.
_HALF_SMALLEST = 2.0**-18


@dataclass(frozen=True)
class Settings:
    ios: int  # the oldest release that must load the model
    compute_units: str
    mlpackages: bool


def fits_half(data: torch.Tensor) -> bool:
    """Whether the largest finite magnitude of a constant neither overflows nor vanishes."""
    if not data.is_floating_point():
        data = data.float()
    low, high = torch.aminmax(data)
    largest = max(-low.item(), high.item())
    if not math.isfinite(largest):
        largest = data.abs().nan_to_num(0, 0, 0).max().item()
    return largest == 0 or _HALF_SMALLEST <= largest <= HALF_MAX
