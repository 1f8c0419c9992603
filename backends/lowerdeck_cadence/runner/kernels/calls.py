"""The int8, per-tensor `cadence::` kernels, with the meanings that Cadence's runtime gives them."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.forms.layers import per_axis
from lowerdeck.ir.ops import TO_CHANNELS_LAST
from lowerdeck.kernel_calls import fixed_point, steps_of_sum
from lowerdeck_cadence.limits import require_within_limits
from lowerdeck_runners.baremetal.code import Code, Kernel, KernelSet
from lowerdeck_runners.baremetal.kernels import LIBRARY, fitted, quantize, reductions
from lowerdeck_runners.baremetal.tensors import Tensor

_own = KernelSet.from_folder(Path(__file__).parent)
Ints = Sequence[int]
# The largest factor of a sum has this many bits, so two products with 9-bit values fit 32 bits.
_FACTOR_BITS = 22
_TYPED = ("", "_asym8sxasym8s_asym8s")


def _cadence(*names: str, functions: str) -> Any:
    return _own.add(*(f"cadence::{name}" for name in names), functions=functions)


def _require_int8(*tensors: Tensor) -> None:
    require(all(x.dtype == torch.int8 for x in tensors), "this runner has it for int8 only")


def _numbers(
    zero_points: Ints, scale: float, zero_point: int, factors: Ints = (0, 0)
) -> tuple[Any, ...]:
    """The initializer of an `ld_int8_pair`."""
    # Past these bounds, every sum gives zero or saturates.
    fraction, exponent = math.frexp(math.copysign(min(max(abs(scale), 2.0**-32), 2.0**9), scale))
    return tuple(zero_points), tuple(factors), (round(fraction * 2**30), 30 - exponent, zero_point)


def _pair(code: Code, *numbers: Any) -> str:
    return code.declare("ld_int8_pair", [_numbers(*numbers)])


def _number(value: Tensor | float | None) -> Any:
    """Some overloads hold a number in a tensor."""
    if not isinstance(value, Tensor):
        return value or 0
    require(value.is_constant and value.numel == 1, "it has a scale for each channel")
    return value.values().item()


def _scale(multiplier: Any, shift: Any) -> float:
    return math.ldexp(_number(multiplier), _number(shift) - 31)


def _conversion(name: str, code: Code, x: Tensor, *rest: Any) -> None:
    quantize.convert(code, name, x, rest[-1], rest[:4])


for _name in ("quantize_per_tensor", "dequantize_per_tensor"):
    _cadence(f"{_name}.out", f"{_name}_asym8s.out", functions=f"ld_{_name}_*")(
        functools.partial(_conversion, _name)
    )


@_cadence(*(f"quantized_add{typed}.per_tensor_out" for typed in _TYPED), functions="ld_add_int8")
def add(code: Code, a: Tensor, *rest: Any) -> None:
    a_scale, a_zero, b, b_scale, b_zero, scale, zero_point, out = rest
    _require_int8(a, b, out)
    steps = steps_of_sum(a_scale, b_scale, scale)
    unit = max(map(abs, steps)) / 2**_FACTOR_BITS or 1.0
    factors = [round(each / unit) for each in steps]
    options = _pair(code, (a_zero, b_zero), unit / scale, zero_point, factors)
    code.walk("ld_add_int8", out, a, b, options=options)


@_cadence("quantized_mul.per_tensor_out", functions="ld_mul_int8")
def multiply(code: Code, a: Tensor, *rest: Any) -> None:
    a_scale, a_zero, b, b_scale, b_zero, scale, zero_point, out = rest
    _require_int8(a, b, out)
    options = _pair(code, (a_zero, b_zero), a_scale * b_scale / scale, zero_point)
    code.walk("ld_mul_int8", out, a, b, options=options)


@_cadence("quantized_relu_asym8s_asym8s.per_tensor_out", functions="ld_relu_int8")
@_cadence("quantized_relu.per_tensor_out", "quantized_relu.out", functions="ld_relu_int8")
def relu(code: Code, x: Tensor, x_zero: Any, zero_point: int, *rest: Any) -> None:
    *scale, out = rest
    _require_int8(x, out)
    options = _pair(code, (_number(x_zero), 0), _scale(*scale), zero_point)
    code.walk("ld_relu_int8", out, x, options=options)


def _fitted(
    code: Code, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, window: Any, *numbers: Any
) -> bool:
    """Call the shared channels-last kernels, if the weights are known and centre on zero."""
    (x_zero, weight_zero), scale, zero_point = numbers
    _require_int8(x, weight, out)
    if not (weight.is_constant and bias.is_constant and 2.0**-31 <= scale < 2.0**9):
        return False
    centred = weight.values().int() - weight_zero
    if not torch.equal(centred, centred.to(torch.int8).int()):
        return False
    multipliers, shifts = (torch.full([len(centred)], each) for each in fixed_point(scale))
    start = bias.values().flatten().expand(len(centred))
    given = fitted.Numbers(x_zero, start, multipliers, shifts, zero_point)
    fitted.convolve(code, out, x, centred.to(torch.int8), window, given)
    return True


def _products(code: Code, out: Tensor, a: Tensor, columns: Tensor, bias: Any, options: str) -> None:
    _require_int8(a, columns, out)
    spread = [x.view(torch.unsqueeze, dim) for x, dim in ((out, -1), (a, -2), (columns, -3))]
    start = code.typed(bias or 0, torch.int32).view(torch.unsqueeze, -1)
    shape = [*out.shape, a.shape[-1]]
    code.walk("ld_dot_int8", *spread, start, options=options, shape=shape, lanes=True)


@_cadence(
    *(
        f"quantized_{layer}{variant}"
        for layer in ("linear", "fully_connected")
        for variant in (".out", *(f"{typed}.per_tensor_out" for typed in _TYPED))
    ),
    functions=f"ld_dot_int8 {fitted.FUNCTIONS}",
)
def linear(code: Code, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> None:
    x_zero, weight_zero, multiplier, shift, zero_point, _, out = rest
    numbers = ((x_zero, _number(weight_zero)), _scale(multiplier, shift), zero_point)
    rows, result = (code.reshaped(t, [t.numel // t.shape[-1], t.shape[-1]]) for t in (x, out))
    images = [each.view(lambda matrix: matrix[:, None, None]) for each in (result, rows, weight)]
    if not _fitted(code, *images, bias, ([1, 1], [0, 0], [1, 1]), *numbers):
        _products(code, result, rows, weight, bias, _pair(code, *numbers))


@_cadence(*(f"quantized_matmul{typed}.out" for typed in _TYPED), functions="ld_dot_int8")
def matmul(code: Code, a: Tensor, a_zero: int, b: Tensor, b_zero: int, *rest: Any) -> None:
    """Like Cadence's kernels, it leaves the bias unread."""
    _, multiplier, shift, zero_point, transposed, out = rest
    options = _pair(code, (a_zero, b_zero), _scale(multiplier, shift), zero_point)
    _products(code, out, a, b if transposed else b.view(torch.transpose, -1, -2), None, options)


