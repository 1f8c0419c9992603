"""Adds up how a program's outputs compare with float's, over many calls."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.accuracy.judged import Scores, scores_in
from lowerdeck.errors import InputError, first_line
from lowerdeck.options import Metric
from lowerdeck.report import Evaluation
from lowerdeck.util.compare import snr_db

# Values that spread further than this are no scores, but quantities such as coordinates.
_WIDEST_SCORES = 8.0
_FEWEST_CLEAR_ROWS = 4


@dataclass
class ScoreSums:
    """Sums over the rows of some scores, each of which a softmax makes a distribution."""

    rows: int = 0
    divergence: float = 0  # Kullback and Leibler's, of ours from float's
    information: float = 0  # the same, of knowing nothing
    spread: float = 0
    clear: int = 0  # rows whose top class is at least twice as likely as the next
    clear_and_equal: int = 0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = (x.reshape(-1, x.shape[-1]).float() for x in (actual, expected))
        ours, theirs = actual.log_softmax(1), expected.log_softmax(1)
        likely, (top, classes) = theirs.exp(), theirs.topk(2)
        terms = (theirs - ours).mul_(likely).where(likely > 0, 0).nan_to_num_(math.inf, math.inf)
        self.divergence += max(terms.sum(dtype=torch.double).item(), 0)
        entropy = -theirs.mul_(likely).nansum(dtype=torch.double).item()
        self.information += len(ours) * math.log(ours.shape[1]) - entropy
        self.spread += expected.std(1).nansum().item()
        is_clear = top[:, 0] - top[:, 1] >= math.log(2)
        self.rows, self.clear = self.rows + len(ours), self.clear + int(is_clear.sum())
        self.clear_and_equal += int((is_clear & (ours.argmax(1) == classes[:, 0])).sum())

    def are_scores(self, kind: Scores) -> bool:
        is_narrow = self.spread <= _WIDEST_SCORES * self.rows
        # Below this, the rounding of the softmax itself would be measured.
        return self.information > 1e-3 * self.rows and (kind is Scores.YES or is_narrow)

    @property
    def decibels(self) -> float:
        """For small scores, this is the signal-to-noise ratio about each row's mean."""
        return _decibels(self.information, self.divergence)


def can_be_scores(kind: Scores, actual: Tensor, expected: Tensor) -> bool:
    has_rows = actual.shape == expected.shape and expected.numel() and expected.ndim
    return bool(kind is not Scores.NO and has_rows and expected.shape[-1] > 1)


class Tally:
    """`nodes` are those of the values that are added, and `program` says how it returns them."""

    def __init__(
        self, method: str, program: ExportedProgram, nodes: Sequence[Any], metric: Metric | None
    ) -> None:
        self._method, self._structure, self._metric = method, program.call_spec.out_spec, metric
        self._kinds, self._sums = list(map(scores_in, nodes)), dict[int, ScoreSums]()
        self._calls, self._worst, self._scores = 0, math.inf, list[float]()
        self._signal, self._noise, self._agreeing, self._rows = Counter[int](), Counter[int](), 0, 0

    def add(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        self._calls += 1
        every = enumerate(zip(actual, expected, strict=True))
        pairs = {at: pair for at, pair in every if isinstance(pair[1], Tensor)}
        for at, (ours, theirs) in pairs.items():
            if theirs.is_floating_point() and theirs.numel():
                self._add_floats(at, ours, theirs)
        ours, theirs = map(_classes, next(iter(pairs.values()))) if pairs else (None, None)
        if theirs is not None:
            if ours is not None and ours.shape == theirs.shape:
                self._agreeing += int((ours == theirs).sum())
            self._rows += theirs.numel()
        if self._metric:
            results = (pytree.tree_unflatten(list(x), self._structure) for x in (actual, expected))
            self._scores.append(_score(self._metric, *results))

    def _add_floats(self, at: int, actual: Tensor, expected: Tensor) -> None:
        if can_be_scores(self._kinds[at], actual, expected):
            self._sums.setdefault(at, ScoreSums()).add(actual, expected)
        real = expected.isfinite()  # Integers hold no infinities.
        # A length that depends on the data may differ, and then nothing can be paired up.
        is_even, expected = actual.shape == expected.shape, expected.where(real, 0)
        ratio = snr_db(actual.where(real, 0), expected) if is_even else 0.0
        power = torch.linalg.vector_norm(expected, dtype=torch.double).item() ** 2
        self._signal[at] += power
        self._noise[at] += power and power * 10 ** (-ratio / 10)
        self._worst = min(self._worst, ratio)

    def total(self) -> Evaluation:
        ratios = {at: _decibels(x, self._noise[at]) for at, x in self._signal.items() if x}
        sums = {at: each for at, each in self._sums.items() if each.are_scores(self._kinds[at])}
        only_scores = {at for at in sums if self._kinds[at] is Scores.YES}
        qualities = [x for at, x in ratios.items() if at not in only_scores]
        qualities += [each.decibels for each in sums.values()]
        if self._signal and not ratios and self._worst < math.inf:
            qualities.append(self._worst)  # Float gives nothing but zeros, and we do not.
        clear = [
            x.clear_and_equal / x.clear for x in sums.values() if x.clear >= _FEWEST_CLEAR_ROWS
        ]
        return Evaluation(
            self._method,
            self._calls,
            min(ratios.values(), default=self._worst) if self._signal else None,
            self._worst if self._signal else None,
            self._agreeing / self._rows if self._rows else None,
            sum(self._scores) / len(self._scores) if self._scores else None,
            max((each.divergence / each.rows for each in sums.values()), default=None),
            min(clear, default=None),
            min(qualities, default=None),
        )


def _decibels(signal: float, noise: float) -> float:
    return 10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf


def _classes(output: Tensor) -> Tensor | None:
    """Integers are classes already. Scores lie along the last axis, or an image's channels."""
    if not (output.is_floating_point() or output.is_complex()):
        return output
    axis = 1 if output.ndim > 3 else -1
    has_scores = output.ndim and output.numel() and output.shape[axis] > 1
    return output.argmax(axis) if has_scores and not output.is_complex() else None


def _score(metric: Metric, actual: Any, expected: Any) -> float:
    try:
        score = metric(actual, expected)
    except Exception as error:  # It is the user's code, which may raise anything.
        raise InputError(f"metric(actual, expected) failed: {first_line(error)}") from error
    if isinstance(score, Tensor) and score.numel() and not score.is_complex():
        return score.double().mean().item()
    if not hasattr(score, "__float__") or getattr(score, "size", 1) != 1:
        raise InputError(f"metric must return a number, not {type(score).__name__}")
    return float(score)
