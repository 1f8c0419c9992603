"""Finds the runs of kernel calls that can be made on a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from lowerdeck.errors import Refusal, require
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, map_nested, rank_of, shape_of
from lowerdeck.kernel_traits import KernelTraits
from lowerdeck.pte import calls
from lowerdeck.pte.strips import Cut, Rows, Scratch, Stage, Whole, Window

_LONGEST = 48


@dataclass(frozen=True)
class Link:
    """A call, with the rows of its result and of each operand that is cut."""

    node: Node
    rows: Rows
    window: Window
    operands: dict[Node, Rows]


def links_ending_at(order: Sequence[Node], end: int, traits: KernelTraits) -> Iterator[Link]:
    """Goes back from a call, for as long as nothing but later links reads a result."""
    last, seen = order[end], set[Node]()
    shape = shape_of(last) if is_tensor(last) else ()
    axis = next((at for at, size in enumerate(shape) if size > 1), None)
    if axis is None or not all(shape):
        return
    wanted: dict[Node, Rows | None] = {last: _rows(last, axis, shape[axis])}
    for node in reversed(order[max(end - _LONGEST, 0) : end + 1]):
        if node.target is calls.scratch and seen.issuperset(node.users):
            continue
        if not (rows := wanted.get(node)) or not (node is last or seen.issuperset(node.users)):
            return
        try:
            link = _link(node, rows, traits)
        except Refusal:
            return
        seen.add(node)
        for source in node.all_input_nodes:
            own = link.operands.get(source)
            wanted[source] = own if wanted.get(source, own) == own else None
        yield link


def _rows(node: Node, axis: int, count: int) -> Rows:
    return Rows(shape_of(node), dtype_of(node), axis, count)


def _link(node: Node, rows: Rows, traits: KernelTraits) -> Link:
    op, axis, count = node.target, rows.axis, rows.count
    if traits.window_of and (window := traits.window_of(node, axis)):
        require(rows.per_row == 1, "its rows are not those of its window")
        source = arg(node)
        return Link(node, rows, window, {source: _rows(source, axis, shape_of(source)[axis])})
    if op in traits.elementwise:
        axes = {x: axis - rank_of(node) + rank_of(x) for x in node.all_input_nodes if is_tensor(x)}
        axes = {x: at for x, at in axes.items() if at >= 0 and shape_of(x)[at] > 1}
        require(all(rank_of(x) == rank_of(node) for x in axes), "an operand may be a table")
    elif op in traits.permutes:
        axes = {arg(node): arg(node, 1)[axis] % rank_of(node)}
    elif op is aten.view_copy.default:
        shape, outer = shape_of(arg(node)), math.prod(rows.shape[:axis])
        fitting = (at for at, size in enumerate(shape) if size % count == 0)
        axes = {arg(node): at for at in fitting if math.prod(shape[:at]) == outer}
    else:
        require(op in (aten.cat.default, aten.slice_copy.Tensor), "it may read any row")
        along = arg(node, 1) if node.args[1:] else node.kwargs.get("dim", 0)
        require(along % rank_of(node) != axis, "it moves rows")  # type: ignore[operator]
        axes = dict.fromkeys(node.all_input_nodes, axis)
    require(axes, "no operand has its rows")
    return Link(node, rows, Window(), {x: _rows(x, at, count) for x, at in axes.items()})


def as_stages(links: Sequence[Link]) -> tuple[list[Stage], list[Node]]:
    """For links in the order of their calls. Also gives the values that they read from before."""
    inside, inputs = {link.node: at for at, link in enumerate(links)}, dict[Node, Whole]()

    def stage(link: Link) -> Stage:
        def value(x: Any) -> Any:
            if not isinstance(x, Node):
                return x
            if x.target is calls.scratch:
                return Scratch(arg(x))
            source = inside[x] if x in inside else inputs.setdefault(x, Whole(len(inputs)))
            return Cut(source, link.operands[x]) if x in link.operands else source

        node, cuts = link.node, list(map(value, link.operands))
        args, kwargs = map_nested(value, (node.args, node.kwargs))
        facts = node.meta.get(calls.IN_PLACE, False), node.meta.get("debug_handle")
        return Stage(node.target, args, kwargs, link.rows, cuts, link.window, *facts)

    return list(map(stage, links)), list(inputs)
