"""QNN's rules for elementwise ops."""

import dataclasses
import math

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.formats.half import HALF_MAX
from lowerdeck.ir import ops
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import arg, aten, clamp_bounds
from lowerdeck.rules import Op, Rules
from lowerdeck_qnn.builder import Builder, computed, constant, nearest
from lowerdeck_qnn.graph import Grid, Tensor
from lowerdeck_qnn.rules.layers import require_float
from lowerdeck_qnn.rules.movement import broadcast, is_position, require_narrow
from lowerdeck_qnn.spans import SMALL_INTEGERS

ELEMENTWISE_RULES = rules = Rules()

# Of one operand's scale to the other's; and of a conversion's, which the HTP gets wrong past 2**15.
_LARGEST_SCALE_RATIO, _LARGEST_CONVERSION = 32, 2**12
_UNARY = {
    aten.abs.default: "ElementWiseAbs",
    aten.asin.default: "ElementWiseAsin",
    aten.atan.default: "ElementWiseAtan",
    aten.ceil.default: "ElementWiseCeil",
    aten.cos.default: "ElementWiseCos",
    aten.exp.default: "ElementWiseExp",
    aten.floor.default: "ElementWiseFloor",
    aten.hardswish.default: "HardSwish",
    aten.log.default: "ElementWiseLog",
    aten.neg.default: "ElementWiseNeg",
    aten.round.default: "ElementWiseRound",
    aten.rsqrt.default: "ElementWiseRsqrt",
    aten.sigmoid.default: "Sigmoid",
    aten.sign.default: "ElementWiseSign",
    aten.sin.default: "ElementWiseSin",
    aten.sqrt.default: "ElementWiseSquareRoot",
    aten.tanh.default: "Tanh",
}
# Outside these the HTP's fp16 kernels give garbage, and fp16 has no other result than at the ends.
_SOUND_RANGES = {
    aten.atan.default: (-8192, 8192),
    aten.exp.default: (-32, 32),
    aten.log.default: (2.0**-24, HALF_MAX),
    aten.sign.default: (-1, 1),
}
# The HTP's fp16 quotient is zero where the divisor's reciprocal is subnormal.
_LARGEST_DIVISOR, _SHRINKING = 2.0**14, 1 / 16
_BINARY = {
    aten.add.Tensor: "ElementWiseAdd",
    aten.sub.Tensor: "ElementWiseSubtract",
    aten.mul.Tensor: "ElementWiseMultiply",
    aten.div.Tensor: "ElementWiseDivide",
    aten.maximum.default: "ElementWiseMaximum",
    aten.minimum.default: "ElementWiseMinimum",
}
_COMPARISONS = {
    aten.eq.Tensor: "ElementWiseEqual",
    aten.ne.Tensor: "ElementWiseNotEqual",
    aten.lt.Tensor: "ElementWiseLess",
    aten.le.Tensor: "ElementWiseLessEqual",
    aten.gt.Tensor: "ElementWiseGreater",
    aten.ge.Tensor: "ElementWiseGreaterEqual",
}
_FINDS_MASKED = {aten.eq.Tensor: "ElementWiseLess", aten.ne.Tensor: "ElementWiseGreaterEqual"}
_LOGIC = {
    aten.logical_and.default: "ElementWiseAnd",
    aten.logical_or.default: "ElementWiseOr",
    aten.logical_xor.default: "ElementWiseXor",
    aten.bitwise_and.Tensor: "ElementWiseAnd",
    aten.bitwise_or.Tensor: "ElementWiseOr",
    aten.bitwise_xor.Tensor: "ElementWiseXor",
}
_HARD_SIGMOID = 2  # among the operations of ElementWiseNeuron


@rules.add(*_UNARY)
def unary(op: Op, out: Builder) -> None:
    require_float(op)
    source = out.read(op.input)
    if op.target is aten.log.default:
        require(source.dtype != "uint16", "the HTP's 16-bit logarithm is wrong for some ranges")
    if op.target is aten.ceil.default:
        require(source.dtype != "uint16", "the HTP's 16-bit ceiling is wrong for narrow ranges")
    if op.target in _SOUND_RANGES and not source.grid:
        source = out.clamp(source, *_SOUND_RANGES[op.target])
    out.emit(op, _UNARY[op.target], [source])


