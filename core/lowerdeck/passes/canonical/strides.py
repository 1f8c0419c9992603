"""Rewrites `as_strided`, the one op that sees memory layout, before layouts are forgotten."""

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, spell_out
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import is_static


def resolve_strides(editor: Editor) -> None:
    for op in (aten.as_strided.default, aten.as_strided_copy.default):
        for node in editor.graph.find_nodes(op="call_function", target=op):
            (source, shape, strides, offset), _ = spell_out(op, node.args, node.kwargs)
            old = arg(node).meta["val"]
            offset = old.storage_offset() if offset is None else offset
            if not is_static([*old.shape, *shape, *strides, offset]):
                raise UnsupportedError(f"{origin_of(node)} has dynamic sizes or strides")
            # Which element of the source each position in memory holds.
            owners = torch.full([old.untyped_storage().nbytes() // old.element_size()], -1)
            positions = torch.arange(len(owners))
            held = positions.as_strided(old.shape, old.stride(), old.storage_offset())
            owners[held.reshape(-1)] = torch.arange(old.numel())
            picked = owners.as_strided(shape, strides, offset).reshape(-1)
            if (picked < 0).any():
                raise UnsupportedError(f"{origin_of(node)} reads memory outside its operand")
            with editor.graph.inserting_before(node):
                flat = editor.reshape(source, [old.numel()], node)
                taken = editor.call(aten.index_select.default, (flat, 0, picked), {}, node)
                editor.replace(node, editor.reshape(taken, shape, node))
