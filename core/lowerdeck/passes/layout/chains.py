"""Shortens each chain of reshapes and permutes to at most one permute."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, rank_of, shape_of
from lowerdeck.ir.shapes import is_static, same_shape

_RESHAPE, _PERMUTE = aten.reshape.default, aten.permute.default
_Run = tuple[int, int]  # a size, and its stride in the chain's source
Step = tuple[object, Sequence[int]]  # a reshape with its shape, or a permute with its order


@dataclass(frozen=True)
class _View:
    """A value as a strided view of `source`: its elements, in order, are the product of `runs`."""

    source: Node
    runs: tuple[_Run, ...]


def shorten_chains(editor: Editor, movable: Callable[[Node], bool]) -> bool:
    """Returns whether anything changed."""
    views: dict[Node, _View] = {}
    links = [n for n in editor.graph.nodes if n.target in (_RESHAPE, _PERMUTE) and movable(n)]
    members, changed = set(links), False
    for node in links:
        if not (is_static(shape_of(node)) and is_static(shape_of(arg(node)))):
            changed |= _merge_with_twin(editor, node, members)
        elif 0 not in shape_of(node):
            view = views.get(arg(node)) and _follow(views[arg(node)], node)
            views[node] = view or _follow(_whole(arg(node)), node) or _whole(node)
    moved: dict[Node, Node] = {}
    for node, view in views.items():
        inner = [u for u in node.users if u in views and views[u].source is view.source]
        if node._erased or len(inner) == len(node.users):
            continue
        source = moved.get(view.source, view.source)
        steps = _shortest(view.runs, shape_of(source), shape_of(node))
        if _cost(steps) < _cost(_own_steps(node, source, members)):
            result = source
            with editor.graph.inserting_before(node):
                for op, argument in steps:
                    make = editor.permute if op is _PERMUTE else editor.reshape
                    result = make(result, argument, node)
            node.replace_all_uses_with(result)
            editor.erase_unused(node)
            moved[node], changed = result, True
    return changed


def strided_dims(shape: Sequence[int], steps: Sequence[Step]) -> list[list[_Run]] | None:
    """Each dimension after the steps, as runs in a tensor of `shape`; None if they are no view."""
    runs = _joined([(math.prod(shape), 1)])
    for op, argument in steps:
        if op is _RESHAPE:
            shape = argument
        elif (dims := _split(runs, shape)) is not None:
            runs = _joined([run for axis in argument for run in dims[axis]])
            shape = [shape[axis] for axis in argument]
        elif list(argument) != sorted(argument):
            return None
    return _split(runs, shape)


def element_order(shape: Sequence[int], steps: Sequence[Step]) -> tuple[_Run, ...] | None:
    """The order in which the steps leave the elements. With at most one run, none has moved."""
    dims = strided_dims(shape, [*steps, (_RESHAPE, [math.prod(shape)])])
    return None if dims is None else tuple(dims[0])


def _merge_with_twin(editor: Editor, node: Node, members: set[Node]) -> bool:
    """With dynamic sizes, only a reshape of a reshape or a permute of a permute is merged."""
    before = arg(node)
    if before not in members or before.target is not node.target:
        return False
    if node.target is _PERMUTE:
        order = [arg(before, 1)[axis] for axis in arg(node, 1)]
        node.args, is_identity = (arg(before), order), order == sorted(order)
    else:
        node.update_arg(0, arg(before))
        is_identity = same_shape(shape_of(node), shape_of(arg(node)))
    editor.erase_unused(before)
    if is_identity:
        editor.replace(node, arg(node))
    return True


def _whole(node: Node) -> _View:
    return _View(node, _joined([(math.prod(shape_of(node)), 1)]))


def _follow(view: _View, node: Node) -> _View | None:
    if node.target is _RESHAPE:
        return view
    dims = _split(view.runs, shape_of(arg(node)))
    if dims is None:
        return None
    return _View(view.source, _joined([run for axis in arg(node, 1) for run in dims[axis]]))


def _joined(runs: Sequence[_Run]) -> tuple[_Run, ...]:
    merged: list[_Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged)


def _split(runs: Sequence[_Run], shape: Sequence[int]) -> list[list[_Run]] | None:
    """The runs that make up each dimension, or None if a dimension cuts a run unevenly."""
    pending, dims = list(runs[::-1]), []
    for left in shape:
        dim = []
        while left > 1:
            size, stride = pending.pop()
            if size > left and size % left == 0:
                pending.append((size // left, stride))
                size, stride = left, stride * (size // left)
            elif left % size:
                return None
            dim.append((size, stride))
            left //= size
        dims.append(dim)
    return dims


def _shortest(runs: Sequence[_Run], source: Sequence[int], result: Sequence[int]) -> list[Step]:
    """Steps from `source` to `result`, with the permute at the lowest rank that it can have."""
    if len(runs) <= 1:
        return [] if source == result else [(_RESHAPE, result)]
    options = [_permute_first(runs, source, result), _permute_last(runs, source, result)]
    found = [steps for steps in options if steps]
    if found:
        return min(found, key=lambda steps: (len(steps), _cost(steps)[2]))
    sizes = [size for size, _ in runs]
    return [*_permute_last(runs, source, sizes), (_RESHAPE, result)]


def _permute_first(
    runs: Sequence[_Run], source: Sequence[int], result: Sequence[int]
) -> list[Step]:
    strides = [math.prod(source[axis + 1 :]) for axis in range(len(source))]
    order = []
    for size, stride in runs:
        inside = [a for a, n in enumerate(source) if n > 1 and stride <= strides[a] < stride * size]
        if (
            not inside
            or math.prod(source[a] for a in inside) != size
            or strides[inside[-1]] != stride
        ):
            return []
        order += inside
    units = iter(axis for axis, size in enumerate(source) if size == 1)
    moving = iter(order)
    if len(source) == len(result) and [source[a] for a in order] == [n for n in result if n > 1]:
        return [(_PERMUTE, [next(moving if size > 1 else units) for size in result])]
    full = [next(moving if size > 1 else units) for size in source]
    return [(_PERMUTE, full), (_RESHAPE, result)]


def _permute_last(runs: Sequence[_Run], source: Sequence[int], result: Sequence[int]) -> list[Step]:
    dims = _split(runs, result)
    if dims is None or any(len(dim) > 1 for dim in dims):
        return []
    moving = iter(sorted((a for a, dim in enumerate(dims) if dim), key=lambda a: -dims[a][0][1]))
    stored = [next(moving) if dim else axis for axis, dim in enumerate(dims)]
    order = [stored.index(axis) for axis in range(len(result))]
    return [(_RESHAPE, [result[axis] for axis in stored]), (_PERMUTE, order)]


def _own_steps(node: Node, source: Node, members: set[Node]) -> list[Step]:
    """The steps that would disappear with `node`."""
    steps: list[Step] = []
    while node is not source and node in members and (not steps or len(node.users) == 1):
        steps.append((node.target, range(rank_of(node))))
        node = arg(node)
    return steps


def _cost(steps: Sequence[Step]) -> tuple[int, int, int]:
    ranks = [len(argument) for op, argument in steps if op is _PERMUTE]
    return len(ranks), len(steps), sum(ranks)
