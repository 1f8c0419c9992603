"""Rules for shifts of integers. They are done in 32 bits, the only width that the U55 shifts."""

import torch

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_arm.builder import Builder
from lowerdeck_arm.rules.arithmetic import clamp, leading_zeros, narrow, pick, plain, product, widen
from lowerdeck_arm.tosa import Tensor, constant, scalar

SHIFT_RULES = rules = Rules()
_LEFT, _RIGHT = "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT"
_BITS = 32
_LONGEST = _BITS - 1  # TOSA leaves a longer shift undefined


def _operands(op: Op, out: Builder) -> tuple[Tensor, Tensor]:
    """The values, and counts from 0 to 32. In PyTorch, a negative count shifts everything out."""
    dtype, count = op.input.dtype, op.other
    kinds = {dtype, op.output.dtype, count.dtype if isinstance(count, Value) else dtype}
    require(len(kinds) == 1 and dtype != torch.bool, "its operands are not integers of one type")
    x = out.read(op.input)
    require(x.dtype == dtype, f"the target has no {dtype}")
    known = count.data if isinstance(count, Value) else torch.tensor(count).to(dtype)
    if known is not None:
        return x, constant(torch.where(known < 0, _BITS, known.clamp(max=_BITS)).int())
    counts = clamp(out, widen(out, out.read(count)), -1, _BITS)
    return x, pick(out, "MAXIMUM", product(out, counts, scalar(-_BITS, torch.int32)), counts)


def _at_most(out: Builder, counts: Tensor, limit: int) -> Tensor:
    if counts.data is not None:
        return constant(counts.data.clamp(max=limit))
    return clamp(out, counts, -torch.inf, limit)


@rules.add(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar)
def shift_left(op: Op, out: Builder) -> None:
    x, counts = _operands(op, out)
    first = _at_most(out, counts, _LONGEST)
    y = plain(out, _LEFT, widen(out, x), first)
    if spare := _BITS - 8 * x.dtype.itemsize:
        # Narrowing saturates, so the bits that PyTorch drops are pushed out at the top first.
        y = plain(out, _RIGHT, plain(out, _LEFT, y, spare), spare, True)
    elif counts.data is None or counts.data.max() > _LONGEST:
        y = plain(out, _LEFT, y, plain(out, "SUB", counts, first))
    out.write(op, narrow(out, y, x))


@rules.add(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar)
def shift_right(op: Op, out: Builder) -> None:
    x, counts = _operands(op, out)
    wide, counts = widen(out, x), _at_most(out, counts, _LONGEST)
    y = plain(out, _RIGHT, wide, counts, out.profile.u55)
    if out.profile.u55:
        # The U55 always rounds, so take back the highest of the bits that were shifted out.
        dropped = plain(out, _LEFT, wide, plain(out, "SUB", _LONGEST, counts))
        zeros = leading_zeros(out, plain(out, _LEFT, dropped, 1))
        y = plain(out, "ADD", y, plain(out, "SUB", _at_most(out, zeros, 1), 1))
    out.write(op, narrow(out, y, x))
