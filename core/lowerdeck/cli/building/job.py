"""Builds one job, in a worker process that goes on to build others."""

import contextlib
import dataclasses
import functools
import gc
import importlib.machinery
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lowerdeck import registry
from lowerdeck.cli import loading
from lowerdeck.cli.building import budgets, figures, settings, state, summary, watching
from lowerdeck.cli.building.recipes import Recipe
from lowerdeck.cli.run import read_whole_program
from lowerdeck.cli.runner import build_folder
from lowerdeck.cli.session import without_exit
from lowerdeck.errors import InputError, LowerdeckError, VerificationError, first_line
from lowerdeck.util import files


@dataclasses.dataclass
class Attempt:
    result: summary.Result
    inputs: dict[str, state.Stamp] = dataclasses.field(default_factory=dict)
    outputs: dict[str, state.Stamp] = dataclasses.field(default_factory=dict)
    variables: list[str] = dataclasses.field(default_factory=list)
    unseen: str | None = None  # a program that it ran, whose reads nothing sees
    is_bad_input: bool = False
    users_code_raised: bool = False


def attempt(recipe: Recipe, result: summary.Result, config: Path) -> Attempt:
    """Fills in `result`, whose budget is given. No error of the job's own leaves this function."""
    _load_libraries()
    os.chdir(recipe.folder)
    try:
        with (
            files.keeping_inputs(config),
            watching.watched() as reads,
            _leaving_no_trace(reads),
            without_exit("the model or a pass"),
        ):
            written = _build(recipe, result)
    except (
        Exception
    ) as error:  # A bug too, or whatever the user's code raises, fails only this job.
        traceback.print_exc()
        is_told = isinstance(error, LowerdeckError | OSError)
        result.problems.append(str(error) if is_told else first_line(error))
        is_bad_input = isinstance(error, InputError)
        is_foreign = not is_told or (is_bad_input and error.__cause__ is not None)
        return Attempt(result, is_bad_input=is_bad_input, users_code_raised=is_foreign)
    if result.problems:
        result.status = summary.OVER_BUDGET
        return Attempt(result)
    result.status, result.outputs = summary.BUILT, list(map(str, written))
    made = [path.absolute() for each in written for path in files.files_under(each)]
    own = [path.absolute() for path in written]
    read = {p: stamp for p, stamp in reads.stamps().items() if not any(map(p.is_relative_to, own))}
    outputs = _by_name({path: state.stamp(path) for path in made})
    return Attempt(result, _by_name(read), outputs, reads.variables(), reads.unseen)


def _build(recipe: Recipe, result: summary.Result) -> list[Path]:
    """Gives the files and folders that it wrote, which are none if it is over budget."""
    from lowerdeck.execute.loading import artifacts_folder

    lowering, model, own_options = settings.read(recipe)
    files.keep(*_watched_files(recipe))
    assert lowering.output is not None
    runner_folder = _runner_folder(recipe, lowering.output)
    for path in lowering.outputs:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lowered = lowering.lower(model, own_options)
    except VerificationError as error:
        result.report = error.report.to_dict() if error.report else None
        raise
    if loading.is_pretrained(model):
        from lowerdeck.hub.pretrained import may_change

        if may_change(model, lowering.flags.revision):
            watching.note_unseen("a download with no commit as its `revision`")
    result.report, result.warnings = lowered.report.to_dict(), lowered.report.warnings
    result.figures = figures.of_report(result.report)
    result.figures |= figures.of_firmware(lowered, budgets.firmware_figures(result.budget))
    result.problems = budgets.exceeded(result.budget, result.figures)
    if result.problems:
        return []
    lowering.save(lowered)
    written = lowering.outputs + [artifacts_folder(lowering.output)] * bool(lowered.artifacts)
    if runner_folder:
        runner = lowered._program.options.chosen_runner
        watching.note_options(runner)
        manifest = runner.build(*read_whole_program(lowering.output, None, None), runner_folder)
        manifest.save(runner_folder)
        result.figures |= {f"runner_{name}_bytes": n for name, n in manifest.sizes.items()}
        written.append(runner_folder)
    return written


def _runner_folder(recipe: Recipe, program: Path) -> Path | None:
    runner, given = recipe.settings.get("runner"), recipe.settings.get("runner-output", True)
    if not isinstance(given, str | bool):
        raise InputError(f"runner-output takes a folder or false, not {given!r}")
    if not (runner and given):
        return None
    registry.require_tools(runner)
    return build_folder(None if given is True else Path(given), program, runner)


def _watched_files(recipe: Recipe) -> Iterator[Path]:
    for path in map(Path, map(str, state.listed(recipe.settings.get("watch")))):
        if not path.exists():
            raise InputError(f"watch: there is no file or folder {path}")
        yield from files.files_under(path)


def _by_name(stamps: Mapping[Path, state.Stamp]) -> dict[str, state.Stamp]:
    here = Path.cwd()
    return {str(p.relative_to(here) if p.is_relative_to(here) else p): x for p, x in stamps.items()}


@functools.cache
def _load_libraries() -> None:
    with watching.watched():  # A library must get the watched functions when it imports them.
        importlib.import_module("lowerdeck.cli.models")
    watching.trust_loaded_packages()
    # Their objects live as long as the process, so the collector need not go through them again.
    gc.freeze()


@contextlib.contextmanager
def _leaving_no_trace(reads: watching.Reads) -> Iterator[None]:
    """The next job imports the user's files afresh, as it would in a process of its own."""
    import torch

    from lowerdeck.cli import models

    known, path, environment = set(sys.modules), list(sys.path), dict(os.environ)
    folder, dtype, has_grad = Path.cwd(), torch.get_default_dtype(), torch.is_grad_enabled()
    try:
        yield
    finally:
        new = {name: _places(sys.modules[name]) for name in sys.modules.keys() - known}
        for name, places in new.items():
            if places and not any(map(watching.is_tool, places)):
                del sys.modules[name]
                for place in places:
                    reads.note(place)
        models.forget_files()
        importlib.invalidate_caches()
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(has_grad)


def _places(module: Any) -> list[str]:
    """A module's file, or the folders of a package that has none."""
    # Some modules make up any attribute that they are asked for.
    spec = inspect.getattr_static(module, "__spec__", None)
    if not isinstance(spec, importlib.machinery.ModuleSpec):
        return []
    return [str(spec.origin)] if spec.has_location else list(spec.submodule_search_locations or ())
