"""Rules for elementwise ops, conversions and data movement."""

import math

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten, clamp_bounds
from lowerdeck.kernel_calls import EVERY_STEP, converted, fixed_point, grid_of
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_cadence.builder import Builder, cadence, call
from lowerdeck_cadence.rules.layers import scale_channels

ELEMENTWISE_RULES = rules = Rules()
_ADD = cadence.quantized_add_asym8sxasym8s_asym8s.per_tensor


def _sum(op: Op, a: Tensor, first: Encoding, b: Tensor, second: Encoding) -> Tensor:
    result = grid_of(op.output)
    operands = (a, first.scale, first.zero_point, b, second.scale, second.zero_point)
    shape = torch.broadcast_shapes(a.shape, b.shape)
    return call(_ADD, shape, *operands, result.scale, result.zero_point)


def _times(grid: Encoding, factor: float) -> Encoding:
    return Encoding(grid.dtype, grid.scale * factor, grid.zero_point)


def _scaled(op: Op, out: Builder, source: Value, factor: float) -> None:
    """HiFi has no requantize, so this adds zero. It is free where no integer would change."""
    grid, result = _times(grid_of(source), factor), grid_of(op.output)
    require(math.isfinite(factor) and factor, "its factor is zero or not finite")
    if torch.equal(result.quantize(grid.dequantize(EVERY_STEP)), EVERY_STEP):
        out.define(op, lambda x: x, source)
    else:
        zero, any_grid = torch.zeros(1, dtype=torch.int8), Encoding(torch.int8, abs(grid.scale))
        out.define(op, lambda x: _sum(op, _ranked(x), grid, zero, any_grid), source)


def _ranked(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


def _number(value: Value) -> float | None:
    if value.data is None or value.data.numel() != 1:
        return None
    return grid_of(value).dequantize(value.data).item()


@rules.add(aten.add.Tensor, aten.sub.Tensor, fuses_clamp=True)
def add_or_subtract(op: Op, out: Builder) -> None:
    first = grid_of(op.input)
    second = _times(grid_of(op.other), 1 if op.target is aten.add.Tensor else -1)
    out.define(op, lambda a, b: _sum(op, a, first, b, second), op.input, op.other)


@rules.add(aten.neg.default, fuses_clamp=True)
def negate(op: Op, out: Builder) -> None:
    _scaled(op, out, op.input, -1)


@rules.add(aten.div.Tensor, fuses_clamp=True)
def divide(op: Op, out: Builder) -> None:
    divisor = _number(op.other)
    require(divisor, "Cadence has no quantized division by a tensor")
    _scaled(op, out, op.input, 1 / (divisor or 1))


@rules.add(aten.mul.Tensor, fuses_clamp=True)
def multiply(op: Op, out: Builder) -> None:
    small, large = sorted((op.other, op.input), key=lambda value: math.prod(value.shape))
    kernel = cadence.quantized_mul.per_tensor
    if (factor := _number(small)) is not None:
        _scaled(op, out, large, factor)
    elif not out.has(kernel):
        scale_channels(op, out, large, small)
    else:
        first, second, result = (
            (grid.scale, grid.zero_point) for grid in map(grid_of, (large, small, op.output))
        )
        shape = op.output.shape
        out.define(
            op, lambda a, b: call(kernel, shape, a, *first, b, *second, *result), large, small
        )


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    op.clamp = clamp_bounds(op.min, op.max)
    source, result = grid_of(op.input), grid_of(op.output)
    if op.min != 0:
        _scaled(op, out, op.input, 1)
        return
    numbers = (source.zero_point, result.zero_point, *fixed_point(source.scale / result.scale))
    kernel, op.clamp = cadence.quantized_relu_asym8s_asym8s.per_tensor, (-math.inf, op.clamp[1])
    out.define(op, lambda x: call(kernel, op.output.shape, x, *numbers), op.input)


@rules.add(ops.FAKE_QUANTIZE, ops.DEQUANTIZE)
def convert(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    if op.input.encoding and op.output.encoding:
        require(op.input.stored_dtype == op.output.stored_dtype == torch.int8, "it is not int8")
        _scaled(op, out, op.input, 1)
        return
    converted(op, out, cadence)


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    """HiFi has no expand, but its add broadcasts."""
    grown = [new // max(old, 1) for new, old in zip(op.size, op.input.shape, strict=True)]
    grid, zeros = grid_of(op.input), torch.zeros(grown, dtype=torch.int8)
    out.define(op, lambda x: _sum(op, x, grid, zeros, Encoding(torch.int8, grid.scale)), op.input)
