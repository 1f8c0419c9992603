"""XNNPACK's rules for elementwise ops and data movement."""

import math

import torch

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir import ops
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten, clamp_bounds
from lowerdeck.ir.shapes import is_static
from lowerdeck.rules import Op, Rules
from lowerdeck_xnnpack import ranges
from lowerdeck_xnnpack.builder import Builder, like
from lowerdeck_xnnpack.rules import guards
from lowerdeck_xnnpack.rules.layers import clamp_of, require_float, require_rescale

ELEMENTWISE_RULES = rules = Rules()

# Beyond these, sigmoid is 0 or 1 in fp32, and GELU is within 1e-4 of 0.
_SIGMOID_FLAT, _GELU_FLAT = 128.0, 4.0
_UNARY = {
    aten.tanh.default: "Tanh",
    aten.hardswish.default: "Hardswish",
    aten.abs.default: "Abs",
    aten.neg.default: "Negate",
}
_FLOAT_UNARY = {
    aten.floor.default: "Floor",
    aten.ceil.default: "Ceiling",
    aten.sin.default: "Sin",
    aten.cos.default: "Cos",
}
_EXTREMES = {aten.maximum.default: "Maximum", aten.minimum.default: "Minimum"}


@rules.add(*_UNARY)
def unary(op: Op, out: Builder) -> None:
    out.unary(_UNARY[op.target], out.read(op, op.input), out.write(op))


@rules.add(*_FLOAT_UNARY)
def float_unary(op: Op, out: Builder) -> None:
    require_float(op)
    out.unary(_FLOAT_UNARY[op.target], out.read(op, op.input), out.write(op))


@rules.add(aten.exp.default)
def exp(op: Op, out: Builder) -> None:
    require_float(op)
    x = out.read(op, op.input)
    out.alias(op, guards.with_nans_of(op, out, out.unary("Exp", x, out.write(op)), x))


_OF_POSITIVES = {
    aten.sqrt.default: ("SquareRoot", guards.square_root),
    aten.log.default: ("Log", guards.logarithm),
}


@rules.add(*_OF_POSITIVES)
def function_of_positives(op: Op, out: Builder) -> None:
    require_float(op)
    x, (name, guarded) = out.read(op, op.input), _OF_POSITIVES[op.target]
    if guards.is_needed(op):
        out.alias(op, guarded(op, out, x))
    else:
        out.unary(name, x, out.write(op))


@rules.add(aten.sigmoid.default)
def sigmoid(op: Op, out: Builder) -> None:
    x = out.read(op, op.input)
    if x.dtype == torch.float32 and not is_marked(op.node, ranges.NOT_HUGE):
        # A kernel gives NaN for numbers as large as a mask's.
        x = guards.clamped(out, x, -_SIGMOID_FLAT, _SIGMOID_FLAT)
    out.unary("Sigmoid", x, out.write(op))


@rules.add(aten.rsqrt.default)
def rsqrt(op: Op, out: Builder) -> None:
    require_float(op)
    x = out.read(op, op.input)
    if is_marked(op.node, ranges.NOT_ZERO):
        out.unary("ReciprocalSquareRoot", x, out.write(op))
        return
    # That kernel gives NaN for zero, and the square root's does for infinity.
    require(not op.scheme.half, "XNNPACK's fp16 kernels give NaN at an end of its range")
    one, root = out.constant(op, torch.ones([])), guards.square_root(op, out, x)
    out.add("Div", input1_id=one, input2_id=root, output_id=out.write(op))


@rules.add(aten.gelu.default)
def gelu(op: Op, out: Builder) -> None:
    x, by_tanh = out.read(op, op.input), op.approximate == "tanh"
    if by_tanh and x.dtype == torch.float16:
        # The kernel's tanh stops short of -1, so its result would grow with the operand.
        x = guards.clamped(out, x, -_GELU_FLAT, math.inf)
    out.unary("ApproxGelu" if by_tanh else "Gelu", x, out.write(op))


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    bounds = clamp_bounds(op.min, op.max)
    out.unary("Clamp", out.read(op, op.input), out.write(op), clamp=bounds)


@rules.add(aten.leaky_relu.default)
def leaky_relu(op: Op, out: Builder) -> None:
    source = out.read(op, op.input)
    if op.output.encoding:
        ratio = op.input.encoding.scale / op.output.encoding.scale
        for factor in (ratio, abs(ratio * op.negative_slope)):
            require(2**-8 <= factor < 2**7, "its scales are too far apart for XNNPACK")
    out.unary("LeakyReLU", source, out.write(op), negative_slope=float(op.negative_slope))


@rules.add(aten.elu.default)
def elu(op: Op, out: Builder) -> None:
    require(op.alpha > 0, "XNNPACK's ELU needs a positive alpha")
    out.unary("ELU", out.read(op, op.input), out.write(op), alpha=float(op.alpha))


