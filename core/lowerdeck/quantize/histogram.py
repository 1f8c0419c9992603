"""Counts a value's elements in equal bins, over a range that grows to hold all that it sees."""

import numpy as np
import torch
from torch import Tensor

from lowerdeck.util.pieces import flat_pieces

BINS = 2048
# Outside these widths of range, finding an element's bin could overflow float32.
_NARROWEST, _WIDEST = 1e-30, 1e30


class Histogram:
    """torchao's observer does the same, several times more slowly."""

    def __init__(self) -> None:
        self.counts = np.zeros(BINS)
        self._range: tuple[float, float] | None = None

    def add(self, values: Tensor, low: float, high: float) -> None:
        """The range holds `values`, and every range that was given before."""
        if self._range not in (None, (low, high)):
            self._spread_over(low, high)
        self._range, width = (low, high), high - low
        if not width:
            self.counts[0] += values.numel()
            return
        dtype = torch.float32 if _NARROWEST < width < _WIDEST else torch.float64
        for piece in flat_pieces(values):
            bins = (piece.to(dtype) - low).mul_(BINS / width).clamp_(0, BINS - 1).short()
            self.counts += torch.bincount(bins, minlength=BINS).numpy()

    def _spread_over(self, low: float, high: float) -> None:
        """The elements of an old bin are taken to lie evenly within it."""
        assert self._range is not None
        first, last = ((edge - low) * BINS / (high - low) for edge in self._range)
        old = np.linspace(first, last, BINS + 1)
        below = np.append(0, self.counts.cumsum())
        inner = np.interp(np.arange(1, BINS), old, below, left=0)
        self.counts = np.diff(inner, prepend=0, append=below[-1])
