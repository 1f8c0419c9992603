"""Running products and extremes, and scatters that reduce. n values take log2(n) steps."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import result_of
from lowerdeck.rewrites.table import REWRITES


def _distances(x: Tensor, dim: int) -> Iterator[int]:
    """1, 2, 4 and so on. Combining each value with the one that far back covers all before it."""
    most = bounds_of(x.shape[dim])[1] if x.ndim else 1
    require(most is not None, "its length has no upper bound")
    return (2**step for step in range(max((most or 0) - 1, 0).bit_length()))


def earlier(x: Tensor, dim: int, distance: int, fill: Any = None) -> Tensor:
    """At each place, the value `distance` before it, or else `fill`, or else the first value."""
    count, shape = x.shape[dim], list(x.shape)
    shape[dim] = distance
    before = x.narrow(dim, 0, 1).expand(shape) if fill is None else x.new_full(shape, fill)
    return aten.slice.Tensor(torch.cat([before, x], dim), dim, 0, count)


@REWRITES.add(aten.cumprod.default, fragile=True)
def running_product_by_doubling(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.to(result_of(aten.cumprod.default, x, dim, dtype=dtype).dtype)
    for distance in _distances(x, dim):
        x = x * earlier(x, dim, distance, 1)
    return x


@REWRITES.add(aten.logcumsumexp.default, for_host=True)
def running_log_sum_by_doubling(x: Tensor, dim: int) -> Tensor:
    for distance in _distances(x, dim):
        x = torch.logaddexp(x, earlier(x, dim, distance, -math.inf))
    return x


@REWRITES.add(aten.cummax.default, aten.cummin.default, for_host=True)
def running_extreme_by_doubling(op: Any, x: Tensor, dim: int) -> list[Tensor]:
    """The index is that of the last value that was the extreme so far, or that is NaN."""
    if x.ndim == 0:
        return [x, torch.tensor(0)]

    def running(combine: Any, values: Tensor) -> Tensor:
        for distance in _distances(values, dim):
            values = combine(values, earlier(values, dim, distance))
        return values

    extremes = running(torch.maximum if op is aten.cummax.default else torch.minimum, x)
    places = torch.arange(x.shape[dim]).reshape(x.shape[dim], *[1] * (x.ndim - dim % x.ndim - 1))
    return [extremes, running(torch.maximum, torch.where((extremes == x) | (x != x), places, 0))]


def _reduced_onto(x: Tensor, dim: int, index: Tensor, values: Tensor, how: str) -> Tensor:
    """`x`, with the product or extreme of the values that go to each place where some do.

    The host's scatter writes in order, so it is enough that the right value comes last.
    """
    count = index.shape[dim]
    if how == "prod":
        index, order = index.topk(count, dim)
        values = values.gather(dim, order)
        for distance in _distances(values, dim):
            is_same = earlier(index, dim, distance, -1) == index
            values = values * torch.where(is_same, earlier(values, dim, distance, 1), 1)
    elif how == "amin" and x.is_floating_point():
        return -_reduced_onto(-x, dim, index, -values, "amax")  # NaN sorts last, and has to win.
    else:
        values, order = values.topk(count, dim, largest=how == "amin")
        index = index.gather(dim, order)
    return x.scatter(dim, index, values)


@REWRITES.add(aten.scatter_reduce.two, for_host=True)
def reducing_scatter_by_sorting(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True
) -> Tensor:
    require(x.ndim and index.ndim and source.ndim, "it has no dimensions")
    index, values = index.long(), source
    for axis, size in enumerate(index.shape):
        values = aten.slice.Tensor(values, axis, 0, size)
    if how in ("sum", "mean"):
        total = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, values)
        if how == "sum":
            return total
        counts = torch.full_like(x, int(include_self))
        counts = counts.scatter_add(dim, index, torch.ones_like(values)).clamp(min=1)
        return total / counts if x.is_floating_point() else total // counts
    if how == "prod" and include_self:
        return x * _reduced_onto(torch.ones_like(x), dim, index, values, how)
    reduced = _reduced_onto(x, dim, index, values, how)
    return (x.maximum if how == "amax" else x.minimum)(reduced) if include_self else reduced


@REWRITES.add(aten.index_reduce.default, for_host=True)
def index_reduce_as_scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True
) -> Tensor:
    require(x.ndim, "it has no dimensions")
    spread = index.reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1)).expand(source.shape)
    return reducing_scatter_by_sorting(x, dim, spread, source, how, include_self)


@REWRITES.add(aten.scatter.reduce, aten.scatter.value_reduce, for_host=True)
def scatter_with_reduction(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full_like(index, source, dtype=x.dtype)
    return reducing_scatter_by_sorting(x, dim, index, source, "sum" if reduce == "add" else "prod")