@rules.add(aten.gelu.default)
def gelu(op: Op, out: Builder) -> None:
    # The two forms differ by less than 0.0005, which is below the HTP's own error.
    op.ignore("approximate")
    out.emit(op, "Gelu", [out.read(op.input)])


@rules.add(aten.hardsigmoid.default)
def hard_sigmoid(op: Op, out: Builder) -> None:
    source = out.read(op.input)
    require(source.dtype != "uint16", "the HTP's 16-bit hard sigmoid is wrong for narrow ranges")
    out.emit(op, "ElementWiseNeuron", [source], operation=_HARD_SIGMOID, alpha=1 / 6, beta=0.5)


@rules.add(aten.elu.default)
def elu(op: Op, out: Builder) -> None:
    source = out.read(op.input)
    require(source.dtype != "uint16", "the HTP's 16-bit ELU is wrong for narrow ranges")
    out.emit(op, "Elu", [source], alpha=float(op.alpha))


@rules.add(aten.leaky_relu.default)
def leaky_relu(op: Op, out: Builder) -> None:
    source, slope = out.read(op.input), float(op.negative_slope)
    out.emit(op, "Prelu", [source, _number_like(source, slope)])


def _number_like(like: Tensor, number: float) -> Tensor:
    if not like.grid:
        return constant(torch.tensor([number]))
    steps = torch.tensor([0 if number < 0 else 255]).to(getattr(torch, like.dtype))
    return constant(steps, Grid(abs(number) / 255, 255 if number < 0 else 0))


@rules.add(aten._prelu_kernel.default)
def prelu(op: Op, out: Builder) -> None:
    require(op.weight.data is not None, "the HTP needs constant slopes")
    slopes = out.read(op.weight)
    on_last_axis = math.prod(slopes.shape) == slopes.shape[-1]
    require(on_last_axis, "the HTP takes slopes along the last dimension only")
    out.emit(op, "Prelu", [out.read(op.input), out.reshape(slopes, slopes.shape[-1:])])


@rules.add(aten.clamp.default)
def clamp(op: Op, out: Builder) -> None:
    require_float(op)
    low, high = clamp_bounds(op.min, op.max)
    source, result = out.read(op.input), computed(op.output)
    if result.grid:
        source = out.quantize(source, result)
    out.define(op, out.clamp(source, low, high))


@rules.add(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, fuses_clamp=True)
@rules.add(aten.div.Tensor, aten.maximum.default, aten.minimum.default)
def binary(op: Op, out: Builder) -> None:
    # The HTP's integers saturate where PyTorch's wrap, which small ones cannot do.
    # Its validator takes or rejects a product of integers at random.
    is_small = is_marked(op.node, SMALL_INTEGERS) or _is_offset_position(op)
    if not is_small or op.target is aten.mul.Tensor:
        require_float(op)
    first, second = (
        # The HTP takes the other operand for a product's bias, even if it is the larger one.
        out.fenced(out.read(x), "MatMul") if x.shape != op.output.shape else out.read(x)
        for x in (op.input, op.other)
    )
    if op.target is aten.div.Tensor and not first.grid:
        _float_quotient(op, out, first, second)
    elif not first.grid:
        _float_arithmetic(op, out, first, second)
    elif op.target is aten.div.Tensor and second.data is None:
        _quantized_quotient(op, out, first, second)
    elif op.target is aten.mul.Tensor:
        _quantized_product(op, out, first, second)
    elif op.target in (aten.add.Tensor, aten.sub.Tensor):
        _quantized_sum(op, out, first, second)
    else:
        out.emit(op, _BINARY[op.target], [first, second])


