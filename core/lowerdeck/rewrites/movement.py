"""Data movement in terms of reshape, permute, contiguous slices and concatenation."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir.axes import (
    joined_for_permute,
)
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_size
from lowerdeck.ir.tracer import is_constant, static_shape
from lowerdeck.rewrites.table import REWRITES

# A limit on how far one op may grow the graph.
_MAX_PIECES = 64
_REFLECTIONS = [getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)]
_REPLICATIONS = [getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)]


def around(x: Tensor, dim: int) -> Tensor:
    """`x` as [everything before, dim, everything after]."""
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def _resized(x: Tensor, dim: int, size: Any) -> list[Any]:
    return [*x.shape[:dim], size, *x.shape[dim + 1 :]]


@REWRITES.add(aten.slice.Tensor)
def strided_slice_as_reshape(x: Tensor, dim: int, start: int, end: int, step: int) -> Tensor:
    """Fold the axis into rows of `step` and take their first column."""
    require(is_static([x.shape[dim], start, end, step]) and step > 1, "not a fixed strided slice")
    whole = len(range(start, end, step))
    whole -= start + whole * step > x.shape[dim]
    inner = math.prod(x.shape[dim + 1 :])
    rows = x.narrow(dim, start, whole * step).reshape(-1, step * inner)
    taken = rows[:, :inner].reshape(_resized(x, dim, whole))
    last = start + whole * step
    return torch.cat([taken, x.narrow(dim, last, 1)], dim) if last < end else taken


@REWRITES.add(aten.index_select.default, by_cost=True)
def gather_as_slices(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(is_constant(index) and index.numel(), "its indices are computed at run time")
    positions = index.tolist()
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    if step > 0 and positions == list(range(positions[0], positions[-1] + 1, step)):
        return aten.slice.Tensor(x, dim, positions[0], positions[-1] + 1, step)
    runs = [[positions[0], 1]]
    for position in positions[1:]:
        if position == sum(runs[-1]):
            runs[-1][1] += 1
        else:
            runs.append([position, 1])
    require(len(runs) <= _MAX_PIECES, "it would take too many slices")
    return torch.cat([x.narrow(dim, start, length) for start, length in runs], dim)


@REWRITES.add(aten.index_select.default, by_cost=True)
def gather_as_repeats(x: Tensor, dim: int, index: Tensor) -> Tensor:
    size = x.shape[dim]
    require(is_constant(index) and isinstance(size, int) and size, "not fixed")
    times = len(index) // size
    repeated = torch.arange(size).repeat_interleave(times)
    require(1 < times <= _MAX_PIECES and torch.equal(index, repeated), "not an even repetition")
    return torch.cat([around(x, dim)] * times, 2).reshape(_resized(x, dim, len(index)))


@REWRITES.add(*_REFLECTIONS, *_REPLICATIONS)
def padding_as_slices(op: Any, x: Tensor, pad: list[int]) -> Tensor:
    require(is_static(pad), "its padding is dynamic")
    for dim, (before, after) in enumerate(pad_pairs(x.ndim, pad)):
        require(not (before or after) or isinstance(x.shape[dim], int), "it pads a dynamic size")
        if before or after:
            last = x.shape[dim] - 1
            positions = torch.arange(-before, last + 1 + after)
            reflected = last - (last - positions.abs()).abs()
            x = x.index_select(dim, reflected if op in _REFLECTIONS else positions.clamp(0, last))
    return x


@REWRITES.add(aten.constant_pad_nd.default)
def padding_as_cat(x: Tensor, pad: list[int], value: float) -> Tensor:
    static_shape(x)
    for dim, amounts in enumerate(pad_pairs(x.ndim, pad)):
        head, tail = (torch.full(_resized(x, dim, n), value, dtype=x.dtype) for n in amounts)
        x = torch.cat([head, x, tail], dim)
    return x


@REWRITES.add(aten.flip.default)
def flip_as_gather(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        require(isinstance(x.shape[dim], int), "it flips a dynamic size")
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


@REWRITES.add(aten.roll.default)
def roll_as_cat(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    require(dims, "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        require(
            isinstance(size, int) and isinstance(shift, int) and size, "it rolls a dynamic size"
        )
        if kept := -shift % size:
            x = torch.cat([x.narrow(dim, kept, size - kept), x.narrow(dim, 0, kept)], dim)
    return x


@REWRITES.add(aten.expand.default, by_cost=True)
def expand_as_cat(x: Tensor, shape: list[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if not same_size(size, x.shape[dim]):
            require(isinstance(size, int) and 0 < size <= _MAX_PIECES, "too many copies")
            x = torch.cat([x] * size, dim)
    return x


@REWRITES.add(aten.repeat.default)
def repeat_as_cat(x: Tensor, times: list[int]) -> Tensor:
    require(is_static(times) and all(0 < n <= _MAX_PIECES for n in times), "too many copies")
    x = x.reshape([1] * (len(times) - x.ndim) + list(x.shape))
    for dim, count in enumerate(times):
        x = torch.cat([x] * count, dim)
    return x


@REWRITES.add(aten.unfold.default)
def unfold_as_gather(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    require(x.ndim and isinstance(x.shape[dim], int), "it unfolds a dynamic size")
    starts = torch.arange(0, x.shape[dim] - size + 1, step)
    require(size <= _MAX_PIECES, "its window is too long")
    return torch.stack([x.index_select(dim, starts + tap) for tap in range(size)], -1)


@REWRITES.add(aten.im2col.default)
def im2col_as_slices(
    x: Tensor, kernel: list[int], gaps: list[int], pad: list[int], stride: list[int]
) -> Tensor:
    require(math.prod(kernel) <= _MAX_PIECES, "its window is too large")
    x = torch.constant_pad_nd(x, [pad[1], pad[1], pad[0], pad[0]], 0)
    rows, columns = (
        size - gap * (k - 1) for size, gap, k in zip(x.shape[-2:], gaps, kernel, strict=True)
    )
    taps = [
        x[..., i : i + rows : stride[0], j : j + columns : stride[1]].flatten(-2)
        for i in range(0, kernel[0] * gaps[0], gaps[0])
        for j in range(0, kernel[1] * gaps[1], gaps[1])
    ]
    return torch.stack(taps, -2).flatten(-3, -2)


@REWRITES.add(aten.slice_scatter.default)
def slice_scatter_as_cat(
    x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: int
) -> Tensor:
    require(step == 1 and is_static([x.shape[dim], start or 0, end or 0]), "not a fixed range")
    picked = range(x.shape[dim])[start:end]
    head, tail = (
        x.narrow(dim, 0, picked.start),
        aten.slice.Tensor(x, dim, picked.start + len(picked)),
    )
    return torch.cat([head, source.to(x.dtype), tail], dim)


@REWRITES.add(aten.select_scatter.default)
def select_scatter_as_cat(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    require(is_static([x.shape[dim], index]), "not a fixed position")
    index %= x.shape[dim]
    return slice_scatter_as_cat(x, source.unsqueeze(dim), dim, index, index + 1, 1)


@REWRITES.add(aten.permute.default)
def permute_at_lower_rank(x: Tensor, order: list[int]) -> Tensor:
    sizes, shorter = joined_for_permute(x.shape, order)
    require(len(sizes) < x.ndim, "no dimensions can be joined")
    return x.reshape(sizes).permute(shorter).reshape([x.shape[axis] for axis in order])


@REWRITES.add(aten.slice.Tensor)
def slice_at_lower_rank(x: Tensor, dim: int, *bounds: Any) -> Tensor:
    require(x.ndim > 3, "its rank is already low")
    taken = aten.slice.Tensor(around(x, dim), 1, *bounds)
    return taken.reshape(_resized(x, dim, taken.shape[1]))


@REWRITES.add(aten.cat.default)
def cat_at_lower_rank(tensors: list[Tensor], dim: int) -> Tensor:
    require(tensors[0].ndim > 3, "its rank is already low")
    joined = torch.cat([around(x, dim) for x in tensors], 1)
    return joined.reshape(_resized(tensors[0], dim, joined.shape[1]))
