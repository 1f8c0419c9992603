"""Where ExecuTorch's own kernels disagree with PyTorch, and the rewrite that gets around each.

A program may run on the portable kernels, the optimized ones or a vendor's, so each rewrite is
right on all of them. tests/host_sweep.py finds these faults.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten, map_nested
from lowerdeck.ir.shapes import example_numel
from lowerdeck.ir.tracer import Function, emit, is_constant
from lowerdeck.rewrites import Rewrite, exact

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_INTEGERS = (torch.uint8, *_SIGNED)
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
# Added one by one in float32, this many terms can lose a thousandth of their sum.
_LONG_SUM, _BLOCK = 2**16, 2**10


@dataclass(frozen=True)
class Fault:
    text: str  # what the kernel does
    applies: Callable[..., bool]  # takes the op's arguments, with tensors that have no data
    rewrite: Rewrite

    @property
    def mark(self) -> str:
        """What the rewrite's pieces carry. They may call the kernel, where it is right."""
        return f"around_{self.rewrite.name}"


FAULTS: list[Fault] = []


def faults_of(node: Node) -> Iterator[Fault]:
    for fault in FAULTS:
        if node.target in fault.rewrite.ops and not is_marked(node, fault.mark):
            given = (node.args, node.kwargs)
            args, kwargs = map_nested(lambda v: v.meta["val"] if isinstance(v, Node) else v, given)
            if fault.applies(*args, **kwargs):
                yield fault


