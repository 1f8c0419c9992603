"""Losses and norms, in pieces whose ranges suit integers. PyTorch's own pieces lose much there."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.ir.nodes import aten
from lowerdeck.rewrites.table import REWRITES

_MEAN, _SUM = 1, 2
_RENORM_EPS = 1e-7


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss.mean() if reduction == _MEAN else loss.sum() if reduction == _SUM else loss


@REWRITES.add(aten.soft_margin_loss.default, fragile=True)
def soft_margin_as_softplus(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced(F.softplus(-(x * target)), reduction)


@REWRITES.add(aten.smooth_l1_loss.default, fragile=True)
def smooth_l1_by_clamping(
    x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0
) -> Tensor:
    """Only what is at most `beta` is squared."""
    distance = (x - target).abs()
    near = distance.clamp(max=beta)
    return _reduced(distance - near * (1 - near * (0.5 / beta)) if beta else distance, reduction)


@REWRITES.add(aten.renorm.default, fragile=True)
def renorm_by_clamping(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    require(maxnorm > 1000 * _RENORM_EPS, "PyTorch's eps matters at so small a norm")
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    norms = torch.linalg.vector_norm(x, p, others, keepdim=True)
    return x * (maxnorm / (norms + _RENORM_EPS).clamp(min=maxnorm))
