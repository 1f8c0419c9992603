"""The integer arithmetic that both NPUs share. Values are held in int64."""

import enum
from dataclasses import dataclass

import numpy as np

Integers = np.ndarray | int


class Rounding(enum.Enum):
    NATURAL = enum.auto()  # a half goes up
    SYMMETRIC = enum.auto()  # a half goes away from zero
    DOUBLE = enum.auto()  # first at bit 31 and then at the shift, as TensorFlow Lite does
    DOUBLE_UPWARD = enum.auto()
    TOWARD_ZERO = enum.auto()
    DOWN = enum.auto()


@dataclass(frozen=True)
class Scale:
    """Multiplies, and shifts right. Each number may be a vector, with one for each channel."""

    multiplier: Integers
    shift: Integers
    rounding: Rounding
    # Double rounding takes its operand to have been shifted left by this much.
    headroom: int = 0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        product, shift = x * self.multiplier, np.asarray(self.shift, np.int64)
        half = 1 << shift >> 1
        match self.rounding:
            case Rounding.NATURAL:
                product += half
            case Rounding.SYMMETRIC:
                product += half - ((product < 0) & (shift > 0))
            case Rounding.TOWARD_ZERO:
                product += (product < 0) * ((1 << shift) - 1)
            case Rounding.DOUBLE | Rounding.DOUBLE_UPWARD:
                first_half = (shift > 31 - self.headroom) * (1 << 30 - self.headroom)
                goes_up = (x >= 0) | (self.rounding is Rounding.DOUBLE_UPWARD)
                product += half + np.where(goes_up, first_half, -first_half)
        product >>= shift
        return product


def wrapped(x: np.ndarray, bits: int) -> np.ndarray:
    """What a signed register of so many bits keeps."""
    return x << 64 - bits >> 64 - bits


def saturated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    return x.clip(limits.min, limits.max)


def shifted_right(x: np.ndarray, amounts: np.ndarray, rounding: Rounding) -> np.ndarray:
    x, amounts = np.broadcast_arrays(x, amounts)
    return Scale(1, amounts, rounding)(x)


def leading_zeros(x: np.ndarray) -> np.ndarray:
    """Of 32 bits."""
    _, length = np.frexp(x & 0xFFFFFFFF)
    return 32 - length.astype(np.int64)


def rounded_quotient(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    counts = np.maximum(counts, 1)
    return np.sign(sums) * ((abs(sums) + counts // 2) // counts)


def interpolated(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A 16-bit table holds 512 bases and slopes. The result has 7 fractional bits."""
    entries = table.view("<i2").reshape(512, 2).astype(np.int64)[(x >> 7) + 256]
    return (entries[..., 0] << 7) + entries[..., 1] * (x & 127)
