"""Judges an output whose rows the data picks, such as the boxes that survive suppression.

Rounding can change which rows are picked, and so their number and order. Such an output is then
compared as a set: each row with the nearest one on the other side.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.util.compare import Verdict

# How many times further than any randomly rounded run a right program can be.
_SPREAD = 2


def judge_as_set(
    axis: int, actual: Tensor, expected: Tensor, reference: Tensor | None, runs: Sequence[Tensor]
) -> Verdict | None:
    """A verdict if rounding explains the difference. `reference` is a quantized program's."""
    actual, expected, own, *others = (
        _rows(x, axis)
        for x in (actual, expected, runs[0] if reference is None else reference, *runs)
    )
    # The runs are of our own graph, which may be wrong. So only their spread explains anything.
    judged = (actual, expected) if reference is None else (actual,)
    measures = [_gap, lambda a, b: abs(len(a) - len(b))]
    if all(len(run) == len(own) for run in others):
        measures.append(_gap_in_order)
    allowed = [_SPREAD * max(measure(run, own) for run in others) for measure in measures]
    for measure, most in zip(measures, allowed, strict=True):
        if not all(measure(rows, own) <= most for rows in judged):
            return None
    level = _rms(expected)
    can_tell = not level or allowed[0] < level
    return Verdict(
        None,
        _db(level, _gap(actual, expected)),
        None if reference is None else _db(level, _gap(own, expected)),
        None if can_tell else "rounding alone changes which rows it has as much as a fault would",
    )


def _rows(x: Tensor, axis: int) -> Tensor:
    x = x.movedim(axis, 0).double().nan_to_num(0, 0, 0)
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _gap(a: Tensor, b: Tensor) -> float:
    """The root mean square of how far each row is from the nearest one on the other side."""
    if not (a.numel() and b.numel()):
        return _rms(torch.cat([a, b]))
    apart = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    return _rms(torch.cat([apart.amin(0), apart.amin(1)])) / math.sqrt(a.shape[1])


def _gap_in_order(a: Tensor, b: Tensor) -> float:
    return _rms(a - b)


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item() if x.numel() else 0.0


def _db(signal: float, noise: float) -> float | None:
    return None if not signal else 20 * math.log10(signal / noise) if noise else math.inf
