"""Normalization, activations and reductions in terms of basic arithmetic."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_size
from lowerdeck.rewrites.table import REWRITES

_MAX_MULTIPLIED_POWER = 8
# Past this, softplus equals its operand in fp32, so a higher threshold changes nothing.
SOFTPLUS_LINEAR = 17


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize < 4 else x


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    wide = _wide(x)
    centered = wide - wide.mean(dims, keepdim=True)
    return (centered * torch.rsqrt((centered * centered).mean(dims, keepdim=True) + eps)).to(
        x.dtype
    )


def _over(number: float, x: Tensor) -> Tensor:
    """Python's `/` would take a reciprocal, and then a product."""
    return torch.div(torch.tensor(number, dtype=x.dtype), x)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    if weight is not None:
        x = x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


@REWRITES.add(aten.batch_norm.default)
def batch_norm_as_arithmetic(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *options: Any
) -> Tensor:
    scale = _affine(torch.rsqrt(_wide(var) + options[2]), weight, None)
    shift = -mean * scale if bias is None else bias - mean * scale
    return _affine(_wide(x), scale, shift, x.ndim - 2).to(x.dtype)


@REWRITES.add(aten.layer_norm.default, fragile=True)
def layer_norm_as_arithmetic(
    x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps), weight, bias)


