"""What Core ML could run, and is still better left to the host."""

from collections.abc import Sequence

from torch.fx import Node

from lowerdeck.ir.nodes import aten
from lowerdeck.placement import CONVERSIONS


def not_worth_delegating(ops: Sequence[Node]) -> str | None:
    """The host reshapes without copying, and a Core ML model would have to be loaded for it."""
    if all(node.target in (aten.reshape.default, *CONVERSIONS) for node in ops):
        return "a lone reshape is not worth a Core ML model"
    return None
