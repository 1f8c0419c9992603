"""The `cortex_m::` kernels, with the meanings that ExecuTorch gives them on CMSIS-NN."""

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.forms.layers import per_axis
from lowerdeck.ir.ops import TO_CHANNELS_LAST
from lowerdeck_runners.baremetal.code import Code, KernelSet
from lowerdeck_runners.baremetal.kernels import elementwise, fitted, quantize
from lowerdeck_runners.baremetal.kernels.table import LIBRARY
from lowerdeck_runners.baremetal.tensors import Tensor

NAMESPACE = "cortex_m"
_own = KernelSet()
Ints = Sequence[int]
_WHOLE, _UNIT = (-128, 127), (1, 1)


def _kernel(name: str, functions: str) -> Any:
    return _own.add(f"{NAMESPACE}::{name}.out", functions=functions)


def _in_both_layouts(name: str, functions: str) -> Any:
    """The function sees NHWC. The older op has NCHW's shape, over memory in the same order."""

    def register(emit: Any) -> Any:
        def turned(code: Code, x: Tensor, *rest: Any) -> None:
            emit(code, x.permute(TO_CHANNELS_LAST), *rest[:-1], rest[-1].permute(TO_CHANNELS_LAST))

        _kernel(name, functions)(turned)
        return _kernel(f"{name}_nhwc", functions)(emit)

    return register


def _require_int8(*tensors: Tensor) -> None:
    require(all(x.dtype == torch.int8 for x in tensors), "this runner has it for int8 only")


def _known(tensor: Tensor) -> torch.Tensor:
    require(tensor.is_constant, "its weights or their scales are computed at run time")
    return tensor.values()


def _conversion(name: str, code: Code, x: Tensor, *rest: Any) -> None:
    quantize.convert(code, name, x, rest[-1], rest[:4])


for _name in ("quantize_per_tensor", "dequantize_per_tensor"):
    _kernel(_name, f"ld_{_name}_*")(functools.partial(_conversion, _name))


def _operands(code: Code, zero_points: Ints, factors: Sequence[Ints], result: Ints) -> str:
    """The last of the `factors` scales the result."""
    require(all(abs(shift) <= 31 for _, shift in factors), "a shift is past 31 bits")
    each = factors[:-1] or [(0, 0)] * 2
    return code.declare("ld_int8_operands", [(zero_points, each, factors[-1], result)])


@_kernel("quantized_add", "ld_scaled_sum")
def add(code: Code, a: Tensor, *rest: Any) -> None:
    (a_zero, *a_factor), (b, b_zero, *b_factor), (zero, *factor) = rest[:3], rest[3:7], rest[7:10]
    *bounds, out = rest[10:]
    _require_int8(a, b, out)
    options = _operands(code, (a_zero, b_zero), (a_factor, b_factor, factor), (zero, *bounds))
    code.walk("ld_scaled_sum", out, a, b, options=options)


@_kernel("quantized_mul", "ld_scaled_product")
def multiply(code: Code, a: Tensor, a_zero: int, b: Tensor, b_zero: int, *rest: Any) -> None:
    zero, *factor, out = rest
    _require_int8(a, b, out)
    options = _operands(code, (a_zero, b_zero), [factor], (zero, *_WHOLE))
    code.walk("ld_scaled_product", out, a, b, options=options)


@_kernel("quantized_div", "ld_*quantize_per_tensor_* ld_div_f32 ld_mul_f32 ld_where_4 ld_cast")
def divide(code: Code, a: Tensor, a_zero: int, b: Tensor, b_zero: int, *rest: Any) -> None:
    """It is in float on the stock runtime too, and a zero divisor gives zero."""
    zero, factor, out = rest
    info = torch.iinfo(out.dtype)
    top, bottom = (code.scratch(out.shape, torch.float32) for _ in range(2))
    for source, real, own in ((a, top, a_zero), (b, bottom, b_zero)):
        quantize.convert(code, "dequantize_per_tensor", source, real, (1, own, info.min, info.max))
    elementwise.apply(code, "div", top, top, bottom)
    elementwise.apply(code, "mul", top, top, factor)
    code.walk("ld_where_4", top, code.typed(bottom, torch.bool), top, bottom)
    quantize.convert(code, "quantize_per_tensor", top, out, (1, zero, info.min, info.max))


def _extreme(function: str, code: Code, a: Tensor, b: Tensor, out: Tensor) -> None:
    _require_int8(a, b, out)
    code.walk(function, out, a, b)


for _name in ("maximum", "minimum"):
    _kernel(_name, f"ld_{_name}_i8")(functools.partial(_extreme, f"ld_{_name}_i8"))


@_kernel("quantized_activation", "ld_look_up")
def look_up(code: Code, x: Tensor, table: Tensor, out: Tensor) -> None:
    _require_int8(x, table, out)
    require(table.numel == 256, "its table does not have 256 entries")
    code.walk("ld_look_up", out, x, options=code.expression(code.dense(table)))


@_kernel("softmax", "ld_softmax_i8")
def softmax(code: Code, x: Tensor, dim: int, *rest: Any) -> None:
    _, _, multiplier, shift, _, out = rest
    _require_int8(x, out)
    # The factor turns the input into a number with 26 bits after its point.
    scale = math.ldexp(multiplier, shift - 31 - 26)
    table = Tensor.constant(((torch.arange(256).double() * -scale).exp() * 2**23).round().int())
    rows = (each.view(torch.movedim, dim, -1) for each in (out, x))
    code.walk("ld_softmax_i8", *rows, options=code.expression(table), lanes=True)


