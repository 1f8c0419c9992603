"""Rewrites that suit XNNPACK alone. They are tried before the shared ones."""

import math

import torch
from torch import Tensor

from lowerdeck import rewrites as shared
from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.shapes import is_static, same_size
from lowerdeck.ir.tracer import is_constant

_own = shared.Rewrites()
_MANY_COPIES = 16


@_own.add(aten.mean.dim)
def mean_as_linear(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Needs no reshape, which XNNPACK cannot do with two dynamic dimensions."""
    require(not is_static(x.shape) and is_static([x.shape[dim] for dim in dims]), "no gain")
    for dim in dims:
        weight = torch.full([1, x.shape[dim]], 1 / x.shape[dim], dtype=x.dtype)
        x = torch.nn.functional.linear(x.movedim(dim, -1), weight).movedim(-1, dim)
    return x


@_own.add(aten.expand.default, fragile=True)
def expand_as_product(x: Tensor, shape: list[int]) -> Tensor:
    """XNNPACK has no broadcast of its own, but its multiply does broadcast."""
    grown = [1 if same_size(new, old) else new for new, old in zip(shape, x.shape, strict=True)]
    require(is_static(grown) and not is_constant(x), "it grows to a dynamic size")
    require(math.prod(grown) > _MANY_COPIES, "a few copies are quicker")
    for dim, size in enumerate(grown):
        if size > 1:
            x = x * torch.ones(size, *[1] * (x.ndim - dim - 1), dtype=x.dtype)
    return x


@_own.add(aten.cat.default)
def cat_in_fives(tensors: list[Tensor], dim: int) -> Tensor:
    require(len(tensors) > 5, "few enough already")
    while len(tensors) > 1:
        tensors = [
            torch.cat(tensors[start : start + 5], dim) for start in range(0, len(tensors), 5)
        ]
    return tensors[0]


REWRITES = shared.REWRITES.extended_with(_own)
