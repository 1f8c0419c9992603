"""Softmax and the norms in integers. Inside, they keep 16 or 32 bits, and round only once."""

import math

import torch

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import squarest
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import MAX_AXIS, Builder, encoding_of
from lowerdeck_arm.rules.arithmetic import (
    INT16_MAX,
    TABLE_STEP,
    add,
    extreme,
    int16,
    int32,
    leading_zeros,
    multiply,
    plain,
    product,
    requantize,
    rescale,
    table,
    total,
    widen,
)
from lowerdeck_arm.rules.windows import Axis, Kernel, convolve
from lowerdeck_arm.tosa import Tensor, constant, scalar

NORMALIZATION_RULES = rules = Rules()
# Further below its row's largest than this, a score's exponential is zero in 16 bits.
_NEGLIGIBLE_SCORE = 12.0
# How far beyond the output's range a row's largest probability may be before the row is distorted.
_HEADROOM = 8
_FEWEST_CHANNELS = 16
# By the root's degree: a straight line's intercept and fall, and the steps from it to 16 bits.
_FIRST_GUESSES = {1: (48 / 17, 32 / 17, 2), 2: (2.13, 1.21, 3)}


def _rows(op: Op, out: Builder, length: int) -> tuple[Tensor, Encoding]:
    """The operand as [1, rows, length], and the output's encoding."""
    to = encoding_of(op.output)
    require(to is not None, "TOSA has no such operator")
    require(length <= MAX_AXIS, f"it normalizes more than {MAX_AXIS} values at a time")
    assert to is not None
    x = out.read(op.input)
    shape = x.shape if x.rank in (3, 4) and x.shape[-1] == length else (1, -1, length)
    return out.reshape(x, shape), to


def _largest(grid: Encoding) -> float:
    info = torch.iinfo(grid.dtype)
    return grid.scale * max(info.max - grid.zero_point, grid.zero_point - info.min)


def _mantissa(out: Builder, x: Tensor, shift: Tensor) -> Tensor:
    """Over 2**31, it stands for a number m below 1."""
    return plain(out, "LOGICAL_LEFT_SHIFT", x, shift)


def _log2(out: Builder, mantissa: Tensor) -> Tensor:
    """For m from 0.5, in units of 1 / INT16_MAX."""
    centered = out.relabel(plain(out, "SUB", mantissa, 2**30), int32(2.0**-31))
    index = rescale(out, centered, Encoding(torch.int16, 2.0**-16))
    return widen(out, table(out, index, lambda m: (m + 0.5).clamp(min=0.5).log2(), int16(1.0)))


def _half_inverse_root(out: Builder, mantissa: Tensor, degree: int) -> Tensor:
    """0.5 / m**(1 / degree) for m from 2**-degree, in units of 1 / INT16_MAX.

    By Newton's method, in 29 fractional bits: the U55 takes far longer to load a 16-bit table.
    """
    intercept, slope, steps = _FIRST_GUESSES[degree]
    fall = product(out, mantissa, scalar(round(slope * 2**29), torch.int32), 31)
    guess = plain(out, "SUB", round(intercept * 2**29), fall)
    for _ in range(steps):
        near_one = product(out, mantissa, guess, 31)
        if degree == 2:
            near_one = product(out, near_one, guess, 29)
        guess = product(out, guess, plain(out, "SUB", (degree + 1) << 29, near_one), 28 + degree)
    return product(out, guess, scalar(INT16_MAX, torch.int32), 30)


def _row_maxima(out: Builder, x: Tensor) -> Tensor:
    """The NPU pools each channel apart, so the rows have to be its channels."""
    *outer, rows, length = x.shape
    if not out.profile.npu or rows < _FEWEST_CHANNELS:
        return extreme(out, x, x.rank - 1)
    columns = out.transpose(x, (*range(len(outer)), x.rank - 1, x.rank - 2))
    height, width = squarest(length)
    partial = extreme(out, out.reshape(columns, (1, -1, width, rows)), 2)
    return _as_column(out, extreme(out, out.reshape(partial, (1, -1, height, rows)), 2), x)


