"""Wins accuracy back for the quantized methods, and holds the program to the user's floor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from lowerdeck.accuracy.bar import Bar
from lowerdeck.accuracy.holdout import Holdout
from lowerdeck.accuracy.mixed_precision import Widening
from lowerdeck.accuracy.recovery.steps import recover
from lowerdeck.driver.program import Program
from lowerdeck.errors import InputError, LoweringError, Revise
from lowerdeck.options import Options
from lowerdeck.pipeline.method import Methods
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.report import Evaluation
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.evaluation import evaluate, named_calls

Pipelines = Mapping[str, Pipeline]


def mend_accuracy(methods: Methods, options: Options, stopwatch: Stopwatch) -> None:
    is_wanted = options.recover or Bar.of(options)
    if not is_wanted or any(each.decisions.accuracy for each in methods.values()):
        return
    search = _Search(methods, options, stopwatch)
    if best := search.starts:
        best = search.recovered(best) if options.recover else best
        search.finish(search.widened(best, search.short_of_bar(best)))


def hold_to_bar(program: Program, options: Options, stopwatch: Stopwatch) -> None:
    """Judges the emitted program, which may fall short where its final graph did not."""
    methods, report, floor = program.methods, program.report, Bar.of(options)
    with stopwatch.stage("evaluate"):
        found = _evaluated(program, _calibration_calls(methods), options) if floor else []
        tested = _evaluated(program, _test_calls(methods, options.test_data), options)
    if floor and floor.min_metric is None and all(each.snr_db is None for each in found):
        raise InputError("min_snr_db needs a float output; for other outputs, give a metric")
    report.evaluation = min(tested or found, key=lambda x: x.snr_db or 0, default=None)
    if floor and (short := {x.method: why for x in found if (why := floor.shortfall(x))}):
        search = _Search(methods, options, stopwatch)
        wider = search.widened(search.starts, list(short))
        if any(x.decisions.precision != methods[n].decisions.precision for n, x in wider.items()):
            search.finish(wider)
        name, why = min(short.items())
        raise LoweringError(
            f"{name} does not reach the floor in the formats of {report.target}: "
            f"with {len(report.widened)} ops widened, the best is {why}",
            "widen",
        )


class _Search:
    """Tries decisions for all quantized methods, and judges them on held-out calls."""

    def __init__(self, methods: Methods, options: Options, stopwatch: Stopwatch) -> None:
        self._methods, self._options, self._stage = methods, options, stopwatch.stage
        with self._stage("evaluate"):
            self._holdouts = {
                name: Holdout(each.pipeline, Bar.of(options) or Bar(), options.metric)
                for name, each in methods.items()
                if not all(scheme.is_float for scheme in each.pipeline.targets.named_schemes)
            }
        self.starts = {name: each.start for name, each in self._holdouts.items()}

    def short_of_bar(self, pipelines: Pipelines) -> list[str]:
        with self._stage("evaluate"):
            return [name for name, x in pipelines.items() if not self._holdouts[name].is_enough(x)]

    def recovered(self, pipelines: Pipelines) -> dict[str, Pipeline]:
        samples = {name: each.samples for name, each in self._holdouts.items()}
        for name in (name for name, each in samples.items() if not each.has_enough):
            raise InputError(
                f"recover needs at least 2 calibration batches for {name}, "
                "since it holds some out to judge each step"
            )
        with self._stage("recover"):
            return recover(pipelines, samples)

    def widened(self, pipelines: Pipelines, names: list[str]) -> Pipelines:
        """All methods get the same `precision`, as they would from the user."""
        for name in (each for each in names if each in pipelines):
            holdout, fixed = self._holdouts[name], self._options.precision or ()
            with self._stage("widen"):
                search = Widening(pipelines[name], holdout.samples.fitting, fixed)
                chosen = (wider := search.until(holdout.is_enough)).decisions.precision
            pipelines = {n: x.revised(precision=chosen) for n, x in pipelines.items()} | {
                name: wider
            }
        return pipelines

    def finish(self, pipelines: Pipelines) -> NoReturn:
        with self._stage("evaluate"):
            done = {name: self._holdouts[name].finished(each) for name, each in pipelines.items()}
        raise Revise({name: replace(self._methods[name], pipeline=done[name]) for name in done})


def _evaluated(
    program: Program, calls: list[tuple[str, Any]], options: Options
) -> list[Evaluation]:
    metrics = dict.fromkeys((name for name, _ in calls), options.metric)
    executor = program.load_repeatable() if calls else None
    return list(evaluate(program.methods, executor, calls, metrics).values()) if executor else []


def _calibration_calls(methods: Methods) -> list[tuple[str, Any]]:
    sequences = {id(x): x for m in methods.values() if (x := m.pipeline.calibration.sequence)}
    calls = [call for sequence in sequences.values() for call in sequence]
    for name, method in methods.items():
        if all(name != each for each, _ in calls):
            calls += [(name, batch) for batch in method.pipeline.calibration.stream()]
    return calls


def _test_calls(methods: Methods, data: Any) -> list[tuple[str, Any]]:
    by_method = data if isinstance(data, Mapping) else {next(iter(methods)): data}
    given = ((name, each) for name, each in by_method.items() if each is not None)
    return [call for name, each in given for call in named_calls(methods, each, name)]
