"""The pytest items of the suite. Each hands its work to a worker process."""

import contextlib
import fnmatch
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from lowerdeck.errors import InputError, first_line
from lowerdeck.suite.discovery import FlowUnavailable, find_flow
from lowerdeck.suite.results import CaseResult, ExpectedFailure, Outcome, Status, parse_shard
from lowerdeck.worker import Worker, WorkerDied, WorkerTimedOut

PROPERTY = "lowerdeck"
_BUILT_IN, _WHEEL = "lowerdeck.suite.cases:built_in", "lowerdeck.suite.cases.wheel:cases"
_LOAD_SECONDS = 600


def _sources(options: Any) -> tuple[str, ...]:
    return (*(options.lowerdeck_cases or [_BUILT_IN]), *[_WHEEL] * options.lowerdeck_wheel)


def _selected(options: Any) -> list[str]:
    from lowerdeck.suite.cases import load_cases

    patterns = options.lowerdeck_select
    names = sorted(load_cases(_sources(options)))
    return [
        n
        for n in names
        if not patterns or any(p in n or fnmatch.fnmatchcase(n, p) for p in patterns)
    ]


def check_options(options: Any) -> None:
    for name in options.lowerdeck_flow:
        with contextlib.suppress(FlowUnavailable):
            find_flow(name)
    if not _selected(options):
        raise InputError("no case is selected")


class _Runner:
    """One worker serves all flows, and is set up again for a flow after it has died."""

    def __init__(self, sources: tuple[str, ...]) -> None:
        self._sources, self.worker = sources, Worker()
        self._executors: dict[str, str] = {}

    def prepare(self, flow: str) -> str:
        from lowerdeck.suite import judge

        if not self.worker.calls:
            self._executors.clear()
        if flow not in self._executors:
            self._executors[flow] = self.worker.call(
                judge.prepare, flow, self._sources, timeout=_LOAD_SECONDS
            )
        return self._executors[flow]

    def run(self, flow: str, case: str, timeout: float) -> CaseResult:
        from lowerdeck.suite import judge

        is_fresh = not self.worker.calls
        self.prepare(flow)
        start = time.perf_counter()
        try:
            result = self.worker.call(judge.run_case, flow, self._sources, case, timeout=timeout)
        except WorkerTimedOut as error:
            result = CaseResult(flow, case, Outcome.TIMEOUT, str(error))
        except WorkerDied as error:
            if not is_fresh:
                # An earlier case may have damaged the process, and this one is not to blame.
                return self.run(flow, case, timeout)
            result = CaseResult(flow, case, Outcome.CRASH, str(error))
        result.seconds = round(time.perf_counter() - start, 3)
        return result


class SuiteCollector(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        options = self.config.option
        runner = _Runner(_sources(options))
        self.config.add_cleanup(runner.worker.close)
        index, count = parse_shard(options.lowerdeck_shard or "1/1")
        for spec in dict.fromkeys(options.lowerdeck_flow):
            try:
                flow, executor = find_flow(spec), runner.prepare(spec)
            except Exception as error:
                problems = [f"the flow does not load: {first_line(error)}"]
                yield _FlowItem.from_parent(
                    self,
                    name=f"{spec}::set-up",
                    data={"flow": spec, "executor": "", "problems": problems},
                )
                continue
            problems = list(_list_problems(flow.expected_failures, options))
            yield _FlowItem.from_parent(
                self,
                name=f"{flow.name}::set-up",
                data={"flow": flow.name, "executor": executor, "problems": problems},
            )
            for case in _selected(options)[index - 1 :: count]:
                yield _CaseItem.from_parent(
                    self, name=f"{flow.name}::{ascii(case)[1:-1]}", work=(runner, spec, flow, case)
                )


def _list_problems(entries: Sequence[ExpectedFailure], options: Any) -> Iterator[str]:
    from lowerdeck.suite.cases import load_cases

    known = set(load_cases(_sources(options)))
    for entry in entries:
        if entry.case not in known:
            known |= set(load_cases((_WHEEL if entry.case.startswith("wheel/") else _BUILT_IN,)))
        if problem := entry.problem() or (entry.case not in known and "it matches no case"):
            yield f"the expected failure for {entry.case} is not valid: {problem}"
    for case, times in Counter(entry.case for entry in entries).items():
        if times > 1:
            yield f"{case} is listed as an expected failure {times} times"


class _FlowItem(pytest.Item):
    """Fails if the flow does not load, or its list of expected failures is faulty."""

    def __init__(self, *, data: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self._data = data

    def runtest(self) -> None:
        self.user_properties.append((PROPERTY, self._data))
        if self._data["problems"]:
            pytest.fail("; ".join(self._data["problems"]), pytrace=False)


class _CaseItem(pytest.Item):
    def __init__(self, *, work: tuple[_Runner, str, Any, str], **options: Any) -> None:
        super().__init__(**options)
        self._work = work

    def runtest(self) -> None:
        runner, spec, flow, case = self._work
        result = runner.run(spec, case, self.config.option.lowerdeck_timeout or flow.timeout)
        result.flow = flow.name
        for entry in flow.expected_failures:
            if entry.case == case and not entry.problem():
                result.expected, result.expected_reason = Outcome(entry.kind), entry.reason
        self.user_properties.append((PROPERTY, result.to_dict()))
        if result.status is Status.EXPECTED_FAILURE:
            pytest.xfail(result.description)
        if result.status is not Status.OK:
            pytest.fail(result.description, pytrace=False)
