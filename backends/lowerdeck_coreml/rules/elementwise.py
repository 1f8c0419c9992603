"""Core ML's rules for elementwise ops and reductions."""

import torch

from lowerdeck.errors import require
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import aten, clamp_bounds
from lowerdeck.ir.shapes import same_shape, same_size
from lowerdeck.rewrites.arithmetic import SOFTPLUS_LINEAR
from lowerdeck.rules import Op, Rules
from lowerdeck_coreml.builder import Builder, computed_type, require_arithmetic, require_float
from lowerdeck_coreml.program import Tensor
from lowerdeck_coreml.rules.movement import reshaped

ELEMENTWISE_RULES = rules = Rules()

_SAME_NAME = "acos asin atan atanh ceil cos cosh erf exp exp2 floor round sigmoid silu sin sinh"
_FLOAT_UNARY = {getattr(aten, name).default: name for name in f"{_SAME_NAME} sqrt tan tanh".split()}
# MIL adds an epsilon to the operand of these, unless it is told not to.
_GUARDED_UNARY = {
    aten.log.default: "log",
    aten.rsqrt.default: "rsqrt",
    aten.reciprocal.default: "inverse",
}
_ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul"}
_COMPARISONS = {
    aten.eq.Tensor: "equal",
    aten.ne.Tensor: "not_equal",
    aten.lt.Tensor: "less",
    aten.le.Tensor: "less_equal",
    aten.gt.Tensor: "greater",
    aten.ge.Tensor: "greater_equal",
}
_LOGICAL = {getattr(aten, f"logical_{name}").default: name for name in ("and", "or", "xor")}
_BITWISE = {getattr(aten, f"bitwise_{name}").Tensor: name for name in ("and", "or", "xor")}
_EXTREMES = {aten.amax.default: "reduce_max", aten.amin.default: "reduce_min"}


def _floats(op: Op, out: Builder) -> Tensor:
    """The first operand of an op whose result is float even if that operand is not."""
    require_float(op.output)
    return out.read(op, op.input, computed_type(op, op.output))


def _numbers(op: Op, out: Builder, name: str = "input") -> Tensor:
    value = getattr(op, name)
    return out.read(op, value, "int32" if value.dtype == torch.bool else None)


@rules.add(*_FLOAT_UNARY)
def float_unary(op: Op, out: Builder) -> None:
    out.write(op, out.add(_FLOAT_UNARY[op.target], x=_floats(op, out)))


@rules.add(*_GUARDED_UNARY)
def guarded_unary(op: Op, out: Builder) -> None:
    x = _floats(op, out)
    out.write(op, out.add(_GUARDED_UNARY[op.target], x=x, epsilon=out.constant(0.0, x.dtype)))


@rules.add(aten.abs.default, aten.sign.default, aten.neg.default)
def signed_unary(op: Op, out: Builder) -> None:
    require_arithmetic(op.input)
    x = out.read(op, op.input)
    if op.target is aten.neg.default:
        out.write(op, out.apply("mul", x, -1))
    else:
        out.write(op, out.add("abs" if op.target is aten.abs.default else "sign", x=x))


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    require(op.input.dtype != torch.bool, "Core ML cannot clamp booleans")
    bounds = clamp_bounds(op.min, op.max)
    out.write(op, out.clamp(out.read(op, op.input), *bounds))


@rules.add(aten.gelu.default)
def gelu(op: Op, out: Builder) -> None:
    mode = "TANH_APPROXIMATION" if op.approximate == "tanh" else "EXACT"
    out.write(op, out.add("gelu", x=_floats(op, out), mode=mode))


@rules.add(aten.hardsigmoid.default, aten.hardswish.default)
def hard_sigmoid_or_swish(op: Op, out: Builder) -> None:
    x = _floats(op, out)
    alpha, beta = (out.constant(number, x.dtype) for number in (1 / 6, 0.5))
    gate = out.add("sigmoid_hard", x=x, alpha=alpha, beta=beta)
    out.write(op, out.apply("mul", x, gate) if op.target is aten.hardswish.default else gate)


@rules.add(aten.leaky_relu.default)
def leaky_relu(op: Op, out: Builder) -> None:
    x = _floats(op, out)
    out.write(op, out.add("leaky_relu", x=x, alpha=out.constant(op.negative_slope, x.dtype)))


