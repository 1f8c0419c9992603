"""Loads what a command's arguments and flags name: the model, its targets and its options."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck import registry
from lowerdeck.cli import options, precision_file
from lowerdeck.cli.flags import Flags
from lowerdeck.errors import InputError
from lowerdeck.options import EXAMPLE, Options
from lowerdeck.util import files, progress

# By the name of a target or a runner, the values of its own options.
Settings = Mapping[str, Mapping[str, Any]]
TARGET_HELP = "A target's name, or file.py:object for a target object of your own."
_LIBRARIES = {"hf": ("transformers",), "timm": ("transformers", "timm")}
_BY_METHOD = " For each method its own: METHOD=TARGET,METHOD=TARGET."

Arguments = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL [TARGET OPTIONS]",
        help="A .pt2 file, hf:NAME, timm:NAME, or file.py:function that returns a module and "
        "its example inputs. `lowerdeck targets NAME` lists a target's options.",
    ),
]
TargetName = Annotated[str, typer.Option("--target", "-t", help=TARGET_HELP + _BY_METHOD)]


@dataclass(frozen=True)
class Job:
    model_name: str
    model: Any
    options: list[Options]  # for each target

    def only_method(self, command: str) -> Any:
        if isinstance(self.model, dict):
            raise InputError(f"{command} takes one method, and {self.model_name} has several")
        if any(isinstance(each.target, dict) for each in self.options):
            raise InputError(f"{command} takes one method, so its target needs no method's name")
        if any(each.buckets for each in self.options):
            raise InputError(f"{command} takes one size, so it has no --buckets")
        return self.model


def owners_of(targets: Sequence[str], fallback: str | None, runner: str | None) -> dict[str, Any]:
    """By name, the classes of the targets and of the runner, each of which has options."""
    names = [name for text in (*targets, fallback or "") for name in _by_method(text).values()]
    for name in (each for each in names if each and ":" not in each):
        registry.backend_of(name)
    progress.announce("load")
    owners: dict[str, Any] = {n: None if ":" in n else registry.target_class(n) for n in names if n}
    return owners | ({runner: registry.runner_class(runner)} if runner else {})


def parsed(arguments: Sequence[str], targets: Sequence[str], flags: Flags) -> tuple[str, Settings]:
    """The model's name, and for each target those of the options that it has."""
    owners = owners_of(targets, flags.fallback, flags.runner)
    settings, rest = options.parse_for_each(owners, arguments)
    return options.only_argument(rest, "model"), settings


def load_job(name: str, settings: Settings, targets: Sequence[str], flags: Flags) -> Job:
    if flags.preprocess and not (flags.calibration or flags.test_data):
        raise InputError("--preprocess is for calibration files, so it needs --calibration")
    from lowerdeck.cli.models import load_model
    from lowerdeck.execute.data_files import files_in, is_data

    # Not every lowering reads all of the calibration data, which is the user's all the same.
    files.keep(
        *(file for path in flags.calibration or () for file in files_in(path) if is_data(file))
    )
    chosen, processor = [_target(each, settings) for each in targets], None
    if is_pretrained(name):
        from lowerdeck.hub import pretrained

        module, processor = pretrained.load(name, flags.task, flags.revision)
        every = [
            x for each in chosen for x in (each.values() if isinstance(each, dict) else [each])
        ]
        is_dynamic = all(each.dynamic_shapes for each in every)
        buckets = dict(map(_parse_bucket, flags.buckets or ()))
        model: Any = pretrained.exported(module, processor, is_dynamic, buckets)
    elif flags.task or flags.revision:
        raise InputError("--task and --revision are for hf:NAME and timm:NAME")
    else:
        model = load_model(name)
    read = functools.partial(_data, flags=flags, model=model, preprocess=processor)
    first = load_options(settings, targets[0], flags, read)
    return Job(name, model, [replace(first, target=each) for each in chosen])


def is_pretrained(name: str) -> bool:
    """Whether a model is named as hf:NAME or timm:NAME. Its libraries must then be installed."""
    library, colon, _ = name.partition(":")
    for package in _LIBRARIES.get(library, ()) if colon else ():
        if not (needed := registry.python_package(package, "hub")).is_present():
            raise InputError(f"{name} needs {package}: {needed.install}")
    return bool(colon) and library in _LIBRARIES


def load_options(
    settings: Settings, target: str, flags: Flags, read: Callable[[list[Path]], Any]
) -> Options:
    """`read` turns the files of --calibration or --test-data into batches."""
    from lowerdeck.cli.models import load_object

    loaders: dict[str, Callable[[Any], Any]] = {
        "calibration": lambda paths: EXAMPLE if _means_example(paths) else read(paths),
        "test_data": read,
        "buckets": lambda texts: dict(map(_parse_bucket, texts)),
        "precision": lambda texts: dict(map(_parse_precision, texts)),
        "metric": load_object,
        "fallback": lambda text: _target(text, settings),
        "runner": lambda name: registry.runner_class(name)(**settings[name]),
        "passes": lambda specs: [
            x() if isinstance(x, type) else x for x in map(load_object, specs)
        ],
        "constant_methods": lambda texts: dict(map(_parse_constant, texts)),
    }
    given = ((each.name, getattr(flags, each.name, None)) for each in fields(Options))
    loaded = {k: loaders[k](v) if k in loaders else v for k, v in given if v not in (None, [])}
    if flags.precision_file:
        loaded["precision"] = precision_file.read(flags.precision_file) | loaded.get(
            "precision", {}
        )
    return Options(_target(target, settings), **loaded)


def _means_example(paths: list[Path]) -> bool:
    return paths == [Path(EXAMPLE)] and not paths[0].exists()


def _target(text: str, settings: Settings) -> Any:
    made = {
        method: _own_target(name) if ":" in name else registry.make_target(name, **settings[name])
        for method, name in _by_method(text).items()
    }
    return made.get("", made)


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


def _data(paths: list[Path], flags: Flags, model: Any, preprocess: Any) -> Any:
    from lowerdeck.cli.models import load_object
    from lowerdeck.execute.data_files import CalibrationFiles

    preprocess = load_object(flags.preprocess) if flags.preprocess else preprocess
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


def _parse_precision(text: str) -> tuple[str, str]:
    selector, equals, name = text.rpartition("=")
    if not equals:
        raise InputError(f"--precision takes WHAT=PRECISION, such as head=float, not {text!r}")
    return selector, name


def _parse_bucket(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.partition("=")
    if not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise InputError(f"--buckets takes DIM=SIZE,SIZE, such as tokens=16,64, not {text!r}")
    return name, list(map(int, sizes.split(",")))


def _parse_constant(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InputError(f"--constant-methods takes NAME=VALUE, such as get_rate=16, not {text!r}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value
