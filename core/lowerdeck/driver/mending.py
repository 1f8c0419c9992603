"""Measures what quantization costs, and mends a poor result, from the cheapest remedy on."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from lowerdeck.accuracy.bar import Floor
from lowerdeck.accuracy.common_classes import common_classes
from lowerdeck.accuracy.costs import BUDGET, Costs, Growth, compiled_cost, compiled_growth
from lowerdeck.accuracy.dynamic import dynamic_formats
from lowerdeck.accuracy.holdout import Holdout
from lowerdeck.accuracy.mixed_precision import Widening
from lowerdeck.accuracy.recovery import steps as recovery
from lowerdeck.accuracy.samples import Samples
from lowerdeck.errors import InputError, Revise
from lowerdeck.formats import placement
from lowerdeck.ir.ops import FAKE_QUANTIZE
from lowerdeck.options import Options
from lowerdeck.pipeline.method import LoweredMethod, Methods
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.quantize.pt2e import came_quantized
from lowerdeck.target import Rejected
from lowerdeck.util import progress
from lowerdeck.util.stopwatch import Stopwatch

Pipelines = Mapping[str, Pipeline]
# From under this, widening a few layers is not worth trying before recovery.
_NEAR_DB = 15.0
_TRIES_TO_FIT = 3
_LEAST_GAIN_DB = 0.5
# Estimates aim at this share of the budget, and at that after one has gone over.
_MOST_OF_IT, _MARGIN = 0.97, 0.85


def mend_accuracy(methods: Methods, options: Options, stopwatch: Stopwatch) -> None:
    if any(each.decisions.accuracy for each in methods.values()):
        return
    search = Search(methods, options, stopwatch)
    if not (best := search.starts):
        return
    best = search.with_dynamic_layers(best)
    may_recover = options.recover is None and search.can_recover
    if not options.recover:
        wider = search.widened(best, search.short_of_bar(best), is_first_try=may_recover)
        if not (may_recover and search.short_of_bar(wider)):
            search.finish(wider)
    search.finish(search.recovered(best))


class Search:
    """Tries decisions for all quantized methods, and judges them on held-out calls."""

    def __init__(self, methods: Methods, options: Options, stopwatch: Stopwatch) -> None:
        self._methods, self._options, self._stage = methods, options, stopwatch.stage
        self._floor, self._holdouts = Floor.of(options), dict[str, Holdout]()
        for name in filter(lambda name: self._is_to_measure(methods[name]), methods):
            with self._stage("measure"):
                holdout = Holdout(methods[name].pipeline, self._floor)
                self._holdouts |= {name: holdout} if _rounds(holdout.start) else {}
        self.starts: Pipelines = {name: each.start for name, each in self._holdouts.items()}
        self.can_recover = all(each.samples.has_enough for each in self._holdouts.values())

    def _is_to_measure(self, method: LoweredMethod) -> bool:
        options, pipeline = self._options, method.pipeline
        if all(scheme.is_float for scheme in pipeline.targets.named_schemes):
            return False
        if options.recover or self._floor:
            return bool(options.recover or (self._floor and not self._floor.takes_anything))
        # Whoever quantized a model has chosen what it may lose, and its float graph is gone.
        is_ours = pipeline.calibration.has_data and not came_quantized(method.source)
        return is_ours and options.verify is not False

    def short_of_bar(self, pipelines: Pipelines) -> list[str]:
        if self._floor.takes_anything if self._floor else self._options.verify is False:
            return []
        with self._stage("measure"):
            return [name for name, x in pipelines.items() if not self._holdouts[name].is_enough(x)]

    def with_dynamic_layers(self, pipelines: Pipelines) -> Pipelines:
        """All methods get the same formats, as they would from the user."""
        short = self.short_of_bar(pipelines)
        formats = {k: v for name in short for k, v in dynamic_formats(pipelines[name]).items()}
        if not formats:
            return pipelines
        with self._stage("widen"):
            progress.note(", ".join(f"trying {op} in {name}" for op, name in formats.items()))
            tried = {}
            for name, each in pipelines.items():
                fresh = each.revised(formats=formats).calibrated_by(each.calibration.afresh())
                tried[name] = fresh.restarted(self._methods[name].prepare(each.stages), each.stages)
            helps = all(self._gain(n, pipelines[n], tried[n]) > 0 for n in short)
        return tried if helps else pipelines

    def recovered(self, pipelines: Pipelines) -> Pipelines:
        if not self.can_recover:
            raise InputError(
                "recover needs at least 2 calibration batches for each method, since it holds some "
                "out to judge each step"
            )
        with self._stage("recover"):
            pipelines = recovery.rewritten(pipelines, self._samples)
        if not self._floor:
            pipelines = self.widened(pipelines, self.short_of_bar(pipelines))
        pipelines = self.tuned(pipelines)
        while self._floor and (short := self.short_of_bar(pipelines)):
            if (wider := self.widened(pipelines, short)) is pipelines:
                break
            pipelines = self.tuned(wider)
        return pipelines

    def tuned(self, pipelines: Pipelines) -> Pipelines:
        with self._stage("recover"):
            return recovery.tuned(pipelines, self._samples)

    @property
    def _samples(self) -> dict[str, Samples]:
        return {name: each.samples for name, each in self._holdouts.items()}

    def widened(
        self, pipelines: Pipelines, names: Sequence[str], is_first_try: bool = False
    ) -> Pipelines:
        """A floor is met whatever it costs. All methods get the same `precision`."""
        for name in (each for each in names if each in pipelines):
            start = pipelines[name]
            with self._stage("widen"):
                if self._floor:
                    wider = self._widening(name, start, None).until(self._holdouts[name].is_enough)
                elif is_first_try and self._decibels(name, start) < _NEAR_DB:
                    continue
                else:
                    wider = self._within_budget(name, start, is_first_try)
            if wider is not start:
                chosen = wider.decisions.precision
                others = {
                    other: each.revised(precision=chosen) for other, each in pipelines.items()
                }
                pipelines = others | {name: wider}
        return pipelines

    def finish(self, pipelines: Pipelines) -> NoReturn:
        with self._stage("measure"):
            done = {name: self._holdouts[name].finished(each) for name, each in pipelines.items()}
        raise Revise({name: replace(self._methods[name], pipeline=done[name]) for name in done})

    def _within_budget(self, name: str, start: Pipeline, is_first_try: bool) -> Pipeline:
        """The estimate of costs is coarse, so the vendor's compiler has the last word."""
        holdout, budget = self._holdouts[name], BUDGET
        if start.decisions.formats:
            budget = replace(budget, time=budget.time / 2)  # The dynamic layers have had some.
        rows = common_classes(start, holdout.samples.fitting)
        base = start.revised(precision={**start.decisions.precision, **rows})
        grown_by = Costs(base.final).bits / Costs(start.final).bits
        budget = replace(budget, size=(1 + _MOST_OF_IT * budget.size) / grown_by - 1)
        search = self._widening(name, base, budget)
        for _ in range(_TRIES_TO_FIT):
            wider = search.until(holdout.is_enough)
            is_worth_it = not is_first_try and self._gain(name, start, wider) >= _LEAST_GAIN_DB
            if not (holdout.is_enough(wider) or is_worth_it):
                break
            grown = Growth(0, 0)
            with contextlib.suppress(Rejected):  # Then the plain program's cost is not known yet.
                grown = compiled_growth(holdout.plain_cost, compiled_cost(wider))
            if grown.is_within(BUDGET):
                return wider
            share = _MARGIN / max(grown.size / BUDGET.size, grown.time / BUDGET.time)
            search.budget = budget = Growth(budget.size * share, budget.time * share)
        return start

    def _widening(self, name: str, start: Pipeline, budget: Growth | None) -> Widening:
        calls = self._holdouts[name].samples.fitting
        return Widening(start, calls, self._options.precision or (), budget)

    def _gain(self, name: str, before: Pipeline, after: Pipeline) -> float:
        return self._decibels(name, after) - self._decibels(name, before)

    def _decibels(self, name: str, pipeline: Pipeline) -> float:
        return self._holdouts[name].evaluation(pipeline).quality_db or 0.0


def _rounds(pipeline: Pipeline) -> bool:
    nodes = pipeline.final.graph.nodes
    return any(node.target in (FAKE_QUANTIZE, *placement.ATTACHED) for node in nodes)
