"""Rules for elementwise ops, conversions, permutes and padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck import tables
from lowerdeck.errors import require
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten
from lowerdeck.kernel_calls import (
    EVERY_STEP,
    bounds_of,
    call,
    converted,
    grid_of,
    reshaped,
    steps_of_sum,
)
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_cortex_m.builder import Builder, cortex_m, factor, padded, transposed

ELEMENTWISE_RULES = rules = Rules()
_HEADROOM = 2**20  # what the sum's kernel multiplies its operands by first


def _look_up(op: Op, out: Builder, operand: Value, function: Callable[[Tensor], Tensor]) -> None:
    """It is free where no integer would change."""
    require(operand.stored_dtype == op.output.stored_dtype == torch.int8, "it is not int8")
    real = function(grid_of(operand).dequantize(EVERY_STEP))
    table = grid_of(op.output).quantize(real.nan_to_num(0))
    if torch.equal(table, EVERY_STEP):
        out.define(op, lambda x: x, operand)
    else:
        kernel = cortex_m.quantized_activation.default
        out.define(op, lambda x: call(kernel, x.shape, x, table), operand)


@rules.add(*tables.FUNCTIONS, aten.clamp.default, fuses_clamp=True)
def function_of_one_tensor(op: Op, out: Builder) -> None:
    _look_up(op, out, *tables.as_function(op))


@rules.add(ops.FAKE_QUANTIZE, ops.DEQUANTIZE)
def convert(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    if op.input.encoding and op.output.encoding:
        _look_up(op, out, op.input, lambda x: x)
    else:
        require(out.converts_floats, "the host or the caller converts from float")
        converted(op, out, cortex_m)


def expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshaped(x, shape) if x.numel() == torch.Size(shape).numel() else x.expand(*shape)


def _paired(a: Tensor, b: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The kernels can repeat one operand along the other's leading axes, and do nothing else."""
    count = torch.Size(shape).numel()

    def is_repeated(x: Tensor) -> bool:
        last = list(itertools.dropwhile(lambda size: size == 1, x.shape))
        return 1 < x.numel() < count and last == list(shape[len(shape) - len(last) :])

    small = min(a, b, key=Tensor.numel)
    if is_repeated(small) and max(a.numel(), b.numel()) == count:
        return [reshaped(x, [x.numel() // small.numel(), small.numel(), 1, 1]) for x in (a, b)]
    return [expanded(x, shape) for x in (a, b)]


def _of_two(op: Op, out: Builder, kernel: Any, first: Sequence[int], rest: Sequence[int]) -> None:
    """`first` are the arguments between the two operands."""

    def function(left: Tensor, right: Tensor) -> Tensor:
        a, b = _paired(left, right, op.output.shape)
        return call(kernel, max(a, b, key=Tensor.numel).shape, a, *first, b, *rest)

    out.define(op, function, op.input, op.other)


@rules.add(aten.add.Tensor, aten.sub.Tensor, fuses_clamp=True)
def add_or_subtract(op: Op, out: Builder) -> None:
    a, b, result = map(grid_of, (op.input, op.other, op.output))
    if tables.has_one_tensor(op):
        function_of_one_tensor(op, out)
        return
    require(op.alpha == 1, "it scales an operand")
    sign = 1 if op.target is aten.add.Tensor else -1
    a_step, b_step = steps_of_sum(a.scale, sign * b.scale, result.scale)
    unit = 2 * max(a_step, abs(b_step))
    first = (a.zero_point, *factor(a_step / unit, 0))
    second = (b.zero_point, *factor(b_step / unit, 0))
    last = (result.zero_point, *factor(unit / _HEADROOM / result.scale, 255 * _HEADROOM))
    _of_two(op, out, cortex_m.quantized_add.default, first, (*second, *last, *bounds_of(op)))


@rules.add(aten.mul.Tensor)
def multiply(op: Op, out: Builder) -> None:
    a, b, result = map(grid_of, (op.input, op.other, op.output))
    if tables.has_one_tensor(op):
        function_of_one_tensor(op, out)
        return
    rest = (b.zero_point, result.zero_point, *factor(a.scale * b.scale / result.scale, 255**2))
    _of_two(op, out, cortex_m.quantized_mul.default, [a.zero_point], rest)


@rules.add(aten.maximum.default, aten.minimum.default, shares_scale=True)
def maximum_or_minimum(op: Op, out: Builder) -> None:
    kernel = (cortex_m.maximum if op.target is aten.maximum.default else cortex_m.minimum).default
    # The kernels look at the last four axes only.
    shape, flat = op.output.shape, [torch.Size(op.output.shape).numel()]

    def function(*operands: Tensor) -> Tensor:
        return call(kernel, flat, *(reshaped(expanded(x, shape), flat) for x in operands))

    out.define(op, function, op.input, op.other)


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    order = op.dims
    out.define(op, lambda x: transposed(x, order), op.input)


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    op.ignore("size")
    out.define(op, lambda x: expanded(x, op.output.shape), op.input)


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    require(min(op.pad, default=0) >= 0, "it also crops")
    pairs = list(zip(op.pad[::2], op.pad[1::2], strict=True))[::-1]
    amounts = [(0, 0)] * (op.input.rank - len(pairs)) + pairs
    value = int(grid_of(op.output).quantize(torch.tensor(op.value)))
    out.define(op, lambda x: padded(x, amounts, value), op.input)
