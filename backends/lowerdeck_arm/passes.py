"""Arm's passes over the whole graph."""

from torch.export.graph_signature import OutputKind

from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.program import results
from lowerdeck.ir.spans import ARITHMETIC, integer_spans, may_wrap
from lowerdeck.passes.layout.lone_movement import release_lone_movement

# Marks int32 arithmetic whose result is not proven to fit, and says why that is refused.
MAY_WRAP = "arm_may_wrap"
WRAP_REASON = "its int32 result is not proven to fit, and the target would not wrap as PyTorch does"


def optimize(editor: Editor, npu: bool) -> None:
    """Values are integers on the target, so moving one there and back would round it."""
    _release_what_may_wrap(editor, npu)
    _release_writes_in_place(editor)
    release_lone_movement(editor)


def _release_what_may_wrap(editor: Editor, npu: bool) -> None:
    """TOSA leaves a sum that overflows undefined. Its product wraps, but an NPU's saturates."""
    spans = integer_spans(editor)
    for node in filter(placement.on_target, spans):
        is_unsafe = node.target in ARITHMETIC and (npu or node.target is not aten.mul.Tensor)
        if is_unsafe and may_wrap(node, spans):
            mark(node, MAY_WRAP)  # in case the host lacks the kernel
            placement.put_on_host(node, WRAP_REASON)


def _release_writes_in_place(editor: Editor) -> None:
    """The host writes a few rows of a cache, where a delegate would take and return all of it."""
    program = editor.program
    for node, spec in zip(results(editor.graph), program.graph_signature.output_specs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT and node.target is aten.index_put.default:
            placement.put_on_host(node, "it writes to state, which the host does in place")
