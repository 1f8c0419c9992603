"""What a target could run, and is still better left to the host."""

from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.opsets import MOVEMENT


def release_lone_movement(editor: Editor) -> None:
    """Moving data between host ops would cost a delegate call and a rounding, and gain nothing."""
    for island in islands(editor.graph.nodes, _is_ours):
        beside = (other for node in island for other in (*node.all_input_nodes, *node.users))
        beside_host = any(other.op == "call_function" and not _is_ours(other) for other in beside)
        kinds = {node.target for node in island}
        if kinds == {aten.reshape.default} or (beside_host and kinds <= MOVEMENT):
            for node in island:
                placement.put_on_host(node, "moving this data is not worth a delegate call")


def islands(nodes: Iterable[Node], belongs: Callable[[Node], bool]) -> list[list[Node]]:
    """The connected sets of those nodes that belong."""
    seen, found = set[Node](), []
    for start in (node for node in nodes if belongs(node) and node not in seen):
        seen.add(start)
        found.append(island := [start])
        for node in island:
            for other in (*node.all_input_nodes, *node.users):
                if other not in seen and belongs(other):
                    seen.add(other)
                    island.append(other)
    return found


def _is_ours(node: Node) -> bool:
    """The permutes that the layout stage has just made are not placed yet."""
    return placement.on_target(node) or (placement.is_op(node) and not placement.is_placed(node))


def lone_reshape(heads: Sequence[Node]) -> str | None:
    """For `Target.not_worth_delegating`: only the host reshapes without copying."""
    only_reshapes = all(n.target in (aten.reshape.default, *placement.CONVERSIONS) for n in heads)
    return "a lone reshape is not worth a delegate call" if only_reshapes else None


def reshape_beside_host(heads: Sequence[Node]) -> str | None:
    """Like `lone_reshape`, unless it is the whole program, which then needs no kernel."""
    reason = lone_reshape(heads)
    ours = set(heads)
    others = (n for n in heads[0].graph.nodes if placement.is_op(n) and n not in ours)
    return reason if reason and any(others) else None
