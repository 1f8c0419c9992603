"""On a target that also has float, keeps cheap ops in float where integers would gain nothing."""

import enum

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import is_float
from lowerdeck.ir.opsets import HEAVY, MOVEMENT
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.quantize.masks import softmax_feeders
from lowerdeck.quantize.placer import Placer


class _Source(enum.IntEnum):
    """The least integer-like thing that a value is made from."""

    INTEGER = 0
    MODEL_INPUT = 1
    FLOAT = 2


def in_integers(node: Node) -> bool:
    return placement.on_target(node) and placement.scheme_of(node).activations is not None


def keep_cheap_ops_float(placer: Placer) -> None:
    """An op between float neighbours would add a conversion and its noise, and save no time."""
    graph, constants = placer.editor.graph, placer.editor.constants
    feeders = softmax_feeders(graph)
    source: dict[Node, _Source] = {}
    for node in graph.nodes:
        if node in constants or not is_float(node):
            continue
        if node.target is ops.FAKE_QUANTIZE or (
            in_integers(node) and ops.plain_op(node.target) in HEAVY
        ):
            source[node] = _Source.INTEGER
        elif in_integers(node):
            source[node] = max(source.get(s, _Source.INTEGER) for s in node.all_input_nodes)
        else:
            source[node] = _Source.MODEL_INPUT if node.op == "placeholder" else _Source.FLOAT
    for node in reversed(graph.nodes):
        if not (placement.is_op(node) and in_integers(node) and node in source):
            continue
        if ops.plain_op(node.target) in HEAVY or treatment_of(node).precision:
            continue
        last = placement.last_fused(node)
        integer_users = [in_integers(u) or u.target is ops.FAKE_QUANTIZE for u in last.users]
        if node.target in MOVEMENT:
            wasted = source[node] > _Source.INTEGER and not all(integer_users)
        elif any(integer_users):
            wasted = False
        else:
            feeds_float_op = any(user.op != "output" for user in last.users)
            threshold = _Source.MODEL_INPUT if feeds_float_op else _Source.FLOAT
            wasted = source[node] >= threshold or last in feeders
        if wasted:
            _demote(placer, node)


def _demote(placer: Placer, node: Node) -> None:
    own = placement.scheme_of(node)
    for scheme in placer.schemes(node) if placer.targets.of(own).keeps_cheap_ops_float else ():
        is_float_here = scheme.activations is None and scheme.on_fallback == own.on_fallback
        if is_float_here and placer.refusal(node, scheme) is None:
            placement.put_on_target(node, scheme)
            return
