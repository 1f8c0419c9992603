"""QNN's rules for ops that move data and compute nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_qnn.builder import Builder, computed, constant, limits
from lowerdeck_qnn.graph import Grid, Tensor

MOVEMENT_RULES = rules = Rules()

_POSITIONS = (aten.argmax.default, aten.argmin.default)
_CONSTANT_PADDING = 0


def require_narrow(*values: Value) -> None:
    """Indices aside, an int64 may hold more than the int32 that the HTP would make of it."""
    for value in values:
        fits = value.dtype != torch.int64 or value.data is not None or _is_position(value.node)
        require(fits, "the HTP has int64 only for indices")


def _is_position(node: Node) -> bool:
    while node.target in MOVEMENT:
        node = arg(node)
    return node.target in _POSITIONS


# The runtime gives a channels-last input its logical sizes, over memory that is NHWC.
@rules.add(aten.reshape.default, ops.AS_STORED)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    require_narrow(op.input)
    source = out.read(op.input)
    if source.grid and len(source.shape) == 4 and source.shape[1] == 1:
        batch, _, height, width = source.shape
        if op.output.shape == (batch, height, width, 1) != source.shape:
            # The HTP reads a one-channel image with less DDR traffic through a transpose.
            source = out.transpose(source, ops.TO_CHANNELS_LAST)
    out.finish_op(op, source)


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    out.emit(op, "Transpose", [out.read(op.input)], perm=op.dims)


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    source = out.read(op.input)
    computed(op.output)
    ranges = np.array([(0, size, 1) for size in source.shape], np.int32)
    ranges[op.dim] = op.start, op.end, op.step
    out.emit(op, "StridedSlice", [source], ranges=ranges)


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    op.ignore("size")
    require_narrow(op.input)
    out.define(op, broadcast(out, out.read(op.input), computed(op.output).shape))


def broadcast(out: Builder, source: Tensor, shape: Sequence[int]) -> Tensor:
    source = out.reshape(source, (1,) * (len(shape) - len(source.shape)) + source.shape)
    times = [new // old for new, old in zip(shape, source.shape, strict=True)]
    if source.dtype == "bool" and max(times) > 1:
        return out.add("Tile", [source], source.shaped(shape), multiples=times)
    # The HTP drops a Tile before arithmetic, even if no other operand has the whole shape.
    for axis in (axis for axis, count in enumerate(times) if count > 1):
        grown = source.shaped((*shape[: axis + 1], *source.shape[axis + 1 :]))
        first = constant(torch.zeros(shape[axis], dtype=torch.int32))
        source = out.add("Gather", [source, first], grown, axis=np.int32(axis))
    return source


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    require_narrow(*op.tensors)
    out.emit(op, "Concat", [out.read(part) for part in op.tensors], axis=op.dim)


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    require(op.input.dtype.is_floating_point, "the HTP pads floats only")
    source, value = out.fenced(out.read(op.input), "Pad"), float(op.value)
    if isinstance(source.grid, Grid):
        steps = op.output.encoding.quantize(torch.tensor(value))
        filler: Any = np.int32(steps.item())
    else:
        require(abs(value) <= limits(source)[1], "its padding value is too large for fp16")
        filler = value
    *amounts, (before, after) = pad_pairs(op.input.rank, op.pad)
    options = {"scheme": _CONSTANT_PADDING, "pad_constant_value": filler}
    if before or not after:
        out.emit(op, "Pad", [source], pad_amount=[*amounts, [before, after]], **options)
        return
    # Padding only the end of the last axis scrambles many shapes, so one filler goes in front.
    size = source.shape[-1]
    shifted = source.shaped((*computed(op.output).shape[:-1], size + 1))
    out.add("Pad", [source], shifted, pad_amount=[*amounts, [1, 0]], **options)
    order = constant(torch.tensor([*range(1, size + 1), *[0] * after]))
    out.emit(op, "Gather", [shifted, order], axis=np.int32(len(amounts)))


@rules.add(aten.index_select.default, shares_scale=True)
def index_select(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    out.emit(op, "Gather", [out.read(op.input), out.read(op.index)], axis=np.int32(op.dim))


@rules.add(aten.embedding.default, shares_scale=True)
def embedding(op: Op, out: Builder) -> None:
    require_narrow(op.weight)
    table, indices, result = out.read(op.weight), out.read(op.indices), computed(op.output)
    indices = out.reshape(indices, [math.prod(indices.shape)])
    rows = result.shaped([*indices.shape, table.shape[1]])
    out.finish_op(op, out.add("Gather", [table, indices], rows, axis=np.int32(0)))


@rules.add(aten.gather.default, shares_scale=True)
def gather(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    source, indices = out.read(op.input), out.read(op.index)
    out.emit(op, "GatherElements", [source, indices], axis=op.dim % len(source.shape))


@rules.add(aten.index_put.default, shares_scale=True)
def put(op: Op, out: Builder) -> None:
    require(op.input.dtype.is_floating_point, "the HTP scatters floats only")
    leading = all(i and i.dtype in (torch.int32, torch.int64) for i in op.indices)
    require(leading, "the HTP scatters by integer indices into the leading dimensions only")
    require(not (op.accumulate and op.output.encoding), "the HTP accumulates in fp16 only")
    source, depth = out.read(op.input), len(op.indices)
    picked = tuple(torch.broadcast_shapes(*(index.shape for index in op.indices))) or (1,)
    count, rest = math.prod(picked), source.shape[depth:]
    columns = [
        out.reshape(broadcast(out, _from_start(out, out.read(index), size), picked), [count, 1])
        for index, size in zip(op.indices, source.shape, strict=False)
    ]
    indices = columns[0]
    if depth > 1:
        indices = out.add("Concat", columns, indices.shaped([count, depth]), axis=1)
    require(op.values.rank <= len(picked + rest), "its values have too many dimensions")
    values = out.reshape(broadcast(out, out.read(op.values), picked + rest), [count, *rest])
    out.emit(op, "ScatterNd", [source, indices, values], reduction=int(op.accumulate))


def _from_start(out: Builder, index: Tensor, size: int) -> Tensor:
    """PyTorch counts a negative index from the end."""
    if index.data is not None:
        return constant(torch.from_numpy(index.data % size))
    zero, length = (constant(torch.tensor([n])) for n in (0, size))
    negative = out.add("ElementWiseLess", [index, zero], Tensor(index.shape, "bool"))
    wrapped = out.add("ElementWiseAdd", [index, length], index.shaped(index.shape))
    return out.add("ElementWiseSelect", [negative, wrapped, index], index.shaped(index.shape))
