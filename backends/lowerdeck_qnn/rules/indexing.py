"""QNN's rules for ops that read or write at positions which are computed at run time."""

import itertools
import math

import numpy as np
import torch

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_qnn.builder import Builder, computed, constant
from lowerdeck_qnn.graph import Tensor
from lowerdeck_qnn.ops import LARGEST_POSITIONS
from lowerdeck_qnn.rules.layers import require_float
from lowerdeck_qnn.rules.movement import broadcast, require_narrow

INDEXING_RULES = rules = Rules()


@rules.add(LARGEST_POSITIONS)
def largest_positions(op: Op, out: Builder) -> None:
    source, result = out.read(op.input), computed(op.output)
    rows = out.reshape(source, [math.prod(source.shape[:-1]), source.shape[-1]])
    shape = (rows.shape[0], op.k)
    positions = result.shaped(shape)
    out.add("TopK", [rows], rows.shaped(shape), k=op.k)
    out.calls[-1].outputs.append(positions)
    out.define(op, out.reshape(positions, result.shape))


@rules.add(aten.scatter.src, shares_scale=True)
def scatter(op: Op, out: Builder) -> None:
    require_float(op)
    source, index, values = map(out.read, (op.input, op.index, op.src))
    require(index.shape == values.shape, "the HTP needs an index for each value")
    axis = op.dim % len(source.shape)
    out.emit(op, "ScatterElements", [source, index, values], axis=axis)


@rules.add(aten.grid_sampler_2d.default, channels_last=True)
def grid_sample(op: Op, out: Builder) -> None:
    require(not op.output.encoding, "an integer grid would blur the positions")
    # QNN numbers the modes as PyTorch does.
    modes = {"mode": op.interpolation_mode, "padding_mode": op.padding_mode}
    inputs = [out.read(op.input), out.read(op.grid)]
    out.emit(op, "GridSample", inputs, align_corners=bool(op.align_corners), **modes)


@rules.add(aten.index_select.default, shares_scale=True)
def index_select(op: Op, out: Builder) -> None:
    require_narrow(op, op.input)
    out.emit(op, "Gather", [out.read(op.input), out.read(op.index)], axis=np.int32(op.dim))


@rules.add(aten.embedding.default, shares_scale=True)
def embedding(op: Op, out: Builder) -> None:
    require_narrow(op, op.weight)
    table, indices, result = out.read(op.weight), out.read(op.indices), computed(op.output)
    indices = out.reshape(indices, [math.prod(indices.shape)])
    rows = result.shaped([*indices.shape, table.shape[1]])
    out.finish_op(op, out.add("Gather", [table, indices], rows, axis=np.int32(0)))


@rules.add(aten.gather.default, shares_scale=True)
def gather(op: Op, out: Builder) -> None:
    require_narrow(op, op.input)
    source, indices = out.read(op.input), out.read(op.index)
    out.emit(op, "GatherElements", [source, indices], axis=op.dim % len(source.shape))


@rules.add(aten.index_put.default, shares_scale=True)
def put(op: Op, out: Builder) -> None:
    require(op.input.dtype.is_floating_point, "the HTP scatters floats only")
    given = list(itertools.dropwhile(lambda index: index is None, op.indices))
    adjacent = all(i and i.dtype in (torch.int32, torch.int64) for i in given)
    require(adjacent, "the HTP scatters by integer indices into adjacent dimensions only")
    require(not (op.accumulate and op.output.encoding), "the HTP accumulates in fp16 only")
    source, depth = out.read(op.input), len(op.indices)
    whole, rest = source.shape[: depth - len(given)], source.shape[depth:]
    picked = tuple(torch.broadcast_shapes(*(index.shape for index in given)))
    written, times = (*whole, *picked, *rest) or (1,), math.prod(whole)
    count = times * math.prod(picked)
    # Listing the positions on the axes before the indexed ones spares turning the whole tensor.
    columns = [
        constant(torch.from_numpy(at.reshape(-1, 1).repeat(count // times, 0)))
        for at in np.indices(whole)
    ]
    for index, size in zip(given, source.shape[len(whole) :], strict=False):
        row = broadcast(out, _from_start(out, out.read(index), size), picked or (1,))
        rows = broadcast(out, out.reshape(row, [count // times]), [times, count // times])
        columns.append(out.reshape(rows, [count, 1]))
    indices = columns[0]
    if depth > 1:
        indices = out.add("Concat", columns, indices.shaped([count, depth]), axis=1)
    require(op.values.rank <= len(written), "its values have too many dimensions")
    values = out.reshape(broadcast(out, out.read(op.values), written), [count, *rest])
    out.emit(op, "ScatterNd", [source, indices, values], reduction=int(op.accumulate))


def _from_start(out: Builder, index: Tensor, size: int) -> Tensor:
    """PyTorch counts a negative index from the end."""
    if index.data is not None:
        return constant(torch.from_numpy(index.data % size))
    zero, length = (constant(torch.tensor([n])) for n in (0, size))
    negative = out.add("ElementWiseLess", [index, zero], Tensor(index.shape, "bool"))
    wrapped = out.add("ElementWiseAdd", [index, length], index.shaped(index.shape))
    return out.add("ElementWiseSelect", [negative, wrapped, index], index.shaped(index.shape))