def _fault(text: str, applies: Callable[..., bool], *ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FAULTS.append(Fault(text, applies, Rewrite(ops, function)))
        return function

    return register


def _on(*dtypes: torch.dtype) -> Callable[..., bool]:
    """Whether the first operand has one of these types."""
    return lambda x, *args, **kwargs: x.dtype in dtypes


def _all_integers(*operands: Any) -> bool:
    return all(isinstance(x, int) or getattr(x, "dtype", None) in _INTEGERS for x in operands)


# Division


_fault("gives integers the dividend's sign", _on(*_SIGNED), aten.remainder.Tensor)(
    exact.integer_remainder
)
_fault("rounds int64 to float64", _on(torch.int64), aten.fmod.Tensor)(exact.integer_remainder)
_fault("rounds float64 to float32", _on(torch.float64), aten.remainder.Tensor)(
    exact.remainder_by_fmod
)


def _truncates_int64(a: Tensor, b: Tensor, rounding_mode: str | None) -> bool:
    return a.dtype == torch.int64 and rounding_mode == "trunc"


@_fault("rounds int64 to float64", _truncates_int64, aten.div.Tensor_mode)
def truncation_as_floor(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    return exact.truncated_quotient(a, b)


# Powers and shifts


@_fault(
    "goes through float64, which neither holds nor wraps a large integer",
    _all_integers,
    *(aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.pow.Tensor_Tensor),
)
def power_by_squaring(base: Any, exponent: Any) -> Tensor:
    dtype = torch.result_type(base, exponent)
    base, exponent = (torch.as_tensor(x).to(dtype) for x in (base, exponent))
    if is_constant(exponent) and exponent.numel() and exponent.min() >= 0:
        bits = int(exponent.max()).bit_length()
    else:
        bits = torch.iinfo(dtype).max.bit_length()
    result, square, left = torch.ones([], dtype=dtype), base, exponent
    for _ in range(max(bits, 1)):
        halved = left // 2
        odd = left - halved * 2
        if is_constant(odd) and odd.ndim == 0:
            result = result * square if odd else result
        else:
            result = result * ((square - 1) * odd + 1)
        square, left = square * square, halved
    if not dtype.is_signed or (is_constant(left) and not left.any()):
        return result
    # What is left of a negative exponent is -1. Such a power is 0, unless it is one of 1 or -1.
    near = base.clamp(-2, 2)
    return result * (left * (1 - near * near).clamp(-1, 1) ** 2 + 1)


def _is_root(x: Tensor, exponent: Any) -> bool:
    return x.dtype in _FLOATS and isinstance(exponent, float) and abs(exponent) == 0.5


@_fault("differs from a root at minus infinity and minus zero", _is_root, aten.pow.Tensor_Scalar)
def power_as_root(x: Tensor, exponent: float) -> Tensor:
    return x.sqrt() if exponent > 0 else x.rsqrt()


def _is_unchecked_shift(x: Tensor, count: Any) -> bool:
    return not (isinstance(count, int) and 0 <= count < 8 * x.dtype.itemsize)


_LEFT = (aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar)
_RIGHT = (aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar)


@_fault("wraps a count that is negative or too large", _is_unchecked_shift, *_LEFT, *_RIGHT)
def shift_within_the_width(op: Any, x: Tensor, count: Any) -> Tensor:
    dtype = torch.result_type(x, count)
    x, count, most = x.to(dtype), torch.as_tensor(count).to(dtype), 8 * dtype.itemsize - 1
    shift, inside = op.overloadpacket.Tensor, count.clamp(0, most)
    if is_constant(count) and torch.equal(inside, count):
        return emit(shift, x, count)
    if op in _RIGHT and dtype.is_signed:
        return emit(shift, x, torch.where(inside == count, count, most))
    return torch.where(inside == count, emit(shift, x, inside), 0)


# Sums


def _sums_one_axis(x: Tensor, dims: list[int], *args: Any, **kwargs: Any) -> bool:
    return len(dims) == 1 and x.dtype in (*_INTEGERS, torch.float64)


@_fault("adds in float32 along a single axis", _sums_one_axis, aten.sum.dim_IntList)
def sum_over_two_axes(x: Tensor, dims: list[int], keepdim: bool, dtype: Any = None) -> Tensor:
    axes = [*dims, x.ndim]
    return emit(aten.sum.dim_IntList, x.unsqueeze(-1), axes, True, dtype=x.dtype).squeeze(-1)


def _is_long(x: Tensor, dims: list[int], *args: Any, **kwargs: Any) -> bool:
    count = example_numel([x.shape[dim] for dim in dims])
    return x.dtype in (*_HALVES, torch.float32) and count > _LONG_SUM


@_fault("stalls on a long sum", _is_long, aten.sum.dim_IntList, aten.mean.dim)
def long_sum_in_stages(
    op: Any, x: Tensor, dims: list[int], keepdim: bool, dtype: Any = None
) -> Tensor:
    wide = x.float()
    for dim in reversed(dims):
        size = x.shape[dim]
        if not isinstance(size, int) or size <= _LONG_SUM:
            wide = op(wide, [dim], True)
            continue
        parts = wide.split(size - size % _BLOCK, dim)
        blocks = op(parts[0].unflatten(dim, (-1, _BLOCK)), [dim + 1])
        shares = [part.shape[dim] / size if op is aten.mean.dim else 1 for part in parts]
        stages = zip((blocks, *parts[1:]), shares, strict=True)
        wide, *rest = (op(part, [dim], True) * share for part, share in stages)
        wide = wide + rest[0] if rest else wide
    return wide.to(x.dtype)


_fault(
    "finds the variance in one pass, which loses a spread that is small beside the mean",
    _on(*_FLOATS),
    aten.group_norm.default,
)(exact.group_norm_as_layer_norm)


# Types


@_fault("lacks half floats", _on(*_HALVES), aten.logit.default)
def logit_in_float32(x: Tensor, eps: float | None) -> Tensor:
    return x.float().logit(eps).to(x.dtype)


@_fault("truncates integers", _on(torch.uint8), aten.upsample_bilinear2d.vec)
def resize_in_float32(x: Tensor, *options: Any) -> Tensor:
    return (aten.upsample_bilinear2d.vec(x.float(), *options) + 0.5).to(x.dtype)


@_fault("lacks booleans", _on(torch.bool), aten.topk.default)
def top_k_of_bytes(x: Tensor, *options: Any) -> list[Tensor]:
    values, indices = aten.topk.default(x.to(torch.uint8), *options)
    return [values.bool(), indices]


# NaN


@_fault("gives NaN for NaN", _on(*_FLOATS), aten.sign.default)
def sign_as_comparisons(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@_fault("puts NaN first", _on(*_FLOATS), aten.bucketize.Tensor)
def bucket_of_nan_is_last(x: Tensor, bounds: Tensor, **options: Any) -> Tensor:
    return torch.where(x != x, bounds.shape[0], torch.bucketize(x, bounds, **options))


@_fault("drops NaN", _on(*_FLOATS), aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
def max_pool_keeping_nan(op: Any, x: Tensor, *window: Any) -> Any:
    """As in PyTorch, a window's position is that of its last NaN."""
    pool, is_nan = aten.max_pool2d.default, x != x
    if op is pool:
        has_nan = emit(pool, is_nan.to(x.dtype), *window) > 0
        return torch.where(has_nan, torch.nan, emit(pool, x, *window))
    positions = torch.arange(x.shape[-2] * x.shape[-1], dtype=torch.float32).reshape(x.shape[-2:])
    last = emit(pool, torch.where(is_nan, positions, -1), *window)
    values, indices = emit(op, x, *window)
    return [torch.where(last < 0, values, torch.nan), torch.where(last < 0, indices, last.long())]
