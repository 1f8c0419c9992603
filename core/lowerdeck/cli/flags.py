"""The options of one lowering, declared once for `lower`, `explain`, `reduce` and `build`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

_SELECTOR = "a module's path or class name, or an op such as aten.softmax"
Precision = Annotated[
    list[str] | None, typer.Option(metavar="WHAT=float", help=f"WHAT is {_SELECTOR}.")
]
Recover = Annotated[
    bool, typer.Option(help="Win accuracy back in the same formats. It needs --calibration.")
]
Repair = Annotated[
    bool, typer.Option(help="Work around an op that is miscompiled, or that overflows fp16.")
]
Command = Callable[..., Any]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Each field is an option. One that `Request` has too reaches it, through `load_job`."""

    calibration: Annotated[
        list[Path] | None,
        typer.Option(help="A .npy, .npz, .pt, .safetensors, PNG, JPEG or WAV file, or a folder."),
    ] = None
    calibration_method: Annotated[str, typer.Option(help="histogram or minmax.")] = "histogram"
    preprocess: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION", help="Turns each data file into the model's inputs."
        ),
    ] = None
    keep_on_host: Annotated[
        list[str] | None, typer.Option(help=f"Not to delegate: {_SELECTOR}.")
    ] = None
    precision: Precision = None
    precision_file: Annotated[
        Path | None, typer.Option(help="A file from --save-precision, to repeat its choice.")
    ] = None
    recover: Recover = False
    min_snr_db: Annotated[
        float | None, typer.Option(help="Widen the cheapest ops until the outputs reach this.")
    ] = None
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION", help="Scores (actual, expected); higher is better."
        ),
    ] = None
    min_metric: Annotated[
        float | None, typer.Option(help="Widen the cheapest ops until --metric reaches this.")
    ] = None
    test_data: Annotated[
        list[Path] | None,
        typer.Option(help="Files or folders, as for --calibration, to judge the program on."),
    ] = None
    fallback: Annotated[
        str | None, typer.Option(help="A second target, for what the first leaves to the host.")
    ] = None
    runner: Annotated[
        str | None,
        typer.Option(help="Keep to this runner's kernels and delegates. Its options apply too."),
    ] = None
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", metavar="FILE.py:PASS", help="A pass of your own, to run first."),
    ] = None
    repair: Repair = True
    max_detections: Annotated[
        int | None, typer.Option(min=1, help="The most boxes that non-maximum suppression keeps.")
    ] = None

    def words(self) -> list[str]:
        """The command line that gives these flags, from any folder."""
        words = []
        for field in dataclasses.fields(self):
            flag = "pass" if field.name == "passes" else field.name.replace("_", "-")
            value = getattr(self, field.name)
            if value != field.default:
                words += spelt(flag, _anchored_values(value))
        return words


def takes_flags(command: Command) -> Command:
    """Make each field of the command's dataclass parameters an option, and hand them over whole.

    The command may declare one of those options itself, to give it another default.
    """
    options = _options_of(command)

    @functools.wraps(command)
    def with_options(**given: Any) -> Any:
        return _called_with(command, given)

    vars(with_options)["__signature__"] = inspect.Signature(list(options.values()))
    with_options.__annotations__ = {name: each.annotation for name, each in options.items()}
    return with_options


def _called_with(function: Callable[..., T], options: Mapping[str, Any]) -> T:
    """Call a command, or make one of its dataclasses, from the values of the options."""
    arguments = {
        name: _called_with(each.annotation, options) if _is_group(each) else options[name]
        for name, each in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


def _options_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    options: dict[str, inspect.Parameter] = {}
    own = inspect.signature(function).parameters
    for name, each in own.items():
        if _is_group(each):
            options |= {k: v for k, v in _options_of(each.annotation).items() if k not in own}
        else:
            options[name] = each.replace(kind=each.KEYWORD_ONLY)
    return options


def _is_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation)


def spelt(flag: str, value: object) -> list[str]:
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
    if isinstance(value, Path):
        return value.resolve()
    return anchored(value) if isinstance(value, str) else value
