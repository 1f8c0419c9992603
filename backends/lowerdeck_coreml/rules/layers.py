"""Core ML's rules for convolution, matrix products, normalization, pooling and resizing."""

import math
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import AVERAGE_POOLS, MAX_POOLS
from lowerdeck.ir.shapes import is_static
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_coreml.builder import Builder, require_float
from lowerdeck_coreml.program import Tensor
from lowerdeck_coreml.rules.movement import padded, reshaped

LAYER_RULES = rules = Rules()

_SMALLEST_HALF, _SMALLEST_NORMAL_HALF = 2.0**-24, torch.finfo(torch.float16).tiny


def _image(op: Op, out: Builder) -> Tensor:
    require_float(op.input)
    return out.read(op, op.input)


def _fixed(op: Op, out: Builder, value: Value | None) -> Tensor | None:
    require(value is None or value.data is not None, "Core ML needs its parameters to be constant")
    return out.read(op, value) if value else None


def _padding(before: list[int], after: list[int]) -> dict[str, Any]:
    amounts = [amount for pair in zip(before, after, strict=True) for amount in pair]
    require(is_static(amounts), "its padding is dynamic")
    return {"pad_type": "custom", "pad": amounts} if any(amounts) else {"pad_type": "valid"}


@rules.add(aten.convolution.default, fuses_clamp=True)
def convolution(op: Op, out: Builder) -> None:
    require(is_static([*op.weight.shape, *op.stride, op.groups]), "its kernel's size is dynamic")
    if op.weight.data is None:
        plain = not op.transposed and max(op.dilation) == 1 and op.input.rank < 5
        require(plain, "Core ML takes computed weights in plain 1-D and 2-D convolutions only")
    bias = _fixed(op, out, op.bias)
    fields = {"x": _image(op, out), "weight": out.read(op, op.weight), "groups": op.groups}
    fields |= {"strides": list(op.stride), "dilations": list(op.dilation)}
    # Output padding gives back what padding crops. Beyond that it adds elements of pure bias.
    after = [pad - extra for pad, extra in zip(op.padding, op.output_padding, strict=True)]
    fields |= _padding(op.padding, [max(amount, 0) for amount in after])
    kind = "conv_transpose" if op.transposed else "conv"
    if min(after) >= 0:
        out.write(op, out.add(kind, bias=bias, **fields))
        return
    y = padded(out, out.add(kind, **fields), [(0, max(-amount, 0)) for amount in after])
    if bias is not None:
        y = out.apply("add", y, reshaped(out, bias, [-1] + [1] * len(after)))
    out.write(op, y)


@rules.add(aten.linear.default, fuses_clamp=True)
def linear(op: Op, out: Builder) -> None:
    require(op.input.rank <= 3, "Core ML's linear stops at rank 3")
    x, weight, bias = _image(op, out), _fixed(op, out, op.weight), _fixed(op, out, op.bias)
    out.write(op, out.add("linear", x=x, weight=weight, bias=bias))


@rules.add(aten.matmul.default)
def matmul(op: Op, out: Builder) -> None:
    out.write(op, out.apply("matmul", _image(op, out), out.read(op, op.other)))


def _epsilon(op: Op, out: Builder, x: Tensor) -> Tensor:
    """One that vanished in fp16 would turn a row of equal values into NaNs."""
    epsilon = max(op.eps, _SMALLEST_HALF) if x.dtype == "fp16" and op.eps else op.eps
    return out.add("const", x.dtype, val=torch.tensor(epsilon))


@rules.add(aten.layer_norm.default)
def layer_norm(op: Op, out: Builder) -> None:
    op.ignore("cudnn_enable")
    x, axes = _image(op, out), list(range(-len(op.normalized_shape), 0))
    gamma, beta = _fixed(op, out, op.weight), _fixed(op, out, op.bias)
    epsilon = _epsilon(op, out, x)
    out.write(op, out.add("layer_norm", x=x, axes=axes, gamma=gamma, beta=beta, epsilon=epsilon))


