"""Rules for convolutions, matrix products, pooling, reductions and layer norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.axes import (
    gathered,
)
from lowerdeck.ir.nodes import aten
from lowerdeck.kernel_calls import LOWEST, fixed_point, grid_of, permuted, reshaped
from lowerdeck.rewrites.pooling import weight_of_average
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_cadence.builder import Builder, cadence, call, is_within_limits

LAYER_RULES = rules = Rules()
_UNIT, _NONE = (1, 1), (0, 0)


def _weights(op: Op) -> tuple[Tensor, float, Tensor]:
    """The integers, their scale, and the bias."""
    require(op.weight.data is not None, "its weights are computed at run time")
    grid_of(op.input)
    zeros = torch.zeros(op.weight.shape[0], dtype=torch.int32)
    return op.weight.data, op.weight.encoding.scale.item(), op.bias.data if op.bias else zeros


def _convolve(
    op: Op, x: Tensor, weight: Tensor, scale: float, bias: Tensor, shape: Any, *window: Any
) -> Tensor:
    """`weight` is [outputs, inputs, height, width], and `window` ends with the groups."""
    source, result, groups = grid_of(op.input), grid_of(op.output), window[-1]
    is_depthwise = groups > 1 and weight.shape[1] == 1
    weight = weight[:, 0].permute(1, 2, 0) if is_depthwise else weight.permute(0, 2, 3, 1)
    kernel, scale = cadence.quantized_conv2d_nhwc.per_tensor, scale * source.scale

    def options(zero_point: int) -> tuple[Any, ...]:
        numbers = (source.zero_point, zero_point, scale, result.scale, result.zero_point)
        rescale = fixed_point(scale / result.scale)
        return (bias, *map(list, window[:-1]), groups, *numbers, *rescale, None)

    if is_within_limits(kernel, shape, x, weight, *options(0)):
        return call(kernel, shape, x, weight, *options(0))
    # HiFi leaves weights with a zero point to a plain loop. None is -128, so none wraps.
    return call(kernel, shape, x, weight - 1, *options(-1))


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require(not op.transposed, "it is transposed")
    op.ignore("output_padding")
    weights, window = _weights(op), (op.stride, op.padding, op.dilation, op.groups)
    out.define(op, lambda x: _convolve(op, x, *weights, op.output.shape, *window), op.input)


def _window_sums(op: Op, x: Tensor, kernel: Any, factor: float, shape: Any, *window: Any) -> Tensor:
    channels = x.shape[3]
    # Large weights suit HiFi's kernel, which only scales down, while the sums fit 32 bits.
    size = min(127, max(2**22 // math.prod(kernel), 1))
    weight = torch.full([channels, 1, *kernel], size, dtype=torch.int8)
    bias = torch.zeros(channels, dtype=torch.int32)
    return _convolve(op, x, weight, factor / size, bias, shape, *window, _UNIT, channels)


@rules.add(aten.avg_pool2d.default, channels_last=True, fuses_clamp=True)
def average_pool(op: Op, out: Builder) -> None:
    require(not op.ceil_mode, "its last windows reach past the padding")
    factor = weight_of_average(op)
    window = (op.kernel_size, factor, op.output.shape, op.stride, op.padding)
    out.define(op, lambda x: _window_sums(op, x, *window), op.input)


def _as_image(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The reduced dimensions become the height and the width."""
    order, (before, _, after) = gathered(x.shape, dims, dims[0])
    height, width = x.shape[dims[0]], math.prod(x.shape[dim] for dim in dims[1:])
    return reshaped(permuted(x, order), [before, height, width, after])


