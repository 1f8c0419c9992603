"""Suite results as JSON, JUnit XML and a Markdown summary. Names and messages stay text."""

import json
from collections.abc import Sequence
from pathlib import Path

from lowerdeck.suite.results import RESULTS_NAME, Outcome, Regression, Results, Status
from lowerdeck.util import junit as xml
from lowerdeck.util.markdown import cell, table
from lowerdeck.util.own_files import OwnFiles

# GitHub drops a step summary over 1 MiB.
_MOST_ROWS = 200
_JUNIT, _SUMMARY = "junit.xml", "summary.md"


def write_reports(results: Results, folder: Path) -> None:
    contents = {
        folder / RESULTS_NAME: json.dumps(results.to_dict(), indent=1).encode(),
        folder / _JUNIT: junit(results),
        folder / _SUMMARY: markdown(results).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    _own_files(folder).write(contents)


def require_writable(folder: Path) -> None:
    """Refuse a folder before the cases run, if its reports could not be written after them."""
    paths = (folder / name for name in (RESULTS_NAME, _JUNIT, _SUMMARY))
    _own_files(folder).require_replaceable(dict.fromkeys(paths))


def _own_files(folder: Path) -> OwnFiles:
    def follows_from_json(path: Path) -> bool:
        try:
            data = json.loads((folder / RESULTS_NAME).read_bytes())
            results, found = Results.from_dict(data), path.read_bytes()
            if path.name != _SUMMARY:
                ours = (
                    junit(results) if path.name == _JUNIT else json.dumps(data, indent=1).encode()
                )
                return found == ours
            # The first release's table of outcomes lacks the last column.
            lines = zip(markdown(results).split("\n"), found.decode().split("\n"), strict=True)
            return all(x == old or (old.endswith("|") and x.startswith(old)) for x, old in lines)
        except (OSError, ValueError, LookupError, TypeError):
            return False

    return OwnFiles(folder, "suite", follows_from_json)


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    if not rows:
        return []
    lines = table(header, rows[:_MOST_ROWS])
    more = [f"\nAnd {len(rows) - _MOST_ROWS} more, in {RESULTS_NAME}."] * (len(rows) > _MOST_ROWS)
    return [f"### {title}\n", *lines, *more, ""]


def markdown(results: Results) -> str:
    counts = results.counts()
    seen = [o for o in Outcome if o.is_pass or any(o in each for each in counts.values())]
    repaired = results.repaired()
    totals = [
        (
            flow,
            results.executors.get(flow, ""),
            sum(each.values()),
            *(each.get(o, 0) for o in seen),
            repaired[flow],
        )
        for flow, each in counts.items()
    ]
    by_status = {status: [r for r in results.cases if r.status is status] for status in Status}
    shard = f", shard {results.shard}" if results.shard else ""
    tally = ", ".join(
        f"{len(found)} {status.replace('_', ' ')}" for status, found in by_status.items()
    )
    lines = [
        f"## Conformance suite{cell(shard)}: {'passed' if results.ok else 'FAILED'}\n",
        f"{tally}\n",
    ]
    lines += _table("Outcomes", ("flow", "executor", "cases", *seen, "repaired"), totals)
    lines += _table(
        "Problems", ("flow", "problem"), [(p.flow, p.message) for p in results.problems]
    )
    lines += _table(
        "Failures",
        ("flow", "case", "outcome", "listed as", "message"),
        [
            (r.flow, r.case, r.outcome, r.expected or "", r.message)
            for r in by_status[Status.FAILED]
        ],
    )
    lines += _table(
        "Unexpected passes",
        ("flow", "case", "listed as", "reason"),
        [
            (r.flow, r.case, r.expected, r.expected_reason)
            for r in by_status[Status.UNEXPECTED_PASS]
        ],
    )
    lines += _table(
        "Expected failures",
        ("flow", "case", "outcome", "reason", "message"),
        [
            (r.flow, r.case, r.outcome, r.expected_reason, r.message)
            for r in by_status[Status.EXPECTED_FAILURE]
        ],
    )
    lines += _table(
        "Repairs",
        ("flow", "case", "repair"),
        [(r.flow, r.case, repair) for r in results.cases for repair in r.repairs],
    )
    return "\n".join(lines)


def regressions(found: Sequence[Regression]) -> str:
    rows = [(each.flow, each.case, each.change) for each in found]
    return "\n".join(_table("Regressions", ("flow", "case", "change"), rows)) or "No regressions."


def junit(results: Results) -> bytes:
    flows = sorted({*results.counts(), *(problem.flow for problem in results.problems)})
    suites: dict[str, list[xml.Test]] = {flow: [] for flow in flows}
    for problem in results.problems:
        suites[problem.flow].append(
            xml.Test({"name": "set-up"}, "error", {"message": problem.message})
        )
    for each in results.cases:
        is_skipped = each.status is Status.EXPECTED_FAILURE or each.outcome is Outcome.NOT_RUN
        verdict = "skipped" if is_skipped else None if each.status is Status.OK else "failure"
        details = {"type": each.outcome, "message": each.description}
        suites[each.flow].append(
            xml.Test({"name": each.case, "time": f"{each.seconds:.3f}"}, verdict, details)
        )
    return xml.junit(suites)
