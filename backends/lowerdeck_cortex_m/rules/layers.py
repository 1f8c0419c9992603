"""Rules for matrix products, sums and softmax."""

import math

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.axes import gathered
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import unfolded
from lowerdeck.kernel_calls import LOWEST, call, fixed_point, grid_of, reshaped
from lowerdeck.rules import Op, Rules
from lowerdeck_cortex_m.builder import Builder, cortex_m, factor, transposed
from lowerdeck_cortex_m.rules.elementwise import expanded

LAYER_RULES = rules = Rules()
_PROBABILITIES = Encoding(torch.int8, 1 / 256, LOWEST)
# The softmax kernel works on differences with this many bits after the point, and 5 before it.
_FRACTION_BITS = 26
_LONGEST_SOFTMAX = 32


def _products(out: Builder, a: Tensor, a_zero: int, b: Tensor, b_zero: int, *result: int) -> Tensor:
    """Of each row of `a` with each row of `b`, batch by batch."""
    (batch, rows, depth), columns = a.shape, b.shape[1]
    scratch = out.scratch_for("fully_connected", filter_nhwc=[depth, 1, 1, columns])
    kernel = cortex_m.quantized_batch_matmul.default
    return call(kernel, [batch, rows, columns], a, -a_zero, b, -b_zero, *result, scratch)


@rules.add(aten.matmul.default)
def matmul(op: Op, out: Builder) -> None:
    first, second, result = map(grid_of, (op.input, op.other, op.output))
    batch, rank = op.output.shape[:-2], op.other.rank
    scale = factor(first.scale * second.scale / result.scale, op.input.shape[-1] * 255**2)

    def stacked(x: Tensor) -> Tensor:
        whole = expanded(x, [*batch, *x.shape[-2:]])
        return reshaped(whole, [math.prod(batch), *x.shape[-2:]])

    def product(a: Tensor, b: Tensor) -> Tensor:
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        known = op.other.data is not None and not b.is_meta
        b = unfolded(op.other.data.mT.contiguous()) if known else transposed(b, swapped)
        operands = (stacked(a), first.zero_point, stacked(b), second.zero_point)
        return _products(out, *operands, result.zero_point, *scale)

    out.define(op, product, op.input, op.other)


@rules.add(aten.mean.dim, aten.sum.dim_IntList)
def sum_or_mean(op: Op, out: Builder) -> None:
    """As a product with ones, which gives the result a scale of its own."""
    op.ignore("keepdim")
    source, result = grid_of(op.input), grid_of(op.output)
    require(op.dim, "it has no axes")
    order, (rows, count, _) = gathered(op.input.shape, op.dim, op.input.rank)
    require(count, "it has no elements")
    weight = 1 / count if op.target is aten.mean.dim else 1.0
    scale = factor(weight * source.scale / result.scale, count * 255)

    def summed(x: Tensor) -> Tensor:
        ones = torch.ones(1, 1, count, dtype=torch.int8)
        x = reshaped(transposed(x, order), [1, rows, count])
        return _products(out, ones, 0, x, source.zero_point, result.zero_point, *scale)

    out.define(op, summed, op.input)


@rules.add(aten.softmax.int, output_encoding=lambda _: _PROBABILITIES)
def softmax(op: Op, out: Builder) -> None:
    source = grid_of(op.input)
    require(op.input.rank and op.dim == op.input.rank - 1, "it is not along the last axis")
    require(grid_of(op.output) == _PROBABILITIES, "its result is not in steps of 1/256")
    require(op.input.shape[-1] <= _LONGEST_SOFTMAX, "steps of 1/256 are too coarse for its rows")
    multiplier, shift = fixed_point(min(source.scale * 2**_FRACTION_BITS, 2**31 - 1))
    require(shift >= 0, "its input's scale is too small")
    # A difference below this one would overflow, and counts for nothing.
    lowest = -(31 * 2**_FRACTION_BITS >> shift)
    numbers = (op.dim, source.zero_point, LOWEST, multiplier, shift, lowest)
    out.define(op, lambda x: call(cortex_m.softmax.default, x.shape, x, *numbers), op.input)
