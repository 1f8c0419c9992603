"""Rules for sums, extremes and rankings."""

import math

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_openvino.builder import Builder, integers, is_guarded
from lowerdeck_openvino.compiler import Tensor
from lowerdeck_openvino.rules.elementwise import as_bool, require_float

REDUCTION_RULES = rules = Rules()
_SUMS = {aten.mean.dim: "reduce_mean", aten.sum.dim_IntList: "reduce_sum"}
_EXTREMES = {aten.amax.default: "reduce_max", aten.amin.default: "reduce_min"}
_LOGIC = {aten.any.dim: "reduce_logical_or", aten.all.dim: "reduce_logical_and"}


@rules.add(*_SUMS)
def sum_or_mean(op: Op, out: Builder) -> None:
    require_float(op)
    op.ignore("dtype")
    x = out.read(op.input, torch.float32)
    out.write(op, getattr(out, _SUMS[op.target])(x, integers(op.dim or ()), op.keepdim))


@rules.add(*_EXTREMES)
def extreme(op: Op, out: Builder) -> None:
    require(op.input.dtype != torch.bool, "OpenVINO cannot order booleans")
    x, axes = out.read(op.input), (integers(op.dim), op.keepdim)
    found = getattr(out, _EXTREMES[op.target])(x, *axes)
    if op.input.dtype.is_floating_point:  # OpenVINO's own drops a NaN.
        found = out.select(out.reduce_logical_or(out.is_nan(x), *axes), np.float32("nan"), found)
    out.write(op, found)


@rules.add(*_LOGIC)
def any_or_all(op: Op, out: Builder) -> None:
    require(op.input.rank and op.output.dtype == torch.bool, "it has no axes, or gives bytes")
    function = getattr(out, _LOGIC[op.target])
    out.write(op, function(as_bool(out, op.input), integers([op.dim]), op.keepdim))


@rules.add(aten.cumsum.default)
def cumulative_sum(op: Op, out: Builder) -> None:
    require_float(op)
    require(op.input.rank, "it has no axes")
    op.ignore("dtype")
    out.write(op, out.cum_sum(out.read(op.input, torch.float32), integers(op.dim)))


def _ranked(op: Op, out: Builder, x: Tensor, count: int, axis: int, most: bool) -> list[Tensor]:
    """The values and their positions. Of a tie, the first comes first."""
    keys = x
    if is_guarded(op):  # To PyTorch a NaN is the largest, and for `argmin` the least.
        largest, end = (
            float(np.finfo(np.float32).max),
            -1 if op.target is aten.argmin.default else 1,
        )
        keys = out.select(out.is_nan(x), np.float32(end * np.inf), out.clamp(x, -largest, largest))
    found = out.topk(keys, integers(count), axis, "max" if most else "min", "value", "i64", True)
    positions = Tensor(found.call, 1)
    return [found if keys is x else out.gather_elements(x, positions, axis), positions]


def _ordered(op: Op, out: Builder) -> Tensor:
    require(op.input.rank and op.input.dtype != torch.bool, "it is a scalar, or booleans")
    return out.read(op.input)


@rules.add(aten.argmax.default, aten.argmin.default)
def position_of_extreme(op: Op, out: Builder) -> None:
    op.ignore("keepdim")
    x = _ordered(op, out)
    x = out.reshape(x, integers([math.prod(op.input.shape)]), False) if op.dim is None else x
    _, positions = _ranked(op, out, x, 1, op.dim or 0, op.target is aten.argmax.default)
    out.write(op, out.reshape(positions, integers(op.output.shape), False))


@rules.add(aten.topk.default)
def top_k(op: Op, out: Builder) -> None:
    op.ignore("sorted")
    out.write(op, *_ranked(op, out, _ordered(op, out), op.k, op.dim, op.largest))


@rules.add(aten.sort.default)
def sort(op: Op, out: Builder) -> None:
    x = _ordered(op, out)
    out.write(op, *_ranked(op, out, x, op.input.shape[op.dim], op.dim, op.descending))
