"""Gathers, scatters and resizing. An index out of range stops the run, and touches nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.errors import require
from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.kernels.elementwise import apply, where
from lowerdeck_runners.baremetal.kernels.table import SUFFIXES, aten, float_type, working_type
from lowerdeck_runners.baremetal.tensors import Tensor

_GATHERS, _SCATTERS = "ld_gather_*", "ld_copy_* ld_scatter_*"


def _axis(code: Code, size: int, step: int, wraps: bool = False) -> str:
    return code.declare("ld_indexed_axis", [(size, step, -size if wraps else 0)])


def _ranked(*tensors: Tensor) -> list[Tensor]:
    return [x if x.ndim else x.reshape([1]) for x in tensors]


def _pinned(x: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """`x` cropped to `shape`, and standing still along `dim`, where an index moves it."""
    strides = tuple(0 if k == dim % x.ndim else stride for k, stride in enumerate(x.strides))
    return Tensor(x.memory, x.offset, x.dtype, tuple(shape), strides)


def _take(code: Code, x: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    options = _axis(code, x.shape[dim], x.steps[dim])
    operands = (out, _pinned(x, dim, out.shape), code.typed(index, torch.int64))
    code.walk(f"ld_gather_{out.dtype.itemsize}", *operands, options=options)


@aten("gather.out", functions=_GATHERS)
def gather(code: Code, x: Tensor, dim: int, index: Tensor, sparse: bool, out: Tensor) -> None:
    x, index, out = _ranked(x, index, out)
    _take(code, x, dim, index, out)


@aten("index_select.out", functions=_GATHERS)
def index_select(code: Code, x: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    x, out = _ranked(x, out)
    if out.numel:
        _take(code, x, dim, index.along(dim, x.ndim), out)


@aten("embedding.out", functions=_GATHERS)
def embedding(code: Code, table: Tensor, indices: Tensor, *rest: Any) -> None:
    with code.result(rest[-1], table.dtype, dense=True) as result:
        rows = result.reshape([indices.numel, table.shape[1]])
        index_select(code, table, 0, code.reshaped(indices, [indices.numel]), rows)


def _put(code: Code, out: Tensor, index: Tensor, source: Tensor, axis: str, add: bool) -> None:
    """Rows are not reordered, so the last of several writes to one place wins, as in PyTorch."""
    name = f"ld_scatter_add_{SUFFIXES[out.dtype]}" if add else f"ld_scatter_{out.dtype.itemsize}"
    code.walk(name, out, code.typed(source, out.dtype), index, options=axis, lanes=True)


def _scatter(
    code: Code, x: Tensor, dim: int, index: Tensor, source: Any, out: Tensor, add: bool
) -> None:
    dtype = working_type(out.dtype) if add else out.dtype
    x, index, out, source = _ranked(x, index, out, code.typed(source, dtype))
    for k, size in enumerate(index.shape if source.numel > 1 else ()):
        source = source.narrow(k, 0, size)
    with code.result(out, dtype) as result:
        code.copy(result, x)
        axis = _axis(code, result.shape[dim], result.steps[dim])
        positions = code.typed(index, torch.int64)
        _put(code, _pinned(result, dim, index.shape), positions, source, axis, add)


@aten("scatter.src_out", "scatter.value_out", functions=_SCATTERS)
def scatter(code: Code, x: Tensor, dim: int, index: Tensor, source: Any, out: Tensor) -> None:
    _scatter(code, x, dim, index, source, out, add=False)


@aten("scatter_add.out", functions=_SCATTERS)
def scatter_add(code: Code, x: Tensor, dim: int, index: Tensor, source: Any, out: Tensor) -> None:
    _scatter(code, x, dim, index, source, out, add=True)


def _advanced(code: Code, x: Tensor, indices: Sequence[Any]) -> tuple[Tensor, Tensor, str]:
    """`x[indices]` as a pinned view of `x`, one index in elements, and that index's axis."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(not any(map(_is_mask, given.values())), "a mask makes a size depend on the data")
    picked = torch.broadcast_shapes(*(index.shape for index in given.values()))
    joined = code.scratch(picked, torch.int64)
    code.copy(joined, 0)
    for dim, index in given.items():
        axis = _axis(code, x.shape[dim], x.strides[dim], wraps=True)
        code.walk("ld_join_index", joined, code.typed(index, torch.int64), options=axis)
    # The indexed dimensions stay where they were if they are adjacent, and come first otherwise.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    axes = [(x.shape[dim], x.strides[dim]) for dim in range(x.ndim) if dim not in given]
    trailing = len(axes) - first
    axes[first:first] = [(size, 0) for size in picked]
    shape, strides = zip(*(axes or [(1, 0)]), strict=True)
    view = Tensor(x.memory, x.offset, x.dtype, shape, strides)
    return view, joined.reshape([*picked, *[1] * trailing]), _axis(code, x.numel, x.dtype.itemsize)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


