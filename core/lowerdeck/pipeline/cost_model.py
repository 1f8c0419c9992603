"""Estimates each op's share of a model's arithmetic."""

import math
from collections import Counter

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.nodes import arg, aten, leaves, shape_of, tensor_inputs
from lowerdeck.ir.ops import plain_op
from lowerdeck.ir.opsets import RECURRENT
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import example_numel, example_size


def work_shares(canonical: ExportedProgram) -> dict[str, float]:
    """By the names of the model's ops, at the example's sizes. The shares add up to 1."""
    work = work_by_op(canonical)
    return {name: amount / (work.total() or 1) for name, amount in work.items()}


def work_by_op(canonical: ExportedProgram) -> Counter[str]:
    work = Counter[str]()
    for node in filter(placement.is_op, canonical.graph.nodes):
        work[origin_of(node).name] += operations(node)
    return work


def operations(node: Node) -> int:
    """Multiply-adds for a layer, and for anything else the elements of its largest tensor."""
    values = [value for value in leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    written = sum(example_numel(value.shape) for value in values)
    if plain_op(node.target) is aten.convolution.default:
        positions = example_numel(shape_of(arg(node))) if arg(node, 6) else written
        return positions * example_numel(shape_of(arg(node, 1))[1:])
    if node.target in (aten.linear.default, aten.matmul.default):
        return written * example_size(shape_of(arg(node))[-1])
    if node.target in RECURRENT:
        weights = sum(math.prod(shape_of(weight)) for weight in arg(node, 2))
        return weights * example_numel(shape_of(arg(node))[:-1])
    if node.target in (aten.embedding.default, aten.index_select.default, aten.slice.Tensor):
        return written
    return max([written, *(example_numel(shape_of(source)) for source in tensor_inputs(node))])
