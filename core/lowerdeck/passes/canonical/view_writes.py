"""Says a write to a part of a tensor as a new tensor, where nothing else can see the old one.

Models fill masks so, as in `mask[:, 4:] = 1`. torch's functionalization would do it too, but
traces the whole model again, which takes longer than all of lowering.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from lowerdeck.ir.nodes import arg, aten, functional_variant

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


def spell_out_view_writes(
    graph: Graph, writes: list[Node], may_alias: Callable[[Any], bool]
) -> None:
    """`writes` are in-place ops that keep their operand's type, in the graph's order."""
    for write in writes:
        views = [arg(write)]
        while isinstance(views[-1], Node) and views[-1].target in _SCATTERS:
            views.append(arg(views[-1]))
        base, functional = views.pop(), functional_variant(write.target)
        if not views or functional is None or write.users or base.op != "call_function":
            continue
        is_own = not (may_alias(base.target) or base.target._schema.is_mutable)
        if not is_own or _has_later_view(base, write, may_alias):
            continue
        readers, value = [user for user in base.users if user > write], write
        write.target = functional
        for view in views:
            with graph.inserting_after(value):
                operands = (arg(view), value, *view.args[1:])
                value = graph.call_function(_SCATTERS[view.target], operands, view.kwargs)
            value.meta = dict(write.meta, val=arg(view).meta["val"])
            value.meta.pop("tensor_meta", None)
        for reader in readers:
            reader.replace_input_with(base, value)


def _has_later_view(base: Node, write: Node, may_alias: Callable[[Any], bool]) -> bool:
    """Whether a view that was taken before the write is read after it, or is written before it."""
    waiting = [base]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if user > write:
                if node is not base:
                    return True
            elif user is not write and user.op == "call_function":
                schema = getattr(user.target, "_schema", None)
                if schema and schema.is_mutable and schema.name != "aten::detach_":
                    return True
                waiting += [user] * may_alias(user.target)
    return False
