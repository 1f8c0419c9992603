"""Cancels permutes across reshapes, such as the unsqueeze and the merge of a `repeat_interleave`.

Chains of reshapes and permutes link the regions of layout-blind ops. A chain is free if it leaves
the elements in their order. Freeing one fixes the order of the region at its end, which fixes the
orders that keep that region's other chains free, and so on. Such a plan is kept if it moves less.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_tensor, rank_of, shape_of, tensor_inputs
from lowerdeck.ir.shapes import inverse, is_static
from lowerdeck.passes.layout.chains import Step, element_order, strided_dims
from lowerdeck.passes.layout.regions import Movable, Region, regions

_RESHAPE, _PERMUTE = aten.reshape.default, aten.permute.default
# The new order of some regions, by their numbers.
_Plan = dict[int, tuple[int, ...]]


@dataclass(frozen=True)
class _End:
    """One end of a chain, and the steps that lead from its shape to the other end's."""

    region: int | None
    shape: tuple[int, ...]
    steps: tuple[Step, ...]

    def stored(self, plan: _Plan) -> tuple[list[int], list[Step]]:
        """The same shape and steps, for the tensor that the plan leaves at this end."""
        if self.region is None or self.region not in plan:
            return list(self.shape), list(self.steps)
        order = plan[self.region]
        return [self.shape[axis] for axis in order], [(_PERMUTE, inverse(order)), *self.steps]


@dataclass(frozen=True, eq=False)
class _Chain:
    source: Node
    start: _End
    finish: _End


def reorder_linked_regions(editor: Editor, movable: Movable) -> bool:
    """Returns whether anything changed. The chains that became free are yet to be shortened."""
    found = [nodes for nodes in regions(editor, movable) if all(map(_has_fixed_sizes, nodes))]
    links, done = _Links(list(_chains(editor, movable, found))), set[_Chain]()
    for seed in links.seeds():
        plan = links.spread(*seed)
        affected = links.affected_by(plan)
        if done.isdisjoint(affected) and _cost(affected, plan) < _cost(affected, {}):
            done.update(affected)
            for number, order in plan.items():
                Region(editor, found[number], movable).reorder(list(order))
    return bool(done)


def _has_fixed_sizes(node: Node) -> bool:
    shapes = [shape_of(each) for each in (node, *tensor_inputs(node))]
    return all(is_static(shape) and 0 not in shape for shape in shapes)


def _chains(editor: Editor, movable: Movable, found: list[list[Node]]) -> Iterator[_Chain]:
    """One for each operand that comes from another region, or from outside of any."""
    number = {node: index for index, nodes in enumerate(found) for node in nodes}

    def is_link(node: Node) -> bool:
        return node.target in (_RESHAPE, _PERMUTE) and movable(node) and _has_fixed_sizes(node)

    for user in [node for node in editor.graph.nodes if not is_link(node)]:
        for operand in tensor_inputs(user):
            source, links = operand, list[Node]()
            while is_link(source):
                source, links = arg(source), [source, *links]
            ends = number.get(source), number.get(user)
            if source in editor.constants or (not links and ends[0] == ends[1]):
                continue
            # An operand of a lower rank is broadcast.
            rank = rank_of(user if user in number and is_tensor(user) else operand)
            shape = (*[1] * (rank - rank_of(operand)), *shape_of(operand))
            forward = (*map(_step, links), (_RESHAPE, shape))
            backward = ((_RESHAPE, shape_of(operand)), *map(_undoing, reversed(links)))
            start = _End(ends[0], shape_of(source), forward)
            yield _Chain(source, start, _End(ends[1], shape, backward))


def _step(link: Node) -> Step:
    return link.target, arg(link, 1) if link.target is _PERMUTE else shape_of(link)


def _undoing(link: Node) -> Step:
    return link.target, inverse(arg(link, 1)) if link.target is _PERMUTE else shape_of(arg(link))


class _Links:
    def __init__(self, chains: list[_Chain]) -> None:
        self._chains = chains
        self._of_region: dict[int | None, list[_Chain]] = defaultdict(list)
        self._of_source: dict[Node, list[_Chain]] = defaultdict(list)
        for chain in chains:
            self._of_source[chain.source].append(chain)
            for end in (chain.start, chain.finish):
                self._of_region[end.region].append(chain)

    def seeds(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each order of one region that would free one of its chains."""
        costly = (chain for chain in self._chains if _cost([chain], {}))
        return list(dict.fromkeys(seed for chain in costly for seed in _freeing(chain, {})))

    def spread(self, region: int, order: tuple[int, ...]) -> _Plan:
        plan, waiting = {region: order}, [region]
        while waiting:
            for chain in self._of_region[waiting.pop()]:
                for other, its_order in _freeing(chain, plan):
                    plan[other] = its_order
                    waiting.append(other)
        return plan

    def affected_by(self, plan: _Plan) -> list[_Chain]:
        """With those from the same sources, which may keep a shared permute alive."""
        sources = dict.fromkeys(c.source for region in plan for c in self._of_region[region])
        return [chain for source in sources for chain in self._of_source[source]]


def _freeing(chain: _Chain, plan: _Plan) -> Iterator[tuple[int, tuple[int, ...]]]:
    """For an end that is not planned yet, the new order that makes the chain free, if any does."""
    for known, wanted in ((chain.start, chain.finish), (chain.finish, chain.start)):
        if wanted.region is None or wanted.region in plan:
            continue
        dims = strided_dims(*known.stored(plan))
        if dims is None or any(len(runs) > 1 for runs in dims):
            continue
        # A unit dimension stays behind its neighbour, with which it may be merged once expanded.
        strides = [math.inf]
        for runs in dims:
            strides.append(runs[0][1] if runs else strides[-1])
        order = sorted(range(len(dims)), key=lambda axis: -strides[axis + 1])
        if order != sorted(order):
            yield wanted.region, tuple(order)


def _cost(chains: Sequence[_Chain], plan: _Plan) -> int:
    """The elements that are moved, with equal permutes of one source counted once."""
    moved: dict[object, int] = {}
    for chain in chains:
        shape, steps = chain.start.stored(plan)
        if (region := chain.finish.region) is not None and region in plan:
            steps.append((_PERMUTE, plan[region]))
        runs = element_order(shape, steps)
        if runs is None:
            moved[chain] = math.prod(shape) * sum(op is _PERMUTE for op, _ in steps)
        elif len(runs) > 1:
            moved[chain.source, runs] = math.prod(shape)
    return sum(moved.values())
