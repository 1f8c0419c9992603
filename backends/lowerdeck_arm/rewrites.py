"""Rewrites that suit TOSA and the NPU. They are tried before the shared ones."""

import math

import torch.nn.functional as F
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.tracer import is_constant
from lowerdeck.rewrites.convolution import Conv, conv_rewrite, pad_axis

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


REWRITES = shared.REWRITES.extended_with(_own)
