"""Estimates what wider formats add to a program's size and time, and holds them to a budget."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.schemes import FP32, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import shape_of
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.shapes import example_numel
from lowerdeck.pipeline.cost_model import operations
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.weights import WEIGHT_FORMAT

Choice = Mapping[Origin, Scheme]


@dataclass(frozen=True)
class Growth:
    """What is added to the weights' bytes and to the time, as shares of the plain program's."""

    size: float
    time: float

    def is_within(self, budget: "Growth") -> bool:
        return self.size <= budget.size and self.time <= budget.time


# What mending may add without being asked.
BUDGET = Growth(0.15, 0.25)


class Costs:
    """The estimated size and time of one final graph."""

    def __init__(self, final: Editor) -> None:
        self._ops: dict[Origin, list[Node]] = {}
        for node in filter(placement.is_op, final.graph.nodes):
            self._ops.setdefault(origin_of(node), []).append(node)
        every = [node for nodes in self._ops.values() for node in nodes]
        # A weight that several ops read is stored once.
        self.bits = sum({weight_of(node): _size(node) for node in every}.values()) or 1
        self._time = sum(_time(node, scheme_of(node)) for node in every) or 1

    def of(self, choice: Choice) -> Growth:
        pairs = [(node, to) for origin, to in choice.items() for node in self._ops.get(origin, ())]
        size = sum(_added_size(node, to) for node, to in pairs)
        time = sum(max(_time(node, to) - _time(node, scheme_of(node)), 0) for node, to in pairs)
        return Growth(size / self.bits, time / self._time)


def compiled_cost(pipeline: Pipeline) -> tuple[int, int]:
    """The bytes that the vendor's compiler makes, and its cycles where it gives them."""
    delegates = pipeline.plan.delegates.values()
    data = {key: len(x) for each in delegates for key, x in each.named_data.items()}
    size = sum(len(each.blob) for each in delegates) + sum(data.values())
    return size, sum(each.cost.get("cycles", 0) for each in delegates)


def compiled_growth(before: tuple[int, int], after: tuple[int, int]) -> Growth:
    return Growth(*(new / old - 1 if old else 0 for old, new in zip(before, after, strict=True)))


def _size(node: Node) -> float:
    weight = weight_of(node)
    return _bits_in(weight, weight.meta[WEIGHT_FORMAT]) if weight else 0


def _added_size(node: Node, scheme: Scheme) -> float:
    if (weight := weight_of(node)) is None:
        return 0
    wider = _bits_in(weight, scheme.weights or Weights(scheme.width[2]))
    # The other readers of a shared weight keep it as it is.
    return wider - _size(node) * (len(weight.users) == 1) if wider > _size(node) else 0


def _bits_in(weight: Node, kind: Weights) -> float:
    scales = 8 * kind.scale_dtype.itemsize / kind.block_size * (kind.granularity == "block")
    return example_numel(shape_of(weight)) * (kind.bits + scales)


def _time(node: Node, scheme: Scheme) -> float:
    return operations(node) * scheme.width[1]


def weight_of(node: Node) -> Node | None:
    return next((each for each in node.all_input_nodes if WEIGHT_FORMAT in each.meta), None)


def scheme_of(node: Node) -> Scheme:
    """The host computes in fp32."""
    return placement.scheme_of(node) if placement.on_target(node) else FP32
