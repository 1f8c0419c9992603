"""Rewrites that suit the HTP alone. They are tried before the shared ones."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit, result_of
from lowerdeck.rewrites import exact
from lowerdeck.rewrites.arithmetic import round_to_decimals
from lowerdeck.rewrites.pooling import adaptive_max_by_windows
from lowerdeck.rewrites.selection import kth_value_by_top_k
from lowerdeck_qnn.ops import LARGEST_POSITIONS

_own = shared.Rewrites()
_ANY = (aten.any.default, aten.any.dim, aten.any.dims)
_ALL = (aten.all.default, aten.all.dim, aten.all.dims)


_own.add(aten.cumsum.default)(exact.cumsum_as_linear)


@_own.add(aten.group_norm.default)
def group_norm_of_an_image(x: Tensor, groups: int, *options: Any) -> Tensor:
    require(x.ndim != 4, "already an image")
    image = x.reshape(*x.shape[:2], math.prod(x.shape[2:-1]), -1)
    return emit(aten.group_norm.default, image, groups, *options).reshape(x.shape)


@_own.add(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def shuffle_of_a_batch(op: Any, x: Tensor, factor: int) -> Tensor:
    require(x.ndim != 4, "already a batch of images")
    return op(x.reshape(-1, *x.shape[-3:]), factor).reshape(result_of(op, x, factor).shape)


@_own.add(aten.topk.default)
def top_k_by_positions(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    require(x.ndim and k and x.is_floating_point(), "it does not pick among floats")
    rows = x.movedim(dim, -1)
    positions = emit(LARGEST_POSITIONS, rows if largest else -rows, k)
    return [part.movedim(-1, dim) for part in (rows.gather(-1, positions), positions)]


@_own.add(aten.median.dim, aten.median.default, fragile=True)
def median_of_numbers(op: Any, x: Tensor, dim: int = 0, keepdim: bool = False) -> Any:
    """The HTP has no NaN to look for. A median is often far smaller than an 8-bit step."""
    require(x.numel() and x.is_floating_point(), "it has no floats")
    if op is aten.median.default:
        return median_of_numbers(aten.median.dim, x.reshape(-1))[0]
    require(x.ndim, "it has no dimensions")
    return kth_value_by_top_k(x, (x.shape[dim] + 1) // 2, dim, keepdim)


@_own.add(*_ANY, *_ALL, fragile=True)
def any_as_maximum(op: Any, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    require(x.dtype != torch.uint8 and x.numel() and dims != [], "it does not give one truth")
    ones = (x if x.dtype == torch.bool else x != 0).float()
    dims = [] if dims is None else dims
    return (ones.amax(dims, keepdim) if op in _ANY else ones.amin(dims, keepdim)) > 0.5


@_own.add(aten.index_copy.default)
def index_copy_as_put(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require(x.ndim and source.ndim == x.ndim, "it copies a scalar")
    return emit(aten.index_put.default, x, [*[None] * (dim % x.ndim), index.reshape(-1)], source)


@_own.add(aten.scatter.value)
def scatter_of_a_constant(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.scatter(dim, index, torch.full(index.shape, value, dtype=x.dtype))


@_own.add(aten.diagonal.default)
def diagonal_as_gather(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    matrices = x.movedim((first, second), (-2, -1))
    rows, columns = matrices.shape[-2:]
    positions = torch.arange(rows * columns).reshape(rows, columns).diagonal(offset)
    return matrices.flatten(-2).index_select(-1, positions.contiguous())


@_own.add(aten.asin.default, aten.acos.default, fragile=True)
def arc_as_atan(op: Any, x: Tensor) -> Tensor:
    other = ((1 - x) * (1 + x)).sqrt()
    return (x / (1 + other)).atan() * 2 if op is aten.asin.default else torch.atan2(other, x)


@_own.add(aten.atan2.default, fragile=True)
def atan2_as_atan(y: Tensor, x: Tensor) -> Tensor:
    """The smaller over the larger, so that the quotient cannot overflow."""
    require(x.is_floating_point() and y.is_floating_point(), "it takes integers")
    rise, run = y.abs(), x.abs()
    larger = torch.maximum(rise, run)
    angle = (torch.minimum(rise, run) / torch.where(larger == 0, 1.0, larger)).atan()
    angle = torch.where(rise > run, math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


@_own.add(aten.cosh.default, aten.sinh.default, fragile=True)
def hyperbolic_as_exp(op: Any, x: Tensor) -> Tensor:
    """The halves are in the exponents, so that it overflows only where the result does."""
    cosh = (x - math.log(2)).exp() + (-math.log(2) - x).exp()
    return cosh if op is aten.cosh.default else cosh * x.tanh()


@_own.add(aten.asinh.default, fragile=True)
def asinh_as_log(x: Tensor) -> Tensor:
    """Past 64 it grows as the logarithm does, which spares a square that would overflow."""
    size = x.abs()
    near = size.clamp(max=64)
    small = (near + near * (near / (1 + (1 + near * near).sqrt()))).log1p()
    return (small + (size * (1 / 64)).clamp(min=1).log()) * x.sign()


@_own.add(aten.acosh.default, fragile=True)
def acosh_as_log(x: Tensor) -> Tensor:
    above = x.clamp(max=64) - 1
    return (above + (above * (above + 2)).sqrt()).log1p() + (x * (1 / 64)).clamp(min=1).log()


@_own.add(aten.atanh.default, fragile=True)
def atanh_as_log(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) * 0.5


@_own.add(aten.pow.Tensor_Scalar, fragile=True)
def high_power_as_squares(x: Tensor, exponent: Any) -> Tensor:
    require(isinstance(exponent, int | float) and 8 < exponent <= 64, "not a high power")
    require(x.is_floating_point() and exponent % 1 == 0, "not a whole power of floats")
    root = x ** (exponent // 2)
    return root * root * x if exponent % 2 else root * root


@_own.add(aten.round.decimals, fragile=True)
def round_below_overflow(x: Tensor, decimals: int) -> Tensor:
    """A number that fp16 cannot scale up has no such decimals to lose."""
    require(decimals > 0, "it does not scale up")
    return torch.where(x.abs() * 10.0**decimals < 2**15, round_to_decimals(x, decimals), x)


@_own.add(aten.remainder.Tensor, aten.fmod.Tensor, fragile=True)
def remainder_as_difference(op: Any, a: Tensor, b: Tensor) -> Tensor:
    require(a.is_floating_point(), "it takes integers")
    if op is aten.fmod.Tensor:
        return _divided(a.abs(), b.abs())[1] * a.sign()
    return _divided(a * b.sign(), b.abs())[1] * b.sign()


@_own.add(aten.div.Tensor_mode, fragile=True)
def rounded_division_as_floor(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    require(a.is_floating_point(), "it takes integers")
    if rounding_mode == "trunc":
        return _divided(a.abs(), b.abs())[0] * torch.where(b < 0, -a, a).sign()
    return _divided(torch.where(b < 0, -a, a), b.abs())[0]


def _divided(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The floor of a / b, for a positive b, and what is left. The HTP's quotient is inexact, so
    it is taken to the nearest whole number, and what is left then says if that was too much."""
    nearest = (a / b).round()
    left = a - nearest * b
    over = (left < 0).to(a.dtype)
    return nearest - over, torch.minimum((left + over * b).clamp(min=0), b)


@_own.add(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_with_narrow_indices(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    values, indices = adaptive_max_by_windows(x, sizes, torch.int32)
    return values, indices.long()


@_own.add(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_with_narrow_offsets(
    op: Any, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> Any:
    """Both count the rows of tensors, so they fit the HTP's 32 bits."""
    require(torch.int64 in (indices.dtype, offsets.dtype), "already narrow")
    return list(emit(op, table, indices.int(), offsets.int(), *options))


REWRITES = shared.REWRITES.extended_with(_own)
