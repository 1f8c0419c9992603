"""Casts, fills and data movement. Each is a few strided copies."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck_runners.baremetal.code import Code, Variable
from lowerdeck_runners.baremetal.kernels import elementwise
from lowerdeck_runners.baremetal.kernels.loops import row_of, rows_from
from lowerdeck_runners.baremetal.kernels.table import LIBRARY, aten
from lowerdeck_runners.baremetal.tensors import Tensor

_COPIES = "ld_copy_*"
_CASTS = "ld_copy_* ld_cast"
_views = torch.ops.aten


@aten("clone.out", "alias_copy.out", "detach_copy.out", functions=_COPIES)
@aten("expand_copy.out", functions=_COPIES)
@aten("_to_copy.out", functions=_CASTS)
@LIBRARY.add("dim_order_ops::_clone_dim_order.out", functions=_COPIES)
@LIBRARY.add("dim_order_ops::_to_dim_order_copy.out", functions=_CASTS)
def copy_first(code: Code, x: Tensor, *rest: Any) -> None:
    """The output's own shape, type and order say all that the other arguments do."""
    code.copy(rest[-1], x)


@aten("copy.out", "fill.Scalar_out", "fill.Tensor_out", functions=_CASTS)
@aten("full.out", "full_like.out", functions=_COPIES)
def copy_second(code: Code, shaped_like: Any, source: Tensor | float, *rest: Any) -> None:
    code.copy(rest[-1], source)


@aten("copy_", functions=_CASTS)
def copy_in_place(code: Code, destination: Tensor, source: Tensor, non_blocking: bool) -> None:
    code.copy(destination, source)


@aten("scalar_tensor.out", functions=_COPIES)
def scalar(code: Code, value: float, out: Tensor) -> None:
    code.copy(out, value)


@aten("zeros.out", "empty.out", functions=_COPIES)
@LIBRARY.add("dim_order_ops::_empty_dim_order.out", functions=_COPIES)
def zeros(code: Code, *arguments: Any) -> None:
    code.copy(arguments[-1], 0)


@aten("ones.out", functions=_COPIES)
def ones(code: Code, size: Any, out: Tensor) -> None:
    code.copy(out, 1)


@aten("arange.out", "arange.start_out", functions=_COPIES)
def arange(code: Code, *arguments: Any) -> None:
    *bounds, out = arguments
    start, _, step = bounds if len(bounds) == 3 else (0, None, 1)
    exact = torch.int64 if isinstance(start + step, int) else torch.float64
    values = torch.arange(out.numel, dtype=exact) * step + start
    code.copy(out, Tensor.constant(values.to(out.dtype)))


@aten("view_copy.out", functions=_COPIES)
def reshape(code: Code, x: Tensor, size: Any, out: Tensor) -> None:
    with code.result(out, out.dtype, dense=True) as result:
        code.copy(result.reshape(x.shape), x)


def _view(op: Any, code: Code, x: Tensor, *arguments: Any) -> None:
    *options, out = arguments
    if op is _views.select and isinstance(options[1], Variable):
        require(options[0] == 0, "its index varies, and is not of the first dimension")
        return code.copy(out, row_of(code, x, options[1]))
    if op is _views.slice and isinstance(options[1], Variable):
        require(options[3] == 1, "its start varies, and it has a step")
        return code.copy(out, rows_from(code, x, options[0], options[1], out.shape[options[0]]))
    views = op(x.meta(), *options)
    pairs = zip(out, views, strict=True) if isinstance(out, list) else [(out, views)]
    for part, view in pairs:
        code.copy(part, x.viewed_as(view))


for _kernel, _op in {
    "permute_copy.out": _views.permute,
    "transpose_copy.int_out": _views.transpose,
    "t_copy.out": _views.t,
    "slice_copy.Tensor_out": _views.slice,
    "select_copy.int_out": _views.select,
    "narrow_copy.out": _views.narrow,
    "squeeze_copy.dim_out": _views.squeeze,
    "squeeze_copy.dims_out": _views.squeeze,
    "unsqueeze_copy.out": _views.unsqueeze,
    "diagonal_copy.out": _views.diagonal,
    "unfold_copy.out": _views.unfold,
    "split_copy.Tensor_out": _views.split,
    "split_with_sizes_copy.out": _views.split_with_sizes,
    "unbind_copy.int_out": _views.unbind,
}.items():
    aten(_kernel, functions=_COPIES)(functools.partial(_view, _op))


@aten("as_strided_copy.out", functions=_COPIES)
def as_strided(code: Code, x: Tensor, size: Any, strides: Any, start: Any, out: Tensor) -> None:
    last = (start or 0) + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
    require(last < x.numel or not out.numel, "it reads beyond its input")
    code.copy(out, x.view(torch.as_strided, size, strides, start or 0))


def _scatter(op: Any, code: Code, x: Tensor, source: Tensor, *arguments: Any) -> None:
    *options, out = arguments
    code.copy(out, x)
    code.copy(out.view(op, *options), source)


aten("slice_scatter.out", functions=_COPIES)(functools.partial(_scatter, _views.slice))
aten("select_scatter.out", functions=_COPIES)(functools.partial(_scatter, _views.select))


