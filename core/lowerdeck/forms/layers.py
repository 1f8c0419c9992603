"""Convolution, matrix products, normalization, pooling, resizing and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.movement import constant_pad, pad_list, reshape
from lowerdeck.forms.table import FIRST_OUTPUT_FORMS, FORMS, form, form_each, keep
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import ADAPTIVE_AVERAGES, AVERAGE_POOLS, MAX_POOLS, NORMS, RECURRENT
from lowerdeck.ir.shapes import TensorType, is_static, same_shape, same_size
from lowerdeck.ir.tracer import Function, emit, emit_typed, is_constant, result_of

Ints = Sequence[int]

keep(*NORMS, *RECURRENT)


def per_axis(values: Ints | int, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def batched(function: Function, x: Tensor, spatial: int) -> Tensor:
    """Apply a function of batched images to an image that may have no batch dimension."""
    return function(x) if x.ndim == spatial + 2 else function(x.unsqueeze(0)).squeeze(0)


@form(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *tuning: Any,
) -> Tensor:
    spatial = weight.ndim - 2
    options = [per_axis(values, spatial) for values in (stride, padding, dilation)]
    extra = per_axis(output_padding, spatial) if transposed else [0] * spatial
    fixed_bias = bias if is_constant(bias) else None

    def convolve(x: Tensor) -> Tensor:
        args = (x, weight, fixed_bias, *options, transposed, extra, groups)
        # PyTorch's own inference would ask which of its CPU kernels a dynamic size gets.
        axes = zip(x.shape[2:], weight.shape[2:], *options, extra, strict=True)
        sizes = [
            (size - 1) * step - 2 * pad + gap * (kernel - 1) + more + 1
            if transposed
            else (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
            for size, kernel, step, pad, gap, more in axes
        ]
        channels = weight.shape[1] * groups if transposed else weight.shape[0]
        result = TensorType((x.shape[0], channels, *sizes), x.dtype)
        return emit_typed(result, aten.convolution.default, *args)

    y = batched(convolve, x, spatial)
    return y if bias is None or is_constant(bias) else y + bias.reshape(-1, *[1] * spatial)


@form(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
@form(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def conv(
    x: Tensor, w: Tensor, b: Any, stride: Ints, padding: Any, gaps: Ints, groups: int
) -> Tensor:
    if padding == "same":
        kernel = zip(w.shape[2:], per_axis(gaps, w.ndim - 2), strict=True)
        totals = [gap * (size - 1) for size, gap in kernel]
        padding = [total // 2 for total in totals]
        x = constant_pad(x, pad_list([(0, total % 2) for total in totals]), 0)
    padding = [0] if padding == "valid" else padding
    return convolution(x, w, b, stride, padding, gaps, False, [0], groups)


@form(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    x: Tensor, w: Tensor, b: Any, stride: Ints, padding: Ints, extra: Ints, groups: int, gaps: Ints
) -> Tensor:
    return convolution(x, w, b, stride, padding, gaps, True, extra, groups)


@form(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A canonical `linear` has a constant weight matrix, and a constant bias vector or none."""
    if not is_constant(weight) or weight.ndim != 2:
        y = matmul(x, weight.t())
    elif x.ndim == 1:
        return linear(x.unsqueeze(0), weight, bias).squeeze(0)
    else:
        fits = bias is not None and is_constant(bias) and bias.shape == weight.shape[:1]
        result = TensorType((*x.shape[:-1], weight.shape[0]), x.dtype)
        y = emit_typed(result, aten.linear.default, x, weight, bias if fits else None)
        bias = None if fits else bias
    return y if bias is None else y + bias


