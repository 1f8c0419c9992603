"""MIL's ops in NumPy, following their definitions in coremltools. Parameters have MIL's names."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

KERNELS: dict[str, Callable[..., Any]] = {}


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    KERNELS[function.__name__.removeprefix("_")] = function
    return function


def _erf(x: ndarray) -> ndarray:
    return torch.tensor(x).erf().numpy()


def _sigmoid(x: ndarray) -> ndarray:
    return 1 / (1 + np.exp(-x))


def _along(values: Any, axis: Any, rank: int) -> Any:
    """A vector, shaped to broadcast along one axis."""
    if np.ndim(values) == 0:
        return values
    return np.reshape(values, [-1 if each == axis % rank else 1 for each in range(rank)])


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.atleast_1d(axes).tolist())


def _unary(function: Any) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Any) -> Callable[..., Any]:
    return lambda x, y: function(x, y)


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda x, keep_dims, axes=None: function(x, axis=_axes(axes), keepdims=bool(keep_dims))


def _arg_reduction(function: Any) -> Callable[..., Any]:
    return lambda x, axis, keep_dims, output_dtype=None: function(x, axis, keepdims=bool(keep_dims))


_UNARY = "abs acos asin atan atanh ceil cos cosh exp exp2 floor logical_not round sign sin sinh"
_BINARY = "add equal greater greater_equal less less_equal logical_and logical_or logical_xor"
KERNELS |= {name: _unary(getattr(np, name)) for name in f"{_UNARY} sqrt square tan tanh".split()}
KERNELS |= {
    name: _binary(getattr(np, name))
    for name in f"{_BINARY} maximum minimum mod not_equal pow".split()
}
KERNELS |= {
    f"reduce_{name}": _reduction(getattr(np, name))
    for name in ("max", "mean", "min", "prod", "sum")
}
KERNELS |= {
    "sub": _binary(np.subtract),
    "mul": _binary(np.multiply),
    "real_div": _binary(np.divide),
    "floor_div": _binary(np.floor_divide),
    "reduce_argmax": _arg_reduction(np.argmax),
    "reduce_argmin": _arg_reduction(np.argmin),
    "reduce_l2_norm": _reduction(lambda x, **options: np.sqrt(np.sum(x * x, **options))),
    "identity": lambda x: x,
    # The evaluator converts every result to its declared type.
    "cast": lambda x, dtype: x,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "log": lambda x, epsilon: np.log(x + epsilon),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "leaky_relu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "thresholded_relu": lambda x, alpha: np.where(x >= alpha, x, 0),
    "prelu": lambda x, alpha: np.where(x > 0, x, _along(alpha, 1, x.ndim) * x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "shape": lambda x: np.array(x.shape),
    "fill": lambda shape, value: np.full(shape, value),
    "transpose": lambda x, perm: np.transpose(x, perm),
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "reverse": lambda x, axes=None: np.flip(x, _axes(axes)),
    "tile": lambda x, reps: np.tile(x, reps),
    "stack": lambda values, axis: np.stack(values, axis),
    "argsort": lambda x, axis, ascending: np.argsort(x if ascending else -x, axis, stable=True),
    "linear": lambda x, weight, bias: x @ weight.T + bias,
}


@_kernel
def _gelu(x: ndarray, mode: str) -> ndarray:
    if mode == "SIGMOID_APPROXIMATION":
        return x * _sigmoid(1.702 * x)
    if mode == "TANH_APPROXIMATION":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


@_kernel
def _softmax(x: ndarray, axis: int) -> ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@_kernel
def _cumsum(x: ndarray, axis: int, exclusive: bool, reverse: bool) -> ndarray:
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return sums - x if exclusive else sums


@_kernel
def _matmul(x: ndarray, y: ndarray, transpose_x: bool, transpose_y: bool) -> ndarray:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


@_kernel
def _layer_norm(
    x: ndarray, epsilon: float, axes: Any = None, gamma: Any = None, beta: Any = None
) -> ndarray:
    over = tuple(axis % x.ndim for axis in _axes(axes) or range(x.ndim))
    shape = [size if axis in over else 1 for axis, size in enumerate(x.shape)]
    y = (x - x.mean(over, keepdims=True)) / np.sqrt(x.var(over, keepdims=True) + epsilon)
    y = y if gamma is None else y * gamma.reshape(shape)
    return y if beta is None else y + beta.reshape(shape)


@_kernel
def _batch_norm(
    x: ndarray, mean: Any, variance: Any, epsilon: float, gamma: Any = 1, beta: Any = 0
) -> ndarray:
    mean, variance, gamma, beta = (_along(v, 1, x.ndim) for v in (mean, variance, gamma, beta))
    return gamma * (x - mean) / np.sqrt(variance + epsilon) + beta


@_kernel
def _instance_norm(x: ndarray, epsilon: float, gamma: Any = 1, beta: Any = 0) -> ndarray:
    normal = _layer_norm(x, epsilon, list(range(2, x.ndim)))
    return normal * _along(gamma, 1, x.ndim) + _along(beta, 1, x.ndim)


@_kernel
def _reshape(x: ndarray, shape: ndarray) -> ndarray:
    """A zero takes the size of the input's dimension as far from the end."""
    inherited = [1] * len(shape) + list(x.shape)
    return x.reshape([size or inherited[at] for at, size in enumerate(shape, -len(shape))])


