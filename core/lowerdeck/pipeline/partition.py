"""Groups the target's ops into as few delegate calls as the host's ops allow."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch.fx import Node

from lowerdeck.formats import placement
from lowerdeck.formats.targets import Targets
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, is_size, is_tensor
from lowerdeck.ir.regions import CLOSERS, Regions, has_regions
from lowerdeck.rules import Op, value_of
from lowerdeck.target import Partition
from lowerdeck.util.bisection import first_failing

Step = Node | Partition


def schedule(editor: Editor, targets: Targets, method: str) -> list[Step]:
    """The host's nodes and the partitions, in an order in which they can run."""
    regions = Regions(editor.graph) if has_regions(editor.graph) else None
    reads = (lambda node: _through_rows(regions.reads(node))) if regions else operands

    def in_order(nodes: Iterable[Node]) -> Iterator[Step]:
        for step in _grouped(editor, targets, method, nodes, reads):
            if regions and isinstance(step, Node) and step.target in CLOSERS:
                for region in regions.closed_by(step):
                    yield region.opener  # type: ignore[misc]
                    yield from in_order(region.nodes)
            yield step

    return list(in_order(regions.top.nodes if regions else editor.graph.nodes))


def _grouped(
    editor: Editor,
    targets: Targets,
    method: str,
    nodes: Iterable[Node],
    reads: Callable[[Node], Iterable[Node]],
) -> list[Step]:
    steps: list[Step] = []
    nodes = (n for n in nodes if n.op == "call_function" and n.target not in placement.ATTACHED)
    for place, members in by_place(nodes, _place, reads):
        heads = [node for node in members if place and placement.is_op(node)]
        if reason := heads and targets.of(placement.scheme_of(heads[0])).not_worth_delegating(
            heads
        ):
            for node in heads:
                placement.put_on_host(node, reason)
        if reason or not place:
            steps += members
        elif heads:
            steps.append(make_partition(editor, targets, method, heads))
    return steps


def _place(node: Node) -> int:
    return placement.on_target(node) and 1 + placement.scheme_of(node).on_fallback


def by_place(
    nodes: Iterable[Node], place: Callable[[Node], int], reads: Callable[[Node], Iterable[Node]]
) -> list[tuple[int, list[Node]]]:
    """Groups nodes by where they run: 0 on the host, 1 on the target and 2 on its fallback.

    Each round visits those places in that order, and a node is in the first round that has what it
    reads. Edges never go back, so there is no cycle. And a path that returns to the target n times
    needs n + 1 calls however it is cut, so no grouping has fewer.
    """
    turn: dict[Node, tuple[int, int]] = {}
    groups: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in nodes:
        here = place(node)
        sources = [turn[s] for s in reads(node) if s in turn and not (here and is_size(s))]
        turn[node] = max((visit + (there > here) for visit, there in sources), default=0), here
        groups[turn[node]].append(node)
    return [(key[1], groups[key]) for key in sorted(groups)]


def operands(node: Node) -> list[Node]:
    """What a node reads, looking through a dynamic quantize, which is a part of its reader."""
    return _through_rows(node.all_input_nodes)


def _through_rows(sources: Iterable[Node]) -> list[Node]:
    return [arg(s) if s.target is ops.FAKE_QUANTIZE_ROWS else s for s in sources]


def make_partition(
    editor: Editor, targets: Targets, method: str, heads: Sequence[Node]
) -> Partition:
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
        [Op(editor, head, targets.rule(head)) for head in heads],
        [value_of(editor, node) for node in inputs],
        [value_of(editor, node) for node in outputs],
    )


def first_faulty_op(
    editor: Editor, targets: Targets, whole: Partition, fails: Callable[[Partition], object]
) -> int:
    """The index of the op with which the first ops of a failing partition start to fail."""
    heads = [op.node for op in whole.ops]
    return first_failing(
        heads, lambda ops: fails(make_partition(editor, targets, whole.method, ops))
    )


def with_barrier(
    editor: Editor, targets: Targets, whole: Partition, index: int, cuts: bool
) -> list[Partition]:
    """A partition as two that meet before an op, or as one that also returns that op's operands."""
    heads = [op.node for op in whole.ops]
    before, after = (
        make_partition(editor, targets, whole.method, ops) for ops in (heads[:index], heads[index:])
    )
    if cuts:
        return [before, after]
    shown = [value for value in before.outputs if value.node in operands(heads[index])]
    outputs = {value.node: value for value in (*whole.outputs, *shown)}
    return [dataclasses.replace(whole, outputs=[outputs[node] for node in sorted(outputs)])]


def _readers(node: Node) -> list[Node]:
    return [r for u in node.users for r in (u.users if u.target is ops.FAKE_QUANTIZE_ROWS else [u])]
