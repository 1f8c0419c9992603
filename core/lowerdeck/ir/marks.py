"""Notes that a backend's pass leaves on ops for its rules. An op's pieces inherit them."""

from torch.fx import Node


def mark(node: Node, name: str) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), name: True}


def is_marked(node: Node, name: str) -> bool:
    return name in node.meta.get("custom", ())