def _quantized_sum(op: Op, out: Builder, first: Tensor, second: Tensor) -> None:
    """The HTP removes an addition of constant zeros, and with it the change of grid."""
    result = computed(op.output)
    orders = [(first, second), (second, first)][: 1 + (op.target is aten.add.Tensor)]
    for x, other in orders:
        is_zero = isinstance(other.grid, Grid) and np.all(other.data == other.grid.zero_point)
        if is_zero and x.shape == result.shape:
            out.finish_op(op, out.quantize(x, result))
            return
    out.emit(op, _BINARY[op.target], _on_near_scales(out, first, second, op.output.encoding.scale))


def _on_near_scales(out: Builder, a: Tensor, b: Tensor, step: float = 0.0) -> list[Tensor]:
    """The operands of a comparison, or of a sum that is rounded to `step`.

    The HTP keeps few bits below the coarser one's step. So that one moves to a finer grid, which
    holds it exactly up to where it decides the result alone.
    """
    if not (isinstance(a.grid, Grid) and isinstance(b.grid, Grid)):
        return [a, b]
    coarse, grid = (a, a.grid) if a.grid.scale > b.grid.scale else (b, b.grid)
    ratio = grid.scale / max(step, min(a.grid.scale, b.grid.scale))
    if ratio <= _LARGEST_SCALE_RATIO:
        return [a, b]
    info = np.iinfo(coarse.dtype)
    times = min(2 ** math.floor(math.log2(ratio / 4.1)), _LARGEST_CONVERSION)
    middle = info.max // 2 + 1
    near = Tensor(coarse.shape, coarse.dtype, Grid(grid.scale / times, middle))
    if coarse.data is None:
        near = out.quantize(coarse, near)
    else:
        steps = (coarse.data.astype(float) - grid.zero_point) * times + middle
        near = dataclasses.replace(near, data=steps.clip(0, info.max).astype(coarse.dtype))
    return _on_near_scales(out, near if a is coarse else a, b if a is coarse else near, step)


def _is_offset_position(op: Op) -> bool:
    offsets, source = op.other.data, op.input.node
    if (
        op.target is not aten.add.Tensor
        or op.input.dtype != torch.int32
        or offsets is None
        or source.target is not aten._to_copy.default
    ):
        return False
    return is_position(arg(source)) and bool(offsets.long().abs().max() < 2**30)


def _float_arithmetic(op: Op, out: Builder, *operands: Tensor) -> None:
    """Between reshapes, the HTP misreads a matrix's constant operand, but not a vector's."""
    result, inputs = computed(op.output), list(operands)
    for at, (x, other) in enumerate((operands, operands[::-1])):
        is_matrix = len(other.shape) == 2 and other.shape == result.shape
        is_reshaped = out.comes_from(other, "Reshape")
        if x.data is not None and x.data.size > 1 and is_matrix and is_reshaped:
            inputs[at] = constant(torch.tensor(x.data).expand(result.shape).flatten())
            inputs[1 - at] = out.reshape(other, inputs[at].shape)
            result = result.shaped(inputs[at].shape)
    out.finish_op(op, out.add(_BINARY[op.target], inputs, result))


def _float_quotient(op: Op, out: Builder, first: Tensor, second: Tensor) -> None:
    if second.data is not None:
        require(second.data.all(), "it divides by zero, and the HTP has no infinity")
        require(abs(second.data).max() <= _LARGEST_DIVISOR, "its divisor is too large for fp16")
        _float_arithmetic(op, out, first, second)
        return

    def like_divisor(kind: str, *inputs: Tensor, dtype: str = second.dtype) -> Tensor:
        return out.add(kind, inputs, Tensor(second.shape, dtype))

    limit, shrinking, one = (nearest(n, second) for n in (_LARGEST_DIVISOR, _SHRINKING, 1))
    size = like_divisor("ElementWiseAbs", second)
    is_large = like_divisor("ElementWiseGreater", size, limit, dtype="bool")
    factor = like_divisor("ElementWiseSelect", is_large, shrinking, one)
    divisor = like_divisor("ElementWiseMultiply", second, factor)
    quotient = out.add("ElementWiseDivide", [first, divisor], computed(op.output))
    out.emit(op, "ElementWiseMultiply", [quotient, factor])


