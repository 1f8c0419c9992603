"""What the memory plan may assume of the `cortex_m::` kernels."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.ir.nodes import arg, shape_of
from lowerdeck.kernel_calls import LOWEST
from lowerdeck.kernel_traits import KernelTraits, Scratch, Window
from lowerdeck_cortex_m import Cpu
from lowerdeck_cortex_m.builder import Builder, cortex_m, is_padded_as_stored

_DEPTHWISE = cortex_m.quantized_depthwise_conv2d_nhwc.default
_MAX_POOL, _AVERAGE_POOL = (
    getattr(cortex_m, f"quantized_{kind}_pool2d_nhwc").default for kind in ("max", "avg")
)
_ELEMENTWISE = (
    *("quantized_add", "quantized_mul", "quantized_activation", "maximum", "minimum"),
    *("quantize_per_tensor", "dequantize_per_tensor"),
)


@functools.cache
def traits_for(cpu: Cpu) -> KernelTraits:
    traits = KernelTraits(window_of=functools.partial(_window_of, Builder(cpu, False)))
    elementwise = [getattr(cortex_m, name).default for name in _ELEMENTWISE]
    return traits.adding(elementwise, [cortex_m.transpose.default])


def _window_of(builder: Builder, call: Node, along: int) -> Window | None:
    if call.target is cortex_m.pad.default:
        return _padding(call, along)
    if (axis := along - 1) not in (0, 1):
        return None
    if call.target in (cortex_m.quantized_conv2d_nhwc.default, _DEPTHWISE):
        return _convolution(builder, call, axis)
    if call.target not in (_MAX_POOL, _AVERAGE_POOL):
        return None
    taps, stride, padding = (arg(call, at) for at in (1, 2, 3))
    is_max, others = call.target is _MAX_POOL, len(call.args[4:])
    if not is_max and (padding[axis] or arg(call, 4)):
        return None  # An average leaves padding out of its count.

    def arguments(x: Sequence[int], out: Sequence[int]) -> list[Any]:
        return [..., ..., _without(padding, axis), *[...] * others]

    return Window(taps[axis], stride[axis], padding[axis], LOWEST, arguments)


def _padding(call: Node, along: int) -> Window:
    own = along + 4 - len(shape_of(call))
    rest = [[amount * (at != own) for at, amount in enumerate(arg(call, n))] for n in (1, 2)]

    def arguments(x: Sequence[int], out: Sequence[int]) -> list[Any]:
        require(is_padded_as_stored(x), "the kernel would take it for channels-last")
        return [*rest, ...]

    return Window(padding=arg(call, 1)[own], fill=arg(call, 3), arguments=arguments)


def _convolution(builder: Builder, call: Node, axis: int) -> Window:
    weight, is_depthwise = shape_of(arg(call, 1)), call.target is _DEPTHWISE
    stride, padding, dilation = (list(arg(call, at)) for at in (3, 4, 5))
    rest, count = _without(padding, axis), len(call.args)

    def arguments(x: Sequence[int], out: Sequence[int]) -> list[Any]:
        is_plain = weight[1:] == (1, 1, x[3]) and not any(rest) and stride == dilation == [1, 1]
        is_one_row = x[1] == weight[1] == 1 and not (is_depthwise or is_plain)
        require(not is_one_row, "CMSIS-NN's path for one row fails on most windows")
        filters = [weight[3], *weight[1:3], 1] if is_depthwise else list(weight)
        size = builder.window_scratch(x, filters, out, [stride, rest, dilation], is_depthwise)
        return [..., ..., ..., rest, *[...] * (count - 6), Scratch(size)]

    reach = (weight[1 + axis] - 1) * dilation[axis] + 1
    zero_point = -arg(call, 7 if is_depthwise else 6)
    return Window(reach, stride[axis], padding[axis], zero_point, arguments)


def _without(padding: Sequence[int], axis: int) -> list[int]:
    return [0 if at % 2 == axis else amount for at, amount in enumerate(padding)]
