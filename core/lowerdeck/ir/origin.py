"""Ties each node to the op in the user's model that it came from."""

import os
import re
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from lowerdeck.ir.nodes import op_name

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@dataclass(frozen=True)
class GivenWeights:
    """How torchao quantized a layer or a table, before it came to be lowered."""

    bits: int  # that hold its integers, once the zero points are taken off
    block_size: int | None  # None if each output channel has one scale
    dynamic: bool  # its input is quantized at run time

    def __str__(self) -> str:
        return f"{self.bits}-bit weights" + f" in blocks of {self.block_size}" * bool(
            self.block_size
        )


@dataclass(eq=False)
class Origin:
    """One op of the exported model. Every node that replaces it shares this object."""

    name: str
    op: str
    stack_trace: str = ""
    modules: list[tuple[str, str]] = field(default_factory=list)  # (path, class), outermost first
    handle: int | None = None  # the debug handle that ties a profile to this op
    keep_on_host: bool = False
    fallback_reason: str | None = None  # why the main target passed it on
    precision: str | None = None
    weight_scale: torch.Tensor | None = None  # from a model that was already quantized
    given_weights: GivenWeights | None = None
    passed_over: dict[str, str] = field(default_factory=dict)  # why each better scheme was not used

    @property
    def module(self) -> str:
        return self.modules[-1][0] if self.modules else ""

    @property
    def source(self) -> str:
        """The innermost line that the user wrote, or else the innermost line."""
        frames = _FRAME.findall(self.stack_trace)
        own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
        return ":".join((own or frames)[-1]) if frames else "unknown"

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return f"{self.op}{where} ({self.source})"


def origin_of(node: Node) -> Origin:
    if "origin" not in node.meta:
        node.meta["origin"] = describe(node)
    return node.meta["origin"]


def describe(node: Node) -> Origin:
    stack = node.meta.get("nn_module_stack") or {}
    modules = [(path, str(kind)) for path, kind in stack.values()]
    # A piece of an op that was taken apart for an edge pass, for as long as it stays that piece.
    piece, whole = node.meta.get("piece_of", (None, None))
    op = whole if piece == op_name(node.target) else op_name(node.target)
    return Origin(node.name, op, node.meta.get("stack_trace") or "", modules)


def key_of(node: Node) -> str:
    """A name for the node's value that is the same each time lowering starts again."""
    return node.meta.get("key", node.name)


def record_origins(graph: Graph) -> None:
    for position, node in enumerate(graph.nodes, 1):
        node.meta.pop("origin", None)
        node.meta["key"] = node.name
        if node.op == "call_function":
            origin_of(node).handle = position
