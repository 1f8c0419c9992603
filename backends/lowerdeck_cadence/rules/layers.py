"""Rules for convolutions, matrix products, pooling, reductions and layer norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.axes import (
    gathered,
)
from lowerdeck.ir.nodes import aten
from lowerdeck.rewrites.pooling import weight_of_average
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_cadence.builder import Builder, cadence, call, fixed_point, permuted, reshaped

LAYER_RULES = rules = Rules()
_UNIT, _NONE = (1, 1), (0, 0)
_MOST_GROUPS = 2**15 - 1  # The kernels hold it in an int16.


def grid_of(value: Value) -> Encoding:
    require(isinstance(value.encoding, Encoding), f"it has no quantized form for {value.dtype}")
    assert isinstance(value.encoding, Encoding)
    return value.encoding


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
    source, result, groups, zero_point = grid_of(op.input), grid_of(op.output), window[-1], 0
    is_depthwise = groups > 1 and weight.shape[1] == 1
    weight = weight[:, 0].permute(1, 2, 0) if is_depthwise else weight.permute(0, 2, 3, 1)
    scale *= source.scale
    if scale >= result.scale:
        # HiFi's own kernel cannot scale up, and leaves weights with a zero point to a slower one.
        weight, zero_point = weight - 1, -1
    numbers = (source.zero_point, zero_point, scale, result.scale, result.zero_point)
    arguments = (x, weight.contiguous(), bias, *map(list, window[:-1]), groups, *numbers)
    kernel = cadence.quantized_conv2d_nhwc.per_tensor
    return call(kernel, shape, *arguments, *fixed_point(scale / result.scale), None)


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
    require(math.prod(op.output.shape[dims[0] :]) <= _MOST_GROUPS, "it has too many sums")
    factor = 1 / count if op.target is aten.mean.dim else 1.0

    def summed(x: Tensor) -> Tensor:
        x = _as_image(x, dims)
        shape = (x.shape[0], 1, 1, x.shape[3])
        return _window_sums(op, x, x.shape[1:3], factor, shape, _UNIT, _NONE)

    out.define(op, summed, op.input)


def _max_pool(x: Tensor, shape: Sequence[int], *window: Sequence[int], ceil: bool) -> Tensor:
    kernel = cadence.quantized_max_pool2d_nhwc.default
    return call(kernel, shape, x, *map(list, (*window, _UNIT)), ceil)


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require(tuple(op.dilation) == _UNIT, "HiFi's pooling ignores dilation")
    window, ceil = (op.kernel_size, op.stride, op.padding), op.ceil_mode
    for size, count, (kernel, stride, pad) in zip(
        op.input.shape[1:3], op.output.shape[1:3], zip(*window, strict=True), strict=True
    ):
        counted = math.ceil((size + 2 * pad - kernel) / stride) + 1
        require(not ceil or counted == count, "Cadence's schema counts one window more")
    out.define(op, lambda x: _max_pool(x, op.output.shape, *window, ceil=ceil), op.input)


@rules.add(aten.amax.default, shares_scale=True)
def largest(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    dims = op.dim

    def pooled(x: Tensor) -> Tensor:
        x = _as_image(x, dims)
        return _max_pool(x, (x.shape[0], 1, 1, x.shape[3]), x.shape[1:3], _UNIT, _NONE, ceil=False)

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
    require(op.input.shape[:-2] == op.other.shape[:-2], "Cadence's matmul does not broadcast")
    *_, rows, inner = op.input.shape
    require(rows * inner >= op.output.shape[-1], "HiFi's matmul would read past its zero bias")
    rescale = fixed_point(first.scale * second.scale / result.scale)
    kernel, rank = cadence.quantized_matmul_asym8sxasym8s_asym8s.default, op.input.rank

    def product(a: Tensor, b: Tensor) -> Tensor:
        columns = permuted(b, [*range(rank - 2), rank - 1, rank - 2])
        operands = (a, first.zero_point, columns, second.zero_point, None)
        return call(kernel, op.output.shape, *operands, *rescale, result.zero_point, True)

    out.define(op, product, op.input, op.other)


@rules.add(aten.layer_norm.default, fuses_clamp=True)
def layer_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enable")
    source, result, size = grid_of(op.input), grid_of(op.output), math.prod(op.normalized_shape)
    require(size * 255**2 < 2**31, "its sum of squares could overflow 32 bits")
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
    fits = count in sizes and 1 < count <= _MOST_GROUPS and x.shape == op.output.shape
    require(fits, "HiFi multiplies only by a number, or by a vector along one axis")
    axis, (source, gain, result) = sizes.index(count), map(grid_of, (x, gains, op.output))
    before, after, scale = (
        math.prod(x.shape[:axis]),
        math.prod(x.shape[axis + 1 :]),
        source.scale * gain.scale,
    )
    require(gain.zero_point or scale < result.scale, "HiFi's convolution cannot scale up")
    numbers = (source.zero_point, gain.zero_point, scale, result.scale, result.zero_point)
    bias = torch.zeros(count, dtype=torch.int32)
    arguments = (bias, [1, 1], [0, 0], [1, 1], count, *numbers, *fixed_point(scale / result.scale))

    def product(image: Tensor, weight: Tensor) -> Tensor:
        shape = (1, before, 1, count) if after == 1 else (before, count, after, 1)
        if after == 1:
            operands = (reshaped(image, shape), reshaped(weight, (1, 1, count)), *arguments, None)
            return call(cadence.quantized_conv2d_nhwc.per_tensor, shape, *operands)
        tensors = reshaped(image, shape), reshaped(weight, (count, 1, 1, 1))
        return call(cadence.quantized_conv2d_nchw.per_tensor, shape, *tensors, *arguments)

    out.define(op, product, x, gains)
