"""What the memory plan may assume of the kernels on a target's host."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from lowerdeck.ir.nodes import aten
from lowerdeck.pte.strips import Scratch, Window

__all__ = ["KernelTraits", "Scratch", "Window"]

_ELEMENTWISE = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.clamp.default, aten.hardtanh.default, aten.relu.default, aten.abs.default),
    *(aten.sigmoid.default, aten.tanh.default, aten.exp.default, aten.sqrt.default),
    *(aten.rsqrt.default, aten.maximum.default, aten.minimum.default),
)


@dataclass(frozen=True)
class KernelTraits:
    # Each value of such an op's result needs only its operands' values at the same position.
    elementwise: Collection[Any] = _ELEMENTWISE
    works_in_place: bool = True  # whether those may write over an operand
    permutes: Collection[Any] = (aten.permute_copy.default,)
    # How a call slides a window along an axis, if it does. Without this there are no strips.
    window_of: Callable[[Node, int], Window | None] | None = None

    def adding(
        self, elementwise: Collection[Any], permutes: Collection[Any] = ()
    ) -> "KernelTraits":
        more = (*self.elementwise, *elementwise), (*self.permutes, *permutes)
        return replace(self, elementwise=more[0], permutes=more[1])
