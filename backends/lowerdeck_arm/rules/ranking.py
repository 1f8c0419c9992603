"""Rules that go by the order of values: where the largest one is, and which is the k-th."""

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import MAX_AXIS, Builder
from lowerdeck_arm.ops import KTH_SMALLEST, LABEL_OF_LARGEST
from lowerdeck_arm.rules.arithmetic import (
    BYTES,
    INT16_MAX,
    add,
    clamp,
    extreme,
    mirrored,
    narrow,
    plain,
    product,
    rescale,
    table,
    total,
    widen,
)
from lowerdeck_arm.tosa import PROPAGATE_NAN, Tensor, constant, scalar

RANKING_RULES = rules = Rules()
_U55_MOST_POSITIONS = 127  # of its own argmax
# Up to either, comparing all pairs takes fewer cycles than the passes of a bisection.
_SHORT_ROW, _FEW_PAIRS = 16, 2**14


@rules.add(aten.argmax.default, aten.argmin.default)
def position(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    x, axis = out.read(op.input), op.dim
    require(
        x.encoding or x.dtype in (torch.int8, torch.float32), "it does not search floats or bytes"
    )
    if op.target is aten.argmin.default and x.dtype == torch.int8:
        x = table(out, out.relabel(x, BYTES), lambda n: -1 - n, BYTES)
    elif op.target is aten.argmin.default:
        x = mirrored(out, x) if x.encoding else out.elementwise("SUB", scalar(0, x.dtype), x)
    length = x.shape[axis]
    rows = out.transpose(x, [*(d for d in range(x.rank) if d != axis), axis])
    rows = out.reshape(rows, (-1, length))
    if x.dtype == torch.int16 or (out.profile.u55 and length > _U55_MOST_POSITIONS):
        out.write(op, _label_of_largest(out, rows, torch.arange(length)))
    else:
        result = Tensor(rows.shape[:1], torch.int32)
        out.write(op, out.add("ARGMAX", [rows], result, 1, PROPAGATE_NAN))


@rules.add(LABEL_OF_LARGEST)
def label_of_largest(op: Op, out: Builder) -> None:
    out.write(op, _label_of_largest(out, out.read(op.input), op.labels.data))


def _stored(out: Builder, x: Tensor) -> Tensor:
    """The stored integers, which are in the order of the values."""
    require(x.dtype in (torch.int8, torch.int16), "the target takes it only in 8 or 16 bits")
    return out.relabel(x, Encoding(x.dtype, 1.0))


def _label_of_largest(out: Builder, x: Tensor, labels: torch.Tensor) -> Tensor:
    """The largest values score minus their label, and the others less than any of those."""
    require(labels.max() <= INT16_MAX, f"the target finds it among at most {INT16_MAX + 1} values")
    x, axis = _stored(out, x), x.rank - 1
    below = add(out, x, extreme(out, x, axis), BYTES, "SUB")
    scores = product(out, below, scalar(INT16_MAX + 1, torch.int32))
    scores = plain(out, "SUB", scores, constant(labels.int()))
    best = extreme(out, rescale(out, scores, Encoding(torch.int16, 1.0)), axis)
    return plain(out, "SUB", 0, widen(out, best))


@rules.add(KTH_SMALLEST, shares_scale=True)
def kth_smallest(op: Op, out: Builder) -> None:
    x = _stored(out, out.read(op.input))
    require(x.shape[-1] <= MAX_AXIS, f"the NPU sums at most {MAX_AXIS} values at a time")
    rows = out.reshape(x, (1, -1, x.shape[-1]))
    is_short = x.shape[-1] <= _SHORT_ROW or x.size * x.shape[-1] <= _FEW_PAIRS
    out.write(op, (_kth_by_ranks if is_short else _kth_by_bisection)(out, rows, op.k))


def _is_too_high(out: Builder, guesses: Tensor, rows: Tensor, k: int) -> Tensor:
    """In int32: 1 where k values or more of its row are below a guess, and elsewhere 0."""
    below = clamp(out, add(out, guesses, rows, BYTES, "SUB"), 0, 1)
    surplus = rescale(out, plain(out, "SUB", total(out, below, 2), k - 1), BYTES)
    return widen(out, clamp(out, surplus, 0, 1))


def _kth_by_ranks(out: Builder, rows: Tensor, k: int) -> Tensor:
    """Every value is a guess, and the answer is the largest that is not too high."""
    _, count, length = rows.shape
    guesses = out.reshape(rows, (count, length, 1))
    too_high = _is_too_high(out, guesses, out.reshape(rows, (count, 1, length)), k)
    sunk = plain(
        out, "SUB", widen(out, guesses), product(out, too_high, scalar(2**16, torch.int32))
    )
    return extreme(out, narrow(out, sunk, rows), 1)


def _kth_by_bisection(out: Builder, rows: Tensor, k: int) -> Tensor:
    """Sets the answer's bits from the top down, and takes back each one that makes it too high."""
    guess = scalar(0, torch.int32)  # the lowest value, with the top bit set
    for bit in reversed(range(8 * rows.dtype.itemsize)):
        too_high = _is_too_high(out, narrow(out, guess, rows), rows, k)
        taken_back = product(out, too_high, scalar(1 << bit, torch.int32))
        guess = plain(out, "SUB", plain(out, "ADD", guess, 1 << bit >> 1), taken_back)
    return narrow(out, guess, rows)