@aten("cat.out", functions=_CASTS)
def cat(code: Code, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
    start = 0
    for part in (x for x in tensors if x.numel):
        code.copy(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@aten("stack.out", functions=_CASTS)
def stack(code: Code, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
    for index, part in enumerate(tensors):
        code.copy(out.view(torch.select, dim, index), part)


@aten("flip.out", functions=_COPIES)
def flip(code: Code, x: Tensor, dims: Sequence[int], out: Tensor) -> None:
    code.copy(out, x.flip(dims))


@aten("repeat.out", functions=_COPIES)
def repeat(code: Code, x: Tensor, times: Sequence[int], out: Tensor) -> None:
    shape = [1] * (len(times) - x.ndim) + list(x.shape)
    tiled = [n for pair in zip(times, shape, strict=True) for n in pair]
    code.copy(out.reshape(tiled), x.reshape([n for size in shape for n in (1, size)]))


@aten("roll.out", functions=_COPIES)
def roll(code: Code, x: Tensor, shifts: Sequence[int], dims: Sequence[int], out: Tensor) -> None:
    if not dims:
        with code.result(out, out.dtype, dense=True) as result:
            roll(code, code.reshaped(x, [x.numel]), shifts, [0], result.reshape([x.numel]))
        return
    pieces = [(out, x)]
    for dim, size in enumerate(x.shape if x.numel else ()):
        cut = sum(n for n, axis in zip(shifts, dims, strict=True) if axis % x.ndim == dim) % size
        spans = [(0, size - cut, cut), (cut, 0, size - cut)] if cut else [(0, 0, size)]
        pieces = [
            (to.narrow(dim, there, length), source.narrow(dim, here, length))
            for (to, source), (there, here, length) in itertools.product(pieces, spans)
        ]
    for to, source in pieces:
        code.copy(to, source)


def _shuffled(deep: Tensor, wide: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Views of the two sides of a pixel shuffle, in which equal positions correspond."""
    *batch, _, height, width = deep.shape
    channels = wide.shape[-3]
    blocks = deep.reshape([*batch, channels, factor, factor, height, width])
    pixels = wide.reshape([*batch, channels, height, factor, width, factor])
    return blocks.view(torch.movedim, (-4, -3), (-3, -1)), pixels


@aten("pixel_shuffle.out", functions=_COPIES)
def pixel_shuffle(code: Code, x: Tensor, factor: int, out: Tensor) -> None:
    code.copy(*reversed(_shuffled(x, out, factor)))


@aten("pixel_unshuffle.out", functions=_COPIES)
def pixel_unshuffle(code: Code, x: Tensor, factor: int, out: Tensor) -> None:
    code.copy(*_shuffled(out, x, factor))


@aten("constant_pad_nd.out", functions=_COPIES)
def constant_pad(code: Code, x: Tensor, pad: Sequence[int], value: float, out: Tensor) -> None:
    for dim, (before, _) in enumerate(pad_pairs(x.ndim, pad)):
        start = min(max(before, 0), out.shape[dim])
        skipped = min(max(-before, 0), x.shape[dim])
        length = min(x.shape[dim] - skipped, out.shape[dim] - start)
        code.copy(out.narrow(dim, 0, start), value)
        code.copy(out.narrow(dim, start + length, out.shape[dim] - start - length), value)
        out, x = out.narrow(dim, start, length), x.narrow(dim, skipped, length)
    code.copy(out, x)


def _edge_pad(reflect: bool, code: Code, x: Tensor, pad: Sequence[int], out: Tensor) -> None:
    """Each dimension has a part before, inside and after the input: one copy for each mix."""
    choices = []
    for size, total, (before, _) in zip(x.shape, out.shape, pad_pairs(x.ndim, pad), strict=True):
        spans = []
        for low, high, edge in ((-math.inf, 0, 0), (0, size, None), (size, math.inf, size - 1)):
            first, end = int(max(low, -before)), int(min(high, total - before))
            if first < end and edge is None:
                spans.append((first + before, end - first, first, end - first, False))
            elif first < end and edge is not None:
                source = (2 * edge - end + 1, end - first) if reflect else (edge, 1)
                spans.append((first + before, end - first, *source, reflect))
        choices.append(spans)
    for mix in itertools.product(*choices):
        to, part = out, x
        for dim, (there, length, here, taken, _) in enumerate(mix):
            to, part = to.narrow(dim, there, length), part.narrow(dim, here, taken)
        code.copy(to, part.flip([dim for dim, span in enumerate(mix) if span[-1]]))


for _rank in (1, 2, 3):
    aten(f"reflection_pad{_rank}d.out", functions=_COPIES)(functools.partial(_edge_pad, True))
    aten(f"replication_pad{_rank}d.out", functions=_COPIES)(functools.partial(_edge_pad, False))


@aten("tril.out", functions="ld_where_*")
def tril(code: Code, x: Tensor, diagonal: int, out: Tensor) -> None:
    kept = torch.ones(x.shape[-2:], dtype=torch.bool).tril(diagonal)
    elementwise.where(code, Tensor.constant(kept), x, 0, out)
