"""What Core ML can hold, and the user's choices that change it."""

from dataclasses import dataclass

import torch

MAX_RANK = 5
INT32_MAX = torch.iinfo(torch.int32).max
# fp16 still has six bits here, which is enough for an epsilon.
HALF_SMALLEST = 2.0**-18


@dataclass(frozen=True)
class Settings:
    ios: int  # the oldest release that must load the model
    compute_units: str
    mlpackages: bool
