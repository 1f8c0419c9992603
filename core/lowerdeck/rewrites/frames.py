"""Cuts a signal into overlapping frames with slices alone, which every target and host has."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static
from lowerdeck.rewrites.convolution import Conv
from lowerdeck.rewrites.table import REWRITES

_MOST_OVERLAP = 8


@REWRITES.add(aten.unfold.default)
def frames_as_slices(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """In rows of one step each, a frame is a few rows that follow each other."""
    require(x.ndim and all(isinstance(n, int) for n in (x.shape[dim], size, step)), "it is dynamic")
    dim, parts = dim % x.ndim, math.ceil(size / step)
    require(0 < parts <= _MOST_OVERLAP, "its frames overlap too much")
    count = (x.shape[dim] - size) // step + 1
    rows = F.pad(x.movedim(dim, -1), (0, (count + parts - 1) * step - x.shape[dim]))
    rows = rows.unflatten(-1, (count + parts - 1, step))
    frames = torch.cat([rows[..., at : at + count, :] for at in range(parts)], -1)
    return frames[..., :size].movedim(-2, dim)


@REWRITES.add(aten.convolution.default, for_host=True)
def filter_bank_as_frames(x: Tensor, *options: Any) -> Tensor:
    """For a host with a float matrix product and no float convolution, such as HiFi."""
    conv = Conv(*options)
    is_plain = x.ndim == 3 and not conv.transposed and conv.dilation[0] == conv.groups == 1
    require(is_plain and conv.weight.shape[1] == 1, "not a filter bank on one signal")
    signal = F.pad(x[:, 0], [conv.padding[0]] * 2)
    frames = frames_as_slices(signal, 1, conv.weight.shape[2], conv.stride[0])
    return F.linear(frames, conv.weight[:, 0], conv.bias).transpose(1, 2)


@REWRITES.add(aten.col2im.default)
def fold_as_transposed_convolution(
    x: Tensor, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    """Each channel is an image of the batch, and each place in the window has a filter of one 1."""
    require(x.is_floating_point() and is_static([*size, x.shape[-2]]), "its sizes are dynamic")
    kernel, dilation, padding, stride = ([*v, *v][:2] for v in (kernel, dilation, padding, stride))
    windows = zip(size, kernel, dilation, padding, stride, strict=True)
    counts, rest = zip(
        *(divmod(n + 2 * p - d * (k - 1) - 1, s) for n, k, d, p, s in windows), strict=True
    )
    taps = math.prod(kernel)
    images = x.reshape(math.prod(x.shape[:-1]) // taps, taps, *(count + 1 for count in counts))
    ones = torch.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel)
    folded = F.conv_transpose2d(images, ones, None, stride, padding, rest, 1, dilation)
    return folded.reshape(*x.shape[:-2], x.shape[-2] // taps, *size)
