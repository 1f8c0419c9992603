"""Rules for convolutions, matrix products, pooling, reductions and resizing."""

import math
from collections.abc import Sequence

import torch
import tosa_serializer as ts

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding, WeightEncoding
from lowerdeck.ir.axes import (
    gathered,
)
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import squarest
from lowerdeck.rewrites.pooling import weight_of_average
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import MAX_AXIS, Builder, encoding_of, like, static
from lowerdeck_arm.rules import arithmetic, windows
from lowerdeck_arm.rules.windows import Axis, Kernel
from lowerdeck_arm.tosa import INT48, Tensor, scalar

LAYER_RULES = rules = Rules()
_MAX_RESIZE_NUMERATOR = 2**11


def read_real(op: Op, out: Builder) -> Tensor:
    """The first operand of an op that the target has only for real numbers."""
    require(op.input.dtype == torch.float32, f"the target does not have it for {op.input.dtype}")
    return out.read(op.input)


def _kernel(op: Op, depthwise: bool = False) -> Kernel:
    weight, bias = op.weight, op.bias
    require(weight.data is not None, "its weights are computed at run time")
    data = weight.data[:, :, None, None] if weight.rank == 2 else weight.data
    scale = weight.encoding.scale.flatten() if isinstance(weight.encoding, WeightEncoding) else 1.0
    return Kernel(data.permute(0, 2, 3, 1), bias and bias.data, scale, depthwise)


