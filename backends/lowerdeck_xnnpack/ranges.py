"""Finds the ops whose operands cannot be extreme, which need no guard before XNNPACK's kernels."""

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import arg, aten, tensor_inputs
from lowerdeck.ir.opsets import HEAVY, MOVEMENT, NORMS, RECURRENT, REDUCTIONS

NOT_HUGE, NOT_ZERO = "xnnpack_not_huge", "xnnpack_not_zero"
# A constant beyond this is a mask.
_HUGE = 1e9
_NORMS = (*NORMS, aten.batch_norm.default)
# A layer's result is taken to be of an ordinary size.
_TAMING = {*HEAVY, *_NORMS, *RECURRENT, aten.sigmoid.default, aten.tanh.default}
_KEEPING_SIZE = {
    *(*MOVEMENT, *REDUCTIONS, aten.cat.default, aten.clamp.default, aten.neg.default),
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.silu.default),
}


def mark_ordinary_operands(editor: Editor) -> None:
    moderate: set[Node] = set()

    def is_moderate(node: Node) -> bool:
        data = editor.constants.get(node)
        return node in moderate if data is None else bool((data.float().abs() < _HUGE).all())

    for node in editor.graph.nodes:
        if node.target in _KEEPING_SIZE and all(map(is_moderate, tensor_inputs(node))):
            moderate.add(node)
        if node.target in _TAMING:
            moderate.add(node)
        if node.target in RECURRENT or moderate.issuperset(node.all_input_nodes):
            mark(node, NOT_HUGE)
        if node.target in _NORMS or any(_has_epsilon(editor, x) for x in node.all_input_nodes[:1]):
            mark(node, NOT_ZERO)


def _has_epsilon(editor: Editor, node: Node) -> bool:
    if node.target is aten.clamp.default:
        return (arg(node, 1) or 0) > 0
    added = node.all_input_nodes if node.target is aten.add.Tensor else []
    return any(x in editor.constants and bool((editor.constants[x] > 0).all()) for x in added)
