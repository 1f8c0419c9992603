"""The roundings, ranges and encodings that the quantization stage is to use in place of its own."""

import zlib
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.fx import Node

from lowerdeck.formats.encodings import Encoding
from lowerdeck.formats.schemes import Weights
from lowerdeck.ir.origin import origin_of

# Weights are known by their content, which is the same in every attempt and every method.
Fingerprint = tuple[tuple[int, ...], int, int]


def fingerprint(data: Tensor) -> Fingerprint:
    content = data.contiguous().numpy().data
    return tuple(data.shape), zlib.crc32(content), zlib.adler32(content)


@dataclass(frozen=True)
class Rounding:
    integers: Tensor
    scale: Tensor


@dataclass(frozen=True)
class Weighted:
    """A value's histogram, in which each entry counts as much as its effect on the outputs."""

    counts: np.ndarray
    low: float
    high: float
    clipping_weight: float  # of an error from clipping, beside one from rounding


@dataclass(frozen=True)
class Tuning:
    roundings: dict[tuple[Fingerprint, Weights], Rounding] = field(default_factory=dict)
    # By the layer's name in the model too, since layers with one weight read different values.
    bias_shifts: dict[tuple[Fingerprint, str], Tensor] = field(default_factory=dict)
    histograms: dict[str, Weighted] = field(default_factory=dict)  # by a value's key
    # For buffers that methods share as integers, the encoding that suits all of them.
    state_grids: dict[str, Encoding] = field(default_factory=dict)

    def for_layer(
        self, layer: Node, data: Tensor, weights: Weights
    ) -> tuple[Rounding | None, Tensor | None]:
        """The rounding of its weight, and what to add to its bias."""
        if not (self.roundings or self.bias_shifts):
            return None, None
        known = fingerprint(data)
        shift = self.bias_shifts.get((known, origin_of(layer).name))
        return self.roundings.get((known, weights)), shift
