"""Rewrites the few ops that ExecuTorch's conversion to edge ops would spoil or reject."""

import contextlib
import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram, default_decompositions

from lowerdeck.errors import Refusal
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten, is_composite, spell_out
from lowerdeck.ir.program import copy_program
from lowerdeck.ir.tracer import Tracer
from lowerdeck.passes.canonical import apply_forms
from lowerdeck.passes.mutation import remove_mutation
from lowerdeck.target import Target

# ExecuTorch guards its softmax with boolean ops, which few targets have.
_ATTENTION = aten.scaled_dot_product_attention.default


def for_decomposition(source: ExportedProgram, target: Target) -> ExportedProgram:
    """A copy, or the program itself if it has no such op."""
    present = {node.target for node in source.graph.nodes}
    stuck = {op for op in present if _has_no_edge_form(op) and target.rewrites.of(op)}
    if not stuck and _ATTENTION not in present:
        return source
    program = copy_program(source)
    remove_mutation(program)
    editor = Editor(program)
    # Our results have other strides than PyTorch's, which a later view may count on.
    apply_forms(editor, only={*stuck, _ATTENTION, aten.view.default})
    tracer = Tracer(editor, FORMS)
    for node in [node for node in editor.graph.nodes if node.target in stuck]:
        node.args, node.kwargs = spell_out(node.target, node.args, node.kwargs)
        for rewrite in target.rewrites.of(node.target):
            with contextlib.suppress(Refusal):
                editor.replace(node, tracer.expand(node, rewrite.bound_to(node.target))[0])
                break
    for node in editor.graph.nodes:
        node.meta.pop("origin", None)
    return editor.finish()


def _has_no_edge_form(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    return not (torch.Tag.core in op.tags or is_composite(op) or op in _decomposed())


@functools.cache
def _decomposed() -> frozenset[Any]:
    return frozenset(default_decompositions().keys())
