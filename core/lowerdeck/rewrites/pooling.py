"""Pooling and resizing in terms of 2-D pooling, convolution, matrix products and gathers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.layers import RESIZES, adaptive_windows
from lowerdeck.forms.movement import pad_list
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import ADAPTIVE_AVERAGES, AVERAGE_POOLS, MAX_POOLS
from lowerdeck.ir.shapes import is_static
from lowerdeck.ir.tracer import result_of
from lowerdeck.rewrites.table import REWRITES

Ints = list[int]
_NEAREST = [op for op in RESIZES if "nearest" in str(op)]


def _image_size(x: Tensor) -> list[int]:
    require(is_static(x.shape[2:]), "its spatial sizes are dynamic")
    return list(x.shape[2:])


def end_padding(size: int, count: int, kernel: int, stride: int, pad: int, gap: int = 1) -> int:
    """The padding after an axis that gives `count` whole windows, as `ceil_mode` needs."""
    return max((count - 1) * stride + gap * (kernel - 1) + 1 - size - pad, 0)


def average_factor(
    kernel: Ints, pad: Ints, ceil: bool, count_pad: bool, divisor: int | None
) -> float:
    """What each window's sum is multiplied by, to say an average pooling as a convolution."""
    whole = not ceil and (count_pad or not any(pad))
    require(divisor or whole, "its windows differ in size")
    return 1 / (divisor or math.prod(kernel))


def weight_of_average(op: Any) -> float:
    """`average_factor` for a rule, whose target keeps such weights exact at any precision."""
    return average_factor(
        op.kernel_size, op.padding, op.ceil_mode, op.count_include_pad, op.divisor_override
    )


