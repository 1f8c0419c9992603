"""How the integers of a quantized value map to real numbers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.formats.schemes import Activations
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.util import pieces

_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class Encoding:
    """real = scale * (integer - zero_point), for a whole tensor."""

    dtype: torch.dtype
    scale: float
    zero_point: int = 0

    @classmethod
    def for_range(cls, low: float, high: float, activations: Activations) -> "Encoding":
        """The finest grid that spans the range and holds zero exactly."""
        info = torch.iinfo(activations.dtype)
        low, high = min(low, 0.0), max(high, 0.0)
        high = high if high > low else 1.0
        if activations.symmetric:
            middle = (info.min + info.max + 1) // 2
            return cls(activations.dtype, _stored(max(-low, high) / (info.max - middle)), middle)
        scale = _stored((high - low) / (info.max - info.min))
        return cls(activations.dtype, scale, min(info.min + round(-low / scale), info.max))

    def as_dtype(self, dtype: torch.dtype) -> "Encoding":
        """The same grid in the signed or unsigned type of the same width."""
        shift = torch.iinfo(dtype).min - torch.iinfo(self.dtype).min
        return Encoding(dtype, self.scale, self.zero_point + shift)

    def quantize(self, values: Tensor) -> Tensor:
        info = torch.iinfo(self.dtype)

        def steps(part: Tensor) -> Tensor:
            whole = (part.double() / self.scale).round_()
            return whole.add_(self.zero_point).clamp_(info.min, info.max)

        return pieces.elementwise(steps, self.dtype, values)

    def dequantize(self, integers: Tensor) -> Tensor:
        return (integers.float() - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class WeightEncoding:
    """Symmetric. `scale` has the data's rank, with one entry for each block along each axis."""

    dtype: torch.dtype
    bits: int
    scale: Tensor


@dataclass(frozen=True)
class RowEncoding:
    """Int8 with a scale and zero point for each row, which the target finds at run time."""


def encoding_of(node: Node) -> Encoding | None:
    """The grid that an activation lies on. Data movement keeps its source's."""
    while node.target in MOVEMENT:
        node = arg(node)
    if node.target is ops.PIXELS:
        return Encoding(torch.uint8, 1.0, arg(node, 1))
    if node.target is not ops.FAKE_QUANTIZE:
        return None
    return Encoding(arg(node, 3), arg(node, 1), arg(node, 2))


def _stored(scale: float) -> float:
    return float(np.float32(max(scale, _SMALLEST_SCALE)))
