"""Rewrites that suit XNNPACK alone. They are tried before the shared ones."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_size
from lowerdeck.ir.tracer import is_constant
from lowerdeck.rewrites.convolution import pad_axis
from lowerdeck.rewrites.movement import around

_own = shared.Rewrites()
_CUMSUM_BLOCK = 8
_LONGEST_MEDIAN = 49
# From here on, every float32 is a whole number.
_WHOLE = 2.0**23
_LARGEST_SPLIT = 2.0**114


@_own.add(aten.mean.dim)
def mean_as_linear(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Needs no reshape, which XNNPACK cannot do with two dynamic dimensions."""
    require(not is_static(x.shape) and is_static([x.shape[dim] for dim in dims]), "no gain")
    for dim in dims:
        weight = torch.full([1, x.shape[dim]], 1 / x.shape[dim], dtype=x.dtype)
        x = torch.nn.functional.linear(x.movedim(dim, -1), weight).movedim(-1, dim)
    return x


@_own.add(aten.expand.default, fragile=True, by_cost=True)
def expand_as_product(x: Tensor, shape: list[int]) -> Tensor:
    """XNNPACK has no broadcast of its own, but its multiply does broadcast."""
    grown = [1 if same_size(new, old) else new for new, old in zip(shape, x.shape, strict=True)]
    require(is_static(grown) and not is_constant(x), "it grows to a dynamic size")
    for dim, size in enumerate(grown):
        if size > 1:
            x = x * torch.ones(size, *[1] * (x.ndim - dim - 1), dtype=x.dtype)
    return x


@_own.add(aten.cat.default)
def cat_in_fives(tensors: list[Tensor], dim: int) -> Tensor:
    require(len(tensors) > 5, "few enough already")
    while len(tensors) > 1:
        tensors = [
            torch.cat(tensors[start : start + 5], dim) for start in range(0, len(tensors), 5)
        ]
    return tensors[0]


def _rows_to_add(x: Tensor, dim: int, dtype: Any) -> Tensor:
    """A product with a triangle of ones would turn all that precedes an infinity into NaN."""
    require(x.is_floating_point() and dtype in (None, x.dtype) and x.ndim, "it does not add floats")
    require(is_static(x.shape) and x.numel(), "it has no fixed count of elements")
    return around(x, dim % x.ndim)


@_own.add(aten.cumsum.default, fragile=True, by_cost=True)
def cumsum_as_additions(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _running_sums(_rows_to_add(x, dim, dtype)).reshape(x.shape)


@_own.add(aten.cumsum.default, fragile=True, by_cost=True)
def cumsum_by_doubling(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    _, size, after = (rows := _rows_to_add(x, dim, dtype)).shape
    # XNNPACK would pad and slice one element at a time, if a unit axis came last.
    rows = rows.flatten(1)
    for step in (2**n for n in range((size - 1).bit_length())):
        rows = rows + pad_axis(rows[:, : (size - step) * after], 1, step * after, 0)
    return rows.reshape(x.shape)


def _running_sums(x: Tensor) -> Tensor:
    """Along the middle of three axes: within every block at once, and then over their totals."""
    before, size, after = x.shape
    width = min(size, _CUMSUM_BLOCK)
    blocks = math.ceil(size / width)
    x = pad_axis(x, 1, 0, blocks * width - size).reshape(before * blocks, width, after)
    sums = list(itertools.accumulate(x.transpose(0, 1).reshape(width, -1).split(1)))
    y = torch.cat(sums)
    if blocks > 1:
        totals = sums[-1].reshape(before, blocks, after)[:, :-1]
        y = y + pad_axis(_running_sums(totals), 1, 1, 0).reshape(1, -1)
    y = y.reshape(width, before * blocks, after).transpose(0, 1)
    return y.reshape(before, blocks * width, after)[:, :size]


@_own.add(aten.median.dim, fragile=True)
def median_by_sorting_network(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """It gives no positions. The comparisons that the median does not need are dead code."""
    require(x.is_floating_point() and x.ndim > 1, "it does not compare rows of floats")
    size = x.shape[dim]
    require(isinstance(size, int) and 1 < size <= _LONGEST_MEDIAN, "it compares too many")
    x = x.movedim(dim, 0)
    rows = list(x.split(1))
    for low, high in _merge_exchanges(size):
        rows[low], rows[high] = rows[low].minimum(rows[high]), rows[low].maximum(rows[high])
    # The median of a NaN is NaN, which minimum and maximum may drop.
    median = rows[(size - 1) // 2] + x.clamp(-1, 1).mean(0, keepdim=True) * 0
    return [median.movedim(0, dim) if keepdim else median.squeeze(0)]


def _merge_exchanges(size: int) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, in order."""
    for level in range((size - 1).bit_length()):
        run = 2**level
        for gap in (run >> n for n in range(level + 1)):
            for low in range(gap % run, size - gap):
                leads = (low - gap % run) % (2 * gap) < gap
                if leads and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


# XNNPACK has no booleans, so the rewrites below choose by arithmetic, which is exact in fp32.


def _require_fp32(x: Tensor) -> None:
    require(x.dtype == torch.float32, "it is not float32")


@_own.add(aten.threshold.default, fragile=True)
def threshold_as_product(x: Tensor, bound: Any, value: Any) -> Tensor:
    _require_fp32(x)
    finite = all(isinstance(n, int | float) and math.isfinite(n) for n in (bound, value))
    require(finite, "its numbers are not finite")
    if bound == value:
        return x.clamp(min=bound)
    above = (x - bound).clamp(0, 1).ceil()
    kept = x.clamp(min=bound) * above
    return kept if value == 0 else kept + (1 - above) * value


@_own.add(aten.round.default, fragile=True)
def round_by_overflow(x: Tensor) -> Tensor:
    """Adding a number with no bits to spare makes the processor round, with ties to even."""
    _require_fp32(x)
    near = x.clamp(-_WHOLE, _WHOLE)
    shift = (near * (8 * _WHOLE)).clamp(-_WHOLE, _WHOLE)
    return x + (((near + shift) - shift) - near)


def _in_halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Veltkamp's split: two numbers of 12 bits that add up to `x`, so their products are exact."""
    near = x.clamp(-_LARGEST_SPLIT, _LARGEST_SPLIT)
    spread = near * (2**12 + 1)
    high = spread - (spread - near)
    return high, x - high


@_own.add(aten.div.Tensor_mode, fragile=True)
def rounded_division_as_floor(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    """1 / 0.1 rounds up to 10, and yet 1 // 0.1 is 9. The exact remainder's sign tells."""
    _require_fp32(a)
    if rounding_mode == "trunc":
        return (a / b).trunc()
    floor = (a / b).floor()
    # A huge dividend is halved, so that no product below overflows.
    scale = 1 - (a.abs() - _LARGEST_SPLIT).clamp(0, 0.5)
    largest = torch.finfo(a.dtype).max
    b, left = b.clamp(-largest, largest), a * scale
    times = _in_halves(floor.clamp(-2 * _WHOLE, 2 * _WHOLE) * scale)
    for count, part in itertools.product(times, _in_halves(b)):
        if not is_constant(part) or part.any():
            left = left - count * part
    # The factor keeps a tiny remainder from vanishing, and fp16 from taking these ops.
    return floor + (left * _LARGEST_SPLIT / b.clamp(-1, 1)).clamp(-1, 0).floor()


REWRITES = shared.REWRITES.extended_with(_own)
