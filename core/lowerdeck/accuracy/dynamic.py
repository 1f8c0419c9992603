"""Chooses dynamic quantization for a transformer's linear layers, on a target that has it.

A transformer's activations have outliers that differ from token to token. A range for each row,
found as it runs, keeps them, with the same weights and about the same time.
"""

from torch.fx import Node

from lowerdeck.accuracy.costs import BUDGET, Choice, Costs
from lowerdeck.formats.schemes import FP32
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.ops import plain_op
from lowerdeck.ir.opsets import LAYERS, NORMS
from lowerdeck.ir.origin import origin_of
from lowerdeck.pipeline.cost_model import operations
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.islands import in_integers


def dynamic_formats(pipeline: Pipeline) -> dict[str, str]:
    """The `precision` for that, by op. It is empty for any other model or target."""
    target, nodes = pipeline.targets.main, pipeline.final.graph.nodes
    own = target.schemes[0]
    dynamic = next(
        (x for x in target.named_schemes if x.dynamic and x.weights == own.weights), None
    )
    layers, products = (
        [node for node in nodes if node.target is op and in_integers(node)]
        for op in (aten.linear.default, aten.matmul.default)
    )
    is_transformer = any(
        n.target in (*NORMS, aten.softmax.int) for n in pipeline.canonical.graph.nodes
    )
    is_most = 2 * sum(map(operations, layers)) > sum(map(operations, filter(_is_layer, nodes)))
    if not (dynamic and is_transformer and is_most):
        return {}
    in_float: Choice = dict.fromkeys(map(origin_of, products), FP32)
    fits = Costs(pipeline.final).of(in_float).is_within(BUDGET)
    formats = dict.fromkeys(map(_kind, products if fits else ()), "float")
    return formats | dict.fromkeys(map(_kind, layers), dynamic.name)


def _is_layer(node: Node) -> bool:
    return plain_op(node.target) in LAYERS


def _kind(node: Node) -> str:
    """The model's op without its overload, such as "aten.linear"."""
    return origin_of(node).op.rpartition(".")[0]
