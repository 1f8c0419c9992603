"""The figure by which recovery's steps are compared."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.accuracy.comparison import Comparison
from lowerdeck.accuracy.judged import Scores, scores_in
from lowerdeck.accuracy.runs import real_part
from lowerdeck.accuracy.tally import ScoreSums, can_be_scores
from lowerdeck.ir.editor import Editor


def quality_db(comparison: Comparison, final: Editor) -> float:
    """The signal-to-noise ratio of a final graph's outputs, each counting alike."""
    kinds = list(map(scores_in, comparison.nodes(final)))
    noise, signal = torch.zeros(2, len(kinds), dtype=torch.float64)
    sums: Sequence[ScoreSums] = [ScoreSums() for _ in kinds]
    for actual, expected in comparison.pairs(final):
        for at, (rough, exact) in enumerate(zip(actual, expected, strict=True)):
            real = real_part(exact)
            error = rough - exact if rough.shape == exact.shape else exact
            noise[at] += _length(error.where(real, 0).nan_to_num_())
            signal[at] += _length(exact.where(real, 0))
            if can_be_scores(kinds[at], rough, exact):
                sums[at].add(rough, exact)
    ratios = (noise / signal).square()
    for at, (kind, each) in enumerate(zip(kinds, sums, strict=True)):
        if each.are_scores(kind):
            own = 10 ** (-each.decibels / 10)
            ratios[at] = own if kind is Scores.YES else (ratios[at] + own) / 2
    ratio = ratios[signal > 0].mean().nan_to_num(0).item()
    return -10 * math.log10(ratio) if ratio else math.inf


def _length(values: Tensor) -> Tensor:
    """The lengths of all rows, added up. With squares, a few tokens that flip would decide."""
    rows = values.flatten(2) if values.ndim > 3 else torch.atleast_1d(values)
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.double).sum()
