"""XNNPACK's rules for convolutions, matrix products, pooling and reductions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import WeightEncoding
from lowerdeck.ir.axes import (
    gathered,
)
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import example_size, is_static
from lowerdeck.rewrites.pooling import end_padding
from lowerdeck.rules import Op, Rules
from lowerdeck_xnnpack.builder import Builder, like
from lowerdeck_xnnpack.rules import guards
from lowerdeck_xnnpack.serialize import Tensor

LAYER_RULES = rules = Rules()

_ALIGN_CORNERS, _KEEP_DIMS = 0x08, 0x40
_LARGEST_RESCALE = 256


def require_float(op: Op) -> None:
    require(op.scheme.activations is None, "XNNPACK computes it in float only")


def require_rescale(op: Op, scale: float, smallest: float = 2**-32) -> None:
    ratio = scale / op.output.encoding.scale
    require(smallest <= ratio < _LARGEST_RESCALE, "its scales are too far apart for XNNPACK")


def clamp_of(op: Op) -> tuple[float, float] | None:
    low, high = op.clamp
    if (low, high) == (-math.inf, math.inf):
        return None
    # XNNPACK rejects an empty range, as it is after rounding to the op's type.
    bounds = torch.tensor([low, high], dtype=torch.float16 if op.scheme.half else torch.float32)
    bounds = op.output.encoding.quantize(bounds) if op.output.encoding else bounds
    require(bounds[0] < bounds[1], "the clamp after it leaves a single value")
    return float(low), float(high)


def _weights(
    op: Op, out: Builder, arrange: Callable[[torch.Tensor], torch.Tensor], axis: int = 0
) -> dict[str, Tensor | None]:
    """The filter, with its output channels on `axis` once arranged, and the bias."""
    require(op.weight.data is not None, "XNNPACK needs constant weights")
    data, encoding = arrange(op.weight.data), op.weight.encoding
    require(
        not encoding or encoding.bits > 4 or not data.shape[1] % 2, "4-bit weights come in pairs"
    )
    if encoding and encoding.bits == 8:
        scale = encoding.scale.reshape([-1 if dim == axis else 1 for dim in range(data.ndim)])
        encoding = dataclasses.replace(encoding, scale=scale)
        for extreme in scale.aminmax() if op.output.encoding else ():
            require_rescale(op, op.input.encoding.scale * extreme.item())
    bias = op.bias and out.constant(op, op.bias.data, op.bias.encoding)
    if op.output.encoding and not bias:
        # The weight cache tells the uses of one filter apart by their biases.
        scales = encoding.scale.flatten() * op.input.encoding.scale
        zeros = torch.zeros(len(scales), dtype=torch.int32)
        bias = out.constant(op, zeros, WeightEncoding(torch.int32, 32, scales))
    return {"filter_id": out.constant(op, data, encoding), "bias_id": bias}


def _padding(
    top: int, left: int, bottom: int | None = None, right: int | None = None
) -> dict[str, int]:
    bottom, right = (top if bottom is None else bottom), (left if right is None else right)
    return {
        "padding_top": top,
        "padding_right": right,
        "padding_bottom": bottom,
        "padding_left": left,
    }


def _pair(name: str, values: Any) -> dict[str, int]:
    return {f"{name}_height": values[0], f"{name}_width": values[1]}


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require(not op.scheme.dynamic, "only linear layers are quantized dynamically")
    source, groups = out.read(op, op.input), op.groups
    # The weights allow one number of channels, even where export wrote it as a formula.
    inputs, outputs = (example_size(x.shape[3]) // groups for x in (op.input, op.output))
    if op.transposed:
        within_stride = all(a < s for a, s in zip(op.output_padding, op.stride, strict=True))
        require(within_stride, "XNNPACK's output padding must be less than the stride")
        kind = "ConvTranspose2d"
        weights = _weights(
            op, out, lambda w: w.unflatten(0, (groups, -1)).permute(0, 2, 3, 4, 1).flatten(0, 1)
        )
        if op.scheme.half:
            # Its fp16 kernel is packed from fp32 weights only.
            weights = {
                k: w and dataclasses.replace(w, dtype=torch.float32) for k, w in weights.items()
            }
    elif inputs == 1 and groups > 1:
        kind, weights = (
            "DepthwiseConv2d",
            _weights(op, out, lambda w: w.permute(1, 2, 3, 0), axis=3),
        )
    else:
        kind, weights = "Conv2d", _weights(op, out, lambda w: w.permute(0, 2, 3, 1))
    out.add(
        kind,
        clamp_of(op),
        **_padding(*op.padding),
        **_pair("kernel", op.weight.shape[2:]),
        **_pair("subsampling", op.stride),
        **_pair("dilation", op.dilation),
        **_pair("adjustment", op.output_padding),
        group_input_channels=inputs,
        group_output_channels=outputs,
        groups=groups,
        input1_id=source,
        output_id=out.write(op),
        **weights,
    )


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    source, weights = out.read(op, op.input), _weights(op, out, lambda w: w)
    if op.bias and op.weight.encoding and not op.input.encoding:
        # With a float input, XNNPACK would multiply the bias by the weights' scales too.
        bias, product = weights["bias_id"], out.write(op, op.output.shape)
        weights["bias_id"] = None
        out.add("FullyConnected", None, input1_id=source, output_id=product, **weights)
        out.add("Add", clamp_of(op), input1_id=product, input2_id=bias, output_id=out.write(op))
        return
    out.add("FullyConnected", clamp_of(op), input1_id=source, output_id=out.write(op), **weights)


@rules.add(aten.matmul.default)
def matmul(op: Op, out: Builder) -> None:
    require_float(op)
    first, second = out.read(op, op.input), out.read(op, op.other)
    if op.input.rank == 2:
        first, second = (out.reshape(x, [1, *x.shape]) for x in (first, second))
    result = out.write(op, [*first.shape[: -op.input.rank], *op.output.shape])
    out.add("BatchMatrixMultiply", input1_id=first, input2_id=second, output_id=result)
    out.alias(op, out.reshape(result, op.output.shape))


@rules.add(aten.softmax.int)
def softmax(op: Op, out: Builder) -> None:
    require_float(op)
    require(op.dim == op.input.rank - 1, "XNNPACK takes softmax over the last dimension only")
    out.unary("Softmax", out.read(op, op.input), out.write(op))


def _pool(
    op: Op,
    out: Builder,
    kind: str,
    source: Tensor,
    result: Tensor,
    kernel: Any,
    stride: Any,
    gaps: Any,
    padding: dict[str, int],
) -> Tensor:
    require(math.prod(kernel) > 1, "XNNPACK's pooling window must be larger than 1x1")
    window = _pair("pooling", kernel) | _pair("stride", stride) | padding
    out.unary(kind, source, result, **window, **_pair("dilation", gaps))
    if not guards.is_needed(op):
        return result
    require(max(gaps) <= 1, "XNNPACK's dilated pooling could drop a NaN")

    def average(x: Tensor) -> Tensor:
        means = like(result, result.shape)
        return out.unary("AvgPooling2d", x, means, **window, **_pair("dilation", (0, 0)))

    return guards.with_nans_of_windows(op, out, result, source, average)


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    ends = op.padding
    if op.ceil_mode:
        require(is_static(op.input.shape[1:3]), "XNNPACK has no ceil_mode for dynamic sizes")
        window = (op.kernel_size, op.stride, op.padding, op.dilation)
        ends = list(map(end_padding, op.input.shape[1:3], op.output.shape[1:3], *window))
    source, padding = out.read(op, op.input), _padding(*op.padding, *ends)
    window = (op.kernel_size, op.stride, op.dilation, padding)
    out.alias(op, _pool(op, out, "MaxPooling2d", source, out.write(op), *window))


@rules.add(aten.avg_pool2d.default, channels_last=True)
def avg_pool(op: Op, out: Builder) -> None:
    require_float(op)
    require(not op.count_include_pad or not any(op.padding), "XNNPACK does not count the padding")
    source = out.read(op, op.input)
    window = (op.kernel_size, op.stride, (0, 0), _padding(*op.padding))
    out.alias(op, _pool(op, out, "AvgPooling2d", source, out.write(op), *window))


def _gathered(op: Op, out: Builder) -> Tensor:
    """The input as [before, reduced, 1, after], with the reduced dimensions together."""
    source, dims = out.read(op, op.input), op.dim
    op.ignore("keepdim")
    order, (before, reduced, after) = gathered(source.shape, dims, dims[0])
    if order != sorted(order):
        source = out.transpose(source, order)
    return out.reshape(source, [before, reduced, 1, after])


@rules.add(aten.mean.dim)
def mean(op: Op, out: Builder) -> None:
    if op.output.encoding:
        require_rescale(op, op.input.encoding.scale, 2**-8)
    if op.dim == [op.input.rank - 3, op.input.rank - 2] and op.keepdim:
        out.unary("GlobalAvgPooling2d", out.read(op, op.input), out.write(op), flags=_KEEP_DIMS)
        return
    source = _gathered(op, out)
    result = out.write(op, [source.shape[0], 1, 1, source.shape[3]])
    out.unary("GlobalAvgPooling2d", source, result, flags=_KEEP_DIMS)
    out.alias(op, out.reshape(result, op.output.shape))


@rules.add(aten.amax.default, shares_scale=True)
def amax(op: Op, out: Builder) -> None:
    source = _gathered(op, out)
    before, size, _, after = source.shape
    require(isinstance(size, int), "XNNPACK cannot take the maximum over a dynamic size")
    result = _pool(
        op,
        out,
        "MaxPooling2d",
        source,
        like(source, [before, 1, 1, after]),
        (size, 1),
        (1, 1),
        (1, 1),
        _padding(0, 0),
    )
    out.alias(op, out.reshape(result, op.output.shape))


@rules.add(aten.upsample_bilinear2d.vec, channels_last=True, shares_scale=True)
def bilinear(op: Op, out: Builder) -> None:
    fixed = op.scale_factors is None and is_static(op.output_size)
    require(fixed, "XNNPACK resizes to a fixed size only")
    flags = _ALIGN_CORNERS if op.align_corners else 0
    source = out.read(op, op.input)
    out.unary(
        "StaticResizeBilinear2D", source, out.write(op), flags=flags, **_pair("new", op.output_size)
    )
