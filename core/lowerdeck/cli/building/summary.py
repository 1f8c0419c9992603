"""What a build did, as text, JSON and Markdown. `docs/reports.md` describes the format."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.errors import InputError
from lowerdeck.util import files, markdown
from lowerdeck.util.junit import Test, junit
from lowerdeck.util.own_files import OwnFiles
from lowerdeck.util.paths import made_relative
from lowerdeck.util.regressions import Thresholds

VERSION = 1
BUILT, UP_TO_DATE, OVER_BUDGET, FAILED = "built", "up to date", "over budget", "failed"
REGRESSED = "regressed"
_COLUMNS = {
    "bytes": ("bytes", ","),
    "arena_bytes": ("arena", ","),
    "host_ops": ("host ops", ","),
    "cycles": ("cycles", ","),
    "snr_db": ("dB", ".1f"),
    "top_class_agreement": ("top class", ".1%"),
    "metric": ("metric", ".4g"),
}


@dataclasses.dataclass
class Result:
    name: str
    target: str
    status: str = FAILED
    reason: str | None = None  # why it was not skipped
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    budget: dict[str, float] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    report: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return self.status in (BUILT, UP_TO_DATE)

    def held_to(self, baseline: Mapping[str, float], thresholds: Thresholds) -> "Result":
        worse = list(thresholds.worsened(baseline, self.figures)) if self.ok else []
        return dataclasses.replace(self, status=REGRESSED, problems=worse) if worse else self


def figures_in(baseline: Path) -> dict[str, dict[str, float]]:
    """By job, from an earlier build's summary, which this one must then not replace."""
    path = baseline / "summary.json" if baseline.is_dir() else baseline
    files.keep(path)
    try:
        jobs = json.loads(files.read_text(path))["jobs"]
        return {each["name"]: {k: x + 0 for k, x in each["figures"].items()} for each in jobs}
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not the summary of a build ({error!r})") from None


def as_dict(results: Sequence[Result]) -> dict[str, Any]:
    ok = all(each.ok for each in results)
    return {"version": VERSION, "ok": ok, "jobs": list(map(vars, results))}


def as_text(results: Sequence[Result]) -> str:
    rows = _rows(results)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<<<" + ">" * len(widths)
    lines = [
        "  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, sides, widths, strict=False)).rstrip()
        for row in rows
    ]
    notes = [f"{kind}: {name}: {text}" for name, kind, text in _notes(results)]
    return "\n".join([*lines, *notes, _tally(results)])


def as_markdown(results: Sequence[Result]) -> str:
    verdict = "passed" if all(each.ok for each in results) else "FAILED"
    header, *rows = _rows(results)
    lines = [f"## Lowerdeck build: {verdict}", "", _tally(results), ""]
    lines += markdown.table(header, rows)
    if notes := _notes(results):
        lines += ["", *markdown.table(("job", "kind", "message"), notes)]
    return "\n".join(lines)


def without_absolute_paths(results: Sequence[Result], project: Path) -> list[Result]:
    """An output outside the project can still be found, by its path from there."""
    return [
        Result(
            **made_relative(vars(each), project)
            | {"outputs": [os.path.relpath(project / path, project) for path in each.outputs]}
        )
        for each in results
    ]


def require_writable(folder: Path) -> None:
    _own_files(folder).require_replaceable(dict.fromkeys(_contents([], folder)))


def write(results: Sequence[Result], folder: Path) -> None:
    _own_files(folder).write(_contents(results, folder))


def _own_files(folder: Path) -> OwnFiles:
    def follows_from_json(path: Path) -> bool:
        try:
            jobs = json.loads((folder / "summary.json").read_bytes())["jobs"]
            return _contents([Result(**each) for each in jobs], folder)[path] == path.read_bytes()
        except (OSError, ValueError, LookupError, TypeError):
            return False

    return OwnFiles(folder, "summary", follows_from_json)


def _contents(results: Sequence[Result], folder: Path) -> dict[Path, bytes]:
    texts = {
        "summary.txt": as_text(results),
        "summary.json": json.dumps(as_dict(results), indent=1),
        "summary.md": as_markdown(results),
    }
    tests = [
        Test(
            {"name": x.name, "time": f"{x.seconds:.3f}"},
            None if x.ok else "failure",
            {"type": x.status, "message": "; ".join(x.problems)},
        )
        for x in results
    ]
    encoded = {folder / name: f"{text}\n".encode(errors="replace") for name, text in texts.items()}
    return encoded | {folder / "junit.xml": junit({"build": tests})}


def _rows(results: Sequence[Result]) -> list[list[str]]:
    shown = {k: v for k, v in _COLUMNS.items() if any(k in each.figures for each in results)}
    rows = [["job", "target", "status", *(title for title, _ in shown.values())]]
    for each in results:
        found = each.figures
        cells = (format(found[k], spec) if k in found else "-" for k, (_, spec) in shown.items())
        rows.append([each.name, each.target, each.status, *cells])
    return rows


def _notes(results: Sequence[Result]) -> list[tuple[str, str, str]]:
    warnings = [(each.name, "warning", text) for each in results for text in each.warnings]
    return warnings + [(each.name, "error", text) for each in results for text in each.problems]


def _tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{n} {status}" for status, n in Counter(x.status for x in results).items())
