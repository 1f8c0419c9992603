"""Outcomes, the rules for expected failures, and the results of a run."""

import dataclasses
import enum
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.util import files
from lowerdeck.util.regressions import Thresholds

VERSION = 1
RESULTS_NAME = "results.json"
_EXACT_DB = 144.0


class Outcome(enum.StrEnum):
    PASSED = "passed"  # wholly on the target
    PASSED_WITH_HOST_OPS = "passed_with_host_ops"
    NOT_RUN = "lowered_not_run"  # Nothing here can execute the flow's programs.
    REFUSED = "refused"
    QUANTIZE_FAILED = "quantize_failed"
    LOWER_FAILED = "lower_failed"
    COMPILE_FAILED = "compile_failed"
    LOAD_FAILED = "load_failed"
    MISSING_KERNEL = "missing_kernel"
    MISMATCH = "mismatch"
    CRASH = "crash"
    TIMEOUT = "timeout"
    NEEDED_REPAIR = "needed_repair"  # right only once repaired, which a built-in case may not be

    @property
    def is_pass(self) -> bool:
        return self in (Outcome.PASSED, Outcome.PASSED_WITH_HOST_OPS)


class Status(enum.StrEnum):
    """An outcome, set against what was expected."""

    OK = "ok"
    FAILED = "failed"
    EXPECTED_FAILURE = "expected_failure"
    UNEXPECTED_PASS = "unexpected_pass"


@dataclass(frozen=True)
class ExpectedFailure:
    """Strict: the case must fail, and in exactly this way."""

    case: str
    kind: Outcome
    reason: str

    def problem(self) -> str | None:
        if self.kind not in list(Outcome) or Outcome(self.kind).is_pass:
            return f"{self.kind!s} is not a kind of failure"
        if self.kind == Outcome.MISSING_KERNEL:
            return "a missing kernel cannot be listed: fix it in the runner build"
        return None if self.reason.strip() else "it gives no reason"


@dataclass
class CaseResult:
    flow: str
    case: str
    outcome: Outcome
    message: str = ""
    partitions: int = 0
    host_ops: list[str] = field(default_factory=list)
    snr_db: float | None = None
    seconds: float = 0.0
    expected: Outcome | None = None
    expected_reason: str = ""
    repairs: list[str] = field(default_factory=list)
    figures: dict[str, int] = field(default_factory=dict)  # bytes, RAM and the target's cost

    @property
    def status(self) -> Status:
        if self.outcome.is_pass or self.outcome is Outcome.NOT_RUN:
            return Status.UNEXPECTED_PASS if self.expected else Status.OK
        return Status.EXPECTED_FAILURE if self.outcome == self.expected else Status.FAILED

    @property
    def description(self) -> str:
        listed = f" (listed as {self.expected}: {self.expected_reason})" if self.expected else ""
        return f"{self.outcome}{listed}" + (f": {self.message}" if self.message else "")

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps({**dataclasses.asdict(self), "status": self.status}))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "CaseResult":
        data = {"repairs": [], "figures": {}, **data}  # Earlier releases had neither.
        given = {f.name: data[f.name] for f in dataclasses.fields(cls)}
        given["outcome"] = Outcome(given["outcome"])
        given["expected"] = given["expected"] and Outcome(given["expected"])
        return cls(**given)


@dataclass(frozen=True, order=True)
class Problem:
    """Something wrong with a run and not with a case, such as a flow that does not load."""

    flow: str
    message: str


@dataclass(frozen=True)
class Regression:
    flow: str
    case: str
    change: str


