"""Searching, counting and finding distinct values, in terms of sorting, gathers and scatters."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.lengths import cut_to
from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.nodes import aten, shape_of
from lowerdeck.ir.tracer import current_tracer, static_shape
from lowerdeck.rewrites.scans import earlier
from lowerdeck.rewrites.table import REWRITES


@REWRITES.add(aten.searchsorted.Tensor, aten.searchsorted.Scalar, for_host=True)
def binary_search(
    edges: Tensor,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = edges if sorter is None else edges.gather(-1, sorter)
    x = x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.result_type(edges, x))
    count, most = edges.shape[-1], bounds_of(edges.shape[-1])[1]
    require(most is not None, "its edges have no upper bound")
    wanted = x.reshape(x.numel()) if edges.ndim == 1 else x
    found, end = (torch.full(wanted.shape, each) for each in (0, count))
    for _ in range((most or 0).bit_length()):
        middle = (found + end) // 2
        edge = edges.gather(-1, middle.clamp(max=count - 1))
        # As PyTorch asks, so that a NaN goes last.
        is_past = edge > wanted if right or side == "right" else edge >= wanted
        is_past = is_past | (found == end)
        found, end = torch.where(is_past, found, middle + 1), torch.where(is_past, middle, end)
    return found.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@REWRITES.add(aten.bucketize.Tensor, for_host=True)
def bucketize_by_search(x: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return binary_search(edges, x, **options)


@REWRITES.add(aten.histc.default, for_host=True)
def histogram_by_scatter(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    values = x.reshape(x.numel()).to(x.dtype if x.is_floating_point() else torch.float32)
    if low == high:
        low, high = values.amin(0, True), values.amax(0, True)
        low, high = low - (low == high).to(low.dtype), high + (low == high).to(low.dtype)
    inside = (values >= low) & (values <= high)
    places = torch.where(inside, (values - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=x.dtype).scatter_add(0, places, inside.to(x.dtype))


@REWRITES.add(aten.bincount.default, for_host=True)
def bincount_by_scatter(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    """A value past the bound of the result's length fails as an index."""
    (length,) = shape_of(current_tracer().like)
    most, x = bounds_of(length)[1] or 0, x.long()
    require(most or isinstance(length, int), "its length has no upper bound")
    added = torch.ones_like(x) if weights is None else weights
    added = added if weights is None or added.dtype is torch.float32 else added.double()
    counts = torch.zeros(most, dtype=added.dtype).scatter_add(0, x, added)
    if isinstance(length, int):
        return counts
    last = torch.cat([x, torch.tensor([least - 1])]).amax(0, True)
    return counts.masked_select(torch.arange(most) <= last)


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of equal neighbours: the first of each run, each value's run, and each run's length."""
    starts = (x != earlier(x, 0, 1, 0)) | (torch.arange(x.shape[0]) == 0)
    firsts, runs = x.masked_select(starts), starts.long().cumsum(0) - 1
    lengths = torch.zeros_like(runs).scatter_add(0, runs, torch.ones_like(runs))
    return firsts, runs, cut_to(lengths, 0, firsts.shape[0])


def _if_wanted(results: list[Tensor], *wanted: bool) -> list[Tensor]:
    pairs = zip(results, (True, *wanted), strict=True)
    return [x if is_wanted else torch.zeros(0, dtype=torch.int64) for x, is_wanted in pairs]


@REWRITES.add(aten._unique2.default, for_host=True)
def unique_by_sorting(x: Tensor, is_sorted: bool, *wanted: bool) -> list[Tensor]:
    values, order = x.reshape(x.numel()).sort()
    firsts, runs, lengths = _runs(values)
    return _if_wanted([firsts, runs.scatter(0, order, runs).reshape(x.shape), lengths], *wanted)


@REWRITES.add(aten.unique_consecutive.default, for_host=True)
def unique_neighbours(x: Tensor, has_inverse: bool, has_counts: bool, dim: Any) -> list[Tensor]:
    require(dim is None or x.ndim == 1, "it compares whole slices")
    firsts, runs, lengths = _runs(x.reshape(x.numel()))
    return _if_wanted([firsts, runs.reshape(x.shape), lengths], has_inverse, has_counts)


@REWRITES.add(aten.isin.Tensor_Tensor, for_host=True)
def isin_by_search(x: Tensor, members: Tensor, invert: bool = False, **_: Any) -> Tensor:
    require(bounds_of(members.numel())[0], "it may have no members")
    members = members.reshape(members.numel()).to(torch.result_type(x, members)).sort()[0]
    nearest = members[binary_search(members, x).clamp(max=members.shape[0] - 1)]
    return nearest != x if invert else nearest == x


@REWRITES.add(aten.mode.default, for_host=True)
def mode_by_sorting(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The least of the most frequent values, and its last position."""
    if x.ndim == 0:
        return [x, torch.tensor(0)]
    values, order = x.movedim(dim, -1).sort(dim=-1, stable=True)
    so_far = torch.arange(values.shape[-1]) - binary_search(values, values)
    best = so_far.argmax(-1, keepdim=True)
    found = [each.gather(-1, best) for each in (values, order)]
    return [each.movedim(-1, dim) if keepdim else each.squeeze(-1) for each in found]


@REWRITES.add(aten.nonzero_static.default, for_host=True)
def nonzero_by_scatter(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    shape, is_set = static_shape(x), (x != 0).reshape(-1)
    require(shape, "it has no dimensions")
    rows = torch.where(is_set, is_set.long().cumsum(0) - 1, size).clamp(max=size)
    flat = torch.full([size + 1], -1).scatter(0, rows, torch.arange(math.prod(shape)))[:size, None]
    steps = torch.tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return torch.where(flat < 0, fill_value, flat // steps % torch.tensor(shape))
