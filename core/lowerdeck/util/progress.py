"""Progress on stderr. Library calls show only calibration, and only on a terminal."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

T = TypeVar("T")
_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextlib.contextmanager
def shown_on(console: Console) -> Iterator[None]:
    token = _console.set(console)
    try:
        yield
    finally:
        _console.reset(token)


def hidden() -> contextlib.AbstractContextManager[None]:
    return shown_on(Console(quiet=True))


def announce(step: str) -> None:
    note(f"{step}...")


def note(text: str) -> None:
    if console := _console.get():
        console.print(text, style="dim", markup=False, highlight=False, soft_wrap=True)


def warn(text: str) -> None:
    """A command hides Python's warnings, which are mostly libraries' chatter, and shows these."""
    if console := _console.get():
        console.print(
            f"warning: {text}", markup=False, highlight=False, emoji=False, soft_wrap=True
        )
    else:
        warnings.warn(text, stacklevel=2)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    console = _console.get() or Console(stderr=True)
    columns = (TextColumn(description), BarColumn(), MofNCompleteColumn())
    unseen = _console.get() is None and not console.is_terminal
    with Progress(
        *columns, console=console, disable=unseen, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        yield from bar.track(items)
