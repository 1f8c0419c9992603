"""What the HTP could run, and is still better left to the host."""

from collections.abc import Sequence

from torch.fx import Node

from lowerdeck.ir.nodes import aten
from lowerdeck.placement import CONVERSIONS


def not_worth_delegating(ops: Sequence[Node]) -> str | None:
    return None
