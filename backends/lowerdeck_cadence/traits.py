"""What the memory plan may assume of the `cadence::` kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from lowerdeck.ir.nodes import arg, shape_of
from lowerdeck.ir.shapes import TensorType
from lowerdeck.kernel_calls import LOWEST
from lowerdeck.kernel_traits import KernelTraits, Window
from lowerdeck.pte import kernel_of
from lowerdeck_cadence.builder import cadence
from lowerdeck_cadence.limits import require_within_limits


def _window_of(call: Node, along: int) -> Window | None:
    if call.target is cadence.quantized_conv2d_nhwc.per_tensor:
        weight, first, fill = shape_of(arg(call, 1)), 3, arg(call, 7)
        taps = weight[-3:-1]
    elif call.target is cadence.quantized_max_pool2d_nhwc.default:
        taps, first, fill = arg(call, 1), 2, LOWEST
    else:
        return None
    if (axis := along - 1) not in (0, 1):
        return None
    stride, padding, dilation = (arg(call, first + at) for at in range(3))
    rest = [0 if at == axis else amount for at, amount in enumerate(padding)]
    kernel, others = kernel_of(call.target), map_arg(call.args[1:], lambda x: x.meta["val"])

    def arguments(x: Sequence[int], out: Sequence[int]) -> list[Any]:
        types = (TensorType(tuple(each), torch.int8) for each in (out, x))
        require_within_limits(kernel, *types, *others[:first], rest, *others[first + 1 :])
        return [rest if at == first else ... for at in range(len(others))]

    reach = (taps[axis] - 1) * dilation[axis] + 1
    return Window(reach, stride[axis], padding[axis], fill, arguments)


# nnlib does not promise that a result may overlap an operand.
TRAITS = KernelTraits(works_in_place=False, window_of=_window_of).adding(
    [
        cadence.quantized_add_asym8sxasym8s_asym8s.per_tensor,
        cadence.quantized_mul.per_tensor,
        cadence.quantized_relu_asym8s_asym8s.per_tensor,
        cadence.quantize_per_tensor.default,
        cadence.dequantize_per_tensor.default,
    ]
)
