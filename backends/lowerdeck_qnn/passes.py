"""QNN's passes over the whole graph."""

from torch.fx import Node

from lowerdeck.formats.half import HALF_MAX
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import CHOOSES, mark
from lowerdeck.ir.nodes import aten, is_float
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.passes.canonical.rms_norm import fuse_rms_norms
from lowerdeck.passes.layout.ranks import lower_ranks
from lowerdeck_qnn.ops import LARGEST_POSITIONS
from lowerdeck_qnn.spans import mark_small_integers
from lowerdeck_qnn.waves import tabulate_waves

# Marks an op that no integer grid can serve.
NEEDS_FLOAT = "qnn_needs_float"
# It shuts a score out as surely as an infinity does, and a few of them still add up within fp16.
_MASKED = -(2.0**14)
_MASK_CARRIERS = {*MOVEMENT, aten.add.Tensor, aten.where.self}
_READ_INFINITIES = (aten.eq.Tensor, aten.ne.Tensor)


def prepare(editor: Editor) -> None:
    fuse_rms_norms(editor)
    lower_ranks(editor)
    make_masks_finite(editor)
    tabulate_waves(editor)
    mark_small_integers(editor)


def optimize(editor: Editor) -> None:
    for node in editor.graph.find_nodes(op="call_function", target=LARGEST_POSITIONS):
        mark(node, CHOOSES)


def make_masks_finite(editor: Editor) -> None:
    """The HTP has no infinity, with which attention shuts scores out and finds the masked ones."""
    scores: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        constants = [s for s in node.all_input_nodes if s in editor.constants and is_float(s)]
        if node.target in _READ_INFINITIES:
            if any(editor.constants[source].isinf().any() for source in constants):
                mark(node, NEEDS_FLOAT)
        elif node.target is aten.softmax.int:
            scores.add(node)
        elif node.target in _MASK_CARRIERS and scores.issuperset(node.users):
            scores.add(node)
            for source in constants:
                if (editor.constants[source] < -HALF_MAX).any():
                    finite = editor.constants[source].clamp(min=_MASKED)
                    node.replace_input_with(source, editor.constant(finite))
