"""Rewrites onto the ops that CMSIS-NN computes best."""

from typing import Any

from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten

_own = shared.Rewrites()


@_own.add(aten.avg_pool2d.default)
def whole_average_as_mean(
    x: Tensor, kernel: list[int], stride: list[int], pad: list[int], *options: Any
) -> Tensor:
    """A mean has a scale of its own, where pooling would keep its input's far coarser one."""
    is_whole = list(x.shape[2:]) == list(kernel) and not any(pad) and not options[-1]
    require(is_whole, "it is not one plain window")
    return x.mean((2, 3), keepdim=True)


REWRITES = shared.REWRITES.extended_with(_own)
