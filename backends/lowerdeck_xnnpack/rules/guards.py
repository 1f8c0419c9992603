"""Arithmetic that restores the NaNs and infinities which some of XNNPACK's x86-64 kernels lose.

XNNPACK has no comparisons, but its fp32 clamp and its arithmetic pass a NaN on.
"""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir.marks import is_marked
from lowerdeck.rules import Op
from lowerdeck_xnnpack import ranges
from lowerdeck_xnnpack.builder import Builder, like
from lowerdeck_xnnpack.serialize import Tensor

# The kernels of the square root and the logarithm are right up to here.
LARGEST_SQUARE = 2.0**124


def is_needed(op: Op) -> bool:
    in_fp32 = not (op.scheme.half or op.scheme.activations)
    return in_fp32 and is_marked(op.node, ranges.GUARDED)


def clamped(out: Builder, x: Tensor, low: float, high: float) -> Tensor:
    return out.unary("Clamp", x, like(x, x.shape), clamp=(low, high))


def _apply(op: Op, out: Builder, kind: str, a: Tensor, b: Tensor | float) -> Tensor:
    """The result has the shape of `a`."""
    b = b if isinstance(b, Tensor) else out.constant(op, torch.tensor(b))
    result = like(a, a.shape)
    out.add(kind, input1_id=a, input2_id=b, output_id=result)
    return result


def with_nans_of(op: Op, out: Builder, result: Tensor, *operands: Tensor) -> Tensor:
    """The result of an elementwise op, with a NaN wherever an operand has one."""
    for x in operands if is_needed(op) else ():
        if x.data is None or x.data.isnan().any():
            zeros = _apply(op, out, "Multiply", clamped(out, x, -1, 1), 0.0)
            result = _apply(op, out, "Add", result, zeros)
    return result


def with_nans_of_windows(
    op: Op, out: Builder, result: Tensor, x: Tensor, average: Callable[[Tensor], Tensor]
) -> Tensor:
    """The result of pooling `x`, with a NaN for each window that holds one.

    The average of such a window is NaN or minus infinity, and zero times either is NaN.
    """
    zeros = _apply(op, out, "Multiply", average(clamped(out, x, -1, 1)), 0.0)
    return _apply(op, out, "Add", result, zeros)


def square_root(op: Op, out: Builder, x: Tensor) -> Tensor:
    """Right up to the largest float, and for infinity."""
    return _of_two_factors(op, out, x, "SquareRoot", "Multiply")


def logarithm(op: Op, out: Builder, x: Tensor) -> Tensor:
    """Right up to the largest float, and for infinity."""
    return _of_two_factors(op, out, x, "Log", "Add")


def _of_two_factors(op: Op, out: Builder, x: Tensor, function: str, joined_by: str) -> Tensor:
    def of(y: Tensor) -> Tensor:
        return out.unary(function, y, like(y, y.shape))

    rest = clamped(out, _apply(op, out, "Multiply", x, 1 / LARGEST_SQUARE), 1, 16)
    finite = _apply(op, out, joined_by, of(clamped(out, x, -math.inf, LARGEST_SQUARE)), of(rest))
    excess = _apply(op, out, "Subtract", x, torch.finfo(torch.float32).max)
    return _apply(op, out, "Add", finite, clamped(out, excess, 0, math.inf))