def _quantized_product(op: Op, out: Builder, *operands: Tensor) -> None:
    """After a layer, the HTP miscompiles some products of slices, or of two broadcast factors."""
    shape = computed(op.output).shape
    inputs = [out.fenced(x, "StridedSlice") for x in operands]
    if all(math.prod(x.shape) < math.prod(shape) for x in inputs):
        at = 0 if inputs[0].data is None else 1
        inputs[at] = broadcast(out, inputs[at], shape)
    out.emit(op, "ElementWiseMultiply", inputs)


def _quantized_quotient(op: Op, out: Builder, first: Tensor, second: Tensor) -> None:
    """A small divisor rounds to zero, and the HTP saturates even zero over zero."""
    quotient = out.add("ElementWiseDivide", [first, second], computed(op.output))
    is_zero = out.add("ElementWiseEqual", [first, nearest(0, first)], Tensor(first.shape, "bool"))
    out.emit(op, "ElementWiseSelect", [is_zero, nearest(0, quotient), quotient])


@rules.add(aten.pow.Tensor_Scalar)
def power(op: Op, out: Builder) -> None:
    require_float(op)
    exponent = op.exponent
    require(exponent * 2 % 1, "products give a whole or half power more precisely")
    require(not op.output.encoding, "the HTP takes powers in fp16 only")
    out.emit(op, "ElementWisePower", [out.read(op.input), constant(torch.tensor([exponent]))])


@rules.add(*_COMPARISONS)
def compare(op: Op, out: Builder) -> None:
    require_narrow(op, op.input, op.other)
    if op.other.data is not None and op.other.data.eq(-math.inf).all() and op.other.rank == 0:
        # On the way in, an infinity saturates at the HTP's own limit, which is beyond fp16's.
        require(op.target in _FINDS_MASKED, "the HTP's fp16 has no infinity")
        source = out.read(op.input)
        out.emit(op, _FINDS_MASKED[op.target], [source, nearest(-math.inf, source)])
        return
    operands = _on_near_scales(out, out.read(op.input), out.read(op.other))
    out.emit(op, _COMPARISONS[op.target], operands)


@rules.add(*_LOGIC)
def logic(op: Op, out: Builder) -> None:
    require(op.input.dtype == op.other.dtype == torch.bool, "the HTP's logic takes booleans only")
    out.emit(op, _LOGIC[op.target], [out.read(op.input), out.read(op.other)])


@rules.add(aten.logical_not.default, aten.bitwise_not.default)
def negation(op: Op, out: Builder) -> None:
    require(op.input.dtype == torch.bool, "the HTP's logic takes booleans only")
    out.emit(op, "ElementWiseNot", [out.read(op.input)])


@rules.add(aten.where.self, shares_scale=True)
def where(op: Op, out: Builder) -> None:
    operands = [op.condition, op.self, op.other]
    require_narrow(op, *operands)
    out.emit(op, "ElementWiseSelect", [out.read(value) for value in operands])


@rules.add(aten._to_copy.default)
def cast(op: Op, out: Builder) -> None:
    op.ignore("dtype")
    source, result = out.read(op.input), computed(op.output)
    exact = op.input.dtype == torch.bool or source.dtype == result.dtype
    to_float = op.output.dtype.is_floating_point and source.dtype == "int32"
    require(exact or to_float, "the HTP does not round floats to integers as PyTorch does")
    if result.grid:
        out.define(op, out.quantize(out.convert(source, "float16"), result))
    else:
        out.define(op, out.convert(source, result.dtype))


@rules.add(ops.FAKE_QUANTIZE)
def quantize(op: Op, out: Builder) -> None:
    op.ignore("scale", "zero_point", "dtype")
    out.define(op, out.quantize(out.stored(op.input), computed(op.output)))


@rules.add(ops.DEQUANTIZE)
def dequantize(op: Op, out: Builder) -> None:
    """Each reader converts to the float type that it needs."""
    out.define(op, out.stored(op.input))
