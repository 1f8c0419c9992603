"""Arithmetic on quantized and float tensors, in the patterns that Vela fuses into one NPU pass."""

import math
from collections.abc import Callable

import numpy as np
import torch
import tosa_serializer as ts

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck_arm.builder import Builder, like, resized
from lowerdeck_arm.tosa import INT48, PROPAGATE_NAN, Tensor, constant, scalar

Function = Callable[[torch.Tensor], torch.Tensor]
BYTES = Encoding(torch.int8, 1.0)  # integers that stand for themselves
INT16_MAX = 2**15 - 1
# A 16-bit table interpolates between entries this far apart, and scales its result by as much.
TABLE_STEP = 128
# The U55 adds in one pass only if the coarser operand is shifted left by just this much.
_ADD_SHIFTS = {torch.int8: 19, torch.int16: 14}
_FEWEST_SUBSTEPS = 4  # of the grid that operands are added on, in one step of their sum
_MAX_SHIFT = 62


def int16(largest: float) -> Encoding:
    return Encoding(torch.int16, largest / INT16_MAX)


def int32(scale: float) -> Encoding:
    return Encoding(torch.int32, scale)


def rescale(out: Builder, x: Tensor, to: Encoding, factor: float | torch.Tensor = 1.0) -> Tensor:
    """`x * factor` on another grid. A vector has one factor for each channel."""
    bits = 15 if x.dtype == INT48 else 31
    ratios = np.atleast_1d(np.asarray(factor, np.float64)) * (x.scale / to.scale)
    fractions, exponents = np.frexp(ratios)
    shifts = bits - exponents
    # TOSA leaves the result undefined unless the operand fits in as many bits as are shifted out.
    fewest = {torch.int8: 9, torch.int16: 16}.get(x.dtype, 2)
    require(shifts.min() >= fewest, "its scales are too far apart for integer arithmetic")
    multipliers = np.ldexp(fractions, bits - np.maximum(shifts - _MAX_SHIFT, 0)).round()
    multiplier_type = torch.int16 if x.dtype == INT48 else torch.int32
    operands = [
        x,
        constant(torch.from_numpy(multipliers.clip(max=2**bits - 1)).to(multiplier_type)),
        constant(torch.from_numpy(shifts.clip(max=_MAX_SHIFT)).to(torch.int8)),
        scalar(x.zero_point, x.dtype),
        scalar(to.zero_point, to.dtype),
    ]
    attributes = (bits == 31, ts.RoundingMode.SINGLE_ROUND, len(ratios) > 1, False, False)
    return out.add("RESCALE", operands, Tensor(x.shape, to.dtype, to), *attributes)


def requantize(out: Builder, x: Tensor, to: Encoding | None) -> Tensor:
    return x if to is None or x.encoding == to else rescale(out, x, to)


def widen(out: Builder, x: Tensor) -> Tensor:
    """The same number of steps from zero, in int32."""
    return x if x.dtype in (torch.int32, torch.float32) else rescale(out, x, int32(x.scale))


def narrow(out: Builder, x: Tensor, original: Tensor) -> Tensor:
    """Undoes `widen`."""
    return (
        x
        if x.dtype == original.dtype
        else rescale(out, x, original.encoding or Encoding(original.dtype, 1))
    )


def plain(out: Builder, kind: str, a: Tensor | int, b: Tensor | int, *attributes: bool) -> Tensor:
    """An operator on int32s, whatever they stand for."""
    operands = [scalar(x, torch.int32) if isinstance(x, int) else x for x in (a, b)]
    return out.elementwise(kind, *operands, dtype=torch.int32, attributes=attributes)


def leading_zeros(out: Builder, x: Tensor) -> Tensor:
    return out.elementwise("CLZ", x, dtype=torch.int32)


def on_one_grid(out: Builder, a: Tensor, b: Tensor, step: float = 0.0) -> list[Tensor]:
    """Both in int32 with one scale, for a comparison, or for a sum that is rounded to `step`."""
    if a.scale == b.scale:
        return [widen(out, a), widen(out, b)]
    grid = int32(max(a.scale, b.scale) / 2 ** min(_ADD_SHIFTS[x.dtype] for x in (a, b)))
    step = max(step, min(a.scale, b.scale))
    if grid.scale <= step / _FEWEST_SUBSTEPS:
        return [rescale(out, x, grid) for x in (a, b)]
    # 32 bits cannot span both scales. Past `reach`, the coarser operand decides the result alone.
    reach, grid = step * 2**17, int32(step / 2**8)
    coarse = max(a, b, key=lambda x: x.scale)
    limited = out.relabel(widen(out, coarse), int32(min(coarse.scale, reach)))
    limited = clamp(out, limited, -2 * reach, 2 * reach)
    return [rescale(out, limited if x is coarse else x, grid) for x in (a, b)]


