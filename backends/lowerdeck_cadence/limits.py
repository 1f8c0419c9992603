"""The calls that HiFi's kernels get wrong or reject, although their schemas allow them.

The rules, the host's placement and our own C kernels all read this one table. Its facts are from
backends/cadence/hifi/operators in ExecuTorch, and from the nnlib functions named in the comments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import require

# Anything with a `shape` and a `dtype`: a tensor, a `TensorType`, or the C generator's tensor.
Typed = Any
Ints = Sequence[int]
MOST_JOINED = 10
# From this rank on, `mean` does not call nnlib.
PORTABLE_MEAN_RANK = 5

_NHWC, _NCHW = (f"cadence::quantized_conv2d_{x}.per_tensor_out" for x in ("nhwc", "nchw"))
_MATMUL = "cadence::quantized_matmul_asym8sxasym8s_asym8s.out"
_LINEAR = "cadence::quantized_linear_asym8sxasym8s_asym8s.per_tensor_out"
_RELU = "cadence::quantized_relu_asym8s_asym8s.per_tensor_out"
_MAX_POOL = "cadence::quantized_max_pool2d_nhwc.out"
_LAYER_NORM = "cadence::quantized_layer_norm.per_tensor_out"


@dataclass(frozen=True)
class Limit:
    kernels: tuple[str, ...]
    text: str  # ends a sentence that starts with the kernel's name
    # Takes the output, and then the call's arguments in the order of its schema.
    holds: Callable[..., bool]


LIMITS: list[Limit] = []


def broken_limit(kernel: str | None, out: Typed, *arguments: Any) -> str | None:
    """Why HiFi cannot be given this call, or None if it can."""
    for limit in LIMITS:
        if kernel in limit.kernels and not limit.holds(out, *arguments):
            return f"HiFi's {str(kernel).partition('::')[2].partition('.')[0]} {limit.text}"
    return None


def require_within_limits(kernel: str | None, out: Typed, *arguments: Any) -> None:
    reason = broken_limit(kernel, out, *arguments)
    require(reason is None, str(reason))


def _limit(text: str, *kernels: str) -> Callable[[Callable[..., bool]], None]:
    return lambda holds: LIMITS.append(Limit(kernels, text, holds))


def _aten(names: str) -> list[str]:
    return [f"aten::{name}" if "." in name else f"aten::{name}.out" for name in names.split()]


def _tensors(arguments: Sequence[Any]) -> list[Typed]:
    items = (item for a in arguments for item in (a if isinstance(a, list) else [a]))
    return [item for item in items if hasattr(item, "shape")]


# Convolutions run in nnlib where they can, and in a plain loop otherwise.


def _is_nhwc_in_nnlib(x: Typed, weight: Typed, rest: Sequence[Any]) -> bool:
    _, _, _, dilation, groups, _, weight_zero_point = rest[:7]
    is_depthwise = len(weight.shape) < len(x.shape)
    return max(dilation) == 1 and weight_zero_point == 0 and (groups == 1 or is_depthwise)


def _is_nchw_in_nnlib(x: Typed, rest: Sequence[Any]) -> bool:
    _, _, _, dilation, groups = rest[:5]
    return max(dilation) == 1 and groups in (1, x.shape[1])


def _scales_down(rest: Sequence[Any]) -> bool:
    """The wrapper gives nnlib int32(factor * 2**31), rounded in float32, and no shift."""
    sum_scale, out_scale = rest[7:9]
    return 2.0**-23 <= sum_scale / out_scale < 1 - 2.0**-20


_FACTOR = "can only scale its sums by a factor from 2^-23 to 1, where it calls nnlib"


@_limit(_FACTOR, _NHWC)
def _nhwc_factor(out: Typed, x: Typed, weight: Typed, *rest: Any) -> bool:
    return not _is_nhwc_in_nnlib(x, weight, rest) or _scales_down(rest)


@_limit(_FACTOR, _NCHW)
def _nchw_factor(out: Typed, x: Typed, weight: Typed, *rest: Any) -> bool:
    return not _is_nchw_in_nnlib(x, rest) or _scales_down(rest)


@_limit("ignores the weights' zero point, where it calls nnlib", _NCHW)
def _nchw_zero_point(out: Typed, x: Typed, weight: Typed, *rest: Any) -> bool:
    return not _is_nchw_in_nnlib(x, rest) or rest[6] == 0


@_limit("gets a strided 1-D convolution wrong on some cores, where it calls nnlib", _NHWC)
def _strided_line(out: Typed, x: Typed, weight: Typed, *rest: Any) -> bool:
    """Cadence's own conv1d kernels avoid this. nnlib runs a row and a column in the same way."""
    _, stride, _, _, groups = rest[:5]
    is_line = len(x.shape) == 3 or 1 in x.shape[1:3]
    return not (_is_nhwc_in_nnlib(x, weight, rest) and groups == 1 and is_line and max(stride) > 1)


