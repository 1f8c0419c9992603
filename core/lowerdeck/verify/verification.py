"""Verifies a whole program, on whatever this machine can run of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck.accuracy.layer_loss import layer_losses
from lowerdeck.errors import ExecutionError, InputError, MissingExecutor, VerificationError
from lowerdeck.execute.stock import Executor
from lowerdeck.ir.signature import named_call, split_arguments
from lowerdeck.pipeline.method import LoweredMethod, choose
from lowerdeck.report import Check, LayerLoss, Report
from lowerdeck.verify import figures
from lowerdeck.verify.blame import find_cause
from lowerdeck.verify.partial_runs import compiled_parts, partly_on_device
from lowerdeck.verify.verifier import Findings, Request, Verifier

_LAYERS_SHOWN = 5


@dataclass
class Verification:
    """What was found in each group of methods that share state."""

    groups: list[tuple[Verifier, Findings]]

    @property
    def checks(self) -> list[Check]:
        return [check for _, found in self.groups for check in found.checks]

    @property
    def crash(self) -> ExecutionError | None:
        return next((found.crash for _, found in self.groups if found.crash), None)

    def rank_layers(self, only_if_poor: bool = False) -> None:
        """Fills in each check's `worst_layers`, which costs several more runs."""
        for verifier, found in self.groups:
            for check in (each for each in found.checks if not each.worst_layers):
                own = [c for c in verifier.calls if c.subject.method.name == check.method]
                # The example is often only noise.
                call = next((c for c in own if c.label and not c.is_made_up), own[0])
                if verifier.is_quantized and (figures.is_poor(check) or not only_if_poor):
                    losses = layer_losses(call.subject.final, call.inputs)[:_LAYERS_SHOWN]
                    check.worst_layers = [LayerLoss(o.op, o.module, o.source, x) for o, x in losses]

    @contextlib.contextmanager
    def reported_in(self, report: Report) -> Iterator[None]:
        """Puts the checks in the report, and gives that to any `VerificationError` meanwhile."""
        report.verification = self.checks
        try:
            yield
        except VerificationError as error:
            error.report = report
            raise
        report.warnings = list(dict.fromkeys([*report.warnings, *self.warnings(report)]))

    def warnings(self, report: Report) -> list[str]:
        return [x for check in self.checks for x in figures.warnings_of(check, report)]

    def require_right(self) -> None:
        """If a check has failed, finds the cause and raises."""
        if self.crash:
            raise self.crash
        for _, found in self.groups:
            for check in found.checks:
                if output := next((each for each in check.outputs if each.problem), None):
                    found_wrong = f"{output.name} of {check.method} {output.problem}"
                    cause = "" if output.unverified else f"; {_cause(check, found)}"
                    raise VerificationError(found_wrong + cause)


def _cause(check: Check, found: Findings) -> str:
    calls = [c for c in found.failing_calls if c.subject.method.name == check.method]
    check.cause = find_cause(calls[-1].subject.method, [each.inputs for each in calls])
    return str(check.cause or "no pass and no op is wrong alone, only in combination")


def verify(
    methods: Mapping[str, LoweredMethod],
    load: Callable[[], Executor] | None,
    calls: Sequence[Any] | None = None,
    repeat: bool = False,
    default_method: str | None = None,
) -> Verification:
    """Makes these calls in order, or else calls each method on its example and on its like.

    A call is a tuple of inputs, or a pair of a method's name and that. With no `load`, only the
    partitions run on the device.
    """
    if calls is None:
        verifiers = list(map(Verifier, _sharing_state(methods)))
        for verifier in verifiers:
            verifier.add_examples()
    else:
        requests = [_request(methods, call, default_method) for call in calls]
        if not requests:
            raise InputError("calls is empty, so there is nothing to verify")
        verifiers = [Verifier(list({method.name: method for method, _ in requests}.values()))]
        verifiers[0].add_calls(requests, repeat)
    executor = functools.cache(load) if load else None
    found = Verification([(each, findings_of(each, executor)) for each in verifiers])
    for check in found.checks if calls is None else ():
        if methods[check.method].pipeline.calibration.has_made_up_ranges:
            check.outputs = list(map(figures.without_figures, check.outputs))
    return found


def findings_of(verifier: Verifier, load: Callable[[], Executor] | None) -> Findings:
    """Judges the loaded program, or else its partitions, or else only its final graph."""
    not_run = None
    if load:
        try:
            return verifier.judge(lambda subject, x: subject.method.results(load(), x))
        except MissingExecutor as missing:
            not_run = f"its partitions ran, and PyTorch stood in for the host, since {missing}"
    try:
        found = verifier.judge(partly_on_device(compiled_parts(verifier.subjects.values())))
    except MissingExecutor as missing:
        found = verifier.judge(partly_on_device([]))
        not_run = f"only its final graph ran, in PyTorch, since {missing}"
    for check in found.checks:
        check.not_run = not_run
    return found


def _sharing_state(methods: Mapping[str, LoweredMethod]) -> list[list[LoweredMethod]]:
    groups: dict[str | None, list[LoweredMethod]] = {}
    for name, each in methods.items():
        groups.setdefault(None if each.slots else name, []).append(each)
    return list(groups.values())


def _request(methods: Mapping[str, LoweredMethod], call: Any, default: str | None) -> Request:
    name, inputs = named_call(call)
    method, flat = choose(methods, name or default, *split_arguments(inputs))
    method.guards.require(flat)
    return method, flat
