"""Gives each length that depends on the data the upper bound that memory planning needs."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode

from lowerdeck.errors import InputError
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import bounds_of, from_data, new_length
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_tensor, map_nested, shape_of
from lowerdeck.ir.opsets import NMS, SIZE_ASSERTIONS
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.shapes import make_fake, same_shape

# The key, in a graph module's metadata, of the user's bound on what each `nms` keeps.
MAX_DETECTIONS = "max_detections"
_DISTINCT = (aten._unique2.default, aten.unique_consecutive.default)


def bound_lengths(editor: Editor) -> None:
    environment = editor.fake_mode.shape_env
    if not editor.dynamic or environment is None:
        return
    # The runtime checks a length as it resizes the tensor, and has no kernel for these.
    for op in SIZE_ASSERTIONS:
        for node in editor.graph.find_nodes(op="call_function", target=op):
            editor.graph.erase_node(node)
    editor.remove_dead_code()
    limit = editor.program.graph_module.meta.get(MAX_DETECTIONS)
    seen: set[sympy.Symbol] = set()
    renamed: dict[sympy.Symbol, sympy.Symbol] = {}
    for node in editor.graph.nodes:
        for length in from_data(node.meta.get("val")):
            symbol = length.node.expr
            if symbol not in seen and isinstance(symbol, sympy.Symbol) and is_tensor(node):
                most = _most(node, limit)
                if most is not None and (_is_misjudged(node) or bounds_of(length)[1] is None):
                    least = 0 if node.target == NMS else bounds_of(length)[0]
                    # A new symbol, since the user's own program shares the old one and its range.
                    renamed[symbol] = new_length(environment, least, most).node.expr
            seen |= symbol.free_symbols if node.target not in _DISTINCT else set()
        if renamed and from_data(node.meta.get("val")):
            node.meta["val"] = map_nested(lambda v: _with(editor, renamed, v), node.meta["val"])
        if is_tensor(node) and any(bounds_of(n)[1] is None for n in from_data(node.meta["val"])):
            raise InputError(
                f"a size of {origin_of(node)} depends on the data and has no upper bound, which "
                "memory planning needs: after that line, write torch._check(y.shape[DIM] <= N), "
                "where y is its result"
            )


def _is_misjudged(node: Node) -> bool:
    """Export takes `nms` to keep two boxes or more, and a mask never to broadcast its tensor."""
    if node.target is aten.masked_select.default:
        return not same_shape(shape_of(arg(node)), shape_of(arg(node, 1)))
    return node.target == NMS


def _most(node: Node, limit: int | None) -> int | None:
    """An op that picks among some things can pick no more than all of them."""
    if node.target == NMS:
        known = (bounds_of(shape_of(arg(node))[0])[1], limit, _most_read(node))
        return min((each for each in known if each is not None), default=None)
    if node.target is aten.slice.Tensor:
        return bounds_of(shape_of(arg(node))[arg(node, 1)])[1]
    if node.target in (aten.nonzero.default, aten.masked_select.default):
        return bounds_of(math.prod(torch.broadcast_shapes(*map(shape_of, node.args))))[1]  # type: ignore[arg-type]
    if node.target is operator.getitem and arg(node).target in _DISTINCT:
        return bounds_of(math.prod(shape_of(arg(arg(node)))))[1]
    indices = arg(node, 1) if node.target is aten.index.Tensor else ()
    masks = (n for n in indices if n and dtype_of(n) in (torch.bool, torch.uint8))
    return next((bounds_of(math.prod(shape_of(mask)))[1] for mask in masks), None)


def _most_read(node: Node) -> int | None:
    """For `keep[:100]`, the search can stop at a hundred."""
    ends: list[Any] = [
        arg(u, 3) if u.target is aten.slice.Tensor and arg(u, 2) == 0 else None for u in node.users
    ]
    return max(ends) if ends and all(isinstance(end, int) and end > 0 for end in ends) else None


def _with(editor: Editor, renamed: Mapping[Any, Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape = [_with(editor, renamed, size) for size in value.shape]
        return make_fake(editor.fake_mode, shape, value.dtype)
    if not isinstance(value, torch.types.py_sym_types):
        return value
    old = value.node
    return type(value)(SymNode(old.expr.xreplace(renamed), old.shape_env, old.pytype, None))
