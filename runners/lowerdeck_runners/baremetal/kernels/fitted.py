"""Fits the int8 convolution of project/kernels/windows.h to one layer.

Every shape and weight is known here. So the weights are packed in the order in which they are read,
the input's zero point goes into the bias, and windows are copied only where they are not one run.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
import torch.nn.functional as F

from lowerdeck.errors import require
from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.tensors import Tensor

Ints = Sequence[int]
FUNCTIONS = "ld_packed_convolution ld_packed_depthwise"
_MOST_GATHERED = 16


@dataclass(frozen=True)
class Axis:
    """An `ld_int8_extent`. Its padding is that at the start: the output's size gives the rest."""

    output: int = 1
    input: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def is_padded(self) -> bool:
        last = (self.output - 1) * self.stride + (self.taps - 1) * self.dilation
        return self.padding > 0 or last >= self.input

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride == 1 and not self.is_padded


@dataclass(frozen=True)
class Numbers:
    """How a layer's sums become its results. The tensors have one entry for each output."""

    input_zero_point: int
    bias: torch.Tensor
    multipliers: torch.Tensor
    shifts: torch.Tensor
    zero_point: int
    low: int = -128
    high: int = 127


def axes_of(out: Tensor, x: Tensor, *window: Ints) -> list[Axis]:
    """`window` is the taps, the stride, the padding and the dilation, for the rows and columns."""
    return [Axis(*each) for each in zip(out.shape[1:3], x.shape[1:3], *window, strict=True)]


def convolve(
    code: Code,
    out: Tensor,
    x: Tensor,
    weight: torch.Tensor,
    options: Sequence[Ints],
    numbers: Numbers,
    spare: Tensor | None = None,
) -> None:
    """All are channels-last. `options` are the stride, the padding and the dilation.

    `spare` is memory that the program has set aside for this call.
    """
    require(out.dtype == x.dtype == weight.dtype == torch.int8, "this runner has it for int8 only")
    require(bool((numbers.shifts.abs() <= 31).all()), "a shift is past 31 bits")
    if not out.numel:
        return
    require(x.numel, "it has no inputs")
    x, groups, depth = code.dense(x), x.shape[3] // weight.shape[3], weight[0].numel()
    batch, (rows, columns) = x.shape[0], axes_of(out, x, weight.shape[1:3], *options)
    if columns == Axis(stride=columns.stride, dilation=columns.dilation):
        rows, columns = Axis(), rows
    if rows.is_pointwise and columns.is_pointwise:
        count = math.prod(out.shape[:3])
        batch, rows, columns = 1, Axis(), Axis(count, count)
    scales_down = bool(((numbers.shifts <= 0) & (numbers.multipliers >= 0)).all())
    is_rectified = scales_down and numbers.low >= numbers.zero_point
    sizes = (batch, astuple(rows), astuple(columns), x.shape[3], out.shape[3], groups)
    result = (numbers.zero_point, numbers.low, numbers.high)
    layer = code.declare(
        "ld_int8_layer", [(*sizes, numbers.input_zero_point, result, is_rectified)]
    )
    with code.result(out, torch.int8, dense=True) as dense:
        if groups > 1 and weight.shape[3] == 1:
            packed = None if code.is_measuring else _packed_depthwise(weight, numbers)
            code.call("ld_packed_depthwise", layer, dense, x, packed)
            return
        is_run = columns.taps == 1 or (columns.dilation == 1 and groups == 1)
        if rows.taps == 1 and is_run and not (rows.is_padded or columns.is_padded):
            buffer, gathered = None, 0
        else:
            buffer = (
                spare if spare and spare.nbytes >= depth else code.scratch([4 * depth], x.dtype)
            )
            gathered = min(buffer.nbytes // depth, _MOST_GATHERED)
        packed = None if code.is_measuring else _packed(weight.reshape(groups, -1, depth), numbers)
        code.call("ld_packed_convolution", layer, dense, x, packed, buffer, gathered)


def _packed(weight: torch.Tensor, numbers: Numbers) -> Tensor:
    """`weight` is [groups, outputs, depth]."""
    groups, outputs, depth = weight.shape
    bias = numbers.bias.long() - numbers.input_zero_point * weight.sum(2).flatten()
    first, *last = (
        F.pad(each.int().reshape(groups, outputs), (0, -outputs % 4)).reshape(-1, 4)
        for each in (bias, numbers.multipliers, numbers.shifts)
    )
    blocks = F.pad(weight, (0, -depth % 16, 0, -outputs % 4)).reshape(len(first), 4, -1, 16)
    return _joined(first, blocks.transpose(1, 2), *last)


def _packed_depthwise(weight: torch.Tensor, numbers: Numbers) -> Tensor:
    extra = -len(weight) % 8
    first, *last = (
        F.pad(each.int(), (0, extra)).reshape(-1, 4, 2).transpose(1, 2)
        for each in (numbers.bias, numbers.multipliers, numbers.shifts)
    )
    blocks = F.pad(weight.flatten(1), (0, 0, 0, extra)).reshape(len(first), 8, -1)
    return _joined(first, blocks.transpose(1, 2), *last)


def _joined(*parts: torch.Tensor) -> Tensor:
    """The bytes of each part's first block, then those of each one's second, and so on."""
    rows = [part.contiguous().flatten().view(torch.int8).reshape(len(part), -1) for part in parts]
    return Tensor.constant(torch.cat(rows, 1))
