"""Works through a large tensor in pieces that fit the processor's cache.

Done at once, each step of a formula would fill fresh memory of the tensor's size.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ELEMENTS = 2**17


def in_memory_order(values: Tensor) -> Tensor:
    """Every element once, along one axis. Unlike flattening, this copies no permuted tensor."""
    return values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)


def flat_pieces(values: Tensor) -> Sequence[Tensor]:
    return in_memory_order(values).split(_ELEMENTS)


def elementwise(formula: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """`formula(*operands).to(dtype)`. The other operands broadcast to the first."""
    first = operands[0]
    if first.numel() <= _ELEMENTS:
        return formula(*operands).to(dtype)
    axis = max(range(first.ndim), key=lambda axis: (first.shape[axis] > 1, first.stride(axis)))
    step = max(_ELEMENTS * first.shape[axis] // first.numel(), 1)
    result = torch.empty_like(first, dtype=dtype)
    split = (each.expand_as(first).split(step, axis) for each in (result, *operands))
    for target, *parts in zip(*split, strict=True):
        target.copy_(formula(*parts))
    return result
