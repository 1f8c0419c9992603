"""The pytest plugin. `--lowerdeck-flow NAME` adds that flow's cases to a run."""

import time
from pathlib import Path

import pytest

from lowerdeck.errors import InputError
from lowerdeck.suite import render
from lowerdeck.suite.items import PROPERTY, SuiteCollector, check_options
from lowerdeck.suite.results import CaseResult, Outcome, Problem, Results, parse_shard

_INTERRUPTED, _SAVE_SECONDS = Problem("", "the run was interrupted"), 20


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lowerdeck", "Lowerdeck's conformance suite").addoption
    add("--lowerdeck-flow", action="append", default=[], metavar="NAME", help="run this flow")
    add("--lowerdeck-wheel", action="store_true", help="add the executorch wheel's operator tests")
    add(
        "--lowerdeck-cases",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="run these cases in place of the built-in ones",
    )
    add(
        "--lowerdeck-select",
        action="append",
        default=[],
        metavar="TEXT",
        help="only cases with this text or glob in their name",
    )
    add("--lowerdeck-shard", metavar="I/N", help="run the Ith of N parts, from 1")
    add("--lowerdeck-timeout", type=float, metavar="SECONDS", help="the time limit for one case")
    add(
        "--lowerdeck-report",
        type=Path,
        metavar="FOLDER",
        help="write results.json, junit.xml and summary.md",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.lowerdeck_flow:
        config.pluginmanager.register(_Suite(config), "lowerdeck-suite")


class _Suite:
    """Gathers the results that each item attaches to its report, in this process or xdist's."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._cases: list[CaseResult] = []
        self._problems: list[Problem] = []
        self._executors: dict[str, str] = {}
        self._saved_at = time.monotonic()
        self._is_controller = not hasattr(config, "workerinput")
        try:
            shard = config.option.lowerdeck_shard
            self._shard = shard and "{}/{}".format(*parse_shard(shard))
            check_options(config.option)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        items += session.genitems(
            SuiteCollector.from_parent(session, name="lowerdeck", nodeid="lowerdeck")
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.nodeid.startswith("lowerdeck::") or report.when in ("setup", "teardown"):
            return
        data = dict(report.user_properties).get(PROPERTY)
        if not isinstance(data, dict):
            # The item never finished: its case is faulty, or the process of xdist itself died.
            self._problems.append(
                Problem(
                    report.nodeid.split("::")[1],
                    f"{report.nodeid} gave no result: {report.longreprtext[-300:]}",
                )
            )
        elif "case" in data:
            self._cases.append(CaseResult.from_dict(data))
            if time.monotonic() - self._saved_at > _SAVE_SECONDS:  # in case it is killed
                self._save([_INTERRUPTED])
        else:
            self._executors[data["flow"]] = data["executor"]
            self._problems += [Problem(data["flow"], message) for message in data["problems"]]

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._save([_INTERRUPTED] * (exitstatus == pytest.ExitCode.INTERRUPTED))

    def _save(self, more: list[Problem]) -> None:
        if self._is_controller and (folder := self._config.option.lowerdeck_report):
            problems = [*self._problems, *more]
            render.write_reports(
                Results(self._cases, problems, self._executors, self._shard), folder
            )
        self._saved_at = time.monotonic()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for flow, counts in self._results().counts().items():
            tally = ", ".join(f"{counts[o]} {o}" for o in Outcome if o in counts)
            terminalreporter.write_line(f"{flow}: {tally or 'no cases ran'}")

    def _results(self) -> Results:
        return Results(self._cases, self._problems, self._executors, self._shard)
