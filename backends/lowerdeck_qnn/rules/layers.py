"""QNN's rules for convolutions, matrix products, norms, pooling and resizing."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import WeightEncoding
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import squarest
from lowerdeck.rewrites.pooling import end_padding, weight_of_average
from lowerdeck.rules import Op, Rules
from lowerdeck_qnn.builder import Builder, computed, constant, widened
from lowerdeck_qnn.graph import ChannelGrids, Grid, Tensor

LAYER_RULES = rules = Rules()

BLOCK_SCALE_STEPS = 16
_FEW_CHANNELS = 4
_HIGHEST_WIDE_FACTOR = 0x7F7F  # The HTP saturates a 16-bit factor above this.


def require_float(op: Op) -> None:
    require(op.input.dtype.is_floating_point, "the HTP computes it on floats only")


def _weights(op: Op, out: Builder, order: Sequence[int], axis: int) -> list[Tensor]:
    """The weight, whose output channels are on `axis` once it is permuted, and the bias."""
    require_float(op)
    encoding, data = op.weight.encoding, op.weight.data
    data = data[:, :, None, None] if data is not None and data.ndim == 2 else data
    if not isinstance(encoding, WeightEncoding):
        require(not encoding, "the HTP needs constant weights to quantize a layer")
        if data is None:
            weight = out.transpose(out.read(op.weight), order)
        else:
            weight = constant(data.permute(*order))
        return [weight, *([out.read(op.bias)] if op.bias else [])]
    scales = encoding.scale.reshape(op.weight.shape[order[axis]], -1).numpy()
    if op.scheme.weights and op.scheme.weights.granularity == "block":
        unit = scales.max(1, keepdims=True) / BLOCK_SCALE_STEPS
        grids = ChannelGrids(axis, unit[:, 0], 4, (scales / unit).round().astype(np.uint8))
    else:
        grids = ChannelGrids(axis, scales[:, 0], encoding.bits)
    weight = constant(data.permute(*order), grids)
    if not op.bias:
        return [weight]
    bias, scales = op.bias.data, grids.scales * np.float32(op.input.encoding.scale)
    if not op.bias.encoding:
        steps = (bias.double() / torch.from_numpy(scales)).round()
        require(steps.abs().max() < 2**30, "its bias is too large for its weights' scales")
        bias = steps.int()
    return [weight, constant(bias, ChannelGrids(0, scales, 32))]


def _both_ends(padding: Sequence[int]) -> list[list[int]]:
    return [[amount, amount] for amount in padding]


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    source, window = out.read(op.input), {"stride": op.stride, "pad_amount": _both_ends(op.padding)}
    if op.scheme.weights and op.scheme.weights.granularity == "block":
        require(
            math.prod(op.weight.shape[2:]) == 1, "the HTP has block weights for 1x1 kernels only"
        )
    if op.transposed:
        require(op.groups == 1, "the HTP's transposed convolution has no groups")
        require(max(op.dilation) == 1, "the HTP's transposed convolution has no dilation")
        covered = all(
            extra <= pad for extra, pad in zip(op.output_padding, op.padding, strict=True)
        )
        require(covered, "the HTP leaves the bias out of output padding")
        inputs = [source, *_weights(op, out, (2, 3, 0, 1), 3)]
        out.emit(op, "TransposeConv2d", inputs, **window, output_padding=op.output_padding)
        return
    op.ignore("output_padding")
    few = op.groups > 1 and source.shape[3] <= _FEW_CHANNELS and max(op.stride) > 1
    require(not few, "the HTP miscompiles a strided convolution of a few channels in groups")
    inputs = [source, *_weights(op, out, (2, 3, 1, 0), 3)]
    # Dilating a kernel of one changes nothing, and can crash the HTP.
    dilation = [d if k > 1 else 1 for d, k in zip(op.dilation, inputs[1].shape, strict=False)]
    axes = zip(dilation, op.stride, op.output.shape[1:3], strict=True)
    is_lone = any(d > 1 and stride > 1 and size == 1 for d, stride, size in axes)
    if is_lone and inputs[1].data is not None:
        # The HTP miscompiles a lone window that is both dilated and strided.
        inputs[1], dilation = _undilated(inputs[1], dilation), [1, 1]
    if 1 < op.groups == source.shape[3] == op.output.shape[3]:
        inputs[0] = out.fenced(source, "StridedSlice")
        out.emit(op, "DepthWiseConv2d", inputs, **window, dilation=dilation)
    else:
        out.emit(op, "Conv2d", inputs, **window, dilation=dilation, group=op.groups)


def _undilated(kernel: Tensor, dilation: Sequence[int]) -> Tensor:
    """The same kernel, with its gaps as zeros."""
    sizes = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape, dilation, strict=False)]
    data = np.zeros((*sizes, *kernel.shape[2:]), kernel.dtype)
    data[:: dilation[0], :: dilation[1]] = kernel.data
    return Tensor(data.shape, kernel.dtype, kernel.grid, data)


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    """As a convolution: the HTP miscompiles a FullyConnected that is reshaped to some shapes."""
    source, result = out.read(op.input), computed(op.output)
    image = [1, *squarest(math.prod(source.shape[:-1]))]
    inputs = [out.reshape(source, [*image, source.shape[-1]]), *_weights(op, out, (2, 3, 1, 0), 3)]
    window = {"stride": [1, 1], "pad_amount": _both_ends([0, 0]), "dilation": [1, 1]}
    result = result.shaped([*image, result.shape[-1]])
    out.finish_op(op, out.add("Conv2d", inputs, result, **window, group=1))


@rules.add(aten.matmul.default, symmetric_operands=(1,))
def matmul(op: Op, out: Builder) -> None:
    require_float(op)
    first, second = out.read(op.input), out.read(op.other)
    if second.grid:
        second = _symmetric(out, second)
    out.emit(op, "MatMul", [first, second])


def _symmetric(out: Builder, source: Tensor) -> Tensor:
    """The HTP needs zero in the middle of a factor's range, and may saturate to put it there."""
    assert isinstance(source.grid, Grid)
    scale, zero = source.grid.scale, source.grid.zero_point
    middle = int(np.iinfo(source.dtype).max) // 2 + 1
    if zero == middle and source.dtype == "uint8":
        return source
    highest = middle - 1 if source.dtype == "uint8" else _HIGHEST_WIDE_FACTOR
    grid = Grid(scale * max(zero, 2 * middle - 1 - zero) / highest, middle)
    if source.data is None:
        return out.quantize(source, Tensor(source.shape, source.dtype, grid))
    steps = ((source.data.astype(np.float64) - zero) * (scale / grid.scale)).round() + middle
    return Tensor(source.shape, source.dtype, grid, steps.astype(source.dtype))