@_kernel
def _concat(values: list[ndarray], axis: int, interleave: bool) -> ndarray:
    joined = np.concatenate([np.atleast_1d(value) for value in values], axis)
    return np.stack(values, axis % joined.ndim + 1).reshape(joined.shape) if interleave else joined


@_kernel
def _split(x: ndarray, axis: int, num_splits: Any = None, split_sizes: Any = None) -> list[ndarray]:
    return np.split(x, num_splits if split_sizes is None else np.cumsum(split_sizes)[:-1], axis)


@_kernel
def _slice_by_index(x: ndarray, begin: ndarray, end: ndarray, **options: ndarray) -> ndarray:
    def option(name: str, axis: int) -> Any:
        return options[name][axis] if name in options else None

    index: list[Any] = []
    for axis in range(x.ndim):
        first = None if option("begin_mask", axis) else begin[axis]
        last = None if option("end_mask", axis) else end[axis]
        picked = slice(first, last, option("stride", axis))
        index.append(first or 0 if option("squeeze_mask", axis) else picked)
    return x[tuple(index)]


@_kernel
def _slice_by_size(x: ndarray, begin: ndarray, size: ndarray) -> ndarray:
    rest = x[tuple(slice(first, None) for first in begin)]
    return rest[tuple(slice(None if count == -1 else count) for count in size)]


@_kernel
def _pad(x: ndarray, pad: ndarray, mode: str, constant_val: float) -> ndarray:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        return np.pad(x, pairs, constant_values=constant_val)
    if np.any(pairs[:-2]):
        raise ValueError(f"Core ML pads in {mode} mode along the last two dimensions only")
    if any(
        max(pair) > size - (mode == "reflect") for pair, size in zip(pairs, x.shape, strict=True)
    ):
        raise ValueError("the padding is wider than the tensor")
    return np.pad(x, pairs, "reflect") if mode == "reflect" else np.pad(x, pairs, "edge")


@_kernel
def _gather(
    x: ndarray, indices: ndarray, axis: int, batch_dims: int = 0, validate_indices: bool = False
) -> ndarray:
    if not batch_dims:
        return np.take(x, indices, axis)
    rows = zip(x, indices, strict=True)
    return np.stack([_gather(*row, axis % x.ndim - 1, batch_dims - 1) for row in rows])


@_kernel
def _gather_along_axis(
    x: ndarray, indices: ndarray, axis: int, validate_indices: bool = False
) -> ndarray:
    return np.take_along_axis(x, indices, axis)


@_kernel
def _scatter(
    data: ndarray,
    indices: ndarray,
    updates: ndarray,
    axis: int,
    mode: str,
    validate_indices: bool = False,
) -> ndarray:
    result = data.copy()
    where: Any = (*[slice(None)] * (axis % data.ndim), indices)
    if mode == "update":
        result[where] = updates
    else:
        {"add": np.add, "mul": np.multiply}[mode].at(result, where, updates)
    return result


