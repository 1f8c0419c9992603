"""Rules for ops that rearrange, pad or pick elements."""

import math
from typing import Any

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_openvino.builder import Builder, integers, type_of

MOVEMENT_RULES = rules = Rules()
_EDGES = {
    getattr(aten, f"{kind}_pad{rank}d").default: mode
    for kind, mode in (("reflection", "reflect"), ("replication", "edge"))
    for rank in (1, 2, 3)
}


@rules.add(aten.reshape.default)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    out.write(op, out.reshape(out.read(op.input), integers(op.output.shape), False))


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    out.write(op, out.transpose(out.read(op.input), integers(op.dims)))


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    bounds = (integers([each]) for each in (op.start, op.end, op.step, op.dim))
    out.write(op, out.slice(out.read(op.input), *bounds))


@rules.add(aten.flip.default)
def flip(op: Op, out: Builder) -> None:
    bounds = ([each] * len(op.dims) for each in (-1, np.iinfo(np.int32).min, -1))
    out.write(op, out.slice(out.read(op.input), *map(integers, bounds), integers(op.dims)))


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    op.ignore("size")
    out.write(op, out.broadcast(out.read(op.input), integers(op.output.shape)))


@rules.add(aten.repeat.default)
def repeat(op: Op, out: Builder) -> None:
    out.write(op, out.tile(out.read(op.input), integers(op.repeats)))


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    out.write(op, out.concat([out.read(each, op.output.dtype) for each in op.tensors], op.dim))


@rules.add(aten.constant_pad_nd.default, *_EDGES, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    mode = _EDGES.get(op.target, "constant")
    amounts = op.pad if mode == "constant" else op.padding
    require(min(amounts, default=0) >= 0, "it also crops")
    sides = map(integers, zip(*pad_pairs(op.input.rank, amounts), strict=True))
    fill = [np.array(op.value).astype(type_of(op.output.dtype))] if mode == "constant" else []
    out.write(op, out.pad(out.read(op.input), *sides, mode, *fill))


@rules.add(aten.embedding.default, aten.index_select.default, shares_scale=True)
def look_up(op: Op, out: Builder) -> None:
    axis, index = (0, op.indices) if op.target is aten.embedding.default else (op.dim, op.index)
    require(op.input.rank, "it picks from a scalar")
    picked = out.gather(out.read(op.input), out.read(index), integers(axis))
    out.write(op, out.reshape(picked, integers(op.output.shape), False))


@rules.add(aten.gather.default)
def gather(op: Op, out: Builder) -> None:
    axis, pairs = op.dim % max(op.input.rank, 1), zip(op.input.shape, op.index.shape, strict=False)
    is_whole = op.input.rank == op.index.rank > 0 and all(
        a == b for at, (a, b) in enumerate(pairs) if at != axis
    )
    require(is_whole, "OpenVINO's indices span the other dimensions wholly")
    out.write(op, out.gather_elements(out.read(op.input), out.read(op.index), axis))


@rules.add(aten.index_put.default)
def put(op: Op, out: Builder) -> None:
    """The indexed axes become one, along which whole rows are written or added."""
    indices, shape = op.indices, op.input.shape
    is_leading = all(each and each.dtype.itemsize >= 4 for each in indices)
    require(is_leading, "it is delegated for integer indices of the leading axes")
    require(op.output.dtype == torch.float32 or not op.accumulate, "it adds in float32 only")
    count, row = math.prod(shape[: len(indices)]), shape[len(indices) :]
    require(count < 2**24, "OpenVINO cannot count its rows exactly")
    at: Any = np.int32(0)
    for index, size in zip(indices, map(np.int32, shape), strict=False):
        own = out.read(index, torch.int32)
        own = out.select(out.less(own, np.int32(0)), out.add(own, size), own)
        at = out.add(out.multiply(at, size), own)
    picked = np.broadcast_shapes(*(tuple(each.shape) for each in indices))
    flat = integers([math.prod(picked), math.prod(row)])
    x = out.reshape(out.read(op.input), integers([count, -1]), False)
    values = out.broadcast(out.read(op.values), integers([1] * op.values.rank + [*picked, *row]))
    values = out.reshape(values, flat, False)
    if op.accumulate:
        at = out.broadcast(out.reshape(at, integers([-1, 1]), False), flat)
        x = out.scatter_elements_update(x, at, values, integers(0), "sum")
    else:
        x = out.scatter_update(x, out.reshape(at, integers([-1]), False), values, integers(0))
    out.write(op, out.reshape(x, integers(shape), False))
