"""Follows an axis of channels through the ops that treat all channels alike."""

import math
from typing import Any

from torch.fx import Node

from lowerdeck.ir.nodes import arg, aten, shape_of
from lowerdeck.ir.shapes import same_size


def kept_axes(node: Node) -> dict[int, int]:
    """For an op that moves, picks or averages rows: where each axis that stays whole goes."""
    op = node.target
    if op not in _ROW_OPS:
        return {}
    before, after = shape_of(arg(node)), shape_of(node)
    if op is aten.permute.default:
        return {axis: at for at, axis in enumerate(arg(node, 1))}
    if op is aten.reshape.default:
        return {
            axis: at
            for axis in range(len(before))
            for at in range(len(after))
            if _starts_alike(before[axis:], after[at:])
        }
    if op is aten.mean.dim:
        others = [axis for axis in range(len(before)) if axis not in arg(node, 1)]
        return {axis: axis if arg(node, 2) else at for at, axis in enumerate(others)}
    if op is aten.expand.default:
        added = len(after) - len(before)
        return {a: a + added for a, size in enumerate(before) if same_size(size, after[a + added])}
    return {axis: axis for axis in range(len(before)) if axis != arg(node, 1) % len(before)}


def _starts_alike(first: Any, second: Any) -> bool:
    return same_size(first[0], second[0]) and same_size(math.prod(first), math.prod(second))


_ROW_OPS = (
    aten.permute.default,
    aten.reshape.default,
    aten.mean.dim,
    aten.expand.default,
    aten.slice.Tensor,
    aten.index_select.default,
)
