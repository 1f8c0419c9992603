"""Finds attention masks, whose huge negative entries mean "leave out" and are not real values."""

from torch import Tensor
from torch.fx import Graph, Node

from lowerdeck.ir.nodes import arg, aten, is_float
from lowerdeck.ir.opsets import MOVEMENT

# Models mask with -inf, the lowest float, -1e9 or -1e4. Real scores are nowhere near.
MASKED_BELOW = -5000.0
# A masked score this far below the lowest real one gets under 0.001 of the attention.
MARGIN = 7.0
_CARRIERS = {
    *MOVEMENT,
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.where.self, aten.cat.default),
    *(aten.clamp.default, aten.maximum.default, aten.minimum.default, aten._to_copy.default),
}


def softmax_feeders(graph: Graph) -> dict[Node, list[Node]]:
    """The values that could carry a mask, each with the softmax inputs that it reaches."""
    feeders: dict[Node, list[Node]] = {}
    for op in (aten.softmax.int, aten.log_softmax.int):
        for softmax in graph.find_nodes(op="call_function", target=op):
            scores = arg(softmax)
            stack = [scores]
            while stack:
                node = stack.pop()
                if scores not in feeders.setdefault(node, []):
                    feeders[node].append(scores)
                    if node.target in _CARRIERS:
                        stack += filter(is_float, node.all_input_nodes)
    return feeders


def without_mask(values: Tensor) -> Tensor:
    return values[values > MASKED_BELOW]
