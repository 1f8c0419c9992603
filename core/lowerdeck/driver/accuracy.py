"""Refuses an emitted program that is useless, or that is under the user's floor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lowerdeck.accuracy.bar import GOOD, USEFUL, Floor
from lowerdeck.accuracy.holdout import HELD_OUT
from lowerdeck.accuracy.judged import judged_values, returned_values
from lowerdeck.driver.mending import Search
from lowerdeck.driver.program import Program
from lowerdeck.errors import AccuracyError, InputError
from lowerdeck.ir.buckets import by_method, method_of
from lowerdeck.pipeline.method import Methods
from lowerdeck.report import Evaluation
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.evaluation import evaluate, named_calls
from lowerdeck.verify.verification import Verification

_LAYERS_NAMED = 3


def hold_to_bar(program: Program, checked: Verification | None, stopwatch: Stopwatch) -> None:
    report, floor = program.report, Floor.of(program.options)
    tested = _evaluated(program, _test_calls(program.methods, program.options.test_data), stopwatch)
    report.evaluation = min(
        tested or report.accuracy, key=lambda x: x.quality_db or 0, default=None
    )
    if floor and not floor.takes_anything:
        _hold_to_floor(program, floor, tested, stopwatch)
    elif checked and not floor:
        for found in [*report.accuracy, *(_without_picks(program, each) for each in tested)]:
            if why := USEFUL.shortfall(found):
                raise _useless(program, checked, found.method, f"on {found.data} it is only {why}")
            if why := GOOD.shortfall(found):
                poor = f"quantization is poor: on {found.data}, {found.method} is only {why}"
                report.warnings.append(f"{poor}; give min_snr_db to widen more layers")
        for method, why in _unverified(program, checked):
            raise _useless(program, checked, method, why)
    for found in (each for each in report.accuracy if each.data != HELD_OUT):
        report.warnings.append(
            f"{found.method} has no calibration sample to hold out, so its accuracy on other "
            "inputs is not known: give 16 or more that differ"
        )


def _hold_to_floor(
    program: Program, floor: Floor, tested: list[Evaluation], stopwatch: Stopwatch
) -> None:
    """The emitted program may fall short where its final graph did not, and is then widened."""
    methods, report = program.methods, program.report
    found = _evaluated(program, _calibration_calls(methods), stopwatch)
    if floor.min_metric is None and all(each.snr_db is None for each in found):
        raise InputError("min_snr_db needs a float output; for other outputs, give a metric")
    report.evaluation = report.evaluation or found[0]
    if short := {x.method: why for x in (*tested, *found) if (why := floor.shortfall(x))}:
        search = Search(methods, program.options, stopwatch)
        wider = search.widened(
            search.starts, [x for x in methods if {x, method_of(x)} & set(short)]
        )
        if any(x.decisions.precision != methods[n].decisions.precision for n, x in wider.items()):
            search.finish(search.tuned(wider) if report.recovery else wider)
        name, why = min(short.items())
        raise AccuracyError(
            f"{name} does not reach the floor in the formats of {report.target}: "
            f"with {len(report.widened)} ops widened, the best is {why}",
            report,
        )


def _unverified(program: Program, checked: Verification) -> Iterator[tuple[str, str]]:
    for check in checked.checks:
        if not program.methods[check.method].pipeline.calibration.has_made_up_ranges:
            for output in (each for each in check.outputs if each.unverified):
                yield check.method, f"its {output.name} cannot be verified: {output.unverified}"


def _useless(program: Program, checked: Verification, name: str, why: str) -> AccuracyError:
    checked.rank_layers()
    layers = next((check.worst_layers for check in checked.checks if check.method == name), [])
    named = [f"{x.module or x.op} ({x.source})" for x in layers[:_LAYERS_NAMED]]
    blame = f" Most is lost in {', '.join(named)}." * bool(named)
    ways = ["Calibrate on 16 or more real inputs"]
    ways += ["leave out recover=False"] * (program.options.recover is False)
    ways += ["give those layers a wider precision or keep them on the host"] * bool(named)
    ways += ["or choose a target with wider formats"]
    return AccuracyError(
        f"{name} is of no use on {program.report.target}: {why}.{blame} {', '.join(ways)}. "
        "min_snr_db=20 widens as much as it takes, and min_snr_db=-inf takes any accuracy",
        program.report,
    )


def _without_picks(program: Program, found: Evaluation) -> Evaluation:
    """What `argmax` or `nms` picks is right or wholly wrong, so its decibels say little."""
    final = by_method(program.methods)[method_of(found.method)][0].plan.editor
    is_plain = set(judged_values(final)) <= set(returned_values(final))
    return found if is_plain else replace(found, quality_db=None)


def _evaluated(
    program: Program, calls: list[tuple[str, Any]], stopwatch: Stopwatch
) -> list[Evaluation]:
    if not calls:
        return []
    metrics = dict.fromkeys((name for name, _ in calls), program.options.metric)
    with stopwatch.stage("evaluate"):
        return list(evaluate(program.methods, program.load_repeatable(), calls, metrics).values())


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
    calls = [call for name, each in given for call in named_calls(methods, each, name)]
    if data is not None and not calls:
        raise InputError("the test data is empty")
    return calls
