"""Keeps the ATen calls beside the `cadence::` ones within the limits of HiFi's kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten, is_tensor, leaves, map_nested, parameters
from lowerdeck.ir.tracer import emit
from lowerdeck.pte import kernel_of
from lowerdeck.rewrites import Rewrites
from lowerdeck_cadence.limits import MOST_JOINED, PORTABLE_MEAN_RANK, require_within_limits

HOST_REWRITES = rewrites = Rewrites()
# The canonical ops that the host runs under another name.
_RUN_AS = {
    aten.matmul.default: aten.bmm.default,
    aten.permute.default: aten.permute_copy.default,
    aten.slice.Tensor: aten.slice_copy.Tensor,
    aten.softmax.int: aten._softmax.default,
}
_OF_ONE_RANK = (
    *(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor),
    *(aten.pow.Tensor_Tensor, aten.atan2.default),
)
_ARITHMETIC = (
    *(aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.div.Tensor_mode, aten.fmod.Tensor),
    *(aten.maximum.default, aten.minimum.default, aten.pow.Tensor_Tensor, aten.atan2.default),
    *(aten.rsqrt.default, aten.sigmoid.default, aten.softmax.int, aten.mean.dim),
    *(aten.bmm.default, aten.matmul.default),
)


def check(node: Node) -> None:
    """Raise `Refusal` if the kernel that the host would run the node on gets it wrong."""
    if is_tensor(node) and isinstance(node.target, torch._ops.OpOverload):
        given = map_nested(lambda a: a.meta["val"] if isinstance(a, Node) else a, node.args)
        rest = parameters(node.target)[len(given) :]
        arguments = (*given, *(node.kwargs.get(name, default) for name, default, _ in rest))
        kernel = kernel_of(_RUN_AS.get(node.target, node.target))
        require_within_limits(kernel, node.meta["val"], *arguments)


def _on_tensors(function: Any, arguments: Any) -> Any:
    return map_nested(lambda x: function(x) if isinstance(x, Tensor) else x, arguments)


@rewrites.add(
    *(aten.add.Tensor, aten.cat.default, aten.remainder.Tensor, aten.permute.default),
    *(aten.softmax.int, aten.mean.dim, aten.matmul.default, aten.mm.default, aten.bmm.default),
    *_OF_ONE_RANK,
)
def empty_as_constant(op: Any, *arguments: Any) -> Tensor:
    """The result is empty, or reduces over nothing, so no operand's values matter."""
    zeros = functools.partial(_on_tensors, lambda x: torch.zeros(x.shape, dtype=x.dtype))
    sizes = [x.numel() for x in leaves(arguments) if isinstance(x, Tensor)]
    require(not (any if op is aten.cat.default else all)(sizes), "it is not empty")
    return op(*zeros(arguments))


@rewrites.add(*_ARITHMETIC)
def arithmetic_in_float32(op: Any, *arguments: Any, **options: Any) -> Tensor:
    shapes = _on_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), arguments)
    dtype = op(*shapes, **options).dtype
    given = {x.dtype for x in arguments if isinstance(x, Tensor)}
    require(given != {torch.float32}, "it is float32 already")
    require(dtype.is_floating_point and dtype.itemsize <= 4, "float32 would not hold its result")
    return op(*_on_tensors(Tensor.float, arguments), **options).to(dtype)


@rewrites.add(*_OF_ONE_RANK)
def operands_at_one_rank(op: Any, a: Tensor, b: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(a.shape, b.shape)
    require(a.ndim != b.ndim or 1 in shape, "its operands have one rank")
    kept = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    a, b = (x.reshape([x.shape[axis] if -axis <= x.ndim else 1 for axis in kept]) for x in (a, b))
    return op(a, b).reshape(shape)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    while len(parts) > MOST_JOINED:
        starts = range(0, len(parts), MOST_JOINED)
        parts = [torch.cat(parts[start : start + MOST_JOINED], dim) for start in starts]
    return torch.cat(parts, dim)


@rewrites.add(aten.cat.default)
def cat_in_stages(parts: list[Tensor], dim: int) -> Tensor:
    require(len(parts) > MOST_JOINED, "it has few parts")
    return _joined(parts, dim)


@rewrites.add(aten.bmm.default)
def bmm_as_mm(a: Tensor, b: Tensor) -> Tensor:
    products = [emit(aten.mm.default, a[index], b[index]) for index in range(len(a))]
    return _joined(products, 0).reshape(*a.shape[:2], -1)


@rewrites.add(aten.bmm.default)
def bmm_with_more_rows(a: Tensor, b: Tensor) -> Tensor:
    """For the generic core, which has no `mm`."""
    batch, rows, inner = a.shape
    require(0 < batch * rows < inner, "it has rows enough")
    zeros = torch.zeros(batch, math.ceil(inner / batch) - rows, inner, dtype=a.dtype)
    return emit(aten.bmm.default, torch.cat([a, zeros], 1), b)[:, :rows]


@rewrites.add(aten.mean.dim)
def mean_at_higher_rank(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    require(x.ndim < PORTABLE_MEAN_RANK, "its rank is already high")
    tall = x.reshape(*x.shape, *[1] * (PORTABLE_MEAN_RANK - x.ndim))
    return tall.mean(dims, keepdim=True).flatten(x.ndim - 1)


def _truncated_division(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The exact quotient and remainder of integers, by long division with float32 guesses."""
    require(not a.is_floating_point() and a.dtype.is_signed, "it does not take signed integers")
    # A guess is never too high, and settles 19 more bits of the quotient.
    divisor, quotient, rest = b.float() * (1 + 2.0**-20), torch.zeros([], dtype=a.dtype), a
    for _ in range(math.ceil(torch.iinfo(a.dtype).bits / 19)):
        guess = (rest.float() / divisor).to(a.dtype)
        quotient, rest = quotient + guess, rest - guess * b
    # At most one more fits. Clamps stand for comparisons, which the generic core lacks.
    rest_sign, sign = rest.clamp(-1, 1), b.clamp(-1, 1)
    last = (rest * rest_sign - b * sign + 1).clamp(0, 1) * rest_sign * sign
    return quotient + last, rest - last * b


def _overshoot(rest: Tensor, b: Tensor) -> Tensor:
    """-1 where truncating the quotient rounded it up, and 0 elsewhere."""
    return (rest.clamp(-1, 1) * b.clamp(-1, 1)).clamp(-1, 0)


@rewrites.add(aten.div.Tensor_mode)
def quotient_by_long_division(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    quotient, rest = _truncated_division(a, b)
    return quotient if rounding_mode == "trunc" else quotient + _overshoot(rest, b)


@rewrites.add(aten.remainder.Tensor, aten.fmod.Tensor)
def remainder_by_long_division(op: Any, a: Tensor, b: Tensor) -> Tensor:
    rest = _truncated_division(a, b)[1]
    return rest if op is aten.fmod.Tensor else rest - _overshoot(rest, b) * b


@rewrites.add(aten.fmod.Tensor)
def fmod_by_division(a: Tensor, b: Tensor) -> Tensor:
    return a - torch.div(a, b, rounding_mode="trunc") * b
