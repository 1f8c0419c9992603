"""Judges a method's pipelines on calibration calls that do not set their ranges."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from lowerdeck.accuracy.bar import GOOD, Floor
from lowerdeck.accuracy.comparison import Comparison, Pair
from lowerdeck.accuracy.costs import compiled_cost
from lowerdeck.accuracy.recovery.ranges import weighted_ranges
from lowerdeck.accuracy.samples import Samples
from lowerdeck.accuracy.tally import Tally
from lowerdeck.ir.editor import Editor
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.report import Evaluation

HELD_OUT = "held-out samples"


class Holdout:
    """`start` is the given pipeline, with ranges from the calls that are not held out."""

    def __init__(self, pipeline: Pipeline, floor: Floor | None) -> None:
        self.samples, self._floor = Samples.of(pipeline), floor
        self.start = pipeline.calibrated_by(pipeline.calibration.fed_by(self.samples.feed))
        self._comparison = (
            Comparison(self.samples.calls, True) if floor else self.samples.comparison
        )
        self._verdicts = WeakKeyDictionary[Editor, tuple[Evaluation, bool]]()

    @functools.cached_property
    def plain_cost(self) -> tuple[int, int]:
        return compiled_cost(self.start)

    def evaluation(self, pipeline: Pipeline) -> Evaluation:
        return self._judged(pipeline)[0]

    def is_enough(self, pipeline: Pipeline) -> bool:
        return self._judged(pipeline)[1]

    def finished(self, pipeline: Pipeline) -> Pipeline:
        """A copy that knows its accuracy, and takes its ranges from all of the data."""
        source = HELD_OUT if self.samples.are_apart else "the calibration data itself"
        found = replace(self.evaluation(pipeline), data=source, read=pipeline.calibration.count)
        whole, tuning = pipeline.revised(accuracy=found), pipeline.decisions.tuning
        whole = whole.calibrated_by(pipeline.calibration.fed_by(None))
        if not tuning.histograms:
            return whole
        plain = whole.revised(tuning=replace(tuning, histograms={}))
        weight = next(iter(tuning.histograms.values())).clipping_weight
        tunings = weighted_ranges(plain, self.samples.calls, [weight])
        return whole.revised(tuning=tunings[0]) if tunings else plain

    def _judged(self, pipeline: Pipeline) -> tuple[Evaluation, bool]:
        if pipeline.final not in self._verdicts:
            pairs = self._comparison.pairs(pipeline.final)
            if self._floor:
                self._verdicts[pipeline.final] = self._against(self._floor, pipeline, pairs)
            else:
                found = self._total(pipeline, pairs)
                self._verdicts[pipeline.final] = found, not GOOD.shortfall(found)
        return self._verdicts[pipeline.final]

    def _against(
        self, floor: Floor, pipeline: Pipeline, pairs: list[Pair]
    ) -> tuple[Evaluation, bool]:
        # What holds in each quarter of the data is likelier to hold on other data. A metric, such
        # as an accuracy, may mean little on so few calls.
        count, in_decibels = len(self.samples.held_out), replace(floor, min_metric=None)
        ends = range(len(pairs), 0, -count)
        quarters = [self._total(pipeline, pairs[max(end - count, 0) : end]) for end in ends]
        is_short = any(map(in_decibels.shortfall, quarters))
        return quarters[0], not (is_short or floor.shortfall(self._total(pipeline, pairs)))

    def _total(self, pipeline: Pipeline, pairs: Iterable[Pair]) -> Evaluation:
        metric = self._floor.metric if self._floor else None
        nodes = self._comparison.nodes(pipeline.final)
        tally = Tally(pipeline.method, pipeline.canonical, nodes, metric)
        for pair in pairs:
            tally.add(*pair)
        return tally.total()
