"""Advanced indexing, and reductions that also give positions, in terms of simpler ops."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static
from lowerdeck.rewrites.table import REWRITES


@REWRITES.add(aten.max.dim, aten.min.dim)
def extreme_and_its_index(op: Any, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    if op is aten.max.dim:
        return [x.amax(dim, keepdim), x.argmax(dim, keepdim)]
    return [x.amin(dim, keepdim), x.argmin(dim, keepdim)]


def _as_rows(x: Tensor, indices: list[Any]) -> tuple[Tensor, Tensor, list[int], int]:
    """Advanced indexing as one index into rows.

    Returns the rows, the index, the order of `x`'s dimensions in them, and the position that
    PyTorch gives the index's dimensions in its result.
    """
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    masks = any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in dims)
    require(not masks and is_static([x.shape[dim] for dim in dims]), "masks or dynamic sizes")
    flat: Any = None
    for dim in dims:
        index, size = indices[dim], x.shape[dim]
        index = torch.where(index < 0, index + size, index)
        flat = index if flat is None else flat * size + index
    order = dims + [dim for dim in range(x.ndim) if dim not in dims]
    adjacent = dims[-1] - dims[0] == len(dims) - 1
    return x.permute(order).flatten(0, len(dims) - 1), flat, order, dims[0] if adjacent else 0


@REWRITES.add(aten.index.Tensor)
def index_as_rows(x: Tensor, indices: list[Any]) -> Tensor:
    rows, flat, _, position = _as_rows(x, indices)
    taken = rows.index_select(0, flat.reshape(-1)).movedim(0, position)
    return taken.reshape([*taken.shape[:position], *flat.shape, *taken.shape[position + 1 :]])


@REWRITES.add(aten.index_put.default)
def put_as_rows(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    rows, flat, order, position = _as_rows(x, indices)
    before, after = rows.shape[1 : position + 1], rows.shape[position + 1 :]
    values = values.expand([*before, *flat.shape, *after]).reshape(*before, flat.numel(), *after)
    rows = rows.index_put([flat.reshape(-1)], values.movedim(position, 0), accumulate)
    return rows.reshape([x.shape[dim] for dim in order]).movedim(list(range(x.ndim)), order)


@REWRITES.add(aten.index_put.default)
def masked_put_as_where(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    mask, *others = indices
    require(not others and mask.dtype == torch.bool and values.numel() == 1, "not one masked value")
    mask, value = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values.reshape([])
    return torch.where(mask, x + value if accumulate else value, x)


@REWRITES.add(aten.put.default)
def put_as_flat_index(x: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    flat = [each.reshape(each.numel()) for each in (x, index, values)]
    return flat[0].index_put([flat[1]], flat[2], accumulate).reshape(x.shape)


@REWRITES.add(aten.diagonal_scatter.default)
def diagonal_as_flat_index(x: Tensor, values: Tensor, *place: int) -> Tensor:
    require(is_static(x.shape), "its sizes are dynamic")
    index = torch.arange(x.numel()).reshape(x.shape).diagonal(*place)
    return put_as_flat_index(x, index, values.to(x.dtype), False)
