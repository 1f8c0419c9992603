"""Rules for ops that rearrange, pad or pick elements."""

import numpy as np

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
    (index, *others), shape = op.indices, op.input.shape
    is_rows = index and not others and index.rank == 1 and index.dtype.itemsize >= 4
    require(is_rows, "it is delegated for whole rows, by one vector of indices")
    rows, dtype = out.read(index), type_of(index.dtype)
    rows = out.select(out.less(rows, dtype(0)), out.add(rows, dtype(shape[0])), rows)
    values = out.broadcast(out.read(op.values), integers([*index.shape, *shape[1:]]))
    out.write(op, out.scatter_update(out.read(op.input), rows, values, integers(0)))