@_limit("holds its groups, strides, paddings and dilations in 16 bits", _NHWC, _NCHW)
def _short_options(out: Typed, x: Typed, weight: Typed, bias: Typed, *rest: Any) -> bool:
    stride, padding, dilation, groups = rest[:4]
    return max(*stride, *padding, *dilation, groups) < 2**15


@_limit("needs a window that fits in its input", _MAX_POOL)
def _window_fits(out: Typed, x: Typed, window: Ints, *_: Any) -> bool:
    """xa_nn_maxpool_8 of nnlib 4.1 does not count the padding."""
    return all(k <= size for k, size in zip(window, x.shape[1:3], strict=False))


@_limit("ignores dilation", _MAX_POOL)
def _undilated(out: Typed, x: Typed, *options: Any) -> bool:
    return max(options[3]) == 1


@_limit("does not broadcast", _MATMUL)
def _equal_batches(out: Typed, a: Typed, a_zero: int, b: Typed, *_: Any) -> bool:
    return tuple(a.shape[:-2]) == tuple(b.shape[:-2])


@_limit("takes its second operand to have the first one's shape, unless transposed", _MATMUL)
def _transposed(out: Typed, a: Typed, a_zero: int, b: Typed, *rest: Any) -> bool:
    return rest[-1] or tuple(a.shape) == tuple(b.shape)


@_limit("reads past its zero bias if it has more columns than its first matrix has values", _MATMUL)
def _bias_fits(out: Typed, a: Typed, *_: Any) -> bool:
    return math.prod(a.shape[-2:]) >= out.shape[-1]


def _rescale_at(position: int) -> Callable[..., bool]:
    return lambda out, *given: given[position] >= 0 and abs(given[position + 1]) <= 31


for _kernel, _position in ((_LINEAR, 5), (_MATMUL, 5), (_RELU, 3)):
    _limit("needs a positive multiplier, and a shift within 31", _kernel)(_rescale_at(_position))


@_limit("sums the squares of a row in 32 bits", _LAYER_NORM)
def _squares_fit(out: Typed, x: Typed, *_: Any) -> bool:
    return x.shape[-1] * 255**2 < 2**31


@_limit("normalizes only the last dimension", _LAYER_NORM)
def _last_dimension(out: Typed, x: Typed, scale: float, zero: int, shape: Ints, *_: Any) -> bool:
    return math.prod(shape) == x.shape[-1]


# The ATen kernels call nnlib for some types and ranks, and often ignore that it failed.

_BITWISE = _aten("bitwise_and.Tensor_out bitwise_or.Tensor_out bitwise_xor.Tensor_out")
_POWER_AND_ANGLE = _aten("pow.Tensor_Tensor_out atan2")


