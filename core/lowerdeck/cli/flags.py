"""The options of one lowering, declared once for `lower`, `explain`, `reduce` and `build`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

_SELECTOR = "a module's path or class name, or an op such as aten.softmax"
Precision = Annotated[
    list[str] | None, typer.Option(metavar="WHAT=float", help=f"WHAT is {_SELECTOR}.")
]
Command = Callable[..., None]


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
            metavar="FILE.py:FUNCTION", help="Turns each calibration file into the model's inputs."
        ),
    ] = None
    keep_on_host: Annotated[
        list[str] | None, typer.Option(help=f"Not to delegate: {_SELECTOR}.")
    ] = None
    precision: Precision = None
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
    repair: Annotated[
        bool, typer.Option(help="Run each compiled partition, and work around a miscompiled op.")
    ] = True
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
    """Give a command an option for each of the flags, and hand them to it as its `flags`.

    The command may declare one itself, to give it another default.
    """
    signature, shared = inspect.signature(command), inspect.signature(Flags).parameters
    own, parameters = signature.parameters, []
    for parameter in own.values():
        added = [each for name, each in shared.items() if name not in own]
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in added]
        parameters += keywords if parameter.name == "flags" else [parameter]

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        flags = Flags(**{name: given[name] for name in shared})
        command(flags=flags, **{name: value for name, value in given.items() if name in own})

    vars(with_options)["__signature__"] = signature.replace(parameters=parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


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
