"""Notes that are left on ops for a later stage to read. An op's pieces inherit them."""

import contextlib
from collections.abc import Iterator

from torch.fx import Node

# For `verify`: a backend's own op gives positions, as `argmax` does, which rounding can change.
CHOOSES = "chooses"
# For placing: the op computes in fp32, or else on the host.
EXACT = "exact"


def mark(node: Node, name: str) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), name: True}


@contextlib.contextmanager
def marked(node: Node, name: str) -> Iterator[None]:
    """Mark only the pieces that are made of the node meanwhile."""
    before = node.meta.get("custom", {})
    mark(node, name)
    try:
        yield
    finally:
        node.meta["custom"] = before


def is_marked(node: Node, name: str) -> bool:
    return name in node.meta.get("custom", ())
