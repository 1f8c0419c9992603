"""Convolution, matrix products and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.errors import require
from lowerdeck.forms.layers import per_axis
from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.kernels.elementwise import apply
from lowerdeck_runners.baremetal.kernels.table import SUFFIXES, aten, float_type, working_type
from lowerdeck_runners.baremetal.tensors import Tensor

Ints = Sequence[int]
_PRODUCTS = "ld_copy_4 ld_multiply_add_*"


def _add_product(code: Code, out: Tensor, a: Tensor, b: Tensor) -> None:
    """Each row is a dot product, so a constant operand is stored with that dimension dense."""
    rows, columns = (
        code.dense(x, out.dtype) if x.is_constant else code.typed(x, out.dtype)
        for x in (a, b.view(torch.transpose, -1, -2))
    )
    spread = [x.view(torch.unsqueeze, dim) for x, dim in ((out, -1), (rows, -2), (columns, -3))]
    shape = [*out.shape, a.shape[-1]]
    code.walk(f"ld_multiply_add_{SUFFIXES[out.dtype]}", *spread, shape=shape, lanes=True)


@aten("mm.out", "bmm.out", functions=_PRODUCTS)
def matmul(code: Code, a: Tensor, b: Tensor, out: Tensor) -> None:
    addmm(code, None, a, b, 0, 1, out)


@aten("linear.out", functions=_PRODUCTS)
def linear(code: Code, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    x, out = (t if t.ndim > 1 else t.reshape([1, t.numel]) for t in (x, out))
    addmm(code, bias, x, weight.view(torch.t), 1, 1, out)


@aten("addmm.out", functions=_PRODUCTS)
def addmm(
    code: Code, bias: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float, out: Tensor
) -> None:
    dtype = working_type(out.dtype)
    if alpha != 1:
        scaled = code.scratch(a.shape, dtype)
        apply(code, "mul", scaled, a, alpha)
        a = scaled
    with code.result(out, dtype) as result:
        if bias and beta not in (0, 1):
            apply(code, "mul", result, bias, beta)
        else:
            code.copy(result, bias if bias and beta else 0)
        _add_product(code, result, a, b)


@aten("convolution.out", functions="ld_copy_4 ld_convolution_f32")
def convolution(
    code: Code,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    out: Tensor,
) -> None:
    dtype, spatial = float_type(out.dtype), weight.ndim - 2
    require(x.ndim == weight.ndim and spatial <= 3, "it takes batches of 1-D to 3-D images")
    x, weight = code.typed(x, dtype), code.typed(weight, dtype)
    with code.result(out, dtype) as result:
        code.copy(result, bias.along(1, x.ndim) if bias else 0)
        if not (out.numel and x.numel):
            return
        outs, ins = out.shape[1] // groups, x.shape[1] // groups
        to, of, taps = result.steps, x.steps, weight.steps
        per_out, per_in = (taps[1], taps[0]) if transposed else (taps[0], taps[1])
        channels = [
            (x.shape[0], (to[0], of[0], 0)),
            (groups, (to[1] * outs, of[1] * ins, taps[0] * weight.shape[0] // groups)),
            (outs, (to[1], 0, per_out)),
            (ins, (0, of[1], per_in)),
        ]
        coarse, fine = (x, out) if transposed else (out, x)
        options = [per_axis(values, spatial) for values in (stride, padding, dilation)]
        steps = zip(to[2:], of[2:], taps[2:], strict=True)
        sizes = (t.shape[2:] for t in (coarse, fine, weight))
        space = [*zip(*sizes, *options, steps, strict=True)]
        space += [(1, 1, 1, 1, 0, 1, (0, 0, 0))] * (3 - spatial)
        layer = code.declare("ld_convolution", [(transposed, channels, space)])
        code.call("ld_convolution_f32", layer, result, x, weight)


def _pool(code: Code, x: Tensor, out: Tensor, window: Sequence[Ints], *averaging: int) -> str:
    """`window` is the kernel, stride, padding and dilation."""
    kernel, stride, *rest = window
    options = [per_axis(values, 2) for values in (kernel, stride or kernel, *rest)]
    axes = zip(x.shape[-2:], out.shape[-2:], *options, strict=True)
    return code.declare("ld_pool", [(math.prod(x.shape[:-2]), *axes, *(averaging or (0, 0)))])


@aten("max_pool2d_with_indices.out", functions="ld_max_pool_f32")
def max_pool(code: Code, x: Tensor, *arguments: Any) -> None:
    *window, _, out, indices = arguments
    # float32 holds the narrow integers exactly.
    dtype = torch.float32 if x.dtype.itemsize <= 2 else float_type(x.dtype)
    with (
        code.result(out, dtype, dense=True) as result,
        code.result(indices, torch.int64, dense=True) as positions,
    ):
        pool = _pool(code, x, out, window)
        code.call("ld_max_pool_f32", pool, result, positions, code.dense(x, dtype))


def _average(code: Code, x: Tensor, out: Tensor, pool: str) -> None:
    dtype = float_type(x.dtype)
    with code.result(out, dtype, dense=True) as result:
        code.call("ld_average_pool_f32", pool, result, code.dense(x, dtype))


@aten("avg_pool2d.out", functions="ld_average_pool_f32")
def average_pool(code: Code, x: Tensor, *arguments: Any) -> None:
    *window, _, counts_padding, divisor, out = arguments
    _average(code, x, out, _pool(code, x, out, [*window, [1]], counts_padding, divisor or 0))


@aten("_adaptive_avg_pool2d.out", functions="ld_average_pool_f32")
def adaptive_average_pool(code: Code, x: Tensor, size: Ints, out: Tensor) -> None:
    _average(code, x, out, _pool(code, x, out, [[0]] * 4))
