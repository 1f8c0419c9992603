"""Marks the integers that are small, since the HTP has no int64 and its int32 does not wrap."""

from lowerdeck.ir import spans
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import MOVEMENT

# Marks an input whose integers are small, or an op that reads and gives only such integers.
SMALL_INTEGERS = "qnn_small_integers"
# Up to here they are exact even in a kernel that goes through float32.
SMALL = spans.Span(-(2**24), 2**24)

_COMPARE = tuple(getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge"))
_MARKED = {
    *(*spans.CHOOSING, *spans.INDEXING, *spans.ARITHMETIC, *_COMPARE, aten._to_copy.default),
} - MOVEMENT  # Later passes move permutes to other values, so a rule looks through these instead.


def mark_small_integers(editor: Editor) -> None:
    known = spans.integer_spans(editor)
    for node in editor.graph.nodes:
        if node.op == "placeholder" or node.target in _MARKED:
            touched = [known[each] for each in (node, *node.all_input_nodes) if each in known]
            if touched and all(span.within(SMALL) for span in touched):
                mark(node, SMALL_INTEGERS)