@dataclass
class Results:
    cases: list[CaseResult]
    problems: list[Problem]
    executors: dict[str, str]  # by flow
    shard: str | None = None

    def __post_init__(self) -> None:
        self.cases.sort(key=lambda result: (result.flow, result.case))
        self.problems = sorted(set(self.problems))

    @property
    def ok(self) -> bool:
        good = (Status.OK, Status.EXPECTED_FAILURE)
        return not self.problems and all(result.status in good for result in self.cases)

    def counts(self) -> dict[str, dict[str, int]]:
        flows = sorted({*self.executors, *(result.flow for result in self.cases)})
        return {f: dict(Counter(r.outcome.value for r in self.cases if r.flow == f)) for f in flows}

    def repaired(self) -> dict[str, int]:
        """For each flow, the number of cases that needed a repair."""
        found = Counter(result.flow for result in self.cases if result.repairs)
        return {flow: found[flow] for flow in self.counts()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "ok": self.ok,
            "shard": self.shard,
            "executors": dict(sorted(self.executors.items())),
            "counts": self.counts(),
            "repaired": self.repaired(),
            "problems": [dataclasses.asdict(problem) for problem in self.problems],
            "cases": [result.to_dict() for result in self.cases],
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Results":
        cases = [CaseResult.from_dict(each) for each in data["cases"]]
        return cls(
            cases, [Problem(**p) for p in data["problems"]], data["executors"], data["shard"]
        )

    @classmethod
    def load(cls, path: Path) -> "Results":
        path = path / RESULTS_NAME if path.is_dir() else path
        content = files.read_bytes(path)
        try:
            data = json.loads(content)
            if data["version"] > VERSION:
                raise InputError(
                    f"{path} has format version {data['version']}: upgrade Lowerdeck to read it"
                )
            return cls.from_dict(data)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a file of suite results ({error!r})") from None

    @classmethod
    def merged(cls, parts: Sequence["Results"]) -> "Results":
        cases = [result for part in parts for result in part.cases]
        twice = [key for key, n in Counter((r.flow, r.case) for r in cases).items() if n > 1]
        if twice:
            raise InputError(f"{twice[0][1]} on {twice[0][0]} is in more than one of the results")
        problems = [problem for part in parts for problem in part.problems]
        executors = {flow: name for part in parts for flow, name in part.executors.items()}
        for flow in executors:
            shards = {part.shard for part in parts if flow in part.executors and part.shard}
            wanted = {f"{i + 1}/{n}" for n in (parse_shard(s)[1] for s in shards) for i in range(n)}
            problems += [Problem(flow, f"shard {shard} is missing") for shard in wanted - shards]
        return cls(cases, problems, executors)

    def regressions_from(
        self, before: "Results", thresholds: Thresholds | None = None
    ) -> list[Regression]:
        now = {(result.flow, result.case): result for result in self.cases}
        limits = thresholds or Thresholds()
        changes = [(x, _worsening(x, now.get((x.flow, x.case)), limits)) for x in before.cases]
        known = {(result.flow, result.case) for result in before.cases}
        changes += [
            (r, f"new, and {r.description}")
            for k, r in now.items()
            if k not in known and r.status is Status.FAILED
        ]
        found = [
            Regression(result.flow, result.case, change) for result, change in changes if change
        ]
        return found + [
            Regression(p.flow, "", p.message) for p in self.problems if p not in before.problems
        ]


def _worsening(old: CaseResult, new: CaseResult | None, thresholds: Thresholds) -> str | None:
    was_lowered = old.outcome.is_pass or old.outcome is Outcome.NOT_RUN
    if new is None:
        return f"was {old.outcome}, and was not run" if was_lowered else None
    if not (new.outcome.is_pass or (new.outcome is Outcome.NOT_RUN and not old.outcome.is_pass)):
        was_better = was_lowered or new.outcome not in (old.outcome, Outcome.REFUSED)
        return f"was {old.outcome}, and is {new.description}" if was_better else None
    if not was_lowered:
        return None
    if len(new.host_ops) > len(old.host_ops) or (
        old.outcome is Outcome.PASSED and new.outcome is not Outcome.PASSED
    ):
        lost = Counter(new.host_ops) - Counter(old.host_ops)
        return f"lost delegation: {', '.join(lost) or 'everything'} now on the host"
    if len(new.repairs) > len(old.repairs):
        return f"now needs repair: {new.repairs[-1]}"
    return "; ".join(thresholds.worsened(_figures(old), _figures(new))) or None


def _figures(result: CaseResult) -> dict[str, float]:
    """With no ratio, its outputs are exact, which is as good as float32's last digit."""
    ratio = _EXACT_DB if result.snr_db is None else min(result.snr_db, _EXACT_DB)
    return {"partitions": result.partitions, "snr_db": ratio, **result.figures}


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise InputError(f"a shard is I/N with I from 1 to N, not {text!r}")
    return int(index), int(count)
