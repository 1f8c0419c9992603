"""How much memory the values of a host graph take, and when."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from lowerdeck.ir.nodes import arg, aten, leaves
from lowerdeck.pte import calls

_ALIASES = (aten.view_copy.default, operator.getitem, calls.part)


class Usage:
    """All shapes must be static. Constants and buffers count for nothing."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Node]) -> None:
        self.calls = [node for node in nodes if node.op == "call_function"]
        self.owner: dict[Node, Node] = {}  # the node whose memory each one is in
        for node in nodes:
            self.owner[node] = self.owner[arg(node)] if node.target in _ALIASES else node
        own = [*inputs, *(node for node in self.calls if self.owner[node] is node)]
        self.bytes = {node: bytes_of(node) for node in own}
        self.inputs = inputs
        self.readers: dict[Node, set[Node]] = {node: set() for node in own}
        for node in nodes:
            for source in self.sources(node):
                self.readers[source].add(node)

    def sources(self, node: Node) -> list[Node]:
        owners = dict.fromkeys(self.owner[each] for each in node.all_input_nodes)
        return [each for each in owners if each in self.bytes]

    def held_before(self, order: Sequence[Node]) -> list[int]:
        """The bytes that are in use before each call."""
        left = {node: len(readers) for node, readers in self.readers.items()}
        found = [sum(self.bytes[each] for each in self.inputs if left[each])]
        for node in order:
            found.append(found[-1] + self.bytes.get(node, 0) * bool(left.get(node)))
            for source in self.sources(node):
                left[source] -= 1
                found[-1] -= self.bytes[source] * (not left[source])
        return found

    def peak(self, order: Sequence[Node]) -> int:
        pairs = zip(order, self.held_before(order), strict=False)
        return max((held + self.bytes.get(node, 0) for node, held in pairs), default=0)


def bytes_of(node: Node) -> int:
    tensors = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return sum(x.numel() * x.dtype.itemsize for x in tensors)