@rules.add(aten.mean.dim, aten.sum.dim_IntList, fuses_clamp=True)
def sum_or_mean(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    dims, count = op.dim, math.prod(op.input.shape[dim] for dim in op.dim)
    require(count, "it has no elements")
    require(count <= 2**22, "its sum could overflow 32 bits")
    factor = 1 / count if op.target is aten.mean.dim else 1.0

    def summed(x: Tensor) -> Tensor:
        x = _as_image(x, dims)
        shape = (x.shape[0], 1, 1, x.shape[3])
        return _window_sums(op, x, x.shape[1:3], factor, shape, _UNIT, _NONE)

    out.define(op, summed, op.input)


def _max_pool(x: Tensor, shape: Sequence[int], *window: Sequence[int], ceil: bool) -> Tensor:
    """`window` is the size, the stride, the padding and the dilation."""
    kernel = cadence.quantized_max_pool2d_nhwc.default
    size, stride, padding, dilation = map(list, window)
    for axis in (0, 1):
        if size[axis] > x.shape[axis + 1]:
            # HiFi's window must fit in its input, so the padding becomes part of that.
            after = max(padding[axis], size[axis] - x.shape[axis + 1] - padding[axis])
            x, padding[axis] = _padded_with_lowest(x, axis + 1, padding[axis], after), 0
    return call(kernel, shape, x, size, stride, padding, dilation, ceil)


def _padded_with_lowest(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    def border(width: int) -> list[Tensor]:
        shape = [*x.shape[:dim], width, *x.shape[dim + 1 :]]
        return [torch.full(shape, LOWEST, dtype=x.dtype, device=x.device)] if width else []

    return torch.cat([*border(before), x, *border(after)], dim)


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    window, dilation, ceil = (op.kernel_size, op.stride, op.padding), op.dilation, op.ceil_mode
    for size, count, (kernel, stride, pad) in zip(
        op.input.shape[1:3], op.output.shape[1:3], zip(*window, strict=True), strict=True
    ):
        counted = math.ceil((size + 2 * pad - kernel) / stride) + 1
        require(not ceil or counted == count, "Cadence's schema counts one window more")
    out.define(op, lambda x: _max_pool(x, op.output.shape, *window, dilation, ceil=ceil), op.input)


@rules.add(aten.amax.default, shares_scale=True)
def largest(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    dims = op.dim

    def pooled(x: Tensor) -> Tensor:
        x = _as_image(x, dims)
        shape = (x.shape[0], 1, 1, x.shape[3])
        return _max_pool(x, shape, x.shape[1:3], _UNIT, _NONE, _UNIT, ceil=False)

    out.define(op, pooled, op.input)


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    (weight, scale, bias), source, result = _weights(op), grid_of(op.input), grid_of(op.output)
    rescale = fixed_point(source.scale * scale / result.scale)
    arguments = (weight, bias, source.zero_point, 0, *rescale, result.zero_point, None)
    kernel = cadence.quantized_linear_asym8sxasym8s_asym8s.per_tensor
    out.define(op, lambda x: call(kernel, op.output.shape, x, *arguments), op.input)


@rules.add(aten.matmul.default, fuses_clamp=True)
def matmul(op: Op, out: Builder) -> None:
    """Always transposed: HiFi's other path takes the second operand for the first one's shape."""
    first, second, result = map(grid_of, (op.input, op.other, op.output))
    rescale = fixed_point(first.scale * second.scale / result.scale)
    kernel, rank = cadence.quantized_matmul_asym8sxasym8s_asym8s.default, op.input.rank
    swapped = [*range(rank - 2), rank - 1, rank - 2]

    def product(a: Tensor, b: Tensor) -> Tensor:
        rows, columns = (a, first.zero_point), (permuted(b, swapped), second.zero_point)
        shape, rest = op.output.shape, (None, *rescale, result.zero_point, True)
        if is_within_limits(kernel, shape, *rows, *columns, *rest):
            return call(kernel, shape, *rows, *columns, *rest)
        # With the operands exchanged, too many columns are that many rows.
        exchanged = call(kernel, [shape[axis] for axis in swapped], *columns, *rows, *rest)
        return permuted(exchanged, swapped)

    out.define(op, product, op.input, op.other)


@rules.add(aten.layer_norm.default, fuses_clamp=True)
def layer_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enable")
    source, result, size = grid_of(op.input), grid_of(op.output), math.prod(op.normalized_shape)
    affine = []
    for value, neutral in ((op.weight, 1.0), (op.bias, 0.0)):
        require(not value or value.data is not None, "its weights are computed at run time")
        real = grid_of(value).dequantize(value.data) if value else torch.full([size], neutral)
        affine.append(real.reshape(size))
    numbers = (source.scale, source.zero_point, [size], *affine, op.eps)
    kernel, shape = (
        cadence.quantized_layer_norm.per_tensor,
        [math.prod(op.input.shape) // size, size],
    )

    def normalized(x: Tensor) -> Tensor:
        return call(kernel, shape, reshaped(x, shape), *numbers, result.scale, result.zero_point)

    out.define(op, normalized, op.input)


def scale_channels(op: Op, out: Builder, x: Value, gains: Value) -> None:
    """A product with one gain for each index of an axis, as a 1x1 depthwise convolution."""
    sizes = [1] * (op.output.rank - gains.rank) + list(gains.shape)
    count = math.prod(sizes)
    fits = count in sizes and count > 1 and x.shape == op.output.shape
    require(fits, "HiFi multiplies only by a number, or by a vector along one axis")
    axis, (source, gain, result) = sizes.index(count), map(grid_of, (x, gains, op.output))
    before, after, scale = (
        math.prod(x.shape[:axis]),
        math.prod(x.shape[axis + 1 :]),
        source.scale * gain.scale,
    )
    numbers = (source.zero_point, gain.zero_point, scale, result.scale, result.zero_point)
    bias = torch.zeros(count, dtype=torch.int32)
    rest: tuple[Any, ...] = (*numbers, *fixed_point(scale / result.scale))
    if after == 1:
        kernel, rest = cadence.quantized_conv2d_nhwc.per_tensor, (*rest, None)
        shape, weight_shape = (1, before, 1, count), [1, 1, count]
    else:
        kernel = cadence.quantized_conv2d_nchw.per_tensor
        shape, weight_shape = (before, count, after, 1), [count, 1, 1, 1]

    def product(image: Tensor, weight: Tensor) -> Tensor:
        head = (reshaped(image, shape), reshaped(weight, weight_shape), bias, [1, 1], [0, 0])
        # Dilation changes nothing in a 1x1 window, and makes HiFi use a plain loop.
        is_fast = is_within_limits(kernel, shape, *head, [1, 1], count, *rest)
        return call(kernel, shape, *head, [1, 1] if is_fast else [2, 2], count, *rest)

    out.define(op, product, x, gains)