def _in_two_steps(
    x: Tensor, planes: Callable[[Tensor], Tensor], depth: Callable[[Tensor], Tensor]
) -> Tensor:
    """Pool height and width with depth as batch, then depth with the plane as width."""
    batch, channels, deep, height, width = x.shape
    x = x.flatten(2).transpose(1, 2).reshape(batch * deep, height, width, channels)
    x = planes(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    _, height, width, _ = x.shape
    x = depth(x.reshape(batch, deep, height * width, channels).permute(0, 3, 1, 2))
    return x.unflatten(3, (height, width))


@REWRITES.add(MAX_POOLS[3])
def max_pool3d_as_2d(
    x: Tensor, kernel: Ints, stride: Ints, pad: Ints, gaps: Ints, ceil: bool
) -> Tensor:
    return _in_two_steps(
        x,
        lambda y: MAX_POOLS[2](y, kernel[1:], stride[1:], pad[1:], gaps[1:], ceil),
        lambda y: MAX_POOLS[2](y, [kernel[0], 1], [stride[0], 1], [pad[0], 0], [gaps[0], 1], ceil),
    )


@REWRITES.add(AVERAGE_POOLS[3])
def avg_pool3d_as_2d(
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    pad: Ints,
    ceil: bool,
    count_pad: bool,
    divisor: int | None,
) -> Tensor:
    def pool(
        kernel: Ints, stride: Ints, pad: Ints, divisor: int | None
    ) -> Callable[[Tensor], Tensor]:
        return lambda y: AVERAGE_POOLS[2](y, kernel, stride, pad, ceil, count_pad, divisor)

    return _in_two_steps(
        x,
        pool(kernel[1:], stride[1:], pad[1:], divisor),
        pool([kernel[0], 1], [stride[0], 1], [pad[0], 0], divisor and 1),
    )


@REWRITES.add(AVERAGE_POOLS[2])
def avg_pool_over_explicit_zeros(
    x: Tensor, kernel: Ints, stride: Ints, pad: Ints, *options: Any
) -> Tensor:
    """Average whole windows of a padded image, then correct each for PyTorch's divisor."""
    ceil, count_pad, divisor = options
    require(any(pad) or ceil or divisor, "already a plain average")
    if count_pad and not ceil:
        padded = torch.constant_pad_nd(x, pad_list([(p, p) for p in pad]), 0)
        return AVERAGE_POOLS[2](padded, kernel, stride) * (
            math.prod(kernel) / divisor if divisor else 1
        )
    ones = torch.ones(1, 1, *_image_size(x))
    wanted = AVERAGE_POOLS[2](ones, kernel, stride, pad, *options)
    axes = zip(ones.shape[2:], wanted.shape[2:], kernel, stride, pad, strict=True)
    amounts = pad_list([(axis[-1], end_padding(*axis)) for axis in axes])
    pooled, plain = (
        AVERAGE_POOLS[2](torch.constant_pad_nd(y, amounts, 0), kernel, stride) for y in (x, ones)
    )
    return pooled * (wanted / plain).to(x.dtype)


@REWRITES.add(AVERAGE_POOLS[2])
def avg_pool_as_convolution(
    x: Tensor, kernel: Ints, stride: Ints, pad: Ints, *options: Any
) -> Tensor:
    require(not options[0], "its last windows reach past the padding")
    require(isinstance(x.shape[1], int) and x.is_floating_point(), "no fixed float channels")
    weight = torch.full(
        (x.shape[1], 1, *kernel), average_factor(kernel, pad, *options), dtype=x.dtype
    )
    return torch.conv2d(x, weight, None, stride, pad, 1, x.shape[1])


@REWRITES.add(MAX_POOLS[2])
def max_pool_as_slices(
    x: Tensor, kernel: Ints, stride: Ints, pad: Ints, gaps: Ints, ceil: bool
) -> Tensor:
    """Gather each tap, with positions in the padding replaced by another tap of their window."""
    counts = result_of(MAX_POOLS[2], x, kernel, stride, pad, gaps, ceil).shape[2:]
    for axis, size in enumerate(_image_size(x)):
        starts = torch.arange(counts[axis]) * stride[axis] - pad[axis]
        taps = starts[:, None] + torch.arange(kernel[axis]) * gaps[axis]
        inside = (taps >= 0) & (taps < size)
        require(inside.any(1).all(), "a window lies wholly in the padding")
        taps = torch.where(inside, taps, taps.gather(1, inside.int().argmax(1, keepdim=True)))
        first, *others = (x.index_select(2 + axis, column) for column in taps.unbind(1))
        for other in others:
            first = torch.maximum(first, other)
        x = first
    return x


def _along_axis(x: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """Multiply one axis by an [outputs, inputs] matrix."""
    if matrix.shape[0] == matrix.shape[1] and torch.equal(matrix, torch.eye(len(matrix))):
        return x
    return (x.movedim(dim, -1) @ matrix.t().to(x.dtype)).movedim(-1, dim)


@REWRITES.add(*ADAPTIVE_AVERAGES.values())
def adaptive_average_as_matmul(x: Tensor, sizes: Ints) -> Tensor:
    for dim, (size, count) in reversed(list(enumerate(zip(_image_size(x), sizes, strict=True), 2))):
        members = torch.zeros(count, size).scatter(1, adaptive_windows(size, count), 1.0)
        x = _along_axis(x, dim, members / members.sum(1, keepdim=True))
    return x


def _axis_matrices(op: Any, x: Tensor, sizes: Any, *options: Any) -> list[tuple[int, Tensor]]:
    """What a resize does to each axis, found by resizing an identity matrix."""
    *corners, scales = options
    matrices = []
    for axis, size in enumerate(_image_size(x)):
        require(sizes is None or isinstance(sizes[axis], int), "its output size is dynamic")
        shape = [size if other == axis else 2 for other in range(x.ndim - 2)]
        probe = torch.eye(size).reshape(
            1, size, *(size if o == axis else 1 for o in range(len(shape)))
        )
        own_sizes = sizes and [sizes[o] if o == axis else 2 for o in range(len(shape))]
        own_scales = scales and [scales[o] if o == axis else 1.0 for o in range(len(shape))]
        resized = op(probe.expand(1, size, *shape).contiguous(), own_sizes, *corners, own_scales)
        matrices.append(
            (
                2 + axis,
                resized[0].movedim(1 + axis, 0).reshape(-1, size, 2 ** (len(shape) - 1))[..., 0],
            )
        )
    return matrices[::-1]


@REWRITES.add(*_NEAREST)
def nearest_as_gather(op: Any, x: Tensor, *options: Any) -> Tensor:
    for dim, matrix in _axis_matrices(op, x, *options):
        x = x.index_select(dim, matrix.argmax(1))
    return x


@REWRITES.add(*(op for op in RESIZES if op not in _NEAREST))
def resize_as_matmul(op: Any, x: Tensor, *options: Any) -> Tensor:
    require(x.is_floating_point(), "it resizes integers")
    for dim, matrix in _axis_matrices(op, x, *options):
        x = _along_axis(x, dim, matrix)
    return x


@REWRITES.add(aten.max_pool3d_with_indices.default)
def max_pool3d_with_indices_as_2d(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    kernel, stride, pad, gaps = (
        list(v) * (3 // len(v)) for v in (options[0], options[1] or options[0], *options[2:4])
    )
    pool, ceil = aten.max_pool2d_with_indices.default, options[4]
    *outer, depth, height, width = x.shape
    planes, within = pool(
        x.reshape(-1, depth, height, width), kernel[1:], stride[1:], pad[1:], gaps[1:], ceil
    )
    rows = planes.flatten(2).unsqueeze(1)
    values, where = pool(rows, [kernel[0], 1], [stride[0], 1], [pad[0], 0], [gaps[0], 1], ceil)
    offsets = torch.arange(depth).reshape(-1, 1, 1) * (height * width)
    indices = (within + offsets).flatten(1).gather(1, where.flatten(1))
    shape = (*outer, -1, *planes.shape[2:])
    return values.reshape(shape), indices.reshape(shape)


@REWRITES.add(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_with_indices_as_gather(x: Tensor, sizes: Ints) -> tuple[Tensor, Tensor]:
    return adaptive_max_by_windows(x, sizes, torch.int64)


def adaptive_max_by_windows(x: Tensor, sizes: Ints, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and its position as an integer of `dtype`."""
    spatial = len(sizes)
    require(is_static(x.shape[-spatial:]), "its spatial sizes are dynamic")
    members = torch.zeros(1, 1, dtype=torch.int64)
    for size, count in zip(x.shape[-spatial:], sizes, strict=True):
        windows = adaptive_windows(size, count)
        members = (
            (members[:, None, :, None] * size + windows[None, :, None, :]).flatten(2).flatten(0, 1)
        )
    windows = x.flatten(-spatial).index_select(-1, members.flatten()).unflatten(-1, members.shape)
    values, chosen = windows.max(-1)
    chosen = chosen.to(dtype) + torch.arange(len(members), dtype=dtype) * members.shape[1]
    shape = (*x.shape[:-spatial], *sizes)
    indices = members.flatten().to(dtype).index_select(0, chosen.flatten())
    return values.reshape(shape), indices.reshape(shape)