def add(out: Builder, a: Tensor, b: Tensor, to: Encoding | None, kind: str = "ADD") -> Tensor:
    # A sum that stays in 32 bits has no range at which it saturates.
    operands = on_one_grid(out, a, b, to.scale if to else math.inf)
    return requantize(out, out.elementwise(kind, *operands), to)


def product(out: Builder, a: Tensor, b: Tensor, shift: int = 0) -> Tensor:
    """In float or in int32, where it is shifted right before it has to fit."""
    a, b = widen(out, a), widen(out, b)
    rank = max(a.rank, b.rank)
    a, b = (out.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in (a, b))
    encoding = int32(a.scale * b.scale * 2**shift) if a.encoding or b.encoding else None
    result = Tensor(tuple(map(max, a.shape, b.shape)), a.dtype, encoding)
    return out.add("MUL", [a, b, scalar(shift, torch.int8)], result)


def multiply(out: Builder, a: Tensor, b: Tensor, to: Encoding | None) -> Tensor:
    if to and a.dtype == b.dtype == torch.int16 and a.scale * b.scale / to.scale >= 0.5:
        # The 30-bit product would be more than TOSA lets so small a shift take.
        limit = to.scale * 2**16
        return rescale(out, clamp(out, product(out, a, b), -limit, limit), to)
    return requantize(out, product(out, a, b), to)


def pick(out: Builder, kind: str, a: Tensor, b: Tensor) -> Tensor:
    """The MAXIMUM or MINIMUM of tensors on one grid, which TOSA takes only in 32 bits."""
    wide = out.elementwise(kind, widen(out, a), widen(out, b), attributes=[PROPAGATE_NAN])
    return narrow(out, wide, b)


def total(out: Builder, x: Tensor, axis: int) -> Tensor:
    x = widen(out, x)
    return out.add("REDUCE_SUM", [x], like(x, resized(x.shape, axis, 1)), axis)


def extreme(out: Builder, x: Tensor, axis: int, kind: str = "REDUCE_MAX") -> Tensor:
    if kind == "REDUCE_MIN" and out.profile.u55:
        # Vela would do the same, but it gets the shapes wrong next to a reshape.
        return out.relabel(mirrored(out, extreme(out, mirrored(out, x), axis)), x.encoding)
    return out.add(kind, [x], like(x, resized(x.shape, axis, 1)), axis, PROPAGATE_NAN)


def mirrored(out: Builder, x: Tensor) -> Tensor:
    """The stored integers in the opposite order."""
    stored = Encoding(x.dtype, 1.0)
    return add(out, scalar(-1, x.dtype), out.relabel(x, stored), stored, "SUB")


def clamp(out: Builder, x: Tensor, low: float, high: float) -> Tensor:
    bounds, everything = torch.tensor([low, high], dtype=torch.float64), [-math.inf, math.inf]
    if x.dtype != torch.float32:
        bounds = (x.encoding or Encoding(x.dtype, 1.0)).quantize(bounds)
        everything = [torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max]
    if bounds.tolist() == everything:
        return x
    if x.dtype == torch.int32:  # which TOSA's own clamp does not take
        for kind, bound, limit in zip(("MAXIMUM", "MINIMUM"), bounds, everything, strict=True):
            if bound != limit:
                x = out.elementwise(kind, constant(bound), x, attributes=[PROPAGATE_NAN])
        return x
    stored = [list(bound.numpy().tobytes()) for bound in bounds.to(x.dtype)]
    return out.add("CLAMP", [x], like(x, x.shape), *stored, PROPAGATE_NAN)


def table(out: Builder, x: Tensor, function: Function, to: Encoding) -> Tensor:
    """Any function of one quantized value. It is exact in 8 bits, and interpolated in 16."""
    wide = x.dtype == torch.int16
    stored = torch.arange(-256, 257) * TABLE_STEP if wide else torch.arange(-128, 128)
    values = function((stored - x.zero_point).float() * x.scale).double().nan_to_num(0.0)
    entries = to.quantize(values)
    if torch.equal(entries.long(), stored.clamp(max=INT16_MAX)):
        return out.relabel(x, to)
    if not wide:
        return out.add("TABLE", [x, constant(entries)], Tensor(x.shape, to.dtype, to))
    require(entries.int().diff().abs().max() <= INT16_MAX, "it is too steep for a 16-bit table")
    result = Tensor(x.shape, torch.int32, int32(to.scale / TABLE_STEP))
    return rescale(out, out.add("TABLE", [x, constant(entries)], result), to)