@_kernel("transpose", "ld_copy_1")
def transpose(code: Code, x: Tensor, order: Ints, out: Tensor) -> None:
    code.copy(out, x.permute(order))


@_kernel("pad", "ld_copy_1")
def pad(code: Code, x: Tensor, before: Ints, after: Ints, value: int, out: Tensor) -> None:
    """Its amounts are in the order of memory, and it takes some shapes for channels-last."""
    if x.ndim == 4 and (x.shape[1] == 1 or x.permute(TO_CHANNELS_LAST).is_dense):
        x, out = x.permute(TO_CHANNELS_LAST), out.permute(TO_CHANNELS_LAST)
    code.copy(out, value)
    for dim, start in enumerate(before[4 - x.ndim :]):
        out = out.narrow(dim, start, x.shape[dim])
    code.copy(out, x)


@_kernel("quantized_batch_matmul", "ld_scaled_dot")
def matmul(code: Code, a: Tensor, a_offset: int, b: Tensor, b_offset: int, *rest: Any) -> None:
    zero, *factor, _, out = rest
    _require_int8(a, b, out)
    options = _operands(code, (-a_offset, -b_offset), [factor], (zero, *_WHOLE))
    spread = [x.view(torch.unsqueeze, dim) for x, dim in ((out, -1), (a, -2), (b, -3))]
    shape = [*out.shape, a.shape[-1]]
    code.walk("ld_scaled_dot", *spread, options=options, shape=shape, lanes=True)


@_kernel("quantized_linear", fitted.FUNCTIONS)
def linear(code: Code, x: Tensor, weight: Tensor, bias: Any, sums: Any, *rest: Any) -> None:
    """`sums` is a bias that already accounts for the input's zero point."""
    x_offset, weight_offset, zero, multipliers, shifts, high, low, out = rest
    require(not weight_offset, "its weights have a zero point")
    (outputs, inputs), given = weight.shape, sums or bias
    start = _known(given).flatten() if given else torch.zeros(outputs)
    factors = torch.full([outputs], multipliers[0]), torch.full([outputs], shifts[0])
    numbers = fitted.Numbers(0 if sums else -x_offset, start, *factors, zero, low, high)
    taps, options = _known(weight).reshape(outputs, 1, 1, inputs), (_UNIT, (0, 0), _UNIT)
    with code.result(out, torch.int8, dense=True) as dense:
        rows = code.reshaped(x, [1, 1, -1, inputs])
        fitted.convolve(code, dense.reshape([1, 1, -1, outputs]), rows, taps, options, numbers)


def _numbers(out: Tensor, bias: Tensor | None, given: Sequence[Any]) -> fitted.Numbers:
    x_offset, zero, multipliers, shifts, low, high = given
    start = _known(bias) if bias else torch.zeros(out.shape[3])
    return fitted.Numbers(-x_offset, start, _known(multipliers), _known(shifts), zero, low, high)


def _convolve(code: Code, x: Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> None:
    stride, padding, dilation, *numbers, spare, out = rest
    options = (stride, padding[:2], dilation)
    fitted.convolve(code, out, x, weight, options, _numbers(out, bias, numbers), spare)


@_in_both_layouts("quantized_conv2d", fitted.FUNCTIONS)
def convolution(code: Code, x: Tensor, weight: Tensor, *rest: Any) -> None:
    _convolve(code, x, _known(weight), *rest)


@_in_both_layouts("quantized_depthwise_conv2d", fitted.FUNCTIONS)
def depthwise(code: Code, x: Tensor, weight: Tensor, *rest: Any) -> None:
    _convolve(code, x, _known(weight).transpose(0, 3), *rest[:4], *rest[5:])


@_in_both_layouts("quantized_transpose_conv2d", f"{fitted.FUNCTIONS} ld_copy_1")
def transposed(code: Code, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> None:
    """A plain convolution with the taps reversed, over the input with gaps in it."""
    stride, padding, _, dilation, *numbers, spare, _, out = rest
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[1:3], stride, strict=True)]
    spread = code.scratch([x.shape[0], *sizes, x.shape[3]], x.dtype)
    code.copy(spread, -numbers[0])
    code.copy(spread.view(lambda all_: all_[:, :: stride[0], :: stride[1]]), x)
    windows = zip(weight.shape[1:3], dilation, padding, strict=True)
    options = (_UNIT, [(taps - 1) * gap - cut for taps, gap, cut in windows], dilation)
    taps = _known(weight).flip(1, 2)
    fitted.convolve(code, out, spread, taps, options, _numbers(out, bias, numbers), spare)


def _pool(code: Code, function: str, out: Tensor, x: Tensor, window: Any, bounds: Ints) -> None:
    _require_int8(x, out)
    axes = map(astuple, fitted.axes_of(out, x, *(per_axis(each, 2) for each in window)))
    channels = (x.shape[3], x.shape[3], 1)
    layer = code.declare("ld_int8_layer", [(x.shape[0], *axes, *channels, 0, (0, *bounds), 0)])
    with code.result(out, torch.int8, dense=True) as dense:
        code.call(function, layer, dense, code.dense(x))


@_in_both_layouts("quantized_avg_pool2d", "ld_window_mean")
def average_pool(code: Code, x: Tensor, *rest: Any) -> None:
    _pool(code, "ld_window_mean", rest[-1], x, (*rest[:3], _UNIT), _WHOLE)


@_in_both_layouts("quantized_max_pool2d", "ld_window_max")
def max_pool(code: Code, x: Tensor, *rest: Any) -> None:
    _pool(code, "ld_window_max", rest[-1], x, rest[:4], rest[-3:-1])


KERNELS = LIBRARY | _own
