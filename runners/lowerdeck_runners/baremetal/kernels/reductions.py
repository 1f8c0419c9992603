"""Reductions, ranking, softmax and normalization."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck_runners.baremetal.code import Code
from lowerdeck_runners.baremetal.kernels.elementwise import apply
from lowerdeck_runners.baremetal.kernels.table import SUFFIXES, aten, float_type, working_type
from lowerdeck_runners.baremetal.tensors import Tensor

Dims = int | Sequence[int] | None
_LARGEST, _SMALLEST, _SMALLEST_OR_NAN = 1, 0, -1  # ld_ranking.largest


def _lanes(code: Code, x: Tensor, dims: Dims) -> Tensor:
    """`x` with `dims`, or with all dimensions if there are none, joined as the last one."""
    listed = [dims] if isinstance(dims, int) else dims
    gone = sorted(dim % x.ndim for dim in listed) if listed and x.ndim else range(x.ndim)
    kept = [dim for dim in range(x.ndim) if dim not in gone]
    shape = [*(x.shape[dim] for dim in kept), math.prod(x.shape[dim] for dim in gone)]
    return code.reshaped(x.permute([*kept, *gone]), shape)


def _per_lane(out: Tensor, lanes: Tensor) -> Tensor:
    return out.reshape([*lanes.shape[:-1], 1])


def _reduce(code: Code, name: str, x: Tensor, dims: Dims, out: Tensor, options: Any = None) -> None:
    dtype = torch.bool if name == "any" else working_type(out.dtype)
    lanes = _lanes(code, code.typed(x, dtype), dims)
    with code.result(out, dtype) as result:
        function, each = f"ld_{name}_{SUFFIXES[dtype]}", _per_lane(result, lanes)
        code.walk(function, each, lanes, options=options, shape=lanes.shape, lanes=True)


def _over_dims(name: str, code: Code, x: Tensor, dims: Dims, *rest: Any) -> None:
    _reduce(code, name, x, dims, rest[-1])


def _over_all(name: str, code: Code, x: Tensor, *rest: Any) -> None:
    _reduce(code, name, x, None, rest[-1])


for _name, _with_dims, _without in (
    ("sum", ["sum.IntList_out"], []),
    ("mean", ["mean.out"], ["mean.dtype_out"]),
    ("prod", ["prod.int_out"], ["prod.out"]),
    ("amax", ["amax.out"], ["max.unary_out"]),
    ("amin", ["amin.out"], ["min.unary_out"]),
    ("any", ["any.out"], ["any.all_out"]),
):
    aten(*_with_dims, functions=f"ld_{_name}_*")(functools.partial(_over_dims, _name))
    aten(*_without, functions=f"ld_{_name}_*")(functools.partial(_over_all, _name))


@aten("any.dims_out", functions="ld_any_u8")
def any_of(code: Code, x: Tensor, dims: Dims, keepdim: bool, out: Tensor) -> None:
    if dims == []:  # Unlike the other reductions, this one then reduces nothing.
        code.copy(out, code.typed(x, torch.bool))
    else:
        _reduce(code, "any", x, dims, out)


@aten("var.correction_out", "var.out", functions="ld_variance_f32")
def variance(code: Code, x: Tensor, dims: Dims, correction: Any, keep: bool, out: Tensor) -> None:
    degrees = x.numel // max(out.numel, 1) - (1 if correction is None else correction)
    _reduce(code, "variance", x, dims, out, code.declare("float", [max(degrees, 0)]))


def _last(x: Tensor, dim: int) -> Tensor:
    return x.view(torch.movedim, dim, -1) if x.ndim else x.reshape([1])


def _scan(name: str, code: Code, x: Tensor, dim: int, option: Any, out: Tensor) -> None:
    dtype = working_type(out.dtype)
    with code.result(out, dtype) as result:
        operands = _last(result, dim), _last(code.typed(x, dtype), dim)
        code.walk(f"ld_{name}_{SUFFIXES[dtype]}", *operands, lanes=True)


for _name, _kernel in (
    ("cumsum", "cumsum"),
    ("softmax", "_softmax"),
    ("log_softmax", "_log_softmax"),
):
    aten(f"{_kernel}.out", functions=f"ld_{_name}_*")(functools.partial(_scan, _name))


def _rank(code: Code, lanes: Tensor, order: int, values: Tensor, positions: Tensor) -> None:
    """The last dimension of the outputs is shorter than the lanes, which the C function knows."""
    dtype, count = working_type(lanes.dtype), values.shape[-1]
    if not values.numel:
        return
    with code.result(values, dtype) as best:
        first, second = (
            Tensor(x.memory, x.offset, x.dtype, lanes.shape, x.strides) for x in (best, positions)
        )
        options = code.declare("ld_ranking", [(count, order)])
        function = f"ld_rank_{SUFFIXES[dtype]}"
        code.walk(function, first, code.typed(lanes, dtype), second, options=options, lanes=True)


@aten("topk.values", functions="ld_rank_*")
def top_k(code: Code, x: Tensor, k: int, dim: int, largest: bool, _: bool, *outs: Tensor) -> None:
    order = _LARGEST if largest else _SMALLEST
    _rank(code, _last(x, dim), order, *(_last(out, dim) for out in outs))


def _extreme(order: int, code: Code, x: Tensor, dim: int | None, _: bool, *outs: Tensor) -> None:
    lanes = _lanes(code, x, dim)
    values = outs[0] if len(outs) == 2 else code.scratch(outs[0].shape, working_type(x.dtype))
    _rank(code, lanes, order, _per_lane(values, lanes), _per_lane(outs[-1], lanes))


aten("argmax.out", "max.dim_max", functions="ld_rank_*")(functools.partial(_extreme, _LARGEST))
aten("argmin.out", "min.dim_min", functions="ld_rank_*")(
    functools.partial(_extreme, _SMALLEST_OR_NAN)
)

_NORMALIZES = "ld_normalize_f32 ld_mul_f32 ld_add_f32"


def _normalize(
    code: Code, x: Tensor, affine: Sequence[Tensor | None], eps: float, outs: Sequence[Tensor]
) -> None:
    """The outputs are the result, and a mean and a reciprocal deviation for each lane."""
    dtype, count = float_type(x.dtype), outs[1].numel
    if not x.numel:
        return
    with (
        code.result(outs[0], dtype, dense=True) as result,
        code.result(outs[1], dtype, dense=True) as mean,
        code.result(outs[2], dtype, dense=True) as gain,
    ):
        operands = [t.reshape([count, -1]) for t in (result, code.dense(x, dtype), mean, gain)]
        code.walk("ld_normalize_f32", *operands, options=code.declare("float", [eps]), lanes=True)
        for name, operand in zip(("mul", "add"), affine, strict=True):
            if operand:
                apply(code, name, result, result, operand)


@aten("native_layer_norm.out", functions=_NORMALIZES)
def layer_norm(code: Code, x: Tensor, _: Any, w: Any, b: Any, eps: float, *outs: Tensor) -> None:
    _normalize(code, x, (w, b), eps, outs)


@aten("native_group_norm.out", functions=_NORMALIZES)
def group_norm(code: Code, x: Tensor, w: Any, b: Any, *rest: Any) -> None:
    _normalize(code, x, [t and t.along(1, x.ndim) for t in (w, b)], rest[-4], rest[-3:])


@aten(
    "_native_batch_norm_legit_no_training.out",
    functions="ld_rsqrt_f32 ld_add_f32 ld_sub_f32 ld_mul_f32",
)
def batch_norm(
    code: Code,
    x: Tensor,
    w: Any,
    b: Any,
    mean: Tensor,
    var: Tensor,
    _: float,
    eps: float,
    *outs: Tensor,
) -> None:
    dtype = float_type(x.dtype)
    gain = code.scratch(var.shape, dtype)
    apply(code, "add", gain, var, eps)
    apply(code, "rsqrt", gain, gain)
    if w:
        apply(code, "mul", gain, gain, w)
    with code.result(outs[0], dtype) as result:
        apply(code, "sub", result, x, mean.along(1, x.ndim))
        apply(code, "mul", result, result, gain.along(1, x.ndim))
        if b:
            apply(code, "add", result, result, b.along(1, x.ndim))