@REWRITES.add(aten.rms_norm.default, fragile=True)
def rms_norm_as_arithmetic(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> Tensor:
    wide = _wide(x)
    power = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    return _affine(wide * torch.rsqrt(power + eps), weight, None).to(x.dtype)


@REWRITES.add(aten.group_norm.default, fragile=True)
def group_norm_as_arithmetic(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Tensor:
    if groups == x.shape[1] and x.ndim > 2:
        normal = _standardized(x, list(range(2, x.ndim)), eps)
    else:
        rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
        normal = _standardized(rows, [2], eps).reshape(x.shape)
    return _affine(normal, weight, bias, x.ndim - 2)


@REWRITES.add(aten.softmax.int, aten.log_softmax.int)
def softmax_on_last_axis(op: Any, x: Tensor, dim: int, dtype: None) -> Tensor:
    require(dim != x.ndim - 1, "already on the last axis")
    return op(x.movedim(dim, -1), -1).movedim(-1, dim)


@REWRITES.add(aten.softmax.int, aten.log_softmax.int, fragile=True)
def softmax_as_arithmetic(op: Any, x: Tensor, dim: int, dtype: None) -> Tensor:
    require(not same_size(x.shape[dim], 0), "it has no elements")
    shifted = x - x.amax(dim, keepdim=True)
    powers = shifted.exp()
    total = powers.sum(dim, keepdim=True)
    return powers * total.reciprocal() if op is aten.softmax.int else shifted - total.log()


@REWRITES.add(aten.sum.dim_IntList)
def sum_as_mean(x: Tensor, dims: list[int], keepdim: bool, dtype: Any = None) -> Tensor:
    sizes = [x.shape[dim] for dim in dims]
    require(x.is_floating_point() and is_static(sizes) and all(sizes), "no fixed count of floats")
    return x.mean(dims, keepdim) * math.prod(sizes)


@REWRITES.add(aten.amin.default)
def amin_as_amax(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    require(x.is_floating_point(), "negating an integer can overflow")
    return -(-x).amax(dims, keepdim)


@REWRITES.add(aten.neg.default)
def neg_as_mul(x: Tensor) -> Tensor:
    return x * -1


@REWRITES.add(aten.silu.default)
def silu_as_sigmoid(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@REWRITES.add(aten.hardsigmoid.default)
def hardsigmoid_as_clamp(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) * (1 / 6)


@REWRITES.add(aten.hardswish.default)
def hardswish_as_clamp(x: Tensor) -> Tensor:
    return x * hardsigmoid_as_clamp(x)


@REWRITES.add(aten._prelu_kernel.default, aten.leaky_relu.default, fragile=True)
def prelu_as_clamps(x: Tensor, slope: Any) -> Tensor:
    return x.clamp(min=0) + x.clamp(max=0) * slope


@REWRITES.add(aten.elu.default, fragile=True)
def elu_with_scales(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    require((alpha, scale, input_scale) != (1, 1, 1) and input_scale > 0, "already a plain ELU")
    negative = aten.elu.default(x.clamp(max=0) * input_scale)
    return (x.clamp(min=0) + negative * alpha) * scale


@REWRITES.add(aten.pow.Tensor_Scalar, fragile=True)
def power_as_products(x: Tensor, exponent: Any) -> Tensor:
    require(
        isinstance(exponent, int | float) and abs(exponent) <= _MAX_MULTIPLIED_POWER, "too large"
    )
    require(exponent * 2 == int(exponent * 2), "not a whole or half power")
    if exponent == -0.5:
        return x.rsqrt()
    if exponent < 0:
        return 1 / power_as_products(x, -exponent)
    result = x.sqrt() if exponent % 1 else x
    for _ in range(math.ceil(exponent) - 1):
        result = result * x
    return result


@REWRITES.add(aten.reciprocal.default)
def reciprocal_as_div(x: Tensor) -> Tensor:
    return _over(1, x)


@REWRITES.add(aten.div.Tensor, fragile=True)
def div_as_reciprocal(a: Tensor, b: Tensor) -> Tensor:
    return a * b.reciprocal()


@REWRITES.add(aten.log2.default, aten.log10.default, fragile=True)
def log_with_base(op: Any, x: Tensor) -> Tensor:
    return x.log() * (1 / math.log(2 if op is aten.log2.default else 10))


@REWRITES.add(aten.exp2.default, fragile=True)
def exp2_as_exp(x: Tensor) -> Tensor:
    return (x * math.log(2)).exp()


@REWRITES.add(aten.trunc.default, fragile=True)
def trunc_as_floor_and_ceil(x: Tensor) -> Tensor:
    return x.clamp(min=0).floor() + x.clamp(max=0).ceil()


@REWRITES.add(aten.tan.default, fragile=True)
def tan_as_quotient(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@REWRITES.add(aten.log_sigmoid.default, fragile=True)
def log_sigmoid_as_log1p(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@REWRITES.add(aten.round.decimals, fragile=True)
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@REWRITES.add(aten.softplus.default, fragile=True)
def softplus_without_overflow(x: Tensor, beta: float, threshold: float) -> Tensor:
    """The plain log(1 + exp(x)) overflows fp16 at 11, and no integer grid spans its exponential."""
    require(beta > 0, "its beta is not positive")
    smooth = x.clamp(min=0) + (x.abs() * -beta).exp().log1p() * (1 / beta)
    return smooth if threshold >= SOFTPLUS_LINEAR else torch.where(x > threshold / beta, x, smooth)


@REWRITES.add(aten.mish.default, fragile=True)
def mish_as_sigmoid(x: Tensor) -> Tensor:
    """tanh(softplus(x)) is (1 - q * q) / (1 + q * q), where q is 1 - sigmoid(x)."""
    gate = x.sigmoid()
    rising = gate * (2 - gate)
    return x * (rising / (2 - rising))


@REWRITES.add(aten.log1p.default, fragile=True)
def log1p_as_log(x: Tensor) -> Tensor:
    """Near zero, where 1 + x would lose most of x, a ratio of polynomials stands for the log."""
    require(x.is_floating_point(), "it takes integers")
    near = x.clamp(-1 / 3, 1 / 2)
    # log(1 + near) is 2 atanh(s), fitted here at Chebyshev's nodes to within 6e-8.
    s = near / (near + 2)
    beyond = (x + 1).log() - (near + 1).log()
    return beyond + s * (0.896633508 + _over(1.826242549, 1.655154842 - s * s))


@REWRITES.add(aten.expm1.default, fragile=True)
def expm1_as_tanh(x: Tensor) -> Tensor:
    """Unlike exp(x) - 1, this does not cancel near zero."""
    return (x * 0.5).tanh() * (x.exp() + 1)
