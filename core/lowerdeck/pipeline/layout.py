"""Fuses clamps, gives channels-last ops their layout, and cancels the permutes that this takes."""

import dataclasses
from operator import getitem

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.targets import Targets
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, shape_of, sole_user
from lowerdeck.ir.program import is_channels_last, user_inputs
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.passes.canonical.cleanup import hoist_clamps, merge_duplicates
from lowerdeck.passes.layout.permutes import cancel_permutes, is_layout_blind


def expose_input_layouts(editor: Editor) -> None:
    """Spell out the permute that a channels-last input stands for, so that it can cancel."""
    for node in user_inputs(editor.program):
        readers = [user for user in node.users if user.target is not aten.sym_size.int]
        if (
            readers
            and len(getattr(node.meta.get("val"), "shape", ())) == 4
            and is_channels_last(node.meta["val"])
        ):
            first = min(readers)
            with editor.graph.inserting_before(first):
                stored = editor.call(ops.AS_STORED, (node,), {}, first)
                logical = editor.permute(stored, ops.TO_CHANNELS_FIRST, first)
            for reader in readers:
                reader.replace_input_with(node, logical)


def _compute_alike(node: Node, clamp: Node) -> bool:
    """A clamp has no weights, so it does not matter which ones its scheme names."""
    ours, theirs = placement.scheme_of(node), placement.placement_of(clamp).scheme
    return (
        theirs is not None
        and dataclasses.replace(theirs, name=ours.name, weights=ours.weights) == ours
    )


def lay_out(editor: Editor, targets: Targets) -> None:
    merge_duplicates(editor)
    hoist_clamps(editor)
    for node in [
        n for n in editor.graph.nodes if placement.on_target(n) and n.target is not getitem
    ]:
        rule, user = targets.rule(node), sole_user(node)
        is_clamp = user is not None and user.target is aten.clamp.default
        if user and is_clamp and rule.fuses_clamp and _compute_alike(node, user):
            placement.fuse(user, into=node)
        if rule.channels_last:
            _turn(editor, node)
    merge_duplicates(editor)
    cancel_permutes(editor, _is_movable)


def _turn(editor: Editor, node: Node) -> None:
    members = placement.with_fused(node)
    with editor.graph.inserting_before(node):
        if arg(node) in editor.constants:
            source = editor.constant(editor.constants[arg(node)].permute(ops.TO_CHANNELS_LAST))
        else:
            source = editor.permute(arg(node), ops.TO_CHANNELS_LAST, node)
    node.update_arg(0, source)
    node.target = ops.channels_last_variant(node.target)
    for member in members:
        editor.retype(member, [shape_of(member)[axis] for axis in ops.TO_CHANNELS_LAST])
    last = members[-1]
    with editor.graph.inserting_before(last.next):
        restored = editor.permute(last, ops.TO_CHANNELS_FIRST, node)
    last.replace_all_uses_with(restored, lambda user: user is not restored)


def _is_movable(node: Node) -> bool:
    """Nothing may come between an op and its fused clamp, and host ops stay as they are."""
    if placement.is_fused(node):
        return is_layout_blind(arg(node))
    return placement.on_target(node) or not (
        placement.on_host(node) or treatment_of(node).keep_on_host
    )
