"""Rules for remainders and rounded division.

A quotient that was rounded to 8 bits would often have the wrong floor. So it stays in 32 bits, and
what is left over says whether it was one too many.
"""

import math

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck.tables import has_one_tensor
from lowerdeck_arm.builder import Builder, encoding_of
from lowerdeck_arm.rules.arithmetic import (
    BYTES,
    INT16_MAX,
    clamp,
    int16,
    int32,
    plain,
    product,
    rescale,
    table,
)
from lowerdeck_arm.rules.elementwise import function_of_one_tensor
from lowerdeck_arm.tosa import Tensor, scalar

DIVISION_RULES = rules = Rules()
# Of the dividend's step to the divisor's: how far a 15-bit reciprocal reaches, used once and twice.
_ONE_ROUND_RATIO, _LARGEST_RATIO = 2**6, 2**14
_FINE_BITS = 21  # an 8-bit value times this many leaves room for a sum in 32 bits


@rules.add(aten.div.Tensor_mode, aten.remainder.Tensor, aten.fmod.Tensor)
def divide(op: Op, out: Builder) -> None:
    to = encoding_of(op.output)
    if to is None or has_one_tensor(op):
        function_of_one_tensor(op, out)
        return
    a, b = out.read(op.input), out.read(op.other)
    require(a.dtype == b.dtype == torch.int8, "the target divides two tensors only in 8 bits")
    require(
        a.scale < _LARGEST_RATIO * b.scale, "its scales are too far apart for integer arithmetic"
    )
    is_quotient = op.target is aten.div.Tensor_mode
    truncates = op.rounding_mode == "trunc" if is_quotient else op.target is aten.fmod.Tensor
    # Times these signs, it is a floor division by a positive number.
    b_sign = _sign(out, b)
    a_sign = _sign(out, a) if truncates or is_quotient else b_sign
    quotient, left = _floor_division(out, a, a_sign if truncates else b_sign, b, b_sign)
    # Where the divisor was rounded to zero, a remainder is zero and a quotient saturates.
    if not is_quotient:
        sign = product(out, a_sign, product(out, b_sign, b_sign)) if truncates else b_sign
        out.write(op, rescale(out, product(out, left, sign), to))
        return
    if truncates:
        quotient = product(out, quotient, product(out, a_sign, b_sign))
    endless = product(out, table(out, b, lambda b: b == 0, BYTES), a_sign)
    endless = product(out, endless, scalar(2**24, torch.int32))
    out.write(op, _on_grid(out, plain(out, "ADD", quotient, endless), to))


def _sign(out: Builder, x: Tensor) -> Tensor:
    return table(out, x, torch.sign, BYTES)


def _floor_division(
    out: Builder, a: Tensor, a_sign: Tensor, b: Tensor, b_sign: Tensor
) -> tuple[Tensor, Tensor]:
    """Of `a * a_sign` by `b * b_sign`, which is not negative. Gives what is left, too."""
    ratio = a.scale / b.scale
    bits = _FINE_BITS - max(math.ceil(math.log2(ratio)), 0)
    dividend, divisor = product(out, a, a_sign), product(out, b, b_sign)
    index = rescale(out, b, Encoding(torch.int16, b.scale / 128))
    inverse = table(out, index, lambda b: b.abs().reciprocal(), int16(1 / b.scale))
    nearest = out.relabel(product(out, dividend, inverse), int32(ratio / INT16_MAX))
    nearest = rescale(out, nearest, int32(1.0))
    dividend = product(out, dividend, scalar(round(ratio * 2**bits), torch.int32))
    divisor = product(out, divisor, scalar(2**bits, torch.int32))
    left = plain(out, "SUB", dividend, product(out, nearest, divisor))
    if ratio >= _ONE_ROUND_RATIO:
        rest = product(out, left, inverse, bits + 15)
        nearest = plain(out, "ADD", nearest, rest)
        left = plain(out, "SUB", left, product(out, rest, divisor))
    excess = clamp(out, left, -1, 0)
    left = plain(out, "SUB", left, product(out, excess, divisor))
    return plain(out, "ADD", nearest, excess), out.relabel(left, int32(b.scale / 2**bits))


def _on_grid(out: Builder, whole: Tensor, to: Encoding) -> Tensor:
    """TOSA lets a rescale take only values that are not far beyond its result's range."""
    limit = math.ceil(256 * to.scale)
    return rescale(out, clamp(out, whole, -limit, limit), to)