@form(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A canonical `matmul` has operands of one rank, two or more. Batch dimensions broadcast."""
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if is_constant(b) and b.ndim == 2:
        return linear(a, b.t(), None)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    rank = max(a.ndim, b.ndim)
    a, b = (reshape(x, [1] * (rank - x.ndim) + list(x.shape)) for x in (a, b))
    batch = [q if same_size(p, 1) else p for p, q in zip(a.shape[:-2], b.shape[:-2], strict=True)]
    result = TensorType((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    return emit_typed(result, aten.matmul.default, a, b)


@form(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if is_constant(b) and b.ndim == 2 and alpha == beta == 1:
        return linear(a, b.t(), bias)
    return matmul(a, b) * alpha + bias * beta if beta else matmul(a, b) * alpha


@form(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    w: Any,
    b: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    if training and x.dtype.itemsize < 4:
        # PyTorch does not round the statistics to half floats.
        w, b = (each if each is None else each.float() for each in (w, b))
        return batch_norm(x.float(), w, b, None, None, True, momentum, eps).to(x.dtype)
    if training:
        axes = [0, *range(2, x.ndim)]
        mean, var = x.mean(axes), x.var(axes, correction=0)
    result = TensorType(tuple(x.shape), x.dtype)
    return emit_typed(result, aten.batch_norm.default, x, w, b, mean, var, False, 0.0, eps, False)


@form(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    w: Any,
    b: Any,
    mean: Any,
    var: Any,
    own_stats: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Tensor:
    if own_stats:
        return torch.group_norm(x, x.shape[1], w, b, eps)
    return batch_norm(x, w, b, mean, var, False, momentum, eps)


@form(aten._native_batch_norm_legit_no_training.default)
def batch_norm_with_statistics(x: Tensor, *operands: Any) -> list[Tensor]:
    """Outside training, the statistics that it returns are empty."""
    empty = torch.empty(0, dtype=x.dtype)
    return [batch_norm(x, *operands[:4], False, *operands[4:]), empty, empty]


FIRST_OUTPUT_FORMS.update(
    {
        aten._native_batch_norm_legit.no_stats: lambda x, w, b, *rest: batch_norm(
            x, w, b, None, None, *rest
        ),
        aten.native_layer_norm.default: torch.layer_norm,
        aten.native_group_norm.default: lambda x, w, b, n, c, area, groups, eps: torch.group_norm(
            x, groups, w, b, eps
        ),
        aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
        aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    }
)


def _window(spatial: int, kernel: Ints, stride: Ints, *others: Ints) -> list[list[int]]:
    return [per_axis(values, spatial) for values in (kernel, stride or kernel, *others)]


@form_each(*MAX_POOLS.values())
def max_pool(
    op: Any, x: Tensor, kernel: Ints, stride: Ints, pad: Ints, gaps: Ints, ceil: bool
) -> Tensor:
    spatial = 2 if op is MAX_POOLS[2] else 3
    window = _window(spatial, kernel, stride, pad, gaps)
    return batched(lambda x: _pool(op, x, window, ceil), x, spatial)


@form_each(*AVERAGE_POOLS.values())
def avg_pool(
    op: Any, x: Tensor, kernel: Ints, stride: Ints, pad: Ints, ceil: bool, *rest: Any
) -> Tensor:
    spatial = 2 if op is AVERAGE_POOLS[2] else 3
    window = _window(spatial, kernel, stride, pad)
    return batched(lambda x: _pool(op, x, window, ceil, *rest), x, spatial)


def _pool(op: Any, x: Tensor, window: list[list[int]], ceil: bool, *rest: Any) -> Tensor:
    """`ceil_mode` stays on only where it adds a window."""
    if ceil and is_static(x.shape[2:]):
        sizes, kernel, stride, pad = x.shape[2:], *window[:3]
        gaps = window[3] if len(window) > 3 else [1] * len(sizes)
        spans = zip(sizes, kernel, stride, pad, gaps, strict=True)
        floored = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in spans]
        ceil = floored != list(result_of(op, x, *window, True, *rest).shape[2:])
    if (
        not ceil
        and not any(window[2])
        and all(n == 1 for n in window[0] + window[1])
        and not any(rest[1:])
    ):
        return x
    return emit(op, x, *window, ceil, *rest)


@form(aten.max_pool1d.default)
def max_pool1d(x: Tensor, kernel: Ints, stride: Ints, pad: Ints, gaps: Ints, ceil: bool) -> Tensor:
    (k,), (s,), (p,), (d,) = _window(1, kernel, stride, pad, gaps)
    return torch.max_pool2d(x.unsqueeze(-2), [1, k], [1, s], [0, p], [1, d], ceil).squeeze(-2)


def _even_windows(x: Tensor, sizes: Ints) -> list[int] | None:
    """The window of an adaptive pooling in which all windows are alike."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if all(isinstance(n, int) and isinstance(m, int) and m and n % m == 0 for n, m in pairs):
        return [n // m for n, m in pairs]
    return None


@form(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
@form(*ADAPTIVE_AVERAGES.values())
def adaptive_avg_pool(x: Tensor, sizes: Ints) -> Tensor:
    spatial = len(sizes)
    if same_shape(sizes, [1] * spatial):
        return x.mean(list(range(-spatial, 0)), keepdim=True)
    if window := _even_windows(x, sizes):
        return AVERAGE_POOLS[spatial](x, window)
    return batched(lambda x: emit(ADAPTIVE_AVERAGES[spatial], x, list(sizes)), x, spatial)


@form(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default, table=FIRST_OUTPUT_FORMS)
def adaptive_max_pool(x: Tensor, sizes: Ints) -> Tensor:
    spatial = len(sizes)
    if same_shape(sizes, [1] * spatial):
        return x.amax(list(range(-spatial, 0)), keepdim=True)
    if window := _even_windows(x, sizes):
        return MAX_POOLS[spatial](x, window)
    for dim, count in enumerate(sizes, x.ndim - spatial):
        members = adaptive_windows(x.shape[dim], count)
        x = x.index_select(dim, members.flatten()).unflatten(dim, members.shape).amax(dim + 1)
    return x


def adaptive_windows(size: int, count: int) -> Tensor:
    """The positions in each window; a short window repeats its last one."""
    steps = torch.arange(count)
    first, last = steps * size // count, ((steps + 1) * size - 1) // count
    return torch.minimum(
        first[:, None] + torch.arange(int((last - first).max()) + 1), last[:, None]
    )


RESIZES = [
    getattr(aten, name).vec
    for name in (
        *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
        *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
        *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
]


@form_each(*RESIZES)
def resize(op: Any, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    """Scale factors become output sizes wherever they sample the same positions."""
    *corners, scales = options
    if scales is not None and is_static(x.shape[2:]):
        exact = [n * scale for n, scale in zip(x.shape[2:], scales, strict=True)]
        if any(corners) or all(size == int(size) for size in exact):
            sizes, scales = [int(size) for size in exact], None
    if sizes is not None and same_shape(sizes, x.shape[2:]):
        return x
    return emit(op, x, sizes, *corners, scales)


def _register_resize_overload(vec: Any) -> None:
    def by_size(x: Tensor, sizes: Ints, *options: Any) -> Tensor:
        corners, scales = options[: -len(sizes)], list(options[-len(sizes) :])
        if any(corners) or not any(scales):
            return resize(vec, x, list(sizes), *corners, None)
        require(all(scales), "only some of its axes have a scale factor")
        if is_static(x.shape[2:]):
            scaled = [int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
            require(same_shape(scaled, sizes), "its scale factors do not give its sizes")
        return resize(vec, x, None, *corners, scales)

    FORMS[vec.overloadpacket.default] = by_size


for _op in RESIZES:
    _register_resize_overload(_op)


keep(aten.scaled_dot_product_attention.default)
