"""How a target says which number formats it computes in."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from lowerdeck.util.compare import FP16_DB


@dataclass(frozen=True)
class Activations:
    """Static quantization: one scale and zero point for each tensor, found by calibration."""

    dtype: torch.dtype = torch.int8
    symmetric: bool = False


@dataclass(frozen=True)
class Weights:
    """Symmetric weights. A block is `block_size` consecutive input channels of one output."""

    bits: int = 8
    granularity: Literal["tensor", "channel", "block"] = "channel"
    block_size: int = 32
    scale_dtype: torch.dtype = torch.float32
    # If set, a block's scale is a whole number of these parts of its channel's largest.
    scale_steps: int = 0


@dataclass(frozen=True)
class Scheme:
    """One way to compute an op. With only a name, it is float."""

    name: str
    activations: Activations | None = None
    weights: Weights | None = None
    dynamic: bool = False  # the input of a linear layer is quantized to int8 at run time
    half: bool = False  # float arithmetic is fp16
    on_fallback: bool = False  # the core sets this on the schemes of a `fallback` target

    @property
    def is_float(self) -> bool:
        return self.activations is None and self.weights is None

    @property
    def width(self) -> tuple[bool, int, int]:
        """Orders schemes from coarse to fine: by the bits of activations, and then of weights."""
        bits = 8 if self.dynamic else 16 if self.half else 32
        if self.activations:
            bits = torch.iinfo(self.activations.dtype).bits
        return self.activations is None, bits, self.weights.bits if self.weights else bits

    @property
    def needed_db(self) -> float:
        return FP16_DB if self.half else math.inf


FP32 = Scheme("fp32")
FP16 = Scheme("fp16", half=True)
