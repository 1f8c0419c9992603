"""Loads the model that a command names. Loading one runs its author's code."""

import functools
import importlib
import importlib.util
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import InputError, first_line
from lowerdeck.pipeline import frontend
from lowerdeck.util import limits


def load_model(spec: str) -> ExportedProgram | dict[str, ExportedProgram]:
    _, colon, function = spec.rpartition(":")
    if not colon or Path(spec).is_file() or not function.isidentifier():
        return _load_archive(Path(spec))
    make = load_object(spec)
    try:
        made = make()
    except Exception as error:
        raise InputError(f"{spec} raised {first_line(error)}") from error
    if isinstance(made, Mapping):
        return {method: _exported(each, spec) for method, each in made.items()}
    return _exported(made, spec)


def load_object(spec: str) -> Any:
    """`spec` is "file.py:name" or "module:name"."""
    location, _, name = spec.rpartition(":")
    if not location:
        raise InputError(f"expected FILE.py:NAME, not {spec!r}")
    module = _import(location)
    if not hasattr(module, name):
        raise InputError(f"{location} has no function or object {name!r}")
    return getattr(module, name)


def _load_archive(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise InputError(f"cannot read {path}: No such file")
    if path.suffix == ".py":
        raise InputError(
            f"name the function that returns the model and its inputs, as {path}:function"
        )
    limits.require_size(path, path.stat().st_size)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is not a .pt2 file from torch.export.save")
    # The quantized ops of a PT2E model have to be registered before it is read.
    importlib.import_module("lowerdeck.pte.exir")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"{path} is not a readable .pt2 file from torch.export.save ({first_line(error)})"
        ) from error


def _import(location: str) -> Any:
    """A file runs once, however many of a command's arguments name it."""
    path = Path(location)
    return _imported(str(path.resolve()) if path.is_file() else location)


@functools.cache
def _imported(location: str) -> Any:
    path = Path(location)
    if path.suffix == ".py" and not path.is_file():
        raise InputError(f"cannot read {path}: No such file")
    # As `python` would, let the model import its neighbours.
    sys.path.insert(0, str(path.resolve().parent if path.is_file() else Path.cwd()))
    try:
        if not path.is_file():
            return importlib.import_module(location.replace("/", "."))
        name = f"_model_{path.stem}" if path.stem in sys.modules else path.stem
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        raise InputError(f"cannot import {location}: {first_line(error)}") from error


def _exported(made: Any, spec: str) -> ExportedProgram:
    if isinstance(made, ExportedProgram):
        return made
    if not (
        isinstance(made, tuple | list)
        and len(made) in (2, 3)
        and isinstance(made[0], torch.nn.Module | ExportedProgram)
    ):
        raise InputError(
            f"{spec} must return (module, example_inputs), with dynamic_shapes as an optional "
            f"third, or an ExportedProgram; it returned {type(made).__name__}"
        )
    model, inputs, dynamic_shapes = (*made, None)[:3]
    # A graph that was already exported, as PT2E's is, has no modes any more.
    if getattr(model, "training", False) and not isinstance(model, torch.fx.GraphModule):
        raise InputError(f"the model is in training mode: {frontend.TRAINING_ADVICE}")
    return frontend.export(model, inputs, None, dynamic_shapes)
