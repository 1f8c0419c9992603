"""Looks up the sines and cosines of positions, such as a rotary embedding's, in tables.

The angles grow to thousands. Neither fp16 nor a 16-bit grid holds those finely enough, and a grid
would also end at the last position that calibration saw.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, map_nested, shape_of
from lowerdeck.ir.opsets import MOVEMENT
from lowerdeck.ir.spans import Span, integer_spans
from lowerdeck.ir.tracer import Tracer
from lowerdeck_qnn.spans import SMALL

_WAVES = (aten.sin.default, aten.cos.default)
_MOST_ENTRIES = 2**24
_LONGEST_CHAIN = 16


def tabulate_waves(editor: Editor) -> None:
    waves = [node for node in editor.graph.nodes if node.target in _WAVES]
    spans = integer_spans(editor) if waves and not editor.dynamic else {}
    for wave in waves:
        positions = _positions_behind(editor, arg(wave), _LONGEST_CHAIN)
        if positions in spans and spans[positions].within(SMALL) and all(shape_of(wave)):
            _tabulate(editor, wave, positions, spans[positions])
    editor.remove_dead_code()


def _positions_behind(editor: Editor, node: Node, steps: int) -> Any:
    """The integers of which each of the node's values is one, times a constant, plus a constant."""
    if node.target is aten._to_copy.default and not is_float(arg(node)):
        return arg(node)
    computed = [source for source in node.all_input_nodes if source not in editor.constants]
    if not steps or not computed or not _is_affine(editor, node):
        return None
    first, *others = {_positions_behind(editor, source, steps - 1) for source in computed}
    return None if others else first


def _is_affine(editor: Editor, node: Node) -> bool:
    if node.target in MOVEMENT or node.target in (aten.cat.default, aten.repeat.default):
        return True
    is_outer_product = node.target is aten.matmul.default and shape_of(arg(node))[-1] == 1
    if is_outer_product or node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor):
        return arg(node) in editor.constants or arg(node, 1) in editor.constants
    return node.target is aten.div.Tensor and arg(node, 1) in editor.constants


def _tabulate(editor: Editor, wave: Node, positions: Node, span: Span) -> None:
    """Does nothing unless one axis of the angles runs over the positions, and treats all alike."""
    shape = shape_of(positions)
    count, steps = math.prod(shape), torch.arange(span.low, span.high + 1, dtype=torch.float64)
    counting = torch.arange(count, dtype=torch.float64)
    offsets, at_one, counted = (
        torch.atleast_1d(_value(editor, arg(wave), given.reshape(shape)))
        for given in (counting * 0, counting * 0 + 1, counting)
    )
    for axis in (axis for axis, size in enumerate(offsets.shape) if size == count):
        rows = [each.movedim(axis, 0) for each in (offsets, at_one - offsets, counted)]
        offset, slope, found = (each.reshape(count, -1) for each in rows)
        is_alike = bool((offset == offset[0]).all() and (slope == slope[0]).all())
        is_in_order = torch.allclose(found, counting[:, None] * slope + offset, 1e-9, 0)
        if is_alike and is_in_order and len(steps) * slope.shape[1] <= _MOST_ENTRIES:
            table = wave.target(steps[:, None] * slope[0] + offset[0])  # type: ignore[operator]
            tracer = Tracer(editor, FORMS)
            with editor.graph.inserting_before(wave), tracer.recording(wave):
                index = tracer.wrap(positions).reshape(count)
                index = index - int(span.low) if span.low else index
                picked = torch.embedding(table.to(wave.meta["val"].dtype), index)
                result = picked.reshape(rows[0].shape).movedim(0, axis).reshape(shape_of(wave))
            editor.replace(wave, tracer.unwrap(result))
            return


def _value(editor: Editor, node: Any, positions: Tensor) -> Any:
    """What a node on the way from the positions to the angles gives, in float64."""
    if not isinstance(node, Node):
        return node
    if node in editor.constants:
        return editor.constants[node].double()
    if node.target is aten._to_copy.default:
        return positions
    args, kwargs = map_nested(lambda x: _value(editor, x, positions), (node.args, node.kwargs))
    return node.target(*args, **kwargs)  # type: ignore[operator]
