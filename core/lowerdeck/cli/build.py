"""`lowerdeck build`."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from lowerdeck.cli.building import budgets, pool, recipes, summary
from lowerdeck.cli.building.recipes import Recipe
from lowerdeck.cli.building.state import Record, State, settings_digest, variable_digests
from lowerdeck.cli.building.summary import Result
from lowerdeck.cli.session import BAD_INPUT, FAILED, AsJson, MaxDbLoss, MaxGrowth, Verbose, session
from lowerdeck.util import progress
from lowerdeck.util.regressions import Thresholds

_OWN_FOLDER = ".lowerdeck"


def build(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB]", help="Names or globs. Default: all.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", "-c", help="Default: the nearest lowerdeck.toml or pyproject.toml."
        ),
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-n", "-j", min=1, help="Processes to use.")] = 1,
    force: Annotated[bool, typer.Option("--force", help="Build what is up to date too.")] = False,
    timeout: Annotated[float | None, typer.Option(min=1, help="Seconds for one job.")] = None,
    summary_folder: Annotated[
        Path | None,
        typer.Option(
            "--summary", help=f"A folder for the summaries and junit.xml. Default: {_OWN_FOLDER}."
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="An earlier summary.json or its folder. A job that got worse fails."),
    ] = None,
    max_growth: MaxGrowth = Thresholds.growth_percent,
    max_db_loss: MaxDbLoss = Thresholds.db,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower the jobs of lowerdeck.toml that are out of date, and hold them to their budgets."""
    with session(verbose) as out:
        config = config or recipes.find_config()
        wanted = recipes.chosen(recipes.read(config), names or ())
        results = {each.name: _unbuilt(each) for each in wanted}
        config = config.resolve()
        folder = summary_folder or config.parent / _OWN_FOLDER
        before = summary.figures_in(baseline) if baseline else {}
        summary.require_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        state = State(config.parent / _OWN_FOLDER / f"{config.stem}.state.json")
        for recipe in wanted:
            result = results[recipe.name]
            result.reason = "it was forced" if force else state.why_stale(recipe)
            if not result.reason:
                results[recipe.name] = _as_recorded(state.records[recipe.name], result)
        stale = [(each, results[each.name]) for each in wanted if results[each.name].reason]
        status = _build(stale, config, jobs, timeout, state, results) if stale else FAILED
        state.save()
        limits = Thresholds(max_growth, max_db_loss)
        ordered = [each.held_to(before.get(each.name, {}), limits) for each in results.values()]
        shared = summary.without_absolute_paths(ordered, config.parent)
        summary.write(shared, folder)
        out.json(summary.as_dict(shared)) if as_json else out.text(summary.as_text(ordered))
        if not all(each.ok for each in ordered):
            raise typer.Exit(status)


def _unbuilt(recipe: Recipe) -> Result:
    return Result(recipe.name, recipe.settings["target"], budget=budgets.limits_of(recipe))


def _as_recorded(record: Record, fresh: Result) -> Result:
    """The budget may have changed since."""
    result = Result(**record.result)
    problems = budgets.exceeded(fresh.budget, result.figures)
    status = summary.OVER_BUDGET if problems else summary.UP_TO_DATE
    return dataclasses.replace(
        result, status=status, reason=None, problems=problems, budget=fresh.budget, seconds=0.0
    )


def _build(
    stale: Sequence[tuple[Recipe, Result]],
    config: Path,
    count: int,
    timeout: float | None,
    state: State,
    results: dict[str, Result],
) -> int:
    """Puts each job in `results` and in `state`, and gives the exit status for a failure."""
    status = FAILED
    progress.announce(f"build {len(stale)} of {len(results)} jobs")
    with contextlib.closing(pool.run(stale, config, count, timeout)) as finished:
        for recipe, tried, printed in finished:
            result = results[recipe.name] = tried.result
            print(printed, end="", file=sys.stderr)  # The session shows it only with --verbose.
            progress.note(
                f"{result.name}: {result.status}, {result.seconds:.1f} s ({result.reason})"
            )
            status = BAD_INPUT if tried.is_bad_input else status
            state.records.pop(recipe.name, None)
            if result.ok:
                state.records[recipe.name] = Record(
                    settings_digest(recipe),
                    state.tools,
                    tried.inputs,
                    tried.outputs,
                    vars(result),
                    variable_digests(tried.variables, recipe.folder),
                    tried.unseen,
                )
            state.save()  # What is done stays done, if the build is stopped.
    return status
