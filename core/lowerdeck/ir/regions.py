"""Control flow in a flat graph, where each body is a *region* between two marker ops.

A region reads all that it needs through the marker that opens it, constants aside, so no pass can
move work across one. Its ops are placed, quantized and partitioned like any others.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from lowerdeck.ir.nodes import arg, is_random, leaves
from lowerdeck.ir.origin import origin_of

# In a node's metadata, the name of its opener. A draw must stay there, though it reads nothing.
REGION = "region"


def branch(test: Any, taken_if: bool, operands: Sequence[Any], is_skipped: bool) -> Any:
    """Opens one side of a condition, and gives a token and the operands.

    With `is_skipped` the test only saves work, so any input is one that the branch could get.
    """
    raise TypeError("only an Evaluator runs a marker")


def merge(then: Any, results: Sequence[Any], otherwise: Any, others: Sequence[Any]) -> Any:
    """Closes both sides, each named by its token, and gives the results of the one that ran."""
    raise TypeError("only an Evaluator runs a marker")


def loop(test: Any, first: Sequence[Any], rows: Sequence[Any], fixed: Sequence[Any]) -> Any:
    """Opens a loop, which runs once for each of the rows, or else while a test holds.

    It gives a token, the carried values, one of each of the rows, and the fixed values.
    """
    raise TypeError("only an Evaluator runs a marker")


def end_loop(token: Any, test: Any, following: Sequence[Any], kept: Sequence[Any]) -> Any:
    """Closes a loop, and gives the last carried values and a stack of each value that it keeps."""
    raise TypeError("only an Evaluator runs a marker")


OPENERS, CLOSERS = (branch, loop), (merge, end_loop)
MARKERS = (*OPENERS, *CLOSERS)
for _marker in MARKERS:
    vars(_marker)["namespace"] = "lowerdeck"


def has_regions(graph: Graph) -> bool:
    return any(graph.find_nodes(op="call_function", target=op, sort=False) for op in OPENERS)


def openers_of(closer: Node) -> list[Node]:
    return [arg(arg(closer, at)) for at in ((0, 2) if closer.target is merge else (0,))]


@dataclass(eq=False)
class Region:
    """A body, or the whole graph. Among its nodes, a closer stands for all that it closes."""

    opener: Node | None = None
    parent: "Region | None" = None
    closer: Node | None = None
    nodes: list[Node] = field(default_factory=list)

    def outwards(self) -> Iterator["Region"]:
        yield self
        yield from self.parent.outwards() if self.parent else ()

    @property
    def results(self) -> list[Any]:
        """What its closer reads of it."""
        assert self.closer is not None
        args = self.closer.args
        if self.closer.target is end_loop:
            return [x for x in leaves(args[1:]) if x is not None]
        return leaves(args[1 + 2 * openers_of(self.closer).index(self.opener)])  # type: ignore[arg-type]


class Regions:
    """Finds each node's region, which is the innermost one that it reads from."""

    def __init__(self, graph: Graph) -> None:
        self.top, self._of = Region(), dict[Node, Region]()
        self._named: dict[str | None, Region] = {}
        for node in graph.nodes:
            self._of[node] = self._region_of(node)
        for node in reversed(graph.nodes) if self._named else ():
            is_fixed = node.target in (*MARKERS, operator.getitem) or is_random(node.target)
            if node.op == "call_function" and self._of[node] is self.top and not is_fixed:
                self._sink(node)
        for node, region in self._of.items():
            region.nodes += [node] * (node is not region.opener)

    def of(self, node: Node) -> Region:
        return self._of[node]

    def closed_by(self, closer: Node) -> list[Region]:
        return [self._of[opener] for opener in openers_of(closer)]

    def reads(self, node: Node) -> list[Node]:
        """A node's operands. Those of a closer are all that its regions read from outside."""
        if node.target not in CLOSERS:
            return node.all_input_nodes
        inner = self.closed_by(node)
        members = (each for region in inner for each in (region.opener, *region.nodes) if each)
        sources = [*(s for member in members for s in self.reads(member)), *node.all_input_nodes]
        return [source for source in dict.fromkeys(sources) if self._of[source] not in inner]

    def last_uses(self) -> dict[Node, list[Node]]:
        """By a node, the values that are no longer needed once it has run."""
        found = defaultdict(list)
        for value, home in self._of.items():
            if value.users and value is not home.opener:
                found[max(self._standing_for(user, home) for user in value.users)].append(value)
        return dict(found)

    def _standing_for(self, node: Node, region: Region) -> Node:
        """The node of `region` that `node` is a part of."""
        inner = (each for each in self._of[node].outwards() if each.parent is region)
        return next((each.closer for each in inner if each.closer), node)

    def _region_of(self, node: Node) -> Region:
        if node.target in CLOSERS:
            for region in self.closed_by(node):
                region.closer = node
            return region.parent or self.top
        around = [self._of[source] for source in node.all_input_nodes]
        if is_random(node.target) or node.target in OPENERS:
            around.append(self._named.get(node.meta.get(REGION), self.top))
        innermost = max(around, key=lambda each: len(list(each.outwards())), default=self.top)
        if node.target not in OPENERS:
            return innermost
        region = Region(node, innermost)
        self._named[origin_of(node).name] = region
        return region

    def _sink(self, node: Node) -> None:
        """Moves work on constants into the one branch that needs it. A loop would repeat it."""
        paths = [list(self._where_read(user).outwards())[::-1] for user in node.users]
        for level in zip(*paths, strict=False):
            opener = level[0].opener
            if len(set(level)) > 1 or (opener and opener.target is loop):
                break
            self._of[node] = level[0]

    def _where_read(self, user: Node) -> Region:
        region = self._of[user]
        return region.parent if user is region.opener and region.parent else region