def _binary(op: Op, out: Builder, kind: str, other: str = "other") -> None:
    first, second = out.read(op, op.input), out.read(op, getattr(op, other))
    out.add(kind, clamp_of(op), input1_id=first, input2_id=second, output_id=out.write(op))


@rules.add(aten.add.Tensor, aten.sub.Tensor, fuses_clamp=True)
def add_or_subtract(op: Op, out: Builder) -> None:
    for operand in (op.input, op.other) if op.output.encoding else ():
        require_rescale(op, operand.encoding.scale, 2**-10)
    _binary(op, out, "Add" if op.target is aten.add.Tensor else "Subtract")


@rules.add(aten.mul.Tensor, fuses_clamp=True)
def multiply(op: Op, out: Builder) -> None:
    if op.output.encoding:
        require_rescale(op, op.input.encoding.scale * op.other.encoding.scale, 2**-16)
    _binary(op, out, "Multiply")


@rules.add(aten.div.Tensor, fuses_clamp=True)
def divide(op: Op, out: Builder) -> None:
    require_float(op)
    _binary(op, out, "Div")


@rules.add(*_EXTREMES)
def maximum_or_minimum(op: Op, out: Builder) -> None:
    require_float(op)
    first, second, result = out.read(op, op.input), out.read(op, op.other), out.write(op)
    out.add(_EXTREMES[op.target], input1_id=first, input2_id=second, output_id=result)
    out.alias(op, guards.with_nans_of(op, out, result, first, second))


@rules.add(aten._prelu_kernel.default)
def prelu(op: Op, out: Builder) -> None:
    require_float(op)
    _binary(op, out, "PReLU", "weight")


@rules.add(aten._to_copy.default)
def cast(op: Op, out: Builder) -> None:
    require_float(op)
    source = out.read(op, op.input)
    out.alias(op, out.convert(source, op.dtype) if op.dtype == torch.float16 else source)


@rules.add(ops.FAKE_QUANTIZE, ops.DEQUANTIZE)
def convert(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    if op.input.encoding and op.output.encoding:
        ratio = op.input.encoding.scale / op.output.encoding.scale
        require(2**-8 <= ratio <= 2**7, "its scales are too far apart for XNNPACK")
    out.unary("Convert", out.read(op, op.input), out.write(op))


@rules.add(ops.AS_STORED)
def as_stored(op: Op, out: Builder) -> None:
    out.as_stored(op)


@rules.add(aten.reshape.default)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    out.alias(op, out.reshape(out.read(op, op.input), op.output.shape))


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    out.alias(op, out.transpose(out.read(op, op.input), op.dims))


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    require(op.step == 1, "XNNPACK's slice has no step")
    fixed = is_static([op.start, op.end, op.input.shape[op.dim]])
    require(fixed, "XNNPACK cannot slice a dynamic dimension")
    offsets = [op.start if dim == op.dim else 0 for dim in range(op.input.rank)]
    # A size of zero takes the whole dimension.
    sizes = [size if isinstance(size, int) else 0 for size in op.output.shape]
    source = out.read(op, op.input)
    out.unary(
        "StaticSlice", source, out.write(op), num_dims=len(sizes), offsets=offsets, sizes=sizes
    )


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    require(len(op.tensors) <= 5, "XNNPACK joins at most five tensors")
    out.concatenate([out.read(op, part) for part in op.tensors], op.dim, out.write(op))


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    require(is_static(op.pad), "XNNPACK cannot pad by a dynamic amount")
    value = float(op.value)
    require(math.isfinite(value), "XNNPACK's padding value must be finite")
    before, after = zip(*pad_pairs(op.input.rank, op.pad), strict=True)
    fields = {"pre_paddings": list(before), "post_paddings": list(after), "padding_value": value}
    out.unary("StaticConstantPad", out.read(op, op.input), out.write(op), **fields)


@rules.add(aten.upsample_nearest2d.vec, channels_last=True, shares_scale=True)
def nearest(op: Op, out: Builder) -> None:
    """Whole factors up to five, as copies of each pixel and then of each row."""
    batch, height, width, channels = op.input.shape
    fixed = op.scale_factors is None and is_static([height, width, channels, *op.output_size])
    require(fixed, "XNNPACK resizes between fixed sizes only")
    factors = [new / old for new, old in zip(op.output_size, (height, width), strict=True)]
    require(all(f in (1, 2, 3, 4, 5) for f in factors), "XNNPACK has no nearest-neighbour resize")
    x = out.read(op, op.input)
    for copies, rows in ((int(factors[1]), height * width), (int(factors[0]), height)):
        length = math.prod(x.shape[1:]) // rows
        if copies > 1:
            x = out.reshape(x, [batch, rows, length])
            x = out.concatenate([x] * copies, 2, like(x, [batch, rows, length * copies]))
    out.alias(op, out.reshape(x, op.output.shape))
