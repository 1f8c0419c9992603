"""Decides which ops of someone else's graph become which delegate call."""

import operator
from collections.abc import Iterator

from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.adoption.checking import Checking
from lowerdeck.adoption.claim import Claim, Unclaimed
from lowerdeck.errors import LoweringError
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.lengths import lengths_around
from lowerdeck.ir.nodes import arg, is_size, is_tensor, op_name, shape_of
from lowerdeck.ir.shapes import is_static
from lowerdeck.pipeline.partition import by_place
from lowerdeck.quantize import pt2e
from lowerdeck.target import Target


class Grouping:
    """Starts by claiming everything, and gives up ops until each group is one delegate call."""

    def __init__(
        self,
        program: ExportedProgram,
        target: Target,
        compiles: bool,
        checking: Checking | None = None,
    ) -> None:
        """`program` has ATen ops, whose origins are recorded. It is only read."""
        self._editor, self._target, self._compiles = Editor(program), target, compiles
        self._checking = checking
        self._nodes = {n.name: n for n in program.graph.nodes if n.op == "call_function"}
        # What is worked out from constants or from sizes belongs with the ops that read it.
        self.derived: set[Node] = set()
        for node in self._nodes.values():
            sources = (
                s in self._editor.constants or s in self.derived for s in node.all_input_nodes
            )
            if is_size(node) or all(sources):
                self.derived.add(node)
        self._followers = self.derived | set(filter(pt2e.is_dequantize, self._nodes.values()))
        self.left = {node: why for node in self._nodes.values() if (why := self._never(node))}
        self.claims = self._settled()

    def _never(self, node: Node) -> str | None:
        if node.target is operator.getitem or is_size(node):
            return None
        if not isinstance(node.target, OpOverload) or not node.users:
            return f"the target has no {op_name(node.target)}"
        shapes = (shape_of(each) for each in (node, *node.all_input_nodes) if is_tensor(each))
        if not self._target.dynamic_shapes and not all(map(is_static, shapes)):
            return "the target takes no dynamic shapes"
        return "a size depends on the data" if lengths_around(node) else None

    def _settled(self) -> list[Claim]:
        done: dict[tuple[Node, ...], Claim] = {}
        while True:
            groups, count = list(map(tuple, self._groups())), len(self.left)
            for members in (group for group in groups if group not in done):
                try:
                    claim = Claim(self._editor, members, self._target, self._checking)
                    if self._compiles:
                        claim.compile()
                    done[members] = claim
                except Unclaimed as refusal:
                    found = {self._nodes[name]: why for name, why in refusal.reasons.items()}
                    if not found.keys() & set(members):
                        raise LoweringError(f"the partitioner is stuck: {refusal}") from None
                    self.left |= found
            if len(self.left) == count:
                return [done[group] for group in groups]

    def _groups(self) -> list[list[Node]]:
        while True:
            self._leave_together()
            follows = {
                n
                for n in self._followers - self.left.keys()
                if not any(map(self._is_outside, n.users))
            }

            def reads(node: Node, follows: set[Node] = follows) -> Iterator[Node]:
                for source in node.all_input_nodes:
                    yield from reads(source) if source in follows else [source]

            leading = (node for node in self._nodes.values() if node not in follows)
            found = by_place(leading, lambda node: int(node not in self.left), reads)
            group_of = {
                node: at for at, (place, nodes) in enumerate(found) if place for node in nodes
            }
            shared = None
            for node in filter(follows.__contains__, reversed(self._nodes.values())):
                group_of[node], *others = {group_of[user] for user in node.users}
                if others:
                    shared = node
                    break
            if shared is None:
                groups: dict[int, list[Node]] = {}
                for node in filter(group_of.__contains__, self._nodes.values()):
                    groups.setdefault(group_of[node], []).append(node)
                return list(groups.values())
            if shared in self.derived:
                self.left[shared] = "several delegates read it"
            self._followers.discard(shared)

    def _is_outside(self, node: Node) -> bool:
        return node.op == "output" or node in self.left

    def _leave_together(self) -> None:
        """An op's results stay with it, and what is derived stays with a reader that is left."""
        for node in reversed(self._nodes.values()):
            if node in self.derived and any(map(self._is_outside, node.users)):
                self.left.setdefault(node, "it reads no computed tensor")
            if node.target is operator.getitem and node in self.left:
                self.left.setdefault(arg(node), self.left[node])
        for node in self._nodes.values():
            if node.target is operator.getitem and arg(node) in self.left:
                self.left.setdefault(node, self.left[arg(node)])
