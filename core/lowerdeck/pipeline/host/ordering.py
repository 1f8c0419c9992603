"""Orders the independent calls of a host graph for the least memory at the peak."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.ir.nodes import is_random
from lowerdeck.ir.program import user_inputs
from lowerdeck.ir.regions import MARKERS
from lowerdeck.pipeline.host.usage import Usage

# A beam search: so many partial orders are kept, and each goes on with so many of its ready calls.
_BEAM, _CHOICES = 8, 4


class _Partial(NamedTuple):
    peak: int
    held: int
    done: int  # a bit for each call
    ready: tuple[int, ...]
    trail: Any  # the last call's number, and the trail before it


def order_for_least_memory(program: ExportedProgram) -> None:
    """Shapes must be static. The order changes only if that lowers the peak."""
    nodes = list(program.graph.nodes)
    if any(map(_has_its_place, nodes)):
        return
    usage = Usage(nodes, user_inputs(program))
    order = _Search(usage).best()
    if order != usage.calls and usage.peak(order) < usage.peak(usage.calls):
        for node in order:
            nodes[-1].prepend(node)


def _has_its_place(node: Node) -> bool:
    writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    return writes or node.target in MARKERS or is_random(node.target)


class _Search:
    def __init__(self, usage: Usage) -> None:
        self._usage, varying = usage, set(usage.inputs)
        for node in usage.calls:
            varying.update([node] * (not varying.isdisjoint(node.all_input_nodes)))
        # Scratch memory and what is made of constants wait until they are needed.
        self._calls = [node for node in usage.calls if node in varying]
        self._number = {node: at for at, node in enumerate(self._calls)}
        self._needs = [self._bits(node.all_input_nodes) for node in self._calls]
        # What is returned is read by bit 0 past the calls, which is never done.
        self._readers = {
            node: self._bits(readers) | any(x.op == "output" for x in readers) << len(self._calls)
            for node, readers in usage.readers.items()
            if node in varying
        }

    def _bits(self, nodes: Any) -> int:
        return sum(1 << self._number[node] for node in nodes if node in self._number)

    def best(self) -> list[Node]:
        held = self._usage.held_before([])[0]
        ready = tuple(at for at, needs in enumerate(self._needs) if not needs)
        beam = [_Partial(held, held, 0, ready, None)]
        for _ in self._calls:
            found = sorted(
                (x for each in beam for x in self._next(each)), key=operator.itemgetter(0, 1)
            )
            beam = list({each.done: each for each in reversed(found)}.values())
            beam = sorted(beam, key=operator.itemgetter(0, 1, 2))[:_BEAM]
        chosen, trail = [], beam[0].trail
        while trail:
            at, trail = trail
            chosen.append(self._calls[at])
        order: dict[Node, None] = {}
        for node in [*reversed(chosen), *self._usage.calls]:
            self._add(node, order)
        return list(order)

    def _next(self, partial: _Partial) -> Iterator[_Partial]:
        usage = self._usage
        for at in partial.ready[:_CHOICES]:
            node, done = self._calls[at], partial.done | 1 << at
            most = partial.held + usage.bytes.get(node, 0)
            owners = (x for x in (node, *usage.sources(node)) if x in self._readers)
            freed = sum(usage.bytes[x] for x in owners if not self._readers[x] & ~done)
            users = (self._number[user] for user in node.users if user in self._number)
            # What has just become ready comes first, so that one branch can be finished.
            fresh = sorted(user for user in users if not self._needs[user] & ~done)
            ready = (*fresh, *(each for each in partial.ready if each != at))
            yield _Partial(max(partial.peak, most), most - freed, done, ready, (at, partial.trail))

    def _add(self, node: Node, order: dict[Node, None]) -> None:
        if node not in order and node.op == "call_function":
            for source in node.all_input_nodes:
                self._add(source, order)
            order[node] = None
