"""Rules for comparisons, booleans and selection. The U55 has no booleans, and uses 0 and 1."""

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import Builder, encoding_of
from lowerdeck_arm.rules import arithmetic
from lowerdeck_arm.rules.arithmetic import BYTES
from lowerdeck_arm.tosa import Tensor, constant, scalar

LOGIC_RULES = rules = Rules()
_STRETCHED = {torch.int8: BYTES, torch.int16: Encoding(torch.int16, 1 / 512)}
# TOSA's operator, whether the operands swap, and whether the result is inverted.
_COMPARISONS = {
    aten.eq.Tensor: ("EQUAL", False, False),
    aten.ne.Tensor: ("EQUAL", False, True),
    aten.gt.Tensor: ("GREATER", False, False),
    aten.lt.Tensor: ("GREATER", True, False),
    aten.ge.Tensor: ("GREATER_EQUAL", False, False),
    aten.le.Tensor: ("GREATER_EQUAL", True, False),
}
_OF_DIFFERENCE = {"EQUAL": torch.eq, "GREATER": torch.gt, "GREATER_EQUAL": torch.ge}
# TOSA's operator, and the same as a function of how many operands are true.
_CONNECTIVES = {
    op: connective
    for ops, connective in (
        ((aten.logical_and.default, aten.bitwise_and.Tensor), ("LOGICAL_AND", lambda n: n > 1)),
        ((aten.logical_or.default, aten.bitwise_or.Tensor), ("LOGICAL_OR", lambda n: n > 0)),
        ((aten.logical_xor.default, aten.bitwise_xor.Tensor), ("LOGICAL_XOR", lambda n: n == 1)),
    )
    for op in ops
}


def _inverted(out: Builder, x: Tensor) -> Tensor:
    if out.profile.u55:
        return arithmetic.table(out, x, lambda n: n == 0, BYTES)
    return out.elementwise("LOGICAL_NOT", x)


@rules.add(*_COMPARISONS)
def compare(op: Op, out: Builder) -> None:
    kind, swapped, inverted = _COMPARISONS[op.target]
    a, b = out.read(op.input), out.read(op.other)
    require(op.input.dtype != torch.bool, "TOSA cannot compare booleans")
    if a.encoding:
        require(kind != "EQUAL", "rounding would make unequal numbers equal")
    a, b = arithmetic.on_one_grid(out, *((b, a) if swapped else (a, b)))
    if out.profile.u55:
        require(op.input.stored_dtype != torch.int32, "the U55 cannot compare int32")
        difference = out.relabel(out.elementwise("SUB", a, b), None)
        if op.input.stored_dtype == torch.int16:  # it has more bits than a rescale by one may take
            difference = arithmetic.clamp(out, difference, -1, 1)
        difference = arithmetic.rescale(out, difference, BYTES)
        result = arithmetic.table(out, difference, lambda d: _OF_DIFFERENCE[kind](d, 0), BYTES)
    else:
        result = out.elementwise(kind, a, b, dtype=torch.bool)
    out.write(op, _inverted(out, result) if inverted else result)


@rules.add(aten.logical_not.default, aten.bitwise_not.default)
def invert(op: Op, out: Builder) -> None:
    require(op.input.dtype == torch.bool, "the target takes it only for booleans")
    out.write(op, _inverted(out, out.read(op.input)))


@rules.add(*_CONNECTIVES)
def connect(op: Op, out: Builder) -> None:
    require(op.input.dtype == op.other.dtype == torch.bool, "the target takes it only for booleans")
    a, b = out.read(op.input), out.read(op.other)
    kind, of_count = _CONNECTIVES[op.target]
    if out.profile.u55:
        out.write(op, arithmetic.table(out, arithmetic.add(out, a, b, BYTES), of_count, BYTES))
    else:
        out.write(op, out.elementwise(kind, a, b))


@rules.add(aten.any.dim, aten.all.dim)
def any_or_all(op: Op, out: Builder) -> None:
    require(op.input.dtype == torch.bool and op.input.rank, "it does not reduce booleans")
    op.ignore("keepdim")
    x, axis, is_any = out.read(op.input), op.dim % op.input.rank, op.target is aten.any.dim
    if out.profile.u55:
        out.write(op, arithmetic.extreme(out, x, axis, "REDUCE_MAX" if is_any else "REDUCE_MIN"))
    else:
        result = Tensor((*x.shape[:axis], 1, *x.shape[axis + 1 :]), torch.bool)
        out.write(op, out.add("REDUCE_ANY" if is_any else "REDUCE_ALL", [x], result, axis))


@rules.add(aten.where.self, shares_scale=True)
def where(op: Op, out: Builder) -> None:
    condition, a, b = (out.read(value) for value in (op.condition, op.self, op.other))
    if not out.profile.u55:
        out.write(op, out.elementwise("SELECT", condition, a, b))
        return
    require(a.dtype != torch.int32, "the U55 cannot select int32")
    # Each operand is forced to the lowest value where the other is wanted.
    a, b = (
        arithmetic.pick(out, "MINIMUM", _saturated(out, condition, x, sign), x)
        for x, sign in ((a, 1), (b, -1))
    )
    out.write(op, arithmetic.pick(out, "MAXIMUM", a, b))


def _saturated(out: Builder, condition: Tensor, x: Tensor, sign: int) -> Tensor:
    """The top of `x`'s grid where the condition holds, else the bottom; or the reverse."""
    info = torch.iinfo(x.dtype)
    if condition.data is not None:
        chosen = torch.where(condition.data == (sign > 0), info.max, info.min)
        return constant(chosen.to(x.dtype), x.encoding)
    mask = arithmetic.table(out, condition, lambda n: sign * (n - 0.5) * 256, BYTES)
    return out.relabel(arithmetic.requantize(out, mask, _STRETCHED[x.dtype]), x.encoding)


@rules.add(aten._to_copy.default)
def cast(op: Op, out: Builder) -> None:
    op.ignore("dtype")
    x, to, dtype = out.read(op.input), encoding_of(op.output), out.dtype_of(op.output)
    # PyTorch truncates where TOSA rounds, and wraps where the NPU saturates.
    widens = op.input.dtype == torch.bool or (
        not op.input.dtype.is_floating_point and x.dtype.itemsize <= dtype.itemsize and not to
    )
    require(widens and op.output.dtype != torch.bool, "the target only casts to a wider type")
    if x.dtype == torch.bool and dtype == torch.float32:
        out.write(op, out.elementwise("SELECT", x, scalar(1, dtype), scalar(0, dtype)))
        return
    if x.dtype == torch.bool and to and dtype == torch.int16 and not out.profile.u55:
        # The U85's commands for a cast and then a rescale to 16 bits give other values.
        one, zero = (constant(to.quantize(torch.tensor(n)), to) for n in (1.0, 0.0))
        out.write(op, out.elementwise("SELECT", x, one, zero))
        return
    if x.dtype == torch.bool:
        x = out.elementwise("CAST", x, dtype=torch.int8 if to else dtype)
    if to:
        x = arithmetic.rescale(out, x, to)
    out.write(op, x if x.dtype == dtype else out.elementwise("CAST", x, dtype=dtype))
