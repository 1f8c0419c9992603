"""Rounds one weight so that its layer's outputs change least, and not each entry by itself.

Columns are rounded one at a time, and those that remain make up for the error, by the inputs'
covariance: GPTQ (Frantar et al., 2023), in the form with one Cholesky factor (Chee et al., 2023).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowerdeck.formats.schemes import Weights
from lowerdeck.ir import ops
from lowerdeck.quantize.tuning import Rounding
from lowerdeck.quantize.weights import fitted_scale, integer_range, storable

_SCALES = {4: (1.0, 1.12, 1.06, 0.95, 0.9, 0.85, 0.8, 0.74), 8: (1.0, 0.9, 0.8, 0.65, 0.5)}
_COLUMNS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 2**22
_MOST_TIMES_USUAL = 2.0
_DAMPING, _TABLE_DAMPING, _DOUBT_IN_ROUNDING, _DOUBT_IN_AMENDS = 0.01, 0.3, 1.5, 5.0


@dataclass
class Moments:
    """Sums over the rows that a layer reads, for each of its groups."""

    rough: Tensor  # of products of the values in the quantized graph
    lost: Tensor  # of what those differ from float by, times them
    rows: int = 0

    @classmethod
    def empty(cls) -> "Moments":
        return cls(torch.zeros(()), torch.zeros(()))

    def add(self, exact: Tensor, rough: Tensor) -> None:
        """Each is [groups, rows, columns]."""
        self.rough = (rough.mT @ rough).add_(self.rough).nan_to_num_(0, 0, 0)
        self.lost = (tamed(exact - rough).mT @ rough).add_(self.lost).nan_to_num_(0, 0, 0)
        self.rows += rough.shape[1]


def tamed(errors: Tensor) -> Tensor:
    """Rows of errors, none much larger than the usual one.

    A few tokens of a transformer are huge and get clipped. Making up for that would spoil the rest.
    """
    sizes = errors.norm(dim=-1, keepdim=True)
    limit = _MOST_TIMES_USUAL * sizes.median(-2, keepdim=True).values
    return errors * (limit / sizes).nan_to_num(0).clamp(max=1)


def searched_scale(data: Tensor, counts: list[int], weights: Weights, matter: Tensor) -> Tensor:
    """The scales with the least squared error, in which each entry counts as `matter` says."""
    (blocks, per_block), (least, most) = ops.in_blocks(data, counts), integer_range(weights)
    within, matter = list(range(1, blocks.ndim, 2)), matter.expand(data.shape).reshape(blocks.shape)
    fitted = fitted_scale(data, counts, weights)
    best, lowest = fitted, torch.full_like(fitted, torch.inf)
    for share in _SCALES[4 if weights.bits <= 4 else 8]:
        scale = (fitted * share).clamp(min=torch.finfo(weights.scale_dtype).tiny)
        step = scale.to(weights.scale_dtype).float().reshape(per_block)
        error = (blocks / step).round_().clamp_(least, most).mul_(step).sub_(blocks)
        error = error.square_().mul_(matter).sum(within)
        best, lowest = scale.where(error < lowest, best), error.minimum(lowest)
    return storable(best, weights)


def nearest(data: Tensor, counts: list[int], weights: Weights) -> Rounding:
    """For a weight whose inputs are not known."""
    scale = searched_scale(data, counts, weights, torch.ones(()))
    blocks, per_block = ops.in_blocks(data, counts)
    steps = (blocks / scale.reshape(per_block)).round_().clamp_(*integer_range(weights))
    return Rounding(steps.to(torch.int8).reshape(data.shape), scale)


class Rounder:
    """For the layers that read one input."""

    def __init__(self, moments: Moments, is_table: bool = False) -> None:
        """The entries of a table are read as they are too, so they may not stray far."""
        level = moments.rough.diagonal(0, 1, 2).mean(1).clamp(min=1e-30)[:, None, None]
        self._order = (moments.rough.diagonal(0, 1, 2) / level[:, 0]).sum(0).argsort()
        rough = moments.rough.index_select(1, self._order).index_select(2, self._order).div_(level)
        back = self._order.argsort()
        power = rough.diagonal(0, 1, 2)
        typical = power.median(1, keepdim=True).values
        damping = (_DAMPING + is_table * _TABLE_DAMPING) * typical + 1e-4 * (1 + power)
        # With few rows, much of what seems to be covariance is chance.
        chance = power.clamp(max=1) * (power.shape[1] / moments.rows)
        factor = _cholesky(rough, damping + _DOUBT_IN_ROUNDING * chance)
        self._factor = factor / factor.diagonal(0, 1, 2)[:, None]
        self._matter = factor.diagonal(0, 1, 2).square()[:, back]
        # What the weights would have to change by, to give float's outputs from rough inputs.
        self._lost = moments.lost.index_select(2, self._order).div_(level)
        self._doubting, self._back = _cholesky(rough, damping + _DOUBT_IN_AMENDS * chance), back

    def round(self, data: Tensor, counts: list[int], weights: Weights) -> Rounding:
        groups = len(self._factor)
        if groups == 1 and counts[0] > 1 and data.numel() > _ENTRIES_AT_ONCE and len(data) > 1:
            parts = [self.round(x, [len(x), *counts[1:]], weights) for x in data.chunk(2)]
            return Rounding(
                torch.cat([x.integers for x in parts]), torch.cat([x.scale for x in parts])
            )
        aim = data.reshape(groups, len(data) // groups, -1)
        aim = aim + torch.cholesky_solve((aim @ self._lost).mT, self._doubting)[:, self._back].mT
        matter = self._matter[:, None].expand(aim.shape).reshape(data.shape)
        scale = searched_scale(aim.reshape(data.shape), counts, weights, matter)
        steps = ops.DEQUANTIZE_CONSTANT(torch.ones_like(data), scale, 0, 0).reshape(aim.shape)
        columns, steps = (x.permute(2, 0, 1)[self._order] for x in (aim, steps))
        integers = self._in_turn(columns, steps, integer_range(weights))[self._order.argsort()]
        return Rounding(integers.permute(1, 2, 0).reshape(data.shape).contiguous(), scale)

    def _in_turn(self, aim: Tensor, steps: Tensor, bounds: tuple[int, int]) -> Tensor:
        """Each is [columns, groups, outputs]. The strongest columns are last, and go first."""
        integers, errors = torch.empty_like(aim), torch.zeros_like(aim)
        for end in range(len(aim), 0, -_COLUMNS_AT_ONCE):
            start = max(end - _COLUMNS_AT_ONCE, 0)
            owed = self._factor[:, end:, start:end].mT @ errors[end:].transpose(0, 1)
            wanted = aim[start:end] + owed.transpose(0, 1)
            shares = self._factor[:, start:end, start:end].permute(2, 0, 1)[:, :, None].contiguous()
            recent = errors[start:end].transpose(0, 1)
            for at in reversed(range(start, end)):
                value = (shares[at - start] @ recent)[:, 0].add_(wanted[at - start])
                whole = torch.clamp(value.div_(steps[at]).round_(), *bounds, out=integers[at])
                torch.addcmul(aim[at], whole, steps[at], value=-1, out=errors[at])
        return integers.to(torch.int8)


def _cholesky(matrix: Tensor, damping: Tensor) -> Tensor:
    """Sums in float32 can leave a matrix just short of definite, which more damping mends."""
    damped = matrix.clone()
    damped.diagonal(0, 1, 2).add_(damping)
    factor, failures = torch.linalg.cholesky_ex(damped)
    return _cholesky(matrix, 10 * damping) if failures.any() else factor