@_limit("broadcasts only operands of one rank, of at most 8", *_BITWISE, *_POWER_AND_ANGLE)
def _one_rank(out: Typed, a: Typed, b: Typed) -> bool:
    """xa_nn_broadcast_8_8 and xa_nn_broadcast_32_32 get each shape as it is."""
    if out.dtype not in (torch.bool, torch.float32) or tuple(a.shape) == tuple(b.shape):
        return True
    return len(a.shape) == len(b.shape) <= 8


@_limit(
    "reads every operand as float32 if its result is float32",
    *_aten("add sub rsqrt mean"),
    *_POWER_AND_ANGLE,
)
def _all_float32(out: Typed, *arguments: Any) -> bool:
    return out.dtype != torch.float32 or all(x.dtype == out.dtype for x in _tensors(arguments))


@_limit("takes no bfloat16", *_aten("sub mul div div.out_mode maximum minimum mean _softmax bmm"))
def _no_bfloat16(out: Typed, *_: Any) -> bool:
    return out.dtype != torch.bfloat16


@_limit("takes no float16", *_aten("div div.out_mode"))
def _no_float16(out: Typed, *_: Any) -> bool:
    return out.dtype != torch.float16


@_limit("takes no booleans", *_aten("sigmoid"))
def _no_booleans(out: Typed, x: Typed) -> bool:
    return x.dtype != torch.bool


@_limit(
    "takes no empty tensor",
    *_aten("add cat remainder.Tensor_out permute_copy _softmax mean mm bmm"),
    *_BITWISE,
    *_POWER_AND_ANGLE,
)
def _not_empty(out: Typed, *arguments: Any) -> bool:
    """`cat` skips empty parts itself."""
    return all(all(x.shape) for x in (out, *arguments) if hasattr(x, "shape"))


@_limit(f"joins at most {MOST_JOINED} float32 or int32 tensors, of rank 6 or less", "aten::cat.out")
def _few_parts(out: Typed, parts: Sequence[Typed], *_: Any) -> bool:
    """xa_nn_concat_32_32"""
    in_nnlib = out.dtype in (torch.float32, torch.int32)
    return not in_nnlib or (len(parts) <= MOST_JOINED and len(out.shape) <= 6)


@_limit("copies bytes, so its parts must have one type", "aten::cat.out")
def _one_type(out: Typed, parts: Sequence[Typed], *_: Any) -> bool:
    return all(x.dtype == out.dtype for x in parts)


@_limit("overruns its scratch if its rows are longer than their number", "aten::bmm.out")
def _scratch_fits(out: Typed, a: Typed, b: Typed) -> bool:
    """It transposes an n x p matrix into room for the batch x m x p result."""
    return out.dtype != torch.float32 or a.shape[-1] <= math.prod(out.shape[:-1])


@_limit("averages at most 1,024 float32 values along an axis", "aten::mean.out")
def _short_axes(out: Typed, x: Typed, dims: Ints | None, *_: Any) -> bool:
    """xa_nn_reduce_mean_4D_f32_f32"""
    in_nnlib = out.dtype == torch.float32 and len(x.shape) < PORTABLE_MEAN_RANK
    return not in_nnlib or all(x.shape[dim] <= 1024 for dim in dims or range(len(x.shape)))


@_limit("divides integers in float32, which holds only 24 bits", "aten::div.out_mode")
def _narrow_integers(out: Typed, *_: Any) -> bool:
    return out.dtype not in (torch.int32, torch.int64)


@_limit("gives an integer the sign of its dividend", "aten::remainder.Tensor_out")
def _no_signed_integers(out: Typed, *_: Any) -> bool:
    return out.dtype.is_floating_point or not out.dtype.is_signed


@_limit("reads any other type as if it were float32", "aten::fmod.Tensor_out")
def _fmod_in_float32(out: Typed, a: Typed, b: Typed) -> bool:
    return torch.float32 in (a.dtype, b.dtype) or not (a.shape and b.shape)


@_limit("fills only half of an int64 tensor", "aten::full.out")
def _no_int64(out: Typed, *_: Any) -> bool:
    return out.dtype != torch.int64
