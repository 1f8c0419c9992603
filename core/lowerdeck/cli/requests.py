"""Turns a command's model, targets and flags into the requests that lower it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lowerdeck import registry
from lowerdeck.cli import options, precision_file
from lowerdeck.cli.flags import Flags
from lowerdeck.errors import InputError
from lowerdeck.util import files, progress

if TYPE_CHECKING:
    from lowerdeck.diagnose.request import Request

TARGET_HELP = "A target's name, or file.py:object for a target object of your own."
_BY_METHOD = " For each method its own: METHOD=TARGET,METHOD=TARGET."

Arguments = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL [TARGET OPTIONS]",
        help="A .pt2 file, or file.py:function that returns a module and its example inputs. "
        "`lowerdeck targets NAME` lists a target's options.",
    ),
]
TargetName = Annotated[str, typer.Option("--target", "-t", help=TARGET_HELP + _BY_METHOD)]


@dataclass(frozen=True)
class Job:
    model_name: str
    model: Any
    requests: list["Request"]
    target_flags: list[str]
    test_data: Any = None  # by method, if there are several
    metric: Any = None

    def evaluate(self, lowered: Any) -> None:
        """Puts the figures on the test data, if there is any, in the report: the worst method's."""
        if self.test_data is None:
            return
        progress.announce("evaluate")
        data = self.test_data if isinstance(self.test_data, dict) else {None: self.test_data}
        found = [lowered.evaluate(each, self.metric, method=name) for name, each in data.items()]
        lowered.report.evaluation = min(found, key=lambda each: each.snr_db or math.inf)

    def only_method(self, command: str) -> Any:
        if isinstance(self.model, dict):
            raise InputError(f"{command} takes one method, and {self.model_name} has several")
        if any(isinstance(request.target, dict) for request in self.requests):
            raise InputError(f"{command} takes one method, so its target needs no method's name")
        return self.model


def load_job(arguments: Sequence[str], targets: Sequence[str], flags: Flags) -> Job:
    """With several targets, each takes those of the options that it has."""
    texts = [*targets, flags.fallback or ""]
    named, names = list(map(_by_method, texts)), target_names(texts)
    for name in names:
        if ":" not in name:
            registry.backend_of(name)
    if flags.preprocess and not (flags.calibration or flags.test_data):
        raise InputError("--preprocess is for calibration files, so it needs --calibration")
    if flags.metric and flags.min_metric is None and not flags.test_data:
        raise InputError("--metric needs --min-metric or --test-data")
    saved = precision_file.read(flags.precision_file) if flags.precision_file else {}
    progress.announce("load")
    from lowerdeck.cli.models import load_model, load_object
    from lowerdeck.diagnose.request import Request
    from lowerdeck.execute.tensor_files import files_in

    # Not every lowering reads all of the calibration data, which is the user's all the same.
    files.keep(*(file for path in flags.calibration or () for file in files_in(path)))
    classes: dict[str, Any] = {
        name: None if ":" in name else registry.target_class(name) for name in names
    }
    if flags.runner:
        classes[flags.runner] = registry.runner_class(flags.runner)
    settings, rest = options.parse_for_each(classes, arguments)
    runner = classes[flags.runner](**settings[flags.runner]) if flags.runner else None
    made = {
        name: _own_target(name) if ":" in name else registry.make_target(name, **settings[name])
        for name in names
    }
    *chosen, fallback = (
        made.get(each[""]) if "" in each else {method: made[name] for method, name in each.items()}
        for each in named
    )
    name = options.only_argument(rest, "model")
    model, passes = load_model(name), list(map(load_object, flags.passes or ()))
    metric = load_object(flags.metric) if flags.metric else None
    plain = {f.name: getattr(flags, f.name) for f in fields(Request) if hasattr(flags, f.name)}

    def request_for(target: Any) -> Request:
        loaded: dict[str, Any] = {
            "calibration": _data(flags.calibration, flags, model),
            "metric": None if flags.min_metric is None else metric,
            "keep_on_host": flags.keep_on_host or (),
            "precision": saved | dict(map(parse_precision, flags.precision or ())),
            "runner": runner,
            "passes": [each() if isinstance(each, type) else each for each in passes],
            "fallback": fallback,
        }
        return Request(target, **plain | loaded)

    requests = list(map(request_for, chosen))
    words = [word for word in arguments if word != name]
    return Job(name, model, requests, words, _data(flags.test_data, flags, model), metric)


def target_names(texts: Sequence[str]) -> list[str]:
    """Each target that these values of --target and --fallback name, once."""
    return list(dict.fromkeys(name for text in texts for name in _by_method(text).values() if name))


def _by_method(text: str) -> dict[str, str]:
    """The targets in "encode=qnn-8a8w,decode=xnnpack-fp32". One for all methods is under ""."""
    pairs = [part.partition("=") for part in text.split(",")]
    is_list = all(method.isidentifier() and name for method, _, name in pairs)
    return {method: name for method, _, name in pairs} if is_list else {"": text}


def _own_target(spec: str) -> Any:
    from lowerdeck.cli.models import load_object
    from lowerdeck.target import Target

    target = load_object(spec)
    if not isinstance(target, Target):
        raise InputError(f"{spec} is not a target object")
    return target


def _data(paths: list[Path] | None, flags: Flags, model: Any) -> Any:
    from lowerdeck.cli.models import load_object
    from lowerdeck.execute.tensor_files import CalibrationFiles

    if not paths:
        return None
    preprocess = load_object(flags.preprocess) if flags.preprocess else None
    by_method = preprocess if isinstance(preprocess, dict) and isinstance(model, dict) else None
    if preprocess is not None and not all(map(callable, (by_method or {"": preprocess}).values())):
        raise InputError(f"--preprocess: {flags.preprocess} is not a function")
    if not isinstance(model, dict):
        return CalibrationFiles(paths, model, preprocess)
    return {
        name: CalibrationFiles(
            [path / name for path in paths], each, by_method.get(name) if by_method else preprocess
        )
        for name, each in model.items()
    }


def parse_precision(text: str) -> tuple[str, str]:
    selector, equals, name = text.rpartition("=")
    if not equals:
        raise InputError(f"--precision takes WHAT=PRECISION, such as head=float, not {text!r}")
    return selector, name
