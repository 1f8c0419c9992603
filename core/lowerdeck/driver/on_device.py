"""Checks a program on the user's own device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lowerdeck.driver.program import Program
from lowerdeck.errors import InputError, VerificationError
from lowerdeck.execute.device import OnDevice, takes_program
from lowerdeck.execute.stock import Executor
from lowerdeck.verify.isolation import LOADER


@contextlib.contextmanager
def on_device(program: Program, run: Callable[..., Any]) -> Iterator[Callable[[], Executor]]:
    """Gives the means to load the program there. The search for a faulty op needs `program=`."""
    if program.draws and not takes_program(run):
        raise InputError(
            "the model draws random numbers, so `run` must take `program` to be checked"
        )
    with_pieces = LOADER.set(
        (lambda piece, *_: OnDevice(run, piece)) if takes_program(run) else None
    )
    try:
        yield lambda: OnDevice(run, program.checkable)
    except VerificationError as error:
        if any(check.cause for check in program.report.verification or ()):
            raise VerificationError(f"on the device, {error}", error.report) from None
        advice = "" if takes_program(run) else ". To search there, let `run` take `program`"
        found = str(error).partition("; no pass")[0]
        raise VerificationError(
            f"on the device, {found}; no pass and no op is wrong alone, so see that it has "
            f"this very program{advice}",
            error.report,
        ) from None
    finally:
        LOADER.reset(with_pieces)
