"""Any convolution in terms of a plain 2-D one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_list
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import is_constant
from lowerdeck.rewrites.table import REWRITES

# Past this, one convolution for each group makes more ops than it is worth.
_MAX_SPLIT_GROUPS = 32


@dataclass(frozen=True)
class Conv:
    """Everything about a convolution but its input."""

    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def __call__(self, x: Tensor) -> Tensor:
        return aten.convolution.default(x, *vars(self).values())

    def with_axes(self, change: Callable[[list[int], int], list[int]]) -> "Conv":
        """Change each per-axis option, given it and its neutral value."""
        neutral = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        changed: dict[str, Any] = {k: change(list(getattr(self, k)), n) for k, n in neutral.items()}
        return replace(self, **changed)


def conv_rewrite(function: Callable[[Tensor, Conv], Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def rewrite(x: Tensor, *options: Any) -> Tensor:
        return function(x, Conv(*options))

    return rewrite


def pad_axis(x: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    pairs = [(before, after) if axis == dim % x.ndim else (0, 0) for axis in range(x.ndim)]
    return torch.constant_pad_nd(x, pad_list(pairs), value)


def spread(x: Tensor, dim: int, stride: int) -> Tensor:
    """Put `stride - 1` zeros after each element along `dim`, working at rank 3."""
    if stride == 1:
        return x
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    rows = pad_axis(x.reshape(-1, 1, after.numel()), 1, 0, stride - 1)
    return rows.reshape(*before, size * stride, *after)


def _as_plain_axis(x: Tensor, dim: int, conv: Conv, axis: int) -> Tensor:
    """Prepare one axis so that a flipped kernel at stride 1 does the transposed convolution."""
    stride, padding = conv.stride[axis], conv.padding[axis]
    reach = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) - padding
    return pad_axis(
        spread(x, dim, stride), dim, reach, reach + conv.output_padding[axis] - stride + 1
    )


@REWRITES.add(aten.convolution.default)
@conv_rewrite
def conv1d_as_conv2d(x: Tensor, conv: Conv) -> Tensor:
    require(x.ndim == 3, "not a 1-D convolution")
    flat = conv.with_axes(lambda values, neutral: [neutral, *values])
    return replace(flat, weight=conv.weight.unsqueeze(2))(x.unsqueeze(2)).squeeze(2)


@REWRITES.add(aten.convolution.default)
@conv_rewrite
def conv3d_as_conv2d(x: Tensor, conv: Conv) -> Tensor:
    """Depth becomes batch, and the depth taps are stacked on the channels.

    One convolution then sums over all taps at once, so no partial sum is ever rounded.
    """
    require(x.ndim == 5, "not a 3-D convolution")
    batch, channels, _, height, width = x.shape
    taps, gap, weight = conv.weight.shape[2], conv.dilation[0], conv.weight
    planes = x.flatten(3).permute(0, 2, 3, 1)
    if conv.transposed:
        planes, step = _as_plain_axis(planes, 1, conv, 0), 1
        weight = (
            weight.flip(2).unflatten(0, (conv.groups, -1)).permute(0, 3, 1, 2, 4, 5).flatten(0, 2)
        )
    else:
        planes, step = pad_axis(planes, 1, conv.padding[0], conv.padding[0]), conv.stride[0]
        weight = weight.transpose(1, 2).flatten(1, 2)
    depth = (planes.shape[1] - gap * (taps - 1) - 1) // step + 1
    windows = [
        planes[:, tap * gap : tap * gap + (depth - 1) * step + 1 : step] for tap in range(taps)
    ]
    if conv.groups > 1:
        windows = [window.reshape(-1, conv.groups, channels // conv.groups) for window in windows]
    stacked = torch.cat(windows, -1).reshape(batch * depth, height, width, taps * channels)
    flat = replace(conv.with_axes(lambda values, _: values[1:]), weight=weight)
    y = flat(stacked.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    _, height, width, channels = y.shape
    y = y.reshape(batch, depth * height * width, channels).transpose(1, 2)
    return y.reshape(batch, channels, depth, height, width)


@REWRITES.add(aten.convolution.default)
@conv_rewrite
def transposed_as_plain(x: Tensor, conv: Conv) -> Tensor:
    require(conv.transposed, "not a transposed convolution")
    spatial = range(x.ndim - 2)
    x = x.movedim(1, -1)
    for axis in spatial:
        x = _as_plain_axis(x, 1 + axis, conv, axis)
    weight = conv.weight.flip([2 + axis for axis in spatial])
    weight = weight.unflatten(0, (conv.groups, -1)).transpose(1, 2).flatten(0, 1)
    plain = conv.with_axes(lambda values, neutral: [neutral] * len(values))
    return replace(plain, weight=weight, dilation=conv.dilation, transposed=False)(x.movedim(-1, 1))


@REWRITES.add(aten.convolution.default)
@conv_rewrite
def groups_split(x: Tensor, conv: Conv) -> Tensor:
    require(1 < conv.groups <= _MAX_SPLIT_GROUPS, "no groups, or too many to split")
    biases = [None] * conv.groups if conv.bias is None else conv.bias.chunk(conv.groups)
    parts = zip(x.chunk(conv.groups, 1), conv.weight.chunk(conv.groups), biases, strict=True)
    return torch.cat([replace(conv, weight=w, bias=b, groups=1)(part) for part, w, b in parts], 1)


@REWRITES.add(aten.convolution.default)
@conv_rewrite
def groups_as_block_diagonal(x: Tensor, conv: Conv) -> Tensor:
    require(conv.groups > 1 and is_constant(conv.weight), "no groups, or computed weights")
    rows, columns, *kernel = conv.weight.shape
    dense = conv.weight.new_zeros(rows, columns * conv.groups, *kernel)
    height = rows // conv.groups
    for group, block in enumerate(conv.weight.chunk(conv.groups)):
        dense[group * height : (group + 1) * height, group * columns : (group + 1) * columns] = (
            block
        )
    return replace(conv, weight=dense, groups=1)(x)


@REWRITES.add(aten.linear.default)
def linear_as_matrix(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(x.ndim > 2, "already a matrix")
    y = torch.nn.functional.linear(x.flatten(0, -2), weight, bias)
    return y.reshape(*x.shape[:-1], len(weight))
