"""Rules for elementwise arithmetic and activations."""

import dataclasses

import torch

from lowerdeck import tables
from lowerdeck.errors import require
from lowerdeck.ir import ops
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import aten, clamp_bounds
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_arm.builder import Builder, encoding_of
from lowerdeck_arm.passes import MAY_WRAP, WRAP_REASON
from lowerdeck_arm.rules import arithmetic
from lowerdeck_arm.rules.layers import read_real
from lowerdeck_arm.tosa import Tensor, constant, scalar

ELEMENTWISE_RULES = rules = Rules()

_FLOAT_UNARY = {
    getattr(aten, name).default: name.upper()
    for name in (
        *("abs", "ceil", "cos", "erf", "exp", "floor", "log"),
        *("reciprocal", "rsqrt", "sigmoid", "sin", "tanh"),
    )
}


def _as_table(op: Op, out: Builder) -> Tensor:
    """In integers, any function of one tensor is a table."""
    (operand, function), to = tables.as_function(op), encoding_of(op.output)
    assert to is not None
    return arithmetic.table(out, out.as_produced(out.read(operand))[0], function, to)


@rules.add(*tables.FUNCTIONS)
def function_of_one_tensor(op: Op, out: Builder) -> None:
    if op.output.encoding:
        out.write(op, _as_table(op, out))
        return
    require(out.profile.floats, f"the target does not have it for {op.output.dtype}")
    if op.target in _FLOAT_UNARY:
        out.write(op, out.elementwise(_FLOAT_UNARY[op.target], read_real(op, out)))
        return
    is_power = op.target is aten.pow.Tensor_Scalar and op.exponent > 0 and op.exponent % 1
    require(is_power or op.target is aten.sqrt.default, "TOSA has no such float operator")
    x = read_real(op, out)
    result = out.elementwise("RECIPROCAL", out.elementwise("RSQRT", x))
    if is_power and op.exponent != 0.5:
        # One base that is negative or not finite leaves the whole graph undefined in TOSA. Such a
        # base's power is its root: NaN or infinity.
        zero, largest = scalar(0, x.dtype), scalar(torch.finfo(x.dtype).max, x.dtype)
        defined = out.elementwise(
            "LOGICAL_AND",
            out.elementwise("GREATER_EQUAL", x, zero, dtype=torch.bool),
            out.elementwise("GREATER_EQUAL", largest, x, dtype=torch.bool),
        )
        base = out.elementwise("SELECT", defined, x, zero)
        power = out.elementwise("POW", base, scalar(op.exponent, x.dtype))
        result = out.elementwise("SELECT", defined, power, result)
    out.write(op, result)


@rules.add(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, fuses_clamp=True)
def add_subtract_multiply(op: Op, out: Builder) -> None:
    a, b, to = out.read(op.input), out.read(op.other), encoding_of(op.output)
    require(
        op.output.dtype in (torch.float32, torch.int32),
        f"the target has no arithmetic in {op.output.dtype}",
    )
    require(not is_marked(op.node, MAY_WRAP), WRAP_REASON)
    # A table is free where it follows another op, and costs nothing if it changes no integer.
    if a.dtype == torch.int8 and (
        tables.is_number(op.input) or tables.is_number(op.other) or a is b
    ):
        out.write(op, _as_table(op, out))
        return
    a, b = out.as_produced(a, b)
    if op.target is aten.mul.Tensor:
        y = arithmetic.multiply(out, a, b, to)
    else:
        y = arithmetic.add(out, a, b, to, "ADD" if op.target is aten.add.Tensor else "SUB")
    out.write(op, arithmetic.clamp(out, y, *op.clamp))


@rules.add(aten.maximum.default, aten.minimum.default, shares_scale=True)
def maximum_or_minimum(op: Op, out: Builder) -> None:
    require(op.input.dtype != torch.bool, "TOSA cannot compare booleans")
    a, b = out.read(op.input), out.read(op.other)
    kind = "MAXIMUM" if op.target is aten.maximum.default else "MINIMUM"
    out.write(op, arithmetic.pick(out, kind, a, b))


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    require(op.input.dtype != torch.bool, "TOSA cannot clamp booleans")
    low, high = clamp_bounds(op.min, op.max)
    x, to = out.read(op.input), encoding_of(op.output)
    if to and x.dtype == torch.int8:
        out.write(op, arithmetic.table(out, x, lambda x: x.clamp(low, high), to))
    else:
        out.write(op, arithmetic.clamp(out, arithmetic.requantize(out, x, to), low, high))


@rules.add(ops.FAKE_QUANTIZE)
def requantize(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    require(op.input.encoding and not out.profile.floats, "the host converts from float")
    x = _signed(out, op.input) if op.input.stored_dtype == torch.uint8 else out.read(op.input)
    out.write(op, arithmetic.requantize(out, x, encoding_of(op.output)))


def _signed(out: Builder, pixels: Value) -> Tensor:
    """The runtime hands over the bytes as they are, which a table takes for int8."""
    grid = encoding_of(pixels)
    assert grid is not None
    raw = out.read(dataclasses.replace(pixels, encoding=arithmetic.BYTES))
    less_128 = constant(torch.arange(-128, 128, dtype=torch.int8).roll(128))
    return out.add("TABLE", [raw, less_128], Tensor(raw.shape, raw.dtype, grid.as_dtype(raw.dtype)))
