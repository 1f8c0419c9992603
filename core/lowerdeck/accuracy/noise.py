"""Estimates how much each rounding in a final graph adds to the noise of its outputs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.runs import Call, real_part
from lowerdeck.accuracy.sensitivity import observe_effects
from lowerdeck.formats.weights import WEIGHT, weight_position
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.quantize.weights import WEIGHT_FORMAT

ROUNDINGS = (ops.FAKE_QUANTIZE, ops.FAKE_QUANTIZE_ROWS)


def noise_shares(final: Editor, calls: Sequence[Call]) -> dict[Node, float]:
    """As shares of the outputs' power, for each quantize, and for each layer's weight."""
    layers = [user for n in final.graph.nodes if WEIGHT_FORMAT in n.meta for user in n.users]
    readers, found = defaultdict[Node, list[Node]](list), defaultdict[Node, float](float)
    for layer in layers:
        readers[arg(layer)] += [layer] * (weight_position(layer) == WEIGHT)
    effects: dict[Node, Tensor] = {}

    def add(node: Node, error: Tensor, effect: Tensor) -> None:
        found[node] += (error.square() * effect).nansum().item() / len(calls)

    def observe(node: Node, value: Tensor, effect: Tensor) -> None:
        call: Any = node.target
        if call in ROUNDINGS:
            add(node, (call(value, *node.args[1:]) - value).where(real_part(value), 0), effect)
        elif call is aten.embedding.default and node in layers:
            add(node, _weight_error(final, node).std(), effect)
        elif node in layers:
            effects[node] = effect  # Its input comes next.
        for layer in filter(effects.__contains__, readers.get(node, ())):
            call = layer.target
            error = call(value, _weight_error(final, layer), None, *layer.args[3:])
            add(layer, error, effects.pop(layer))

    roundings = (node for node in final.graph.nodes if node.target in ROUNDINGS)
    observe_effects(final, calls, {*layers, *readers, *roundings}, observe)
    return dict(found)


def _weight_error(final: Editor, layer: Node) -> Tensor:
    weight = arg(layer, weight_position(layer))
    integers, scale = (final.constants[arg(weight, at)] for at in (0, 1))
    return ops.DEQUANTIZE_CONSTANT(integers, scale, 0, 0).sub_(weight.meta["exact"])
