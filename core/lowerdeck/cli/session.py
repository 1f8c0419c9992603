"""Keeps stdout for results, and turns errors into one line and an exit status."""

import contextlib
import ctypes
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from rich.console import Console

from lowerdeck.errors import InputError, LowerdeckError, VerificationError
from lowerdeck.util import files, progress

if TYPE_CHECKING:
    from lowerdeck.report import Report

Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show vendor output and tracebacks.")
]
MaxGrowth = Annotated[
    float, typer.Option(min=0, help="The percent by which bytes, RAM and cost may grow.")
]
MaxDbLoss = Annotated[float, typer.Option(min=0, help="The decibels by which accuracy may fall.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FAILED, BAD_INPUT = 1, 2


class Output:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def text(self, text: object, end: str = "\n") -> None:
        print(text, end=end, file=self._stream, flush=True)

    def json(self, value: Any) -> None:
        self.text(json.dumps(value, indent=2))

    def report(self, report: "Report", as_json: bool) -> None:
        self.json(report.to_dict()) if as_json else self.text(report)


@contextlib.contextmanager
def session(verbose: bool = False) -> Iterator[Output]:
    """Libraries and the user's model print what they like, so both descriptors are taken over."""
    with (
        open(os.dup(1), "w", errors="backslashreplace") as results,
        open(os.dup(2), "w", errors="backslashreplace") as messages,
        open(os.devnull, "w") as nowhere,
    ):
        chatter = messages if verbose else nowhere
        _point(chatter, chatter)
        if verbose:
            os.environ["LOWERDECK_VERBOSE"] = "1"
        try:
            with (
                warnings.catch_warnings(),
                progress.shown_on(Console(file=messages)),
                files.keeping_inputs(),
                without_exit("the model or a pass"),
            ):
                yield Output(results)
        except (LowerdeckError, OSError) as error:
            if verbose:
                traceback.print_exc(file=messages)
            print(f"error: {error}", file=messages)
            raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None
        finally:
            _point(results, messages)


@contextlib.contextmanager
def showing_wrong_report(out: Output, as_json: bool) -> Iterator[None]:
    """A program that fails its check is not saved, and its report is printed all the same."""
    try:
        yield
    except VerificationError as error:
        if error.report:
            out.report(error.report, as_json)
        raise


@contextlib.contextmanager
def without_exit(who: str, advice: str = "") -> Iterator[None]:
    """A `sys.exit` in the user's code would end the command in silence, even as a success."""
    try:
        yield
    except SystemExit as stop:
        status = "" if stop.code is None else repr(stop.code)
        raise InputError(f"{who} called sys.exit({status}){advice}") from stop


def _point(stdout: TextIO, stderr: TextIO) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