def _window_padding(sizes: Any, spans: Any, strides: Any, pad_type: str, pad: Any) -> list[Any]:
    if pad_type == "custom":
        return np.reshape(pad, (-1, 2)).tolist()
    totals = [
        0 if pad_type == "valid" else max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    order = -1 if pad_type == "same_lower" else 1
    return [[total // 2, total - total // 2][::order] for total in totals]


def _convolve(x: Any, weight: Any, strides: Any, gaps: Any, groups: int, transposed: bool) -> Any:
    """With no padding or bias. NumPy has no convolution, so PyTorch does the sums."""
    x, weight, none = torch.tensor(x), torch.tensor(weight), [0] * len(strides)
    return torch.convolution(
        x, weight, None, strides.tolist(), none, gaps.tolist(), transposed, none, int(groups)
    ).numpy()


@_kernel
def _conv(x: ndarray, weight: ndarray, bias: Any = 0, **options: Any) -> ndarray:
    strides, gaps = options["strides"], options["dilations"]
    spans = (np.array(weight.shape[2:]) - 1) * gaps + 1
    pairs = _window_padding(x.shape[2:], spans, strides, options["pad_type"], options["pad"])
    padded = np.pad(x, [(0, 0), (0, 0), *pairs])
    y = _convolve(padded, weight, strides, gaps, options["groups"], transposed=False)
    return y + _along(bias, 1, y.ndim)


@_kernel
def _conv_transpose(x: ndarray, weight: ndarray, bias: Any = 0, **options: Any) -> ndarray:
    if options["pad_type"] not in ("custom", "valid"):
        raise ValueError(f"the evaluator has no {options['pad_type']} padding for it")
    y = _convolve(x, weight, options["strides"], options["dilations"], options["groups"], True)
    pairs = options["pad"].reshape(-1, 2) * (options["pad_type"] == "custom")
    y = y[(..., *(slice(before, -after or None) for before, after in pairs))]
    return y + _along(bias, 1, y.ndim)


def _windows(x: ndarray, padding: float, beyond: float, **options: Any) -> ndarray:
    """Each pooling window, on new last axes. `beyond` fills what `ceil_mode` adds."""
    kernel, strides = options["kernel_sizes"], options["strides"]
    pairs = _window_padding(x.shape[2:], kernel, strides, options["pad_type"], options["pad"])
    extras = []
    for size, span, stride, (before, after) in zip(
        x.shape[2:], kernel, strides, pairs, strict=True
    ):
        room = size + before + after - span
        extra = -room % stride if options["ceil_mode"] else 0
        starts_in_padding = before + after > 0 and room + extra >= size + before
        extras.append((0, 0 if starts_in_padding else extra))
    x = np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=padding)
    x = np.pad(x, [(0, 0), (0, 0), *extras], constant_values=beyond)
    windows = sliding_window_view(x, tuple(kernel), tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return windows[(slice(None), slice(None), *(slice(None, None, step) for step in strides))]


@_kernel
def _max_pool(x: ndarray, **options: Any) -> ndarray:
    windows = _windows(x, -np.inf, -np.inf, **options)
    taps = np.ndindex(*options["kernel_sizes"])
    return functools.reduce(np.maximum, (windows[(..., *tap)] for tap in taps))


@_kernel
def _avg_pool(x: ndarray, exclude_padding_from_average: bool, **options: Any) -> ndarray:
    taps = tuple(range(2 - x.ndim, 0))
    counted = _windows(np.ones_like(x[:1, :1]), not exclude_padding_from_average, 0, **options)
    return _windows(x, 0, 0, **options).sum(taps) / counted.sum(taps)


def _scaled_sizes(x: ndarray, height: float, width: float) -> tuple[int, int]:
    return math.floor(x.shape[-2] * height), math.floor(x.shape[-1] * width)


@_kernel
def _upsample_nearest_neighbor(
    x: ndarray, scale_factor_height: float, scale_factor_width: float
) -> ndarray:
    for axis, size in enumerate(_scaled_sizes(x, scale_factor_height, scale_factor_width), -2):
        x = np.take(x, np.arange(size) * x.shape[axis] // size, axis)
    return x


@_kernel
def _resize_bilinear(
    x: ndarray, target_size_height: int, target_size_width: int, sampling_mode: str
) -> ndarray:
    for axis, size in enumerate((target_size_height, target_size_width), -2):
        given, steps = x.shape[axis], np.arange(size)
        points = {
            "STRICT_ALIGN_CORNERS": steps * (given - 1) / max(size - 1, 1),
            "UNALIGN_CORNERS": (steps + 0.5) * given / size - 0.5,
            "DEFAULT": steps * given / size,
        }[sampling_mode].clip(0, given - 1)
        low, high = (np.take(x, side(points).astype(int), axis) for side in (np.floor, np.ceil))
        x = low + (high - low) * _along(points % 1, axis, x.ndim).astype(np.float32)
    return x


@_kernel
def _upsample_bilinear(
    x: ndarray, align_corners: bool, half_pixel_centers: bool = True, **factors: float
) -> ndarray:
    sizes = _scaled_sizes(x, factors["scale_factor_height"], factors["scale_factor_width"])
    unaligned = "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    return _resize_bilinear(x, *sizes, "STRICT_ALIGN_CORNERS" if align_corners else unaligned)


@_kernel
def _pixel_shuffle(x: ndarray, upscale_factor: int) -> ndarray:
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, -1, upscale_factor, upscale_factor, height, width)
    shape = (batch, -1, height * upscale_factor, width * upscale_factor)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(shape)


@_kernel
def _quantize(
    input: ndarray, scale: Any, output_dtype: str, zero_point: Any = 0, axis: int = 0
) -> ndarray:
    scale, zero_point = (_along(v, axis, input.ndim) for v in (scale, zero_point))
    info = np.iinfo(output_dtype)
    return np.clip(np.round(input / scale) + zero_point, info.min, info.max)


@_kernel
def _dequantize(input: ndarray, scale: Any, zero_point: Any = 0, axis: int = 0) -> ndarray:
    scale, zero_point = (_along(v, axis, input.ndim) for v in (scale, zero_point))
    return scale * (input.astype(np.float32) - zero_point)


@_kernel
def _constexpr_affine_dequantize(quantized_data: ndarray, **grid: Any) -> ndarray:
    return _dequantize(quantized_data, **grid)
