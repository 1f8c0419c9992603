"""`lowerdeck suite`."""

import importlib.util
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from lowerdeck.cli.session import BAD_INPUT, FAILED, AsJson, MaxDbLoss, MaxGrowth, session
from lowerdeck.errors import InputError, LowerdeckError
from lowerdeck.suite import render
from lowerdeck.suite.results import RESULTS_NAME, Results
from lowerdeck.util.regressions import Thresholds

app = typer.Typer(rich_markup_mode=None)
Folder = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A folder for results.json, junit.xml and summary.md."),
]
_PYTEST_STOPPED, _PYTEST_BAD_USAGE = 2, (4, 5)


@app.callback(invoke_without_command=True)
def suite(
    context: typer.Context,
    flow: Annotated[list[str] | None, typer.Option(help="A flow to run; can be repeated.")] = None,
    backend: Annotated[str | None, typer.Option(help="Run all of this backend's flows.")] = None,
    list_flows: Annotated[bool, typer.Option("--list", help="List the flows.")] = False,
    wheel: Annotated[
        bool, typer.Option("--wheel", help="Add the operator tests of the executorch wheel.")
    ] = False,
    opinfo: Annotated[
        bool,
        typer.Option(
            "--opinfo", help="Run PyTorch's operator database in place of the built-in cases."
        ),
    ] = False,
    cases: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="Run these cases in place of the built-in ones."),
    ] = None,
    fuzz: Annotated[
        int,
        typer.Option(min=0, help="Run this many random programs in place of the built-in cases."),
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, help="The first random program's seed.")] = 0,
    select: Annotated[
        list[str] | None,
        typer.Option(
            "--select", "-k", help="Only cases whose name has this text or matches this glob."
        ),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run the Ith of N parts, from 1.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-n", min=1, help="Processes to use.")] = 1,
    timeout: Annotated[float | None, typer.Option(help="Seconds for one case.")] = None,
    output: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Run the conformance suite, or merge or compare its results."""
    if context.invoked_subcommand:
        return
    with tempfile.TemporaryDirectory() as scratch:
        with session() as out:
            from lowerdeck.suite.discovery import flow_names

            if list_flows:
                out.text("\n".join(flow_names()))
                return
            if not (flow or backend):
                raise InputError("name a flow with --flow; --list shows them")
            if output:
                render.require_writable(output)
            if importlib.util.find_spec("xdist") is None:
                raise InputError('the suite needs pytest and pytest-xdist: pip install ".[suite]"')
            cases = [
                *(cases or ()),
                *[f"lowerdeck.suite.cases.fuzz:cases:{seed},{fuzz}"] * bool(fuzz),
                *["lowerdeck.suite.cases.opinfo:cases"] * opinfo,
            ]
            given = {
                "flow": flow or flow_names(backend),
                "cases": cases,
                "select": select,
                "shard": [shard],
                "timeout": [timeout],
            }
            flags = [
                f"--lowerdeck-{k}={v}"
                for k, values in given.items()
                for v in values or ()
                if v is not None
            ]
            flags += ["--lowerdeck-wheel"] * wheel + [f"--numprocesses={jobs}"] * (jobs > 1)
        # An empty root keeps the settings and tests of the current folder out of the run.
        command = [
            sys.executable,
            "-m",
            "pytest",
            scratch,
            "--rootdir",
            scratch,
            "-c",
            "/dev/null",
            "-q",
            "--tb=no",
        ]
        command += [
            "-p",
            "no:cacheprovider",
            "--disable-warnings",
            f"--lowerdeck-report={(folder := output or Path(scratch))}",
            *flags,
        ]
        status = _status_of(command)
        if status in _PYTEST_BAD_USAGE:
            raise typer.Exit(BAD_INPUT)
        with session():
            if status not in (0, FAILED, _PYTEST_STOPPED) or not (folder / RESULTS_NAME).exists():
                raise LowerdeckError("the suite did not finish")
        _conclude([folder], None, as_json, merging=False)


def _status_of(command: list[str]) -> int:
    """When this process is told to stop, pytest is too, once, and then saves what it has."""
    with subprocess.Popen(command, stdout=sys.stderr, process_group=0) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            return process.wait()


@app.command()
def merge(
    reports: Annotated[
        list[Path], typer.Argument(help="Each shard's results.json, or its folder.")
    ],
    output: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Join the results of shards. Fails if a case failed or a shard is missing."""
    _conclude(reports, output, as_json, merging=True)


def _conclude(reports: list[Path], folder: Path | None, as_json: bool, merging: bool) -> None:
    with session() as out:
        parts = [Results.load(path) for path in reports]
        results = Results.merged(parts) if merging else parts[0]
        if folder:
            render.write_reports(results, folder)
        out.json(results.to_dict()) if as_json else out.text(render.markdown(results))
        if not results.ok:
            raise typer.Exit(FAILED)


@app.command()
def compare(
    before: Path,
    after: Path,
    max_growth: MaxGrowth = Thresholds.growth_percent,
    max_db_loss: MaxDbLoss = Thresholds.db,
    as_json: AsJson = False,
) -> None:
    """Fail if a case got worse in delegation, accuracy, bytes, RAM or cost, and list those."""
    with session() as out:
        found = Results.load(after).regressions_from(
            Results.load(before), Thresholds(max_growth, max_db_loss)
        )
        out.json([vars(each) for each in found]) if as_json else out.text(render.regressions(found))
        if found:
            raise typer.Exit(FAILED)
