"""Ties each node to the op in the user's model that it came from."""

import os
import re
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from lowerdeck.ir.nodes import op_name
from lowerdeck.ir.program import TREATMENTS

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
# Ends the name of a layer that recovery adds after an op, to rotate its result.
TURNED = "_turned"
LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@dataclass(frozen=True, eq=False)
class Origin:
    """One op of the exported model. Every node that replaces it shares this object."""

    name: str
    op: str
    stack_trace: str = ""
    modules: list[tuple[str, str]] = field(default_factory=list)  # (path, class), outermost first
    handle: int | None = None  # the debug handle that ties a profile to this op

    @property
    def module(self) -> str:
        return self.modules[-1][0] if self.modules else ""

    @property
    def selector(self) -> str:
        """The key of `precision` that means just this op."""
        return f"{self.module}@{self.name.removesuffix(TURNED)}"

    @property
    def source(self) -> str:
        """The innermost line that the user wrote, or else the innermost line."""
        frames = _FRAME.findall(self.stack_trace)
        own = [frame for frame in frames if not frame[0].startswith((*LIBRARIES, "<eval"))]
        return ":".join((own or frames)[-1]) if frames else "unknown"

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return f"{self.op}{where} ({self.source})"


def origin_of(node: Node) -> Origin:
    if "origin" not in node.meta:
        node.meta["origin"] = describe(node)
    return node.meta["origin"]


def describe(node: Node, handle: int | None = None) -> Origin:
    stack = node.meta.get("nn_module_stack") or {}
    modules = [(path, str(kind)) for path, kind in stack.values()]
    # A piece of an op that was taken apart for an edge pass, for as long as it stays that piece.
    piece, whole = node.meta.get("piece_of", (None, None))
    op = whole if piece == op_name(node.target) else op_name(node.target)
    return Origin(node.name, op, node.meta.get("stack_trace") or "", modules, handle)


def key_of(node: Node) -> str:
    """A name for the node's value that is the same each time lowering starts again."""
    return node.meta.get("key", node.name)


def record_origins(graph: Graph) -> None:
    """Makes each op of the graph an origin of its own, with no treatment yet."""
    graph.owning_module.meta.pop(TREATMENTS, None)  # type: ignore[union-attr]
    for position, node in enumerate(graph.nodes, 1):
        node.meta.pop("origin", None)
        node.meta["key"] = node.name
        if node.op == "call_function":
            node.meta["origin"] = describe(node, position)