def _channels_first(x: Tensor, channels_last: bool) -> Tensor:
    x = x.view(torch.movedim, -1, 1) if channels_last else x
    return x.view(torch.unsqueeze, 2) if x.ndim == 3 else x


def _window(
    code: Code, out: Tensor, x: Tensor, weight: Tensor, groups: int, options: Any, numbers: Any
) -> str:
    """All three are seen as NCHW. `options` are the strides, paddings and dilations."""
    _require_int8(x, weight, out)
    steps = list(zip(out.strides, x.strides, weight.strides, strict=True))
    outputs, inputs = out.shape[1] // groups, x.shape[1] // groups
    channels = [
        (x.shape[0], steps[0]),
        (groups, (out.strides[1] * outputs, x.strides[1] * inputs)),
        (outputs, (out.strides[1], 0, weight.strides[0])),
        (inputs, steps[1]),
    ]
    sizes = (t.shape[2:] for t in (out, x, weight))
    space = zip(*sizes, *options, steps[2:], strict=True)
    return code.declare("ld_int8_window", [(*channels, *space, numbers)])


def _convolution(
    last: bool, code: Code, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> None:
    *options, groups, x_zero, weight_zero, bias_scale, scale, zero_point = rest[:9]
    if weight.ndim < x.ndim:  # a depthwise one, stored as [height, width, outputs]
        weight = weight.view(torch.movedim, -1, 0).view(torch.unsqueeze, -1)
    if x.ndim == 3:
        options = [[neutral, each[-1]] for each, neutral in zip(options, (1, 0, 1), strict=True)]
    out, x, weight = (_channels_first(t, last) for t in (rest[-1], x, weight))
    numbers = ((x_zero, _number(weight_zero)), _number(bias_scale) / scale, zero_point)
    turned = (each.permute(TO_CHANNELS_LAST) for each in (out, x, weight))
    if last and _fitted(code, *turned, bias, options, *numbers):
        return
    layer = _window(code, out, x, weight, groups, options, _numbers(*numbers))
    code.call("ld_convolution_int8", layer, out, x, weight, code.dense(bias, torch.int32))


for _layout, _flat in (("nchw", "ncl"), ("nhwc", "nlc")):
    _cadence(
        *(f"quantized_conv2d_{_layout}{variant}" for variant in (".out", ".per_tensor_out")),
        *(
            f"quantized_conv2d_{_layout}{kind}_asym8sxsym8s_asym8s.per_tensor_out"
            for kind in ("", "_dilated", "_depthwise")
        ),
        *(f"quantized{kind}_conv1d_{_flat}.per_tensor_out" for kind in ("", "_depthwise")),
        functions=f"ld_convolution_int8 {fitted.FUNCTIONS}",
    )(functools.partial(_convolution, _layout == "nhwc"))


def _max_pool(last: bool, code: Code, x: Tensor, *rest: Any) -> None:
    kernel, *options = (per_axis(values, 2) for values in rest[:4])
    out, x = (_channels_first(t, last) for t in (rest[-1], x))
    taps = Tensor(b"", 0, torch.int8, (1, 1, *kernel), (0, 0, 0, 0))
    layer = _window(code, out, x, taps, x.shape[1], options, _numbers((0, 0), 1, 0))
    code.call("ld_max_pool_int8", layer, out, x)


for _layout in ("nchw", "nhwc"):
    _cadence(f"quantized_max_pool2d_{_layout}.out", functions="ld_max_pool_int8")(
        functools.partial(_max_pool, _layout == "nhwc")
    )


@_cadence(
    "quantized_layer_norm.per_tensor_out",
    "quantized_layer_norm.out",
    functions="ld_*quantize_per_tensor_i8 ld_normalize_f32 ld_mul_f32 ld_add_f32",
)
def layer_norm(code: Code, x: Tensor, x_scale: Any, x_zero: Any, shape: Ints, *rest: Any) -> None:
    """Like Cadence's kernels, it normalizes the last dimension alone, in float."""
    weight, bias, eps, scale, zero_point, out = rest
    _require_int8(x, out)
    real, bounds = code.scratch(x.shape, torch.float32), (-128, 127)
    figures = [code.scratch([x.numel // x.shape[-1]], torch.float32) for _ in range(2)]
    encoding = (_number(x_scale), _number(x_zero), *bounds)
    quantize.convert(code, "dequantize_per_tensor", x, real, encoding)
    reductions.layer_norm(code, real, shape, weight, bias, eps, real, *figures)
    quantize.convert(code, "quantize_per_tensor", real, out, (scale, zero_point, *bounds))


def _within_limits(name: str, kernel: Kernel) -> Kernel:
    """Our C could compute these calls, and so would pass a program that fails on the DSP."""

    def emit(code: Code, *arguments: Any) -> None:
        require_within_limits(name, arguments[-1], *arguments[:-1])
        kernel.emit(code, *arguments)

    return Kernel(emit, kernel.functions)


KERNELS = LIBRARY | _own
KERNELS.kernels = {name: _within_limits(name, each) for name, each in KERNELS.kernels.items()}
