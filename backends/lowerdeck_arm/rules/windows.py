"""Sliding windows over NHWC images, fitted to TOSA's exact sizes and to the NPU's limits."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from lowerdeck.errors import require
from lowerdeck.formats.encodings import Encoding
from lowerdeck_arm.builder import MAX_AXIS, Builder, like, resized
from lowerdeck_arm.rules import arithmetic
from lowerdeck_arm.tosa import INT48, PROPAGATE_NAN, TYPES, Tensor, constant, scalar

_U55_MAX_STRIDE = 3
_MAX_KERNEL_HEIGHT, _MAX_KERNEL_AREA = 64, 4096
_MAX_POOL_HEIGHT, _MAX_POOL_AREA = 256, 65536
_MAX_WEIGHT_SUM = 127 * 65536
_ACCUMULATORS = {torch.int8: torch.int32, torch.int16: INT48, torch.float32: torch.float32}
# The NPU multiplies this many input channels at a time, however few the image has.
_CHANNELS_AT_ONCE = 8


@dataclass(frozen=True)
class Axis:
    """`count` windows along one axis, the first of which starts `padding` before the image."""

    count: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Kernel:
    weight: torch.Tensor  # [outputs, height, width, inputs]; a depthwise one has one input
    bias: torch.Tensor | None
    scale: float | torch.Tensor
    depthwise: bool


def kernel_fits(height: int, width: int) -> bool:
    return height <= _MAX_KERNEL_HEIGHT and height * width <= _MAX_KERNEL_AREA


def accumulator(x: Tensor, shape: Sequence[int], factor: float = 1.0) -> Tensor:
    dtype = _ACCUMULATORS[x.dtype]
    return Tensor(tuple(shape), dtype, x.encoding and Encoding(dtype, x.scale * factor))


def convolve(
    out: Builder, x: Tensor, kernel: Kernel, axes: Sequence[Axis], to: Encoding | None
) -> Tensor:
    axes = [replace(axis, stride=1) if axis.count == 1 else axis for axis in axes]
    choices = _foldings(out, x, kernel, axes)
    return out.cheapest(
        x, [functools.partial(_convolved, each, kernel, axes, to) for each in choices]
    )


def _convolved(
    folded: Sequence[int],
    kernel: Kernel,
    axes: Sequence[Axis],
    to: Encoding | None,
    out: Builder,
    x: Tensor,
) -> Tensor:
    axes = list(axes)
    for dim in folded:
        x, kernel, axes[dim - 1] = _fold_stride(out, x, kernel, axes[dim - 1], dim)
    if out.profile.npu:
        _require_npu_kernel(kernel, axes)
    steps = [_reachable(out, axis) for axis in axes]
    x, padding = _fit(out, x, steps)
    weight, outputs = kernel.weight, len(kernel.weight)
    if kernel.depthwise:
        weight = weight.permute(1, 2, 0, 3).reshape(*weight.shape[1:3], x.shape[3], -1)
    sums = accumulator(x, (x.shape[0], steps[0].count, steps[1].count, outputs))
    bias = torch.zeros(outputs) if kernel.bias is None else kernel.bias
    operands = [x, constant(weight), constant(bias.to(sums.dtype))]
    operands += [scalar(x.zero_point, x.dtype), scalar(0, weight.dtype)]
    options = ([step.stride for step in steps], [step.dilation for step in steps])
    kind = "DEPTHWISE_CONV2D" if kernel.depthwise else "CONV2D"
    y = out.add(kind, operands, sums, padding, *options, False, TYPES[sums.dtype])
    y = arithmetic.rescale(out, y, to, kernel.scale) if to else y
    return _thinned(out, y, axes, steps)


def window_sums(
    out: Builder, x: Tensor, axes: Sequence[Axis], factor: float, to: Encoding | None
) -> Tensor:
    one = torch.tensor(1, dtype=torch.int8) if to else torch.tensor(factor)
    weight = one.expand(x.shape[3], axes[0].kernel, axes[1].kernel, 1)
    return convolve(out, x, Kernel(weight, None, factor, depthwise=True), axes, to)


def image_sums(out: Builder, x: Tensor, factor: float, to: Encoding) -> Tensor:
    """Each channel's sum. One window with one output would leave most of the NPU idle."""
    _, height, width, _ = x.shape
    if out.profile.npu and x.dtype == torch.int8 and min(height, width) > 2:
        # These hold the sums of columns exactly.
        exact = Encoding(torch.int16, x.scale / (arithmetic.INT16_MAX // (255 * height)))
        x, height = window_sums(out, x, [Axis(1, height), Axis(width)], 1, exact), 1
    return window_sums(out, x, [Axis(1, height), Axis(1, width)], factor, to)


def max_pool(out: Builder, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    sizes = [axis.kernel for axis in axes]
    fits = sizes[0] <= _MAX_POOL_HEIGHT and sizes[0] * sizes[1] <= _MAX_POOL_AREA
    require(fits or not out.profile.npu, "its window is too large for the NPU")
    steps = [_reachable(out, axis) for axis in axes]
    x, padding = _fit(out, x, steps)
    result = like(x, (x.shape[0], steps[0].count, steps[1].count, x.shape[3]))
    strides = [step.stride for step in steps]
    y = out.add("MAX_POOL2D", [x], result, sizes, strides, padding, PROPAGATE_NAN)
    return _thinned(out, y, axes, steps)


def _require_npu_kernel(kernel: Kernel, axes: Sequence[Axis]) -> None:
    require(kernel_fits(axes[0].kernel, axes[1].kernel), "its kernel is too large for the NPU")
    if kernel.weight[0].numel() * 127 > _MAX_WEIGHT_SUM:
        largest = kernel.weight.abs().sum((1, 2, 3)).max()
        require(largest <= _MAX_WEIGHT_SUM, "its sums could overflow the NPU's accumulators")


def _fit(out: Builder, x: Tensor, axes: Sequence[Axis]) -> tuple[Tensor, list[int]]:
    """TOSA wants the last window to end exactly where the padded image does."""
    padding, shape = [], x.shape
    for dim, axis in enumerate(axes, 1):
        reach = axis.span - axis.padding
        require(reach > 0, "its windows lie wholly in the padding")
        padding += [axis.padding, max(reach - x.shape[dim], 0)]
        shape = resized(shape, dim, min(reach, x.shape[dim]))
    if shape != x.shape:
        # Vela reads through one slice without a copy, but not through two.
        x = out.add("SLICE", [x, (0,) * x.rank, shape], like(x, shape))
    return x, padding


def _reachable(out: Builder, axis: Axis) -> Axis:
    """Windows at a stride that the target has, among which are all those of `axis`."""
    if axis.count == 1:
        return replace(axis, stride=1)
    if not out.profile.u55 or axis.stride <= _U55_MAX_STRIDE:
        return axis
    stride = max(n for n in range(1, _U55_MAX_STRIDE + 1) if axis.stride % n == 0)
    return replace(axis, stride=stride, count=(axis.count - 1) * axis.stride // stride + 1)


def _thinned(out: Builder, y: Tensor, axes: Sequence[Axis], steps: Sequence[Axis]) -> Tensor:
    for dim, (axis, step) in enumerate(zip(axes, steps, strict=True), 1):
        y = out.slice(y, dim, 0, axis.count, axis.stride // step.stride)
    return y


def _foldings(
    out: Builder, x: Tensor, kernel: Kernel, axes: Sequence[Axis]
) -> list[tuple[int, ...]]:
    """Each choice of dimensions whose stride is folded into the channels, the fewest first."""
    if not out.profile.npu or kernel.depthwise:
        return [()]
    strided = {d: axis for d, axis in enumerate(axes, 1) if axis.stride > 1 and axis.dilation == 1}
    needed = {d for d, axis in strided.items() if out.profile.u55 and axis.stride > _U55_MAX_STRIDE}
    # Folding fills multipliers that would be idle.
    free = {d for d, axis in strided.items() if axis.kernel > 1 and x.shape[3] < _CHANNELS_AT_ONCE}
    # Height first takes the simpler transpose, if the channels leave room for both.
    both = (1, 2) if x.shape[3] * axes[0].stride * axes[1].stride <= _CHANNELS_AT_ONCE else (2, 1)
    # Along a width that the stride divides it is only a reshape, which needs no trial.
    if x.shape[2] % axes[1].stride == 0 and x.shape[3] * axes[1].stride <= _CHANNELS_AT_ONCE:
        needed |= free & {2}
    return [dims for dims in ((), (2,), (1,), both) if needed <= set(dims) <= needed | free]


def _fold_stride(
    out: Builder, x: Tensor, kernel: Kernel, axis: Axis, dim: int
) -> tuple[Tensor, Kernel, Axis]:
    """Stack each `stride` neighbouring pixels on the channels, which leaves a stride of one."""
    stride, rest = axis.stride, x.shape[dim + 1 :]
    # If the image has to be padded anyway, doing it in front keeps the kernel from growing a tap.
    front = axis.padding % stride if x.shape[dim] % stride else 0
    lead = (front - axis.padding) % stride
    taps = -(-(lead + axis.kernel) // stride)
    amounts = [0, 0] * (3 - dim) + [lead, taps * stride - lead - axis.kernel]
    weight = F.pad(kernel.weight, amounts).unflatten(dim, (taps, stride))
    weight = weight.movedim(dim + 1, 3).flatten(3)
    size = -(-(front + x.shape[dim]) // stride)
    shape = (*resized(x.shape[:3], dim, size), -1)
    # Copying pixels of a few channels is slow, so they are padded as whole rows where they can be.
    row = math.prod(rest)
    if size * stride != x.shape[dim] and size * stride * row <= MAX_AXIS:
        x = out.window(out.reshape(x, (*x.shape[:dim], -1)), dim, -front * row, size * stride * row)
    else:
        x = out.window(x, dim, -front, size * stride)
    if dim == 1:
        x = out.transpose(out.reshape(x, (-1, stride, *rest)), (0, 2, 1, 3))
    folded = Axis(axis.count, taps, 1, (axis.padding - front + lead) // stride)
    return out.reshape(x, shape), replace(kernel, weight=weight), folded
