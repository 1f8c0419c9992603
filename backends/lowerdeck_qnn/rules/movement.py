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
from lowerdeck.ir.marks import is_marked
from lowerdeck.ir.nodes import arg, aten, dtype_of
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_qnn.builder import Builder, computed, constant, limits
from lowerdeck_qnn.graph import Grid, Tensor
from lowerdeck_qnn.ops import LARGEST_POSITIONS
from lowerdeck_qnn.spans import SMALL_INTEGERS

MOVEMENT_RULES = rules = Rules()

_POSITIONS = (aten.argmax.default, aten.argmin.default, LARGEST_POSITIONS)
_CONSTANT_PADDING = 0
_CHANNELS_OUTERMOST = 1  # QNN calls this order CRD


def require_narrow(op: Op, *values: Value) -> None:
    """Indices aside, an int64 may hold more than the int32 that the HTP would make of it."""
    for value in () if is_marked(op.node, SMALL_INTEGERS) else values:
        fits = value.dtype != torch.int64 or value.data is not None or _was_narrow(value.node)
        require(fits, "the HTP has int64 only for indices")


def _was_narrow(node: Node) -> bool:
    node = _before_movement(node)
    if is_marked(node, SMALL_INTEGERS):
        return True
    if node.target is aten._to_copy.default:
        return dtype_of(arg(node)) in (torch.int32, torch.bool)
    return is_position(node)


def is_position(node: Node) -> bool:
    return _before_movement(node).target in _POSITIONS


def _before_movement(node: Node) -> Node:
    while node.target in MOVEMENT:
        node = arg(node)
    return node


# The runtime gives a channels-last input its logical sizes, over memory that is NHWC.
@rules.add(aten.reshape.default, ops.AS_STORED)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    require_narrow(op, op.input)
    source = out.read(op.input)
    if source.grid and len(source.shape) == 4 and source.shape[1] == 1:
        batch, _, height, width = source.shape
        if op.output.shape == (batch, height, width, 1) != source.shape:
            # The HTP reads a one-channel image with less DDR traffic through a transpose.
            source = out.transpose(source, ops.TO_CHANNELS_LAST)
    out.finish_op(op, source)


@rules.add(aten.permute.default)
def permute(op: Op, out: Builder) -> None:
    require_narrow(op, op.input)
    out.emit(op, "Transpose", [out.read(op.input)], perm=op.dims)


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    require_narrow(op, op.input)
    source = out.read(op.input)
    computed(op.output)
    ranges = np.array([(0, size, 1) for size in source.shape], np.int32)
    ranges[op.dim] = op.start, op.end, op.step
    if _loses_last_row(op, source.shape):
        # A gather of one column would become that slice again, so a spare one goes first.
        columns = constant(torch.arange(-1, op.end, dtype=torch.int32).abs())
        wider = source.shaped((*source.shape[:-1], op.end + 1))
        source = out.add("Gather", [source, columns], wider, axis=np.int32(len(ranges) - 1))
        ranges[-1] = 1, op.end + 1, 1
    out.emit(op, "StridedSlice", [source], ranges=ranges)


def _loses_last_row(op: Op, shape: Sequence[int]) -> bool:
    """The HTP's slice of the first quarter of short rows may spoil the last of an odd number."""
    *rows, width = shape
    is_quarter = (op.dim % len(shape), op.start, op.step, 4 * op.end) == (len(rows), 0, 1, width)
    return is_quarter and width in (4, 8, 16, 32, 64) and math.prod(rows) > 1 and rows[-1] % 2 == 1


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    op.ignore("size")
    require_narrow(op, op.input)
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
    require_narrow(op, *op.tensors)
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


@rules.add(
    aten.pixel_shuffle.default, aten.pixel_unshuffle.default, channels_last=True, shares_scale=True
)
def shuffle(op: Op, out: Builder) -> None:
    require_narrow(op, op.input)
    grows = op.target is aten.pixel_shuffle.default
    factor = op.upscale_factor if grows else op.downscale_factor
    kind, source = "DepthToSpace" if grows else "SpaceToDepth", out.read(op.input)
    out.emit(op, kind, [source], block_size=[factor, factor], mode=_CHANNELS_OUTERMOST)
