"""Loads the model that a command names. Loading one runs its author's code."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.cli.archives import load_archive
from lowerdeck.cli.session import without_exit
from lowerdeck.errors import InputError, first_line
from lowerdeck.frontend.export import export
from lowerdeck.frontend.lowerable import TRAINING_ADVICE
from lowerdeck.util import files


def load_model(spec: str) -> ExportedProgram | dict[str, ExportedProgram]:
    _, colon, function = spec.rpartition(":")
    if not colon or Path(spec).is_file() or not function.isidentifier():
        return load_archive(Path(spec))
    make = load_object(spec)
    try:
        with _as_script(spec):
            made = make()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{spec} raised {first_line(error)}") from error
    if isinstance(made, Mapping) and not any(map(torch.is_tensor, made.values())):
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


def forget_files() -> None:
    """Let each file run again when it is next named."""
    _imported.cache_clear()


def _import(location: str) -> Any:
    """A file runs once, however many of a command's arguments name it."""
    path = Path(location)
    with _as_script(location):
        module = _imported(str(path.resolve()) if path.is_file() else location)
    files.keep(*_sources([module]))
    return module


@contextlib.contextmanager
def _as_script(name: str) -> Iterator[None]:
    """The user's code sees none of our arguments, and the files that it imports are inputs."""
    known, arguments = set(sys.modules), sys.argv
    sys.argv = [name]
    advice = ': put what exits or needs arguments under `if __name__ == "__main__":`'
    try:
        with without_exit(name, advice):
            yield
    finally:
        sys.argv = arguments
    files.keep(*_sources(sys.modules[new] for new in sys.modules.keys() - known))


def _sources(modules: Iterable[Any]) -> list[Path]:
    # Some modules make up any attribute that they are asked for.
    names = (inspect.getattr_static(module, "__file__", None) for module in modules)
    return [Path(name) for name in names if isinstance(name, str)]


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
        what = "a state dict" if isinstance(made, Mapping) else type(made).__name__
        raise InputError(
            f"{spec} must return (module, example_inputs), with dynamic_shapes as an optional "
            f"third, or an ExportedProgram; it returned {what}"
        )
    model, inputs, dynamic_shapes = (*made, None)[:3]
    # A graph that was already exported, as PT2E's is, has no modes any more.
    if getattr(model, "training", False) and not isinstance(model, torch.fx.GraphModule):
        raise InputError(f"the model is in training mode: {TRAINING_ADVICE}")
    return export(model, inputs, None, dynamic_shapes)
