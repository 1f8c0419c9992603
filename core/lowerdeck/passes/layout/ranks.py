"""Brings ops on tensors of higher rank down to rank 5, which is the most that some targets take.

Each is wrapped in reshapes, and those between two such ops cancel. A tensor of high rank is then
left only where the host reads or writes it, and the host reshapes without copying.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.forms import FORMS
from lowerdeck.ir.axes import (
    joined_for_broadcast,
    joined_for_reduction,
)
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_tensor, shape_of
from lowerdeck.ir.opsets import REDUCTIONS
from lowerdeck.ir.shapes import Shape, same_size
from lowerdeck.ir.tracer import Tracer, result_of
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.rewrites.movement import around, cat_at_lower_rank, slice_at_lower_rank

MAX_RANK = 5


def lower_ranks(editor: Editor) -> None:
    tracer = Tracer(editor, FORMS)
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and _is_high(node) and not treatment_of(node).keep_on_host:
            function = _rewrite_of(node.target)
            # An op that cannot be brought down stays, and goes to the host for its rank.
            with contextlib.suppress(Refusal):
                if function is not None:
                    editor.replace(node, tracer.expand(node, function)[0])
    for node in editor.graph.find_nodes(op="call_function", target=aten.reshape.default):
        while arg(node).target is aten.reshape.default and _is_high(arg(node)):
            node.update_arg(0, arg(arg(node)))
    editor.remove_dead_code()


def _is_high(node: Node) -> bool:
    return is_tensor(node) and len(shape_of(node)) > MAX_RANK


def _rewrite_of(op: Any) -> Callable[..., Tensor] | None:
    whole: dict[Any, Callable[..., Tensor]] = {
        aten.permute.default: _permute,
        aten.slice.Tensor: slice_at_lower_rank,
        aten.cat.default: cat_at_lower_rank,
        aten.expand.default: _expand,
    }
    if op in whole:
        return whole[op]
    if op in REDUCTIONS:
        function: Any = _reduce
    elif op in (aten.softmax.int, aten.log_softmax.int):
        function = _softmax
    elif op is aten.matmul.default:
        function = _matmul
    elif torch.Tag.pointwise in getattr(op, "tags", ()) or op is aten._to_copy.default:
        function = _pointwise
    else:
        return None
    return functools.update_wrapper(functools.partial(function, op), function)


def _joined(shapes: Sequence[Shape], rank: int) -> list[list[Any]]:
    joined = joined_for_broadcast(shapes, rank)
    require(len(joined[0]) <= MAX_RANK, "too few dimensions can be joined")
    return joined


def _pointwise(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    shape = result_of(op, *args, **kwargs).shape
    shapes = iter(_joined([x.shape for x in args if isinstance(x, Tensor)], len(shape)))
    operands = [x.reshape(next(shapes)) if isinstance(x, Tensor) else x for x in args]
    return op(*operands, **kwargs).reshape(shape)


def _expand(x: Tensor, shape: Shape, **_: Any) -> Tensor:
    small, large = _joined([x.shape, shape], len(shape))
    return x.reshape(small).expand(large).reshape(shape)


def _reduce(op: Any, x: Tensor, dims: list[int], keepdim: bool, **options: Any) -> Tensor:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    large, axes = joined_for_reduction(x.shape, dims)
    require(len(large) <= MAX_RANK, "too few dimensions can be joined")
    return op(x.reshape(large), axes, True, **options).reshape(shape)


def _softmax(op: Any, x: Tensor, dim: int, dtype: None) -> Tensor:
    return op(around(x, dim), 1).reshape(x.shape)


def _matmul(op: Any, a: Tensor, b: Tensor) -> Tensor:
    first, second = _joined([a.shape[:-2], b.shape[:-2]], a.ndim - 2)
    product = a.reshape(*first, *a.shape[-2:]) @ b.reshape(*second, *b.shape[-2:])
    return product.reshape(result_of(op, a, b).shape)


def _permute(x: Tensor, order: list[int]) -> Tensor:
    """Bring one run of dimensions after another to its place, each by a swap at rank 4."""
    sizes, placed = list(x.shape), 0
    wanted = [axis for axis in order if not same_size(sizes[axis], 1)]
    current = sorted(wanted)
    while placed < len(wanted):
        start = end = current.index(wanted[placed])
        while end < len(current) and current[end] == wanted[placed + end - start]:
            end += 1
        parts = [current[:placed], current[placed:start], current[start:end], current[end:]]
        if parts[1]:
            x = x.reshape([math.prod(sizes[axis] for axis in part) for part in parts])
            x = x.transpose(1, 2)
        current, placed = parts[0] + parts[2] + parts[1] + parts[3], placed + end - start
    return x.reshape([sizes[axis] for axis in order])
