"""Rewrites that suit TOSA and the NPU. They are tried before the shared ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import emit, is_constant
from lowerdeck.rewrites import exact
from lowerdeck.rewrites.convolution import Conv, conv_rewrite, pad_axis
from lowerdeck_arm.ops import KTH_SMALLEST, LABEL_OF_LARGEST

_own = shared.Rewrites()


@_own.add(aten.convolution.default)
@conv_rewrite
def transposed_as_subpixel(x: Tensor, conv: Conv) -> Tensor:
    """One plain convolution gives each position within a stride as channels of its own.

    Unlike spreading the input out, this multiplies no inserted zeros.
    """
    plain = conv.groups == 1 and list(conv.dilation) == [1, 1] and is_constant(conv.weight)
    require(conv.transposed and plain, "not a dense 2-D transposed convolution")
    weight, sizes, padding = conv.weight.transpose(0, 1), [], []
    for axis, stride in enumerate(conv.stride):
        kernel = weight.shape[2 + 2 * axis]
        taps = math.ceil(kernel / stride)
        full = (x.shape[2 + axis] - 1) * stride + kernel
        sizes.append(full - 2 * conv.padding[axis] + conv.output_padding[axis])
        padding.append(taps - 1)
        weight = pad_axis(weight, 2 + 2 * axis, 0, taps * stride - kernel)
        weight = weight.unflatten(2 + 2 * axis, (taps, stride))
        missing = conv.padding[axis] + sizes[axis] - (x.shape[2 + axis] + taps - 1) * stride
        x = pad_axis(x, 2 + axis, 0, max(math.ceil(missing / stride), 0))
    weight = weight.flip(2, 4).permute(3, 5, 0, 1, 2, 4).flatten(0, 2)
    bias = None if conv.bias is None else conv.bias.repeat(math.prod(conv.stride))
    y = F.conv2d(x, weight, bias, padding=padding).permute(0, 2, 3, 1)
    (batch, height, width, _), (down, across) = y.shape, conv.stride
    y = y.reshape(batch * height, width, down, -1).transpose(1, 2)
    y = y.reshape(batch, height * down, width * across, -1)
    y = y.narrow(1, conv.padding[0], sizes[0]).narrow(2, conv.padding[1], sizes[1])
    return y.permute(0, 3, 1, 2)


_own.add(aten.cumsum.default)(exact.cumsum_as_linear)


@_own.add(aten.kthvalue.default)
def kth_value_by_counting(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    require(x.is_floating_point() and x.ndim and x.numel(), "it does not pick among floats")
    rows = x.movedim(dim, -1)
    value = emit(KTH_SMALLEST, rows, k)
    position = ((rows >= value) & (rows <= value)).float().argmax(-1, keepdim=True)
    picked = [part.movedim(-1, dim) for part in (value, position)]
    return picked if keepdim else [part.squeeze(dim) for part in picked]


@_own.add(aten.median.dim, aten.median.default)
def median_by_counting(op: Any, x: Tensor, dim: int = 0, keepdim: bool = False) -> Any:
    """A quantized value is never NaN, so there is none to look for."""
    rows = x.reshape(-1) if op is aten.median.default else x
    require(rows.ndim, "it has no dimensions")
    picked = kth_value_by_counting(rows, (rows.shape[dim] + 1) // 2, dim, keepdim)
    return picked[0] if op is aten.median.default else picked


@_own.add(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_with_indices_by_labels(x: Tensor, counts: list[int]) -> list[Tensor]:
    """Each window becomes a row, whose values are labelled with their places in the image."""
    sizes = x.shape[-len(counts) :]
    even = all(count and size % count == 0 for size, count in zip(sizes, counts, strict=True))
    require(x.numel() and even, "its windows overlap")

    def as_rows(image: Tensor) -> Tensor:
        taken = 1  # values in a window, along the axes so far
        for axis, count in enumerate(counts):
            image = image.reshape(-1, taken, count, math.prod(sizes[axis:]) // count).transpose(
                1, 2
            )
            taken *= sizes[axis] // count
        return image.reshape(-1, math.prod(counts), taken)

    rows, labels = as_rows(x), as_rows(torch.arange(math.prod(sizes)))
    picked = rows.amax(-1), emit(LABEL_OF_LARGEST, rows, labels)
    return [part.reshape(*x.shape[: -len(counts)], *counts) for part in picked]


REWRITES = shared.REWRITES.extended_with(_own)