def _exponentials(out: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each score less its row's largest, and the exponential of that, both in int16."""
    step = x.scale / TABLE_STEP if x.dtype == torch.int8 else _NEGLIGIBLE_SCORE / INT16_MAX
    largest = _row_maxima(out, x)
    below = add(out, x, largest, Encoding(torch.int16, step), "SUB")
    return largest, table(out, below, lambda d: d.clamp(max=0).exp(), int16(1.0))


def _row_totals(out: Builder, x: Tensor) -> Tensor:
    """As one vector: the NPU would pad a column to 16 channels."""
    return out.reshape(total(out, x, x.rank - 1), (1, 1, -1))


def _as_column(out: Builder, vector: Tensor, x: Tensor) -> Tensor:
    return out.reshape(vector, (*x.shape[:-1], 1))


@rules.add(aten.softmax.int)
def softmax(op: Op, out: Builder) -> None:
    require(op.dim == op.input.rank - 1, "the target takes softmax over the last dimension")
    x, to = _rows(op, out, op.input.shape[-1])
    x = out.reshape(x, (-1, *x.shape[-2:]))  # as a matmul gives it, or Vela would copy it
    _, powers = _exponentials(out, x)
    sums = _row_totals(out, powers)
    shift = plain(out, "SUB", leading_zeros(out, sums), 1)
    inverse = _half_inverse_root(out, _mantissa(out, sums, shift), 1)
    # 1 / sum is (0.5 / m) * 2**(shift - 30). No sum is below 2**14, so the shift is at most 16.
    inverse = plain(out, "LOGICAL_LEFT_SHIFT", inverse, shift)
    inverse = out.relabel(inverse, int32(2.0**-30 / INT16_MAX / sums.scale))
    inverse = rescale(out, inverse, int16(min(_HEADROOM * _largest(to), 1.0)))
    out.write(op, multiply(out, powers, _as_column(out, inverse, x), to))


@rules.add(aten.log_softmax.int)
def log_softmax(op: Op, out: Builder) -> None:
    require(op.dim == op.input.rank - 1, "the target takes softmax over the last dimension")
    x, to = _rows(op, out, op.input.shape[-1])
    largest, powers = _exponentials(out, x)
    sums = _row_totals(out, powers)
    shift = plain(out, "SUB", leading_zeros(out, sums), 1)
    # In units of 1 / INT16_MAX, log2(sum) is log2(m) + 31 - shift + log2(the sum's scale).
    fraction = _log2(out, _mantissa(out, sums, shift))
    whole = product(out, shift, scalar(INT16_MAX, torch.int32))
    whole = plain(out, "SUB", round(INT16_MAX * (31 + math.log2(sums.scale))), whole)
    logarithm = out.relabel(plain(out, "ADD", whole, fraction), int32(math.log(2) / INT16_MAX))
    grid = int32(max(x.scale, 2.0**-12) / 2**10)
    below = add(out, x, largest, grid, "SUB")
    logarithm = _as_column(out, rescale(out, logarithm, grid), x)
    out.write(op, add(out, below, logarithm, to, "SUB"))


def _standardized(out: Builder, x: Tensor, eps: float, to: Encoding) -> Tensor:
    """(x - mean) / sqrt(variance + eps), along the last axis."""
    require(eps >= 0, "its eps is negative")
    length, is_narrow = x.shape[-1], x.dtype == torch.int8
    fine = Encoding(torch.int16, x.scale / TABLE_STEP if is_narrow else x.scale)
    mean = rescale(out, total(out, x, x.rank - 1), fine, 1 / length)
    centered = add(out, requantize(out, x, fine), mean, None, "SUB")
    # The shift keeps a row's sum of squares, and eps in the same units, to 2**30 each.
    bits = max(math.log2(length) - 2 * is_narrow, math.log2(eps * length / fine.scale**2 + 1) - 29)
    sums = _row_totals(out, product(out, centered, centered, max(math.ceil(bits), 2)))
    unit = sums.scale / length
    sums = plain(out, "ADD", sums, max(round(eps / unit), 1))
    # The root needs an even shift: half of it is (leading zeros - 1) // 2, by a rounding shift.
    half = plain(out, "SUB", leading_zeros(out, sums), 2)
    half = plain(out, "ARITHMETIC_RIGHT_SHIFT", half, 1, True)
    shift = plain(out, "ADD", half, half)
    inverse = _half_inverse_root(out, _mantissa(out, sums, shift), 2)
    inverse = plain(out, "LOGICAL_LEFT_SHIFT", inverse, half)
    inverse = out.relabel(inverse, int32(2 / INT16_MAX / math.sqrt(2**31 * unit)))
    # No result exceeds sqrt(length), so this shift leaves it below 2**27.
    spare = math.log2(math.sqrt(length) / (centered.scale * inverse.scale)) - 27
    result = product(out, centered, _as_column(out, inverse, x), max(math.ceil(spare), 0))
    return rescale(out, result, to)


def _normalize(op: Op, out: Builder, length: int, affine_shape: list[int]) -> None:
    op.ignore("cudnn_enable", "cudnn_enabled")
    x, to = _rows(op, out, length)
    weight, bias = (value and out.read(value) for value in (op.weight, op.bias))
    if weight is None and bias is None:
        out.write(op, _standardized(out, x, op.eps, to))
        return
    y = out.reshape(
        _standardized(out, x, op.eps, int16(_reach(length, weight, bias, to))), op.input.shape
    )
    if len(affine_shape) == 1 and weight is not None and _are_constants(weight, bias):
        out.write(op, _affine_layer(out, y, weight, bias, to))
        return
    if weight is not None:
        grid = to if bias is None else int16(_largest(to) + _magnitudes(bias).max().item())
        y = multiply(out, y, out.reshape(_in_int16(out, weight), affine_shape), grid)
    if bias is not None:
        y = add(out, y, out.reshape(_in_int16(out, bias), affine_shape), to)
    out.write(op, y)


def _are_constants(*tensors: Tensor | None) -> bool:
    return all(x is None or x.data is not None for x in tensors)


def _affine_layer(
    out: Builder, x: Tensor, gain: Tensor, bias: Tensor | None, to: Encoding
) -> Tensor:
    """As a 1x1 depthwise convolution, which reads its constants once, and not once for each row."""
    gains, shifts = (torch.zeros(1) if t is None else _real(t).double() for t in (gain, bias))
    # A channel's one weight is exact in its own scale, which must not be too fine to rescale.
    scales = (gains.abs() / 127).clamp(min=2.0**-28 * to.scale / x.scale)
    weight = (gains / scales).round().to(torch.int8).reshape(-1, 1, 1, 1)
    kernel = Kernel(weight, (shifts / (scales * x.scale)).round().long(), scales, depthwise=True)
    height, width = squarest(x.size // len(gains))
    image = out.reshape(x, (1, height, width, -1))
    return convolve(out, image, kernel, [Axis(height), Axis(width)], to)


def _real(x: Tensor) -> torch.Tensor:
    assert x.encoding is not None and x.data is not None
    return x.encoding.dequantize(x.data)


def _magnitudes(x: Tensor) -> torch.Tensor:
    assert x.encoding is not None
    return torch.tensor(_largest(x.encoding)) if x.data is None else _real(x).abs()


def _reach(length: int, weight: Tensor | None, bias: Tensor | None, to: Encoding) -> float:
    """The largest standardized value that can occur and not saturate the output anyway."""
    if weight is not None and weight.data is None:
        return math.sqrt(length)
    needed = _largest(to) + (0 if bias is None else _magnitudes(bias).max().item())
    gain = 1.0 if weight is None else _magnitudes(weight).min().item()
    return min(math.sqrt(length), needed / gain if gain else math.inf)


def _in_int16(out: Builder, x: Tensor) -> Tensor:
    """The NPU's operands must have one type."""
    grid = Encoding(torch.int16, x.scale / TABLE_STEP if x.dtype == torch.int8 else x.scale)
    if x.data is None or x.encoding is None:
        return requantize(out, x, grid)
    return constant(grid.quantize(_real(x)), grid)


@rules.add(aten.layer_norm.default)
def layer_norm(op: Op, out: Builder) -> None:
    _normalize(op, out, math.prod(op.normalized_shape), list(op.normalized_shape))


@rules.add(aten.group_norm.default)
def group_norm(op: Op, out: Builder) -> None:
    _, channels, *rest = op.input.shape
    length = channels // op.num_groups * math.prod(rest)
    _normalize(op, out, length, [channels] + [1] * len(rest))
