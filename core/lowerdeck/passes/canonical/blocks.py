"""Takes the ops out of `no_grad` and `autocast` blocks, which export keeps as graphs apart."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lowerdeck.ir.nodes import arg, leaves

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled


def inline_idle_blocks(module: GraphModule) -> bool:
    """Inline the blocks that change no result. Returns whether an active `autocast` is left."""
    # The inner graphs are shared with the user's program, so they are read and never changed.
    while blocks := list(filter(_is_idle, module.graph.nodes)):
        for node in blocks:
            _inline(module, node, body_at=4 if node.target is _AUTOCAST else 1)
    return bool(module.graph.find_nodes(op="call_function", target=_AUTOCAST))


def _is_idle(node: Node) -> bool:
    if node.target is _AUTOCAST:
        return not (arg(node) == "cpu" and arg(node, 2))
    return node.target is _GRAD_MODE


def _inline(module: GraphModule, node: Node, body_at: int) -> None:
    holder, *operands = node.args[body_at:]
    assert isinstance(holder, Node)
    graph, body = module.graph, getattr(module, str(holder.target))
    values: dict[Node, Any] = dict(
        zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)
    )
    with graph.inserting_before(node):
        returned = leaves(graph.graph_copy(body.graph, values))
    for inner in body.graph.find_nodes(op="get_attr"):
        values[inner].target = name = f"{holder.target}_{inner.target}"
        setattr(module, name, operator.attrgetter(inner.target)(body))
    for user in list(node.users):
        user.replace_all_uses_with(returned[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(node)
    if not holder.users:
        graph.erase_node(holder)
        delattr(module, str(holder.target))
