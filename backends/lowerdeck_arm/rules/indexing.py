"""Rules that pick or replace rows by indices which are known only at run time."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rules import Op, Rules, Value
from lowerdeck_arm.builder import Builder, like
from lowerdeck_arm.rules.arithmetic import clamp, plain, product
from lowerdeck_arm.tosa import Tensor, constant, scalar

INDEXING_RULES = rules = Rules()
_MOST_WRITES = 256


@rules.add(aten.index_select.default, shares_scale=True)
def index_select(op: Op, out: Builder) -> None:
    rows = _rows(out, out.read(op.input), op.dim, op.dim + 1)
    out.write(op, _gather(out, rows, out.read_indices(op.index)))


@rules.add(aten.embedding.default, shares_scale=True)
def embedding(op: Op, out: Builder) -> None:
    rows = _rows(out, out.read(op.weight), 0, 1)
    out.write(op, _gather(out, rows, out.read_indices(op.indices)))


@rules.add(aten.index.Tensor, shares_scale=True)
def index(op: Op, out: Builder) -> None:
    x, (first, end) = out.read(op.input), _indexed_axes(op.indices)
    rows = _rows(out, x, first, end)
    out.write(op, _gather(out, rows, _row_numbers(out, op.indices[first:end], x.shape[first:end])))


@rules.add(aten.index_put.default, shares_scale=True)
def index_put(op: Op, out: Builder) -> None:
    x, values, (first, end) = out.read(op.input), out.read(op.values), _indexed_axes(op.indices)
    rows = _rows(out, x, first, end)
    numbers = _row_numbers(out, op.indices[first:end], x.shape[first:end])
    (batch, count, depth), shape = rows.shape, (*x.shape[:first], *numbers.shape, *x.shape[end:])
    require(numbers.size <= _MOST_WRITES, "it has too many indices to look for repeats among")
    values = out.reshape(values, ((1,) * len(shape) + values.shape)[values.rank :])
    values = out.reshape(out.expand(values, shape), (batch, numbers.size, depth))
    if numbers.size > 1:
        rows = out.window(rows, 1, 0, count + numbers.size)
        numbers = _without_repeats(out, numbers, count)
    operands = [rows, _for_each_batch(out, numbers, rows), values]
    out.write(op, out.slice(out.add("SCATTER", operands, like(rows, rows.shape)), 1, 0, count))


def _without_repeats(out: Builder, numbers: Tensor, count: int) -> Tensor:
    """TOSA lets no index repeat. So all but the last of each go to spare rows, from `count` on."""
    size, column = numbers.size, out.reshape(numbers, (-1, 1))
    same = out.elementwise("EQUAL", column, out.reshape(numbers, (1, -1)), dtype=torch.bool)
    later = out.elementwise("LOGICAL_AND", same, constant(torch.ones(size, size).triu(1).bool()))
    overwritten = out.add("REDUCE_ANY", [later], like(later, (size, 1)), 1)
    spare = constant(torch.arange(count, count + size, dtype=torch.int32)[:, None])
    return out.elementwise("SELECT", overwritten, spare, column)


def _indexed_axes(indices: Sequence[Value | None]) -> tuple[int, int]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    kinds = {index.dtype for index in given.values()}
    require(kinds <= {torch.int32, torch.int64}, "it is indexed by a mask")
    require(any(index.data is None for index in given.values()), "its indices are constants")
    require(max(given) - min(given) < len(given), "its indexed axes are not neighbours")
    return min(given), max(given) + 1


def _rows(out: Builder, x: Tensor, first: int, end: int) -> Tensor:
    """`x` as [before, indexed, after]."""
    require(not out.profile.u55, "the U55 cannot gather or scatter")
    require(x.dtype != torch.bool, "TOSA cannot gather or scatter booleans")
    return out.reshape(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:end]), -1))


def _row_numbers(out: Builder, indices: Sequence[Value], sizes: Sequence[int]) -> Tensor:
    """One index into all of the indexed axes. A negative index counts from the end of its own."""
    numbers = None
    for value, size in zip(indices, sizes, strict=True):
        index, length = out.read_indices(value), scalar(size, torch.int32)
        if index.data is not None:
            index = constant(index.data % size)
        else:
            index = plain(out, "SUB", index, product(out, clamp(out, index, -1, 0), length))
        numbers = plain(out, "ADD", product(out, numbers, length), index) if numbers else index
    assert numbers is not None
    return out.reshape(numbers, torch.broadcast_shapes(*(value.shape for value in indices)))


def _for_each_batch(out: Builder, indices: Tensor, rows: Tensor) -> Tensor:
    return out.expand(out.reshape(indices, (1, -1)), (rows.shape[0], indices.size))


def _gather(out: Builder, rows: Tensor, indices: Tensor) -> Tensor:
    indices = _for_each_batch(out, indices, rows)
    return out.add("GATHER", [rows, indices], like(rows, (*indices.shape, rows.shape[2])))