@rules.add(aten.elu.default)
def elu(op: Op, out: Builder) -> None:
    x = _floats(op, out)
    out.write(op, out.add("elu", x=x, alpha=out.constant(op.alpha, x.dtype)))


@rules.add(aten._prelu_kernel.default)
def prelu(op: Op, out: Builder) -> None:
    x, slopes = _floats(op, out), op.weight.data
    per_channel = op.input.rank == 4 and op.weight.shape == (op.input.shape[1], 1, 1)
    require(per_channel and slopes is not None, "Core ML's PReLU has fixed slopes and rank 4")
    out.write(op, out.add("prelu", x=x, alpha=out.constant(slopes.flatten(), x.dtype)))


@rules.add(aten.softplus.default)
def softplus(op: Op, out: Builder) -> None:
    require(op.threshold >= SOFTPLUS_LINEAR, "Core ML's softplus has no threshold")
    x = _floats(op, out)
    if op.beta == 1:
        out.write(op, out.add("softplus", x=x))
        return
    require(op.beta > 0, "its beta is not positive")
    # Only the bend is scaled, since beta * x may overflow where the result does not.
    bend = out.add("softplus", x=out.apply("mul", out.add("abs", x=x), -op.beta))
    out.write(op, out.apply("add", out.add("relu", x=x), out.apply("real_div", bend, op.beta)))


@rules.add(*_ARITHMETIC, fuses_clamp=True)
def arithmetic(op: Op, out: Builder) -> None:
    require_arithmetic(op.output)
    x, y = out.read(op, op.input), out.read(op, op.other)
    out.write(op, out.apply(_ARITHMETIC[op.target], x, y))


@rules.add(aten.div.Tensor)
def divide(op: Op, out: Builder) -> None:
    out.write(op, out.apply("real_div", _floats(op, out), out.read(op, op.other)))


@rules.add(aten.div.Tensor_mode)
def floor_divide(op: Op, out: Builder) -> None:
    require(op.rounding_mode == "floor", "Core ML's division rounds down only")
    require_arithmetic(op.output)
    out.write(op, out.apply("floor_div", out.read(op, op.input), out.read(op, op.other)))


@rules.add(aten.fmod.Tensor)
def fmod(op: Op, out: Builder) -> None:
    """MIL does not say which sign its `mod` gives, so it is given none."""
    x, y = _floats(op, out), out.read(op, op.other)
    size = out.apply("mod", out.add("abs", x=x), out.add("abs", x=y))
    out.write(op, out.apply("mul", size, out.add("sign", x=x)))


@rules.add(aten.maximum.default, aten.minimum.default)
def maximum_or_minimum(op: Op, out: Builder) -> None:
    kind = "maximum" if op.target is aten.maximum.default else "minimum"
    result = out.apply(kind, _numbers(op, out), _numbers(op, out, "other"))
    out.write(op, out.cast(result, computed_type(op, op.output)))


@rules.add(aten.pow.Tensor_Scalar)
def power_of_number(op: Op, out: Builder) -> None:
    require(isinstance(op.exponent, int | float), "its exponent is a dynamic size")
    out.write(op, out.apply("pow", _floats(op, out), op.exponent))


@rules.add(aten.pow.Tensor_Tensor)
def power_of_tensor(op: Op, out: Builder) -> None:
    x = _floats(op, out)
    out.write(op, out.apply("pow", x, out.read(op, op.exponent, x.dtype)))


@rules.add(*_COMPARISONS)
def compare(op: Op, out: Builder) -> None:
    x, y = _numbers(op, out), _numbers(op, out, "other")
    out.write(op, out.apply(_COMPARISONS[op.target], x, y, "bool"))


@rules.add(*_LOGICAL, *_BITWISE)
def logical(op: Op, out: Builder) -> None:
    require(op.output.dtype == torch.bool, "Core ML has no bitwise ops on integers")
    x, y = out.read(op, op.input, "bool"), out.read(op, op.other, "bool")
    out.write(op, out.apply(f"logical_{(_LOGICAL | _BITWISE)[op.target]}", x, y))


