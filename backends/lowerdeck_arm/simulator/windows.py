"""The sliding windows of convolutions and pools."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowerdeck_arm.simulator.memory import Shape
from lowerdeck_arm.simulator.registers import Registers, choice

_UPSCALING = {0: None, 1: "repeat", 2: "zeros"}
# Padding that is never the largest or the smallest of a window.
LOWEST, HIGHEST = -(2**47), 2**47 - 1
_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Axis:
    """`count` windows, each over `span` pixels of the padded image."""

    count: int
    span: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @classmethod
    def of(cls, registers: Registers, axis: str, size: str, edges: tuple[str, str]) -> "Axis":
        low, high, dilated = (
            registers.field("KERNEL_STRIDE", f"{axis}_{part}")
            for part in ("low", "high", "dilated")
        )
        before, after = (registers[f"IFM_PAD_{edge}"] for edge in edges)
        count, span = registers.count(f"OFM_{size}"), registers.count(f"KERNEL_{size}")
        return cls(count, span, 1 + low + 2 * high, 1 + dilated, (before, after))

    @property
    def taps(self) -> int:
        return (self.span - 1) // self.dilation + 1

    @property
    def padded_size(self) -> int:
        return (self.count - 1) * self.stride + self.span

    @property
    def size(self) -> int:
        """No register holds the image's size: the NPU reads what the windows need."""
        return max(self.padded_size - sum(self.padding), 0)

    @property
    def inside(self) -> slice:
        return slice(self.padding[0], self.padding[0] + self.size)


class Windows:
    """Those of the present operation. `read` gives its input, less the zero point, in a shape."""

    def __init__(self, registers: Registers, read: Callable[[Shape], np.ndarray]) -> None:
        self.y = Axis.of(registers, "y", "HEIGHT", ("TOP", "BOTTOM"))
        self.x = Axis.of(registers, "x", "WIDTH", ("LEFT", "RIGHT"))
        self._upscaling = choice(_UPSCALING, registers["IFM_UPSCALE"], "upscaling mode")
        self._read = read

    @property
    def is_padded(self) -> bool:
        return any((*self.y.padding, *self.x.padding))

    def values(self, depth: int, padding: int = 0) -> np.ndarray:
        """As [output row, output column, channel, kernel row, kernel column]."""
        return self._cut(self._image(depth), padding, np.int64)

    def counts(self) -> np.ndarray:
        """How many of each window's pixels are not padding."""
        return self._cut(np.ones((self.y.size, self.x.size, 1)), 0, np.int64).sum((3, 4))

    def convolved(self, kernel: np.ndarray, depthwise: bool) -> np.ndarray:
        """`kernel` is [height, width, inputs, outputs]."""
        _, _, inputs, outputs = kernel.shape
        image = self._image(outputs if depthwise else inputs)
        # Float64 holds any accumulator exactly. Float32 is quicker, where it holds all of a tap's.
        peaks = (int(max(each.max(initial=0), -each.min(initial=0))) for each in (image, kernel))
        largest_tap = math.prod(peaks) * inputs
        dtype = np.float32 if largest_tap < _EXACT_IN_FLOAT32 else np.float64
        is_small = largest_tap * self.y.taps * self.x.taps < _EXACT_IN_FLOAT32
        values, weights = self._cut(image, 0, dtype), kernel.astype(dtype)
        shape = self.y.count, self.x.count, outputs
        sums: Any = np.zeros(shape, dtype if is_small else np.float64)
        for row, column in np.ndindex(kernel.shape[:2]):
            pixels, tap = values[..., row, column], weights[row, column]
            sums += (
                pixels * tap
                if depthwise
                else (pixels.reshape(-1, inputs) @ tap).reshape(sums.shape)
            )
        return sums.astype(np.int64)

    def _image(self, depth: int) -> np.ndarray:
        height, width = self.y.size, self.x.size
        if self._upscaling is None:
            return self._read((height, width, depth))
        image = self._read((-(-height // 2), -(-width // 2), depth))
        image = image.repeat(2, 0).repeat(2, 1)[:height, :width]
        if self._upscaling == "zeros":
            image[1::2] = image[:, 1::2] = 0
        return image

    def _cut(self, image: np.ndarray, padding: int, dtype: type) -> np.ndarray:
        y, x = self.y, self.x
        padded: np.ndarray = np.full((y.padded_size, x.padded_size, image.shape[2]), padding, dtype)
        padded[y.inside, x.inside] = image
        down, across, deeper = padded.strides
        shape = (y.count, x.count, image.shape[2], y.taps, x.taps)
        steps = (down * y.stride, across * x.stride, deeper, down * y.dilation, across * x.dilation)
        return np.ndarray(shape, dtype, padded.data, 0, steps)
