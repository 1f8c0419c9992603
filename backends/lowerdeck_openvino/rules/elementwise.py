"""Rules for arithmetic, activations, comparisons and conversions."""

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten, clamp_bounds
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_openvino.builder import Builder, type_of
from lowerdeck_openvino.compiler import Tensor

ELEMENTWISE_RULES = rules = Rules()
_SAME_NAME = "exp log sqrt sin cos tan asin acos atan cosh tanh erf sigmoid floor round"
_OF_FLOATS = {getattr(aten, name).default: name for name in _SAME_NAME.split()} | {
    **{aten.ceil.default: "ceiling", aten.silu.default: "swish", aten.hardswish.default: "hswish"},
    **{aten.hardsigmoid.default: "hsigmoid", aten.sinh.default: "sinh"},
}
_OF_NUMBERS = {aten.abs.default: "absolute", aten.neg.default: "negative"}
_TESTS = {aten.isnan.default: "is_nan", aten.isinf.default: "is_inf"}
_ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "subtract", aten.mul.Tensor: "multiply"}
_COMPARISONS = {
    **{aten.eq.Tensor: "equal", aten.ne.Tensor: "not_equal", aten.lt.Tensor: "less"},
    **{aten.le.Tensor: "less_equal", aten.gt.Tensor: "greater", aten.ge.Tensor: "greater_equal"},
}
_LOGIC = {
    op: name
    for name in ("and", "or", "xor")
    for op in (getattr(aten, f"logical_{name}").default, getattr(aten, f"bitwise_{name}").Tensor)
}


def require_float(op: Op) -> None:
    require(op.output.dtype == torch.float32, "it is delegated in float32 only")


def _require_arithmetic(op: Op) -> None:
    is_wide = op.output.dtype.itemsize >= 4
    require(is_wide, "OpenVINO saturates narrow integers, and has no arithmetic on booleans")


def as_bool(out: Builder, value: Value) -> Tensor:
    x, dtype = out.read(value), value.dtype
    return x if dtype == torch.bool else out.not_equal(x, type_of(dtype)(0))


@rules.add(*_OF_FLOATS)
def function_of_floats(op: Op, out: Builder) -> None:
    require_float(op)
    x = out.read(op.input, torch.float32)
    out.write(op, out.with_nans(op, getattr(out, _OF_FLOATS[op.target])(x), x))


@rules.add(aten.rsqrt.default)
def inverse_root(op: Op, out: Builder) -> None:
    require_float(op)
    out.write(op, out.divide(np.float32(1), out.sqrt(out.read(op.input, torch.float32))))


@rules.add(*_OF_NUMBERS)
def function_of_numbers(op: Op, out: Builder) -> None:
    _require_arithmetic(op)
    out.write(op, getattr(out, _OF_NUMBERS[op.target])(out.read(op.input)))


@rules.add(*_TESTS)
def test(op: Op, out: Builder) -> None:
    out.write(op, getattr(out, _TESTS[op.target])(out.read(op.input, torch.float32)))


@rules.add(aten.gelu.default)
def gelu(op: Op, out: Builder) -> None:
    out.write(op, out.gelu(out.read(op.input), "tanh" if op.approximate == "tanh" else "erf"))


@rules.add(aten.elu.default)
def elu(op: Op, out: Builder) -> None:
    out.write(op, out.elu(out.read(op.input), float(op.alpha)))


@rules.add(aten.leaky_relu.default)
def leaky_relu(op: Op, out: Builder) -> None:
    out.write(op, out.prelu(out.read(op.input), np.array([op.negative_slope], np.float32)))


