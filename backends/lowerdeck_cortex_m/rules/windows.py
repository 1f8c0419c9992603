"""Rules for convolutions, linear layers and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.axes import gathered
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.tracer import Traced
from lowerdeck.kernel_calls import HIGHEST, LOWEST, bounds_of, call, fixed_point, grid_of, reshaped
from lowerdeck.rewrites.pooling import end_padding
from lowerdeck.rules import Op, Rules
from lowerdeck_cortex_m.builder import Builder, cortex_m, factor, padded, transposed

WINDOW_RULES = rules = Rules()
Ints = Sequence[int]
_LARGEST_SIZE = 2**15 - 1  # CMSIS-NN keeps a window's sizes and positions in 16 bits
_LARGEST_COUNT = 2**16 - 1  # and counts its values in as many


@dataclass(frozen=True)
class _Window:
    stride: Ints = (1, 1)
    padding: Ints = (0, 0)  # with four numbers: top, left, bottom, right
    dilation: Ints = (1, 1)


def _numbers(op: Op) -> tuple[Tensor, tuple[object, ...]]:
    """The bias, and the arguments that turn a sum into a result."""
    require(op.weight.data is not None, "its weights are computed at run time")
    require(not op.bias or op.bias.data is not None, "its bias is computed at run time")
    source, result, count = grid_of(op.input), grid_of(op.output), op.weight.shape[0]
    require(all(op.weight.shape), "the target's kernels take no empty tensor")
    bias = op.bias.data if op.bias else torch.zeros(count, dtype=torch.int32)
    scales = op.weight.encoding.scale.flatten().expand(count).double() * source.scale / result.scale
    sums = op.weight.data.reshape(count, -1).abs().sum(1) * 255 + bias.long().abs()
    factors = torch.tensor(factor(scales.numpy(), sums.numpy()), dtype=torch.int32)
    return bias, (-source.zero_point, result.zero_point, *factors, *bounds_of(op))


def _without_explicit_padding(
    x: Tensor, taps: Ints, window: _Window, zero: int
) -> tuple[Tensor, _Window]:
    """The kernels can add TensorFlow's "same" padding themselves, which saves a copy."""
    if not (isinstance(x, Traced) and x.node.target is cortex_m.pad.default and x.ndim == 4):
        return x, window
    inner, (_, before, after, value) = Traced(arg(x.node)), x.node.args
    axes = zip(inner.shape[1:3], taps, window.stride, window.dilation, strict=True)
    totals = [end_padding(size, -(-size // step), k, step, 0, gap) for size, k, step, gap in axes]
    first, last = [total // 2 for total in totals], [total - total // 2 for total in totals]
    is_same = (before, after) == ([0, *first, 0], [0, *last, 0])
    if is_same and value == zero and not any(window.padding):
        return inner, replace(window, padding=[*first, *last])
    return x, window


def _as_column(
    x: Tensor, weight: Tensor, window: _Window, zero: int
) -> tuple[Tensor, Tensor, _Window]:
    """With Helium, CMSIS-NN has a path for one row that fails on most paddings and strides."""
    if any(window.padding):
        x = padded(x, [(0, 0), *((amount, amount) for amount in window.padding), (0, 0)], zero)
    if x.shape[1] > 1:
        return x, weight, replace(window, padding=(0, 0))
    gap = window.dilation[1] if weight.shape[2] > 1 else 1
    column = reshaped(x, [x.shape[0], x.shape[2], 1, x.shape[3]])
    return column, weight.transpose(1, 2), _Window((window.stride[1], 1), (0, 0), (gap, 1))


def _convolve(
    out: Builder, x: Tensor, weight: Tensor, window: _Window, bias: Tensor, numbers: Sequence[Any]
) -> Tensor:
    """`weight` is [outputs, height, width, inputs]."""
    (outputs, *taps, depth), zero = weight.shape, -numbers[0]
    # Its depthwise kernel takes one image, and a grouped convolution does the same for more.
    is_depthwise = depth == 1 < x.shape[3] and x.shape[0] == 1
    is_plain = taps == [1, 1] and window == _Window() and depth == x.shape[3]
    if x.shape[1] == taps[0] == 1 and not (is_depthwise or is_plain):
        x, weight, window = _as_column(x, weight, window, zero)
    if is_depthwise and (excess := window.padding[0] - taps[0]) > 0:
        # With the DSP extension, CMSIS-NN clears a row of scratch for each row of padding above or
        # below a window's start, though the scratch has only as many rows as the window.
        x = padded(x, [(0, 0), (excess, excess), (0, 0), (0, 0)], zero)
        window = replace(window, padding=(taps[0], window.padding[1]))
    x, window = _without_explicit_padding(x, weight.shape[1:3], window, zero)
    options = [list(each) for each in (window.stride, window.padding, window.dilation)]
    reach = [size + 2 * pad for size, pad in zip(x.shape[1:3], window.padding[-2:], strict=True)]
    largest = max(*reach, x.shape[3], *weight.shape, *window.stride, *window.dilation)
    fits = largest <= _LARGEST_SIZE and weight[0].numel() <= _LARGEST_COUNT
    require(is_plain or fits, "CMSIS-NN holds its sizes in 16 bits")
    edges = zip(window.padding[:2], window.padding[-2:], strict=True)
    axes = zip(x.shape[1:3], weight.shape[1:3], window.stride, edges, window.dilation, strict=True)
    sizes = [(n + sum(pad) - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
    shape = [x.shape[0], *sizes, outputs]
    scratch = out.scratch(out.window_scratch(x.shape, weight.shape, shape, options, is_depthwise))
    if not is_depthwise:
        kernel = cortex_m.quantized_conv2d_nhwc.default
        return call(kernel, shape, x, weight, bias, *options, *numbers, scratch)
    multiple, kernel = outputs // x.shape[3], cortex_m.quantized_depthwise_conv2d_nhwc.default
    weight = weight.transpose(0, 3)
    return call(kernel, shape, x, weight, bias, *options, multiple, *numbers, scratch)


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require(not op.transposed, "it is transposed")
    op.ignore("output_padding", "groups")
    numbers, window = _numbers(op), _Window(*map(tuple, (op.stride, op.padding, op.dilation)))
    weight = op.weight.data.permute(0, 2, 3, 1)
    out.define(op, lambda x: _convolve(out, x, weight, window, *numbers), op.input)


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    """As a 1x1 convolution, because the linear kernel has one scale for all of its outputs."""
    numbers, (outputs, depth) = _numbers(op), op.weight.shape
    weight = op.weight.data.reshape(outputs, 1, 1, depth)

    def product(x: Tensor) -> Tensor:
        rows = reshaped(x, [1, x.numel() // depth, 1, depth])
        return _convolve(out, rows, weight, _Window(), *numbers)

    out.define(op, product, op.input)


@rules.add(aten.avg_pool2d.default, channels_last=True, shares_scale=True)
def average_pool(op: Op, out: Builder) -> None:
    is_whole = list(op.input.shape[1:3]) == list(op.kernel_size) and not any(op.padding)
    require(not is_whole, "a mean is more precise")
    require(not op.divisor_override, "it has a divisor of its own")
    counts_padding = op.count_include_pad and any(op.padding)
    require(not counts_padding, "the kernel leaves padding out of its count")
    grid, shape = grid_of(op.input), op.output.shape
    window = (op.kernel_size, op.stride, op.padding, op.ceil_mode)
    numbers = (grid.zero_point, *fixed_point(grid.scale))

    def pooled(x: Tensor) -> Tensor:
        scratch = out.scratch_for("avgpool", dim_dst_width=shape[2], ch_src=shape[3])
        return call(
            cortex_m.quantized_avg_pool2d_nhwc.default, shape, x, *window, *numbers, scratch
        )

    out.define(op, pooled, op.input)


def _max_pool(op: Op, x: Tensor, shape: Ints, taps: Ints, stride: Ints, padding: Ints) -> Tensor:
    zero = grid_of(op.input).zero_point
    options = (*map(list, (taps, stride, padding)), [1, 1], False, zero, zero, LOWEST, HIGHEST)
    return call(cortex_m.quantized_max_pool2d_nhwc.default, shape, x, *options)


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require(max(op.dilation) == 1, "the kernel has no dilation")
    op.ignore("ceil_mode")
    shape, taps, stride, padding = op.output.shape, op.kernel_size, op.stride, op.padding
    ends = list(map(end_padding, op.input.shape[1:3], shape[1:3], taps, stride, padding))

    def pooled(x: Tensor) -> Tensor:
        if all(end <= start for start, end in zip(padding, ends, strict=True)):
            return _max_pool(op, x, shape, taps, stride, padding)
        # The kernel has no `ceil_mode`, so the last windows get real padding.
        x = padded(x, [(0, 0), *zip(padding, ends, strict=True), (0, 0)], LOWEST)
        return _max_pool(op, x, shape, taps, stride, (0, 0))

    out.define(op, pooled, op.input)


@rules.add(aten.amax.default, shares_scale=True)
def largest(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    require(op.dim, "it has no axes")
    order, (before, count, after) = gathered(op.input.shape, op.dim, op.dim[0])

    def pooled(x: Tensor) -> Tensor:
        x = reshaped(transposed(x, order), [1, before, count, after])
        return _max_pool(op, x, [1, before, 1, after], (1, count), (1, 1), (0, 0))

    out.define(op, pooled, op.input)
