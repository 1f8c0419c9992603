"""Rewrites the few ops that ExecuTorch's conversion to edge ops would spoil or reject."""

import contextlib
import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram, default_decompositions
from torch.fx import Node

from lowerdeck.errors import Refusal
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_composite, is_tensor, spell_out
from lowerdeck.ir.ops import AS_STORED
from lowerdeck.ir.program import copy_program, is_channels_last, user_inputs
from lowerdeck.ir.tracer import Tracer
from lowerdeck.passes.attention.fusion import ATTENTION, take_attention_apart
from lowerdeck.passes.canonical.forms import apply_forms
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.target import Target

_BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
# PyTorch writes each of these with ops that have no edge form, or no kernel.
_WITHIN = {
    aten.adaptive_max_pool1d.default: (aten.adaptive_max_pool2d.default,),
    aten.embedding_bag.default: _BAGS,
    aten.embedding_bag.padding_idx: _BAGS,
}


def for_decomposition(source: ExportedProgram, target: Target) -> ExportedProgram:
    """A copy, or the program itself if it has no such op."""
    present = {node.target for node in source.graph.nodes}
    stuck = {op for op in present if _has_no_edge_form(op) and target.rewrites.of(op)}
    stuck |= {op for outer in present for op in _WITHIN.get(outer, ())}
    turns = target.rules.get(AS_STORED) is None and any(map(_is_turned, user_inputs(source)))
    if not (stuck or turns or ATTENTION in present):
        return source
    program = copy_program(source)
    remove_mutation(program)
    editor = Editor(program)
    # Our results have other strides than PyTorch's, which a later view may count on.
    apply_forms(editor, only={*stuck, *_WITHIN, ATTENTION, aten.view.default})
    # ExecuTorch guards its softmax with boolean ops, which few targets have.
    take_attention_apart(editor)
    editor.remove_dead_code()
    tracer = Tracer(editor, FORMS)
    for node in [node for node in editor.graph.nodes if node.target in stuck]:
        _make_edge_ops(tracer, target, node)
    for node in filter(_is_turned, user_inputs(program) if turns else ()):
        _make_row_major(editor, node)
    for node in editor.graph.nodes:
        node.meta.pop("origin", None)
    return editor.finish()


def _make_edge_ops(tracer: Tracer, target: Target, node: Node, tried: Any = ()) -> None:
    """A piece may be left to the host, so none may be an op of the backend's own."""
    node.args, node.kwargs = spell_out(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    for rewrite in (each for each in target.rewrites.of(node.target) if each not in tried):
        mark = node.prev
        with contextlib.suppress(Refusal):
            result, pieces = tracer.expand(node, rewrite.bound_to(node.target))
            is_aten = all(getattr(each.target, "namespace", "aten") == "aten" for each in pieces)
            has_several = isinstance(result, list | tuple)
            if is_aten and not (has_several and any(arg(u, 1) >= len(result) for u in node.users)):
                tracer.editor.replace(node, result)
                for piece in (each for each in pieces if _has_no_edge_form(each.target)):
                    _make_edge_ops(tracer, target, piece, (*tried, rewrite))
                return
            tracer.undo(mark, node)


def _is_turned(node: Node) -> bool:
    return is_tensor(node) and bool(node.users) and is_channels_last(node.meta["val"])


def _make_row_major(editor: Editor, node: Node) -> None:
    """Else every value after a channels-last input would be so, which the target cannot take."""
    first, layout = min(node.users), {"memory_format": torch.contiguous_format}
    with editor.graph.inserting_before(first):
        copy = editor.call(aten.clone.default, (node,), layout, first)
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def _has_no_edge_form(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    return not (torch.Tag.core in op.tags or is_composite(op) or op in _decomposed())


@functools.cache
def _decomposed() -> frozenset[Any]:
    return frozenset(default_decompositions().keys())