@aten("index.Tensor_out", functions=f"{_GATHERS} ld_join_index")
def index(code: Code, x: Tensor, indices: Sequence[Any], out: Tensor) -> None:
    view, joined, axis = _advanced(code, x, indices)
    code.walk(f"ld_gather_{out.dtype.itemsize}", *_ranked(out), view, joined, options=axis)


@aten("index_put.out", functions=f"{_SCATTERS} ld_join_index")
def index_put(code: Code, x: Tensor, indices: Any, values: Tensor, add: bool, out: Tensor) -> None:
    given = [(dim, item) for dim, item in enumerate(indices) if item is not None]
    dim, mask = given[0]
    if len(given) == 1 and _is_mask(mask) and values.numel == 1 and not add:
        spread = mask.reshape([*mask.shape, *[1] * (x.ndim - dim - mask.ndim)])
        where(code, spread, values.reshape([]), x, out)
        return
    with code.result(out, working_type(out.dtype) if add else out.dtype) as result:
        code.copy(result, x)
        view, joined, axis = _advanced(code, result, indices)
        values = values.reshape(values.shape[max(values.ndim - view.ndim, 0) :])
        _put(code, view, joined, values, axis, add)


@aten("index_put_", functions=f"{_SCATTERS} ld_join_index")
def index_put_in_place(code: Code, x: Tensor, indices: Any, values: Tensor, add: bool) -> None:
    index_put(code, x, indices, values, add, x)


@aten("upsample_nearest2d.vec_out", functions=_GATHERS)
def upsample_nearest(code: Code, x: Tensor, size: Any, scales: Any, out: Tensor) -> None:
    """PyTorch resizes a picture of positions, which says where each pixel comes from."""
    height, width = x.shape[2:]
    grids = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    rows, columns = F.interpolate(torch.stack(grids)[None].float(), size, scales)[0].long()
    wide = code.scratch([*x.shape[:3], out.shape[3]], x.dtype)
    index_select(code, x, 3, Tensor.constant(columns[0]), wide)
    index_select(code, wide, 2, Tensor.constant(rows[:, 0]), out)


@aten("upsample_bilinear2d.vec_out", functions="ld_gather_4 ld_mul_f32 ld_multiply_add_f32")
def upsample_bilinear(
    code: Code, x: Tensor, size: Any, corners: bool, scales: Any, out: Tensor
) -> None:
    dtype = float_type(out.dtype)
    with code.result(out, dtype) as result:
        wide = code.scratch([*x.shape[:3], out.shape[3]], dtype)
        for dim, source, target in ((3, code.typed(x, dtype), wide), (2, wide, result)):
            length = source.shape[dim]
            positions = _sampled(length, target.shape[dim], corners, scales and scales[dim - 2])
            lower = positions.long().clamp(max=length - 1)
            share = (positions - lower).clamp(0, 1)
            upper = code.scratch(target.shape, dtype)
            index_select(code, source, dim, Tensor.constant(lower), target)
            index_select(
                code, source, dim, Tensor.constant((lower + 1).clamp(max=length - 1)), upper
            )
            apply(code, "mul", target, target, Tensor.constant(1 - share).along(dim, 4))
            code.walk("ld_multiply_add_f32", target, upper, Tensor.constant(share).along(dim, 4))


def _sampled(length: int, count: int, corners: bool, scale: float | None) -> torch.Tensor:
    steps = torch.arange(count, dtype=torch.float32)
    if corners or length == count:
        return steps * ((length - 1) / max(count - 1, 1))
    return ((steps + 0.5) * (1 / scale if scale else length / count) - 0.5).clamp(min=0)
