"""Groups the target's ops into as few delegate calls as the host's ops allow."""

from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, is_size, is_tensor
from lowerdeck.rules import Op, value_of
from lowerdeck.target import Partition, Target

Step = Node | Partition


def schedule(editor: Editor, target: Target, method: str) -> list[Step]:
    """The host's nodes and the partitions, in an order in which they can run."""
    steps: list[Step] = []
    for host_nodes, delegated in _waves(editor):
        steps += host_nodes
        heads = [node for node in delegated if placement.is_op(node)]
        if reason := heads and target.not_worth_delegating(heads):
            for node in heads:
                placement.put_on_host(node, reason)
            steps += delegated
        elif heads:
            steps.append(make_partition(editor, target, method, heads))
    return steps


def _waves(editor: Editor) -> list[tuple[list[Node], list[Node]]]:
    """Wave n is the host nodes, then the target nodes, that wait on at most n delegate calls.

    Edges never go back to an earlier wave, so there is no cycle. And a path that returns to the
    target n times needs n + 1 calls however it is cut, so no grouping has fewer.
    """
    wave: dict[Node, int] = {}
    waves: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for node in editor.graph.nodes:
        if node.op != "call_function" or node.target in placement.ATTACHED:
            continue
        delegated = placement.on_target(node)
        sources = [s for s in operands(node) if s in wave and not (delegated and is_size(s))]
        wave[node] = max(
            (wave[s] + (placement.on_target(s) and not delegated) for s in sources), default=0
        )
        waves[wave[node]][delegated].append(node)
    return [waves[index] for index in sorted(waves)]


def operands(node: Node) -> list[Node]:
    """What a node reads, looking through a dynamic quantize, which is a part of its reader."""
    return [arg(s) if s.target is ops.FAKE_QUANTIZE_ROWS else s for s in node.all_input_nodes]


def make_partition(editor: Editor, target: Target, method: str, heads: Sequence[Node]) -> Partition:
    members = dict.fromkeys(member for head in heads for member in placement.with_fused(head))
    inputs = dict.fromkeys(
        source
        for node in members
        for source in operands(node)
        if is_tensor(source)
        and source not in members
        and source not in editor.constants
        and source.target is not ops.DEQUANTIZE_CONSTANT
    )
    outputs = [node for node in members if any(user not in members for user in _readers(node))]
    return Partition(
        method,
        [Op(editor, head, target.rules[head.target]) for head in heads],
        [value_of(editor, node) for node in inputs],
        [value_of(editor, node) for node in outputs],
    )


def _readers(node: Node) -> list[Node]:
    return [r for u in node.users for r in (u.users if u.target is ops.FAKE_QUANTIZE_ROWS else [u])]
