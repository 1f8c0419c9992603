"""torchvision's ops for detectors, in graphs whose size does not depend on the number of boxes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.lengths import bounds_of
from lowerdeck.ir.loops import while_loop
from lowerdeck.ir.nodes import ForeignOp, shape_of
from lowerdeck.ir.opsets import NMS
from lowerdeck.ir.shapes import is_static
from lowerdeck.ir.tracer import current_tracer, static_shape
from lowerdeck.rewrites.table import REWRITES

# Samples that adapt to a box are over half a pixel apart, so no more than these touch one pixel.
_SAMPLES_AT_A_PIXEL = 6


@REWRITES.add(NMS, for_host=True)
def suppression_as_loop(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Each round keeps the best box that is left, and strikes out those that overlap it."""
    require(isinstance(threshold, int | float), "its threshold is not a constant")
    bounds = (bounds_of(n)[1] for n in (shape_of(current_tracer().like)[0], boxes.shape[0]))
    most = min((bound for bound in bounds if bound is not None), default=None)
    require(most is not None, "its number of boxes has no upper bound")
    assert most is not None
    # torchvision compares with a double.
    limit = torch.tensor(threshold, dtype=boxes.dtype)
    limit = limit.nextafter(limit - 1) if limit.item() > threshold else limit

    def is_unfinished(left: Tensor, kept: Tensor, count: Tensor, *_: Tensor) -> Tensor:
        return ((left.amax(0, True) != -math.inf) & (count < most)).reshape([])

    def keep_best(left: Tensor, kept: Tensor, count: Tensor, *fixed: Tensor) -> list[Tensor]:
        *sides, areas, limit = fixed
        best = left.argmax(0, True)
        x1, y1, x2, y2 = (
            (torch.maximum if at < 2 else torch.minimum)(side, side.index_select(0, best))
            for at, side in enumerate(sides)
        )
        shared = (x2 - x1).clamp(min=0) * (y2 - y1).clamp(min=0)
        overlap = shared / (areas.index_select(0, best) + areas - shared)
        left = left.masked_fill(overlap > limit, -math.inf).scatter(0, best, -math.inf)
        return [left, kept.scatter(0, count, best), count + 1]

    # A box that is struck out from the start leaves no kernel an empty tensor to reduce.
    left = F.pad(scores.clamp(min=torch.finfo(scores.dtype).min), (0, 1), value=-math.inf)
    x1, y1, x2, y2 = F.pad(boxes, (0, 0, 0, 1)).unbind(1)
    state = [left, torch.full([most + 1], -1), torch.zeros(1, dtype=torch.int64)]
    fixed = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1), limit]
    kept = while_loop(is_unfinished, keep_best, state, fixed)[1]
    return kept.masked_select(kept >= 0)


