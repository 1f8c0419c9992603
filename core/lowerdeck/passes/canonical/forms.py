"""Rewrites a program into the small op set that rules are written for."""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowerdeck.errors import Refusal
from lowerdeck.forms import FIRST_OUTPUT_FORMS, FORMS, KEPT
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, find_op, is_composite, only_first_output_used, spell_out
from lowerdeck.ir.opsets import MOVEMENT, SIZE_ASSERTIONS
from lowerdeck.ir.program import results, unchanged_buffers
from lowerdeck.ir.tracer import Function, Tracer, from_pytorch
from lowerdeck.passes.canonical.cleanup import merge_duplicates
from lowerdeck.passes.canonical.folding import fold_node, reads_only_constants
from lowerdeck.passes.canonical.mutation import remove_mutation
from lowerdeck.passes.canonical.strides import resolve_strides
from lowerdeck.passes.managing.dialects import keeps_dialect


@keeps_dialect
def canonicalize(program: ExportedProgram) -> ExportedProgram:
    """Remove mutation, fold constants and write each op in its canonical form."""
    remove_mutation(program)
    editor = Editor(program)
    to_canonical_form(editor)
    return editor.finish()


def to_canonical_form(editor: Editor) -> None:
    """Canonicalize a program that has no mutation."""
    resolve_strides(editor)
    apply_forms(editor)
    merge_duplicates(editor)
    _detach_outputs_from_state(editor)


def apply_forms(editor: Editor, only: Container[Any] | None = None) -> None:
    """Put every op, or just the ops in `only`, in canonical form."""
    tracer = Tracer(editor, FORMS)
    for node in list(editor.graph.nodes):
        if node.op != "call_function" or node._erased:
            continue
        op = _plain(node.target)
        if only is not None and op not in only:
            continue
        node.target = op
        if isinstance(op, OpOverload):
            node.args, node.kwargs = spell_out(op, node.args, node.kwargs)
        if op in SIZE_ASSERTIONS and not free_unbacked_symbols(tracer.wrap(arg(node))):
            editor.graph.erase_node(node)
        elif not fold_node(editor, node) and not _is_canonical(node):
            _apply(tracer, node, FORMS.get(op) or from_pytorch(op.decompose))
    editor.remove_dead_code()
    for op, form in FIRST_OUTPUT_FORMS.items():
        for node in editor.graph.find_nodes(op="call_function", target=op):
            if only_first_output_used(node) and (only is None or op in only):
                _apply(tracer, node, form, first_output=True)


def _apply(tracer: Tracer, node: Node, form: Function, first_output: bool = False) -> None:
    try:
        result, _ = tracer.expand(node, form, fold=not reads_only_constants(tracer.editor, node))
    except Refusal as refusal:
        # The op stays as it is. Legalization places it, or names it with this reason.
        node.meta["not_canonical"] = str(refusal)
    else:
        tracer.editor.replace(node, [result] if first_output else result)


def _is_canonical(node: Node) -> bool:
    if node.target is aten.batch_norm.default:
        return not arg(node, 5)
    return node.target in KEPT or not (node.target in FORMS or is_composite(node.target))


@functools.cache
def _plain(op: Any) -> Any:
    """The ATen op behind an edge op, and the view behind a `*_copy` op."""
    op = op if isinstance(op, OpOverload) else getattr(op, "_op", op)
    if not isinstance(op, OpOverload) or torch.Tag.view_copy not in op.tags:
        return op
    name = op.overloadpacket.__name__.removesuffix("_copy")
    return find_op(op.namespace, name, op._overloadname) or op


def _detach_outputs_from_state(editor: Editor) -> None:
    """A result must not be a view of a buffer that the program then overwrites."""
    specs = editor.program.graph_signature.output_specs
    if all(spec.kind == OutputKind.USER_OUTPUT for spec in specs):
        return
    output, returned = editor.graph.output_node(), results(editor.graph)
    unchanged = unchanged_buffers(editor.program)
    for index, result in enumerate(returned):
        if index in unchanged:
            continue
        root = result
        while isinstance(root, Node) and root.target in MOVEMENT:
            root = arg(root)
        if isinstance(root, Node) and root.op == "placeholder" and root not in editor.constants:
            with editor.graph.inserting_before(output):
                returned[index] = editor.call(aten.clone.default, (result,), {}, result)
    output.args = (tuple(returned),)
