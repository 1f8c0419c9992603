"""Which of a graph's values say how accurate it is, and which of those are a softmax's scores."""

import enum
from typing import Any

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, is_size, rank_of
from lowerdeck.ir.opsets import HEAVY, MOVEMENT
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import results, user_outputs

# What may come between a layer and its scores, such as a temperature or a soft cap.
_KEEPS_SCORES = (
    *(*MOVEMENT, *placement.CONVERSIONS, aten._to_copy.default, aten.log_softmax.int),
    *(aten.mul.Tensor, aten.div.Tensor, aten.tanh.default),
)
# The names that libraries give to a layer of scores.
_HEADS = ("classifier", "lm_head", "embed_out")


class Scores(enum.Enum):
    """Whether a value's last axis feeds a softmax. The graph of a regression looks the same."""

    NO, MAYBE, YES = range(3)


def layer_of_scores(value: Any) -> Node | None:
    """The linear layer whose results a value is, or whose first results it starts with."""
    node = value
    while isinstance(node, Node) and node.target in (*_KEEPS_SCORES, aten.cat.default):
        node = arg(node)[0] if node.target is aten.cat.default else arg(node)
    return node if isinstance(node, Node) and node.target is aten.linear.default else None


def scores_in(value: Any) -> Scores:
    if not ((layer := layer_of_scores(value)) and is_float(value) and rank_of(value)):
        return Scores.NO
    is_named = any(name in _HEADS for name in origin_of(layer).module.split("."))
    return Scores.YES if is_named or "log_softmax" in origin_of(value).op else Scores.MAYBE


def returned_values(editor: Editor) -> list[Any]:
    return user_outputs(editor.program, results(editor.graph))


def judged_values(editor: Editor) -> list[Node]:
    """The outputs, or what they are picked from where an `argmax` or a threshold comes last.

    A pick is either right or wholly wrong, which says little about a small gain.
    """
    returned = [x for x in returned_values(editor) if isinstance(x, Node)]
    early = set[Node]()
    for node in reversed(editor.graph.nodes):
        if ops.plain_op(node.target) in HEAVY or not early.isdisjoint(node.users):
            early.add(node)
    picked = set[Node]()
    for node in editor.graph.nodes:
        sources = [s for s in node.all_input_nodes if s not in editor.constants]
        picks = not (is_float(node) or is_size(node)) and any(map(is_float, sources))
        if node not in early and (picks or not picked.isdisjoint(sources)):
            picked.add(node)
    found = dict.fromkeys(returned or results(editor.graph))
    for node in reversed(editor.graph.nodes):
        if node in found and node in picked:
            found |= dict.fromkeys(node.all_input_nodes)
    return [n for n in found if is_float(n) and n not in picked and n.op == "call_function"]