def _sampled(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples at positions in pixels, with zeros around each image."""
    height, width = images.shape[2:]
    grid = torch.broadcast_tensors((2 * x + 1) / width - 1, (2 * y + 1) / height - 1)
    return F.grid_sample(images, torch.stack(grid, -1), align_corners=False)


@REWRITES.add(ForeignOp("torchvision.deform_conv2d.default"), for_host=True)
def deformable_as_sampling(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """What each tap reads becomes a channel of a pointwise convolution."""
    *window, groups, offset_groups, has_mask = options
    require(is_static([*x.shape[1:], *offset.shape[1:]]), "its image's size is dynamic")
    batch, channels, kernel, size = x.shape[0], x.shape[1], weight.shape[2:], offset.shape[2:]
    images, taps, pixels = batch * offset_groups, math.prod(kernel), math.prod(size)
    positions = []
    for axis, moves in enumerate(offset.reshape(images, taps, 2, pixels).unbind(2)):
        stride, padding, dilation = window[axis::2]
        tap, pixel = (torch.unravel_index(torch.arange(math.prod(n)), n) for n in (kernel, size))
        positions.append(moves + (tap[axis][:, None] * dilation + pixel[axis] * stride - padding))
    read = _sampled(x.reshape(images, channels // offset_groups, *x.shape[2:]), *positions)
    if has_mask:
        read = read * mask.reshape(images, 1, taps, pixels)
    columns = read.reshape(batch, channels * taps, *size)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


def _bins(rois: Tensor, scale: float, counts: tuple[int, int], aligned: bool) -> list[Any]:
    """For y and then x: where each bin of each box starts, and how long a box's bins are."""
    found = []
    for column, count in zip((2, 1), counts, strict=True):
        start, end = (rois[:, at : at + 1] * scale - 0.5 * aligned for at in (column, column + 2))
        length = (end - start if aligned else (end - start).clamp(min=1)) / count
        found.append((start + torch.arange(count) * length, length))
    return found


def _within(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A sample up to a pixel outside the image is moved to its edge. Further ones count as zero."""
    return positions.clamp(0, size - 1), (positions >= -1) & (positions <= size)


def _pooled_samples(x: Tensor, rois: Tensor, bins: list[Any], ratio: int) -> Tensor:
    """The images are stacked into one, so that no box needs a copy of its own."""
    batch, channels, height, width = static_shape(x)
    boxes, counts = rois.shape[0], [starts.shape[1] for starts, _ in bins]
    positions = []
    for (starts, length), size, first in zip(
        bins, (height, width), (rois[:, :1, None] * height, torch.zeros([])), strict=True
    ):
        steps = (torch.arange(ratio) + 0.5) / ratio
        at, counted = _within(starts[..., None] + steps * length[..., None], size)
        positions.append(torch.where(counted, at + first, -2))
    down = positions[0].reshape(boxes, counts[0], 1, ratio, 1)
    across = positions[1].reshape(boxes, 1, counts[1], 1, ratio)
    down, across = (
        each.expand(boxes, *counts, ratio, ratio).reshape(1, boxes * math.prod(counts), ratio**2)
        for each in (down, across)
    )
    tall = x.transpose(0, 1).reshape(1, channels, batch * height, width)
    return _sampled(tall, down, across).mean(3).reshape(channels, boxes, *counts).transpose(0, 1)


def _shares(bins: tuple[Tensor, Tensor], size: int) -> Tensor:
    """What each pixel along an axis adds to each bin, which has a sample for each pixel."""
    starts, length = bins
    count, pixels = length.ceil()[..., None, None], torch.arange(size)[:, None]
    spacing, starts = length[..., None, None] / count.clamp(min=1), starts[..., None, None]
    first = ((pixels - 1 - starts) / spacing.clamp(min=0.5) - 0.5).floor().clamp(min=0)
    samples = torch.where(count > 1, first, 0) + torch.arange(_SAMPLES_AT_A_PIXEL)
    at, counted = _within(starts + (samples + 0.5) * spacing, size)
    shares = (1 - (at - pixels).abs()).clamp(min=0) / count.clamp(min=1)
    return torch.where(counted & (samples < count), shares, 0).sum(-1)


def _pooled_by_products(x: Tensor, rois: Tensor, bins: list[Any]) -> Tensor:
    """Each box has its own number of samples, but their mean is a weighted sum on each axis."""
    batch, channels, height, width = static_shape(x)
    down, across = map(_shares, bins, (height, width))
    boxes, rows, columns = rois.shape[0], down.shape[1], across.shape[1]
    if batch > 1:
        down = down[:, :, None] * (rois[:, :1] == torch.arange(batch))[:, None, :, None]
    tall = x.permute(0, 2, 1, 3).reshape(batch * height, channels * width)
    lines = down.reshape(boxes * rows, batch * height) @ tall
    pooled = lines.reshape(boxes, rows * channels, width) @ across.transpose(1, 2)
    return pooled.reshape(boxes, rows, channels, columns).transpose(1, 2)


@REWRITES.add(ForeignOp("torchvision.roi_align.default"), for_host=True)
def roi_align_as_sampling(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Tensor:
    bins = _bins(rois, scale, (rows, columns), aligned)
    return (
        _pooled_samples(x, rois, bins, ratio) if ratio > 0 else _pooled_by_products(x, rois, bins)
    )


@REWRITES.add(ForeignOp("torchvision.ps_roi_align.default"), for_host=True)
def position_sensitive_as_roi_align(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int
) -> list[Tensor]:
    """Each bin has channels of its own. The second output serves only the backward pass."""
    every = roi_align_as_sampling(x, rois, scale, rows, columns, ratio, True)
    boxes, count = rois.shape[0], rows * columns
    pairs = every.reshape(boxes, x.shape[1] // count, count * count)
    return [pairs[..., :: count + 1].reshape(boxes, x.shape[1] // count, rows, columns)]
