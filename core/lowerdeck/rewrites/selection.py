"""Sorting and lookup ops that ExecuTorch has no kernel for, in terms of those that it has."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import same_size
from lowerdeck.rewrites.scans import earlier
from lowerdeck.rewrites.table import REWRITES

_SUM, _MEAN = 0, 1


def _only_value(x: Tensor) -> list[Tensor]:
    """A tensor with no dimensions is its own first, last and middle value."""
    return [x, torch.tensor(0)]


@REWRITES.add(aten.kthvalue.default)
def kth_value_by_top_k(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    if x.ndim == 0:
        return _only_value(x)
    picked = [part.narrow(dim, k - 1, 1) for part in x.topk(k, dim, largest=False)]
    return picked if keepdim else [part.squeeze(dim) for part in picked]


@REWRITES.add(aten.median.dim)
def median_by_top_k(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    if x.ndim == 0:
        return _only_value(x)
    require(not same_size(x.shape[dim], 0), "it has no values")
    values, indices = kth_value_by_top_k(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    if x.is_floating_point():
        # PyTorch's median is the first NaN, if there is one.
        has_nan, first_nan = x.isnan().to(x.dtype).max(dim, keepdim)
        values = torch.where(has_nan > 0, torch.nan, values)
        indices = torch.where(has_nan > 0, first_nan, indices)
    return [values, indices]


@REWRITES.add(aten.median.default)
def whole_median_by_top_k(x: Tensor) -> Tensor:
    return median_by_top_k(x.reshape(-1), 0, False)[0]


@REWRITES.add(aten.sort.default)
def sort_by_top_k(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    if x.ndim == 0:
        return _only_value(x)
    return list(x.topk(x.shape[dim], dim, largest=descending))


@REWRITES.add(aten.sort.stable, for_host=True)
def stable_sort_by_top_k(
    x: Tensor, stable: bool | None, dim: int = -1, descending: bool = False
) -> list[Tensor]:
    """`topk` leaves equal values in any order, so each run of them is sorted again, by position."""
    values, order = sort_by_top_k(x, dim, descending)
    if not (stable and x.ndim) or same_size(x.shape[dim], 0):
        return [values, order]
    count, before = x.shape[dim], earlier(values, dim, 1, 0)
    starts_run = (values != before) & ((values == values) | (before == before))
    runs = starts_run.long().cumsum(dim) * count
    return [values, (runs + order).topk(count, dim, largest=False)[0] - runs]


@REWRITES.add(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_as_masked_sum(
    table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> list[Any]:
    """Only the first output is given: the others serve the backward pass."""
    _, mode, _, sample_weights, has_last_offset, padding_index = options
    positions = torch.arange(indices.shape[0])
    starts = offsets[:-1] if has_last_offset else offsets
    ends = torch.cat([starts[1:], torch.full([1], indices.shape[0], dtype=offsets.dtype)])
    members = (positions >= starts[:, None]) & (positions < ends[:, None])
    if padding_index >= 0:
        members = members & (indices != padding_index)
    rows = torch.embedding(table, indices)
    if mode not in (_SUM, _MEAN):
        largest = torch.where(members[..., None], rows, -torch.inf).amax(1)
        return [torch.where(members.any(1, keepdim=True), largest, 0)]
    shares = members.to(table.dtype)
    if mode == _MEAN:
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    if has_last_offset and padding_index < 0:
        # The last offset ought to be the end. If it is not, PyTorch stops only the sum there.
        shares = shares * (positions < offsets[-1:])
    return [(shares if sample_weights is None else shares * sample_weights) @ rows]
