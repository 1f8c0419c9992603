"""Adds up how a program's outputs compare with float's, over many calls."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError, first_line
from lowerdeck.options import Metric
from lowerdeck.report import Evaluation
from lowerdeck.util.compare import snr_db


class Tally:
    def __init__(self, method: str, program: ExportedProgram, metric: Metric | None) -> None:
        self._method, self._structure, self._metric = method, program.call_spec.out_spec, metric
        self._calls, self._worst, self._scores = 0, math.inf, list[float]()
        self._signal, self._noise, self._agreeing, self._rows = Counter[int](), Counter[int](), 0, 0

    def add(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        self._calls += 1
        pairs = [pair for pair in zip(actual, expected, strict=True) if isinstance(pair[1], Tensor)]
        for at, (ours, theirs) in enumerate(pairs):
            if theirs.is_floating_point() and theirs.numel():
                # A length that depends on the data may differ, and then nothing can be paired up.
                ratio = snr_db(ours, theirs) if ours.shape == theirs.shape else 0.0
                power = theirs.double().nan_to_num(0, 0, 0).square().sum().item()
                self._signal[at] += power
                self._noise[at] += power and power * 10 ** (-ratio / 10)
                self._worst = min(self._worst, ratio)
        if pairs and (classes := _classes(pairs[0][1])) is not None:
            ours = _classes(pairs[0][0])
            if ours is not None and ours.shape == classes.shape:
                self._agreeing += int((ours == classes).sum())
            self._rows += classes.numel()
        if self._metric:
            results = (pytree.tree_unflatten(list(x), self._structure) for x in (actual, expected))
            self._scores.append(_score(self._metric, *results))

    def total(self) -> Evaluation:
        ratios = [
            _decibels(signal, self._noise[at]) for at, signal in self._signal.items() if signal
        ]
        return Evaluation(
            self._method,
            self._calls,
            min(ratios, default=self._worst) if self._signal else None,
            self._worst if self._signal else None,
            self._agreeing / self._rows if self._rows else None,
            sum(self._scores) / len(self._scores) if self._scores else None,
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
