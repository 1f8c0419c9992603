"""Small tidying steps on a canonical graph."""

import math
import operator
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import EXACT, is_marked
from lowerdeck.ir.nodes import (
    arg,
    aten,
    clamp_bounds,
    frozen,
    is_random,
    is_size,
    shape_of,
    sole_user,
)
from lowerdeck.ir.treatments import treatment_of


def placing_constraints(node: Node) -> tuple[Any, ...]:
    """What the user or a pass asked for this node. Nodes that differ in it are never merged."""
    asked = treatment_of(node)
    return asked.keep_on_host, asked.precision, is_marked(node, EXACT)


def merge_duplicates(editor: Editor) -> None:
    """Compute each value once."""
    seen: dict[Any, Node] = {}
    for node in editor.graph.nodes:
        op = node.target
        pure = isinstance(op, OpOverload) and not is_random(op) and not op._schema.is_mutable
        if node.op != "call_function" or not (pure or op is operator.getitem or is_size(node)):
            continue
        key = (op, frozen(node.args), frozen(node.kwargs), placing_constraints(node))
        if seen.setdefault(key, node) is not node:
            editor.replace(node, seen[key])


def hoist_clamps(editor: Editor) -> None:
    """Move each clamp up past reshapes and permutes, to the op that it can fuse into."""
    for clamp in editor.graph.find_nodes(op="call_function", target=aten.clamp.default):
        _absorb_clamp_before(editor, clamp)
        last = first = arg(clamp)
        chain = []
        while first.target in (aten.reshape.default, aten.permute.default) and sole_user(first):
            chain.append(first)
            first = arg(first)
        if not chain or first.op != "call_function" or not sole_user(first):
            continue
        clamp.replace_all_uses_with(last)
        chain[-1].replace_input_with(first, clamp)
        clamp.replace_input_with(last, first)
        chain[-1].prepend(clamp)
        editor.retype(clamp, shape_of(first))


def _absorb_clamp_before(editor: Editor, clamp: Node) -> None:
    """A layer fuses only one, and a ReLU may be followed by the limits of a narrow grid."""
    before = arg(clamp)
    if before.target is not aten.clamp.default or not sole_user(before):
        return
    bounds: list[Any] = [*before.args[1:], *clamp.args[1:]]
    is_plain = all(x is None or (isinstance(x, int | float) and math.isfinite(x)) for x in bounds)
    if is_plain and placing_constraints(before) == placing_constraints(clamp):
        low, high = clamp_bounds(*bounds[2:])
        ends = [min(max(end, low), high) for end in clamp_bounds(*bounds[:2])]
        clamp.args = (arg(before), *(None if math.isinf(end) else end for end in ends))
        editor.graph.erase_node(before)
