"""Lowers again with more ops widened, until the emitted program is as accurate as was asked."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lowerdeck.errors import InputError, LoweringError
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.evaluate import Evaluator
from lowerdeck.ir.program import user_outputs
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.quantize.reference import UnroundedRun
from lowerdeck.recovery.samples import Call, held_out, run_call, some_calls
from lowerdeck.recovery.tally import Metric, check_metric
from lowerdeck.recovery.widening import Widening
from lowerdeck.report import Evaluation, Report
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.evaluation import evaluate, tally_for


class Program(Protocol):
    report: Report
    _methods: dict[str, LoweredMethod]
    _load_repeatable: Callable[[], Executor]


P = TypeVar("P", bound=Program)


@dataclass(frozen=True)
class Floor:
    min_snr_db: float | None
    metric: Metric | None
    min_metric: float | None

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.min_metric is None):
            raise InputError("metric and min_metric go together: give both, or neither")
        check_metric(self.metric)
        for name in ("min_snr_db", "min_metric"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise InputError(f"{name} must be a finite number, not {value!r}")

    def __bool__(self) -> bool:
        return self.min_snr_db is not None or self.min_metric is not None

    def shortfall(self, found: Evaluation) -> str | None:
        """A method with no float output has no ratio to fall short in."""
        ratio, least = found.snr_db, self.min_snr_db
        if least is not None and ratio is not None and not ratio >= least:
            return f"{ratio:.1f} dB, and min_snr_db is {least:g}"
        if self.min_metric is not None and not (found.metric or 0) >= self.min_metric:
            return f"a metric of {found.metric:.6g}, and min_metric is {self.min_metric:g}"
        return None


def meet(floor: Floor, attempt: Callable[[Mapping[str, str]], P]) -> P:
    """`attempt` lowers with more `precision`. So the result is what that `precision` repeats."""
    clock, widened = Stopwatch(), dict[str, str]()
    with warnings.catch_warnings(action="ignore"):
        lowered = attempt(widened)
        searches = {name: _Search(each, floor) for name, each in lowered._methods.items()}
        short, found = set[str](), dict[str, Evaluation]()
        while True:
            with clock.stage("widen"):
                wanted = {
                    k: v for name, x in searches.items() for k, v in x.run(name in short).items()
                }
            if wanted == widened and found:
                break
            if wanted != widened:
                lowered, widened = attempt(wanted), wanted
            with clock.stage("widen"):
                found = _on_calibration_data(lowered._methods, lowered._load_repeatable(), floor)
            if not (short := {name for name, each in found.items() if floor.shortfall(each)}):
                break
    if floor.min_snr_db is not None and all(each.snr_db is None for each in found.values()):
        raise InputError("min_snr_db needs a float output; for other outputs, give a metric")
    for name in sorted(short):
        raise LoweringError(
            f"{name} does not reach the floor in the formats of {lowered.report.target}: "
            f"with {len(widened)} ops widened, the best is {floor.shortfall(found[name])}",
            "widen",
        )
    lowered.report.widened, lowered.report.evaluation = widened, next(iter(found.values()))
    lowered.report.seconds |= clock.seconds
    for warning in lowered.report.warnings:
        warnings.warn(warning, stacklevel=4)
    return lowered


def _on_calibration_data(
    methods: Mapping[str, LoweredMethod], executor: Executor, floor: Floor
) -> dict[str, Evaluation]:
    sequences = {id(x): x for m in methods.values() if (x := m.pipeline.calibration.sequence)}
    calls = [call for sequence in sequences.values() for call in sequence]
    for name, method in methods.items():
        if all(name != each for each, _ in calls):
            calls += [(name, batch) for batch in method.pipeline.calibration.stream()]
    return evaluate(methods, executor, calls, dict.fromkeys(methods, floor.metric))


class _Search:
    """Judges each choice on the quantized reference, which is far quicker than emitting it."""

    def __init__(self, method: LoweredMethod, floor: Floor) -> None:
        self._method, self._floor, self._calls = method, floor, some_calls(method.pipeline)
        self._widening, self._chosen = Widening(method.pipeline, self._calls), dict[str, str]()
        self._expected: list[list[object]] = []
        self._is_done = False

    def run(self, needs_more: bool) -> dict[str, str]:
        """`needs_more` says that the emitted program fell short where its reference did not."""
        if needs_more or not self._is_done:
            self._chosen, self._is_done = self._widening.until(self._is_enough, needs_more), True
        return self._chosen

    def _is_enough(self, final: Editor) -> bool:
        if not self._expected:
            self._expected = [_outputs(UnroundedRun, final, call) for call in self._calls]
        actual = [_outputs(Evaluator, final, call) for call in self._calls]
        pairs, count = list(zip(actual, self._expected, strict=True)), held_out(len(actual))
        # What holds in each quarter of the data is likelier to hold on other data. A metric, such
        # as an accuracy, may mean little on so few calls.
        quarters = [pairs[max(end - count, 0) : end] for end in range(len(pairs), 0, -count)]
        in_decibels = Floor(self._floor.min_snr_db, None, None)
        return self._holds(self._floor, pairs) and all(
            self._holds(in_decibels, x) for x in quarters
        )

    def _holds(self, floor: Floor, pairs: list[tuple[list[object], list[object]]]) -> bool:
        tally = tally_for(self._method, floor.metric)
        for pair in pairs:
            tally.add(*pair)
        return not floor.shortfall(tally.total())


def _outputs(kind: type[Evaluator], final: Editor, call: Call) -> list[object]:
    return user_outputs(final.program, run_call(kind(final.program), final, call))
