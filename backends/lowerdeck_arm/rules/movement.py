"""Rules for data movement."""

import math

import torch

from lowerdeck.errors import require
from lowerdeck.forms.movement import pad_pairs
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules
from lowerdeck_arm.builder import Builder, like, static

MOVEMENT_RULES = rules = Rules()
_MAX_JOINED = 64  # TOSA's 8K level


@rules.add(aten.reshape.default)
def reshape(op: Op, out: Builder) -> None:
    op.ignore("shape")
    out.write(op, out.read(op.input))


@rules.add(aten.slice.Tensor)
def slice_(op: Op, out: Builder) -> None:
    op.ignore("end")
    length = static(op.output.shape)[op.dim]
    require(length, "TOSA takes no empty tensor")
    out.write(op, out.slice(out.read(op.input), op.dim, op.start, length, op.step))


@rules.add(aten.expand.default)
def expand(op: Op, out: Builder) -> None:
    out.write(op, out.expand(out.read(op.input), op.size))


@rules.add(aten.repeat.default, shares_scale=True)
def repeat(op: Op, out: Builder) -> None:
    out.dtype_of(op.output)
    op.ignore("repeats")
    x = out.read(op.input)
    x = out.reshape(x, (1,) * (op.output.rank - x.rank) + x.shape)
    out.write(op, out.tile(x, static(op.output.shape)))


@rules.add(aten.cat.default, shares_scale=True)
def concatenate(op: Op, out: Builder) -> None:
    parts = [out.read(value) for value in op.tensors]
    while len(parts) > 1:
        groups = (parts[at : at + _MAX_JOINED] for at in range(0, len(parts), _MAX_JOINED))
        parts = [out.concatenate(group, op.dim) for group in groups]
    out.write(op, parts[0])


@rules.add(aten.constant_pad_nd.default, shares_scale=True)
def pad(op: Op, out: Builder) -> None:
    x, value = out.read(op.input), op.value
    if x.encoding:
        value = x.encoding.quantize(torch.tensor(value)).item()
    out.write(op, out.pad(x, pad_pairs(x.rank, op.pad), value))


@rules.add(aten.flip.default, shares_scale=True)
def flip(op: Op, out: Builder) -> None:
    x = out.read(op.input)
    require(not (out.profile.u55 and x.dtype == torch.int32), "the U55 cannot reverse int32")
    for dim in op.dims:
        # The U55 reverses only the height or the width, so make it the width.
        rows = out.reshape(x, (1, math.prod(x.shape[:dim]), x.shape[dim], -1))
        x = out.reshape(out.add("REVERSE", [rows], like(rows, rows.shape), 2), x.shape)
    out.write(op, x)