@rules.add(aten.logical_not.default, aten.bitwise_not.default)
def logical_not(op: Op, out: Builder) -> None:
    require(op.output.dtype == torch.bool, "Core ML has no bitwise ops on integers")
    out.write(op, out.add("logical_not", x=out.read(op, op.input, "bool")))


@rules.add(aten.where.self)
def where(op: Op, out: Builder) -> None:
    condition, a, b = (out.read(op, value) for value in (op.condition, op.self, op.other))
    # MIL infers the result's shape from the two choices alone, so they have to span it.
    rank = max(op.output.rank, 1)
    shapes = [[1] * (rank - value.rank) + list(value.shape) for value in (op.self, op.other)]
    copies = [
        size if same_size(first, 1) and same_size(second, 1) else 1
        for size, first, second in zip(op.output.shape or [1], *shapes, strict=True)
    ]
    if not same_shape(copies, [1] * rank) or max(op.self.rank, op.other.rank) < rank:
        a = out.add("tile", x=reshaped(out, a, shapes[0]), reps=copies)
    out.write(op, out.add("select", a.dtype, cond=condition, a=a, b=b))


@rules.add(aten._to_copy.default)
def cast(op: Op, out: Builder) -> None:
    if op.dtype != torch.bool and op.input.dtype != torch.bool:
        require_arithmetic(op.output)
    x = out.read(op, op.input)
    out.write(op, out.cast(x, "fp16" if op.dtype == torch.half else computed_type(op, op.output)))


@rules.add(ops.FAKE_QUANTIZE, ops.DEQUANTIZE)
def convert(op: Op, out: Builder) -> None:
    """Reading dequantizes and writing quantizes, which leaves nothing to do."""
    op.ignore("scale", "zero_point", "dtype")
    out.write(op, out.read(op, op.input))


@rules.add(aten.mean.dim)
def mean(op: Op, out: Builder) -> None:
    out.write(
        op, out.add("reduce_mean", x=_floats(op, out), axes=list(op.dim), keep_dims=op.keepdim)
    )


@rules.add(aten.sum.dim_IntList)
def sum_(op: Op, out: Builder) -> None:
    require_arithmetic(op.output)
    op.ignore("dtype")
    x = out.read(op, op.input)
    out.write(op, out.add("reduce_sum", x=x, axes=list(op.dim), keep_dims=op.keepdim))


@rules.add(*_EXTREMES)
def extreme(op: Op, out: Builder) -> None:
    x = out.add(_EXTREMES[op.target], x=_numbers(op, out), axes=list(op.dim), keep_dims=op.keepdim)
    out.write(op, out.cast(x, computed_type(op, op.output)))


@rules.add(aten.argmax.default, aten.argmin.default)
def arg_extreme(op: Op, out: Builder) -> None:
    require(op.input.dtype.is_floating_point, "integers tie, and Core ML picks any of a tie")
    kind = "reduce_argmax" if op.target is aten.argmax.default else "reduce_argmin"
    x = out.read(op, op.input)
    out.write(op, out.add(kind, "int32", x=x, axis=op.dim, keep_dims=op.keepdim))


@rules.add(aten.argsort.default)
def argsort(op: Op, out: Builder) -> None:
    x = _numbers(op, out)
    out.write(op, out.add("argsort", "int32", x=x, axis=op.dim, ascending=not op.descending))


@rules.add(aten.cumsum.default)
def cumsum(op: Op, out: Builder) -> None:
    require_arithmetic(op.output)
    op.ignore("dtype")
    x = out.read(op, op.input, computed_type(op, op.output))
    out.write(op, out.add("cumsum", x=x, axis=op.dim % max(op.input.rank, 1)))


@rules.add(aten.softmax.int)
def softmax(op: Op, out: Builder) -> None:
    out.write(op, out.add("softmax", x=_floats(op, out), axis=op.dim))


@rules.add(aten.log_softmax.int)
def log_softmax(op: Op, out: Builder) -> None:
    x, along = _floats(op, out), {"axes": [op.dim], "keep_dims": True}
    shifted = out.apply("sub", x, out.add("reduce_max", x=x, **along))
    total = out.add("reduce_sum", x=out.add("exp", x=shifted), **along)
    logarithm = out.add("log", x=total, epsilon=out.constant(0.0, x.dtype))
    out.write(op, out.apply("sub", shifted, logarithm))