@rules.add(aten._prelu_kernel.default)
def prelu(op: Op, out: Builder) -> None:
    x = out.read(op.input)
    out.write(op, out.select(out.less(x, np.float32(0)), out.multiply(x, out.read(op.weight)), x))


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    dtype = op.output.dtype
    require(dtype != torch.bool, "OpenVINO cannot clamp booleans")
    x, (low, high) = out.read(op.input, dtype), clamp_bounds(op.min, op.max)
    if op.input.encoding:  # Its own clamp would move the bounds onto the input's grid.
        for beyond, bound in ((out.less, np.float32(low)), (out.greater, np.float32(high))):
            x = out.select(beyond(x, bound), bound, x)
        out.write(op, x)
    else:
        out.write(op, out.with_nans(op, out.clamped(x, low, high, dtype), x))


@rules.add(*_ARITHMETIC, fuses_clamp=True)
def arithmetic(op: Op, out: Builder) -> None:
    _require_arithmetic(op)
    a, b = (out.read(each, op.output.dtype) for each in (op.input, op.other))
    out.write(op, getattr(out, _ARITHMETIC[op.target])(a, b))


@rules.add(aten.div.Tensor)
def divide(op: Op, out: Builder) -> None:
    require_float(op)
    out.write(op, out.divide(*(out.read(each, torch.float32) for each in (op.input, op.other))))


@rules.add(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar)
def power(op: Op, out: Builder) -> None:
    require_float(op)
    is_number = op.target is aten.pow.Tensor_Scalar
    exponent = np.float32(op.exponent) if is_number else out.read(op.exponent, torch.float32)
    out.write(op, out.power(out.read(op.input, torch.float32), exponent))


@rules.add(aten.maximum.default, aten.minimum.default)
def extreme(op: Op, out: Builder) -> None:
    """OpenVINO's own may drop a NaN."""
    dtype, compare = op.output.dtype, out.greater if op.target is aten.maximum.default else out.less
    require(dtype != torch.bool, "OpenVINO cannot order booleans")
    a, b = (out.read(each, dtype) for each in (op.input, op.other))
    wins = (
        out.logical_or(compare(a, b), out.is_nan(a)) if dtype.is_floating_point else compare(a, b)
    )
    out.write(op, out.select(wins, a, b))


@rules.add(*_COMPARISONS)
def comparison(op: Op, out: Builder) -> None:
    dtype = torch.promote_types(op.input.dtype, op.other.dtype)
    a, b = (
        out.read(x, torch.uint8 if dtype == torch.bool else dtype) for x in (op.input, op.other)
    )
    out.write(op, getattr(out, _COMPARISONS[op.target])(a, b))


@rules.add(*_LOGIC)
def logic(op: Op, out: Builder) -> None:
    if op.output.dtype == torch.bool:
        a, b = (as_bool(out, each) for each in (op.input, op.other))
        out.write(op, getattr(out, f"logical_{_LOGIC[op.target]}")(a, b))
    else:
        a, b = (out.read(each, op.output.dtype) for each in (op.input, op.other))
        out.write(op, getattr(out, f"bitwise_{_LOGIC[op.target]}")(a, b))


@rules.add(aten.logical_not.default, aten.bitwise_not.default)
def negation(op: Op, out: Builder) -> None:
    require(op.output.dtype == torch.bool, "it is delegated for booleans only")
    out.write(op, out.logical_not(as_bool(out, op.input)))


@rules.add(aten.where.self)
def where(op: Op, out: Builder) -> None:
    a, b = (out.read(each, op.output.dtype) for each in (op.self, op.other))
    out.write(op, out.select(out.read(op.condition), a, b))


@rules.add(aten._to_copy.default)
def cast(op: Op, out: Builder) -> None:
    op.ignore("dtype")
    source, dtype = op.input.dtype, op.output.dtype
    is_exact = dtype.is_floating_point or torch.promote_types(source, dtype) == dtype
    is_exact |= dtype == torch.bool or dtype.itemsize >= 4
    require(is_exact, "OpenVINO saturates where PyTorch wraps")
    out.write(op, as_bool(out, op.input) if dtype == torch.bool else out.read(op.input, dtype))


@rules.add(ops.FAKE_QUANTIZE, ops.DEQUANTIZE)
def convert(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    out.write(op, out.read(op.input))
