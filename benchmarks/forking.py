"""Gives a measurement a process of its own, with the imports done and no cache warm."""

import multiprocessing
from collections.abc import Callable
from typing import Any


class ForkFailed(Exception):
    """The process crashed or hung."""


def in_fork(function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
    """Return `function(*args)` from a copy of this process. Torch must be set to one thread."""
    context = multiprocessing.get_context("fork")
    results, theirs = context.Pipe(duplex=False)
    process = context.Process(target=lambda: theirs.send(_outcome(function, args)))
    with theirs:
        process.start()
    try:
        if not results.poll(timeout):
            raise ForkFailed(f"it did not finish within {timeout:g} s")
        error, result = results.recv()
    except EOFError:
        process.join()
        raise ForkFailed(f"it ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if error:
        raise error
    return result


def _outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    try:
        return None, function(*args)
    except Exception as error:  # The caller raises it again.
        return error, None