@rules.add(aten.layer_norm.default)
def layer_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enable")
    source, size = out.read(op.input), math.prod(op.normalized_shape)
    outer = source.shape[: -len(op.normalized_shape)] or (1,)
    outer = (math.prod(outer[:-2]), *outer[-2:]) if len(outer) > 3 else outer  # It stops at rank 4.
    source = out.reshape(source, [*outer, size])
    inputs = [source, *_gain_and_bias(op, out, source)]
    result = computed(op.output).shaped(source.shape)
    out.finish_op(
        op, out.add("LayerNorm", inputs, result, epsilon=float(op.eps), axes=[len(outer)])
    )


@rules.add(aten.rms_norm.default)
def rms_norm(op: Op, out: Builder) -> None:
    """In 8 bits the HTP rounds its partial results, and at rank 4 it goes back to 8 bits."""
    source, size = out.read(op.input), math.prod(op.normalized_shape)
    source = out.reshape(source, [1, math.prod(source.shape) // size, size])
    result = computed(op.output).shaped(source.shape)
    source = out.quantize(source, widened(source))
    (gain,) = _gain_and_bias(op, out, source)
    eps = torch.finfo(torch.float32).eps if op.eps is None else float(op.eps)
    inputs = [source, gain, _no_bias(gain)]
    normal = out.add("RmsNorm", inputs, widened(result), epsilon=eps, axes=[2])
    out.finish_op(op, out.quantize(normal, result))


@rules.add(aten.group_norm.default, channels_last=True)
def group_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enabled")
    source = out.read(op.input)
    gain, *bias = _gain_and_bias(op, out, source)
    inputs = [source, gain, *(bias or [_no_bias(gain)])]
    out.emit(op, "GroupNorm", inputs, epsilon=float(op.eps), group=op.num_groups)


def _no_bias(gain: Tensor) -> Tensor:
    """The validator takes a norm without a bias, and the compiler does not."""
    return Tensor(gain.shape, gain.dtype, gain.grid and Grid(1), np.zeros(gain.shape, gain.dtype))


def _gain_and_bias(op: Op, out: Builder, source: Tensor) -> list[Tensor]:
    bias = getattr(op, "bias", None)
    size, given = source.shape[-1], [value for value in (op.weight, bias) if value]
    require(all(v.data is not None for v in given), "the HTP needs a constant weight and bias")
    if op.weight:
        gain = out.reshape(out.read(op.weight), [size])
    else:
        steps = int(np.iinfo(source.dtype).max) if source.grid else 1
        ones = np.full(size, steps, source.dtype)
        gain = Tensor((size,), source.dtype, source.grid and Grid(1 / steps), ones)
    if gain.dtype == "uint16":
        gain = _symmetric(out, gain)
    return [gain, *([out.reshape(out.read(bias), [size])] if bias else [])]


def _window(op: Op) -> dict[str, Sequence[object]]:
    """`ceil_mode` is more padding at the far ends."""
    axes = (op.input.shape[1:3], op.output.shape[1:3], op.kernel_size, op.stride, op.padding)
    ends = list(map(end_padding, *axes)) if op.ceil_mode else op.padding
    padding = list(zip(op.padding, ends, strict=True))
    return {"filter_size": op.kernel_size, "stride": op.stride, "pad_amount": padding}


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require_float(op)
    require(max(op.dilation) == 1, "the HTP's pooling has no dilation")
    even = any(k % 2 == 0 and p for k, p in zip(op.kernel_size, op.padding, strict=True))
    in_bytes = op.input.stored_dtype == torch.uint8
    require(in_bytes or not even, "the HTP pads a window of even size wrongly")
    out.emit(op, "PoolMax2d", [out.fenced(out.read(op.input), "Pad")], **_window(op))


@rules.add(aten.avg_pool2d.default, channels_last=True)
def avg_pool(op: Op, out: Builder) -> None:
    """As a depthwise convolution: the HTP's own average is wrong for many padded windows."""
    require_float(op)
    source, factor = out.read(op.input), weight_of_average(op)
    channels = source.shape[3]
    is_dense = channels <= _FEW_CHANNELS  # See `convolution`.
    ones = (torch.eye(channels) if is_dense else torch.ones(1, channels)).repeat(
        *op.kernel_size, 1, 1
    )
    if source.grid:
        grids = ChannelGrids(3, np.full(channels, factor / 127, np.float32), 8)
        weight = constant((ones * 127).to(torch.int8), grids)
    else:
        weight = constant(ones * factor)
    window = {key: value for key, value in _window(op).items() if key != "filter_size"}
    kind = "Conv2d" if is_dense else "DepthWiseConv2d"
    out.emit(op, kind, [source, weight], **window, dilation=[1, 1])


@rules.add(aten.upsample_bilinear2d.vec, channels_last=True, shares_scale=True)
def bilinear(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("output_size")
    corners = bool(op.align_corners)
    source = out.read(op.input)
    out.emit(op, "ResizeBilinear", [source], align_corners=corners, half_pixel_centers=not corners)


@rules.add(aten.upsample_nearest2d.vec, channels_last=True, shares_scale=True)
def nearest(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("output_size")
    sizes = zip(op.output.shape[1:3], op.input.shape[1:3], strict=True)
    require(all(new % old == 0 for new, old in sizes), "the HTP rounds positions differently")
    source = out.read(op.input)
    out.emit(op, "ResizeNearestNeighbor", [source], align_corners=False, half_pixel_centers=False)