@rules.add(aten.batch_norm.default)
def batch_norm(op: Op, out: Builder) -> None:
    op.ignore("training", "momentum", "cudnn_enabled")
    require(op.input.rank >= 3, "Core ML's batch norm starts at rank 3")
    given = {"mean": op.running_mean, "variance": op.running_var, "gamma": op.weight}
    fields = {name: _fixed(op, out, v) for name, v in (given | {"beta": op.bias}).items()}
    precise = op.running_var.data.min() + op.eps >= _SMALLEST_NORMAL_HALF
    require(precise or not op.scheme.half, "a variance is too small for fp16")
    x = _image(op, out)
    out.write(op, out.add("batch_norm", x=x, epsilon=_epsilon(op, out, x), **fields))


def _window(op: Op) -> dict[str, Any]:
    require(is_static([*op.kernel_size, *op.stride]), "its window is dynamic")
    return {"kernel_sizes": list(op.kernel_size), "strides": list(op.stride)}


def _end_padding(op: Op) -> list[int]:
    """With this, rounding down gives the windows of `ceil_mode`, whatever the image's size.

    MIL's own `ceil_mode` has no 3-D form, and keeps a last window that PyTorch drops.
    """
    axes = zip(op.padding, op.stride, op.kernel_size, strict=True)
    return [min(pad + step - 1, kernel - 1) if op.ceil_mode else pad for pad, step, kernel in axes]


@rules.add(*MAX_POOLS.values(), shares_scale=True)
def max_pool(op: Op, out: Builder) -> None:
    require(max(op.dilation) == 1, "Core ML has no dilated pooling")
    fields = _window(op) | _padding(op.padding, _end_padding(op))
    out.write(op, out.add("max_pool", x=_image(op, out), **fields))


@rules.add(*AVERAGE_POOLS.values())
def average_pool(op: Op, out: Builder) -> None:
    x, window, divisor = _image(op, out), _window(op), op.divisor_override
    before, after = list(op.padding), _end_padding(op)
    exclude = not (op.count_include_pad or divisor)
    if op.ceil_mode and op.count_include_pad and not divisor:
        # PyTorch counts the padding but not the overhang, so the padding has to be real.
        x = padded(out, x, [(pad, pad) for pad in before]) if any(before) else x
        after = [end - pad for end, pad in zip(after, before, strict=True)]
        before, exclude = [0] * len(before), True
    fields = window | _padding(before, after)
    y = out.add("avg_pool", x=x, exclude_padding_from_average=exclude, **fields)
    out.write(op, out.apply("mul", y, math.prod(op.kernel_size) / divisor) if divisor else y)


def _whole_factors(op: Op) -> dict[str, int] | None:
    factors = op.scale_factors
    if op.output_size is not None and is_static([*op.output_size, *op.input.shape[2:]]):
        factors = [new / old for new, old in zip(op.output_size, op.input.shape[2:], strict=True)]
    if factors is None or any(factor != int(factor) for factor in factors):
        return None
    return {"scale_factor_height": int(factors[0]), "scale_factor_width": int(factors[1])}


@rules.add(aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec, shares_scale=True)
def nearest(op: Op, out: Builder) -> None:
    factors = _whole_factors(op)
    require(factors, "Core ML says which neighbour is nearest for whole factors only")
    out.write(op, out.add("upsample_nearest_neighbor", x=_image(op, out), **factors or {}))


@rules.add(aten.upsample_bilinear2d.vec)
def bilinear(op: Op, out: Builder) -> None:
    x, corners = _image(op, out), bool(op.align_corners)
    if factors := _whole_factors(op):
        out.write(op, out.add("upsample_bilinear", x=x, align_corners=corners, **factors))
        return
    fixed = op.output_size is not None and is_static(op.output_size)
    require(fixed, "Core ML resizes by whole factors or to a fixed size")
    height, width = op.output_size
    require(not corners or min(height, width) > 1, "one pixel has no corners to align")
    sizes = {"target_size_height": height, "target_size_width": width}
    mode = "STRICT_ALIGN_CORNERS" if corners else "UNALIGN_CORNERS"
    out.write(op, out.add("resize_bilinear", x=x, sampling_mode=mode, **sizes))
