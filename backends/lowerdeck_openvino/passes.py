"""OpenVINO's passes over the whole graph."""

import torch
from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten, dtype_of, is_tensor
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.spans import ARITHMETIC, Span, integer_spans

_EXACT_IN_FLOAT = Span(-(2**24), 2**24)
_RANKING = (aten.argmax.default, aten.argmin.default, aten.topk.default, aten.sort.default)
# These keep all 32 bits.
_EXACT = (*MOVEMENT, *ARITHMETIC, aten.cat.default, aten.flip.default, aten.repeat.default)


def keep_wide_integers_on_host(editor: Editor) -> None:
    """The processor plugin holds int64 in 32 bits, and computes most ops on integers in float32."""
    spans = integer_spans(editor)

    def fits(value: Node, op: Node) -> bool:
        dtype = dtype_of(value) if is_tensor(value) else None
        if dtype not in (torch.int32, torch.int64):
            return True
        room = Span.of_type(torch.int32) if op.target in _EXACT else _EXACT_IN_FLOAT
        return spans.get(value, Span.of_type(dtype)).within(room) or (
            dtype == torch.int32 and op.target in _EXACT
        )

    for node in filter(placement.is_op, editor.graph.nodes):
        values = [*node.all_input_nodes, *[node] * (node.target not in _RANKING)]
        if placement.on_target(node) and not all(fits(each, node) for each in values):
            placement.put_on_host(
                node, "its integers are not known to be small enough for OpenVINO"
            )
