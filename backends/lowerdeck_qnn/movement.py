"""QNN's rules for ops that move data and compute nothing."""

import numpy as np
import torch
from torch.fx import Node

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import MOVEMENT, arg, aten, dtype_of
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_qnn.builder import Builder, computed, limits
from lowerdeck_qnn.graph import Grid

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
    out.finish_op(op, out.read(op.input))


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
    source, sizes = out.read(op.input), computed(op.output).shape
    times = [new // old for new, old in zip(sizes, source.shape, strict=True)]
    out.emit(op, "Tile", [source], multiples=times)


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    require_narrow(*op.tensors)
    out.emit(op, "Concat", [out.read(part) for part in op.tensors], axis=op.dim)


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    require(op.input.dtype.is_floating_point, "the HTP pads floats only")
    source, value = out.read(op.input), float(op.value)
    if isinstance(source.grid, Grid):
        steps = op.output.encoding.quantize(torch.tensor(value))
        filler = np.int32(steps.item())
    else:
        require(abs(value) <= limits(source)[1], "its padding value is too large for fp16")
        filler = value
    amounts = pad_pairs(op.input.rank, op.pad)
    scheme = _CONSTANT_PADDING
    out.emit(op, "Pad", [source], scheme=scheme, pad_amount=amounts, pad_constant_value=filler)


@rules.add(aten.index_select.default, shares_scale=True)
def index_select(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    out.emit(op, "Gather", [out.read(op.input), out.read(op.index)], axis=np.int32(op.dim))


@rules.add(aten.embedding.default, shares_scale=True)
def embedding(op: Op, out: Builder) -> None:
    require_narrow(op.weight)
    table, indices, result = out.read(op.weight), out.read(op.indices), computed(op.output)
    indices = out.reshape(indices, [int(np.prod(indices.shape))])
    rows = result.shaped([*indices.shape, table.shape[1]])
    out.finish_op(op, out.add("Gather", [table, indices], rows, axis=np.int32(0)))


@rules.add(aten.gather.default, shares_scale=True)
def gather(op: Op, out: Builder) -> None:
    require_narrow(op.input)
    source, indices = out.read(op.input), out.read(op.index)
    out.emit(op, "GatherElements", [source, indices], axis=op.dim % len(source.shape))
