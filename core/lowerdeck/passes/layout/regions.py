"""Regions of ops that do not care about the order of dimensions, and so can run in another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg

from lowerdeck.forms.movement import pad_list, pad_pairs
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_random, is_tensor, rank_of, shape_of, tensor_inputs
from lowerdeck.ir.opsets import REDUCTIONS
from lowerdeck.ir.shapes import example_numel, inverse, same_size

Order = Sequence[int]
Movable = Callable[[Node], bool]
_PERMUTE = aten.permute.default


def _one_axis(axis: int, order: Order) -> Any:
    return order.index(axis)


def _axes(axes: Order, order: Order) -> Any:
    return sorted(order.index(axis) for axis in axes)


def _sizes(sizes: Order, order: Order) -> Any:
    return [sizes[axis] for axis in order]


def _padding(pad: Order, order: Order) -> Any:
    return pad_list(_sizes(pad_pairs(len(order), pad), order))  # type: ignore[arg-type]


# How the second argument of an op that names dimensions changes with the order.
RENUMBER: dict[Any, Callable[[Any, Order], Any]] = {
    aten.cat.default: _one_axis,
    aten.slice.Tensor: _one_axis,
    aten.flip.default: _axes,
    aten.expand.default: _sizes,
    aten.constant_pad_nd.default: _padding,
    **dict.fromkeys(REDUCTIONS, _axes),
}
# Elementwise ops that lack torch's `pointwise` tag.
_ELEMENTWISE = {
    *(aten.hardswish.default, aten._prelu_kernel.default, aten._to_copy.default),
    *(aten.log_sigmoid.default, aten.floor_divide.default, ops.FAKE_QUANTIZE),
}


def is_layout_blind(node: Node) -> bool:
    op = node.target
    if not (isinstance(op, OpOverload) and is_tensor(node) and rank_of(node) > 1):
        return False
    if op in RENUMBER or op in _ELEMENTWISE:
        return True
    return torch.Tag.pointwise in op.tags and not is_random(op) and not op._schema.is_mutable


def regions(editor: Editor, movable: Movable) -> Iterator[list[Node]]:
    """The connected sets of layout-blind ops of one rank, each in graph order."""
    pending = {n: i for i, n in enumerate(editor.graph.nodes) if is_layout_blind(n) and movable(n)}
    position = dict(pending)
    for start in position:
        if pending.pop(start, None) is None:
            continue
        region = [start]
        for node in region:
            for neighbour in (*node.all_input_nodes, *node.users):
                if neighbour in pending and rank_of(neighbour) == rank_of(node):
                    del pending[neighbour]
                    region.append(neighbour)
        yield sorted(region, key=position.__getitem__)


def _weight(shape: Sequence[Any], order: Order) -> int:
    """Elements moved. A permute of unit dimensions moves none, but is still worth removing."""
    moving = [axis for axis in order if not same_size(shape[axis], 1)]
    if moving == sorted(moving):
        return int(list(order) != sorted(order))
    return example_numel(shape)


class Region:
    """Reordering a region by `order` makes each of its values `old.permute(order)`."""

    def __init__(self, editor: Editor, nodes: list[Node], movable: Movable) -> None:
        self.editor, self.nodes, self.movable = editor, nodes, movable
        self.inside, self.rank = set(nodes), rank_of(nodes[0])
        sources = (s for node in nodes for s in tensor_inputs(node) if s not in self.inside)
        self.sources = [s for s in dict.fromkeys(sources) if not _is_single(s)]

    def improve(self) -> bool:
        exits = [user for node in self.nodes for user in node.users if self._is_permute(user)]
        orders = [inverse(arg(s, 1)) for s in self.sources if self._is_permute(s)]
        candidates = dict.fromkeys(map(tuple, orders + [arg(user, 1) for user in exits]))
        best = min(candidates, key=self._cost, default=None)
        if best is None or self._cost(best) >= self._cost(tuple(range(self.rank))):
            return False
        self.reorder(list(best))
        return True

    def _is_permute(self, node: Node) -> bool:
        return node.target is _PERMUTE and rank_of(node) == self.rank and self.movable(node)

    def _loops_back(self, user: Node) -> bool:
        """A permute between two of the region's own ops is there in any order."""
        return self._is_permute(user) and self.inside.issuperset(user.users)

    def _full_shape(self, node: Node) -> list[Any]:
        return [1] * (self.rank - rank_of(node)) + list(shape_of(node))

    def _cost(self, order: Order) -> int:
        unchanged, back, total = list(order) == sorted(order), inverse(order), 0
        for source in self.sources:
            if source in self.editor.constants:
                continue
            if not self._is_permute(source):
                total += _weight(self._full_shape(source), order)
            elif arg(source) in self.inside:
                continue
            elif not unchanged or self.inside.issuperset(source.users):
                total += _weight(shape_of(arg(source)), _sizes(arg(source, 1), order))
        for node in self.nodes:
            wanted = {
                tuple(arg(user, 1)) if self._is_permute(user) else tuple(range(self.rank))
                for user in node.users
                if user not in self.inside and not self._loops_back(user)
            }
            shape = _sizes(shape_of(node), order)
            total += sum(_weight(shape, _sizes(back, exit)) for exit in wanted)
        return total

    def reorder(self, order: list[int]) -> None:
        editor, back = self.editor, inverse(order)
        for node in self.nodes:
            editor.retype(node, _sizes(shape_of(node), order))
            if node.target in RENUMBER:
                node.update_arg(1, RENUMBER[node.target](arg(node, 1), order))
            outside = [user for user in node.users if user not in self.inside]
            for user in outside:
                if self._is_permute(user):
                    user.update_arg(1, _sizes(back, arg(user, 1)))
            if others := [user for user in outside if not self._is_permute(user)]:
                with editor.graph.inserting_before(node.next):
                    restored = editor.permute(node, back, node)
                for user in others:
                    user.replace_input_with(node, restored)
        # One source's replacement may be another source, so all are swapped at once.
        swaps: dict[Node, Node] = {}
        for source in self.sources:
            first = min(user for user in source.users if user in self.inside)
            with editor.graph.inserting_before(first):
                swaps[source] = self._reordered(source, order, first)
        for node in self.nodes:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda s: swaps.get(s, s))
        for source in self.sources:
            editor.erase_unused(source)
        for user in [user for node in self.nodes for user in node.users]:
            if self._is_permute(user) and arg(user, 1) == sorted(arg(user, 1)):
                editor.replace(user, arg(user))

    def _reordered(self, source: Node, order: Order, like: Node) -> Node:
        """A lower-rank operand gets its full rank first, so that it broadcasts as it did."""
        editor, shape = self.editor, self._full_shape(source)
        if source in editor.constants:
            return editor.constant(
                editor.constants[source].reshape(shape).permute(*order).contiguous()
            )
        if self._is_permute(source):
            return editor.permute(arg(source), _sizes(arg(source, 1), order), like)
        if rank_of(source) < self.rank:
            source = editor.reshape(source, shape, like)
        return editor.permute(source, order, like)


def _is_single(node: Node) -> bool:
    return all(same_size(size, 1) for size in shape_of(node))
