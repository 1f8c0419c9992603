"""Judges a method's final graphs on calibration calls that do not set their ranges.

The graphs run in PyTorch, which is far quicker than compiling each.
"""

import functools
from dataclasses import replace
from typing import Any

import torch

from lowerdeck.accuracy.bar import Bar
from lowerdeck.accuracy.recovery.ranges import weighted_ranges
from lowerdeck.accuracy.samples import Samples, run_call
from lowerdeck.accuracy.tally import Tally
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.program import user_outputs
from lowerdeck.options import Metric
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.report import Evaluation


class Holdout:
    def __init__(self, pipeline: Pipeline, bar: Bar, metric: Metric | None) -> None:
        self.samples, self._bar = Samples.of(pipeline), bar
        self.start = replace(pipeline, calibration=pipeline.calibration.fed_by(self.samples.feed))
        self._tally = functools.partial(Tally, pipeline.method, pipeline.canonical, metric)
        self._expected: list[list[Any]] = []

    def evaluation(self, pipeline: Pipeline) -> Evaluation:
        return self._total(self._pairs(pipeline)[-len(self.samples.held_out) :])

    def is_enough(self, pipeline: Pipeline) -> bool:
        pairs, count = self._pairs(pipeline), len(self.samples.held_out)
        # What holds in each quarter of the data is likelier to hold on other data. A metric, such
        # as an accuracy, may mean little on so few calls.
        quarters = [pairs[max(end - count, 0) : end] for end in range(len(pairs), 0, -count)]
        in_decibels = replace(self._bar, min_metric=None)
        return not self._bar.shortfall(self._total(pairs)) and not any(
            in_decibels.shortfall(self._total(each)) for each in quarters
        )

    def finished(self, pipeline: Pipeline) -> Pipeline:
        """A copy that knows its accuracy, and takes its ranges from all of the data."""
        tuning, data = pipeline.decisions.tuning, pipeline.calibration.fed_by(None)
        whole = replace(pipeline.revised(accuracy=self.evaluation(pipeline)), calibration=data)
        if not tuning.histograms:
            return whole
        plain = whole.revised(tuning=replace(tuning, histograms={}))
        weight = next(iter(tuning.histograms.values())).clipping_weight
        return whole.revised(tuning=weighted_ranges(plain, self.samples.calls, [weight])[0])

    @torch.no_grad()
    def _pairs(self, pipeline: Pipeline) -> list[tuple[list[Any], list[Any]]]:
        def outputs(kind: type[Evaluator]) -> list[list[Any]]:
            final, run = pipeline.final, kind(pipeline.final.program)
            return [
                user_outputs(final.program, run_call(run, final, x)) for x in self.samples.calls
            ]

        self._expected = self._expected or outputs(UnroundedRun)
        return list(zip(outputs(Evaluator), self._expected, strict=True))

    def _total(self, pairs: list[tuple[list[Any], list[Any]]]) -> Evaluation:
        tally = self._tally()
        for pair in pairs:
            tally.add(*pair)
        return tally.total()
