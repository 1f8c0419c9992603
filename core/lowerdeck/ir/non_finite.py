"""Finds the ops that may be given a NaN or an infinity, which some vendors' kernels lose."""

from collections.abc import Iterator

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float
from lowerdeck.ir.opsets import HEAVY, RECURRENT

# These can make a NaN or an infinity of ordinary numbers.
_PARTIAL = {aten.div, aten.reciprocal, aten.log, aten.log1p, aten.sqrt, aten.rsqrt, aten.pow}


def reached_by_non_finite(editor: Editor) -> Iterator[Node]:
    """Follows the model's inputs, and results such as `0 / 0`, as far as the next layer."""
    doubtful: set[Node] = set()
    for node in editor.graph.nodes:
        family = getattr(node.target, "overloadpacket", None)
        is_reached = not doubtful.isdisjoint(node.all_input_nodes)
        if node.target in (*HEAVY, *RECURRENT):
            continue
        if is_reached:
            yield node
        if node.op == "placeholder":
            is_reached = is_float(node) and node not in editor.constants
        elif family in _PARTIAL and not _is_defined_everywhere(editor, node):
            is_reached = True
        if is_reached:
            doubtful.add(node)


def _is_defined_everywhere(editor: Editor, node: Node) -> bool:
    if node.target is aten.pow.Tensor_Scalar and arg(node, 1) in range(2**8):
        return True
    operand = arg(node, 1 if node.target is aten.div.Tensor else 0)
    if operand in editor.constants:
        return bool(editor.constants[operand].all())
    if isinstance(operand, Node) and operand.target is aten.sqrt.default:
        operand = arg(operand)
    return isinstance(operand, Node) and has_epsilon(editor, operand)


def has_epsilon(editor: Editor, node: Node) -> bool:
    if node.target is aten.clamp.default:
        return (arg(node, 1) or 0) > 0
    added = node.all_input_nodes if node.target is aten.add.Tensor else []
    return any(x in editor.constants and bool((editor.constants[x] > 0).all()) for x in added)
