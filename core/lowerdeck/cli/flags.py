"""`Options` as the flags of `lower`, `explain`, `reduce` and `llm`, and the keys of a job."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from lowerdeck.options import Options

Command = Callable[..., Any]
T = TypeVar("T")


def flag_of(name: str) -> str:
    own = Options.__dataclass_fields__.get(name)
    return (own and own.metadata.get("flag")) or name.replace("_", "-")


def _as_flag(option: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    kind, text, metavar, flag = option.metadata.values()
    described = typer.Option(*[f"--{flag}"] * bool(flag), help=text, metavar=metavar or None)
    default = None if option.default == () else option.default
    return option.name, Annotated[kind | None if default is None else kind, described], default


_fields = [_as_flag(each) for each in dataclasses.fields(Options) if each.metadata]
_OptionFlags: Any = dataclasses.make_dataclass("_OptionFlags", _fields, frozen=True)


@dataclasses.dataclass(frozen=True)
class Flags(_OptionFlags):
    """The options as they are given in text, and some more that say how to load them."""

    preprocess: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION", help="Turns each data file into the model's inputs."
        ),
    ] = None
    precision_file: Annotated[
        Path | None, typer.Option(help="A file from --save-precision, to repeat its choice.")
    ] = None
    task: Annotated[
        str | None,
        typer.Option(help="For hf:NAME, what it is to do, if not the checkpoint's own task."),
    ] = None
    revision: Annotated[
        str | None, typer.Option(help="For a model by name, a branch, tag or commit.")
    ] = None

    def words(self) -> list[str]:
        """The command line that gives these flags, from any folder."""
        fields = (
            each for each in dataclasses.fields(self) if getattr(self, each.name) != each.default
        )
        given = ((flag_of(each.name), getattr(self, each.name)) for each in fields)
        return [word for flag, value in given for word in _spelt(flag, _anchored_values(value))]


def takes_flags(command: Command) -> Command:
    """Make each field of the command's dataclass parameters an option, and hand them over whole.

    The command may declare one of those options itself, to give it another default.
    """
    options = options_of(command)

    @functools.wraps(command)
    def with_options(**given: Any) -> Any:
        return called_with(command, given)

    vars(with_options)["__signature__"] = inspect.Signature(list(options.values()))
    with_options.__annotations__ = {name: each.annotation for name, each in options.items()}
    return with_options


def called_with(function: Callable[..., T], options: Mapping[str, Any]) -> T:
    """Call a command, or make one of its dataclasses, from the values of the options."""
    arguments = {
        name: called_with(each.annotation, options) if _is_group(each) else options[name]
        for name, each in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


def options_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    options: dict[str, inspect.Parameter] = {}
    own = inspect.signature(function).parameters
    for name, each in own.items():
        if _is_group(each):
            options |= {k: v for k, v in options_of(each.annotation).items() if k not in own}
        else:
            options[name] = each.replace(kind=each.KEYWORD_ONLY)
    return options


def _is_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation)


def _spelt(flag: str, value: object) -> list[str]:
    """One option's words: a switch for a boolean, and the flag again for each item of a list."""
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value])]


def anchored(spec: str) -> str:
    """A "file.py:name" with the file's whole path."""
    location, _, name = spec.rpartition(":")
    return f"{Path(location).resolve()}:{name}" if Path(location).is_file() else spec


def _anchored_values(value: object) -> object:
    if isinstance(value, list):
        return list(map(_anchored_values, value))
    if isinstance(value, Path) and value.exists():
        return value.resolve()
    return anchored(value) if isinstance(value, str) else value