def _axes(op: Op, kernel: Sequence[int], dilation: Sequence[int] = (1, 1)) -> list[Axis]:
    options = (op.output.shape[1:3], kernel, op.stride, op.padding, dilation)
    return [Axis(*values) for values in zip(*options, strict=True)]


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require(not op.transposed, "it is transposed")
    op.ignore("output_padding")
    x = read_real(op, out)
    require(op.groups in (1, x.shape[3]), "TOSA has only dense and depthwise convolutions")
    axes = _axes(op, op.weight.shape[2:], op.dilation)
    y = windows.convolve(out, x, _kernel(op, op.groups > 1), axes, encoding_of(op.output))
    out.write(op, arithmetic.clamp(out, y, *op.clamp))


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    x = read_real(op, out)
    height, width = squarest(x.size // x.shape[-1])
    image, axes = out.reshape(x, (1, height, width, -1)), [Axis(height), Axis(width)]
    y = windows.convolve(out, image, _kernel(op), axes, encoding_of(op.output))
    out.write(op, arithmetic.clamp(out, y, *op.clamp))


@rules.add(aten.matmul.default, fuses_clamp=True)
def matmul(op: Op, out: Builder) -> None:
    batch = static(op.output.shape[:-2])
    a, b = (
        out.reshape(out.expand(x, (*batch, *x.shape[-2:])), (-1, *x.shape[-2:]))
        for x in (read_real(op, out), out.read(op.other))
    )
    require(not (out.profile.u55 and a.dtype == torch.int16), "the U55 has no 16-bit matmul")
    zero_points = [scalar(x.zero_point, x.dtype) for x in (a, b)]
    sums = windows.accumulator(a, (*a.shape[:2], b.shape[2]), b.scale)
    y = out.add("MATMUL", [a, b, *zero_points], sums)
    y = arithmetic.requantize(out, y, encoding_of(op.output))
    out.write(op, arithmetic.clamp(out, y, *op.clamp))


@rules.add(aten.max_pool2d.default, channels_last=True, shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require(list(op.dilation) == [1, 1], "TOSA's pooling has no dilation")
    op.ignore("ceil_mode")
    out.write(op, windows.max_pool(out, read_real(op, out), _axes(op, op.kernel_size)))


@rules.add(aten.avg_pool2d.default, channels_last=True)
def average_pool(op: Op, out: Builder) -> None:
    """As a depthwise convolution: TOSA's own average is rounded on its input's coarser grid."""
    factor = weight_of_average(op)
    x, to = read_real(op, out), encoding_of(op.output)
    out.write(op, windows.window_sums(out, x, _axes(op, op.kernel_size), factor, to))


@rules.add(aten.mean.dim, aten.sum.dim_IntList)
def sum_or_mean(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    x, dims, to = read_real(op, out), op.dim, encoding_of(op.output)
    count = math.prod(x.shape[dim] for dim in dims)
    factor = 1 / count if op.target is aten.mean.dim else 1.0
    if to is None:
        for dim in dims:
            x = arithmetic.total(out, x, dim)
        out.write(op, x if factor == 1 else arithmetic.product(out, x, scalar(factor, x.dtype)))
        return
    require(count * 256**x.dtype.itemsize <= 2**31, "its sum could overflow 32 bits")
    x = _around(out, x, dims)
    before, _, after = x.shape
    height, width = _window(op, count)
    if after > 1 and before == 1 and windows.kernel_fits(height, width):
        image = out.reshape(x, (1, height, width, after))
        out.write(op, windows.image_sums(out, image, factor, to))
        return
    rows = out.transpose(x, (0, 2, 1))
    if out.profile.npu and count > MAX_AXIS:
        require(width <= MAX_AXIS, f"the NPU sums at most {MAX_AXIS} values at a time")
        rows = arithmetic.total(out, out.reshape(rows, (-1, height, width)), 2)
        rows = out.reshape(rows, (before, after, height))
    out.write(op, arithmetic.rescale(out, arithmetic.total(out, rows, 2), to, factor))


def _window(op: Op, count: int) -> tuple[int, int]:
    """An image keeps its own height and width, which saves the NPU a reshape."""
    sizes = [op.input.shape[dim] for dim in op.dim]
    return (sizes[0], sizes[1]) if len(sizes) == 2 else squarest(count)


def _around(out: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    """`x` as [before, reduced, after]."""
    order, sizes = gathered(x.shape, dims, dims[-1])
    return out.reshape(out.transpose(x, order), sizes)


@rules.add(aten.amax.default, aten.amin.default, shares_scale=True)
def largest_or_smallest(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    x = read_real(op, out)
    for dim in op.dim:
        kind = "REDUCE_MAX" if op.target is aten.amax.default else "REDUCE_MIN"
        x = arithmetic.extreme(out, x, dim, kind)
    out.write(op, x)


@rules.add(aten.upsample_nearest2d.vec, channels_last=True, shares_scale=True)
def resize_nearest(op: Op, out: Builder) -> None:
    x = read_real(op, out)
    whole = all(op.output.shape[axis] % x.shape[axis] == 0 for axis in (1, 2))
    require(whole, "it does not enlarge by a whole factor")
    operands = _resize_operands(op, out, x, corners=False)
    shape = static(op.output.shape)
    if out.profile.u55:
        # The U55 takes one image. No pixel is repeated into the next, so the batch can be rows.
        operands[0] = out.reshape(x, (1, -1, *x.shape[2:]))
        shape = (1, shape[0] * shape[1], *shape[2:])
    out.write(op, out.add("RESIZE", operands, like(x, shape), ts.ResizeMode.NEAREST))


@rules.add(aten.upsample_bilinear2d.vec, channels_last=True, shares_scale=True)
def resize_bilinear(op: Op, out: Builder) -> None:
    x = read_real(op, out)
    operands = _resize_operands(op, out, x, op.align_corners)
    require(not out.profile.u55, "Vela does not interpolate on the U55")
    sums = windows.accumulator(x, op.output.shape, 1 / (operands[1][0] * operands[1][2]))
    require(sums.dtype != INT48 or not out.profile.npu, "the NPU resizes only 8-bit images")
    y = out.add("RESIZE", operands, sums, ts.ResizeMode.BILINEAR)
    if x.encoding:
        # The interpolation carries the zero point along.
        y = arithmetic.rescale(out, y, Encoding(x.dtype, x.scale))
    out.write(op, y)


def _resize_operands(op: Op, out: Builder, x: Tensor, corners: bool) -> list:
    """Output pixel i samples the input at (i * denominator + offset) / numerator."""
    require(op.scale_factors is None, "its scale factors give no whole size")
    op.ignore("output_size")
    scale, offsets, borders = list[int](), [], []
    for old, new in zip(x.shape[1:3], op.output.shape[1:3], strict=True):
        require(min(old, new) > 1, "it resizes from or to a single pixel")
        terms = (new - 1, old - 1, 0) if corners else (2 * new, 2 * old, old - new)
        numerator, denominator, offset = (term // math.gcd(*terms) for term in terms)
        fits = numerator <= _MAX_RESIZE_NUMERATOR and denominator < 16 * numerator
        require(fits and max(old, new) < 2**14, "its sizes are beyond TOSA's resize")
        scale += [numerator, denominator]
        offsets.append(offset)
        borders.append((new - 1) * denominator - (old - 1) * numerator + offset)
    if out.profile.npu:
        doubles = scale[:2] == scale[2:] and scale[0] / scale[1] in (2, 4, 8)
        require(doubles, "the NPU enlarges both axes by 2, 4 or 8")
    return [x, tuple(scale), tuple(offsets), tuple(borders)]
